"""Suites that were written without the harness, as Composer's was."""

import pytest

SUITE = """
import os, pytest, torch.distributed as dist

def test_plain():
    assert not dist.is_initialized()

@pytest.mark.world_size(1)
def test_one():
    assert not dist.is_initialized()

@pytest.mark.world_size(2)
def test_two(request):
    assert os.environ["WORLD_SIZE"] == "2" and dist.is_initialized() == ("LAUNCHED" not in os.environ)
    assert request.session.items == [request.node]

@pytest.mark.parametrize("size", [pytest.param(3, marks=pytest.mark.world_size(3))])
def test_three(size):
    assert dist.get_world_size() == size

@pytest.mark.world_size(2)
def test_unwanted():
    assert False
"""

CONFTEST = """
import os, pytest
WORLD_SIZE = int(os.environ.get("WORLD_SIZE", 1))

def size(item):
    return item.get_closest_marker("world_size", pytest.mark.world_size(1).mark).args[0]

def pytest_collection_modifyitems(config, items):
    unfit = [item for item in items if size(item) != {now} or "unwanted" in item.name]
    {drop}
"""
READ_LATE = 'int(os.environ.get("WORLD_SIZE", 1))'
DESELECT = "config.hook.pytest_deselected(items=unfit); items[:] = [i for i in items if i not in unfit]"
SKIP = "[item.add_marker(pytest.mark.skip) for item in unfit]"


@pytest.fixture
def suite(pytester):
    def write(now=READ_LATE, drop=DESELECT):
        pytester.makeini("[pytest]\nmarkers = world_size(n)\nfilterwarnings = error")
        pytester.makeconftest(CONFTEST.format(now=now, drop=drop))
        pytester.makepyfile(SUITE)

    return write


@pytest.mark.parametrize("now", [READ_LATE, "WORLD_SIZE"], ids=["in the hook", "at import"])
def test_tests_that_a_conftest_deselects_by_size_run_on_ranks(suite, run_pytest, now):
    suite(now)
    result = run_pytest()
    result.assert_outcomes(passed=4, deselected=1)
    result.stdout.fnmatch_lines(["multi-rank tests: 0 on NCCL, 2 on gloo", "*1 multi-rank test deselected"])


def test_so_do_those_that_it_skips(suite, run_pytest):
    suite(drop=SKIP)
    run_pytest().assert_outcomes(passed=4, skipped=1)


def test_under_the_suites_own_launcher_its_tests_stay_where_they_are(suite, run_pytest, monkeypatch):
    suite()
    for name, value in {"RANK": "1", "WORLD_SIZE": "2", "LAUNCHED": ""}.items():
        monkeypatch.setenv(name, value)
    run_pytest().assert_outcomes(passed=1, deselected=4)


def test_a_suite_may_have_its_own_subject_flag(pytester, run_pytest):
    pytester.makeconftest("def pytest_addoption(parser): parser.addoption('--subject', type=int)")
    pytester.makepyfile(
        "import pytest\n@pytest.mark.world_size(2)\n"
        "def test_it(pytestconfig): assert pytestconfig.getoption('subject') == 5"
    )
    run_pytest("--subject=5").assert_outcomes(passed=1)


def test_a_preloaded_module_that_is_also_a_plugin_is_no_error(pytester, run_pytest):
    pytester.makeini("[pytest]\nfilterwarnings = error")
    pytester.syspathinsert()
    pytester.makepyfile(a_plugin="", test_it="import pytest\n@pytest.mark.world_size(2)\ndef test_it(): pass")
    run_pytest("-p", "a_plugin", "--ranks-preload=a_plugin").assert_outcomes(passed=1)


def test_the_checks_count_as_multi_rank_tests(pytester, run_pytest):
    pytester.makepyfile(
        """
        import harness
        from harness import assert_checkpoint_round_trips as round_trips

        def helper(): harness.assert_trains_like_one_process()
        def test_through_a_helper(): helper()
        def test_by_another_name(): round_trips()
        def test_plain(): pass
        """
    )
    run_pytest("--ranks-schedules=3", "--collect-only").stdout.fnmatch_lines(["*7 tests collected*"])
