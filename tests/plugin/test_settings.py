"""The plugin's options, and its absence where it is not wanted."""

import json
import shlex

import pytest

from harness.runtime.backends import gpus

RACE = """
import pytest, torch, torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh

def race():
    groups = init_device_mesh("cpu", (2, 2)).get_all_groups()[:: -1 if dist.get_rank() in (0, 3) else 1]
    for work in [dist.all_reduce(torch.ones(1), group=group, async_op=True) for group in groups]:
        work.wait()

@pytest.mark.world_size(4)
def test_marked():
    race()

def test_fixture(ranks):
    ranks.run(race, world_size=4)

@pytest.mark.world_size(4, lazy_groups=False)
def test_opted_out():
    race()
"""


def test_an_unrelated_project_pays_nothing(pytester):
    pytester.makepyfile(
        """
        import sys, psutil, pytest

        @pytest.mark.parametrize("ranks", [[1, 2]])
        def test_it(ranks):
            assert not {"torch", "numpy", "cloudpickle", "omegaconf"} & sys.modules.keys()
            assert psutil.Process().children() == []
        """
    )
    result = pytester.runpytest_subprocess()
    result.assert_outcomes(passed=1)
    result.stdout.no_fnmatch_line("mesh-harness:*")


def test_the_marker_can_be_left_to_the_suite(pytester, run_pytest):
    pytester.makeini("[pytest]\nranks_marker = false\nmarkers = world_size: ours")
    pytester.makepyfile(
        "import os, pytest\n@pytest.mark.world_size(2, 4)\ndef test_it(): assert 'RANK' not in os.environ"
    )
    run_pytest().assert_outcomes(passed=1)


def test_lazy_groups_for_a_whole_suite_with_reports_and_traces(pytester, run_pytest):
    pytester.makepyfile(test_it=RACE)
    run_pytest().assert_outcomes(passed=3)
    result = run_pytest("--ranks-lazy-groups", "--ranks-reports=out dir", "--ranks-trace=traces")
    result.assert_outcomes(passed=1, failed=2)
    result.stdout.fnmatch_lines(
        ["Again: pytest test_it.py::test_marked --ranks-backend=gloo --ranks-lazy-groups"]
    )
    assert ["first-use race" in file.read_text() for file in (pytester.path / "out dir").iterdir()] == [
        True
    ] * 2
    assert [bool(json.loads(file.read_text())["traceEvents"]) for file in pytester.path.glob("traces/*")] == [
        True
    ] * 3


def test_ini_settings_reach_the_ranks(pytester, run_pytest):
    pytester.makeini("[pytest]\nranks_timeout = 2\nranks_preload = colorsys wave")
    pytester.makepyfile(
        """
        import sys, time
        def test_preloaded(ranks):
            assert all(ranks.run(lambda: "wave" in sys.modules, timeout=60))
        def test_slow(ranks):
            ranks.run(time.sleep, 600)
        """
    )
    result = run_pytest()
    result.assert_outcomes(passed=1, failed=1)
    result.stdout.fnmatch_lines(["*did not finish within 2 s*"])


def test_a_failing_schedule_prints_the_command_that_replays_it(pytester, run_pytest):
    pytester.makepyfile(
        """
        import time, pytest, torch, torch.distributed as dist

        @pytest.mark.world_size(3)
        def test_it():
            if dist.get_rank() == 0:
                assert [dist.recv(torch.zeros(1)), dist.recv(torch.zeros(1))] == [1, 2]
            else:
                time.sleep(0.1 * (dist.get_rank() - 1))
                dist.send(torch.ones(1), 0)
        """
    )
    result = run_pytest("--ranks-schedules=20", "-x")
    again = next(line for line in result.outlines if line.startswith("Again: pytest"))
    assert "--ranks-schedule=" in again
    run_pytest(*shlex.split(again)[2:]).assert_outcomes(failed=1)


@pytest.mark.parametrize("flag", ["--ranks-backend=mpi", "--ranks-timeout=-1", "--ranks-schedules=0"])
def test_a_wrong_option_is_a_usage_error(run_pytest, flag):
    result = run_pytest(flag)
    assert result.ret == pytest.ExitCode.USAGE_ERROR
    result.stderr.fnmatch_lines(["ERROR: mesh-harness: * must be *"])


TOO_BIG = "import pytest\n@pytest.mark.world_size(2)\ndef test_it(): pass"


@pytest.mark.parametrize(
    ("machine", "flags", "status", "words"),
    [
        (gpus.Gpus(), ["--ranks-backend=nccl"], 4, "*nccl was asked for, but there is no usable GPU*"),
        (gpus.Gpus(problem="old driver"), ["--ranks-strict-gpu"], 4, "*torch cannot use: old driver*"),
        (
            gpus.Gpus(),
            ["--ranks-strict-gpu"],
            0,
            "mesh-harness: gloo on the CPU, because no GPU is visible*",
        ),
        (gpus.Gpus(("0",)), [], 0, "*1 on gloo; for want of GPUs, 1 fell back and 0 were skipped"),
        (gpus.Gpus(("0",)), ["--ranks-backend=nccl"], 1, "*0 fell back and 1 were skipped"),
        (
            gpus.Gpus(("0",)),
            ["--ranks-backend=nccl"],
            1,
            "FAILED: nccl was asked for, but no multi-rank test used it",
        ),
    ],
)
def test_a_gpu_job_cannot_go_green_without_its_gpus(
    pytester, run_pytest, monkeypatch, machine, flags, status, words
):
    monkeypatch.setattr(gpus, "find", lambda: machine)
    pytester.makepyfile(TOO_BIG)
    result = run_pytest("--ranks-backend=auto", *flags)
    assert result.ret == status
    pytest.LineMatcher(result.outlines + result.errlines).fnmatch_lines([words])


def test_a_flag_audits_and_records_each_marked_test(pytester, run_pytest):
    pytester.makepyfile(
        """
        import contextlib, pytest, torch, torch.distributed as dist

        @pytest.mark.world_size(2)
        @pytest.mark.parametrize("syncs", [True, False])
        def test_step(syncs):
            model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1))
            with contextlib.nullcontext() if syncs else model.no_sync():
                model(torch.ones(1, 1) + dist.get_rank()).backward()
            torch.optim.SGD(model.parameters()).step()
        """
    )
    result = run_pytest("--ranks-audit", "--ranks-record=records")
    result.assert_outcomes(passed=1, failed=1)
    result.stdout.fnmatch_lines(
        ["*TrainingFault on ranks 0, 1*", "*Again: *--ranks-audit*", "*no fault in 1"]
    )
    assert len([*pytester.path.glob("records/*/record.json")]) == 2
