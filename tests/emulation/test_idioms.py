"""Idioms of real projects, each with the one wait that it needs and without. Only the second is a race."""

import copy
import io
import pickle
import threading

import numpy as np
import pytest
import safetensors.torch
import torch
import torch.distributed as dist
from torch import cuda, nn
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import harness

IDIOMS = []


def idiom(program):
    IDIOMS.append(program)
    return program


def rand(*size):
    return torch.rand(size or (8, 8), device="cuda")


def pinned(*size):
    return torch.zeros(size or (8, 8)).pin_memory()


def follower():
    (side := cuda.Stream()).wait_stream(cuda.current_stream())
    return side


def with_gradients(wrap=lambda model: model):
    model = wrap(nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8)).cuda())
    model(rand()).sum().backward()
    return model


def download(fixed):
    host = rand().to("cpu", non_blocking=True)
    if fixed:
        cuda.current_stream().synchronize()
    return host


def prefetch(waits, records):
    side, model = cuda.Stream(), nn.Linear(8, 8).cuda()
    for _ in range(3):
        with cuda.stream(side):
            batch = pinned().cuda(non_blocking=True).sub_(0.5)
        if waits:
            cuda.current_stream().wait_stream(side)
        if records:
            batch.record_stream(cuda.current_stream())
        model(batch).sum().backward()


@idiom
def prefetcher_waits(fixed):
    prefetch(fixed, True)


@idiom
def prefetcher_records_its_batch(fixed):
    prefetch(True, fixed)


@idiom
def double_buffer_waits_for_its_reader(fixed):
    slots, side, read = [rand(), rand()], follower(), [cuda.Event(), cuda.Event()]
    for step in range(4):
        with cuda.stream(side):
            if fixed:
                read[step % 2].wait()
            slots[step % 2].copy_(pinned(), non_blocking=True)
        cuda.current_stream().wait_stream(side)
        slots[step % 2].sum()
        read[step % 2].record()


def refill(fill, fixed):
    staging, sent = pinned(), cuda.Event()
    array = staging.numpy()
    for step in range(3):
        if fixed:
            sent.synchronize()
        fill(array, step)
        staging.cuda(non_blocking=True)
        sent.record()


@idiom
def staging_refilled_by_slices(fixed):
    refill(lambda array, step: array.__setitem__(slice(2), step), fixed)


@idiom
def staging_refilled_by_a_ufunc(fixed):
    refill(lambda array, step: np.add(array, step, out=array), fixed)


@idiom
def staging_refilled_from_a_file(fixed):
    refill(lambda array, step: io.BytesIO(bytes([step]) * 256).readinto(array), fixed)


@idiom
def download_is_saved(fixed):
    torch.save(download(fixed), io.BytesIO())


@idiom
def download_is_pickled(fixed):
    pickle.dumps(download(fixed))


@idiom
def download_goes_to_safetensors(fixed):
    safetensors.torch.save({"weight": download(fixed)})


@idiom
def download_goes_to_numpy(fixed):
    np.asarray(download(fixed)).mean()


@idiom
def download_is_reduced_by_gloo(fixed):
    hosts = dist.new_group(backend="gloo")
    dist.all_reduce(download(fixed), group=hosts)


@idiom
def download_is_polled(fixed):
    host, done = download(False), cuda.current_stream().record_event()
    while not done.query() and fixed:
        pass
    host.sum()


@idiom
def a_thread_saves_a_snapshot(fixed):
    host, done = download(False), cuda.current_stream().record_event()
    saver = threading.Thread(target=lambda: (fixed and done.synchronize(), host.clone()))
    saver.start()
    saver.join()


@idiom
def the_step_waits_for_a_snapshot(fixed):
    model = with_gradients()
    with cuda.stream(side := follower()):
        held = [weight.to("cpu", non_blocking=True) for weight in model.state_dict().values()]
    if fixed:
        cuda.current_stream().wait_stream(side)
    torch.optim.AdamW(model.parameters(), fused=True).step()
    return len(held)


def offload(waits, records):
    side = cuda.Stream()

    def pack(tensor):
        if waits:
            side.wait_stream(cuda.current_stream())
        if records:
            tensor.record_stream(side)
        with cuda.stream(side):
            return tensor.to("cpu", non_blocking=True)

    def unpack(host):
        cuda.current_stream().wait_stream(side)
        return host.cuda(non_blocking=True)

    with torch.autograd.graph.saved_tensors_hooks(pack, unpack):
        loss = rand().requires_grad_().add(1).sin().add(1).sin().sum()
    loss.backward()


@idiom
def offloading_waits_for_the_activation(fixed):
    offload(fixed, True)


@idiom
def offloading_records_the_activation(fixed):
    offload(True, fixed)


@idiom
def an_optimizer_on_the_host_waits_for_gradients(fixed):
    (master := nn.Parameter(pinned())).grad = download(fixed)
    torch.optim.AdamW([master]).step()


