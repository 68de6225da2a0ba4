"""What a backend must say: where its ranks go, how a rank is set up, and what blocks when."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any, Protocol

if TYPE_CHECKING:
    import torch.distributed as dist

    from harness._torch.transports import Transport
    from harness._util.errors import Finding
    from harness.emulation.usage import Usage


class RankSettings(Protocol):
    """The options that concern a rank's device."""

    @property
    def gpu_memory(self) -> Any: ...

    @property
    def stream_races(self) -> str: ...

    @property
    def ignore_race(self) -> Any: ...


class Backend(Protocol):
    name: str
    label: str  # for people
    caveat: str  # for every report
    transport: Transport  # of the default group
    preload: tuple[str, ...]  # for the fork server, before any of the user's modules

    def describe(self) -> str:
        """For a header: the devices and their versions."""

    def refuse(self, world_size: int, share_gpu: bool) -> None:
        """Raise BackendUnavailable if it cannot run here at all, or WrongHardware if not on so many."""

    def reserve(self, world_size: int) -> AbstractContextManager[list[dict[str, str]]]:
        """Hold devices for a run of local ranks, and give what each rank adds to its environment."""

    def set_up(self, settings: RankSettings, tell: Callable[[Finding], None]) -> None:
        """On a rank, before any of the user's code."""

    def peak_memory(self) -> Usage | None:
        """On a rank: the most bytes that one of its devices has held."""

    def make_world(self, store: dist.Store, rank: int, world_size: int, device_id: bool) -> None:
        """On a rank: make the default group."""

    def drain(self) -> None:
        """On a rank: wait for the work that it has queued."""

    def abort(self) -> None:
        """On a rank, from another thread: break off the waits that closing the sockets does not end."""

    def pause_allocator(self) -> AbstractContextManager[None]:
        """On a rank, while the watch holds the program's frames, and so their tensors."""

    def flight_record(self) -> dict[str, Any] | None:
        """On a rank: the backend's own record of recent calls."""
