"""`mesh-harness exec`: a command under its own launcher."""

import json
import os
import signal
import stat
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest

from tests.support.commands import MESH_HARNESS, environment, marked, mesh_harness
from tests.support.programs import is_alive, wait_until

SCRIPT = """\
import os, socket, sys, time, torch, torch.distributed as dist

def train(local, fault):
    if "RANK" not in os.environ:
        dist.init_process_group("nccl", f"file://{os.getcwd()}/store-0", rank=local, world_size=2)
    else:
        dist.init_process_group("nccl")
    torch.cuda.set_device(local)
    rank, x = dist.get_rank(), torch.ones(4, device="cuda")
    if fault == "once" and rank == 1 and os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
        raise OSError("a flaky disk")
    if fault == "race":
        dist.all_reduce(x, async_op=True)  # race
    if fault == "hang" and rank == 0:
        dist.all_reduce(x)  # hang
    elif fault == "mismatch":
        dist.all_reduce(x[rank:])  # mismatch
    elif not fault or fault == "once":
        dist.all_reduce(x)
    print(f"sum {x[0].item()} on {socket.gethostname()} {x.device}\\n", end="")

if __name__ == "__main__":
    if "RANK" in os.environ:
        train(int(os.environ["LOCAL_RANK"]), "".join(sys.argv[1:]))
    else:
        start, *faults = sys.argv[1:]
        for fault in faults:
            try:
                torch.multiprocessing.start_processes(train, (fault,), 2, start_method=start)
            except Exception:
                print("swallowed")
            os.system("rm -f store-*")
"""
TORCHRUN = "torchrun", "--local-addr=127.0.0.1", "--nproc-per-node=gpu"


@pytest.fixture(autouse=True)
def script(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "train.py").write_text(SCRIPT)
    return tmp_path / "train.py"


def test_each_job_of_a_command_is_judged_by_itself_and_a_swallowed_fault_still_fails(script):
    done = mesh_harness(
        "exec", "--report=r.json", "--", "python", script, "fork", "race", "", "hang", "mismatch"
    )
    assert done.returncode == 1, done.stdout
    report = json.loads(Path("r.json").read_text())
    assert (report["verdict"], report["command_status"]) == ("failed", 0)
    race, healthy, hang, mismatch = report["jobs"]
    assert (healthy["fault"], healthy["ranks"], healthy["backend"]) == (None, 2, "emulated")
    for job, kind, mark in (
        (race, "StreamRace", "race"),
        (hang, "Deadlock", "hang"),
        (mismatch, "Mismatch", "mismatch"),
    ):
        assert job["fault"]["kind"] == kind
        assert marked(script, mark) in job["fault"]["report"]
        assert job["fault"]["report"] in done.stdout


LATE = """\
import multiprocessing, os, sys, torch, torch.distributed as dist

def train(rank, turn):
    turn.wait()
    dist.init_process_group("nccl", f"file://{os.getcwd()}/store", rank=rank, world_size=2)
    if rank == 0 and sys.argv[1] == "hang":
        dist.all_reduce(torch.ones(4, device="cuda"))

if sys.argv[1] == "again":  # after a job to which rank 1 never came
    (turn := multiprocessing.Event()).set()
    (first := multiprocessing.get_context("fork").Process(target=train, args=(0, turn))).start()
    first.join()
    os.remove("store")
turns = [multiprocessing.Event() for rank in range(2)]
ranks = [multiprocessing.get_context("fork").Process(target=train, args=each) for each in enumerate(turns)]
for process in ranks:
    process.start()
for rank in 1, 0:
    turns[rank].set()
    ranks[rank].join()
"""


@pytest.mark.parametrize(("fault", "verdict"), [("hang", "Deadlock"), ("none", None)])
def test_a_rank_that_comes_after_its_peer_has_ended_is_of_the_same_job(script, fault, verdict):
    script.write_text(LATE)
    done = mesh_harness("exec", "--report=r.json", "--timeout=60", "--", "python", script, fault)
    (job,) = json.loads(Path("r.json").read_text())["jobs"]
    assert (job["ranks"], job["fault"] and job["fault"]["kind"]) == (2, verdict), done.stdout
    assert done.returncode == (1 if verdict else 0)


def test_a_new_process_does_not_take_an_empty_seat_in_an_earlier_job(script):
    script.write_text(LATE)
    done = mesh_harness("exec", "--timeout=60", "--", "python", script, "again")
    assert "Job 2, train.py: 2 ranks on 1 node: no fault found" in done.stdout


