"""What one rank excuses, or Python only prints, must not hide a failure."""

import pytest

HEAD = "import os, sys, threading, time, warnings, pytest, torch, torch.distributed as dist\n"

RED = """
pytestmark = pytest.mark.filterwarnings("error")

@pytest.mark.world_size(3)
@pytest.mark.parametrize("excuse", ["xfail", "skip"])
@pytest.mark.parametrize("fault", ["Mismatch", "Deadlock"])
def test_a_verdict_on_the_others(excuse, fault):
    pair = dist.new_group([1, 2])
    if dist.get_rank() == 0:
        getattr(pytest, excuse)("on rank 0")
    if fault == "Mismatch":
        dist.all_reduce(torch.ones(dist.get_rank()), group=pair)
    dist.recv(torch.ones(1), 3 - dist.get_rank())

@pytest.mark.world_size(3)
def test_a_late_failure_beside_a_rank_that_waits_for_an_xfail():
    if dist.get_rank() == 0:
        pytest.xfail("on rank 0")
    if dist.get_rank() == 1:
        dist.recv(torch.ones(1), 0)
    time.sleep(2.5)
    assert False

@pytest.mark.world_size(2)
def test_an_exit_beside_a_failure():
    if dist.get_rank() == 0:
        pytest.exit("nothing to do", returncode=0)
    time.sleep(0.5)
    assert False

@pytest.mark.world_size(2)
def test_a_thread_fails_after_the_body():
    threading.Timer(0.2, lambda: 1 / 0).start()

def test_a_warning_in_a_run(ranks):
    ranks.run(lambda: warnings.warn("old"))

def test_a_thread_fails_in_a_run(ranks):
    ranks.run(lambda: threading.Timer(0.1, lambda: 1 / 0).start())

def test_a_finaliser_fails_in_a_run(ranks):
    ranks.run(lambda: type("Bad", (), {"__del__": lambda self: 1 / 0})() and None)
"""

GREEN = """
from torch.distributed import init_process_group as start

@pytest.mark.world_size(2)
def test_a_function_that_was_imported_by_name():
    start("gloo")
    dist.barrier()

@pytest.mark.world_size(2)
def test_a_forked_child():
    if (child := os.fork()) == 0:
        sys.exit(3)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 3

@pytest.mark.filterwarnings("error", "ignore:old")
def test_an_ignored_warning(ranks):
    ranks.run(lambda: warnings.warn("old"))

def test_a_thread_that_fails_is_a_warning(ranks):
    with pytest.warns(pytest.PytestUnhandledThreadExceptionWarning, match="(?s)on rank 0.*ZeroDivision"):
        ranks.run(lambda: threading.Timer(0, lambda: 1 / 0).start(), world_size=1)
"""

INCREMENTAL = """
def pytest_runtest_makereport(item, call):
    if call.excinfo:
        item.parent.broken = True

def pytest_runtest_setup(item):
    if hasattr(item.parent, "broken"):
        pytest.xfail("an earlier step failed")
"""


def test_each_ends_red(pytester, run_pytest):
    pytester.makepyfile(HEAD + RED)
    result = run_pytest()
    result.assert_outcomes(failed=10)
    result.stdout.fnmatch_lines(
        ["FAILED *Mismatch-xfail* Mismatch: *", "FAILED *Deadlock-xfail* Deadlock: *"]
    )


def test_each_ends_green(pytester, run_pytest):
    pytester.makepyfile(HEAD + GREEN)
    run_pytest().assert_outcomes(passed=4)


def test_a_hook_in_the_caller_learns_of_a_failure(pytester, run_pytest):
    pytester.makeconftest(HEAD + INCREMENTAL)
    pytester.makepyfile(
        f"{HEAD}pytestmark = pytest.mark.world_size(2)\ndef test_a(): 1 / 0\ndef test_b(): pass"
    )
    run_pytest().assert_outcomes(failed=1, xfailed=1)


@pytest.mark.parametrize("status", [0, 7])
def test_an_exit_on_every_rank_ends_the_session(pytester, run_pytest, status):
    body = f"def test_a(): pytest.exit('enough', returncode={status})\ndef test_b(): 1 / 0"
    pytester.makepyfile(f"{HEAD}pytestmark = pytest.mark.world_size(2)\n{body}")
    assert run_pytest().ret == status


def test_a_run_that_the_hardware_rules_out_is_no_expected_error(pytester, run_pytest):
    body = "def test_a(ranks):\n with pytest.raises(RuntimeError): ranks.run(int)"
    pytester.makepyfile(f"{HEAD}@pytest.mark.nccl_only\n{body}")
    run_pytest().assert_outcomes(skipped=1)
