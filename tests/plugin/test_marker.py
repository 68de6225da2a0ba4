"""Marked tests behave like ordinary ones."""

import json
import xml.etree.ElementTree as ElementTree

import pytest

HEAD = "import os, sys, threading, time, unittest, warnings, pytest, torch.distributed as dist\n"

HEALTHY = """
@pytest.fixture(autouse=True)
def events(shared_tmp_path, request):
    assert dist.is_initialized()  # so it never runs in the caller
    yield
    with open(f"{request.config.rootpath}/torn-down", "a") as file:
        file.write("x")

@pytest.fixture(scope="module")
def lock():
    return threading.Lock()

@pytest.mark.world_size(1, 3)
def test_sizes(world_size, lock, monkeypatch, capsys):
    monkeypatch.setenv("SEEN", "1")
    print("mine")
    assert dist.get_world_size() == world_size and capsys.readouterr().out == "mine\\n"

@pytest.mark.world_size(2)
class TestInAClass:
    @pytest.mark.parametrize("unpicklable", [threading.Lock()])
    def test_folders(self, tmp_path, shared_tmp_path, unpicklable, record_property):
        paths = [None, None]
        dist.all_gather_object(paths, (tmp_path, shared_tmp_path))
        assert paths[0][0] != paths[1][0] and paths[0][1] == paths[1][1]
        warnings.warn("from the ranks")
        record_property("answer", 42)

@pytest.mark.parametrize("world_size", [pytest.param(2, marks=pytest.mark.world_size(2))])
def test_composers_spelling(world_size):
    assert dist.get_world_size() == world_size

@pytest.mark.world_size(2)
class TestCase(unittest.TestCase):
    def test_method(self):
        self.assertEqual(dist.get_world_size(), 2)
"""


@pytest.mark.parametrize(
    "flags", [[], ["--import-mode=importlib"], ["--basetemp=base", "--cache-clear"]], ids=str
)
def test_fixtures_classes_parameters_and_warnings_work(pytester, run_pytest, flags):
    pytester.makepyfile(HEAD + HEALTHY)
    result = run_pytest("--junitxml=out.xml", "-W", "default", *flags)
    result.assert_outcomes(passed=5, warnings=1)
    assert len((pytester.path / "torn-down").read_text()) == 1 + 3 + 2 + 2 + 2
    suite = ElementTree.parse(pytester.path / "out.xml")
    assert [case.get("name") for case in suite.iter("testcase")][:2] == [
        "test_sizes[world_size1]",
        "test_sizes[world_size3]",
    ]
    assert [found.get("value") for found in suite.iter("property")] == ["42"]


OUTCOMES = """
pytestmark = pytest.mark.world_size(4)

@pytest.fixture
def breaks_in_setup():
    assert dist.get_rank() != 1, "no data"

@pytest.fixture
def breaks_in_teardown():
    yield
    assert dist.get_rank() != 3, "no cleanup"

@pytest.fixture
def cleans_up():
    yield
    print("cleaned")

def test_one(cleans_up):
    assert [dist.get_rank(), 0] != [2, 0]
    dist.barrier()

def test_all():
    dist.barrier()
    assert 1 + 1 == 3

def test_setup(breaks_in_setup):
    dist.barrier()

def test_teardown(breaks_in_teardown):
    pass

def test_no_raise():
    with pytest.raises(ZeroDivisionError):
        1 / (dist.get_rank() == 1)

def test_skip_beside_failure():
    if dist.get_rank() == 0:
        pytest.skip("bored")
    time.sleep(0.5)
    assert dist.get_rank() != 3

def test_skip_that_strands_the_rest():
    if dist.get_rank() == 0:
        pytest.skip("bored")
    dist.barrier()

def test_exit():
    dist.barrier()
    if dist.get_rank() == 1:
        os._exit(0)

def test_skip():
    pytest.skip("bored")

@pytest.mark.xfail(raises=KeyError, strict=True)
def test_xfail_on_one():
    if dist.get_rank() == 1:
        raise KeyError
    dist.barrier()

@pytest.mark.xfail(raises=KeyError)
def test_xfail_for_another_reason():
    raise (KeyError if dist.get_rank() else ValueError)

@pytest.mark.xfail(raises=harness.Deadlock, strict=True)
def test_xfail_by_deadlock():
    if dist.get_rank():
        dist.barrier()

@pytest.mark.xfail(strict=True)
def test_xpass():
    pass

@pytest.mark.world_size(0)
def test_bad_size():
    pass

def test_next_is_unharmed():
    dist.barrier()
"""


