"""Planted hangs under two torchrun agents are explained by `attach`, and then from their dumps."""

import json
from pathlib import Path

import pytest
import torch
from click.testing import CliRunner

from harness.cli import main
from harness.emulation import build
from tests.support.agents import Job

RING = "TORCH_FR_BUFFER_SIZE" if torch.__version__ >= "2.8" else "TORCH_NCCL_TRACE_BUFFER_SIZE"
PLANTED = Path(__file__).with_name("planted.py")
# What attach says, and the verdict on the dumps.
HANGS = {
    "skipped": ("Deadlock: 3 of 3 ranks wait", "deadlock"),
    "crossed": ("Deadlock: 3 of 3 ranks wait", "deadlock"),
    "mismatch": ("Mismatch: ranks meet with different operations", "mismatch"),
    "killed": ("No answer from rank 2", None),
    "first_use": ("This is a first-use race on columns [0, 2] and rows [0, 2]", None),
}
USUAL = {("killed", "gloo"), ("crossed", "emulated")}


@pytest.fixture
def start(tmp_path):
    jobs = []

    def start(*arguments):
        if "emulated" in arguments:
            build.ensure(print)
        jobs.append(Job(tmp_path, [2, 1], *map(str, arguments), **{RING: "100"}))
        return jobs[-1]

    yield start
    for job in jobs:
        job.end()


@pytest.mark.parametrize(
    ("hang", "backend"),
    [
        pytest.param(hang, backend, marks=[pytest.mark.full_matrix] * ((hang, backend) not in USUAL))
        for hang in HANGS
        for backend in ("gloo", "emulated")
        if (hang, backend) != ("first_use", "gloo")
    ],
)
def test_it_is_explained(start, tmp_path, hang, backend):
    words, verdict = HANGS[hang]
    lines = enumerate(PLANTED.read_text().splitlines(), 1)
    places = [f"planted.py:{number}" for number, line in lines if hang in line.partition("  # ")[2].split()]
    job = start(PLANTED, hang, backend)
    assert all(job.finish())
    report = job.output.partition("mesh-harness, on rank")[2].partition("Traceback")[0]
    assert [wanted for wanted in (words, *places) if wanted not in report] == []
    assert ("emulated GPUs" in report) == (backend == "emulated")
    assert job.output.count("mesh-harness, on rank") == 1

    if verdict and (backend == "emulated" or hasattr(torch._C._distributed_c10d, "_dump_fr_trace")):
        result = CliRunner().invoke(main, ["explain", str(tmp_path / "dumps"), "--json"])
        print((answer := json.loads(result.stdout))["report"])
        assert (result.exit_code, answer["verdict"]) == (1, verdict)
        assert places[-1] in answer["report"]


@pytest.mark.parametrize("backend", [pytest.param("gloo", marks=pytest.mark.full_matrix), "emulated"])
def test_a_long_pause_is_no_deadlock_and_is_not_aborted(start, backend):
    job = start(PLANTED, "pause", backend)
    assert job.finish() == [0, 0]
    assert "Suspected hang" in job.output
    assert "the wait is over" in job.output
    assert [
        word for word in ("Deadlock", "Mismatch", "No answer", "switched off") if word in job.output
    ] == []


def test_a_script_needs_no_edit(start, tmp_path):
    (tmp_path / "train.py").write_text(
        "import sys, torch, torch.distributed as dist\n"
        "dist.init_process_group(sys.argv[1])\n"
        "dist.irecv(torch.ones(1), (dist.get_rank() + 1) % 3).wait()\n"
    )
    job = start("-m", "harness", "attach", "--after=1", "--abort", "train.py", "gloo")
    assert all(job.finish())
    assert "Deadlock: 3 of 3 ranks wait" in job.output
    assert "recv #1 on world [0, 1], float32[1], for rank 1\n          train.py:3" in job.output
