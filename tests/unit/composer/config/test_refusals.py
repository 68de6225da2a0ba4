# ruff: noqa: E501  (pinned messages keep their own line lengths)
"""Nothing is misread in silence."""

import pytest
from expecttest import assert_expected_inline
from omegaconf import OmegaConf

from harness.composer.config.reader import load_plan
from harness.mesh.plan import PlanError

REP, TP = "data_parallel_replicate_degree", "tensor_parallel_degree"
EMPTY = "fsdp_config: {}\n"


def test_values(refusal):
    messages = [
        refusal(f"fsdp_config:\n  {REP}: 2\n  {REP}: 4"),
        refusal('{"fsdp_config": {}, "fsdp_config": {}}'),
        refusal(f"fsdp_config: {{{REP}: yes}}"),
        refusal(f"fsdp_config: {{{REP}: 2.5}}"),
        refusal(f"fsdp_config: {{{REP}: None}}"),
        refusal("fsdp_config: {data_parallel_shard_degree: 0}"),
        refusal("fsdp_config: {device_mesh: 8}"),
        refusal("fsdp_config: {device_mesh: [false, true]}"),
        refusal("fsdp_config: {device_mesh: [1, 2, 3, 4]}"),
        refusal(f"fsdp_config: {{device_mesh: [2, 4], {REP}: 4}}"),
        refusal(f"fsdp_config: {{device_mesh: [8], {REP}: 2}}"),
        refusal(f"fsdp_config: {{device_mesh: [[0], [1]], {REP}: 4}}", None),
        refusal(f"fsdp_config: {{device_mesh: [[[0, 1]]]}}\ntp_config: {{{TP}: 1}}", None),
        refusal(EMPTY, None),
        refusal(EMPTY + "compute: {gpus: 8}\ngpu_num: 4", None),
        refusal("fsdp_config: {data_parallel_shard_degree: 4}\ngpu_num: 8", None),
    ]
    assert_expected_inline(
        "\n".join(messages),
        """\
Line 3: duplicate key 'data_parallel_replicate_degree', first set on line 2. Keep one.
Line 1: duplicate key 'fsdp_config', first set on line 1. Keep one.
fsdp_config.data_parallel_replicate_degree must be a whole number, but it is the boolean true (YAML reads yes, no, on and off as booleans too).
fsdp_config.data_parallel_replicate_degree must be a whole number, not 2.5.
fsdp_config.data_parallel_replicate_degree must be a whole number, not 'None'. For no value, write null.
fsdp_config.data_parallel_shard_degree is 0, but must be from 1 to 1048576, or -1 to take the ranks that are left.
fsdp_config.device_mesh must be a list of ranks, rows or sizes, not 8.
Each entry of fsdp_config.device_mesh must be a whole number, but it is the boolean false (YAML reads yes, no, on and off as booleans too).
fsdp_config.device_mesh: [1, 2, 3, 4] has no rank 0, so it is a shape, but a shape is [shard] or [replicate, shard]. Count ranks from 0, and put a tensor degree in the TP block.
fsdp_config.device_mesh: data_parallel_replicate_degree is 4, which contradicts the shape [2, 4]. Remove one of the two.
fsdp_config.device_mesh: data_parallel_replicate_degree is 2, which contradicts the shape [8]. Remove one of the two.
fsdp_config.device_mesh: data_parallel_replicate_degree is 4, which contradicts the grid (replicate 2 x shard 1). Set it to 2, or leave it out.
fsdp_config.device_mesh with tp_config: tensor_parallel_degree is 1, which contradicts the grid (replicate 1 x shard 1 x tensor 2). Set it to 2, or leave it out.
fsdp_config: The mesh depends on the number of ranks, and the file has no compute.gpus or gpu_num. Pass --world-size N (world_size= in Python).
compute.gpus is 8, but gpu_num is 4. Remove one, or pass --world-size.
fsdp_config (world size from gpu_num): The degrees need a world size of 4 (shard 4), but it is 8.
What would fit:
  a world size of 4
  data_parallel_shard_degree 8""",
    )