def test_each_outcome_names_its_rank_and_cause(pytester, run_pytest):
    pytester.makepyfile(test_it=f"{HEAD}import harness\n{OUTCOMES}")
    result = run_pytest("-ra")
    result.assert_outcomes(passed=1, failed=10, errors=1, skipped=1, xfailed=2)
    result.stdout.fnmatch_lines_random(
        [
            "FAILED *test_one - ?rank 2 of 4? assert ?2, 0? != ?2, 0?",
            ">       assert ?dist.get_rank(), 0? != ?2, 0?",
            "?rank 2? cleaned",
            "Again: pytest test_it.py::test_one --ranks-backend=gloo",
            "FAILED *test_all - ?ranks 0-3 of 4? assert (1 + 1) == 3",
            "ERROR *test_setup - ?rank 1 of 4? AssertionError: no data*",
            "Failed in teardown on rank 3 of 4.",
            "FAILED *test_no_raise - ?rank 1 of 4? Failed: DID NOT RAISE*",
            "FAILED *test_skip_beside_failure - ?rank 3 of 4? assert 3 != 3*",
            "  rank 0 * skipped before any call",
            "RankDied: rank 1 of 4 exited with status 0 before it finished.",
            "FAILED *test_xfail_for_another_reason - ?rank 0 of 4? ValueError",
            "?XPASS(strict)?*",
            "*world_size must be a whole number of at least 1, not 0",
        ]
    )
    result.stdout.no_fnmatch_line("*Connection *")


def test_every_rank_draws_the_same_hypothesis_examples(pytester, run_pytest):
    pytester.makepyfile(
        f"""{HEAD}from hypothesis import given, settings, strategies
@pytest.mark.world_size(2)
@settings(max_examples=10, deadline=None)
@given(strategies.integers())
def test_it(drawn):
    both = [None, None]
    dist.all_gather_object(both, drawn)
    assert both == [drawn, drawn]
"""
    )
    run_pytest().assert_outcomes(passed=1)


TWO = """
@pytest.mark.world_size(2)
def test_bad():
    print("said", dist.get_rank())
    assert dist.get_rank() == 0

@pytest.mark.world_size(2)
def test_good():
    if dist.get_rank() == 1:
        print("only on one")
"""


def test_exitfirst_last_failed_and_no_capture(pytester, run_pytest):
    pytester.makepyfile(HEAD + TWO)
    result = run_pytest("-x")
    result.assert_outcomes(failed=1)
    result.stdout.fnmatch_lines(["*Captured stdout call*", "?rank 1? said 1"])
    run_pytest("--lf").assert_outcomes(failed=1)
    run_pytest("-s", "-k", "good").stdout.fnmatch_lines(["*?rank 1? only on one"])


def test_xdist_and_coverage(pytester):
    pytest.importorskip("xdist")
    pytest.importorskip("pytest_cov")
    hang = "@pytest.mark.world_size(2)\ndef test_hang():\n    dist.get_rank() and dist.barrier()"
    pytester.makepyfile(test_it=HEAD + TWO + hang)
    result = pytester.runpytest_subprocess("-n", "2", "--cov=.", "--cov-report=json", "--ranks-backend=gloo")
    result.assert_outcomes(passed=1, failed=2)
    result.stdout.fnmatch_lines(["Deadlock: 1 of 2 ranks*"])
    result.stdout.fnmatch_lines(["FAILED *test_bad - ?rank 1 of 2? *"])
    result.stdout.fnmatch_lines(["mesh-harness: gloo on the CPU*", "multi-rank tests: 0 on NCCL, 3 on gloo"])
    assert (
        json.loads((pytester.path / "coverage.json").read_text())["files"]["test_it.py"]["missing_lines"]
        == []
    )


def test_pytest_timeout_stops_the_ranks_and_shows_where_they_were(pytester):
    pytester.makepyfile(
        test_it=f"""{HEAD}
pytestmark = pytest.mark.world_size(2)
def test_before(): pass
@pytest.mark.timeout(2)
def test_slow():
    time.sleep(600)
def test_after(): pass
"""
    )
    result = pytester.runpytest_subprocess("--ranks-backend=gloo")
    result.assert_outcomes(passed=2, failed=1)
    result.stdout.fnmatch_lines(["*Timeout*", "*test_it.py:7 in test_slow*"])


def test_a_module_that_is_unsafe_to_fork_is_collected_on_each_rank(pytester, run_pytest):
    pytester.makepyfile(
        f"""{HEAD}
IMPORTED_BY = os.getpid()
if "harness.runtime.local.rank_main" in sys.modules:  # not in the caller, which is this suite
    threading.Thread(target=time.sleep, args=(30,), daemon=True).start()

@pytest.mark.world_size(2)
def test_it():
    assert IMPORTED_BY == os.getpid()
    assert dist.get_rank() == 0
"""
    )
    run_pytest().stdout.fnmatch_lines(["FAILED * - ?rank 1 of 2? assert 1 == 0*"])


def test_spawned_ranks_run_marked_tests(pytester, run_pytest):
    pytester.makepyfile(HEAD + TWO)
    result = run_pytest("--ranks-start-method=spawn", "-k", "bad")
    result.stdout.fnmatch_lines(["FAILED * - ?rank 1 of 2? assert 1 == 0*"])


def test_one_rank_can_be_debugged(pytester):
    pytester.makepyfile(
        f"""{HEAD}
@pytest.mark.world_size(2)
def test_it():
    secret = 100 + dist.get_rank()
    breakpoint()
    dist.barrier()
    assert secret == 100
"""
    )
    typed = b"p secret * 2\ncontinue\np secret * 3\ncontinue\n"
    result = pytester.run(
        *pytester._getpytestargs(), "--ranks-pdb=1", "--ranks-backend=gloo", stdin=typed, timeout=120
    )
    result.stdout.fnmatch_lines(["*(Pdb) 202", "*(Pdb) 303", "*1 failed*"])
