"""Each kind of race is reported with both lines, and none is once the fix is applied."""

import functools
import re
import warnings
from importlib import metadata
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
from expecttest import assert_expected_inline
from torch import nn

import harness
from tests.support.programs import assert_names_its_lines, ones

EMULATED = {"backend": "emulated", "world_size": 1}


def following_stream():
    side = torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    return side


def side_stream_reads_too_soon(fixed):
    batch = torch.ones(4, device="cuda")  # <-
    with torch.cuda.stream(following_stream() if fixed else torch.cuda.Stream()):
        batch.mul(2)  # <-


def prefetch_is_not_awaited(fixed):
    with torch.cuda.stream(side := torch.cuda.Stream()):
        batch = torch.ones(4).pin_memory().cuda(non_blocking=True)  # <-
        ready = side.record_event()
    if fixed:
        ready.wait()
    return batch.sum().item()  # <-


def event_is_recorded_too_soon(fixed):
    batch, side = ones(4), following_stream()
    with torch.cuda.stream(side):
        early = side.record_event()
        batch.add_(1)  # <-
    (side.record_event() if fixed else early).wait()
    batch.zero_()  # <-


def result_is_read_before_the_wait(fixed):
    work = dist.all_reduce(loss := ones(4), async_op=True)  # <-
    if fixed:
        work.wait()
    loss.div(2)  # <-


def input_is_refilled_before_the_wait(fixed):
    work = dist.all_gather([ones(4)], part := ones(4), async_op=True)  # <-
    if fixed:
        work.get_future().wait()
    part.zero_()  # <-


def wait_is_on_another_stream(fixed):
    work, side = dist.all_reduce(loss := ones(4), async_op=True), following_stream()  # <-
    with torch.cuda.stream(side if fixed else None):
        work.wait()
    with torch.cuda.stream(side):
        loss.neg()  # <-


def freed_while_read(fixed):
    batch, side = ones(64), following_stream()
    with torch.cuda.stream(side):
        batch.mul(2)  # <-
    if fixed:
        batch.record_stream(side)
    del batch
    torch.zeros(64, device="cuda")  # <-


def resized_to_nothing_while_read(fixed):
    weights, side = ones(64), following_stream()
    with torch.cuda.stream(side):
        weights.mul(2)  # <-
    if fixed:
        torch.cuda.current_stream().wait_stream(side)
    weights.untyped_storage().resize_(0)
    torch.zeros(64, device="cuda")  # <-


def host_reads_a_download(fixed):
    on_host = ones(4).to("cpu", non_blocking=True)  # <-
    if fixed:
        torch.cuda.current_stream().synchronize()
    return on_host.tolist()  # <-


def host_refills_an_upload(fixed):
    staging = torch.ones(4).pin_memory()
    batch = staging.cuda(non_blocking=True)  # <-
    if fixed:
        batch.sum().item()
    staging.zero_()  # <-


def halves_overlap(fixed):
    whole, side = ones(8), following_stream()
    with torch.cuda.stream(side):
        whole[::2].add_(1)  # <-
    whole[1 if fixed else 2 :: 2].add_(1)  # <-


def gradient_is_used_on_another_stream(fixed):
    model, side = nn.Linear(2, 2).cuda(), following_stream()
    with torch.cuda.stream(side):
        model(ones(2)).sum().backward()  # <-
    if fixed:
        torch.cuda.current_stream().wait_stream(side)
    torch.optim.SGD(model.parameters()).step()  # <-


RACES = [
    side_stream_reads_too_soon,
    prefetch_is_not_awaited,
    event_is_recorded_too_soon,
    result_is_read_before_the_wait,
    input_is_refilled_before_the_wait,
    wait_is_on_another_stream,
    freed_while_read,
    resized_to_nothing_while_read,
    host_reads_a_download,
    host_refills_an_upload,
    halves_overlap,
    gradient_is_used_on_another_stream,
]


@pytest.mark.filterwarnings("error::harness.GpuWarning")
@pytest.mark.parametrize("program", RACES)
def test_it_is_a_race_until_it_is_fixed(ranks, program):
    with pytest.raises(harness.StreamRace, match="emulated") as caught:
        ranks.run(program, False, **EMULATED)
    assert_names_its_lines(caught.value, program)
    ranks.run(program, True, **EMULATED)


