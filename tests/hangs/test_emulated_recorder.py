"""The emulated NCCL's Flight Recorder, against gloo's real one."""

import gc
import json
import pickle
import weakref

import pytest
import torch
import torch.distributed as dist
from expecttest import assert_expected_inline

import harness
from tests.support.programs import ones

C10D = torch._C._distributed_c10d


def calls_of_each_kind():
    rank, pair = dist.get_rank(), dist.new_group([0, 1], group_desc="pair")
    dist.all_reduce(tensor := ones(2, 3))
    dist.all_gather([ones(2), ones(2)], ones(2), group=pair)
    message = ones(4, dtype=torch.int64)
    (dist.recv if rank else dist.send)(message, 1 - rank)
    for work in dist.batch_isend_irecv([dist.P2POp(dist.irecv if rank else dist.isend, message, 1 - rank)]):
        work.wait()
    dist.barrier()
    torch.cuda.synchronize()
    held = weakref.ref(tensor)
    del tensor
    gc.collect()
    return pickle.loads(C10D._dump_nccl_trace()), json.loads(C10D._dump_nccl_trace_json()), held() is not None


@pytest.mark.filterwarnings("ignore:First-use hazard")
def test_each_call_is_recorded_as_nccl_would():
    dump, as_json, holds_a_tensor = harness.run(calls_of_each_kind, world_size=2, backend="emulated")[1]
    keys = [
        "process_group",
        "collective_seq_id",
        "p2p_seq_id",
        "profiling_name",
        "output_sizes",
        "input_dtypes",
        "state",
    ]
    assert_expected_inline(
        "\n".join(" ".join(str(entry[key]) for key in keys) for entry in dump["entries"]),
        """\
('0', 'default_pg') 1 0 nccl:all_reduce [[2, 3]] ['Float'] completed
('1', 'pair') 1 0 nccl:all_gather [[2, 2]] ['Float'] completed
('0', 'default_pg') 1 1 nccl:recv 1<-0 [[4]] ['Long'] completed
('0', 'default_pg') 1 2 nccl:recv 1<-0 [[4]] ['Long'] scheduled
('0', 'default_pg') 1 2 nccl:coalesced [] [] completed
('0', 'default_pg') 2 2 nccl:all_reduce_barrier [[1]] ['Float'] completed""",
    )
    assert not holds_a_tensor
    assert dump["pg_config"]["1"] == {"name": "1", "desc": "pair", "ranks": "[0, 1]"}
    assert "calls_of_each_kind" in [frame["name"] for frame in dump["entries"][0]["frames"]]
    assert as_json["entries"][0].keys() == dump["entries"][0].keys() - {"frames"}


def dump_of_three_calls(name):
    for _ in range(3):
        dist.all_reduce(tensor := ones())
    tensor.item()
    return pickle.loads(getattr(C10D, name)())


@pytest.mark.skipif(torch.__version__ < "2.9", reason="this gloo's Flight Recorder is absent or older")
def test_the_ring_wraps_and_has_torchs_own_keys(monkeypatch):
    monkeypatch.setenv("TORCH_FR_BUFFER_SIZE", "2")
    (real,) = harness.run(dump_of_three_calls, "_dump_fr_trace", world_size=1, backend="gloo")
    (ours,) = harness.run(dump_of_three_calls, "_dump_nccl_trace", world_size=1, backend="emulated")
    assert [entry["record_id"] for entry in ours["entries"]] == [1, 2]
    assert (ours.keys(), ours["version"]) == (real.keys(), real["version"])
    assert ours["entries"][-1].keys() == real["entries"][-1].keys()
    assert ours["pg_status"]["0"].keys() == real["pg_status"]["0"].keys()
