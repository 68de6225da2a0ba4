"""On a rank: logs what its host has waited for, which is all that orders its files with another rank's."""

import functools
import os
import sys
import threading
from collections import Counter
from typing import Any, NamedTuple

import torch.distributed as dist

from harness._torch import c10d, sync_hooks
from harness._torch.patches import distributed as patches
from harness._util import frames
from harness._util.calls import OWN_THREAD
from harness.files import shim, waits
from harness.intercept import chain, tap
from harness.intercept.chain import FAILED, After, Creation, Use

frames.mark(__file__, frames.Role.SILENT)


class _Call(NamedTuple):
    position: int
    givers: int
    thread: int = 0
    on_device: bool = False


class Ordering(chain.Interceptor):
    """Which Work belongs to which call is not followed: a wait counts for all of its thread's calls."""

    def __init__(self, job: str, rank: int) -> None:
        self._positions: Counter[str] = Counter()
        self._unwaited: dict[str, _Call] = {}  # by channel
        self._on_device: dict[str, _Call] = {}  # a stream waits for these, and the host may yet
        _install()
        shim.note("rank", rank, job)

    def _give(self, channel: str, gives: bool = True) -> int:
        self._positions[channel] += 1
        if gives:  # autograd's threads work for the main one
            shim.note("device give" if c10d.is_in_backward() else "give", self._positions[channel], channel)
        return self._positions[channel]

    def call(self, use: Use, arguments: dict[str, Any]) -> After:
        channel, gives, givers = _route(use, arguments)
        if use.signature.op == "send":
            shim.note("give", 0, f"{use.group.key} to {use.peer}")
        position, queues = self._give(channel, gives), use.transport.queues
        first = f"first use of {use.group.key} {use.connects}" if queues and use.connects else ""
        connects = bool(first) and first not in self._positions and self._give(first)

        def made(result: object) -> None:
            if result is FAILED:
                return
            if connects:
                _take({first: _Call(1, len(use.connects or ()))})
            if not givers:
                return
            on_device = queues and use.signature.op != "barrier"
            call = _Call(0 if use.signature.op == "recv" and use.peer is None else position, givers)
            if queues:
                _watch_the_device()
            if use.direct and not c10d.is_in_backward() and (not queues or tap.work_in(result)):
                self._unwaited[channel] = call._replace(thread=threading.get_ident(), on_device=on_device)
            elif on_device:
                self._on_device[channel] = call
            else:  # torch waits for its own calls in C++, unseen
                _take({channel: call})

        return made

    def wait(self, work: dist.Work | None, timeout: float | None) -> After:
        if not self._unwaited or threading.current_thread().name.startswith(OWN_THREAD):
            return None
        return lambda _: self.waited(bool(timeout) or os.environ.get("TORCH_NCCL_BLOCKING_WAIT") == "1")

    def wait_for_future(self) -> After:
        return self.wait(None, None)

    def waited(self, on_host: bool) -> None:
        calls = self._unwaited.copy()
        own = {channel: call for channel, call in calls.items() if call.thread == threading.get_ident()}
        for channel, call in (own or calls).items():
            self._unwaited.pop(channel, None)
            if call.on_device and not on_host:
                self._on_device[channel] = call
            else:
                _take({channel: call})

    def synchronized(self, whole_device: bool) -> None:
        calls, self._on_device = self._on_device, {}
        if whole_device:
            calls |= {channel: call for channel, call in self._unwaited.copy().items() if call.on_device}
        _take(calls, "device take")

    def create(self, creation: Creation) -> After:
        channel = f"making {creation.key} {creation.members}"
        position, is_world = self._give(channel), len(creation.members) == creation.world[1]

        def made(result: Any) -> None:
            group = result[0] if isinstance(result, tuple) else result
            meets_in_store = is_world and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True"
            if isinstance(group, dist.ProcessGroup) and (meets_in_store or c10d.connects_at_once(group)):
                _take({channel: _Call(position, len(creation.members))})

        return made


def _take(calls: dict[str, _Call], kind: str = "take") -> None:
    for channel, call in calls.items():
        shim.note(kind, call.position, channel, str(call.givers))


def _route(use: Use, arguments: dict[str, Any]) -> tuple[str, bool, int]:
    """A call's channel, whether this rank gives to it, and from how many it takes."""
    op, key, rank, members = use.signature.op, use.group.key, use.group.world[0], use.group.members
    if op == "send":
        return f"{key} {rank} to {use.peer} {use.tag}", True, 0
    if op == "recv":
        return f"{key} to {rank}" if use.peer is None else f"{key} {use.peer} to {rank} {use.tag}", False, 1
    if (root := arguments.get("root_rank")) is None:
        return key, True, len(members)
    is_root = members[root : root + 1] == (rank,)
    if op in ("broadcast", "scatter"):
        return f"{key} from {root}", is_root, 0 if is_root else 1
    return f"{key} gathered by {root}", True, len(members) if is_root else 0


def _orderings() -> list[Ordering]:
    is_ours = threading.current_thread().name.startswith(OWN_THREAD)
    return [] if is_ours else [each for each in chain.interceptors if isinstance(each, Ordering)]


@functools.cache
def _watch_the_device() -> None:
    def synchronizes(whole_device: bool, *handle: int) -> None:
        waiter = sys._getframe(1).f_back  # past torch's loop over the callbacks
        if not (waiter and frames.Role.OBSERVER in frames.roles_of(waiter.f_code.co_filename)):
            for each in _orderings():
                each.synchronized(whole_device)

    sync_hooks.on_wait(synchronizes)
    for patch in patches.DEVICE_POLLS:
        patch.wrap(_polled)


def _polled(real: Any) -> Any:
    def has_finished(*args: Any) -> bool:
        if (finished := bool(real(*args))) and not frames.is_ours(sys._getframe(1).f_code.co_filename):
            for each in _orderings():
                each.waited(on_host=True)
                each.synchronized(whole_device=False)
        return finished

    return has_finished


def _through_the_store(real: Any, gives: bool, takes: bool) -> Any:
    def method(store: Any, *args: Any, **kwargs: Any) -> Any:
        given = [*args, *kwargs.values()][:1]
        if not given or frames.is_ours(sys._getframe(1).f_code.co_filename):
            return real(store, *args, **kwargs)
        keys = given if isinstance(given[0], str) else list(given[0])
        for key in keys if gives else ():
            shim.note("give", 0, f"key {key}")
        result = real(store, *args, **kwargs)
        for key in keys if takes and result is not False else ():
            shim.note("take", 0, f"key {key}")
        return result

    return method


@functools.cache
def _install() -> None:
    tap.install()
    waits.install()
    patches.WORK_POLL.wrap(_polled)
    for kind, gives, takes in [
        (patches.STORE_WRITES, True, False),
        (patches.STORE_READS + patches.STORE_POLLS, False, True),
        (patches.STORE_UPDATES, True, True),
    ]:
        for patch in kind:
            patch.wrap(functools.partial(_through_the_store, gives=gives, takes=takes))
