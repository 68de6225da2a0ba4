"""Backend, placement and skips are decided by pure functions, so they are tested with no GPU."""

import json
import tempfile
import threading

import pytest

from harness._util.errors import BackendUnavailable, WrongHardware
from harness.runtime.backends import choice, flight_recorder, gpus, named
from harness.runtime.backends.choice import Placement
from harness.runtime.backends.gpus import Gpus
from harness.runtime.local.processes import _torchruns_variables

NONE, BROKEN, TWO = (
    Gpus(),
    Gpus(problem="driver too old"),
    Gpus(("4", "GPU-ab"), "H100", "CUDA 12.6, NCCL 2.26"),
)


@pytest.fixture
def on(monkeypatch, tmp_path):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    return lambda machine: monkeypatch.setattr(gpus, "find", lambda: machine)


@pytest.mark.parametrize(
    ("requested", "size", "machine", "share", "expected"),
    [
        ("auto", 2, NONE, False, Placement("gloo")),
        ("auto", 2, BROKEN, False, Placement("gloo")),
        ("gloo", 2, TWO, False, Placement("gloo")),
        ("auto", 1, TWO, False, Placement("nccl")),
        ("nccl", 2, TWO, False, Placement("nccl")),
        ("auto", 3, TWO, False, Placement("gloo", fell_back=True)),
        ("nccl", 8, TWO, True, Placement("nccl")),
    ],
)
def test_placement(on, requested, size, machine, share, expected):
    on(machine)
    assert choice.place(requested, size, share) == expected


def test_too_few_gpus_is_a_skip_and_none_is_an_error(on):
    on(TWO)
    with pytest.raises(WrongHardware, match="needs 3 GPUs, and this machine has 2"):
        choice.place("nccl", 3)
    on(BROKEN)
    with pytest.raises(BackendUnavailable, match="driver too old") as caught:
        choice.place("nccl", 1)
    assert caught.type is not WrongHardware


def test_the_header_names_devices_and_versions(on):
    on(TWO)
    assert choice.describe("auto") == "NCCL on 2 x H100 (devices 4, GPU-ab; CUDA 12.6, NCCL 2.26)"


def test_cuda_visible_devices_is_respected():
    assert gpus.visible(None, 2) == ("0", "1")
    assert gpus.visible("5, GPU-ab,bad,7", 2) == ("5", "GPU-ab")


def environment(backend, rank, size):
    with named(backend).reserve(size) as added:
        found = _torchruns_variables(rank, size, 1, 1234) | added[rank]
    return [found.get(name) for name in ("CUDA_VISIBLE_DEVICES", "LOCAL_RANK", "NODE_RANK", "NCCL_HOSTID")]


def test_each_rank_indexes_the_borrowed_gpus_or_poses_as_a_node_to_share_one(on):
    on(Gpus(("4", "6")))
    assert environment("gloo", 1, 2) == ["", "1", "0", None]
    assert environment("nccl", 0, 1) == ["4", "0", "0", None]
    assert environment("nccl", 1, 2) == ["4,6", "1", "0", None]
    assert environment("nccl", 3, 4) == ["6", "0", "3", "mesh-harness-3"]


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
    monkeypatch.setenv(flight_recorder.FOLDER_SETTING, str(tmp_path))
    entry = {
        "profiling_name": "nccl:all_reduce",
        "collective_seq_id": 4,
        "process_group": ["0", "default_pg"],
    }
    dumps = {0: {"entries": [entry | {"state": "completed"}]}, 1: {"entries": [entry | {"state": "started"}]}}
    assert flight_recorder.attach(dumps).endswith(
        "rank 0  nothing unfinished\n  rank 1  nccl:all_reduce #4 on 0 default_pg: started"
    )
    assert json.loads(next(tmp_path.iterdir()).read_text())["1"] == dumps[1]
