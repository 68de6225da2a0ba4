"""Which of torch's OpInfo samples a GPU refuses, and which make the host wait.

    python suites/gpu_operators.py observe real.json                 # on a GPU
    mesh-harness exec -- python suites/gpu_operators.py observe emulated.json
    python suites/gpu_operators.py compare real.json emulated.json   # exits 1 if they differ

Use one version of torch for both. `observe FILE PART PARTS` does a share of the operators.
"""

import itertools
import json
import sys
import warnings
from collections import Counter
from pathlib import Path

import torch
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten

DTYPES = "bool uint8 int32 int64 float16 bfloat16 float32 float64 complex32 complex64"
SAMPLES = 10
# Custom kernels and compressed tensors are not emulated, and the rest are private.
LEFT_OUT = ("jiterator", "sparse.", "torch._scaled_mm", "torch.ops.aten._flash", "torch.ops.aten._efficient")


def outcome(call):
    """ "refused", "waits" or "runs"."""
    with warnings.catch_warnings(record=True) as warned:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            call()
        except Exception as error:
            return "not deterministic" if "deterministic" in str(error) else "refused"
        finally:
            torch.cuda.set_sync_debug_mode("default")
    return "waits" if any("called a synchronizing" in str(each.message) for each in warned) else "runs"


def samples(op, dtype, count, **options):
    torch.manual_seed(0)
    try:
        found = list(itertools.islice(op.sample_inputs("cuda", dtype, **options), count))
    except Exception:
        return []
    return [(sample.input, sample.args, sample.kwargs) for sample in found]


def apply(op, sample):
    return op(sample[0], *sample[1], **sample[2])


def backward(op, sample):
    inputs = [each for each in tree_leaves(sample) if getattr(each, "requires_grad", False)]
    outputs = [each for each in tree_leaves(apply(op, sample)) if getattr(each, "requires_grad", False)]
    torch.autograd.grad(outputs, inputs, [torch.ones_like(each) for each in outputs], allow_unused=True)


def with_host_scalars(sample):
    leaves, shape = tree_flatten(sample)
    for place, leaf in enumerate(leaves):
        if isinstance(leaf, torch.Tensor) and leaf.is_cuda and not leaf.dim():
            yield place, tree_unflatten([*leaves[:place], leaf.cpu(), *leaves[place + 1 :]], shape)


def observe(op):
    for name in DTYPES.split():
        if given := samples(op, getattr(torch, name), 3):
            refused = any(outcome(lambda each=each: apply(op, each)) == "refused" for each in given)
            yield f"dtype {name}", "refused" if refused else "runs"
    dtype = torch.float32 if torch.float32 in op.dtypesIfCUDA else min(op.dtypesIfCUDA, key=str, default=None)
    has_gradient = op.supports_autograd and dtype == torch.float32
    for number, sample in enumerate(samples(op, dtype, SAMPLES, requires_grad=has_gradient)):
        yield f"forward {number}", outcome(lambda each=sample: apply(op, each))
        whole = backward if has_gradient else apply
        if has_gradient:
            yield f"backward {number}", outcome(lambda each=sample: backward(op, each))
        torch.use_deterministic_algorithms(True)
        alerts = outcome(lambda each=sample, whole=whole: whole(op, each)) == "not deterministic"
        torch.use_deterministic_algorithms(False)
        yield f"deterministic {number}", "refused" if alerts else "runs"
        for place, mixed in with_host_scalars(sample):
            refused = outcome(lambda each=mixed: apply(op, each)) == "refused"
            yield f"scalar {number}.{place}", "refused" if refused else "runs"


def observe_all(file, part=0, parts=1):
    from torch.testing._internal.common_methods_invocations import op_db

    warnings.simplefilter("ignore")
    torch.autograd.set_multithreading_enabled(False)  # or backward's warnings would come late
    ops, found = [op for op in op_db if not op.name.startswith(LEFT_OUT)], {}
    for op in ops[int(part) :: int(parts)]:
        found[op.full_name] = dict(observe(op))
        torch.cuda.synchronize()
        Path(file).write_text(json.dumps(found))


def compare(*files):
    real, emulated = (json.loads(Path(file).read_text()) for file in files)
    asked, wrong = Counter(), Counter()
    for op in sorted(real.keys() & emulated.keys()):
        differences = {}
        for question in filter(emulated[op].__contains__, real[op]):
            (kind, which), answers = question.split(), (real[op][question], emulated[op][question])
            asked[kind] += 1
            if answers[0] != answers[1]:
                wrong[kind] += 1
                differences.setdefault("{}: {}, but emulated {}".format(kind, *answers), []).append(which)
        for text, places in differences.items():
            print(op, text, *places)
    print(*(f"{kind}: {count - wrong[kind]} of {count} agree" for kind, count in asked.items()), sep="\n")
    return bool(wrong)


if __name__ == "__main__":
    sys.exit({"observe": observe_all, "compare": compare}[sys.argv[1]](*sys.argv[2:]))
