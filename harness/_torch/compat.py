"""Everything that depends on the torch version, chosen by probing where that is possible."""

import json
import os
import threading
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

from harness._torch.patches.distributed import REDUCTIONS

_REDUCE_OPS = {op.value: name for name, op in dist.ReduceOp.RedOpType.__members__.items()}
_KERNELS_SEE_REDUCE_OPS = hasattr(torch.classes.c10d.ReduceOp(), "op")
_asked = threading.local()

# From 2.8, a group made with `device_id` serves send and recv from its own communicator.
# Only NCCL could be probed for this.
EAGER_GROUPS_SERVE_PAIRS = bool(torch.__version__ >= "2.8")

# Before, gloo's reduce_scatter sums in silence when it is asked for AVG. On 2.7 its all_reduce raises too.
GLOO_AVERAGES = bool(torch.__version__ >= "2.9")

GLOO_GATHERS_ANY_ORDER = bool(torch.__version__ >= "2.8")

# The dispatch keys that a BackendSelect kernel hands a call on to.
BELOW_BACKEND_SELECT = torch._C._dispatch_keyset_full_after(torch._C.DispatchKey.BackendSelect)


def redispatcher(op: Any) -> Any:
    """`op.redispatch`, without its Python frame."""
    return op._handle.redispatch_boxed


def uncompiled(function: Callable[..., Any]) -> Callable[..., Any]:
    """Keep torch.compile out of a function, at a fraction of `torch.compiler.disable`'s cost per call."""
    from torch._dynamo.eval_frame import skip_code

    set_eval_frame = torch._C._dynamo.eval_frame.set_eval_frame

    def outside_dynamo(*args: Any, **kwargs: Any) -> Any:
        compiling = set_eval_frame(None)
        try:
            return function(*args, **kwargs)
        finally:
            set_eval_frame(compiling)

    skip_code(outside_dynamo.__code__)
    vars(outside_dynamo)["_torchdynamo_disable"] = True  # a caller that is being traced breaks its graph here
    return outside_dynamo


def drop_what_a_new_world_drops() -> None:
    """Making the default group frees these caches, which in a fork would copy hundreds of pages."""
    from torch._dynamo import trace_rules

    getattr(trace_rules, "clear_lru_cache", lambda: None)()


def reduce_op_name(boxed: Any) -> str:
    """The name of the reduce op that a c10d kernel was given."""
    if _KERNELS_SEE_REDUCE_OPS:
        return _REDUCE_OPS[boxed._get_method("op")()]
    return getattr(_asked, "op", "SUM")  # the one caller that we do not see, DDP's reducer, sums


def expose_reduce_ops() -> torch.library.Library | None:
    """Where a kernel cannot read its reduce op, note it on the way in. Keep the result alive."""
    if _KERNELS_SEE_REDUCE_OPS:
        return None
    for patch in REDUCTIONS:
        patch.wrap(_noting)
    library = torch.library.Library("_c10d_functional", "IMPL")
    for qualified in torch._C._dispatch_get_all_op_names():
        namespace, _, name = qualified.partition("::")
        if namespace == "_c10d_functional" and "reduce" in name:
            library.impl(name, _noting(_hand_on(name)), "BackendSelect", with_keyset=True)
    return library


def _hand_on(name: str) -> Callable[..., Any]:
    op = getattr(torch.ops._c10d_functional, name).default
    return lambda keys, *args, **kwargs: op.redispatch(keys & BELOW_BACKEND_SELECT, *args, **kwargs)


def _noting(function: Callable[..., Any]) -> Callable[..., Any]:
    def noted(*args: Any, **kwargs: Any) -> Any:
        for argument in (*args, *kwargs.values()):
            op = getattr(argument, "reduceOp", argument)
            if isinstance(op, dist.ReduceOp | dist.ReduceOp.RedOpType):
                _asked.op = _REDUCE_OPS[int(getattr(op, "op", op))]  # type: ignore[arg-type]
            elif isinstance(op, str) and op.upper() in _REDUCE_OPS.values():
                _asked.op = op.upper()
        try:
            return function(*args, **kwargs)
        finally:
            _asked.op = "SUM"

    return uncompiled(noted)


def flight_recorder_dump() -> dict[str, Any] | None:
    """NCCL's own record of this rank's recent calls, if this torch has NCCL."""
    dump = getattr(torch._C._distributed_c10d, "_dump_nccl_trace_json", None)
    return json.loads(dump()) if dump else None


def flight_recorders() -> dict[str, Callable[[bool, bool, bool], bytes]]:
    """By backend, what dumps each Flight Recorder that is on. On torch 2.7, gloo has none."""
    c10d = torch._C._distributed_c10d
    size = os.environ.get("TORCH_NCCL_TRACE_BUFFER_SIZE")
    if hasattr(c10d, "_dump_fr_trace"):
        size = os.environ.get("TORCH_FR_BUFFER_SIZE", size)
    names = {"nccl": "_dump_nccl_trace", "gloo": "_dump_fr_trace"}
    is_on = int(size) > 0 if size else torch.__version__ >= "2.11"
    return {backend: getattr(c10d, name) for backend, name in names.items() if is_on and hasattr(c10d, name)}


def join_fake_world(rank: int, world_size: int) -> None:
    """Make a default group whose collectives do nothing. torch keeps that backend among its test helpers."""
    from torch.testing._internal.distributed.fake_pg import FakeStore

    dist.init_process_group("fake", store=FakeStore(), rank=rank, world_size=world_size)


def resharding_meshes(model: torch.nn.Module) -> list[Any]:
    """The meshes that FSDP2 makes for itself when `reshard_after_forward` is a number of ranks."""
    from torch.distributed.fsdp import FSDPModule

    meshes = []
    for unit in model.modules():
        state: Any = unit._get_fsdp_state() if isinstance(unit, FSDPModule) else None
        groups = getattr(state, "_fsdp_param_groups", None) or [getattr(state, "_fsdp_param_group", None)]
        for group in filter(None, groups):
            if group.post_forward_mesh_info not in (None, group.mesh_info):
                meshes.append(group.post_forward_mesh_info.mesh)
    return meshes