@idiom
def an_optimizer_overlaps_the_next_forward(fixed):
    model = with_gradients()
    with cuda.stream(side := follower()):
        torch.optim.SGD(model.parameters()).step()
    if fixed:
        cuda.current_stream().wait_stream(side)
    model(rand())


@idiom
def an_optimizer_steps_in_backward(fixed):
    weight, side = rand().requires_grad_(), cuda.Stream()

    def step(weight):
        if fixed:
            side.wait_stream(cuda.current_stream())
        with cuda.stream(side):
            weight.data.sub_(weight.grad)

    weight.register_post_accumulate_grad_hook(step)
    weight.sin().sum().backward()


@idiom
def an_average_of_weights_is_kept_aside(fixed):
    average = copy.deepcopy(model := with_gradients())
    with cuda.stream(side := follower()), torch.no_grad():
        torch._foreach_lerp_(list(average.parameters()), list(model.parameters()), 0.1)
    if fixed:
        cuda.current_stream().wait_stream(side)
    torch.optim.SGD(model.parameters()).step()


@idiom
def hooks_reduce_each_gradient(fixed):
    model, works = nn.Linear(8, 8).cuda(), []
    for weight in model.parameters():
        weight.register_post_accumulate_grad_hook(
            lambda weight: works.append(dist.all_reduce(weight.grad, async_op=True))
        )
    model(rand()).sum().backward()
    for work in works if fixed else works[:-1]:
        work.wait()
    nn.utils.clip_grad_norm_(model.parameters(), 1)


@idiom
def a_comm_hook_scales_its_bucket(fixed):
    def hook(state, bucket):
        future = dist.all_reduce(bucket.buffer(), async_op=True).get_future()
        if not fixed:
            bucket.buffer().div_(2)
        return future.then(lambda done: done.value()[0].div_(2))

    (model := DistributedDataParallel(nn.Linear(8, 8).cuda())).register_comm_hook(None, hook)
    model(rand()).sum().backward()


@idiom
def fsdp2_is_told_of_the_last_backward(fixed):
    def shard(model):
        for part in *model, model:
            fully_shard(part)
        model.set_is_last_backward(fixed)
        return model

    torch.optim.AdamW(with_gradients(shard).parameters()).step()


@idiom
def a_flat_buffer_has_many_views(fixed):
    views, side = rand(10_000).split(1), follower()
    with cuda.stream(side):
        for view in views:
            view.add_(1)
    if fixed:
        cuda.current_stream().wait_stream(side)
    views[0].neg()


@idiom
def a_pipeline_reuses_its_send_buffer(fixed):
    buffer = rand()
    work = dist.irecv(buffer, 0) if dist.get_rank() else dist.isend(buffer, 1)
    if fixed:
        work.wait()
    buffer.zero_()
    work.wait()


@idiom
def a_ring_of_keys_swaps_its_buffers(fixed):
    mine, theirs, peer = rand(), rand(), 1 - dist.get_rank()
    calls = [dist.P2POp(dist.isend, mine, peer), dist.P2POp(dist.irecv, theirs, peer)]
    (work,) = dist.batch_isend_irecv(calls)
    mine @ mine
    if fixed:
        work.wait()
    theirs @ theirs


@idiom
def a_shared_expert_overlaps_the_dispatch(fixed):
    work = dist.all_to_all_single(arrived := rand(), tokens := rand(), async_op=True)
    with cuda.stream(side := follower()):
        shared = tokens.relu()
    work.wait()
    if fixed:
        cuda.current_stream().wait_stream(side)
    arrived + shared


@idiom
def two_streams_fill_slots_of_a_cache(fixed):
    cache, values, slots = rand(), rand(2, 8), torch.tensor([[0, 4], [2, 6 if fixed else 4]]).cuda()
    with cuda.stream(follower()):
        cache.index_copy_(0, slots[0], values)
    cache[slots[1]] = values


@idiom
def a_graphs_input_is_copied_aside(fixed):
    given, graph = rand(), cuda.CUDAGraph()
    dist.all_reduce(given)
    with cuda.graph(graph):
        dist.all_reduce(given.sum())
    with cuda.stream(side := follower()):
        given.copy_(pinned(), non_blocking=True)
    if fixed:
        cuda.current_stream().wait_stream(side)
    graph.replay()


@idiom
def a_mask_is_no_wait(fixed):
    values, side = rand(), cuda.Stream()
    values[values > 0.5] = 0
    with cuda.stream(side):
        if fixed:
            side.wait_stream(cuda.default_stream())
        values.sum()


@idiom
def a_barrier_on_gloo_waits_for_no_kernel(fixed):
    host = download(False)
    dist.barrier(None if fixed else dist.new_group(backend="gloo"))
    host.tolist()


@pytest.mark.parametrize("program", IDIOMS)
def test_it_is_a_race_only_without_its_wait(ranks, program):
    ranks.run(program, True, backend="emulated")
    with pytest.raises(harness.StreamRace, match=r"test_idioms\.py:\d+"):
        ranks.run(program, False, backend="emulated")
