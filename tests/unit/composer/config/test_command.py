import json
import re
import shlex
import subprocess
import sys
from pathlib import Path

from click.testing import CliRunner
from expecttest import assert_expected_inline

from harness.cli import main

ROOT = Path(__file__).parents[4]
EXAMPLE = ROOT / "examples/hsdp-2x4.yaml"


def python(*arguments):
    return subprocess.run([sys.executable, *arguments], capture_output=True, text=True, cwd=ROOT, timeout=60)


def test_a_large_mesh_is_abridged(write):
    path = write("fsdp_config: {data_parallel_replicate_degree: 2}\ntp_config: {tensor_parallel_degree: 16}")
    result = CliRunner().invoke(main, ["plan", path, "--world-size", "1024"])
    assert_expected_inline(
        result.output,
        """\
Config      train.yaml (fsdp_config, tp_config)
Mesh        data_parallel_replicate 2 x data_parallel_shard 32 x tensor_parallel 16
World size  1024 (given)
FSDP        version 1 (Composer's default)

                 tensor       0     1     2     3     4     5   ...    15
                        +------------------------------------------------
  replicate 0  shard 0  |     0     1     2     3     4     5   ...    15
  replicate 0  shard 1  |    16    17    18    19    20    21   ...    31
  replicate 0  ...      |
  replicate 0  shard 31 |   496   497   498   499   500   501   ...   511
  replicate 1  shard 0  |   512   513   514   515   516   517   ...   527
  replicate 1  shard 1  |   528   529   530   531   532   533   ...   543
  replicate 1  ...      |
  replicate 1  shard 31 |  1008  1009  1010  1011  1012  1013   ...  1023

data_parallel_replicate: 512 groups of 2
  [0, 512] [1, 513] [2, 514] [3, 515] [4, 516] [5, 517]
  ... [511, 1023]
data_parallel_shard: 32 groups of 32
  [0, 16, 32, 48, 64, 80, ..., 496]
  [1, 17, 33, 49, 65, 81, ..., 497]
  [2, 18, 34, 50, 66, 82, ..., 498]
  [3, 19, 35, 51, 67, 83, ..., 499]
  [4, 20, 36, 52, 68, 84, ..., 500]
  [5, 21, 37, 53, 69, 85, ..., 501]
  ...
  [527, 543, 559, 575, 591, 607, ..., 1023]
tensor_parallel: 64 groups of 16
  [0, 1, 2, 3, 4, 5, ..., 15]
  [16, 17, 18, 19, 20, 21, ..., 31]
  [32, 33, 34, 35, 36, 37, ..., 47]
  [48, 49, 50, 51, 52, 53, ..., 63]
  [64, 65, 66, 67, 68, 69, ..., 79]
  [80, 81, 82, 83, 84, 85, ..., 95]
  ...
  [1008, 1009, 1010, 1011, 1012, 1013, ..., 1023]
""",
    )


def test_json_is_alone_on_stdout():
    result = python("-m", "harness", "plan", str(EXAMPLE), "--json")
    answer = json.loads(result.stdout)
    assert answer["names"] == ["data_parallel_replicate", "data_parallel_shard"]
    assert (answer["shape"], answer["world_size"], answer["fsdp_version"]) == ([2, 4], 8, 2)
    assert answer["ranks"] == [[0, 1, 2, 3], [4, 5, 6, 7]]
    assert result.stderr.splitlines() == [f"Warning: {warning}" for warning in answer["warnings"]] != []


def test_options_reach_the_reader(write):
    path = write("fsdp_config: {}\nparallelism_config: {fsdp: {}}")
    options = (
        "--block fsdp_config fsdp_config.data_parallel_replicate_degree=3 --world-size 6 --fsdp-version 2"
    )
    output = CliRunner().invoke(main, ["plan", path, *options.split()]).output
    assert "data_parallel_replicate 3 x data_parallel_shard 2" in output
    assert "version 2 (from --fsdp-version)" in output


def test_wrong_input_exits_2_and_its_text_stays_text(write):
    result = CliRunner().invoke(main, ["plan", write('fsdp_config: {"[red]mesh\\e[2J": 2}')], color=True)
    assert result.exit_code == 2
    assert_expected_inline(
        result.output,
        """\
Error: train.yaml: fsdp_config.'[red]mesh\\x1b[2J' is not a key that Composer knows. Did you mean device_mesh?
""",
    )


def test_nothing_heavy_is_imported():
    code = f"""
import sys
from harness import plan_mesh
print(sorted({{"torch", "yaml", "omegaconf", "hypothesis"}} & set(sys.modules)))
from harness.cli import main
main(["plan", {str(EXAMPLE)!r}], standalone_mode=False)
print(sorted({{"torch", "omegaconf", "hypothesis"}} & set(sys.modules)))
"""
    lines = python("-c", code).stdout.splitlines()
    assert (lines[0], lines[-1]) == ("[]", "[]")


def test_the_manual_shows_real_output(monkeypatch):
    monkeypatch.chdir(ROOT)
    sessions = re.findall(
        r"\$ mesh-harness (plan .*)\n((?:(?!```).*\n)*)", Path("docs/config.md").read_text()
    )
    assert sessions
    for command, output in sessions:
        assert CliRunner().invoke(main, shlex.split(command)).output == output
