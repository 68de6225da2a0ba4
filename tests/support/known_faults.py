"""Composer's known faults, each with the exact symptom by which a test must fail to count as showing it."""

import re
from typing import NamedTuple


class Fault(NamedTuple):
    summary: str
    symptom: str  # searched for in "ErrorType: message"

    def shown_by(self, error):
        return re.search(self.symptom, f"{type(error).__name__}: {error}") is not None


_AFTER_LOAD = r"^AssertionError: After saving on .*, and loading on .*, "

FAULTS = {
    "ignored layout": Fault(
        "FSDP2 ignores the degrees and device_mesh, and shards over every rank",
        r"^AssertionError: (Asked for data_parallel_replicate .*, but got (a flat mesh, )?\w+_shard "
        r"|net.embed.weight is split over the ranks \[0(-\d+|, 1)\]\. The plan \(data_parallel_replicate )",
    ),
    "ignored order": Fault(
        "FSDP2 ignores the order of the ranks in device_mesh",
        r"^AssertionError: Asked for the grid .*, but got \[\[0, 1",
    ),
    "inferred tensor degree": Fault(
        "FSDP2 refuses a tensor degree of -1, because it takes the shard degree as -1 too",
        r"^ValueError: Found multiple parallelism dimensions with -1",
    ),
    "cold groups": Fault(
        "a mesh's groups are first used in the middle of a training step",
        r"^ColdGroup: 2 groups were first used[\s\S]*data_parallel_replicate",
    ),
    "rank-0 load": Fault(
        "load_monolith_rank0_only leaves ranks that are not on meta with their initial weights",
        _AFTER_LOAD + r"the weight net.embed.weight differs from the saved run on ranks? 1",
    ),
    "unequal replicas": Fault(
        "replicas that initialise differently are never made equal",
        r"^AssertionError: Before the first step, replicas of the weight net.embed.weight differ",
    ),
    "root gradient": Fault(
        "a parameter on the ComposerModel itself gets no reduced gradient",
        r"^AssertionError: At step 1 on .*, replicas of the gradient of gain differ",
    ),
    "tp optimizer": Fault(
        "under TP the optimizer keeps the parameters from before TP",
        r"^ValueError: The same model must be passed to the optimizer and trainer",
    ),
    "tp save": Fault(
        "a sharded save under HSDP with TP leaves out part of each replica",
        r"^RuntimeError: ValueError in torch's checkpoint on rank \d: Failed to validate global plan",
    ),
    "mixed clipping": Fault(
        "clipping by norm fails when parameters lie on different meshes",
        r"^\w+Error: .*(got mixed torch.Tensor and DTensor|different meshes|same mesh|cross-mesh)",
    ),
    "new folder": Fault(
        "a sharded save has rank 0 refuse a folder that another rank has just made",
        r"^ValueError: Directory .*new already exists",
    ),
    "unreadable monolith": Fault(
        "if rank 0 cannot read a checkpoint that it alone loads, the other ranks wait for it",
        r"^AssertionError: With checkpoint.pt \w+, loading hangs or crashes.*\n\nMismatch: [\s\S]*barrier",
    ),
}
