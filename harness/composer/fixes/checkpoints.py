"""Saves sharded checkpoints on any mesh, and makes a failed load fail on every rank."""

import functools
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any

import torch.distributed as dist

from harness.composer.fixes.edits import around, swapped
from harness.mesh.checkpoint_files import find_damage
from harness.mesh.plan import REPLICATE, TENSOR

_MODULE = "composer.utils.checkpoint"
_around_sharded_load = around(
    f"{_MODULE}:load_sharded_checkpoint",
    "source_path state logger object_store",
    uses="device_mesh",
    others=True,
)


@around(f"{_MODULE}:_save_checkpoint", "state save_filename", uses="device_mesh get_group", others=True)
def _save_on_any_mesh(original: Callable[..., Any], state: Any, *args: Any, **kwargs: Any) -> Any:
    with _replicas_hidden_if_irregular(state):
        return original(state, *args, **kwargs)


@_around_sharded_load
def _download_on_any_mesh(original: Callable[..., Any], path: str, state: Any, *rest: Any) -> Any:
    with _replicas_hidden_if_irregular(state):
        return original(path, state, *rest)


def _replicas_hidden_if_irregular(state: Any) -> AbstractContextManager[None]:
    """Composer leaves the files to one replica, which it takes to be one shard group of the lowest ranks.

    On any other mesh we hide the replicate axis. Every rank then takes part, and torch drops the copies.
    """
    mesh = state.device_mesh
    if state.fsdp_config_version != 2 or REPLICATE not in mesh.mesh_dim_names:
        return nullcontext()
    if TENSOR not in mesh.mesh_dim_names and mesh.mesh.flatten().tolist() == list(range(mesh.size())):
        return nullcontext()
    return swapped(state, "device_mesh", mesh[mesh.mesh_dim_names[1:]])


@_around_sharded_load
def _name_damaged_shards(
    original: Callable[..., Any], path: str, state: Any, logger: Any, store: Any, *rest: Any
) -> Any:
    if state.fsdp_config_version == 2 and store is None:
        damage = [find_damage(Path(path)) if dist.get_rank() == 0 and Path(path).is_dir() else None]
        dist.broadcast_object_list(damage, src=0)
        # Where nodes have their own disks, rank 0 lacks the files of the others by design.
        if damage[0] and _on_one_node():
            raise RuntimeError(f"The checkpoint {path} is damaged: {damage[0]}.")
    return original(path, state, logger, store, *rest)


def _on_one_node() -> bool:
    from composer.utils import dist as composer_dist

    return bool(composer_dist.get_local_world_size() == dist.get_world_size())


@around(
    f"{_MODULE}:load_checkpoint", "path state", uses="download_checkpoint _restore_checkpoint", others=True
)
def _fail_together(original: Callable[..., Any], path: str, state: Any, *rest: Any) -> Any:
    """If rank 0 cannot read a file that it alone loads, Composer leaves the others waiting for it."""
    from composer.utils import checkpoint

    if state.fsdp_config_version != 2:
        return original(path, state, *rest)
    reporting = _announcing_failure if state.load_monolith_rank0_only else _sharing_failure
    with (
        swapped(checkpoint, "download_checkpoint", _sharing_failure(checkpoint.download_checkpoint, path)),
        swapped(checkpoint, "safe_torch_load", reporting(checkpoint.safe_torch_load, path)),
    ):
        return original(path, state, *rest)


def _sharing_failure(step: Callable[..., Any], checkpoint: str) -> Callable[..., Any]:
    """For a step that leaves every rank at the same point, whether or not it fails."""

    @functools.wraps(step)
    def shared(*args: Any, **kwargs: Any) -> Any:
        result, cause = None, None
        try:
            result = step(*args, **kwargs)
        except Exception as error:
            cause = error
        failures: list[Any] = [None] * dist.get_world_size()
        dist.all_gather_object(failures, cause and _describe(checkpoint, cause))
        if cause is not None and checkpoint in str(cause):  # it is clear as it stands
            raise cause
        if any(failures):
            raise RuntimeError(next(filter(None, failures))) from cause
        return result

    return shared


def _announcing_failure(load: Callable[..., Any], checkpoint: str) -> Callable[..., Any]:
    """The other ranks wait for a broadcast of the state, so the bad news takes its place."""

    @functools.wraps(load)
    def announced(*args: Any, **kwargs: Any) -> Any:
        try:
            state = load(*args, **kwargs)
        except Exception as error:
            if dist.get_rank() != 0:
                raise
            dist.broadcast_object_list([_describe(checkpoint, error)], src=0)
            raise RuntimeError(_describe(checkpoint, error)) from error
        if isinstance(state, str):
            raise RuntimeError(state)
        return state

    return announced


@around(
    "composer.checkpoint.save:_save_sharded_state_dict_to_disk",
    "state_dict destination_file_path overwrite save_format",
    uses="barrier exists _strip_suffixes",
)
def _look_before_anyone_writes(
    original: Callable[..., Any], state: Any, path: str, overwrite: bool, *rest: Any
) -> Any:
    """Rank 0 refuses a folder that exists, but nothing keeps the other ranks from making it first."""
    from composer.checkpoint.save import _strip_suffixes

    if state and not overwrite and dist.is_initialized():
        dist.barrier()
        folder = _strip_suffixes(path)
        exists = [dist.get_rank() == 0 and Path(folder).exists()]
        dist.broadcast_object_list(exists, src=0)
        if exists[0]:
            raise ValueError(f"Directory {folder} already exists. Pass overwrite=True to replace it.")
        overwrite = True
    return original(state, path, overwrite, *rest)


def _describe(checkpoint: str, error: Exception) -> str:
    return f"Rank {dist.get_rank()} cannot read the checkpoint {checkpoint}: {type(error).__name__}: {error}"


SHARDED_SAVE = [_save_on_any_mesh, _download_on_any_mesh]
NEW_FOLDER = [_look_before_anyone_writes]
LOAD_ERRORS = [_name_damaged_shards, _fail_together]
