"""Intercepts every collective, wait and group creation in this process, whoever makes it.

Collectives are caught in the dispatcher, because DTensor and DDP's reducer never pass through
`torch.distributed`'s Python functions. What is tapped stays so for the life of the process.
"""

import inspect
import os
import sys
from datetime import timedelta
from functools import cache, wraps
from typing import Any

import torch
import torch.distributed as dist

from harness._torch import compat
from harness._util.calls import POINT_TO_POINT, group_label
from harness._util.frames import caller_of_backward, site_of
from harness.intercept import chain, groups
from harness.intercept.chain import Creation, Interceptor, Use
from harness.intercept.signatures import OPS, Signature, signature

_C10D = vars(dist.distributed_c10d)
_expose_reduce_ops = cache(compat.expose_reduce_ops)  # a library's kernels last as long as it does


def add(interceptor: Interceptor) -> None:
    if interceptor.ops is None:
        install()
    for name in interceptor.ops or ():
        _tap_op(name)
    chain.add(interceptor)


@cache
def install() -> None:
    for name in OPS:
        if hasattr(torch.ops.c10d, name):
            _tap_op(name)
    _tap_waits()
    _tap_store()
    _tap_batches()
    _tap_creation()
    _tap_splits()
    groups.name_world_after_mesh_axes()
    groups.note_earlier_use()


def work_in(result: Any) -> dist.Work | None:
    """The Work in what a c10d op returned. A blocking call that is only queued may have none."""
    boxed = result[-1] if isinstance(result, tuple) else result
    return dist.Work.unbox(boxed) if isinstance(boxed, torch.ScriptObject) else None


@cache
def _tap_op(name: str) -> torch.library.Library:
    op = getattr(torch.ops.c10d, name).default
    names = [argument.name for argument in op._schema.arguments]
    redispatch, below, unbox = compat.redispatcher(op), compat.BELOW_BACKEND_SELECT, dist.ProcessGroup.unbox

    def kernel(keys: Any, *args: Any) -> Any:
        arguments = dict(zip(names, args, strict=False))
        group = groups.group_of(unbox(arguments["process_group"]))
        made = signature(name, arguments, group.members) if group and not group.is_fake else None
        if group is None or made is None or made.device == "meta":
            return redispatch(keys & below, *args)
        use = _describe(group, made, arguments)
        result = chain.around("call", (use, arguments), lambda: redispatch(keys & below, *arguments.values()))
        if use.cold and not use.is_pair and not (group.eager and made.op in POINT_TO_POINT):
            group.warm.add(use.transport)
        return result

    _expose_reduce_ops()
    library = torch.library.Library("c10d", "IMPL")
    library.impl(name, compat.uncompiled(kernel), "BackendSelect", with_keyset=True)
    return library


def _describe(group: groups.Group, made: Signature, arguments: dict[str, Any]) -> Use:
    transport = group.transport(made.device)
    milliseconds = arguments.get("timeout", -1)
    timeout = milliseconds / 1000 if milliseconds > 0 else None
    caller = sys._getframe(2).f_back
    while caller and caller.f_code.co_filename == compat.__file__:
        caller = caller.f_back
    direct = caller is not None and caller.f_globals is _C10D
    lender = caller_of_backward() if made.device != "cpu" and torch._C._current_graph_task_id() >= 0 else None
    use = Use(group, made, site_of(caller, lender), transport, transport not in group.warm, timeout, direct)
    if made.op not in POINT_TO_POINT:
        return use
    peer = arguments.get("dst", arguments.get("src"))
    return use._replace(
        peer=group.members[peer] if peer is not None and 0 <= peer < len(group.members) else peer,
        tag=arguments.get("tag", 0) if transport.matches_tags else 0,
        batched=group.coalescing or _called_from("batch_isend_irecv"),
    )


def _called_from(function: str) -> bool:
    frame = inspect.currentframe()
    while frame is not None and frame.f_code.co_name != function:
        frame = frame.f_back
    return frame is not None


def _seconds(timeout: timedelta | float | None) -> float | None:
    return (timeout.total_seconds() if isinstance(timeout, timedelta) else timeout) or None


