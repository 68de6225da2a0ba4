"""What cannot be emulated: it gets an error that names the line, or runs another way and says so."""

import functools
from collections.abc import Callable
from typing import Any, NoReturn

import torch

from harness._torch.patches.cuda import FLEX_ATTENTIONS_TORCH, provide
from harness.emulation import runtime

GPU_REFUSES = "A real GPU would refuse it too."


def refuse(what: str) -> NoReturn:
    raise NotImplementedError(f"{what} cannot run on an emulated GPU, at {runtime.current_line()}.")


def refusing(what: str) -> Callable[..., NoReturn]:
    return lambda *args, **kwargs: refuse(what)


@functools.cache
def say_once(text: str) -> None:
    runtime.listener.remark(text)


def _run_eagerly(wrapper: object, graph: Any, *args: Any, **kwargs: Any) -> Any:
    say_once("torch.compile traces on emulated GPUs, but runs what it traces eagerly.")
    return graph.forward


class _WithoutUploads:
    """torch, for code that stands in for one compiled kernel. That would not make the host wait."""

    def __getattr__(self, name: str) -> Any:
        return getattr(torch, name)

    def tensor(self, value: Any, **options: Any) -> torch.Tensor:
        return (
            torch.full((), value, **options) if isinstance(value, float) else torch.tensor(value, **options)
        )


def install() -> None:
    FLEX_ATTENTIONS_TORCH.replace(_WithoutUploads())
    provide(inductor=_run_eagerly)
