"""What CUDA's kernels refuse, and when they make the host wait. On a real GPU these check the emulation."""

import contextlib

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.testing import assert_close

pytestmark = [pytest.mark.nccl_only, pytest.mark.one_gpu, pytest.mark.world_size(1)]


def ones(*size, dtype=torch.float32, **options):
    return torch.ones(size, device="cuda", dtype=dtype, **options)


def longs(*size):
    return ones(*size, dtype=torch.long)


def wide_flash_heads():
    with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
        F.scaled_dot_product_attention(*ones(3, 1, 1, 4, 264, dtype=torch.half))


def lstm_backward_in_eval():
    nn.LSTM(2, 2).cuda().eval()(ones(3, 1, 2))[0].sum().backward()


def elapsed_time_too_soon():
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    start.record()
    torch.cuda._sleep(10**9)
    end.record()
    start.elapsed_time(end)


REFUSED = {
    "layer norm of two dtypes": lambda: nn.LayerNorm(4).cuda()(ones(2, 4, dtype=torch.bfloat16)),
    "group norm of two dtypes": lambda: nn.GroupNorm(2, 4).cuda()(ones(2, 4, 2, dtype=torch.bfloat16)),
    "integer product": lambda: longs(2, 2) @ longs(2, 2),
    "integer convolution": lambda: F.conv1d(longs(1, 1, 4), longs(1, 1, 2)),
    "integer pooling": lambda: F.max_pool2d(longs(1, 1, 4, 4), 2),
    "index on the host": lambda: ones(4).index_select(0, torch.tensor(1)),
    "gather by the host": lambda: ones(4).gather(0, torch.tensor(1)),
    "target on the host": lambda: F.cross_entropy(ones(4), torch.tensor(1)),
    "wide flash heads": wide_flash_heads,
    "LSTM's backward in eval mode": lstm_backward_in_eval,
    "elapsed time too soon": elapsed_time_too_soon,
}


@pytest.mark.parametrize("name", REFUSED)
def test_it_refuses(name):
    with pytest.raises(RuntimeError):
        REFUSED[name]()


def test_it_has_dtypes_that_the_cpu_lacks():
    assert torch.histc(longs(8), 2, 0, 4).tolist() == [8, 0]
    assert torch.fft.rfft(ones(8, dtype=torch.half)).dtype == torch.complex32
    assert F.avg_pool3d(ones(1, 1, 2, 2, 2, dtype=torch.bfloat16), 2).item() == 1


NOT_DETERMINISTIC = {
    "adaptive pooling": lambda images: F.adaptive_avg_pool2d(images, 3),
    "grid sample": lambda images: F.grid_sample(images, ones(1, 2, 2, 2), align_corners=False),
    "2-D NLL loss": lambda images: F.nll_loss(images, longs(1, 4, 4)),
}


@pytest.mark.parametrize("name", NOT_DETERMINISTIC)
def test_deterministic_mode_refuses(name):
    NOT_DETERMINISTIC[name](images := ones(1, 2, 4, 4, requires_grad=True)).sum().backward()
    torch.use_deterministic_algorithms(True)
    with pytest.raises(RuntimeError, match="deterministic implementation"):
        NOT_DETERMINISTIC[name](images).sum().backward()


# With whether the host waits.
CALLS = {
    "a number by a mask": (False, lambda x, n: x.__setitem__(x > 0, 0)),
    "a tensor by a mask": (True, lambda x, n: x.__setitem__(x > 0, x[0].clone())),
    "a number by indices": (True, lambda x, n: x.__setitem__(n, 0)),
    "reading by a mask": (True, lambda x, n: x[x > 0]),
    "reading by indices": (False, lambda x, n: x[n]),
    "reading by a list": (True, lambda x, n: x[[0, 1]]),
    "repeats of a known size": (False, lambda x, n: x.repeat_interleave(n, output_size=8)),
    "repeats": (True, lambda x, n: x.repeat_interleave(n)),
    "filling with a number": (False, lambda x, n: x.masked_fill_(x > 0, 2)),
    "filling with a tensor": (True, lambda x, n: x.masked_fill_(x > 0, x[0].clone())),
    "normal with a tensor's spread": (True, lambda x, n: torch.normal(x, x)),
    "a histogram": (True, lambda x, n: torch.histc(x)),
    "a histogram with bounds": (False, lambda x, n: torch.histc(x, 4, 0, 2)),
    "one-hot of a known size": (False, lambda x, n: F.one_hot(n, 3)),
    "an upload": (True, lambda x, n: torch.ones(2).cuda()),
    "an upload without a wait": (False, lambda x, n: torch.ones(2).cuda(non_blocking=True)),
}