def _tap_waits() -> None:
    real = dist.Work.wait

    def wait(work: dist.Work, *args: Any, **kwargs: Any) -> Any:
        timeout = _seconds(args[0] if args else kwargs.get("timeout")) if args or kwargs else None
        return chain.around("wait", (work, timeout), lambda: real(work, *args, **kwargs))

    dist.Work.wait = compat.uncompiled(wait)  # type: ignore[method-assign]
    future: Any = torch._C.Future
    real_for_future = future.wait
    future.wait = compat.uncompiled(
        lambda self: chain.around("wait_for_future", (), lambda: real_for_future(self))
    )


def _tap_store() -> None:
    def tapped(real: Any) -> Any:
        def wait(store: Any, *args: Any, **kwargs: Any) -> Any:
            root = getattr(store, "_underlying_non_prefix_store", store)
            # Somebody outside the job may set a key in any other store.
            if not args or str(getattr(root, "port", None)) != os.environ.get("MASTER_PORT"):
                return real(store, *args, **kwargs)
            keys = (args[0],) if isinstance(args[0], str) else tuple(args[0])
            timeout = _seconds(args[1] if len(args) > 1 else kwargs.get("timeout", root.timeout))
            return chain.around("wait_for_keys", (keys, timeout), lambda: real(store, *args, **kwargs))

        return wait

    for name in "get", "wait":
        setattr(dist.Store, name, tapped(getattr(dist.Store, name)))


def _tap_batches() -> None:
    def tapped(real: Any, starts: bool) -> Any:
        def coalesce(handle: dist.ProcessGroup, device: torch.device) -> Any:
            if (group := groups.group_of(handle)) is None or not group.transport(device.type).queues:
                return real(handle, device)
            group.coalescing = starts
            return chain.around("coalesce", (group, starts), lambda: real(handle, device))

        return compat.uncompiled(coalesce)

    for name, starts in ("_start_coalescing", True), ("_end_coalescing", False):
        setattr(dist.ProcessGroup, name, tapped(getattr(dist.ProcessGroup, name), starts))


def _tap_splits() -> None:
    real = dist.distributed_c10d.split_group
    parameters = inspect.signature(real)

    @wraps(real)
    def split_group(*args: Any, **kwargs: Any) -> Any:
        given = parameters.bind(*args, **kwargs).arguments
        parent = groups.group_of(given.get("parent_pg") or dist.distributed_c10d._get_default_group())
        if parent is None or parent.is_fake:
            return real(*args, **kwargs)
        key = groups.key_for_new(f"split of {parent.key}", is_world=False)
        timeout, site = _seconds(given.get("timeout")), site_of(sys._getframe())
        creation = Creation(key, parent.members, f"a split of {parent.label}", site, timeout, parent.world)
        made = chain.around("create", (creation,), lambda: real(*args, **kwargs))
        if isinstance(made, dist.ProcessGroup) and (part := groups.group_of(made)):
            part.key = f"{key} {hash(part.members):x}"  # its name may have been used before
        return made

    for module in dist, dist.distributed_c10d, dist.device_mesh:
        if getattr(module, "split_group", None) is real:
            vars(module)["split_group"] = split_group


def _tap_creation() -> None:
    # The world, new_group and every mesh axis are all made through this one function.
    real = dist.distributed_c10d._new_process_group_helper
    parameters = inspect.signature(real)

    @wraps(real)
    def create(*args: Any, **kwargs: Any) -> Any:
        given = parameters.bind(*args, **kwargs).arguments
        is_world = not given["global_ranks_in_group"]
        key = groups.key_for_new(given["group_name"], is_world)
        if "fake" in str(given["backend"]) or given["group_rank"] is None:
            return real(*args, **kwargs)
        creation = Creation(
            key,
            members=tuple(given["global_ranks_in_group"] or range(given["group_size"])),
            label=group_label(given.get("group_desc")),
            site=site_of(sys._getframe()),
            timeout=_seconds(given.get("timeout")),
            world=(given["group_rank"], given["group_size"]) if is_world else groups.this_world(),
        )
        return chain.around("create", (creation,), lambda: real(*args, **kwargs))

    dist.distributed_c10d._new_process_group_helper = create
