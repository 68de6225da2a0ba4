"""Where in a config the FSDP and TP blocks are."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from harness._util.wording import brief, listed
from harness.composer.config.document import ABSENT, Document
from harness.composer.config.keys import (
    FSDP_KEYS,
    MESH_KEYS,
    PARALLELISM_KEYS,
    TP_KEYS,
    check_keys,
    foreign_file,
    nearest,
)
from harness.composer.config.wording import KeyPath, dotted
from harness.mesh.plan import DEGREE_KEY, TENSOR, PlanError

_SCOPES: list[KeyPath] = [(), ("trainer",), ("parameters",), ("parameters", "trainer")]
_PARALLELISM = "parallelism_config"
_FSDP_PLACES: list[KeyPath] = [(_PARALLELISM, "fsdp"), (_PARALLELISM, "fsdp2"), ("fsdp_config",)]
_TP_PLACES: list[KeyPath] = [(_PARALLELISM, "tp"), ("tp_config",)]
_CONTENTS = {_PARALLELISM: PARALLELISM_KEYS, "fsdp_config": FSDP_KEYS, "tp_config": TP_KEYS}
_CHOOSE = "--block KEY (block= in Python)"


@dataclass(frozen=True)
class Blocks:
    fsdp: KeyPath
    tp: KeyPath | None
    unknown_keys: list[str]


def find_blocks(document: Document, choice: str | None) -> Blocks:
    _refuse_foreign_file(document)
    unknown = []
    for scope in _SCOPES:
        _refuse_misspelt_block(document, scope, choice)
        if parallelism := _mapping(document, (*scope, _PARALLELISM)):
            unknown += check_keys(parallelism, (*scope, _PARALLELISM), PARALLELISM_KEYS)

    # A file may also be the parallelism_config itself.
    candidates = _present(document, _FSDP_PLACES) or _present(document, [("fsdp",), ("fsdp2",)])
    if choice is not None:
        fsdp = _chosen(document, choice, candidates)
    elif len(candidates) == 1:
        fsdp = candidates[0]
    elif candidates:
        raise PlanError(f"There are several FSDP blocks: {_names(candidates)}. Choose one with {_CHOOSE}.")
    else:
        raise _no_block(document)
    return Blocks(fsdp, _find_tp(document, fsdp, only=candidates == [fsdp]), unknown)


def stray_mesh_keys(document: Document) -> list[str]:
    """Mesh settings beside the blocks, where a slip of indentation leaves them, that nothing refers to."""
    suspects = {*MESH_KEYS, DEGREE_KEY[TENSOR], *PARALLELISM_KEYS}
    return [
        dotted((*scope, key))
        for scope in _SCOPES
        for key in _keys(document, scope)
        if key.strip() in suspects and not document.was_read((*scope, key))
    ]


def _keys(document: Document, scope: KeyPath) -> list[str]:
    value = document.peek(scope)
    return [key for key in value if isinstance(key, str)] if isinstance(value, dict) else []


def _mapping(document: Document, path: KeyPath) -> dict[Any, Any] | None:
    value = document.peek(path)
    if value is ABSENT or value is None:
        return None
    if not isinstance(value, dict):
        raise PlanError(f"{dotted(path)} must hold keys and values, but it is {brief(value)}.")
    return value


def _present(document: Document, places: list[KeyPath]) -> list[KeyPath]:
    paths = [(*scope, *place) for scope in _SCOPES for place in places]
    return [path for path in paths if _mapping(document, path) is not None]


def _chosen(document: Document, choice: str, candidates: list[KeyPath]) -> KeyPath:
    path = tuple(choice.split("."))
    matches = [path] if path in candidates else [each for each in candidates if each[-len(path) :] == path]
    if len(matches) == 1:
        return matches[0]
    block = _mapping(document, path)
    if block is None or (block and not FSDP_KEYS & block.keys()):
        offer = _names(candidates or list(_blocks_elsewhere(document.root, ())) or [("none",)])
        raise PlanError(f"{brief(choice)} does not name one FSDP block. This file has {offer}.")
    return path


def _find_tp(document: Document, fsdp: KeyPath, only: bool) -> KeyPath | None:
    sibling = (*fsdp[:-1], "tp" if fsdp[-1] in PARALLELISM_KEYS else "tp_config")
    found = _present(document, _TP_PLACES)
    if _mapping(document, sibling) is not None:
        found = [sibling, *(path for path in found if only and path != sibling)]
    elif not only:  # a TP block in another part of the file goes with another FSDP block
        found = [path for path in found if _scope(path) == _scope(fsdp)]
    if len(found) > 1:
        raise PlanError(
            f"There are several TP blocks: {_names(found)}. Remove all but one, or set them to null."
        )
    return found[0] if found else None


def _scope(block: KeyPath) -> KeyPath:
    return block[:-2] if block[-2:-1] == (_PARALLELISM,) else block[:-1]


def _refuse_foreign_file(document: Document) -> None:
    if "compute_environment" in document.root or "distributed_type" in document.root:
        marker = "compute_environment" if "compute_environment" in document.root else "distributed_type"
        raise foreign_file((marker,), "Accelerate")
    if isinstance(document.root.get("fsdp"), str | list) and "fsdp_config" in document.root:
        raise foreign_file(("fsdp",), "Transformers or Axolotl")
    if "base_model" in document.root and "fsdp_version" in document.root:
        raise foreign_file(("fsdp_version",), "Axolotl")


def _refuse_misspelt_block(document: Document, scope: KeyPath, choice: str | None) -> None:
    parent = document.peek(scope)
    for key in _keys(document, scope):
        value, where = parent[key], dotted((*scope, key))
        if key in _CONTENTS or not isinstance(value, dict) or where == choice:
            continue
        # Such a prefix marks a block that is only there to be referred to.
        if key.startswith(("_", ".", "x-")) or not any(keys & value.keys() for keys in _CONTENTS.values()):
            continue
        meant = nearest(key, _CONTENTS, cutoff=0.86)
        if meant and _CONTENTS[meant] & value.keys() and not (meant in key and meant in parent):
            raise PlanError(f"{where} is not a block that Composer knows. Did you mean {meant}?")


def _no_block(document: Document) -> PlanError:
    for path in ((*scope, *place) for scope in _SCOPES for place in _FSDP_PLACES):
        if document.peek(path) is None:
            return PlanError(
                f"{dotted(path)} is null, which turns FSDP off in Composer, so there is no mesh. "
                f"Write '{path[-1]}: {{}}' for the default settings, or indent its keys under it."
            )
    if elsewhere := list(_blocks_elsewhere(document.root, ())):
        return PlanError(
            f"There is no FSDP block in the usual places. To read {_names(elsewhere, 'or')}, pass {_CHOOSE}."
        )
    if tp := _present(document, [*_TP_PLACES, ("tp",)]):
        return PlanError(f"{_names(tp)} needs an FSDP block beside it, if only an empty one: {{}}.")
    return PlanError(
        "There is no FSDP block, so there is no mesh. Looked for parallelism_config.fsdp, "
        "parallelism_config.fsdp2 and fsdp_config, also under trainer and parameters."
    )


def _blocks_elsewhere(node: object, path: KeyPath) -> Iterator[KeyPath]:
    if isinstance(node, list):
        node = {str(index): item for index, item in enumerate(node)}
    for key, value in node.items() if isinstance(node, dict) else ():
        if key in ("fsdp", "fsdp2", "fsdp_config") and isinstance(value, dict):
            yield (*path, key)
        else:
            yield from _blocks_elsewhere(value, (*path, key))


def _names(paths: list[KeyPath], last: str = "and") -> str:
    return listed([dotted(path) for path in paths], last)
