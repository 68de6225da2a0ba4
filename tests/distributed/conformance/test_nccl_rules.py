"""Each rule of NCCL that the emulation claims. On real GPUs, a failure here is a fault of the emulation."""

import os
import time
import weakref
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch.distributed import ReduceOp, _functional_collectives

import harness
from tests.support.programs import ones, total

pytestmark = pytest.mark.nccl_only
one_gpu, on_two = pytest.mark.one_gpu, pytest.mark.world_size(2)


def mine(size=2):
    return ones(size) * (dist.get_rank() + 1)


def lists(tensors):
    return [tensor.tolist() for tensor in tensors]


@one_gpu
@pytest.mark.world_size(1)
def test_a_plain_world_refuses_cpu_tensors():
    dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1)
    assert dist.get_backend() == "nccl"
    with pytest.raises(RuntimeError, match="No backend type associated with device type cpu"):
        dist.all_reduce(torch.ones(1))


REFUSED = {
    "strided": (ValueError, lambda: dist.all_reduce(ones(4)[::2])),
    "transposed": (ValueError, lambda: dist.broadcast(ones(2, 3).T, 0)),
    "bitwise": (ValueError, lambda: dist.all_reduce(ones(dtype=torch.int32), ReduceOp.BAND)),
    "int16": (TypeError, lambda: dist.all_reduce(ones(dtype=torch.int16))),
    "average of bools": (TypeError, lambda: dist.all_reduce(ones(dtype=torch.bool), ReduceOp.AVG)),
    "output size": (ValueError, lambda: dist.all_gather_into_tensor(ones(3), ones(2))),
    "output dtype": (TypeError, lambda: dist.all_gather_into_tensor(ones().double(), ones())),
}


@one_gpu
@pytest.mark.world_size(1)
@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("kind", REFUSED)
def test_it_refuses(kind):
    error, call = REFUSED[kind]
    with pytest.raises(error):
        call()


@on_two
def test_two_ranks_cannot_share_a_gpu():
    if "NCCL_HOSTID" in os.environ:
        pytest.skip("these ranks pose as nodes")
    with pytest.raises(dist.DistBackendError, match="Duplicate GPU"):
        dist.all_reduce(torch.ones(1, device="cuda:0"))


@on_two
def test_reductions():
    expected = {"SUM": 3, "AVG": 1.5, "MIN": 1, "MAX": 2, "PRODUCT": 2}
    for name, value in expected.items():
        dist.all_reduce(tensor := mine(), getattr(ReduceOp, name))
        assert tensor.tolist() == [value] * 2, name
    dist.all_reduce(tensor := mine(), dist._make_nccl_premul_sum(2.0))
    dist.all_reduce(truth := mine() > 0)
    assert (tensor.tolist(), truth.view(torch.uint8).tolist()) == ([6, 6], [1, 1])


@on_two
def test_rooted_collectives():
    rank, parts = dist.get_rank(), [ones(2) * 5, ones(2) * 6]
    dist.broadcast(sent := mine(), 1)
    dist.reduce(summed := mine(), 0)
    dist.scatter(part := mine(), parts if rank else None, 1)
    dist.gather(mine(), parts if rank else None, 1)
    assert lists([sent, part]) == [[2, 2], [5 + rank] * 2]
    assert lists(parts) == [[1, 1], [2, 2]] if rank else summed.tolist() == [3, 3]


@on_two
@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_gathers_and_scatters_may_be_uneven():
    rank, uneven = dist.get_rank(), [ones(1), ones(2)]
    dist.all_gather_into_tensor(whole := ones(4), mine())
    dist.reduce_scatter_tensor(half := ones(2), whole)
    dist.all_gather(uneven, mine(rank + 1))
    dist.reduce_scatter(share := ones(rank + 1), uneven)
    assert lists([whole, *uneven]) == [[1, 1, 2, 2], [1], [2, 2]]
    assert lists([half, share]) == [[2 * (rank + 1)] * 2, [2 * (rank + 1)] * (rank + 1)]


@on_two
def test_all_to_all():
    rank = dist.get_rank()
    dist.all_to_all(parts := [ones(rank + 1), ones(rank + 1)], [mine(1), mine(2)])
    dist.all_to_all_single(joined := ones(2 * rank + 2), mine(3), [rank + 1] * 2, [1, 2])
    assert joined.tolist() == torch.cat(parts).tolist() == [1] * (rank + 1) + [2] * (rank + 1)


@on_two
def test_objects_travel_through_the_gpu():
    dist.all_gather_object(found := [None, None], {"rank": dist.get_rank()})
    assert found == [{"rank": 0}, {"rank": 1}]


@on_two
def test_coalesced_calls_share_one_work():
    tensors, peer = [mine(1), mine(2)], 1 - dist.get_rank()
    with dist._coalescing_manager(device=harness.device(), async_ops=True) as batch:
        for tensor in tensors:
            dist.all_reduce(tensor)
    batch.wait()
    calls = [dist.P2POp(dist.isend, mine(), peer), dist.P2POp(dist.irecv, theirs := ones(2), peer)]
    (work,) = dist.batch_isend_irecv(calls)
    work.wait()
    assert lists([*tensors, theirs]) == [[3], [3, 3], [peer + 1] * 2]


