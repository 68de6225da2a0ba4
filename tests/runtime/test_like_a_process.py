"""A rank starts and ends as one of torchrun's processes would."""

import os
import sys
from pathlib import Path

import pytest
import torch.distributed as dist
from click.testing import CliRunner

import harness
from harness.cli import main
from tests.support.programs import total

HEAD = "import os, sys, tempfile, torch.distributed as dist\n"


@pytest.fixture
def run(tmp_path, monkeypatch):
    def run(source):
        Path("script.py").write_text(HEAD + source)
        return CliRunner().invoke(main, ["run", "-n", "2", "--backend=gloo", "script.py"])

    monkeypatch.chdir(tmp_path)
    return run


@pytest.mark.parametrize(
    ("ending", "status"),
    [("sys.exit(3)", 3), ("sys.exit()", 0), ("sys.exit('no')", 1), ("1 / 0", 1), ("", 0)],
)
def test_a_forked_child_has_its_own_status(ranks, ending, status):
    def program():
        if (child := os.fork()) == 0:
            return exec(ending, {"sys": sys})
        return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])

    assert ranks.run(program) == [status] * 2


UNFLUSHABLE = """
class Full:
    write = len
    def flush(self): raise OSError("disk full")
sys.stdout = Full()
"""
EXITS_LATE = """
STATUS = 4
class Guard:
    def __del__(self): os._exit(STATUS)
guard = Guard()
"""


@pytest.mark.parametrize(
    ("source", "words"),
    [
        (UNFLUSHABLE, "status 120, as stdout cannot be flushed"),
        (EXITS_LATE, "exited with status 4"),
        (f"{EXITS_LATE}guard.cycle = guard", "exited with status 4"),
    ],
    ids=["stdout", "finaliser", "cycle"],
)
def test_a_script_that_fails_as_it_shuts_down_fails(run, source, words):
    result = run(source)
    assert result.exit_code == 1 and words in result.output


@pytest.mark.parametrize("ending", ["", "1 / 0"])
def test_a_temporary_directory_is_removed(run, ending):
    result = run(f"sys.kept = tempfile.TemporaryDirectory(prefix='left', dir='.')\n{ending}")
    assert result.exit_code == bool(ending) and list(Path().glob("left*")) == []


def test_a_script_that_makes_no_group_is_told_so(run):
    silent, distributed = run(""), run("dist.init_process_group('gloo'); dist.destroy_process_group()")
    assert silent.exit_code == 0 and "The script never made a process group" in silent.output
    assert distributed.exit_code == 0 and "never made" not in distributed.output


def test_neighbours_hash_differently_unless_a_seed_is_set(ranks, monkeypatch):
    assert len(set(ranks.run(hash, "loss", world_size=4))) == 1  # this project's conftest sets one
    monkeypatch.delenv("PYTHONHASHSEED")
    first, second, third, _ = ranks.run(hash, "loss", world_size=4)
    assert first not in (second, third)


def test_a_long_message_is_no_trouble(ranks):
    def program():
        if dist.get_rank():
            raise ValueError("nccl socket " * 50_000)

    with pytest.raises(ValueError, match="nccl socket"):
        ranks.run(program, timeout=20)


def test_a_block_that_expects_warm_groups_reaches_the_ranks(ranks):
    with harness.expect_warm_groups():
        ranks.run(lambda: None)
        with pytest.raises(harness.ColdGroup):
            ranks.run(total)
