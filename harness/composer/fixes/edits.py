"""Reversible edits to Composer's attributes, each with a test that Composer is as we know it."""

import functools
import inspect
import pkgutil
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from importlib import import_module
from typing import Any

KNOWN_VERSION = "0.32.1"
HOW_TO_INSTALL = 'In a checkout of mesh-harness, `pip install ".[composer]"` installs it.'


@dataclass(frozen=True)
class Edit:
    target: str
    """Such as `composer.core.state:State.load_model_state`."""
    recognises: Callable[[Any], bool]
    replace: Callable[[Any], Any]

    def locate(self) -> tuple[Any, str]:
        module, _, path = self.target.partition(":")
        owner, _, name = path.rpartition(".")
        return pkgutil.resolve_name(f"{module}:{owner}"), name


def around(
    target: str, parameters: str, uses: str = "", others: bool = False
) -> Callable[[Callable[..., Any]], Edit]:
    """Turn `wrapper(original, *arguments)` into an edit of a function.

    The function must take just these `parameters`, or start with them if there may be `others`, and its
    body must mention every name in `uses`. The wrapper gets those parameters by position.
    """
    expected = parameters.split()

    def recognises(function: Any) -> bool:
        found = list(inspect.signature(function).parameters)
        mentioned = inspect.unwrap(function).__code__.co_names
        return (found[: len(expected)] if others else found) == expected and {*uses.split()} <= {*mentioned}

    def make(wrapper: Callable[..., Any]) -> Edit:
        def replace(original: Callable[..., Any]) -> Callable[..., Any]:
            signature = inspect.signature(original)

            @functools.wraps(original)
            def wrapped(*args: Any, **kwargs: Any) -> Any:
                bound = signature.bind(*args, **kwargs)
                bound.apply_defaults()
                return wrapper(original, *bound.args, **bound.kwargs)

            return wrapped

        return Edit(target, recognises, replace)

    return make


def recognise(edits: Iterable[Edit]) -> None:
    """Raise unless every edit finds what it expects."""
    try:
        composer = import_module("composer")
    except ImportError as error:
        raise ImportError(f"Composer cannot be imported ({error}). {HOW_TO_INSTALL}") from error
    if strange := sorted({edit.target for edit in edits if not _fits(edit)}):
        raise RuntimeError(
            f"The patch was written for Composer {KNOWN_VERSION}, and does not recognise this one "
            f"({getattr(composer, '__version__', 'no version')}), so it changed nothing. "
            "These are missing or have changed:" + "".join(f"\n  {target}" for target in strange)
        )


def _fits(edit: Edit) -> bool:
    try:
        owner, name = edit.locate()
        return edit.recognises(vars(owner)[name])
    except (ImportError, AttributeError, KeyError, TypeError):
        return False


@contextmanager
def apply(edit: Edit) -> Iterator[None]:
    owner, name = edit.locate()
    with swapped(owner, name, edit.replace(vars(owner)[name])):
        yield


@contextmanager
def swapped(owner: Any, name: str, value: Any) -> Iterator[None]:
    original = vars(owner)[name]
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, original)


def is_fsdp2(config: object) -> bool:
    from composer.utils import FSDP2Config

    return isinstance(config, FSDP2Config)
