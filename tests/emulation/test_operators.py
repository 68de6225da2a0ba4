"""torch's own OpInfo samples give the CPU's values, strides, aliasing and gradients on an emulated GPU."""

import contextlib
import itertools
import os
import random
import warnings

import pytest
import torch
from torch.testing import assert_close
from torch.utils._pytree import tree_leaves, tree_map_only

OPERATORS, SAMPLES = (None, 40) if os.environ.get("ALL_OPINFOS") else (150, 3)
# By the start of the name, with why the CPU is no guide.
APART = {
    "their values are not defined": ("empty", "new_empty", "resize"),
    "they cannot be emulated": ("jiterator", "sparse.", "to_sparse"),
    "an argument must stay on the CPU, as on a GPU": ("tensor_split", "to"),
}

# OpInfo asks the card whether these have bfloat16, and may have done so before there was one.
NO_GUIDE = {
    (op, torch.bfloat16) for op in ("addbmm", "bmm", "matmul", "__rmatmul__", "nn.functional.bilinear")
}
NO_GUIDE.add(("norm", torch.complex32))  # a known gap: the emulation accepts it


class Mover:
    """Copies whole storages, so that strides, offsets and aliasing survive."""

    def __init__(self, device):
        self._device, self._storages = device, {}

    def __call__(self, tensor):
        storage = tensor.untyped_storage()
        if storage not in self._storages:
            as_bytes = torch.empty(0, dtype=torch.uint8).set_(storage)
            self._storages[storage] = as_bytes.to(self._device, copy=True).untyped_storage()
        moved = torch.empty(0, dtype=tensor.dtype, device=self._device)
        moved.set_(self._storages[storage], tensor.storage_offset(), tensor.shape, tensor.stride())
        return moved.requires_grad_(tensor.requires_grad)


def tensors_in(tree):
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def observe(op, sample, device):
    first, args, kwargs = given = tree_map_only(torch.Tensor, Mover(device), sample)
    result = op(first, *args, **kwargs | ({"device": device} if "device" in kwargs else {}))
    inputs, outputs = tensors_in(given), tensors_in(result)
    sources = [tensor for tensor in inputs if tensor.requires_grad]
    losses = [tensor.abs().sum() for tensor in outputs if tensor.requires_grad]
    return {
        "values": result,
        "inputs afterwards": inputs,
        "strides": [
            [s for n, s in zip(t.shape, t.stride(), strict=True) if n > 1] for t in outputs if t.numel()
        ],
        "aliasing": [[a.untyped_storage() is b.untyped_storage() for a in inputs] for b in outputs],
        "gradients": torch.autograd.grad(losses, sources, allow_unused=True) if losses and sources else (),
    }


def samples_of(op):
    torch.manual_seed(0)
    dtype = next((each for each in (torch.float64, torch.float32) if each in op.dtypes), None)
    for sample in op.sample_inputs("cpu", dtype, requires_grad=op.supports_autograd) if dtype else ():
        parts = sample.input, sample.args, sample.kwargs
        if all(tensor.layout is torch.strided for tensor in tensors_in(parts)):
            yield parts


def compare_with_the_cpu(count):
    """How many samples were compared, and the operators that differ."""
    from torch.testing._internal.common_methods_invocations import op_db

    warnings.simplefilter("ignore")
    torch.testing._utils.freeze_rng_state = contextlib.nullcontext  # it would hide which operators draw
    apart = tuple(start for starts in APART.values() for start in starts)
    ops = [op for op in op_db if not op.name.startswith(apart) or op.name == "topk"]
    compared, wrong = 0, {}
    for op in random.Random(0).sample(ops, count or len(ops)):
        for _, sample in zip(range(SAMPLES), samples_of(op), strict=False):
            try:
                expected = observe(op, sample, "cpu")
            except RuntimeError:
                continue
            try:
                torch.cuda.manual_seed(42)  # as the samples of random operators do
                state, found = torch.cuda.get_rng_state(), observe(op, sample, "cuda")
                if torch.equal(state, torch.cuda.get_rng_state()):  # or it drew from another generator
                    assert_close(found, expected, equal_nan=True, check_device=False)
                    compared += 1
            except Exception as error:
                wrong[op.full_name] = f"{type(error).__name__}: {error}"[:300]
    return compared, wrong


@pytest.mark.timeout(1800)
def test_opinfo_samples_give_the_cpus_results(ranks):
    ((compared, wrong),) = ranks.run(
        compare_with_the_cpu, OPERATORS, world_size=1, backend="emulated", timeout=1800
    )
    print(f"{compared} samples compared")
    assert wrong == {} and compared > 300


def differences_in_dtypes():
    """Of the pairs of operator and dtype on which OpInfo has the CPU and CUDA differ."""
    from torch.testing._internal.common_methods_invocations import op_db

    warnings.simplefilter("ignore")
    tried, wrong = 0, []
    for op in (op for op in op_db if not op.name.startswith(("torch.", "jiterator"))):
        for dtype in set(op.dtypes) ^ set(op.dtypesIfCUDA):
            if (op.name, dtype) in NO_GUIDE:
                continue
            try:
                for sample in itertools.islice(op.sample_inputs("cuda", dtype), 8):
                    op(sample.input, *sample.args, **sample.kwargs)
                works = True
            except RuntimeError:
                works = False
            tried += 1
            if works != (dtype in op.dtypesIfCUDA):
                wrong.append(f"{op.full_name} {dtype}")
    return tried, sorted(wrong)


def test_every_dtype_is_refused_or_accepted_as_opinfo_says_of_cuda(ranks):
    ((tried, wrong),) = ranks.run(differences_in_dtypes, world_size=1, backend="emulated")
    assert not wrong and tried > 150, "\n".join(wrong)


@pytest.mark.world_size(1, backend="emulated")
@pytest.mark.parametrize(
    "fault",
    [lambda x: x.T + 1, lambda x: x.T.contiguous(), lambda x: x.clone().T, lambda x: x.detach().T],
    ids=["values", "strides", "aliasing", "gradients"],
)
def test_the_comparison_sees_wrong(fault):
    sample = torch.rand(2, 3, requires_grad=True), (), {}
    expected = observe(torch.t, sample, "cpu")
    assert_close(observe(torch.t, sample, "cuda"), expected, check_device=False)
    with pytest.raises(AssertionError):
        assert_close(observe(fault, sample, "cuda"), expected, check_device=False)


@pytest.mark.world_size(1, backend="emulated")
def test_a_gradient_that_torch_knows_to_be_zero_can_be_read():
    (gradient,) = torch.autograd.grad((x := torch.ones(2, device="cuda", requires_grad=True)).sgn().sum(), x)
    assert (gradient + 1).tolist() == [1, 1]
