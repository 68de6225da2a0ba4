"""`--crash-test` on safe and unsafe saves, each of which passes when nothing kills the job."""

import re
import shlex
from pathlib import Path

import pytest

from tests.support.commands import marked, mesh_harness

JOB = Path(__file__).with_name("job.py")
RARELY = pytest.mark.full_matrix


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def crash_test(job, *options):
    return mesh_harness("run", "-n2", "--backend=emulated", "--crash-test=out", *options, JOB, *job.split())


@pytest.mark.parametrize(
    ("job", "options"),
    [
        ("one_file syncs", ["--power-loss"]),
        pytest.param("one_file opens-to-add", ["--file-races=off"], marks=RARELY),
        pytest.param("shards", [], marks=RARELY),
        pytest.param("shards cleans", [], marks=RARELY),
        pytest.param("asynchronous", [], marks=RARELY),
        pytest.param("one_file needs-a-flag", ["--resume-args=--resume"], marks=RARELY),
    ],
)
def test_a_safe_save_survives_every_kill(job, options):
    done = crash_test(job, *options)
    assert done.returncode == 0, done.stdout
    assert int(re.search(r"(\d+) of \1 possible kills tried.* None failed", done.stdout)[1]) > 5
    assert not Path("out").exists()


@pytest.mark.parametrize(
    ("job", "trouble", "fix"),
    [
        ("one_file forgets", "trains differently", "scheduler"),
        ("shards no-barrier", "does not start again", "dist.barrier()"),
        pytest.param("one_file deletes", "falls back further", "once the new one is complete", marks=RARELY),
        pytest.param(
            "asynchronous no-wait", "does not start again", "Wait for the asynchronous", marks=RARELY
        ),
        pytest.param("shards own-newest", "hangs when it is started again", "", marks=RARELY),
        pytest.param("one_file needs-a-flag", "falls back further", "--resume-args", marks=RARELY),
    ],
)
def test_an_unsafe_save_is_named(job, trouble, fix):
    done, fault = crash_test(job), job.split()[1]
    wanted = ["ResumeFault", trouble, fix, *([marked(JOB, fault)] if f"# {fault}" in JOB.read_text() else [])]
    assert (done.returncode, [each for each in wanted if each not in done.stdout]) == (1, []), done.stdout


def test_a_power_loss_drops_what_was_not_synced():
    done = crash_test("one_file", "--power-loss")
    assert (done.returncode, "Call os.fsync" in done.stdout) == (1, True), done.stdout


@RARELY
def test_the_printed_command_replays_the_kill():
    first = crash_test("one_file in-place").stdout
    again = mesh_harness(*shlex.split(re.search("Again: mesh-harness (.*)", first)[1]))
    (killed,) = re.findall(f"killed .*{marked(JOB, 'in-place')}", first)
    assert (again.returncode, killed in again.stdout, "Crash test: 1 of" in again.stdout) == (1, True, True)


@pytest.mark.parametrize(
    "launcher", [["python"], pytest.param(["torchrun", "--nproc-per-node=2"], marks=RARELY)], ids=str
)
def test_it_works_under_exec(launcher):
    done = mesh_harness("exec", "--crash-test=out", "--", *launcher, JOB, "one_file", "in-place")
    assert (done.returncode, marked(JOB, "in-place") in done.stdout) == (1, True), done.stdout


def test_a_folder_with_files_is_refused_and_kept():
    Path("out").mkdir(), Path("out/state").write_text("precious")
    done = crash_test("one_file")
    assert (done.returncode, Path("out/state").read_text()) == (2, "precious")


@pytest.mark.parametrize(
    ("job", "options", "why"),
    [
        ("one_file unseeded", [], "does not repeat"),
        ("one_file", ["--crash-test=other"], "does write into out"),
    ],
)
def test_it_says_when_it_has_no_answer(job, options, why):
    done = crash_test(job, *options)
    assert (done.returncode, why in done.stdout) == (3, True), done.stdout


@RARELY
def test_the_job_may_make_the_folders_parent():
    done = crash_test("one_file nested", "--crash-test=out/saves")
    assert (done.returncode, "None failed" in done.stdout) == (0, True), done.stdout