@pytest.mark.filterwarnings("ignore:Synchronization debug mode")
@pytest.mark.parametrize("name", CALLS)
def test_whether_the_host_waits(name):
    (waits, call), arguments = CALLS[name], (ones(8), longs(8))
    torch.cuda.set_sync_debug_mode("error")
    with pytest.raises(RuntimeError, match="synchronizing") if waits else contextlib.nullcontext():
        call(*arguments)


def test_a_strided_pinned_source_is_staged():
    host = torch.zeros(4, 9).pin_memory()
    torch.cuda._sleep(10**8)
    uploaded = host[:, :-1].to("cuda", non_blocking=True)
    host.fill_(1)
    assert uploaded.sum() == 0


def test_registered_memory_is_pinned():
    host, runtime = torch.zeros(8).share_memory_(), torch.cuda.cudart()
    runtime.cudaHostRegister(host.data_ptr(), host.nbytes, 1)
    assert host.is_pinned()
    runtime.cudaHostUnregister(host.data_ptr())
    assert not host.is_pinned()


def test_a_graph_computes_at_each_replay_and_not_at_its_capture():
    given, count, graph = ones(4), ones(1), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        doubled, noise = given * 2, torch.rand(4, device="cuda")
        count += 1
    assert count.item() == 1
    draws = []
    for value in 3, 4:
        given.fill_(value)
        graph.replay()
        assert (doubled.tolist(), count.item()) == ([2 * value] * 4, value - 1)
        draws.append(noise.tolist())
    assert draws[0] != draws[1]


def test_a_graph_refuses_a_wait():
    given = ones(1)
    with torch.cuda.stream(side := torch.cuda.Stream()):
        side.wait_stream(torch.cuda.default_stream())
        (graph := torch.cuda.CUDAGraph()).capture_begin()
        with pytest.raises(RuntimeError, match="stream is capturing"):
            given.item()
        with contextlib.suppress(RuntimeError):  # CUDA has given the capture up
            graph.capture_end()


def test_a_graphed_module_trains():
    model, samples = nn.Linear(4, 4).cuda(), ones(2, 4)
    expected = torch.autograd.grad(model(samples * 3).square().sum(), model.weight)[0]
    torch.cuda.make_graphed_callables(model, (samples.clone(),))(samples * 3).square().sum().backward()
    assert_close(model.weight.grad, expected)


def test_a_graph_may_index_by_what_an_earlier_one_makes():
    def pick(values):
        return values.gather(0, torch.arange(2, device="cuda").repeat(2))

    values = ones(4, requires_grad=True)
    torch.cuda.make_graphed_callables(pick, (ones(4, requires_grad=True),))(values).sum().backward()
    assert values.grad.tolist() == [2, 2, 0, 0]


def test_a_sparse_gradient_steps():
    table = nn.Embedding.from_pretrained(ones(3, 2), freeze=False, sparse=True)
    table(longs(2)).sum().backward()
    assert table.weight.grad.is_sparse and table.weight.grad.is_cuda
    torch.optim.SGD(table.parameters(), lr=0.25).step()
    assert table.weight[:, 0].tolist() == [1, 0.5, 1]


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
def test_the_encoders_fast_path_and_ctc_loss_give_the_cpus_results():
    model = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), 1).eval()
    samples, padding = torch.randn(2, 4, 8), torch.tensor([[0, 0, 0, 1], [0, 0, 1, 1]]).bool()

    @torch.no_grad()
    def results(device):
        encoded = model.to(device)(samples.to(device), src_key_padding_mask=padding.to(device))
        scores = encoded.transpose(0, 1).log_softmax(2)
        return encoded, F.ctc_loss(scores, torch.tensor([[1], [2]], device=device), [3, 2], [1, 1])

    assert_close(results("cuda"), results("cpu"), check_device=False, atol=1e-3, rtol=1e-3)
