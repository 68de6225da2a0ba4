"""The supervisor's side of the audit and of the record."""

from collections.abc import Collection

from harness._util.errors import Finding
from harness.training import Request
from harness.training.auditor import Auditor
from harness.training.record.folder import Keeper
from harness.training.snapshot import LeftOut, Snapshot, Wrote


class Follower:
    def __init__(
        self, world_size: int, backend: str, audit: bool, skipped: Collection[str], record: Request | None
    ) -> None:
        self._auditor = Auditor(world_size, skipped, exact=backend != "nccl") if audit else None
        self._keeper = Keeper(record, world_size, backend) if record else None
        self._where = " (emulated GPUs)" if backend == "emulated" else ""

    def add(self, rank: int, note: Snapshot | Wrote | LeftOut) -> None:
        if not isinstance(note, Snapshot):
            assert self._keeper
            self._keeper.add(note)
        elif self._auditor:
            self._auditor.add(rank, note)

    @property
    def found(self) -> tuple[Finding, list[int]] | None:
        """The first fault, and its ranks."""
        return self._auditor.found if self._auditor else None

    def finish(self, stopped: bool = False) -> list[str]:
        """Every rank has ended well, or was `stopped` on purpose. Say what was checked and what was kept."""
        lines = []
        if self._auditor and not stopped:
            self._auditor.finish()
            lines += [] if self.found else [f"Audit{self._where}: {self._auditor.summary()}"]
        if self._keeper:
            lines.append(f"Record{self._where}: {self._keeper.finish()}")
        return lines
