"""Configs as people write them."""

import json
from pathlib import Path

import pytest

from harness import load_plan, plan_mesh
from harness.mesh.plan import SHARD, TENSOR

REP, TP = "data_parallel_replicate_degree", "tensor_parallel_degree"
PLAIN = f"fsdp_config:\n  {REP}: 2\n"


def test_the_example():
    assert load_plan(Path(__file__).parents[4] / "examples/hsdp-2x4.yaml") == plan_mesh(8, replicate=2)


TWO_BY_FOUR = {
    "fsdp": f"parallelism_config: {{fsdp: {{{REP}: 2}}, tp: null}}",
    "fsdp2": f"parallelism_config: {{fsdp: null, fsdp2: {{{REP}: 2}}}}",
    "bare": f"fsdp: {{{REP}: 2}}",
    "trainer": f"trainer: {{fsdp_config: {{{REP}: 2}}}}",
    "parameters": f"parameters: {{parallelism_config: {{fsdp: {{{REP}: 2}}}}}}",
    "json": json.dumps({"name": "\N{ROCKET}", "fsdp_config": {REP: 2}}, indent="\t"),
    "bom and crlf": PLAIN.replace("\n", "\r\n").encode("utf-8-sig"),
    "utf-16": PLAIN.encode("utf-16"),
    "document markers": f"---\n{PLAIN}---\n",
    "alias": f"_fsdp_config: &base {{{REP}: 2}}\nfsdp_config: *base",
    "merges": f"a: &a {{{REP}: 8}}\nb: &b {{<<: *a, {REP}: 2}}\nfsdp_config: {{<<: *b}}",
    "quoted": f"fsdp_config: {{{REP}: '2', data_parallel_shard_degree: '-1'}}",
    "float": f"fsdp_config: {{{REP}: 2.0, data_parallel_shard_degree: 4e0}}",
    "nulls": f"fsdp_config: {{{REP}: 2, data_parallel_shard_degree: ~, device_mesh: ~}}\ntp_config:",
    "empty tp": PLAIN + "tp_config: {}",
    "tp of 1": PLAIN + f"tp_config: {{{TP}: 1, strategy: ffn}}",
    "grid": "fsdp_config: {device_mesh: [[0, 1, 2, '3'], [4, 5, 6, 7.0]]}",
    "grid, tp of 1": f"fsdp_config: {{device_mesh: [[0, 1, 2, 3], [4, 5, 6, 7]]}}\ntp_config: {{{TP}: 1}}",
    "grid, level of 1": "fsdp_config: {device_mesh: [[[0], [1], [2], [3]], [[4], [5], [6], [7]]]}",
    "shape": "fsdp_config: {device_mesh: [2, 4]}",
    "shape with -1": "fsdp_config: {device_mesh: [-1, 4]}",
    "shape and degree": f"fsdp_config: {{device_mesh: [2, 4], {REP}: 2}}",
    "odd values elsewhere": PLAIN + "day: 2024-13-45\nop: =\n1: one\nn: 0x_",
    "broken interpolations elsewhere": PLAIN + "a: ${oc.env:UNSET_}\nb: echo ${PATH%:*} ${\nc: ???",
    "interpolation": f"v: {{n: [1, 2]}}\nfsdp_config:\n  {REP}: ${{v.n[1]}}",
    "relative": f"trainer:\n  n: 2\n  fsdp_config:\n    {REP}: ${{..n}}\nn: 4",
    "nested": f"size: big\nn: {{big: 2}}\nfsdp_config:\n  {REP}: ${{n.${{size}}}}",
    "whole block": f"shared: {{fsdp: {{{REP}: 2}}}}\nparallelism_config: ${{shared}}",
    "parameters as root": f"n: 4\nparameters:\n  n: 2\n  fsdp_config:\n    {REP}: ${{n}}",
    "default": f"fsdp_config:\n  {REP}: ${{oc.decode:${{oc.env:UNSET_,2}}}}",
    "select": f"fsdp_config:\n  {REP}: ${{oc.select:nodes,2}}",
    "older keys": PLAIN + "  min_params: 1e8\n  flatten_parameters: false",
}


@pytest.mark.parametrize("content", TWO_BY_FOUR.values(), ids=TWO_BY_FOUR)
def test_ways_to_write_two_by_four(read, content):
    assert read(content).plan == plan_mesh(8, replicate=2)


