"""Memory limits, what cannot be emulated, and the label on every result."""

import ctypes
import re
import subprocess
import sys

import pytest
import torch
import torch.distributed as dist
from expecttest import assert_expected_inline

import harness
from tests.support.programs import assert_names_its_lines, ones


def test_the_rank_that_passes_its_memory_is_told_what_holds_it(ranks):
    def program():
        held = [torch.empty(2**22, device="cuda") for _ in range(1 + dist.get_rank())]
        return torch.empty(2**22, device="cuda").numel(), len(held)

    ranks.run(program, backend="emulated", gpu_memory="48MiB")
    with pytest.raises(torch.OutOfMemoryError) as caught:
        ranks.run(program, backend="emulated", gpu_memory=40 << 20)
    assert caught.value.rank == 1
    first = program.__code__.co_firstlineno
    text = re.sub(r"\S+\.py:(\d+)", lambda place: f"line {int(place[1]) - first}", str(caught.value))
    assert_expected_inline(
        text,
        """\
CUDA out of memory. Tried to allocate 16.00 MiB. GPU 1 has a total capacity of 40.00 MiB of which 8.00 MiB is free. This process has 32.00 MiB allocated, and 0 bytes reserved but unallocated.
The GPU is emulated, and the allocation is at line 2.
Most of it was allocated at:
    32.00 MiB  line 1""",
    )


def jiterator():
    kernel = torch.cuda.jiterator._create_jit_fn("template <typename T> T same(T x) { return x; }")
    kernel(ones())  # <-


def extension():
    launch = ctypes.PyDLL(None).cudaLaunchKernel  # where a CUDA extension's call of it would go
    launch()  # <-


def compressed():
    ones(2, 2).to_sparse_csr()  # <-


@pytest.mark.parametrize("program", [jiterator, compressed])
def test_what_cannot_be_emulated_is_refused_at_its_line(ranks, program):
    with pytest.raises(NotImplementedError, match="emulated GPU") as caught:
        ranks.run(program, backend="emulated", world_size=1)
    assert_names_its_lines(caught.value, program)


def test_compile_runs_eagerly_and_says_so_once(ranks):
    def program():
        return [torch.compile(lambda x, n=n: x.mul(n).sum())(ones(2)).item() for n in (2, 3.5)]

    with pytest.warns(harness.GpuWarning, match="runs what it traces eagerly") as warned:
        assert ranks.run(program, backend="emulated") == [[4, 7]] * 2
    assert len(warned) == 1


@pytest.mark.filterwarnings("ignore:torch.compile traces")
def test_a_compiled_model_trains_under_ddp_and_autocast(ranks):
    def gradient(wrap):
        torch.manual_seed(0)
        model = torch.nn.TransformerEncoderLayer(8, 2, 16, dropout=0, device=harness.device())
        replicated = torch.nn.parallel.DistributedDataParallel(wrap(model))  # collected early, it would hang
        with torch.autocast("cuda", torch.bfloat16):
            replicated(torch.randn(3, 2, 8).cuda()).square().sum().backward()
        return model.linear1.bias.grad.tolist()

    for compiled, plain in ranks.run(
        lambda: (gradient(torch.compile), gradient(lambda model: model)), backend="emulated"
    ):
        assert compiled == plain


def test_a_run_on_gloo_that_wants_cuda_is_pointed_to_emulated_gpus(ranks):
    for program in ones_on_cuda, lambda: dist.init_process_group("nccl"):
        with pytest.raises(Exception) as caught:
            ranks.run(program, backend="gloo")
        assert 'backend="emulated"' in caught.value.__notes__[0]


def ones_on_cuda():
    torch.ones(1, device="cuda")


SCRIPT = """
import os, torch, torch.distributed as dist
torch.cuda.set_device(rank := int(os.environ["LOCAL_RANK"]))
dist.init_process_group("nccl")
dist.all_reduce(torch.ones(2**18, device="cuda"))
torch.empty(2**19 * rank, device="cuda")
dist.destroy_process_group()
"""


def test_an_unchanged_script_runs_and_the_summary_has_each_ranks_peak(tmp_path):
    (tmp_path / "train.py").write_text(SCRIPT)
    command = [
        sys.executable,
        "-m",
        "harness",
        "run",
        "-n2",
        "--backend=emulated",
        str(tmp_path / "train.py"),
    ]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result
    assert_expected_inline(
        re.sub(r"(?s).*(Peak.*)  host.*", r"\1", result.stdout).replace(f"{tmp_path}/", ""),
        """\
Peak memory on emulated GPUs (80.00 GiB): it fits, with 78.91 GiB to spare.
  rank 0  2.00 MiB reserved, 1.00 MiB allocated, at train.py:5
          activations 1.00 MiB
          and 1.07 GiB for CUDA, NCCL and other processes
  rank 1  22.00 MiB reserved, 2.00 MiB allocated, at train.py:6
          activations 2.00 MiB
          and 1.07 GiB for CUDA, NCCL and other processes
""",
    )
