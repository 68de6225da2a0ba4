"""What the registry knows of one change to torch, and how it is made."""

from collections.abc import Callable
from dataclasses import dataclass
from pkgutil import resolve_name
from typing import Any

import torch
from packaging.specifiers import SpecifierSet
from packaging.version import Version

REGISTRY: list["Patch"] = []


def torch_is(versions: str) -> bool:
    """Whether the torch in use fits a specifier such as `>=2.9,<2.10`. A nightly counts as its release."""
    return Version(torch.__version__).base_version in SpecifierSet(versions)


@dataclass(frozen=True)
class Patch:
    target: str  # such as `torch.cpu:Stream.record_event`
    reason: str
    versions: str = ">=2.7"

    def __post_init__(self) -> None:
        REGISTRY.append(self)

    @property
    def applies(self) -> bool:
        return torch_is(self.versions)

    def locate(self) -> tuple[Any, str]:
        """The module or class that holds the target, and its name there."""
        module, _, path = self.target.partition(":")
        inside, _, name = path.rpartition(".")
        return resolve_name(f"{module}:{inside}"), name

    def wrap(self, make: Callable[[Any], Any]) -> None:
        """Put `make(original)` in the target's place, on the versions that need it."""
        if self.applies:
            owner, name = self.locate()
            setattr(owner, name, make(getattr(owner, name)))

    def replace(self, value: Any) -> None:
        """Unlike `wrap`, this needs no original: a CPU build of torch lacks many of CUDA's names."""
        if self.applies:
            setattr(*self.locate(), value)
