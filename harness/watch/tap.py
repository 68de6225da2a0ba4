"""Intercepts every collective, wait and group creation in this process, whoever makes it.

Collectives are caught in the dispatcher, because DTensor and DDP's reducer never pass through
`torch.distributed`'s Python functions.
"""

import inspect
import sys
from collections.abc import Callable
from datetime import timedelta
from functools import partial, wraps
from typing import Any, NamedTuple, Protocol

import torch
import torch.distributed as dist

from harness import compat
from harness.watch import groups
from harness.watch.frames import site_of
from harness.watch.records import POINT_TO_POINT, Site
from harness.watch.signatures import OPS, Signature, signature


class Use(NamedTuple):
    """A call that is about to reach its backend."""

    group: groups.Group
    signature: Signature
    site: Site
    on_device: bool  # NCCL serves it
    cold: bool  # no collective has used the group on that backend
    timeout: float | None
    peer: int | None = None  # of a send or recv, by global rank; None for a recv from any rank
    tag: int = 0
    batched: bool = False  # part of `batch_isend_irecv`

    @property
    def is_pair(self) -> bool:
        """NCCL gives such a call a communicator of two ranks, apart from its group's."""
        return self.signature.op in POINT_TO_POINT and not self.batched


class Creation(NamedTuple):
    """A group of which this rank is a member is about to be made."""

    key: str
    members: tuple[int, ...]
    label: str
    site: Site
    timeout: float | None
    world: tuple[int, int]


class Listener:
    def before(self, use: Use) -> None:
        """A call is about to be made, and waits for this."""

    def create(self, creation: Creation, proceed: Callable[[], Any]) -> Any:
        """Stands around the making of a group: it must call `proceed` and return its result."""
        return proceed()


class Keeper(Protocol):
    """The one that stands around everything. Each method must call the real thing and return its result."""

    def call(self, use: Use, real: Callable[..., Any], *args: Any) -> Any: ...
    def wait(self, work: dist.Work, timeout: float | None, real: Callable[[dist.Work], Any]) -> Any: ...
    def create(self, creation: Creation, proceed: Callable[[], Any]) -> Any: ...


listeners: list[Listener] = []
keeper: Keeper | None = None
_libraries: list[torch.library.Library | None] = []  # a library's kernels last as long as it does


def install() -> None:
    """Start intercepting, for the life of the process. Safe to call twice."""
    if _libraries:
        return
    library = torch.library.Library("c10d", "IMPL")
    _libraries.extend([library, compat.expose_reduce_ops()])
    for name in OPS:
        library.impl(name, _kernel(name), "BackendSelect", with_keyset=True)
    _tap_waits()
    _tap_creation()
    groups.name_world_after_mesh_axes()
    groups.note_earlier_use()


def work_in(result: Any) -> dist.Work | None:
    """The Work in what a c10d op returned. A blocking call on NCCL may have none."""
    boxed = result[-1] if isinstance(result, tuple) else result
    return dist.Work.unbox(boxed) if isinstance(boxed, torch.ScriptObject) else None


def _kernel(name: str) -> Callable[..., Any]:
    op = getattr(torch.ops.c10d, name).default
    names = [argument.name for argument in op._schema.arguments]
    redispatch, below, unbox = compat.redispatcher(op), compat.BELOW_BACKEND_SELECT, dist.ProcessGroup.unbox
    must_average = not compat.gloo_can_average()

    def kernel(keys: Any, *args: Any) -> Any:
        arguments = dict(zip(names, args, strict=False))
        group = groups.group_of(unbox(arguments["process_group"]))
        made = signature(name, arguments, group.members) if group and not group.is_fake else None
        if group is None or made is None or made.device == "meta":
            return redispatch(keys & below, *args)
        use = _describe(group, made, arguments)
        if must_average and made.reduce_op == "AVG" and not use.on_device:
            compat.average_by_summing(arguments, len(group.members))
            args = tuple(arguments.values())
        for listener in tuple(listeners):  # another thread may change the list
            listener.before(use)
        result = (
            keeper.call(use, redispatch, keys & below, *args) if keeper else redispatch(keys & below, *args)
        )
        if use.cold and not use.is_pair:
            group.warm.add(use.on_device)
        return result

    return compat.uncompiled(kernel)


def _describe(group: groups.Group, made: Signature, arguments: dict[str, Any]) -> Use:
    on_device = group.has_nccl and made.device == "cuda"
    milliseconds = arguments.get("timeout", -1)
    timeout = milliseconds / 1000 if milliseconds > 0 else None
    use = Use(group, made, site_of(sys._getframe(2)), on_device, on_device not in group.warm, timeout)
    if made.op not in POINT_TO_POINT:
        return use
    peer = arguments.get("dst", arguments.get("src"))
    return use._replace(
        peer=group.members[peer] if peer is not None and 0 <= peer < len(group.members) else peer,
        tag=0 if on_device else arguments.get("tag", 0),  # NCCL ignores tags
        batched=_called_from("batch_isend_irecv"),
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
        if keeper is None:
            return real(work, *args, **kwargs)
        if not args and not kwargs:
            return keeper.wait(work, None, real)
        timeout = _seconds(args[0] if args else kwargs.get("timeout"))
        return keeper.wait(work, timeout, lambda work: real(work, *args, **kwargs))

    dist.Work.wait = compat.uncompiled(wait)  # type: ignore[method-assign]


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
            label=groups.label(given.get("group_desc")),
            site=site_of(sys._getframe()),
            timeout=_seconds(given.get("timeout")),
            world=(given["group_rank"], given["group_size"]) if is_world else groups.this_world(),
        )
        proceed: Callable[[], Any] = partial(real, *args, **kwargs)
        for listener in listeners:
            proceed = partial(listener.create, creation, proceed)
        return keeper.create(creation, proceed) if keeper else proceed()

    dist.distributed_c10d._new_process_group_helper = create
