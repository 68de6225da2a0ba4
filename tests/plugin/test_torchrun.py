"""The suite in place under two torchrun agents on loopback, each standing for a node."""

import xml.etree.ElementTree as ElementTree

import pytest

from tests.support.agents import Job, kill_agent, kill_tree
from tests.support.programs import wait_until

HEAD = "import os, pathlib, time, pytest, torch, torch.distributed as dist, harness\n"


@pytest.fixture
def start(tmp_path):
    jobs = []

    def start(source, *arguments, ranks_a_node=1):
        (tmp_path / "test_it.py").write_text(HEAD + source)
        jobs.append(Job(tmp_path, [ranks_a_node] * 2, "-m", "pytest", "--ranks-backend=gloo", *arguments))
        return jobs[-1]

    yield start
    for job in jobs:
        job.end()


def test_every_node_fails_and_each_failure_is_reported_once(start, tmp_path):
    job = start(
        """
LAUNCHED = os.getpid()

@pytest.mark.world_size(2, 4)
def test_in_place(shared_tmp_path):
    (shared_tmp_path / str(dist.get_rank())).touch()
    dist.barrier()
    assert (os.getpid(), len(os.listdir(shared_tmp_path)), os.environ["NODE_RANK"]) == (LAUNCHED, 4, str(dist.get_rank() // 2))

def test_plain():
    assert False

@pytest.mark.world_size(4)
def test_one_fails():
    assert dist.get_rank() != 3
    dist.barrier()

@pytest.mark.world_size(4)
def test_hang():
    if dist.get_rank() != 2:
        dist.barrier()

def test_run(ranks):
    assert ranks.run(dist.get_rank, world_size=4) == [0, 1, 2, 3]
    with pytest.raises(harness.Mismatch):
        ranks.run(lambda: dist.all_reduce(torch.ones(1 + dist.get_rank())), world_size=4)
    assert ranks.run(os.getpid, world_size=4)[int(os.environ["RANK"])] == LAUNCHED

@pytest.mark.world_size(4)
@pytest.mark.skipif(os.environ["RANK"] == "2", reason="not here")
def test_one_skips():
    pass

def test_another_size(ranks):
    ranks.run(int, world_size=3)

def test_leaves_early(ranks):
    assert os.environ["RANK"] != "1"
    ranks.run(int, world_size=4)

@pytest.mark.world_size(4)
def test_last():
    harness.build_mesh(harness.plan_mesh(4, replicate=2))
""",
        "--junitxml=out.xml",
        ranks_a_node=2,
    )
    assert job.finish() == [1, 1]
    for once in (
        "3 failed, 3 passed, 2 skipped, 2 deselected",
        "Failed on rank 3 of 4",
        "Failed on rank 1 of 4",
        "Ranks first differ",
    ):
        assert job.output.count(once) == 1, once
    assert len(list(ElementTree.parse(tmp_path / "out.xml").iter("testcase"))) == 8


def test_a_group_that_the_suite_made_is_left_alone(start, tmp_path):
    (tmp_path / "conftest.py").write_text(
        """
import pytest
from torch.distributed import init_process_group, distributed_c10d

@pytest.fixture(scope="session", autouse=True)
def world():
    init_process_group("gloo")
    return distributed_c10d._get_default_group()
"""
    )
    job = start(
        """
@pytest.mark.world_size(2)
@pytest.mark.parametrize("again", range(2))
def test_marked(world, again):
    dist.barrier()
    assert dist.group.WORLD is world

def test_run(ranks, world):
    assert ranks.run(lambda: dist.group.WORLD is world) == [True, True]
"""
    )
    assert job.finish() == [0, 0]
    assert job.output.count("3 passed") == 1


def test_ranks_that_collect_different_tests_stop(start):
    job = start(
        "@pytest.mark.world_size(2)\n@pytest.mark.parametrize('x', [os.environ['RANK']])\ndef test_it(x): pass"
    )
    assert job.finish() == [1, 1]
    assert job.output.count("test_it.py::test_it[1]: only on rank 1") == 1


