"""Whether a job fits: shared GPUs, models of cards, shapes alone, some ranks alone, and leaks."""

import collections
import contextlib
import os
import pickle
import re
import resource
import threading
import time
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard

import harness
from harness.hangs.rank import threads
from harness.runtime.messages import StateRequest
from harness.runtime.rank import agent
from tests.support.commands import marked, mesh_harness
from tests.support.programs import assert_names_its_lines, ones

ALONE = {"backend": "emulated", "world_size": 1}
SHAPES = {"backend": "emulated", "shapes_only": True}
MIB = 2**20


def load_everywhere(file, location):
    weights = torch.empty(10 * MIB, device="cuda")
    if dist.get_rank() == 0:
        torch.save(weights, file)
    dist.barrier()
    loaded = torch.load(file, map_location=location)  # <-
    dist.barrier()
    return loaded.numel()


def test_a_load_onto_another_ranks_gpu_is_named_and_takes_its_memory(ranks, tmp_path, recwarn):
    ranks.run(load_everywhere, tmp_path / "a.pt", "cpu", backend="emulated", gpu_memory="100MiB")
    assert not recwarn
    with pytest.warns(harness.GpuWarning, match=r"(?s)rank 1.*cuda:0 is another.*map_location") as warned:
        ranks.run(load_everywhere, tmp_path / "a.pt", None, backend="emulated")
    assert_names_its_lines(warned[0].message, load_everywhere)
    with pytest.warns(harness.GpuWarning), pytest.raises(torch.OutOfMemoryError, match="ther processes hold"):
        ranks.run(load_everywhere, tmp_path / "a.pt", None, backend="emulated", gpu_memory="100MiB")


def test_a_model_sets_what_the_program_sees_and_may_use(ranks):
    def program():
        card = torch.cuda.get_device_properties()
        torch.backends.cuda.enable_math_sdp(False)
        nn.functional.scaled_dot_product_attention(*ones(3, 1, 1, 4, 8, dtype=torch.bfloat16))
        return card.name, card.major, card.total_memory // 2**30

    assert ranks.run(program, gpu_model="L4", **ALONE) == [("NVIDIA L4", 8, 21)]
    with pytest.raises(RuntimeError, match="No available kernel"):
        ranks.run(program, gpu_model="T4", **ALONE)
    with pytest.raises(ValueError, match="A100-40GB"):
        ranks.run(program, gpu_model="A100", **ALONE)


def test_a_result_that_cannot_fit_is_refused_before_it_is_computed(ranks):
    def program():
        ones(MIB, 1) * ones(MIB)  # <-

    with pytest.raises(torch.OutOfMemoryError) as caught:
        ranks.run(program, **ALONE)
    assert_names_its_lines(caught.value, program)


def train(width, shard=False):
    model = nn.Sequential(nn.Embedding(500, width), *(nn.Linear(width, width) for _ in range(3)))
    for part in (*model, model) if shard else ():
        fully_shard(part)
    optimizer = torch.optim.AdamW((model if shard else model.cuda()).parameters())
    for _ in range(2):
        model(torch.randint(500, (256,)).cuda()).softmax(1).square().sum().backward()
        optimizer.step()
        optimizer.zero_grad()
    return torch.cuda.max_memory_allocated(), torch.cuda.max_memory_reserved()


def test_shapes_alone_take_the_memory_that_values_do(ranks):
    assert ranks.run(train, 1024, world_size=1, **SHAPES) == ranks.run(train, 1024, **ALONE)


def test_shapes_alone_cost_the_host_nothing(ranks):
    def program():
        before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        return train(2**15)[0], resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before

    ((allocated, kibibytes),) = ranks.run(program, world_size=1, **SHAPES)
    assert allocated > 48 * 2**30 and kibibytes < 300_000


@pytest.mark.parametrize("allocates_first", [True, False])
def test_a_frame_that_the_watch_holds_adds_no_memory(ranks, allocates_first):
    def program():
        holds_frames = threading.Event()

        def slow_site(frame):
            holds_frames.set()
            time.sleep(0.2)
            return ()

        def with_a_temporary():
            temporary = ones(MIB)
            watch.start()
            holds_frames.wait()
            return temporary.nbytes

        watch = threading.Thread(target=agent.current.answer, args=[StateRequest()])
        with mock.patch.object(threads, "site_of", slow_site):
            size = with_a_temporary()
            if allocates_first:
                ones(MIB)
            found = torch.cuda.memory_allocated(), torch.cuda.max_memory_allocated() / size
            watch.join()
        return found

    assert ranks.run(program, **ALONE) == [(0, 1)]


def test_one_rank_alone_takes_the_memory_that_it_does_among_all(ranks):
    whole = ranks.run(train, 1024, True, world_size=4, **SHAPES)
    assert ranks.run(train, 1024, True, world_size=4, only_ranks=[2], **SHAPES) == [
        None,
        None,
        whole[2],
        None,
    ]


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"only_ranks": "0"}, "needs shapes_only"),
        ({"only_ranks": "2", "shapes_only": True}, "no rank 2"),
        ({"only_ranks": "0-1", "shapes_only": True}, "such as 0,127"),
        ({"shapes_only": True, "audit": True}, "need values"),
        ({"shapes_only": True, "backend": "gloo"}, "needs emulated GPUs"),
    ],
)
def test_options_that_cannot_work_are_refused(ranks, options, words):
    with pytest.raises(ValueError, match=words):
        ranks.run(print, **{"backend": "emulated"} | options)


