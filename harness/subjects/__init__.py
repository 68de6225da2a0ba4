"""The implementations under test, behind one small protocol. This module imports no torch."""

from collections.abc import Sequence
from importlib.util import find_spec

from harness.subjects.protocol import Checkpoint, Settings, Subject, Workload

__all__ = ["NAMES", "Checkpoint", "Settings", "Subject", "Workload", "composer_is_installed", "make_subject"]

NAMES = ("reference", "composer", "composer-patched")


def composer_is_installed() -> bool:
    spec = find_spec("composer")
    return spec is not None and spec.origin is not None  # any stray folder of that name has a spec


def make_subject(name: str, settings: Settings | None = None, without: Sequence[str] = ()) -> Subject:
    """`without` names parts of the patch that `composer-patched` leaves out."""
    if name not in NAMES:
        raise ValueError(f"There is no subject {name!r}. Choose from {', '.join(NAMES)}.")
    if name == "reference":
        from harness.subjects.reference import Reference

        return Reference(settings or Settings())
    from harness.subjects.composer import Composer

    return Composer(settings or Settings(), patched=name == "composer-patched", without=tuple(without))
