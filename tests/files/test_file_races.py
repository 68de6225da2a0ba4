"""Races on files, planted and absent. The sleeps make each race come out well, as it usually does."""

import fcntl
import os
import shutil
import signal
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from importlib import metadata
from pathlib import Path
from types import SimpleNamespace

import pytest
import safetensors.torch
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp

import harness
from tests.support.programs import assert_names_its_lines, marked_places, ones

DATA = {"x": torch.ones(4)}


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def in_turn():
    """Rank 0 goes first, by luck alone."""
    time.sleep(0.3 * dist.get_rank())
    return dist.get_rank() == 0


def reads_too_soon():
    if in_turn():
        torch.save(DATA, "cache.pt")  # <-
    else:
        torch.load("cache.pt")  # <-


def appends_while_another_truncates():
    if in_turn():
        Path("table.csv").write_text("step,loss\n")  # <-
    else:
        with Path("table.csv").open("a") as table:  # <-
            print("1,0.5", file=table)


def clears_the_folder_of_a_log():
    if not in_turn():
        shutil.rmtree("logs")  # <-
    else:
        Path("logs").mkdir(exist_ok=True)
        with Path("logs/events").open("a") as log:  # <-
            print("begun", file=log)


def reads_before_safetensors_has_made_it():
    if in_turn():
        safetensors.torch.save_file(DATA, "model.safetensors")  # <-
    else:
        safetensors.torch.load_file("model.safetensors")  # <-


def saves_into_anothers_folder():
    if in_turn():
        Path("shards").mkdir()  # <-
    torch.save(DATA, f"shards/{dist.get_rank()}.pt")  # <-


def both_write():
    in_turn()
    Path("config.json").write_text("{}")  # <-


def both_write_after_resetting_signals():
    """As Lightning does after `fit`."""
    for number in range(signal.SIGRTMIN, signal.SIGRTMAX + 1):
        signal.signal(number, signal.SIG_DFL)
    in_turn()
    Path("config.json").write_text("{}")  # <-


def checks_and_then_makes():
    in_turn()
    if not Path("out").exists():  # <-
        Path("out").mkdir()  # <-


def removes_what_another_reads():
    if dist.get_rank() == 0:
        Path("old").mkdir(), Path("old/state").write_text("1")
    dist.barrier()
    if in_turn():
        Path("old/state").read_text()  # <-
    else:
        shutil.rmtree("old")  # <-


def only_queues_a_collective():
    dist.all_reduce(ones())
    torch.cuda.synchronize()
    if in_turn():
        torch.save(DATA, "cache.pt")  # <-
    dist.all_reduce(ones())
    if dist.get_rank():
        torch.load("cache.pt")  # <-


def does_not_join_its_thread():
    if dist.get_rank() == 0:
        threading.Thread(target=lambda: torch.save(DATA, "cache.pt")).start()  # <-
        time.sleep(0.3)
    dist.barrier()
    if dist.get_rank():
        torch.load("cache.pt")  # <-


def broadcasts_the_wrong_way():
    group = dist.new_group(backend="gloo")
    if in_turn():
        torch.save(DATA, "cache.pt")  # <-
    dist.broadcast(torch.ones(1), src=1, group=group)
    if dist.get_rank():
        torch.load("cache.pt")  # <-


RACY = [
    appends_while_another_truncates,
    clears_the_folder_of_a_log,
    reads_too_soon,
    reads_before_safetensors_has_made_it,
    saves_into_anothers_folder,
    both_write,
    both_write_after_resetting_signals,
    checks_and_then_makes,
    removes_what_another_reads,
    only_queues_a_collective,
    does_not_join_its_thread,
    broadcasts_the_wrong_way,
]


@pytest.mark.parametrize("program", RACY)
def test_a_race_is_named_with_both_lines(program):
    with pytest.raises(harness.FileRace) as caught:
        harness.run(program, backend="emulated")
    assert_names_its_lines(caught.value, program)


def handed_over(name, give, take):
    if dist.get_rank() == 0:
        torch.save(DATA, name)
        give()
    else:
        take()
        torch.load(name)


