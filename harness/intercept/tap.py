"""Intercepts every collective, wait and group creation in this process, whoever makes it.

Collectives are caught in the dispatcher, because DTensor and DDP's reducer never pass through
`torch.distributed`'s Python functions. What is tapped stays so for the life of the process.
"""

import inspect
import os
import sys
from datetime import timedelta
from functools import cache, partial, wraps
from typing import Any

import torch
import torch.distributed as dist

from harness._torch import c10d, compat
from harness._torch.patches import distributed as patches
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
    if type(interceptor).wait is not Interceptor.wait:
        _tap_waits()
    chain.add(interceptor)


@cache
def install() -> None:
    for name in OPS:
        if hasattr(torch.ops.c10d, name):
            _tap_op(name)
    _tap_waits()
    for patch in patches.STORE_READS:
        patch.wrap(_tapped_store)
    patches.START_BATCH.wrap(partial(_tapped_batch, starts=True))
    patches.END_BATCH.wrap(partial(_tapped_batch, starts=False))
    patches.NEW_GROUP.wrap(_tapped_creation)
    patches.wrap_split_group(_tapped_split)
    patches.NEW_MESH.wrap(groups.naming_the_world)
    groups.note_earlier_use()


@cache
def _tap_waits() -> None:
    patches.WORK_WAIT.wrap(_tapped_wait)
    patches.FUTURE_WAIT.wrap(_tapped_future)


def work_in(result: Any) -> dist.Work | None:
    """The Work in what a c10d op returned. A blocking call that is only queued may have none."""
    boxed = result[-1] if isinstance(result, tuple) else result
    return dist.Work.unbox(boxed) if isinstance(boxed, torch.ScriptObject) else None


@cache
def _tap_op(name: str) -> torch.library.Library:
    op = getattr(torch.ops.c10d, name).default
    names = c10d.argument_names(op)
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
    while caller and caller.f_globals is vars(compat):
        caller = caller.f_back
    direct = caller is not None and caller.f_globals is _C10D
    lender = caller_of_backward() if made.device != "cpu" and c10d.is_in_backward() else None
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


def _tapped_wait(real: Any) -> Any:
    def wait(work: dist.Work, *args: Any, **kwargs: Any) -> Any:
        timeout = _seconds(args[0] if args else kwargs.get("timeout")) if args or kwargs else None
        return chain.around("wait", (work, timeout), lambda: real(work, *args, **kwargs))

    return compat.uncompiled(wait)


def _tapped_future(real: Any) -> Any:
    return compat.uncompiled(lambda future: chain.around("wait_for_future", (), lambda: real(future)))


def _tapped_store(real: Any) -> Any:
    def wait(store: Any, *args: Any, **kwargs: Any) -> Any:
        root = c10d.root_of(store)
        # Somebody outside the job may set a key in any other store.
        if not args or str(getattr(root, "port", None)) != os.environ.get("MASTER_PORT"):
            return real(store, *args, **kwargs)
        keys = (args[0],) if isinstance(args[0], str) else tuple(args[0])
        timeout = _seconds(args[1] if len(args) > 1 else kwargs.get("timeout", root.timeout))
        return chain.around("wait_for_keys", (keys, timeout), lambda: real(store, *args, **kwargs))

    return wait


def _tapped_batch(real: Any, starts: bool) -> Any:
    def coalesce(handle: dist.ProcessGroup, device: torch.device) -> Any:
        if (group := groups.group_of(handle)) is None or not group.transport(device.type).queues:
            return real(handle, device)
        group.coalescing = starts
        return chain.around("coalesce", (group, starts), lambda: real(handle, device))

    return compat.uncompiled(coalesce)


def _split_of(parent: groups.Group, timeout: timedelta | None) -> Creation:
    key, site = groups.key_for_new(f"split of {parent.key}", is_world=False), site_of(sys._getframe())
    label, spins = f"a split of {parent.label}", parent.transport().queues
    return Creation(key, parent.members, label, site, _seconds(timeout), parent.world, spins)


def _tapped_split(real: Any) -> Any:
    parameters = inspect.signature(real)

    @wraps(real)
    def split_group(*args: Any, **kwargs: Any) -> Any:
        given = parameters.bind(*args, **kwargs).arguments
        parent = groups.group_of(given.get("parent_pg") or c10d.default_group())
        if parent is None or parent.is_fake:
            return real(*args, **kwargs)
        creation = _split_of(parent, given.get("timeout"))
        made = chain.around("create", (creation,), lambda: real(*args, **kwargs))
        if isinstance(made, dist.ProcessGroup) and (part := groups.group_of(made)):
            part.key = f"{creation.key} {hash(part.members):x}"  # its name may have been used before
        return made

    return split_group


def _tapped_creation(real: Any) -> Any:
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
            spins="nccl" in str(given["backend"]) and given.get("device_id") is not None,
        )
        return chain.around("create", (creation,), lambda: real(*args, **kwargs))

    @wraps(real)
    def split_and_create(*args: Any, **kwargs: Any) -> Any:
        """With a device_id, NCCL splits the world's communicator, which takes even those left out."""
        given = parameters.bind(*args, **kwargs).arguments
        world = groups.group_of(c10d.default_group()) if dist.is_initialized() else None
        if not (world and world.eager and world.transport().queues and "nccl" in str(given["backend"])):
            return create(*args, **kwargs)
        groups.key_for_new(given["group_name"], is_world=False)
        split = _split_of(world, given.get("timeout"))
        return chain.around("create", (split,), lambda: real(*args, **kwargs))

    return split_and_create
