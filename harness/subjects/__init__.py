"""The implementations under test. Each is one file, named in `SUBJECTS`. This module imports no torch."""

from importlib.util import find_spec
from pkgutil import resolve_name
from typing import Any

from harness.subjects.protocol import Checkpoint, Settings, Subject, Workload

__all__ = [
    "SUBJECTS",
    "Checkpoint",
    "Settings",
    "Subject",
    "Workload",
    "composer_is_installed",
    "make_subject",
]

SUBJECTS = {
    "reference": "harness.subjects.reference:Reference",
    "composer": "harness.subjects.composer:Composer",
    "composer-patched": "harness.subjects.composer:PatchedComposer",
}


def composer_is_installed() -> bool:
    spec = find_spec("composer")
    return spec is not None and spec.origin is not None  # any stray folder of that name has a spec


def make_subject(name: str, settings: Settings | None = None) -> Any:
    """A `NamedSubject`."""
    if name not in SUBJECTS:
        raise ValueError(f"There is no subject {name!r}. Choose from {', '.join(SUBJECTS)}.")
    return resolve_name(SUBJECTS[name])(settings or Settings())