def test_keys_and_blocks(refusal):
    several = EMPTY + "parallelism_config: {fsdp2: {}}"
    messages = [
        refusal("fsdp_config: {data_parallel_replicas_degree: 2}"),
        refusal("fsdp_config: {replicate: 2}"),
        refusal("fsdp_config: {Device-Mesh: [8]}"),
        refusal(f"fsdp_config: {{{TP}: 2}}"),
        refusal("fsdp_config: {tp_degree: 2}"),
        refusal(f"fsdp_config: {{tp_config: {{{TP}: 2}}}}"),
        refusal(f"parallelism_config: {{fsdp: {{}}, {REP}: 2}}"),
        refusal("parallelism_config: {fsdp: {}, tp_config: {}}"),
        refusal("parallelism_config: {fdsp: {}}"),
        refusal(EMPTY + f"tp_confg: {{{TP}: 2}}"),
        refusal(several),
        refusal(several, block="fsdp"),
        refusal(EMPTY + "tp_config: {}\ntrainer: {tp_config: {}}"),
        refusal("fsdp_config:"),
        refusal("fsdp_config: true"),
        refusal("tp_config: {}"),
        refusal("jobs: [{fsdp_config: {}}]"),
        refusal("seed: 1"),
    ]
    assert_expected_inline(
        "\n".join(messages),
        """\
fsdp_config.data_parallel_replicas_degree is not a key that Composer knows. Did you mean data_parallel_replicate_degree?
fsdp_config.replicate is not a key that Composer knows. Did you mean data_parallel_replicate_degree?
fsdp_config.Device-Mesh is not a key that Composer knows. Did you mean device_mesh?
fsdp_config.tensor_parallel_degree is in the wrong place. It belongs inside the TP block.
fsdp_config.tp_degree is not a key that Composer knows. Did you mean tensor_parallel_degree, in the TP block?
fsdp_config.tp_config is a block inside another. Check its indentation.
parallelism_config.data_parallel_replicate_degree is in the wrong place. It belongs inside the FSDP block.
parallelism_config.tp_config is not a key that Composer knows. Did you mean tp?
parallelism_config.fdsp is not a key that Composer knows. Did you mean fsdp?
tp_confg is not a block that Composer knows. Did you mean tp_config?
There are several FSDP blocks: parallelism_config.fsdp2 and fsdp_config. Choose one with --block KEY (block= in Python).
'fsdp' does not name one FSDP block. This file has parallelism_config.fsdp2 and fsdp_config.
There are several TP blocks: tp_config and trainer.tp_config. Remove all but one, or set them to null.
fsdp_config is null, which turns FSDP off in Composer, so there is no mesh. Write 'fsdp_config: {}' for the default settings, or indent its keys under it.
fsdp_config must hold keys and values, but it is True.
tp_config needs an FSDP block beside it, if only an empty one: {}.
There is no FSDP block in the usual places. To read jobs.0.fsdp_config, pass --block KEY (block= in Python).
There is no FSDP block, so there is no mesh. Looked for parallelism_config.fsdp, parallelism_config.fsdp2 and fsdp_config, also under trainer and parameters.""",
    )


@pytest.mark.parametrize(
    ("content", "tool"),
    [
        ("distributed_type: FSDP\n" + EMPTY, "Accelerate"),
        ("fsdp_config: {fsdp_sharding_strategy: FULL_SHARD}", "Accelerate"),
        ("parallelism_config: {parallelism_config_dp_shard_size: 4}", "Accelerate"),
        ("fsdp: [full_shard]\n" + EMPTY, "Transformers"),
        ("base_model: x\nfsdp_version: 2\n" + EMPTY, "Axolotl"),
        ("fsdp_config: {param_offload: true}", "verl"),
    ],
)
def test_other_tools_files(refusal, content, tool):
    assert f"is a setting of {tool}" in refusal(content)


