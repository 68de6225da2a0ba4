"""Each rule of CUDA that the emulation claims. On a real GPU, a failure here is a fault of the emulation."""

import copy
import ctypes
import io
import os
import threading

import pytest
import torch
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention
from torch.testing import assert_close
from torch.utils.data import DataLoader

pytestmark = [pytest.mark.nccl_only, pytest.mark.one_gpu, pytest.mark.world_size(1)]


def ones(*size, **options):
    return torch.ones(size or 2, device="cuda", **options)


def test_devices_mix_only_as_scalars_and_indices():
    assert (ones() * torch.tensor(3.0))[torch.tensor([1])].tolist() == [3]
    for mix in lambda: ones() + torch.ones(2), lambda: torch.cat([ones(), torch.ones(2)]):
        with pytest.raises(RuntimeError, match="same device"):
            mix()
    with pytest.raises(RuntimeError, match="same device"):
        torch.ones(2)[ones(dtype=torch.long)]
    with pytest.raises(RuntimeError):
        nn.Linear(2, 2)(ones(1, 2))
    with pytest.raises(TypeError, match=r"Tensor\.cpu"):
        ones().numpy()


@pytest.mark.filterwarnings("ignore:The torch.cuda.*DtypeTensor constructors")
def test_the_typed_constructors_make_tensors_on_the_gpu():
    counts = torch.cuda.LongTensor([3, 4])
    assert (counts.tolist(), counts.dtype, counts.is_cuda) == ([3, 4], torch.long, True)
    assert torch.cuda.FloatTensor(2, 3).shape == (2, 3)
    assert isinstance(torch.ones(1).type(torch.cuda.HalfTensor), torch.cuda.HalfTensor)
    assert not isinstance(counts.cpu(), torch.cuda.LongTensor)


def test_a_gpu_that_is_not_there_is_refused():
    with pytest.raises(RuntimeError, match="invalid device ordinal"):
        torch.ones(1, device=f"cuda:{torch.cuda.device_count()}")


def test_the_accelerator_is_cuda():
    assert torch.accelerator.current_accelerator().type == "cuda"
    assert torch.accelerator.device_count() == torch.cuda.device_count()
    torch.accelerator.set_stream(side := torch.Stream("cuda"))
    assert torch.cuda.current_stream().stream_id == side.stream_id
    torch.accelerator.synchronize()


def test_the_gpu_has_a_generator_of_its_own():
    torch.manual_seed(3)
    on_host, state, first = torch.get_rng_state(), torch.cuda.get_rng_state(), torch.rand(4, device="cuda")
    assert len(state) == 16 and torch.equal(on_host, torch.get_rng_state())
    assert not torch.equal(first, torch.rand(4, device="cuda"))
    torch.cuda.set_rng_state(state)
    assert torch.equal(first, torch.rand(4, device="cuda"))
    assert torch.equal(first, torch.rand(4, device="cuda", generator=torch.Generator("cuda").manual_seed(3)))
    with pytest.raises(RuntimeError, match="device type for generator"):
        torch.rand(4, device="cuda", generator=torch.Generator())


def test_memory_is_counted_in_blocks_of_512_bytes():
    before, held = torch.cuda.memory_allocated(), ones(129)
    assert torch.cuda.memory_allocated() - before == 1024
    held.untyped_storage().resize_(0)
    assert (torch.cuda.memory_allocated(), torch.cuda.max_memory_allocated()) == (before, before + 1024)
    torch.cuda.reset_peak_memory_stats()
    assert torch.cuda.max_memory_allocated() == before


def test_running_out_of_memory_can_be_survived():
    torch.cuda.set_per_process_memory_fraction(2**26 / torch.cuda.get_device_properties(0).total_memory)
    with pytest.raises(torch.OutOfMemoryError, match="CUDA out of memory"):
        torch.empty(2**27, dtype=torch.uint8, device="cuda")
    assert ones().sum() == 2


def test_what_is_pinned():
    pinned = torch.ones(4).pin_memory()
    assert pinned[2:].is_pinned() and not pinned.clone().is_pinned()
    assert ones().to("cpu", non_blocking=True).is_pinned() and not ones().cpu().is_pinned()
    with pytest.raises(RuntimeError, match="CPU tensors can be pinned"):
        ones().pin_memory()


def test_pageable_memory_may_be_refilled_as_soon_as_its_copy_returns():
    source = torch.ones(4)
    copied = source.to("cuda", non_blocking=True)
    source.zero_()
    assert copied.sum() == 4


def test_loader_workers_fill_pinned_batches():
    batches = list(DataLoader(torch.arange(8), batch_size=4, num_workers=1, pin_memory=True))
    assert all(batch.is_pinned() for batch in batches)
    assert sum(batch.cuda(non_blocking=True).sum() for batch in batches) == 28


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_cannot_use_the_gpu():
    ones()
    if (child := os.fork()) == 0:
        try:
            ones()
        except RuntimeError as error:
            os._exit(7 if "forked subprocess" in str(error) else 1)
        os._exit(0)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 7


def test_the_current_stream_is_each_threads_own():
    side, seen = torch.cuda.Stream(), []
    with torch.cuda.stream(side):
        thread = threading.Thread(target=lambda: seen.append(torch.cuda.current_stream()))
        thread.start()
        thread.join()
        seen.append(torch.cuda.current_stream())
    assert seen == [torch.cuda.default_stream(), side] and torch.cuda.current_stream() != side