STUCK = """
@pytest.mark.world_size(2)
def test_stuck():
    dist.barrier()
    pathlib.Path(f"started{dist.get_rank()}").touch()
    if dist.get_rank() == SLEEPER:
        time.sleep(600)
    dist.barrier()
"""


@pytest.mark.parametrize("sleeper", [0, pytest.param(1, marks=pytest.mark.full_matrix)])
def test_a_hang_ends_the_job_at_the_deadline(start, sleeper):
    job = start(f"SLEEPER = {sleeper}{STUCK}", "--ranks-timeout=3")
    assert job.finish() == [1, 1]
    assert "did not finish within 3 s" in job.output and "test_it.py:8 in test_stuck" in job.output


@pytest.mark.parametrize(
    ("lost", "kill", "words"),
    [
        (1, kill_tree, "rank 1 of 2 went silent"),
        pytest.param(1, kill_agent, "rank 1 of 2 lost its torchrun agent", marks=pytest.mark.full_matrix),
        pytest.param(0, kill_tree, "the first node is gone", marks=pytest.mark.full_matrix),
    ],
)
def test_a_lost_node_ends_the_job(start, tmp_path, lost, kill, words):
    job = start(f"SLEEPER = {lost}{STUCK}", "--ranks-timeout=60")
    wait_until(lambda: len(list(tmp_path.glob("started*"))) == 2, seconds=120)
    kill(job.agents[lost])
    assert job.finish()[1 - lost] == 1
    assert words in job.output


EACH_ON_ITS_OWN = """
import threading
from harness._util import clock
if os.environ["RANK"] == "1":  # this node's clock is an hour behind
    clock.shift(-3600)
pytestmark = pytest.mark.filterwarnings("error::pytest.PytestUnhandledThreadExceptionWarning")

@pytest.mark.world_size(2)
def test_red_a_late_thread():
    threading.Timer(0.5, lambda: 1 / 0).start()

@pytest.mark.world_size(2)
def test_green_the_next_one():
    time.sleep(0.7)
    from concurrent.futures import ThreadPoolExecutor
    os.kept = ThreadPoolExecutor(1)
    os.kept.submit(int).result()

@pytest.mark.world_size(2)
def test_red_rank_0_is_first():
    time.sleep(0.2 * dist.get_rank())
    raise KeyError(f"number {dist.get_rank()}")

def test_green_warm_groups(ranks):
    with harness.expect_warm_groups():
        ranks.run(lambda: None)

def test_green_each_run_has_its_backend(ranks):
    assert [ranks.run(dist.get_backend, backend=name)[0] for name in (None, "gloo")] == ["nccl", "gloo"]

@pytest.mark.world_size(2, backend="gloo")
def test_green_so_does_a_marker():
    assert dist.get_backend() == "gloo"

@pytest.mark.world_size(2)
def test_red_a_hang_on_the_device():
    dist.all_reduce(total := torch.ones(1, device="cuda"))
    if dist.get_rank():
        dist.all_reduce(total)
        total.item()

@pytest.mark.world_size(2)
def test_red_a_race():
    work = dist.all_reduce(total := torch.ones(1, device="cuda"), async_op=True)
    total.neg()
    work.wait()

@pytest.mark.world_size(2)
@pytest.mark.nccl_only
def test_green_training():
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1).cuda())
    model(torch.full([1], 2.0 * dist.get_rank(), device="cuda")).backward()
    assert model.module.weight.grad.item() == 1
"""


def test_each_test_has_its_own_threads_backend_and_blame(start):
    job = start(EACH_ON_ITS_OWN, "--ranks-backend=emulated", "-rA")
    assert job.finish() == [1, 1]
    assert "4 failed, 5 passed" in job.output and "FAILED test_it.py::test_green" not in job.output
    for words in (
        "[rank 0 of 2] KeyError: 'number 0'",
        "device - Deadlock",
        "race - StreamRace",
        "on emulated GPUs",
    ):
        assert words in job.output
