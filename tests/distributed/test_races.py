"""First-use races: each passes on plain gloo, deadlocks on lazy groups, and passes after the sync fix.

On gloo the laziness is the harness's model. On NCCL it is the real thing.
"""

import contextlib
import itertools
import threading
import time

import pytest
import torch.distributed as dist

import harness
from tests.support.programs import cold_mesh, ones, total

SQUARE = {"replicate": 2, "shard": 2}
WIDE = {"replicate": 2, "shard": 4}
CUBE = {"replicate": 2, "shard": 2, "tensor": 2}


def overlap(groups):
    for work in [total(group, async_op=True) for group in groups]:
        work.wait()


def finish(group):
    """On NCCL even a blocking call returns once it is queued, so the host must ask for the result."""
    dist.all_reduce(token := ones(), group=group)
    token.item()


def checkerboard(mesh, axes=None):
    """Neighbours first use two axes in opposite orders."""
    axes = axes or mesh.mesh_dim_names[:2]
    parity = sum(mesh.get_local_rank(axis) for axis in axes) % 2
    return [mesh.get_group(axis) for axis in (axes[::-1] if parity else axes)]


def crossed(mesh):
    overlap(checkerboard(mesh))


def crossed_over_the_tensor_axis(mesh):
    """Only the tensor axis need be cold: half the ranks start there and never reach the other call."""
    shard, tensor = mesh.get_group("shard"), mesh.get_group("tensor")
    if mesh.get_local_rank("shard") == mesh.get_local_rank("tensor"):
        work = total(tensor, async_op=True)
        finish(shard)
    else:
        finish(shard)
        work = total(tensor, async_op=True)
    work.wait()


def from_two_threads(mesh):
    """Each thread launches its axis under one lock, and which goes first differs by rank."""
    launching, works, started = threading.Lock(), [], threading.Event()

    def launch(group):
        with launching:
            started.set()
            works.append(total(group, async_op=True))

    first, second = (threading.Thread(target=launch, args=(group,)) for group in checkerboard(mesh))
    first.start()
    started.wait()
    second.start()
    first.join()
    second.join()
    for work in works:
        work.wait()


def overlapped_with_a_warm_group(mesh):
    """A prefetch on a cold group is launched before a blocking call on some ranks, and after it on others."""
    warm, cold = mesh.get_group("shard"), mesh.get_group("replicate")
    finish(warm)
    early = checkerboard(mesh)[0] is cold
    work = total(cold, async_op=True) if early else None
    finish(warm)
    (work or total(cold, async_op=True)).wait()


def trial(ranks, race, axes, fix=None, lazy_groups=True, **settings):
    def program():
        mesh = cold_mesh(**axes)
        if fix:
            fix(mesh)
        race(mesh)
        return "finished"

    size = len(list(itertools.product(*map(range, axes.values()))))
    finished = ranks.run(program, world_size=size, lazy_groups=lazy_groups, timeout=60, **settings)
    assert finished == ["finished"] * size


RACES = pytest.mark.parametrize(
    ("race", "axes"),
    [
        pytest.param(crossed, SQUARE, id="2x2"),
        pytest.param(crossed, WIDE, id="2x4"),
        pytest.param(crossed, CUBE, id="2x2x2"),
        pytest.param(crossed_over_the_tensor_axis, CUBE, id="tensor"),
        pytest.param(from_two_threads, SQUARE, id="threads"),
        pytest.param(overlapped_with_a_warm_group, SQUARE, id="overlapped"),
    ],
)


@RACES
def test_passes_on_plain_gloo(ranks, race, axes):
    trial(ranks, race, axes, lazy_groups=False, backend="gloo")


def test_device_id_is_no_cure(ranks):
    with pytest.raises(harness.Deadlock, match="first-use race"):
        trial(ranks, crossed, SQUARE, device_id=True)


