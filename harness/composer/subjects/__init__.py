"""The implementations that `check` and the regression suite can try, by name. Imports no torch."""

from importlib.util import find_spec
from pkgutil import resolve_name
from typing import Any

from harness.composer.subjects.protocol import Settings

SUBJECTS = {
    "reference": "harness.composer.subjects.reference:Reference",
    "composer": "harness.composer.subjects.trainer:Composer",
    "composer-patched": "harness.composer.subjects.trainer:PatchedComposer",
}


def composer_is_installed() -> bool:
    spec = find_spec("composer")
    return spec is not None and spec.origin is not None  # any stray folder of that name has a spec


def make_subject(name: str, settings: Settings | None = None) -> Any:
    """A `NamedSubject`."""
    if name not in SUBJECTS:
        raise ValueError(f"There is no subject {name!r}. Choose from {', '.join(SUBJECTS)}.")
    return resolve_name(SUBJECTS[name])(settings or Settings())
