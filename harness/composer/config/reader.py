"""Reading a Composer or llm-foundry config: `load_plan`, and the fuller `read_config` behind it."""

import os
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from harness._util.wording import brief
from harness.composer.config.keys import BLOCK_NAMES, FSDP_KEYS, TP_KEYS, check_keys
from harness.composer.config.layout import Layout, whole_number, with_whole_numbers
from harness.composer.config.model import Config
from harness.composer.config.pitfalls import composer_warnings, number_warnings
from harness.composer.config.wording import dotted
from harness.mesh.degrees import checked_world_size
from harness.mesh.plan import MeshPlan, PlanError

if TYPE_CHECKING:
    from harness.composer.config.document import Document


def load_plan(
    path: str | os.PathLike[str],
    world_size: int | None = None,
    *,
    overrides: Iterable[str] = (),
    block: str | None = None,
) -> MeshPlan:
    """The mesh that a Composer or llm-foundry config, in YAML or JSON, asks for.

    `world_size` defaults to the file's `compute.gpus` or `gpu_num`, else to the size of its grid or
    the product of its degrees. `overrides` are `key=value` strings. `block` chooses among several FSDP
    blocks by its dotted path. A tensor degree of 1 is dropped, as Composer drops it.

    Raises `PlanError`, naming the file, the key and the cause.
    """
    return read_config(path, world_size, overrides=overrides, block=block).plan


def read_config(
    path: str | os.PathLike[str],
    world_size: int | None = None,
    *,
    overrides: Iterable[str] = (),
    block: str | None = None,
    fsdp_version: int | None = None,
) -> Config:
    """As `load_plan`, but with the settings, the FSDP version and the warnings too."""
    try:
        overrides = [overrides] if isinstance(overrides, str) else overrides
        return _read(Path(path), world_size, overrides, block, fsdp_version)
    except PlanError as error:
        raise PlanError(f"{os.fspath(path)}: {error}") from None
    except RecursionError:
        raise PlanError(f"{os.fspath(path)}: The interpolations nest too deeply.") from None


def _read(
    path: Path, world_size: int | None, overrides: Iterable[str], choice: str | None, version: int | None
) -> Config:
    # Imported here so that a rank, which needs only MeshPlan, does not load a YAML parser.
    from harness.composer.config.blocks import find_blocks, stray_mesh_keys
    from harness.composer.config.document import Document
    from harness.composer.config.trainer import read_trainer

    document = Document(path)
    overridden = [document.override(text) for text in overrides]
    blocks = find_blocks(document, choice)
    block, tp_block = dotted(blocks.fsdp), dotted(blocks.tp) if blocks.tp else None

    unknown = blocks.unknown_keys + check_keys(document.peek(blocks.fsdp), blocks.fsdp, FSDP_KEYS)
    written = document.get(blocks.fsdp)
    fsdp, tp = with_whole_numbers(written, block), None
    warnings = number_warnings(written, block)
    if blocks.tp and tp_block:
        unknown += check_keys(document.peek(blocks.tp), blocks.tp, TP_KEYS)
        written = document.get(blocks.tp)
        tp = with_whole_numbers(written, tp_block)
        warnings += number_warnings(written, tp_block)

    stated = _stated_world_size(document) if world_size is None else (checked_world_size(world_size), "given")
    has_mesh = fsdp.get("device_mesh") is not None
    try:
        layout = Layout.of(fsdp, tp)
        size, size_reason = stated or _implied_world_size(layout)
        plan = layout.plan(size)
    except PlanError as error:
        where = (f"{block}.device_mesh" if has_mesh else block) + (f" with {tp_block}" if tp else "")
        source = f" (world size {stated[1]})" if stated and world_size is None else ""
        raise PlanError(f"{where}{source}: {error}") from None

    trainer = read_trainer(document, blocks.fsdp)
    warnings += [f"{key} is not a key that Composer knows." for key in unknown]
    warnings += [
        f"The override of {dotted(key)} changes nothing that the mesh depends on."
        for key in overridden
        if not document.was_read(key) and key[-1] not in BLOCK_NAMES
    ]
    warnings += [
        f"{key} is outside the FSDP and TP blocks, where Composer does not look. Check its indentation."
        for key in stray_mesh_keys(document)
    ]
    from_grid = layout.grid is not None
    version, version_reason = _fsdp_version(version, blocks.fsdp[-1], from_grid)
    config = Config(plan, fsdp, tp, block, tp_block, from_grid, size_reason, version, version_reason)
    return replace(config, warnings=(*composer_warnings(config), *warnings), trainer=trainer)


def _stated_world_size(document: "Document") -> tuple[int, str] | None:
    sizes = {}
    for path in (("compute", "gpus"), ("gpu_num",)):
        if document.has_value(path):
            name = dotted(path)
            sizes[name] = checked_world_size(whole_number(name, document.get(path)), name)
    if len(set(sizes.values())) > 1:
        raise PlanError(
            f"compute.gpus is {sizes['compute.gpus']}, but gpu_num is {sizes['gpu_num']}. "
            "Remove one, or pass --world-size."
        )
    return next(((size, f"from {name}") for name, size in sizes.items()), None)


def _implied_world_size(layout: Layout) -> tuple[int, str]:
    size = layout.implied_world_size()
    if size is None:
        raise PlanError(
            "The mesh depends on the number of ranks, and the file has no compute.gpus or gpu_num. "
            "Pass --world-size N (world_size= in Python)."
        )
    return size, "from the degrees" if layout.grid is None else "from the grid"


def _fsdp_version(asked: int | None, block_name: str, from_grid: bool) -> tuple[int, str]:
    if asked is not None:
        if asked not in (1, 2):
            raise PlanError(f"The FSDP version must be 1 or 2, not {brief(asked)}.")
        return asked, "from --fsdp-version"
    if variable := os.environ.get("FSDP_VERSION"):
        if variable in ("1", "2"):
            return int(variable), "from FSDP_VERSION"
        return 1, f"FSDP_VERSION is {brief(variable)}, and Composer takes anything but 2 as 1"
    if block_name == "fsdp2":
        return 2, "the block is named fsdp2"
    if from_grid:
        return 2, "device_mesh is a grid of ranks"
    return 1, "Composer's default"
