"""What a test's marks and fixtures ask for, and the items that it expands into."""

import inspect
from types import CodeType, FunctionType
from typing import Any

import pytest

from harness._util.frames import Origin, is_ours, origin
from harness.plugin import settings
from harness.runtime import backends

SIZE, SCHEDULE = "_ranks_world_size", "_ranks_schedule"  # the hidden parameters
# In a suite that was written for a launcher: the size that this process already has. Such tests stay here.
SUITES_OWN_SIZE = pytest.StashKey[int]()
_CHECKS = {"assert_trains_like_one_process", "assert_checkpoint_round_trips"}
NEEDS_NCCL = "needs NCCL, with a GPU for each rank"


def world_size_mark(node: pytest.Item) -> pytest.Mark | None:
    mark = node.get_closest_marker("world_size") if node.config.getini("ranks_marker") else None
    own_size = node.config.stash.get(SUITES_OWN_SIZE, None)
    if own_size and mark and not mark.kwargs and mark.args == (own_size,):
        return None
    return mark


def uses_ranks_fixture(node: Any) -> bool:
    """Ours, that is: a project may have a fixture or a parameter of the same name."""
    info = getattr(node, "_fixtureinfo", None)
    definitions = info.name2fixturedefs.get("ranks") if info else None
    return bool(definitions and is_ours(inspect.getfile(definitions[-1].func)))


def is_multi_rank(node: pytest.Item) -> bool:
    if world_size_mark(node) is not None or uses_ranks_fixture(node):
        return True
    return _names_a_check(getattr(node, "function", None), set())


def _names_a_check(function: Any, seen: set[object]) -> bool:
    """Itself, or through the suite's own helpers."""
    function = inspect.unwrap(function) if isinstance(function, FunctionType) else None
    if not isinstance(function, FunctionType) or function in seen:
        return False
    seen.add(function)
    if origin(function.__code__.co_filename) is not Origin.USER:
        return function.__name__ in _CHECKS
    names = _names_in(function.__code__)
    return bool(names & _CHECKS) or any(
        _names_a_check(function.__globals__.get(name), seen) for name in names
    )


def _names_in(code: CodeType) -> set[str]:
    return set(code.co_names).union(
        *(_names_in(inner) for inner in code.co_consts if isinstance(inner, CodeType))
    )


def lacks_nccl(item: pytest.Item, backend: str) -> bool:
    return bool(item.get_closest_marker("nccl_only")) and backends.named(backend).transport.device != "cuda"


def parameter(item: pytest.Item, name: str) -> Any:
    return item.callspec.params.get(name) if hasattr(item, "callspec") else None


def size_of(item: pytest.Item) -> Any:
    """The world size of a marked item. `Options` checks that it is one."""
    mark = world_size_mark(item)
    if mark is None or not mark.args:
        raise ValueError("the world_size marker needs a size, as in @pytest.mark.world_size(2)")
    if len(mark.args) == 1:
        return mark.args[0]
    if (size := parameter(item, SIZE)) is None:
        raise ValueError("world_size takes one size on a pytest.param or a unittest method, not several")
    return size


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    mark = world_size_mark(metafunc.definition)
    if mark and len(mark.args) > 1:
        _expand(metafunc, SIZE, list(mark.args), "world_size")
    if (seeds := settings.schedules(metafunc.config)) and (
        is_multi_rank(metafunc.definition) or _has_marked_parameters(metafunc.definition)
    ):
        _expand(metafunc, SCHEDULE, seeds, "schedule")


def _has_marked_parameters(definition: pytest.Item) -> bool:
    return any(
        mark.name == "world_size"
        for parametrize in definition.iter_markers("parametrize")
        for values in parametrize.args[1:2]
        for value in (values if isinstance(values, list | tuple) else ())
        for mark in getattr(value, "marks", ())
    )


def _expand(metafunc: pytest.Metafunc, name: str, values: list[Any], label: str) -> None:
    metafunc.fixturenames.append(name)
    metafunc.parametrize(name, values, ids=[f"{label}{value}" for value in values])