def test_the_report_on_freed_memory(ranks):
    with pytest.raises(harness.StreamRace) as caught:
        ranks.run(freed_while_read, False, backend="emulated")
    assert_expected_inline(
        re.sub(r"\S+\.py:\d+", "FILE:LINE", str(caught.value)),
        """\
StreamRace on ranks 0, 1 (emulated GPUs): a freed tensor's memory may be given to a new one before another stream has finished reading it.

  read     by mul, on the stream made at FILE:LINE, and then freed
           FILE:LINE in freed_while_read    batch.mul(2)  # <-
  written  by zero_, on the default stream
           FILE:LINE in freed_while_read    torch.zeros(64, device="cuda")  # <-

Call tensor.record_stream(stream) before it is freed, or wait for that stream first.""",
    )


def test_races_can_be_warnings_or_nothing(ranks, recwarn):
    ranks.run(freed_while_read, False, stream_races="off", **EMULATED)
    assert not recwarn
    with pytest.warns(harness.GpuWarning, match="StreamRace on rank 0"):
        ranks.run(freed_while_read, False, stream_races="warn", **EMULATED)


def race_in(file, function="race"):
    source = f"def {function}(x):\n  with torch.cuda.stream(torch.cuda.Stream()): x.add_(1)\n  x.mul_(2)"
    exec(compile(source, file, "exec"), names := {"torch": torch})
    for _ in range(3):
        x = ones(4)
        torch.cuda.synchronize()
        names[function](x)
        torch.cuda.synchronize()


def test_a_race_inside_torch_is_an_error_that_names_torchs_lines_too(ranks):
    file = f"{torch.__path__[0]}/distributed/racy.py"
    with pytest.raises(harness.StreamRace, match=r"(?s)in race_in.*racy.py:2.*in race_in.*racy.py:3"):
        ranks.run(race_in, file, **EMULATED)
    for place in "distributed/racy.py", "racy.py:3":
        ranks.run(race_in, file, ignore_race=place, **EMULATED)
    with pytest.raises(harness.StreamRace):
        ranks.run(race_in, file, ignore_race="racy.py:1", **EMULATED)


@pytest.mark.parametrize(
    ("version", "function", "is_known"),
    [("2.6.6", "_setup_model", True), ("2.6.6", "training_step", False), ("1.9.0", "_setup_model", False)],
)
def test_a_known_race_is_one_warning_at_the_librarys_line(ranks, version, function, is_known):
    def program():
        metadata.distributions = lambda name: [SimpleNamespace(version=version)]
        race_in("/site-packages/lightning/pytorch/strategies/ddp.py", function)

    if is_known:
        with pytest.warns(harness.GpuWarning, match=r"(?s)known race in Lightning.*ddp.py:2") as warned:
            ranks.run(program, **EMULATED)
        assert len(warned) == 1
    else:
        with pytest.raises(harness.StreamRace):
            ranks.run(program, **EMULATED)


def test_fsdp1s_write_back_of_gradients_is_a_known_race(ranks):
    def program():
        from torch.distributed.fsdp import FullyShardedDataParallel

        layers = [torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.Linear(8, 8)).cuda() for _ in range(2)]
        wrap = functools.partial(FullyShardedDataParallel, use_orig_params=True)
        model = wrap(torch.nn.Sequential(*map(wrap, layers)))
        optimizer = torch.optim.SGD([layer[0].weight for layer in layers])
        for _ in range(3):
            model(torch.ones(2, 8, device="cuda")).sum().backward()
            optimizer.step(), optimizer.zero_grad()

    with pytest.warns(harness.GpuWarning, match=r"(?s)known race in FSDP1.*_writeback_tensor"):
        ranks.run(program, backend="emulated")


def test_with_no_frame_of_the_users_a_librarys_line_is_named(ranks):
    source = (
        "def race():\n  with torch.cuda.stream(torch.cuda.Stream()): x = torch.ones(1).cuda() + 1\n  x + 1"
    )
    exec(compile(source, "/site-packages/trainer/loop.py", "exec"), names := {"torch": torch})
    with pytest.raises(harness.StreamRace, match=r"(?s)trainer/loop.py:2 in race.*trainer/loop.py:3 in race"):
        ranks.run(names["race"], **EMULATED)


@pytest.mark.filterwarnings("ignore:Wrong GPU")
@pytest.mark.world_size(2, backend="emulated")
def test_a_copy_between_gpus_is_no_race():
    there = ones(4).add(1).to(f"cuda:{1 - dist.get_rank()}", non_blocking=True)
    assert there.add(1).to(harness.device()).sum() == 12


@pytest.mark.filterwarnings("error")
def test_only_a_filter_that_names_our_warning_makes_it_an_error(ranks):
    ranks.run(freed_while_read, False, stream_races="warn", **EMULATED)
    warnings.simplefilter("error", harness.GpuWarning)
    with pytest.raises(harness.GpuWarning):
        ranks.run(freed_while_read, False, stream_races="warn", **EMULATED)