def test_interpolations_and_overrides(refusal):
    messages = [
        refusal(f"fsdp_config:\n  {REP}: ${{nodes}}"),
        refusal(f"fsdp_config:\n  {REP}: ${{oc.env:UNSET_}}"),
        refusal(f"a: ${{b}}\nb: ${{a}}\nfsdp_config:\n  {REP}: ${{a}}"),
        refusal(EMPTY, overrides=["verbose"]),
        refusal("fsdp_config: {device_mesh: [2, 4]}", overrides=["fsdp_config.device_mesh.0=4"]),
    ]
    assert_expected_inline(
        "\n".join(messages),
        """\
fsdp_config.data_parallel_replicate_degree refers to 'nodes', which has no value. Set it in the file, or with a key=value override.
fsdp_config.data_parallel_replicate_degree needs the environment variable 'UNSET_', which is not set.
The interpolations go in a circle: a -> b -> a.
Override 'verbose': Write it as key=value, such as fsdp_config.data_parallel_shard_degree=4.
Override 'fsdp_config.device_mesh.0=4': fsdp_config.device_mesh is a list, which an override can only replace whole.""",
    )


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("# nothing", "The file is empty"),
        ("- fsdp_config", "must hold keys and values"),
        ("fsdp_config:\n\tverbose: true", "Line 2 is indented with a tab"),
        ("nodes:\xa02\n" + EMPTY, "Line 1 has a no-break space"),
        ('{\n// note\n"fsdp_config": {}}', "Line 2 is a comment"),
        ("```yaml\n" + EMPTY, "Line 1 is a Markdown fence"),
        (b"a: 1\n# caf\xe9", "Line 2 is not UTF-8"),
        (b"a: \0", "Not valid YAML"),
        (EMPTY + "---\n" + EMPTY, "2 YAML documents"),
        ("fsdp_config: {{ block }}", "template"),
        ("fsdp_config:\n  verbose: ${", "not a valid interpolation"),
    ],
)
def test_broken_files(read, content, cause):
    with pytest.raises(PlanError, match=cause):
        read(content)


def test_a_missing_file(tmp_path):
    with pytest.raises(PlanError, match=r"gone\.yaml: The file cannot be read: No such file"):
        load_plan(tmp_path / "gone.yaml")


def test_a_tag_runs_no_code(refusal, tmp_path):
    assert "!!python/object/apply:os.mkdir" in refusal(EMPTY + "a: !!python/object/apply:os.mkdir [made]")
    assert not (tmp_path / "made").exists()


@pytest.mark.filterwarnings("ignore:(?s).*register_new_resolver")
@pytest.mark.parametrize("value", ["${spy:2}", r"${oc.decode:'\${spy:2}'}"])
def test_a_resolver_registered_in_this_process_is_not_called(refusal, value):
    calls = []
    OmegaConf.register_new_resolver("spy", calls.append)
    try:
        assert "'spy' is not run" in refusal(f"fsdp_config:\n  {REP}: {value}")
    finally:
        OmegaConf.clear_resolver("spy")
    assert not calls


def chain(first, link, levels):
    """a0 is `first`, and each later key is `link` with PREVIOUS naming the one before."""
    keys = [f"a{n}: &a{n} {link.replace('PREVIOUS', f'a{n - 1}')}" for n in range(1, levels + 1)]
    return "\n".join([f"a0: &a0 {first}", *keys, f"fsdp_config:\n  ignored_modules: ${{a{levels}}}"])


PAST_A_LIMIT = {
    "size": (EMPTY + "#" * 2**20, "limit of 1 MiB"),
    "nesting": ("a: " + "[" * 100_000, "limit of 32 levels"),
    "nesting by alias": (chain("1", "[*PREVIOUS]", 40), "limit of 32 levels"),
    "aliases": (chain("1", "[*PREVIOUS, *PREVIOUS, *PREVIOUS]", 25), "limit of 100,000"),
    "merges": (chain("{a: 1}", "{<<: [*PREVIOUS, *PREVIOUS, *PREVIOUS]}", 14), "limit of 100,000"),
    "an alias in itself": ("a: &a [*a]", "after the end of its anchor"),
    "growing text": (chain("x", "${PREVIOUS}${PREVIOUS}", 12), "limit of 1000 characters"),
    "growing lists": (chain("1", "['${PREVIOUS}', '${PREVIOUS}', '${PREVIOUS}']", 14), "limit on values"),
    "interpolations": ("a: 1\nfsdp_config: {ignored_modules: [" + "'${a}'," * 201 + "]}", "limit of 200"),
    "their text": (chain("1", "${oc.select:PREVIOUS," + "x" * 900 + "}", 12), "limit of 10,000 characters"),
    "a chain of them": (chain("1", "${PREVIOUS}", 150), "nest too deeply"),
    "world size": (EMPTY + "gpu_num: 1048577", "from 1 to 1048576"),
    "a long number": (EMPTY + "gpu_num: 1" + ":1" * 100_000, "must be a whole number"),
}


@pytest.mark.parametrize(("content", "cause"), PAST_A_LIMIT.values(), ids=PAST_A_LIMIT)
def test_limits(refusal, content, cause):
    message = refusal(content, None)
    assert cause in message
    assert len(message) < 400
