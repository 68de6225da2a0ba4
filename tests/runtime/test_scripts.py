"""`mesh-harness run` on unchanged torchrun-style scripts."""

import gzip

import pytest
from click.testing import CliRunner

import harness
from harness.cli import main

SCRIPT = """\
import sys, time, torch, torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh

if __name__ == "__main__":
    dist.init_process_group("gloo")
    rank = dist.get_rank()
    print("arguments", sys.argv[1:])
    log = open(f"log{rank}", "w"); log.write("kept")
    if "skip" in sys.argv and rank != 2:
        dist.barrier()
    if "raise" in sys.argv and rank == 1:
        raise KeyError("[bold]lost")
    if "race" in sys.argv:
        groups = init_device_mesh("cpu", (2, 2)).get_all_groups()[:: -1 if rank in (0, 3) else 1]
        [work.wait() for work in [dist.all_reduce(torch.ones(1), group=g, async_op=True) for g in groups]]
    if "sleep" in sys.argv:
        time.sleep(600)
    dist.destroy_process_group()
    sys.exit(3 if "exit" in sys.argv and rank == 3 else 0)
"""


@pytest.fixture
def run(tmp_path, monkeypatch):
    (tmp_path / "my_train.py").write_text(SCRIPT)
    monkeypatch.chdir(tmp_path)
    return lambda *arguments: CliRunner().invoke(main, ["run", "-n", "4", *arguments])


@pytest.mark.parametrize("target", [["my_train.py"], ["-m", "my_train"]])
def test_a_healthy_script_gets_its_arguments_and_exits_0(run, target, tmp_path):
    result = run(*target, "-n", "a b", "--help")
    assert result.exit_code == 0, result.output
    assert "[rank 3] arguments ['-n', 'a b', '--help']" in result.output
    assert (tmp_path / "log3").read_text() == "kept"


EXITING = """\
import atexit, gzip, multiprocessing, os, pathlib, pickle, time
class Mine: pass
packed = gzip.open("packed.gz", "wt"); packed.write("kept")
atexit.register(lambda: pathlib.Path("at exit").write_bytes(pickle.dumps(Mine())))
multiprocessing.get_context("fork").Process(target=lambda: (time.sleep(0.5), open("child", "w"))).start()
"""


def test_a_script_exits_as_under_python(run, tmp_path):
    (tmp_path / "exiting.py").write_text(EXITING)
    assert run("-n", "1", "exiting.py").exit_code == 0
    assert gzip.decompress((tmp_path / "packed.gz").read_bytes()) == b"kept"
    assert (tmp_path / "at exit").stat().st_size and (tmp_path / "child").exists()


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["my_train.py", "skip"], ["Deadlock: 3 of 4", "my_train.py:10"]),
        (["my_train.py", "raise"], ["Failed on rank 1 of 4", "KeyError: '[bold]lost'"]),
        (["my_train.py", "exit"], ["rank 3 of 4", "SystemExit(3)"]),
        (["--lazy-groups", "my_train.py", "race"], ["first-use race", "my_train.py:15"]),
        (["--timeout", "2", "my_train.py", "sleep"], ["RunTimeout", "my_train.py:17"]),
        (["--schedules", "3", "my_train.py", "raise"], ["Replay with --schedule=1"]),
        (["-m", "absent"], ["No module named absent"]),
    ],
)
def test_a_fault_is_reported_and_exits_1(run, arguments, words):
    result = run(*arguments)
    assert result.exit_code == 1
    assert [word for word in words if word not in result.stdout] == [], result.output


@pytest.mark.parametrize(
    ("arguments", "words"),
    [(["absent.py"], "no script 'absent.py'"), (["-n", "9999", "my_train.py"], "MESH_HARNESS_MAX_RANKS")],
)
def test_wrong_usage_exits_2(run, arguments, words):
    result = run(*arguments)
    assert (result.exit_code, words in result.output) == (2, True)


def test_the_debug_log_shows_each_message(run, caplog):
    caplog.set_level("DEBUG", "harness")
    assert run("my_train.py").exit_code == 0
    assert any(message.startswith("rank 3: Done(") for message in caplog.messages)


def test_the_version():
    assert CliRunner().invoke(main, ["--version"]).output.endswith(f" {harness.__version__}\n")