def test_an_external_stream_is_the_stream_of_its_handle():
    side, handle = torch.cuda.Stream(), ctypes.c_void_p()
    with torch.cuda.stream(torch.cuda.ExternalStream(side.cuda_stream)):
        assert torch.cuda.current_stream().cuda_stream == side.cuda_stream
        doubled = ones() * 2
    side.synchronize()
    assert doubled.tolist() == [2, 2]
    torch.cuda.check_error(torch.cuda.cudart().cudaStreamCreate(ctypes.addressof(handle)))
    external = torch.cuda.ExternalStream(handle.value, torch.cuda.device(side.device))
    assert external.cuda_stream == handle.value != side.cuda_stream and external.device == side.device


def test_an_fft_takes_an_expanded_input():
    spectrum = ones(1, 16, 64, 33, dtype=torch.complex64, requires_grad=True)
    torch.fft.irfft2(spectrum, norm="ortho").sum().backward()
    assert spectrum.grad[0, 0, 0, 0].item() == 64


def test_events_tell_of_finished_work():
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    assert start.query(), "one that was never recorded is done"
    start.record()
    ones()
    end.record()
    end.synchronize()
    assert start.query() and start.elapsed_time(end) >= 0


def test_backward_runs_on_a_device_thread_and_on_the_stream_of_forward():
    side, seen = torch.cuda.Stream(), []
    with torch.cuda.stream(side):
        doubled = ones(requires_grad=True) * 2
        doubled.register_hook(lambda _: seen.extend([threading.get_ident(), torch.cuda.current_stream()]))
        loss = doubled.sum()
    loss.backward()
    assert seen[0] != threading.get_ident() and seen[1] == side


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_autocast_narrows_products_and_widens_softmax(dtype):
    weight = ones(2, 2, requires_grad=True)
    with torch.autocast("cuda", dtype):
        product = weight @ weight
        shares = product.softmax(1)
    shares[0, 0].backward()
    assert (product.dtype, shares.dtype, weight.grad.dtype) == (dtype, torch.float32, torch.float32)


@pytest.mark.parametrize("fused", [False, True])
def test_a_scaler_skips_a_step_that_overflows(fused):
    weight, scaler = ones(requires_grad=True), torch.amp.GradScaler(init_scale=4)
    optimizer = torch.optim.SGD([weight], lr=0.5, fused=fused)
    for factor in torch.inf, 1:
        optimizer.zero_grad()
        scaler.scale(weight.sum() * factor).backward()
        scaler.step(optimizer)
        scaler.update()
    assert (weight.tolist(), scaler.get_scale()) == ([0.5, 0.5], 2)


@pytest.mark.parametrize("kind", ["fused", "foreach"])
def test_optimizers_step_as_on_the_cpu(kind):
    plain = nn.Linear(3, 3)
    for model, options in [(moved := copy.deepcopy(plain).cuda(), {kind: True}), (plain, {})]:
        optimizer = torch.optim.AdamW(model.parameters(), **options)
        for _ in range(2):
            model.weight.square().sum().backward()
            optimizer.step()
    assert_close(moved.weight.cpu(), plain.weight)


@pytest.mark.parametrize(
    ("kernel", "dtype"),
    [(SDPBackend.EFFICIENT_ATTENTION, torch.float32), (SDPBackend.FLASH_ATTENTION, torch.float16)],
    ids=["efficient", "flash"],
)
def test_fused_attention_gives_the_plain_result(kernel, dtype):
    plain = torch.randn(3, 2, 2, 5, 8, generator=torch.Generator().manual_seed(0)).requires_grad_()
    moved = plain.detach().to("cuda", dtype).requires_grad_()
    with sdpa_kernel(kernel):
        result = scaled_dot_product_attention(*moved, is_causal=True)
    expected = scaled_dot_product_attention(*plain, is_causal=True)
    for each in result, expected:
        each.square().sum().backward()
    assert_close((result, moved.grad), (expected, plain.grad), **LOOSELY)


LOOSELY = {"atol": 0.03, "rtol": 0.03, "check_device": False, "check_dtype": False}


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU])
def test_recurrent_layers_give_the_cpus_gradients(kind):
    torch.manual_seed(0)
    plain, rows = kind(3, 4), torch.randn(5, 2, 3)
    moved = copy.deepcopy(plain).cuda()
    plain(rows)[0].square().sum().backward()
    moved(rows.cuda())[0].square().sum().backward()
    gradients = [[weight.grad.cpu() for weight in model.parameters()] for model in (moved, plain)]
    assert_close(*gradients, atol=2e-3, rtol=2e-3)


def test_a_saved_tensor_keeps_its_device_and_its_views():
    whole = torch.arange(4.0, device="cuda")
    torch.save([whole, whole[2:]], file := io.BytesIO())
    loaded, view = torch.load(io.BytesIO(file.getvalue()))
    view.zero_()
    assert (loaded.device, loaded.tolist()) == (whole.device, [0, 1, 0, 0])
    assert torch.load(io.BytesIO(file.getvalue()), map_location="cpu")[0].is_cpu
