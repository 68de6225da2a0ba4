"""The reference's checkpoints. A load changes nothing until every rank knows that the files are whole."""

from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_state_dict,
    set_model_state_dict,
    set_optimizer_state_dict,
)
from torch.distributed.checkpoint.state_dict_loader import load
from torch.distributed.checkpoint.state_dict_saver import async_save, save

from harness.mesh.checkpoint_files import find_damage
from harness.training.checks.loop import Loop

_FULL = "full.pt"


def save_sharded(loop: Loop, folder: Path, wait: bool) -> Any:
    if wait:
        return save(_state(loop), checkpoint_id=folder)
    # A group of its own, because the save's thread makes collectives while training goes on.
    return async_save(_state(loop), checkpoint_id=folder, process_group=dist.new_group(backend="gloo"))


def load_sharded(loop: Loop, folder: Path) -> None:
    _raise_everywhere(folder, find_damage(folder))
    state = _state(loop)
    load(state, checkpoint_id=folder)
    _restore(loop, state, StateDictOptions())


def save_full(loop: Loop, folder: Path) -> None:
    state = _state(loop, StateDictOptions(full_state_dict=True, cpu_offload=True))
    if dist.get_rank() == 0:
        unfinished = folder / f"{_FULL}.unfinished"
        torch.save(state, unfinished)
        unfinished.replace(folder / _FULL)
    dist.barrier()


def load_full(loop: Loop, folder: Path, rank0_only: bool) -> None:
    state: dict[str, Any] = {"model": {}, "optimizer": {}, "step": 0}
    damage = None
    if dist.get_rank() == 0 or not rank0_only:
        try:
            state = torch.load(folder / _FULL, map_location="cpu")
        except FileNotFoundError:
            damage = f"{_FULL} is missing"
        except Exception as error:  # unzipping and unpickling can raise nearly anything
            damage = f"{_FULL} is truncated or corrupt ({type(error).__name__}: {error})"
    _raise_everywhere(folder, damage)
    step = [state["step"]]
    dist.broadcast_object_list(step, src=0)
    options = StateDictOptions(full_state_dict=True, broadcast_from_rank0=rank0_only)
    _restore(loop, {**state, "step": step[0]}, options)


def _state(loop: Loop, options: StateDictOptions | None = None) -> dict[str, Any]:
    model, optimizer = get_state_dict(loop.model, loop.optimizer, options=options)
    return {"model": model, "optimizer": optimizer, "step": loop.steps_done}


def _restore(loop: Loop, state: dict[str, Any], options: StateDictOptions) -> None:
    # Not set_state_dict, which skips the optimizer, and so its broadcasts, on ranks that have loaded nothing.
    set_model_state_dict(loop.model, state["model"], options=options)
    set_optimizer_state_dict(loop.model, loop.optimizer, state["optimizer"], options=options)
    loop.steps_done = state["step"]


def _raise_everywhere(folder: Path, damage: str | None) -> None:
    found: list[str | None] = [None] * dist.get_world_size()
    dist.all_gather_object(found, damage)
    if any(found):
        raise RuntimeError(f"The checkpoint {folder} is damaged: {next(filter(None, found))}.")