@RACES
def test_deadlocks_on_lazy_groups(ranks, race, axes):
    with pytest.raises(
        harness.Deadlock, match=r"(?s)first-use race on (replicate|shard).*harness.warm_up\(mesh\)"
    ):
        trial(ranks, race, axes)


@RACES
def test_passes_on_lazy_groups_after_the_sync_fix(ranks, race, axes):
    trial(ranks, race, axes, fix=harness.warm_up)


def test_just_the_two_checkerboards_of_the_sixteen_first_use_orders_deadlock(ranks):
    def deadlocks(first_axes):
        def race(mesh):
            first = first_axes[dist.get_rank()]
            overlap([mesh.get_group(axis) for axis in sorted(SQUARE, key=first.__ne__)])

        try:
            trial(ranks, race, SQUARE)
        except harness.Deadlock:
            return True
        return False

    orders = filter(deadlocks, itertools.product(SQUARE, repeat=4))
    assert ["".join(axis[0] for axis in axes) for axes in orders] == ["rssr", "srrs"]


def one_axis_left_out(mesh):
    finish(mesh.get_group("shard"))
    dist.barrier()


def a_barrier_alone(mesh):
    dist.barrier()


def in_an_order_that_depends_on_the_rank(mesh):
    overlap(checkerboard(mesh))
    dist.barrier()


@pytest.mark.parametrize("fix", [one_axis_left_out, a_barrier_alone, in_an_order_that_depends_on_the_rank])
def test_a_weakened_fix_is_caught(ranks, fix):
    with pytest.raises(harness.Deadlock, match="first-use race"):
        trial(ranks, overlapped_with_a_warm_group, SQUARE, fix=fix)


def test_warming_only_the_fsdp_axes_leaves_a_race_on_the_tensor_axis(ranks):
    def reporters_fix(mesh):
        for axis in "replicate", "shard":
            finish(mesh.get_group(axis))
        dist.barrier()

    trial(ranks, crossed, CUBE, fix=reporters_fix)
    with pytest.raises(harness.Deadlock, match="first-use race on tensor"):
        trial(ranks, crossed_over_the_tensor_axis, CUBE, fix=reporters_fix)


def ring_of_lone_sends():
    rank, size = dist.get_rank(), dist.get_world_size()
    dist.barrier()
    for work in [dist.isend(ones(), (rank + 1) % size), dist.irecv(ones(), (rank - 1) % size)]:
        work.wait()


def test_each_pair_has_a_lazy_communicator_of_its_own(ranks):
    ranks.run(ring_of_lone_sends, world_size=3, backend="gloo", lazy_groups=False)
    with pytest.raises(harness.Deadlock, match="use batch_isend_irecv"):
        ranks.run(ring_of_lone_sends, world_size=3, backend="gloo", lazy_groups=True)


@pytest.mark.parametrize("warm", [True, False])
def test_a_batch_uses_the_groups_communicator_so_a_first_one_needs_every_member(ranks, warm):
    def program():
        rank = dist.get_rank()
        if warm:
            dist.barrier()
        if rank < 2:
            calls = [dist.P2POp(call, ones(), 1 - rank) for call in (dist.isend, dist.irecv)]
            for work in dist.batch_isend_irecv(calls):
                work.wait()

    with contextlib.nullcontext() if warm else pytest.raises(harness.Deadlock, match="for rank 2"):
        ranks.run(program, world_size=3, backend="gloo", lazy_groups=True)


def test_a_member_that_has_left_is_not_called_a_race(ranks):
    with pytest.raises(harness.Deadlock) as caught:
        ranks.run(lambda: dist.get_rank() and total(), world_size=2, lazy_groups=True)
    assert "warm_up" not in str(caught.value)


def test_a_slow_first_use_is_no_deadlock(ranks):
    def program():
        time.sleep(dist.get_rank())
        value = ones()
        dist.all_reduce(value)
        return value.item()

    assert ranks.run(program, world_size=2, lazy_groups=True) == [2, 2]