def test_a_checkpoint_without_data_neither_replaces_nor_passes_for_a_real_one(ranks, tmp_path):
    def save(file):
        torch.save({"weight": ones(2**26)}, file)
        return torch.load(file)["weight"].shape

    torch.save(torch.ones(2), real := tmp_path / "real.pt")
    os.utime(real, (1, 1))
    with pytest.raises(RuntimeError, match="harm the real checkpoint"):
        ranks.run(save, real, world_size=1, **SHAPES)
    assert torch.load(real).tolist() == [1, 1]
    empty = tmp_path / "empty.pt"
    with pytest.warns(harness.GpuWarning, match="without their data"):
        assert ranks.run(save, empty, world_size=1, **SHAPES) == [(2**26,)]
    assert empty.stat().st_size < 1000
    with pytest.raises(pickle.UnpicklingError):
        torch.load(empty)


ROUTER = """
import torch
scores = torch.randn(4096, 1024, device="cuda") @ torch.randn(1024, 4, device="cuda")
chosen = scores.argmax(1)  # routes
print([int((chosen == expert).sum()) for expert in range(4)])  # decides
"""


def test_the_report_says_where_values_were_made_up_and_a_snapshot_opens(tmp_path):
    (script := tmp_path / "route.py").write_text(ROUTER)
    flags = "--backend=emulated", "--shapes-only", "--only-ranks=3", f"--memory-snapshot={tmp_path}"
    said = mesh_harness("run", "-n4", *flags, script).stdout
    assert "[1024, 1024, 1024, 1024]" in said and "Only rank 3 ran" in said
    assert re.search(f"balanced load, at .*{marked(script, 'routes')}", said), said
    assert re.search(f"decided a branch or a shape, at .*{marked(script, 'decides')}", said), said
    snapshot = pickle.loads((tmp_path / "rank-3.pickle").read_bytes())
    assert "route.py" in torch.cuda._memory_viz.trace(snapshot) + str(snapshot["device_traces"])
    assert "total_reserved" in torch.cuda._memory_viz.segsum(snapshot)


def keep(what, most=None, grows=False):
    model, kept = nn.Sequential(nn.Linear(64, 64), nn.GELU()).cuda(), collections.deque(maxlen=most)
    optimizer = torch.optim.AdamW(model.parameters())
    for step in range(16):
        model(torch.randn(32 + 16 * step * grows, 64).cuda()).sum().backward()
        optimizer.step()
        optimizer.zero_grad()
        kept.append(what(model(torch.randn(32 + 16 * step * grows, 64).cuda()).sum()))  # <-


@pytest.mark.parametrize(
    ("arguments", "leaks"),
    [
        ((torch.clone,), True),
        ((torch.detach,), False),
        ((torch.clone, 6), False),
        ((torch.clone, 1, True), False),
    ],
    ids=["with its graph", "detached", "a queue that fills", "longer batches"],
)
def test_steady_memory(ranks, arguments, leaks):
    words = r"(?s)grows by 16.00 KiB a step, and would run out near step 5,.*steady-memory"
    with pytest.raises(harness.TrainingFault, match=words) if leaks else contextlib.nullcontext() as caught:
        ranks.run(keep, *arguments, audit=True, **ALONE)
    if leaks:
        assert_names_its_lines(caught.value, keep)


def lengthen(by, window=0, anew=False):
    model, kept = nn.Linear(64, 64).cuda(), torch.empty(0).cuda()
    optimizer = torch.optim.AdamW(model.parameters())
    for step in range(16):
        (result := model(torch.randn(32, 64).cuda())).sum().backward()
        kept = torch.empty(0).cuda() if anew else kept
        for _ in range(step + 1 if anew else 1):
            kept = torch.cat([kept, result.detach().flatten()[:by]])[-window:]  # <-
        optimizer.step()
        optimizer.zero_grad()


def test_a_tensor_that_grows_by_cat_is_a_leak(ranks):
    with pytest.raises(harness.TrainingFault, match=r"grows by 8.00 KiB a step") as caught:
        ranks.run(lengthen, 2048, audit=True, **ALONE)
    assert_names_its_lines(caught.value, lengthen)


@pytest.mark.parametrize(
    "arguments", [(4,), (2048, 5 * 2048), (2048, 0, True)], ids=["numbers", "a window", "longer rollouts"]
)
def test_other_uses_of_cat_are_no_leak(ranks, arguments):
    assert ranks.run(lengthen, *arguments, audit=True, **ALONE) == [None]


def test_a_leak_shows_at_a_toy_size(ranks):
    with pytest.raises(harness.TrainingFault, match="grows by 512 bytes a step"):
        ranks.run(keep, lambda loss: loss.detach().repeat(32), audit=True, **ALONE)