@pytest.mark.world_size(4, device_id=True)
def test_split_group():
    half = dist.split_group(split_ranks=[[0, 1], [2, 3]])
    dist.all_reduce(tensor := mine(1 + dist.get_rank() // 2), group=half)
    assert tensor.tolist() == [[3], [7, 7]][dist.get_rank() // 2]


@on_two
@pytest.mark.parametrize("call", [total, lambda: total(async_op=True).wait()], ids=["blocking", "waited"])
def test_a_call_and_its_wait_hold_the_stream_and_not_the_host(call):
    hosts = dist.new_group(backend="gloo")
    total()
    for step in [call, lambda: dist.barrier(hosts)][:: -1 if dist.get_rank() else 1]:
        step()
    assert ones().sum() == 1


@pytest.mark.parametrize(
    "group",
    [
        pytest.param("lazy", marks=on_two),
        pytest.param("eager", marks=pytest.mark.world_size(2, device_id=True)),
    ],
)
def test_a_first_use_blocks_even_if_it_is_asynchronous(group, shared_tmp_path):
    if dist.get_rank():
        time.sleep(0.3)
        (shared_tmp_path / "came").touch()
    work = total(async_op=True)
    assert (shared_tmp_path / "came").exists()
    work.wait()


@on_two
def test_a_barrier_holds_the_host(shared_tmp_path):
    dist.barrier()
    if dist.get_rank():
        time.sleep(0.3)
        (shared_tmp_path / "came").touch()
    dist.barrier()
    assert (shared_tmp_path / "came").exists()


@on_two
def test_tags_are_ignored():
    messages = [ones() * 5, ones() * 6] if dist.get_rank() == 0 else [ones(), ones()]
    for message, tag in zip(messages, [1, 2][:: -1 if dist.get_rank() else 1], strict=True):
        dist.recv(message, 0, tag=tag) if dist.get_rank() else dist.send(message, 1, tag=tag)
    assert lists(messages) == [[5], [6]]


def test_a_pairs_lone_sends_and_receives_run_in_order(ranks):
    def both_send_first():
        peer, large = 1 - dist.get_rank(), 2**23  # too large for NCCL's buffers
        for work in [dist.isend(ones(large), peer), dist.irecv(ones(large), peer)]:
            work.wait()
        torch.cuda.synchronize()

    with pytest.raises(harness.Deadlock):
        ranks.run(both_send_first, timeout=60)


def test_under_a_device_id_a_new_group_needs_even_those_left_out(ranks):
    def program():
        dist.new_group([0, 1], use_local_synchronization=True)
        total()

    with pytest.raises(harness.Deadlock, match="a split of world"):
        ranks.run(program, world_size=3, device_id=True, timeout=60)


@on_two
@pytest.mark.skipif(torch.__version__ < "2.9", reason="the gloo that stands in for NCCL ignores it")
@pytest.mark.parametrize("raise_it", ["_set_pg_timeout", "_add_ephemeral_timeout_for_all_pgs"])
def test_a_raised_timeout_holds_for_a_group_in_use(raise_it):
    dist.barrier()  # so that they come to the short timeout together
    dist.all_reduce(values := ones(), group=(group := dist.new_group(timeout=timedelta(seconds=3))))
    assert values.tolist() == [2]
    arguments = [group] if raise_it == "_set_pg_timeout" else []
    getattr(dist.distributed_c10d, raise_it)(timedelta(seconds=60), *arguments)
    time.sleep(4 * dist.get_rank())
    dist.all_reduce(values, group=group)
    assert values.tolist() == [4]


@on_two
def test_a_wait_that_times_out_aborts_the_communicator():
    hosts = dist.new_group(backend="gloo")
    total(group := dist.new_group())
    torch.cuda.synchronize()
    if dist.get_rank():
        with pytest.raises(dist.DistBackendError):
            total(group, async_op=True).wait(timedelta(seconds=0.2))
        with pytest.raises(dist.DistBackendError, match="aborted"):
            total(group)
    dist.barrier(hosts)


@one_gpu
@pytest.mark.world_size(1)
def test_a_wait_takes_its_work_out_of_the_registry():
    with _functional_collectives.allow_inflight_collective_as_graph_input_ctx():
        work = total(async_op=True)
        assert torch._C._distributed_c10d._get_work_registry_size() == 1
        work.wait()
        assert torch._C._distributed_c10d._get_work_registry_size() == 0


@pytest.mark.parametrize(
    "size", [pytest.param(1, marks=[one_gpu, pytest.mark.world_size(1)]), pytest.param(2, marks=on_two)]
)
def test_float8_is_reduced_from_torch_2_8_and_hopper_on(size):
    tensor = mine().to(torch.float8_e4m3fn)
    if torch.__version__ < "2.8" or torch.cuda.get_device_capability() < (9, 0):
        with pytest.raises(RuntimeError):
            dist.all_reduce(tensor)
    else:
        dist.all_reduce(tensor)
        assert tensor.float().tolist() == [sum(range(size + 1))] * 2


@on_two
def test_a_destroyed_group_is_refused():
    total(group := dist.new_group())
    dist.destroy_process_group(group)
    with pytest.raises(dist.DistBackendError, match="aborted"):
        group.allreduce([ones()])


@one_gpu
@pytest.mark.world_size(1)
@pytest.mark.skipif(torch.__version__ < "2.8", reason="every call has a Work before torch 2.8")
def test_a_blocking_call_has_no_work():
    options = dist.AllreduceOptions()
    options.asyncOp = False
    assert dist.group.WORLD.allreduce([ones()], options) is None


@one_gpu
@pytest.mark.world_size(1, watch=False)
def test_a_work_holds_its_tensors():
    storage = weakref.ref((tensor := ones()).untyped_storage())
    work = dist.all_reduce(tensor, async_op=True)
    work.wait()
    del tensor
    assert storage() is not None
