import json

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st
from omegaconf import OmegaConf

from harness.composer.config.document import Document
from harness.composer.config.keys import BLOCK_NAMES, FSDP_KEYS, MESH_KEYS, TP_KEYS
from harness.composer.config.reader import load_plan, read_config
from harness.mesh.degrees import plan_mesh
from harness.mesh.picture import draw
from harness.mesh.plan import REPLICATE, SHARD, TENSOR, PlanError
from harness.plan import strategies

DUMPERS = st.sampled_from([yaml.safe_dump, json.dumps, lambda data: json.dumps(data, indent="\t")])


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return tmp_path_factory.mktemp("configs") / "train.yaml"


@given(strategies.valid_degrees(), st.data())
def test_degrees_read_the_same_however_they_are_written(path, degrees, data):
    variables = {}

    def spell(name):
        variables[name] = degree = degrees[name]
        forms = [] if degree is None else [str(degree), float(degree)]
        return data.draw(st.sampled_from([degree, f"${{variables.{name}}}", *forms]))

    fsdp = {f"{REPLICATE}_degree": spell("replicate"), f"{SHARD}_degree": spell("shard")}
    tp = {f"{TENSOR}_degree": spell("tensor")}
    blocks = data.draw(
        st.sampled_from(
            [{"fsdp_config": fsdp, "tp_config": tp}, {"parallelism_config": {"fsdp": fsdp, "tp": tp}}]
        )
    )
    scopes = [blocks, {"trainer": blocks}, {"parameters": blocks}]
    config = data.draw(st.sampled_from(scopes)) | {"variables": variables, "gpu_num": degrees["world_size"]}
    text = data.draw(DUMPERS)(config).replace("\n", data.draw(st.sampled_from(["\n", "\r\n"])))
    path.write_bytes(text.encode(data.draw(st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]))))

    assert load_plan(path) == plan_mesh(**degrees | ({"tensor": None} if degrees["tensor"] == 1 else {}))


@given(strategies.grid_plans().filter(lambda plan: plan.degree(TENSOR) != 1), DUMPERS)
def test_a_grid_reads_back_as_it_was_written(path, plan, dump):
    tp = {f"{TENSOR}_degree": plan.degree(TENSOR)}
    path.write_text(dump({"fsdp_config": {"device_mesh": plan.ranks}, "tp_config": tp}))
    assert load_plan(path) == plan


@given(
    st.sampled_from(sorted(MESH_KEYS)), st.integers(0, 10), st.integers(0, 1), st.sampled_from(["", "X", "-"])
)
def test_a_slip_in_a_mesh_key_is_refused_with_the_right_key(path, key, at, removed, inserted):
    typed = key[:at] + inserted + key[at + (removed or not inserted) :]
    path.write_text(json.dumps({"fsdp_config": {typed: 2}}))
    with pytest.raises(PlanError, match=f"Did you mean {key}\\?"):
        load_plan(path, 8)


@given(
    st.sampled_from(
        ["${a}", "${b.c}", "${b.d[1]}", "${b[c]}", "${.a}", "${b.e}", "${oc.select:z,3}", r"\${a}", "x "]
    ).flatmap(lambda first: st.sampled_from([first, first + "${b.${k}}"]))
)
def test_interpolations_mean_what_they_mean_to_omegaconf(path, text):
    config = {"a": 1, "k": "c", "b": {"c": "two", "d": [3, 4], "e": "${..a}"}, "value": text}
    path.write_text(json.dumps(config))
    assert Document(path).get(("value",)) == OmegaConf.create(config).value


LEAVES = (
    st.none()
    | st.booleans()
    | st.integers(-2, 8)
    | st.floats()
    | st.text(max_size=5)
    | st.sampled_from(["${fsdp_config}", "${.device_mesh}", "${oc.env:}", "${a", "${oc.decode:[[0,1]]}"])
)
KEYS = st.sampled_from(sorted(MESH_KEYS | TP_KEYS)) | st.sampled_from(
    [*sorted(FSDP_KEYS | BLOCK_NAMES), 1, None]
)
VALUES = st.recursive(
    LEAVES, lambda inner: st.lists(inner, max_size=3) | st.dictionaries(KEYS, inner, max_size=3), max_leaves=6
)
BLOCKS = st.dictionaries(KEYS, VALUES, max_size=3)
CONFIGS = st.fixed_dictionaries(
    {"fsdp_config": BLOCKS}, optional={"tp_config": BLOCKS, "trainer": VALUES, "compute": VALUES}
).map(lambda config: yaml.safe_dump(config, sort_keys=False).encode())
FRAGMENTS = [
    "fsdp_config:",
    "\n",
    "  ",
    "{",
    "}",
    "[",
    "]",
    "&a ",
    "*a",
    "<<: ",
    "!!int ",
    "!!map ",
    "? ",
    "0",
    ",",
]
SOUP = st.lists(st.sampled_from(FRAGMENTS)).map(lambda parts: "".join(parts).encode())


@given(CONFIGS | SOUP | st.binary(), st.sampled_from([None, 4]), st.sampled_from([1, 2]))
def test_any_file_gives_a_plan_or_a_plan_error(path, content, world_size, version):
    path.write_bytes(content)
    try:
        plan = read_config(path, world_size, fsdp_version=version).plan
    except PlanError as error:
        assert str(error).startswith(f"{path}: ")
    else:
        assert world_size in (None, plan.world_size)


@given(strategies.plans())
def test_any_picture_fits_a_screen_and_shows_the_last_rank(plan):
    lines = draw(plan).splitlines()
    assert len(lines) <= 50 and max(map(len, lines)) <= 110
    assert lines[lines.index("") - 1].split()[-1] == str(plan.world_size - 1)
