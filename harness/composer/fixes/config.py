"""Makes the two degrees fields of FSDP2Config, and has the Trainer read a block named `fsdp2`."""

import functools
import inspect
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass
from typing import Any

from harness.composer.fixes.edits import Edit, around, is_fsdp2
from harness.mesh.plan import PlanError

_CONFIG = "composer.utils.parallelism:FSDP2Config"


@dataclass
class _Degrees:
    data_parallel_shard_degree: int = -1
    data_parallel_replicate_degree: int | None = None


DEFAULTS = asdict(_Degrees())


def degrees_of(config: Any) -> dict[str, Any]:
    return {name: getattr(config, name) for name in DEFAULTS}


def _take_degrees(original: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(original)
    def __init__(self: Any, *args: Any, **kwargs: Any) -> None:
        vars(self).update({name: kwargs.pop(name) for name in DEFAULTS if name in kwargs})
        original(self, *args, **kwargs)

    return __init__


def _show_degrees(original: Callable[[Any], str]) -> Callable[[Any], str]:
    def __repr__(self: Any) -> str:
        degrees = "".join(f", {name}={value!r}" for name, value in degrees_of(self).items())
        return f"{original(self).removesuffix(')')}{degrees})"

    return __repr__


def _compare_degrees(original: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
    def __eq__(self: Any, other: Any) -> Any:
        equal = original(self, other)
        return degrees_of(self) == degrees_of(other) if equal is True else equal

    return __eq__


def _plain_attribute(name: str) -> Edit:
    """A class attribute that is no property lets each instance have its own value."""
    return Edit(
        f"{_CONFIG}.{name}",
        recognises=lambda found: isinstance(found, property) and found.fset is None,
        replace=lambda _: DEFAULTS[name],
    )


@around("composer.trainer.trainer:Trainer._parse_parallelism_config", "self parallelism_config")
def _read_fsdp2_block(original: Callable[..., Any], trainer: Any, blocks: Any) -> Any:
    from composer.utils import FSDP2Config

    if isinstance(blocks, Mapping) and (block := blocks.get("fsdp2")) is not None:
        if blocks.get("fsdp") is not None:
            raise PlanError("parallelism_config has both an fsdp block and an fsdp2 block. Remove one.")
        blocks = {**blocks, "fsdp": block if is_fsdp2(block) else FSDP2Config.from_compatible_attrs(block)}
    return original(trainer, blocks)


EDITS = [
    *map(_plain_attribute, DEFAULTS),
    # Composer filters a dict by these fields, and dataclasses.replace copies them.
    Edit(
        f"{_CONFIG}.__dataclass_fields__",
        recognises=lambda fields: "device_mesh" in fields and not fields.keys() & DEFAULTS.keys(),
        replace=lambda fields: fields | _Degrees.__dataclass_fields__,
    ),
    Edit(f"{_CONFIG}.__init__", inspect.isfunction, _take_degrees),
    Edit(f"{_CONFIG}.__repr__", inspect.isfunction, _show_degrees),
    Edit(f"{_CONFIG}.__eq__", inspect.isfunction, _compare_degrees),
    _read_fsdp2_block,
]
