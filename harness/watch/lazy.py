"""Gives gloo NCCL's laziness: the first use of a communicator blocks until its members arrive."""

import threading
from typing import Any

import torch

from harness import compat
from harness.watch import tap
from harness.watch.recorder import Recorder

_HANDSHAKE_TAG = 0x4C415A59  # far from the tags that programs use


class LazyGroups(tap.Listener):
    def __init__(self, recorder: Recorder | None, device_id: bool) -> None:
        self._recorder, self._device_id = recorder, device_id
        self._made: set[tuple[str, tuple[int, ...], bool]] = set()
        self._making: dict[tuple[str, tuple[int, ...], bool], threading.Lock] = {}

    def before(self, use: tap.Use) -> None:
        if members := self._communicator(use):
            key = use.group.key, members, use.is_pair
            with self._making.setdefault(key, threading.Lock()):
                if key not in self._made:
                    if self._recorder:
                        self._recorder.first_use(use, members, lambda: _meet(use))
                    else:
                        _meet(use)
                    self._made.add(key)

    def _communicator(self, use: tap.Use) -> tuple[int, ...] | None:
        """The members of the lazily made communicator that NCCL would use for this call."""
        if use.group.has_nccl or use.signature.op == "monitored_barrier":  # real, or gloo's alone
            return None
        if not use.is_pair:
            return use.group.members if use.cold and not self._device_id else None
        if use.peer not in use.group.members or (self._device_id and compat.EAGER_GROUPS_SERVE_PAIRS):
            return None  # NCCL has no receive from any rank
        return tuple(sorted({use.group.world[0], use.peer}))


def _meet(use: tap.Use) -> None:
    # The backend's own methods bypass the dispatcher, and so the tap.
    handle: Any = use.group.handle()
    backend = handle._get_backend(torch.device("cpu"))
    if not use.is_pair:
        backend.barrier().wait()
        return
    peer = use.group.members.index(use.peer)
    token = [torch.zeros(1, dtype=torch.uint8, device="cpu")]
    # gloo's send finishes only once its recv is posted, so one message holds both sides.
    (backend.send if handle.rank() < peer else backend.recv)(token, peer, _HANDSHAKE_TAG).wait()
