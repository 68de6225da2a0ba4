"""Suites that were written for a launcher, and so choose their tests by the WORLD_SIZE variable."""

import contextlib
import functools
import linecache
import os
import re
from collections import defaultdict
from collections.abc import Callable, Generator, Iterator
from typing import Any

import pytest

from harness._util.frames import Origin, origin
from harness.plugin import marks

_READS_THE_SIZE = re.compile(r"WORLD_SIZE|\bget_world_size\(")


class Selection:
    """Has such a conftest judge each test as it would under a launcher of that test's size."""

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_collection_modifyitems(self, config: pytest.Config) -> Generator[None]:
        if not config.getini("ranks_marker"):
            return (yield)
        choosers = [
            hook for hook in config.hook.pytest_collection_modifyitems.get_hookimpls() if _chooses(hook)
        ]
        if "RANK" in os.environ and "TORCHELASTIC_RUN_ID" not in os.environ:  # such as Composer's launcher
            declared = sum(line.startswith("world_size") for line in config.getini("markers")) > 1
            if choosers or declared:
                config.stash[marks.SUITES_OWN_SIZE] = int(os.environ.get("WORLD_SIZE", 1))
        if "WORLD_SIZE" in os.environ or not choosers:
            return (yield)
        config.stash[marks.SUITES_OWN_SIZE] = 1
        with pytest.MonkeyPatch.context() as patch:
            for hook in choosers:
                patch.setattr(
                    hook, "function", functools.partial(_for_each_size, hook.function, hook.argnames)
                )
            return (yield)


def _chooses(hook: Any) -> bool:
    file = getattr(getattr(hook.function, "__code__", None), "co_filename", None)
    if hook.wrapper or hook.hookwrapper or "items" not in hook.argnames or not file:
        return False
    return origin(file) is Origin.USER and bool(_READS_THE_SIZE.search("".join(linecache.getlines(file))))


def _for_each_size(function: Callable[..., object], names: tuple[str, ...], *arguments: Any) -> None:
    given = dict(zip(names, arguments, strict=True))
    items, by_size = given["items"], defaultdict(list)
    places = {item: place for place, item in enumerate(items)}
    for item in items:
        by_size[_size(item)].append(item)
    kept: list[tuple[int, pytest.Item]] = []
    for size, chosen in by_size.items():
        with _launched_with(size, function.__globals__) if size > 1 else contextlib.nullcontext():
            function(*(given | {"items": chosen}).values())
        # In the order that the hook gave them, at the places that they had.
        kept += zip(sorted(places.get(item, len(places)) for item in chosen), chosen, strict=True)
    items[:] = [item for _, item in sorted(kept, key=lambda pair: pair[0])]


def _size(item: pytest.Item) -> int:
    with contextlib.suppress(ValueError):  # the test itself will say what is wrong with its mark
        if type(size := marks.size_of(item)) is int:
            return size
    return 1


@contextlib.contextmanager
def _launched_with(size: int, names: dict[str, Any]) -> Iterator[None]:
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("WORLD_SIZE", str(size))
        for name, value in list(names.items()):  # it may have been read at import
            if name.strip("_").upper() == "WORLD_SIZE" and isinstance(value, int | str):
                patch.setitem(names, name, type(value)(size))
        yield