def test_spawned_ranks_pass_and_the_commands_own_status_is_passed_on():
    done = mesh_harness("exec", "--report=r.xml", "--", "sh", "-c", "python train.py spawn ''; exit 7")
    assert done.returncode == 7, done.stdout
    assert "cuda:1" in done.stdout and "2 ranks on 1 node: no fault found" in done.stdout
    suite = ElementTree.parse("r.xml").find("testsuite")
    assert (suite.get("tests"), suite.get("failures")) == ("2", "1")


@pytest.mark.full_matrix
def test_a_job_that_its_launcher_restarts_is_no_fault():
    done = mesh_harness(
        "exec", "--gpus=2", "--", *TORCHRUN, "--standalone", "--max-restarts=1", "train.py", "once"
    )
    assert done.returncode == 0, done.stdout
    assert "its launcher started it again" in done.stdout and "sum 2.0" in done.stdout


@pytest.mark.full_matrix
def test_torchrun_finds_its_other_node():
    done = mesh_harness("exec", "--gpus=1", "--nodes=2", "--", *TORCHRUN, "train.py")
    assert done.returncode == 0, done.stdout
    for words in "sum 2.0 on node-0 cuda:0", "sum 2.0 on node-1 cuda:0", "2 ranks on 2 nodes":
        assert words in done.stdout


LONE = """\
from safetensors.torch import save
import torch
x = torch.ones(4, device="cuda").to("cpu", non_blocking=True)
save({"x": x})  # race
"""


def test_a_process_without_a_group_is_checked_even_in_the_library_that_first_imports_torch(script):
    script.write_text(LONE)
    done = mesh_harness("exec", "--", "python", script)
    assert done.returncode == 1 and "StreamRace" in done.stdout and marked(script, "race") in done.stdout


@pytest.mark.parametrize(
    ("command", "status", "words"),
    [
        (["true"], 3, "No process of the command used a GPU"),
        (["python", "-I", "-c", "import torch"], 3, "imported torch without us"),
        (["no such; command"], 2, "no such; command"),
    ],
)
def test_what_cannot_be_checked_does_not_pass(command, status, words):
    done = mesh_harness("exec", "--", *command)
    assert (done.returncode, words in done.stdout) == (status, True), done.stdout


def test_a_python_without_torch_is_named():
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", "bare"], check=True)
    done = mesh_harness(
        "exec", "--", "bare/bin/python", "-c", "import torch", PYTHONPATH=str(Path(__file__).parents[2])
    )
    assert done.returncode == 3 and "bare/bin/python: it has no torch" in done.stdout, done.stdout


def test_the_users_sitecustomize_path_and_stdin_work_and_torch_is_not_imported(tmp_path):
    (tmp_path / "site").mkdir()
    (tmp_path / "site" / "sitecustomize.py").write_text("MINE = 'mine'")
    code = "import sys, sitecustomize as s; print(s.MINE, input(), {'torch', 'harness'} & set(sys.modules))"
    path = os.pathsep.join(filter(None, [str(tmp_path / "site"), os.environ.get("PYTHONPATH")]))
    assert (
        "mine typed set()"
        in mesh_harness("exec", "--", "python", "-c", code, input="typed", PYTHONPATH=path).stdout
    )


RESTORES_SIGNALS = """
import signal, time, torch
for number in signal.valid_signals() - {signal.SIGKILL, signal.SIGSTOP}:  # as Lightning does after `fit`
    if (handler := signal.getsignal(number)) is not None:
        signal.signal(number, handler)
time.sleep(600)  # sleeps
"""


def test_a_timeout_names_the_line_even_after_the_signals_were_restored(script):
    script.write_text(RESTORES_SIGNALS)
    done = mesh_harness("exec", "--timeout=12", "--", "python", script)
    assert done.returncode == 1 and "RunTimeout" in done.stdout and marked(script, "sleeps") in done.stdout


LEAVES_A_DAEMON = """
trap 'echo > trapped; exit 5' TERM
setsid sleep 600 & echo "$! $MESH_HARNESS_EXEC" > next; mv next daemon
while [ ! -e finish ]; do sleep 0.05; done
"""


@pytest.mark.parametrize("ending", [None, signal.SIGTERM, signal.SIGKILL])
def test_nothing_outlives_the_command(ending):
    with subprocess.Popen(
        [*MESH_HARNESS, "exec", "--", "sh", "-c", LEAVES_A_DAEMON], env=environment()
    ) as ours:
        wait_until(Path("daemon").exists)
        pid, folder = Path("daemon").read_text().split()
        assert stat.S_IMODE(Path(folder).stat().st_mode) == 0o700 and Path(folder, "socket").is_socket()
        ours.send_signal(ending) if ending else Path("finish").touch()
    wait_until(lambda: not is_alive(int(pid)) and not Path(folder).exists())
    assert Path("trapped").exists() == (ending == signal.SIGTERM)
