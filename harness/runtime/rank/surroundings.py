"""Carries what surrounds a call of `run` over to the ranks, where it would otherwise check nothing."""

import contextlib
import functools
import warnings
from collections.abc import Callable
from typing import Any

from harness import intercept


def carried(body: Callable[[], Any]) -> Callable[[], Any]:
    # Filters that only hide or show change no outcome, and their categories can be slow to import.
    is_strict = any(action == "error" for action, *_ in warnings.filters)
    expects_warm = intercept.warm_blocks > 0
    if not (is_strict or expects_warm):
        return body
    carrying = functools.partial(_inside, body, list(warnings.filters) if is_strict else None, expects_warm)
    vars(carrying)["given"] = getattr(body, "args", ())
    return carrying


def _inside(body: Callable[[], Any], filters: list[Any] | None, expects_warm: bool) -> Any:
    from harness.intercept.warm import expect_warm_groups

    if filters:  # and they stay, for threads that outlive the body
        warnings.resetwarnings()
        warnings.filters.extend(filters)  # type: ignore[attr-defined]
    with expect_warm_groups() if expects_warm else contextlib.nullcontext():
        return body()