@pytest.mark.parametrize("block", ["{}", "{device_mesh: [8]}", "{device_mesh: [0, 1, 2, 3, 4, 5, 6, 7]}"])
def test_ways_to_write_a_flat_mesh(read, block):
    assert read(f"fsdp_config: {block}").plan == plan_mesh(8)


def test_a_grid_of_two_levels_with_tp_is_shard_by_tensor(read):
    config = read(f"fsdp_config: {{device_mesh: [[0, 3], [1, 4], [2, 5]]}}\ntp_config: {{{TP}: 2}}", None)
    assert (config.plan.names, config.plan.ranks) == ((SHARD, TENSOR), [[0, 3], [1, 4], [2, 5]])


def test_settings_come_back_resolved(read, monkeypatch):
    monkeypatch.setenv("NODES", "2")
    config = read(f"""
        kind: sharded
        trainer:
          fsdp_config:
            {REP}: ${{oc.env:NODES}}
            state_dict_type: ${{kind}}
          tp_config: {{{TP}: 2.0}}
        """)
    assert (config.block, config.fsdp) == ("trainer.fsdp_config", {REP: 2, "state_dict_type": "sharded"})
    assert (config.tp_block, config.tp) == ("trainer.tp_config", {TP: 2})
    assert (config.plan.shape, config.from_grid) == ((2, 2, 2), False)


@pytest.mark.parametrize(
    ("content", "given", "expected"),
    [
        (PLAIN + "compute: {gpus: 16}", None, (16, "from compute.gpus")),
        (PLAIN + "compute: {gpus: null}\ngpu_num: '32'", None, (32, "from gpu_num")),
        (PLAIN + "compute: {gpus: 16}", 4, (4, "given")),
        (PLAIN + "  data_parallel_shard_degree: 3", None, (6, "from the degrees")),
        ("fsdp_config: {device_mesh: [[0], [1]]}", None, (2, "from the grid")),
    ],
)
def test_world_size(read, content, given, expected):
    config = read(content, given)
    assert (config.plan.world_size, config.world_size_reason) == expected


@pytest.mark.parametrize(
    ("content", "overrides", "shape"),
    [
        (PLAIN, [f"fsdp_config.{REP}=8", f"fsdp_config.{REP}=4"], (4, 2)),
        (PLAIN, [f"fsdp_config.{REP}=null"], (8,)),
        (PLAIN, [f"tp_config={{{TP}: 2}}"], (2, 2, 2)),
        ("seed: 1", ["fsdp_config.device_mesh=[4,2]"], (4, 2)),
        (f"n: ???\nfsdp_config:\n  {REP}: ${{n}}", ["n=4"], (4, 2)),
        ("parameters: {fsdp_config: {}}", [f"fsdp_config.{REP}=4"], (4, 2)),
        ("parameters: {fsdp_config: {}}", [f"parameters.fsdp_config.{REP}=4"], (4, 2)),
        (f"a: &a {{{REP}: 2}}\nfsdp_config: *a", [f"a.{REP}=4"], (2, 4)),
        (f"a: {{{REP}: 2}}\nfsdp_config: ${{a}}", ["fsdp_config.verbose=true"], (2, 4)),
    ],
)
def test_overrides(write, content, overrides, shape):
    assert load_plan(write(content), 8, overrides=overrides).shape == shape


@pytest.mark.parametrize(
    ("block", "shape"),
    [
        ("fsdp_config", (2, 4)),
        ("fsdp", (4, 2)),
        ("trainer.parallelism_config.fsdp", (4, 2)),
        ("jobs.0.fsdp", (8,)),
    ],
)
def test_a_chosen_block_takes_only_its_own_tp_block(write, block, shape):
    others = f"trainer: {{parallelism_config: {{fsdp: {{}}, tp: {{{TP}: 2}}}}}}\njobs: [{{fsdp: {{}}}}]"
    assert load_plan(write(PLAIN + others), 8, block=block).shape == shape


@pytest.mark.parametrize(
    ("content", "option", "variable", "version"),
    [
        ("fsdp2: {}", 1, "2", 1),
        ("fsdp2: {}", None, "1", 1),
        ("fsdp: {}", None, "2", 2),
        ("fsdp2: {}", None, "two", 1),
        ("fsdp2: {}", None, "", 2),
        ("fsdp: {device_mesh: [0, 1]}", None, "", 2),
        ("fsdp: {device_mesh: [2]}", None, "", 1),
    ],
)
def test_fsdp_version(read, monkeypatch, content, option, variable, version):
    monkeypatch.setenv("FSDP_VERSION", variable)
    assert read(content, 2, fsdp_version=option).fsdp_version == version
