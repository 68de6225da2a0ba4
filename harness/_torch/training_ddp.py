"""Asks DDP, after each backward pass, which gradients it still waits for.

It cannot be asked once it hangs, as its reducer then holds a lock.
"""

import re
import weakref
from collections.abc import Callable, Iterator
from functools import cache, wraps
from typing import Any

import torch
import torch.distributed as dist

from harness._torch import compat
from harness._torch.patches import training as patches
from harness._torch.training_taps import untraced

Names = tuple[str, ...]
OnWrap = Callable[[tuple[int, ...], Names, Names], None] | None
OnUnused = Callable[[Names, bool, bool], None] | None

on_wrap: OnWrap = None
on_unused: OnUnused = None

_INDICES = re.compile(r"indices which did not receive grad for rank \d+:([\d ]+)")
_wrappers: weakref.WeakKeyDictionary[Any, Names] = weakref.WeakKeyDictionary()
_awaited: tuple[Names, bool, bool] = ((), False, False)


def listen(wrapped: OnWrap, unused: OnUnused) -> None:
    """`wrapped` is given the group's ranks, and the trained and the frozen names, before DDP compares them.

    `unused` is given the awaited names when they change, whether one is frozen, and `find_unused_parameters`.
    """
    global on_wrap, on_unused, _awaited
    on_wrap, on_unused, _awaited = wrapped, unused, ((), False, False)
    _wrappers.clear()
    if wrapped:
        _install()


@cache
def _install() -> None:
    patches.DDP_INIT.wrap(_init)


def _init(real: Any) -> Any:
    @wraps(real)
    def init(ddp: Any, module: Any, *args: Any, **kwargs: Any) -> None:
        named = dict(module.named_parameters()) if isinstance(module, torch.nn.Module) else {}
        ignored = getattr(module, "_ddp_params_and_buffers_to_ignore", ())
        trained = tuple(name for name, each in named.items() if each.requires_grad and name not in ignored)
        if on_wrap and dist.is_initialized():
            group = kwargs.get("process_group") or dist.group.WORLD
            ranks = dist.get_process_group_ranks(group) if isinstance(group, dist.ProcessGroup) else ()
            on_wrap(
                tuple(ranks), trained, tuple(name for name, each in named.items() if not each.requires_grad)
            )
        real(ddp, module, *args, **kwargs)
        if hasattr(ddp, "reducer"):
            _wrappers[ddp] = trained
            _watch_backward()

    return init


@cache
def _watch_backward() -> None:
    ask = compat.uncompiled(_ask)

    def watching(real: Any) -> Any:
        def backward(*args: Any, **kwargs: Any) -> Any:
            result = real(*args, **kwargs)
            ask()
            return result

        return untraced(backward)

    patches.BACKWARD.wrap(watching)


def _ask() -> None:
    global _awaited
    is_outermost = torch._C._current_graph_task_id() < 0
    if on_unused and is_outermost and (now := next(_unfinished(), ((), False, False))) != _awaited:
        _awaited = now
        on_unused(*now)


def _unfinished() -> Iterator[tuple[Names, bool, bool]]:
    for ddp, trained in list(_wrappers.items()):
        try:
            ddp._check_reducer_finalized()
        except RuntimeError as error:
            indices = map(int, "".join(_INDICES.findall(str(error))).split())
            names = tuple(trained[index] for index in sorted(indices) if index < len(trained))
            is_frozen = any(
                name in names and not each.requires_grad for name, each in ddp.module.named_parameters()
            )
            yield names, is_frozen, bool(ddp.find_unused_parameters)
