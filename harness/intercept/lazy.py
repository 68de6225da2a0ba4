"""Gives gloo NCCL's laziness: the first use of a communicator blocks until its members arrive."""

import threading
from typing import Any

import torch

from harness._torch import c10d, compat
from harness._util.calls import POINT_TO_POINT
from harness.intercept import chain
from harness.intercept.chain import Use

_HANDSHAKE_TAG = 0x4C415A59  # far from the tags that programs use


class LazyGroups(chain.Interceptor):
    order = chain.Order.CONNECT

    def __init__(self, device_id: bool) -> None:
        self._device_id = device_id
        self._made: set[tuple[str, tuple[int, ...], bool]] = set()
        self._making: dict[tuple[str, tuple[int, ...], bool], threading.Lock] = {}

    def call(self, use: Use, arguments: dict[str, Any]) -> None:
        if members := self._communicator(use):
            key = use.group.key, members, use.is_pair
            with self._making.setdefault(key, threading.Lock()):
                if key not in self._made:
                    chain.around("connect", (use, members), lambda: _meet(use))
                    self._made.add(key)

    def _communicator(self, use: Use) -> tuple[int, ...] | None:
        """The members of the lazily made communicator that NCCL would use for this call."""
        if use.group.transport().connects_lazily or use.signature.op == "monitored_barrier":
            return None  # the real thing, or gloo's alone
        if not use.is_pair:
            # device_id makes the communicator at once, but its first collective still connects it.
            needs_only_its_making = self._device_id and use.signature.op in POINT_TO_POINT
            return use.group.members if use.cold and not needs_only_its_making else None
        if use.peer not in use.group.members or (self._device_id and compat.EAGER_GROUPS_SERVE_PAIRS):
            return None  # NCCL has no receive from any rank
        return tuple(sorted({use.group.world[0], use.peer}))


def _meet(use: Use) -> None:
    # The backend's own methods bypass the dispatcher, and so the tap.
    handle: Any = use.group.handle()
    backend = c10d.backend_of(handle, "cpu")
    try:
        if not use.is_pair:
            backend.barrier().wait()
            return
        peer = use.group.members.index(use.peer)
        token = [torch.zeros(1, dtype=torch.uint8, device="cpu")]
        # gloo's send finishes only once its recv is posted, so one message holds both sides.
        (backend.send if handle.rank() < peer else backend.recv)(token, peer, _HANDSHAKE_TAG).wait()
    except RuntimeError as error:  # a timeout or a lost peer, which the call itself would have met
        raise chain.Refusal(error) from None
