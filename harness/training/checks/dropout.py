"""Switches dropout off, wherever a model asks torch for it."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest import mock

from torch.nn import functional

from harness._torch.patches.training import ATTENTION, DROPOUTS


@contextmanager
def without_dropout() -> Iterator[None]:
    attend: Any = functional.scaled_dot_product_attention

    def attention(*args: Any, **kwargs: Any) -> Any:
        if len(args) > 4:
            return attend(*args[:4], 0.0, *args[5:], **kwargs)
        return attend(*args, **kwargs | {"dropout_p": 0.0})

    with ExitStack() as patches:
        for dropout in DROPOUTS:
            patches.enter_context(mock.patch.object(*dropout.locate(), lambda input, *_, **__: input))
        patches.enter_context(mock.patch.object(*ATTENTION.locate(), attention))
        yield
