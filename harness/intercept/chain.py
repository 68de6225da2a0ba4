"""The interceptors, in order, and what they are told. A bug in one never reaches the user's call."""

import logging
import signal
import traceback
from collections.abc import Callable, Collection
from enum import IntEnum, auto
from typing import Any, NamedTuple

import torch.distributed as dist

from harness._torch import compat
from harness._torch.transports import Transport
from harness._util.calls import POINT_TO_POINT
from harness._util.frames import Site
from harness.intercept.groups import Group
from harness.intercept.signatures import Signature

_log = logging.getLogger(__name__)

FAILED = object()
After = Callable[[Any], None] | None  # given the result, or FAILED


class Use(NamedTuple):
    """A call that is about to reach its backend."""

    group: Group
    signature: Signature
    site: Site
    transport: Transport
    cold: bool  # no collective has used the group on that transport
    timeout: float | None
    direct: bool  # made through torch.distributed's own functions, so its wait is in Python
    peer: int | None = None  # of a send or recv, by global rank; None for a recv from any rank
    tag: int = 0
    batched: bool = False  # part of `batch_isend_irecv`

    @property
    def is_pair(self) -> bool:
        """A lazy transport gives such a call a communicator of two ranks, apart from its group's."""
        shared = self.batched or (self.group.eager and compat.EAGER_GROUPS_SERVE_PAIRS)
        return self.signature.op in POINT_TO_POINT and not shared

    @property
    def connects(self) -> tuple[int, ...] | None:
        """Whom a lazy transport's first such call waits for."""
        if self.signature.op not in POINT_TO_POINT:
            return self.group.members
        if self.is_pair:
            return (
                tuple(sorted({self.group.world[0], self.peer}))
                if self.peer in self.group.members and self.peer is not None
                else None
            )
        return None if self.group.eager else self.group.members


class Creation(NamedTuple):
    """A group of which this rank is a member is about to be made."""

    key: str
    members: tuple[int, ...]
    label: str
    site: Site
    timeout: float | None
    world: tuple[int, int]
    spins: bool = False  # NCCL makes its communicator now, and keeps a core busy while it waits


class Order(IntEnum):
    """Earlier ones go first, and see the result last."""

    OBSERVE = auto()
    DELAY = auto()
    CONNECT = auto()
    RECORD = auto()
    REWRITE = auto()


class Refusal(Exception):
    """How an interceptor fails the user's call on purpose. The call raises `args[0]`."""


class Interceptor:
    """Override any of the hooks. Each runs before the real thing, and may return what to run after."""

    order = Order.OBSERVE
    ops: Collection[str] | None = (
        None  # if given, only these c10d ops are tapped for it, and waits if it asks
    )

    def call(self, use: Use, arguments: dict[str, Any]) -> After:
        """It may change the op's `arguments`."""

    def wait(self, work: dist.Work, timeout: float | None) -> After: ...

    def wait_for_future(self) -> After: ...

    def wait_for_keys(self, keys: tuple[str, ...], timeout: float | None) -> After:
        """In the job's own store."""

    def coalesce(self, group: Group, starts: bool) -> After:
        """A batch of calls starts, or ends and gives one Work for all."""

    def create(self, creation: Creation) -> After: ...

    def connect(self, use: Use, members: tuple[int, ...]) -> After:
        """The lazy-group model holds this call until those members arrive."""

    def broke(self, error: Exception) -> None:
        """A hook raised, and this has been switched off. See to it that nothing passes on its word."""


interceptors: tuple[Interceptor, ...] = ()
on_broken: list[Callable[[Interceptor, Exception], None]] = []
_hooks: dict[str, list[Any]] = {
    name: [] for name in ("call", "wait", "wait_for_future", "wait_for_keys", "coalesce", "create", "connect")
}


def add(interceptor: Interceptor) -> None:
    _arrange(sorted([*interceptors, interceptor], key=lambda each: each.order))


def remove(interceptor: Interceptor) -> None:
    _arrange([each for each in interceptors if each is not interceptor])


def _arrange(ordered: list[Interceptor]) -> None:
    global interceptors
    interceptors = tuple(ordered)
    for name in _hooks:
        own = [each for each in ordered if getattr(type(each), name) is not getattr(Interceptor, name)]
        _hooks[name] = [getattr(each, name) for each in own]


def around(name: str, told: tuple[Any, ...], real: Callable[[], Any]) -> Any:
    """Call `real` inside every interceptor's hook of that name."""
    pending, result = [], FAILED
    try:
        for hook in _hooks[name]:
            try:
                if after := hook(*told):
                    pending.append((hook, after))
            except Exception as error:
                _contain(hook.__self__, error)
        result = real()
        return result
    finally:
        for hook, after in reversed(pending):
            try:
                after(result)
            except Exception as error:
                _contain(hook.__self__, error)


def _contain(interceptor: Interceptor, error: Exception) -> None:
    if isinstance(error, Refusal):
        raise error.args[0] from None
    handlers = {getattr(signal.getsignal(number), "__code__", None) for number in signal.valid_signals()}
    if any(frame.f_code in handlers for frame, _ in traceback.walk_tb(error.__traceback__)):
        raise error  # the program's own, which only happened to land here
    remove(interceptor)
    _log.error("%s failed, and is switched off: %r", type(interceptor).__name__, error)
    interceptor.broke(error)
    for tell in on_broken:
        tell(interceptor, error)