def waits_for(name):
    while not Path(name).exists():
        time.sleep(0.01)


def every_way_to_order():
    rank, store = dist.get_rank(), dist.distributed_c10d._get_default_store()

    def reduces():
        dist.all_reduce(x := ones())
        x.item()

    def receives():
        dist.recv(x := ones(), 0)
        x.cpu()

    def shares():
        dist.broadcast_object_list([rank], src=0)

    for name, give, take in [
        ("barrier", dist.barrier, dist.barrier),
        ("item", reduces, reduces),
        ("send", lambda: dist.send(ones(), 1), receives),
        ("objects", shares, shares),
        ("store", lambda: store.set("ready", "1"), lambda: store.wait(["ready"])),
        ("flag", Path("ready").touch, lambda: waits_for("ready")),
    ]:
        handed_over(name, give, take)
    if rank == 0:
        with ThreadPoolExecutor() as pool:
            pool.submit(torch.save, DATA, "thread").result()
        subprocess.run(["cp", "thread", "child"], check=True)
    dist.barrier()
    torch.load("thread"), torch.load("child")


def every_safe_habit():
    rank = dist.get_rank()
    os.makedirs("a/b/c", exist_ok=True)  # noqa: PTH103
    Path("d/e").mkdir(parents=True, exist_ok=True)
    in_turn()
    Path(f"f/{rank}").mkdir(parents=True, exist_ok=True), Path(f"f/{rank}/own").touch()
    with Path("a/log").open("a") as log:
        print(rank, file=log)
    with Path("a/lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not Path("a/cache").exists():
            torch.save(DATA, "a/cache")
    torch.load("a/cache")
    torch.save(DATA, f"a/part-{rank}")
    Path(f"a/part-{rank}").replace("a/whole")
    torch.load("a/whole")
    dcp.save(DATA, checkpoint_id="dcp")
    dcp.load({"x": torch.zeros(4)}, checkpoint_id="dcp")


@pytest.mark.parametrize("backend", ["gloo", "emulated"])
@pytest.mark.parametrize("program", [every_way_to_order, every_safe_habit])
def test_no_false_alarm(program, backend):
    assert harness.run(program, backend=backend) == [None, None]


def test_a_node_local_path_races_only_within_its_node():
    def writes():
        Path("scratch").mkdir(exist_ok=True), Path("scratch/x").write_text("1")

    assert harness.run(writes, nodes=2, node_local="scratch") == [None, None]
    with pytest.raises(harness.FileRace, match="two ranks write scratch/x"):
        harness.run(writes, world_size=4, nodes=2, node_local="scratch")


def test_a_race_can_be_a_warning_be_ignored_or_be_off():
    with pytest.warns(harness.GpuWarning, match="FileRace"):
        harness.run(both_write, file_races="warn")
    assert harness.run(both_write, file_races="off") == [None, None]
    assert harness.run(both_write, ignore_race=marked_places(both_write)) == [None, None]
    with pytest.raises(harness.FileRace):
        harness.run(both_write, ignore_race=marked_places(reads_too_soon))


@pytest.mark.parametrize(
    ("function", "is_known"), [("download_checkpoint", True), ("save_checkpoint", False)]
)
def test_a_known_race_is_one_warning_at_the_librarys_line(function, is_known, monkeypatch):
    def program():
        source = f"def {function}():\n  with open('state.pt', 'w') as file: file.write('1')"
        exec(compile(source, "/site-packages/composer/utils/checkpoint.py", "exec"), names := {})
        names[function]()

    real = metadata.distributions
    monkeypatch.setattr(
        metadata, "distributions", lambda **kw: [SimpleNamespace(version="0.32.1")] if kw else real()
    )
    if is_known:
        with pytest.warns(harness.GpuWarning, match=r"(?s)known race in Composer.*checkpoint.py:2") as warned:
            harness.run(program)
        assert len(warned) == 1
    else:
        with pytest.raises(harness.FileRace):
            harness.run(program)
