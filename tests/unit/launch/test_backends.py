"""Backend, placement and skips are decided by pure functions, so they are tested with no GPU."""

import json
import tempfile
import threading

import pytest

from harness.errors import BackendUnavailable, WrongHardware
from harness.launch import backends, flight, gpus
from harness.launch.backends import Gpus, Placement

NONE, BROKEN, TWO = (
    Gpus(),
    Gpus(problem="driver too old"),
    Gpus(("4", "GPU-ab"), "H100", "CUDA 12.6, NCCL 2.26"),
)


@pytest.mark.parametrize(
    ("requested", "size", "machine", "share", "expected"),
    [
        ("auto", 2, NONE, False, Placement("gloo")),
        ("auto", 2, BROKEN, False, Placement("gloo")),
        ("gloo", 2, TWO, False, Placement("gloo")),
        ("auto", 1, TWO, False, Placement("nccl", 1)),
        ("nccl", 2, TWO, False, Placement("nccl", 2)),
        ("auto", 3, TWO, False, Placement("gloo", fell_back=True)),
        ("nccl", 8, TWO, True, Placement("nccl", 2)),
    ],
)
def test_placement(requested, size, machine, share, expected):
    assert backends.place(requested, size, machine, share) == expected


def test_too_few_gpus_is_a_skip_and_none_is_an_error():
    with pytest.raises(WrongHardware, match="needs 3 GPUs, and this machine has 2"):
        backends.place("nccl", 3, TWO)
    with pytest.raises(BackendUnavailable, match="driver too old") as caught:
        backends.place("nccl", 1, BROKEN)
    assert caught.type is not WrongHardware


def test_the_header_names_devices_and_versions():
    assert backends.describe("auto", TWO) == "NCCL on 2 x H100 (devices 4, GPU-ab; CUDA 12.6, NCCL 2.26)"


def test_cuda_visible_devices_is_respected():
    assert backends.visible(None, 2) == ("0", "1")
    assert backends.visible("5, GPU-ab,bad,7", 2) == ("5", "GPU-ab")


def environment(rank, size, devices):
    found = backends.rank_environment(rank, size, 1234, devices, {}, "lo")
    return [found.get(name) for name in ("CUDA_VISIBLE_DEVICES", "LOCAL_RANK", "NODE_RANK", "NCCL_HOSTID")]


def test_each_rank_indexes_the_borrowed_gpus_or_poses_as_a_node_to_share_one():
    assert environment(1, 2, []) == [None, "1", "0", None]
    assert environment(1, 2, ["4", "6"]) == ["4,6", "1", "0", None]
    assert environment(3, 4, ["4", "6"]) == ["6", "0", "3", "mesh-harness-3"]


def test_a_device_that_torch_cannot_use_is_a_problem(monkeypatch):
    monkeypatch.setattr(gpus, "has_nvidia_device", lambda: True)
    monkeypatch.setattr(gpus, "_LOOK", "raise RuntimeError('driver too old')")
    assert gpus._find.__wrapped__(None) == BROKEN
    assert gpus._find.__wrapped__("") == NONE  # hidden on purpose


def test_two_runs_never_hold_one_gpu(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    devices, order = ["0", "1", "2"], []

    def wants_all():
        with gpus.borrowed(devices, 3) as held:
            order.append(held)

    with gpus.borrowed(devices, 2) as first, gpus.borrowed(devices, 1) as second:
        waiter = threading.Thread(target=wants_all)
        waiter.start()
        waiter.join(0.2)
        order += [first, second]
    waiter.join()
    assert order == [["0", "1"], ["2"], devices]


def test_flight_recorders_dump_is_saved_and_summed_up(tmp_path, monkeypatch):
    monkeypatch.setenv(flight.FOLDER_SETTING, str(tmp_path))
    entry = {
        "profiling_name": "nccl:all_reduce",
        "collective_seq_id": 4,
        "process_group": ["0", "default_pg"],
    }
    dumps = {0: {"entries": [entry | {"state": "completed"}]}, 1: {"entries": [entry | {"state": "started"}]}}
    assert flight.attach(dumps).endswith(
        "rank 0  nothing unfinished\n  rank 1  nccl:all_reduce #4 on 0 default_pg: started"
    )
    assert json.loads(next(tmp_path.iterdir()).read_text())["1"] == dumps[1]
