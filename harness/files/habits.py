"""Whether a line is written to cope with either order, which only its source can tell."""

import ast
import functools
import linecache
from collections.abc import Iterator

from harness._util.frames import Frame, Origin, Site, origin

_FORGIVING = {"exist_ok", "missing_ok", "ignore_errors", "dirs_exist_ok", "onerror", "onexc"}
_FILE_ERRORS = {"OSError", "IOError", "EnvironmentError", "FileNotFoundError", "FileExistsError"}
_ANY_ERROR = {"Exception", "BaseException"}


@functools.lru_cache(maxsize=64)
def _tree(file: str) -> ast.AST:
    try:
        return ast.parse("".join(linecache.getlines(file)))
    except (SyntaxError, ValueError):  # it has been edited since
        return ast.Module([], [])


def _holds(node: ast.AST, line: int) -> bool:
    return getattr(node, "lineno", line) <= line <= getattr(node, "end_lineno", line)


def _around(frame: Frame) -> list[ast.AST]:
    """What encloses its line, within its function, outermost first."""

    def walk(node: ast.AST) -> Iterator[ast.AST]:
        for child in ast.iter_child_nodes(node):
            if _holds(child, frame[1]):
                yield child
                yield from walk(child)

    nodes = list(walk(_tree(frame[0])))
    starts = [at for at, node in enumerate(nodes) if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef)]
    return nodes[max(starts, default=0) :]


def _names(node: ast.AST) -> set[str]:
    return {getattr(each, "id", None) or getattr(each, "attr", "") for each in ast.walk(node)}


def _callers(stack: Site) -> list[Frame]:
    return [frame for frame in stack if origin(frame[0]) is not Origin.STDLIB]


def _caught_at(frame: Frame) -> set[str]:
    caught: set[str] = set()
    for node in _around(frame):
        if isinstance(node, ast.Try) and any(_holds(statement, frame[1]) for statement in node.body):
            for handler in node.handlers:
                last = handler.body[-1]
                if not (isinstance(last, ast.Raise) and len(handler.body) == 1):
                    caught |= _names(handler.type) if handler.type else _ANY_ERROR
        elif isinstance(node, ast.With):
            caught.update(*(names for item in node.items if "suppress" in (names := _names(item))))
    return caught


def catches(stack: Site) -> bool:
    """Frameworks wrap whole jobs in `except Exception`, so that counts only on the line itself."""
    caught = [_caught_at(frame) for frame in _callers(stack)]
    return any(names & _FILE_ERRORS for names in caught) or any(names & _ANY_ERROR for names in caught[:1])


def forgives(stack: Site) -> bool:
    """Whether it goes on as well if the path is already there, or already gone."""
    if not stack:  # no Python made the call, so we cannot tell
        return True
    callers = _callers(stack)[:1]
    calls = [node for frame in callers for node in _around(frame) if isinstance(node, ast.Call)]
    asks = any(
        keyword.arg in _FORGIVING and getattr(keyword.value, "value", True) is not False
        for call in calls
        for keyword in call.keywords
    )
    # makedirs calls itself for a parent, and does not mind if that is there.
    makes_a_parent = [function for _, _, function in stack[:2]] in (["makedirs"] * 2, ["mkdir"] * 2)
    return asks or makes_a_parent or catches(stack)


def polls(stack: Site) -> bool:
    """Whether it reads in a loop that sleeps and tries again."""
    loops = [node for frame in _callers(stack) for node in _around(frame) if isinstance(node, ast.While)]
    return any("sleep" in _names(loop) for loop in loops)


def guards(check: Site, mkdir: Site) -> bool:
    """Whether whoever finds nothing at the check goes on to the mkdir, whatever its rank."""
    for looks, makes in zip(_callers(check)[:1], _callers(mkdir)[:1], strict=False):
        branches = [node for node in _around(makes) if isinstance(node, ast.If)]
        if looks[::2] == makes[::2] and branches and _holds(test := branches[-1].test, looks[1]):
            return not isinstance(test, ast.BoolOp)
    return False
