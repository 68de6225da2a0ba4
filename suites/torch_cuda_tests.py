"""torch's own tests of CUDA and NCCL, unchanged, on emulated GPUs.

    python suites/torch_cuda_tests.py TORCH_SOURCE cuda|nccl [PART_OF_A_NAME]

They are in no wheel. Debian's source package `pytorch` has those of 2.6, which run on 2.7.
Each test runs in a fork, as some leave CUDA unusable on purpose. A race fails its test.
"""

import contextlib
import multiprocessing
import os
import signal
import sys
import tempfile
import unittest
from collections import Counter
from importlib import import_module
from pathlib import Path

import torch

from harness.emulation import build

CLASSES = {
    "cuda": {
        "test_cuda": "TestCuda TestCudaMallocAsync TestMemPool TestCudaAutocast",
        "test_cuda_multigpu": "TestCudaMultiGPU TestCudaComm",
    },
    "nccl": {
        "test_c10d_nccl": "ProcessGroupNCCLGroupTest DistributedDataParallelTest CommTest LargeCommTest "
        "NcclProcessGroupWithDispatchedCollectivesTests"
    },
}
SECONDS = {"cuda": 15, "nccl": 60}  # one of NCCL's tests fills 2 GB on each rank


def outcome(test):
    unittest.TestSuite([test]).run(result := unittest.TestResult())
    if problems := result.errors + result.failures:
        print(test.id(), problems[0][1], file=sys.stderr)
        lines = [line for line in problems[0][1].splitlines() if "Error" in line and not line[0].isspace()]
        return f"failed {lines[-1][:150] if lines else ''}"
    return "skipped" if result.skipped else "passed"


def in_a_fork(test, seconds):
    from harness.emulation import process
    from harness.emulation.findings import Reporter

    with tempfile.TemporaryFile("a+", buffering=1) as said:
        if not (child := os.fork()):
            os.setsid()
            signal.alarm(seconds)
            reporter = Reporter(
                lambda it: it.name == "StreamRace" and print("failed", it.what, file=said), "error"
            )
            process.configure(2, reporter)
            torch.cuda.init()
            print(outcome(test), file=said)
            os._exit(0)
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        with contextlib.suppress(ProcessLookupError):
            os.killpg(child, signal.SIGKILL)
        said.seek(0)
        return said.readline().strip() or f"failed with status {status}"


def main(source, kind, part=""):
    build.ensure(print)
    from harness.emulation import process, runtime

    process.install()
    process.configure(2, runtime.listener)
    from torch.testing._internal.common_distributed import MultiProcessTestCase

    fork, counts = multiprocessing.get_context("fork").Process, Counter()
    os.register_at_fork(before=lambda: setattr(torch.cuda, "_initialized", False))  # as if it were spawned
    MultiProcessTestCase._spawn_processes = lambda test: test._start_processes(fork)
    sys.path[:0] = [str(Path(source, "test")), str(Path(source, "test/distributed"))]
    for module, names in CLASSES[kind].items():
        for name in names.split():
            for test in unittest.defaultTestLoader.loadTestsFromTestCase(
                getattr(import_module(module), name)
            ):
                if part in test.id():
                    counts[(found := in_a_fork(test, SECONDS[kind])).split()[0]] += 1
                    print(test.id(), found, flush=True)
    print(dict(counts))


if __name__ == "__main__":
    main(*sys.argv[1:])
