"""A parsed config, with overrides applied and `${...}` resolved only where it is read."""

import os
import re
from pathlib import Path
from typing import Any

from harness._util.wording import brief
from harness.composer.config.parse import MAX_DEPTH, MAX_VALUES, parse_file, parse_text
from harness.composer.config.wording import KeyPath, dotted
from harness.mesh.plan import PlanError

MAX_INTERPOLATIONS = 200
MAX_INTERPOLATION_LENGTH = 1000
MAX_INTERPOLATED_TEXT = 10_000  # the grammar's parser is slow
ABSENT: Any = object()

_PARAMETERS = "parameters"  # a launcher's file hands this part to the trainer, as a file of its own


class _NotFound(PlanError):
    """An interpolation names a key that is not there."""


class Document:
    def __init__(self, path: Path) -> None:
        self.root = parse_file(path)
        self._read: set[KeyPath] = set()
        self._resolving: list[KeyPath] = []
        self._resolved: dict[KeyPath, Any] = {}
        self._values = self._interpolations = self._characters = 0

    def peek(self, path: KeyPath) -> Any:
        """The value at a path, or ABSENT. Whatever lies inside it stays unresolved."""
        node: Any = self.root
        for depth, key in enumerate(path, 1):
            node = _child(node, key)
            if _interpolates(node):
                node = self._resolve(node, path[:depth])
        return node

    def get(self, path: KeyPath) -> Any:
        """The value at a path, fully resolved, or ABSENT."""
        self._read.add(path)
        return self._resolve(self.peek(path), path)

    def has_value(self, path: KeyPath) -> bool:
        value = self.peek(path)
        return value is not ABSENT and value is not None

    def was_read(self, path: KeyPath) -> bool:
        """Whether `get` has seen this path, or something in it or around it."""
        return any(read[: len(path)] == path[: len(read)] for read in self._read)

    def override(self, text: str) -> KeyPath:
        """Merge in one `key.key=value`, and say where it went."""
        key, equals, value = text.partition("=")
        path: KeyPath = tuple(key.strip().split("."))
        try:
            if not equals or not all(path) or len(path) > MAX_DEPTH:
                raise PlanError("Write it as key=value, such as fsdp_config.data_parallel_shard_degree=4.")
            if self._belongs_to_trainer(path[0]):
                path = (_PARAMETERS, *path)
            update = parse_text(value)
            for part in reversed(path):
                update = {part: update}
            self.root = self._merge(self.root, update, ())
        except PlanError as error:
            raise PlanError(f"Override {brief(text)}: {error}") from None
        self._resolved.clear()
        return path

    def _belongs_to_trainer(self, key: str) -> bool:
        parameters = self.root.get(_PARAMETERS)
        in_launcher = key in self.root or key in ("compute", "gpu_num")
        return isinstance(parameters, dict) and (key in parameters or not in_launcher)

    def _merge(self, old: Any, new: Any, path: KeyPath) -> Any:
        if not isinstance(new, dict):
            return new
        old = self.peek(path) if _interpolates(old) else old
        if isinstance(old, list):
            raise PlanError(f"{dotted(path)} is a list, which an override can only replace whole.")
        if not isinstance(old, dict):
            return new
        # A copy, because an alias elsewhere may share the old mapping.
        return old | {key: self._merge(old.get(key), value, (*path, key)) for key, value in new.items()}

    def _resolve(self, node: Any, path: KeyPath) -> Any:
        self._count(node, path)
        if isinstance(node, dict):
            return {key: self._resolve(value, (*path, key)) for key, value in node.items()}
        if isinstance(node, list):
            return [self._resolve(value, (*path, str(index))) for index, value in enumerate(node)]
        if not _interpolates(node):
            return node
        if path in self._resolving:
            circle = [*self._resolving[self._resolving.index(path) :], path]
            raise PlanError(f"The interpolations go in a circle: {' -> '.join(map(dotted, circle))}.")
        if path not in self._resolved:
            self._resolving.append(path)
            try:
                self._resolved[path] = self._interpolate(node, path)
            finally:
                self._resolving.pop()
        return self._charge(self._resolved[path], path)

    def _charge(self, value: Any, path: KeyPath) -> Any:
        """Count a value each time it is used, since references to references multiply."""
        self._count(value, path)
        if isinstance(value, dict | list):
            for item in value.values() if isinstance(value, dict) else value:
                self._charge(item, path)
        return value

    def _count(self, value: Any, path: KeyPath) -> None:
        texts = value if isinstance(value, dict) else [value]
        self._values += 1 + sum(len(text) // 32 for text in texts if isinstance(text, str))
        if self._values > 2 * MAX_VALUES:
            raise PlanError(f"{dotted(path)}: the interpolations expand past the limit on values.")

    def _interpolate(self, text: str, path: KeyPath, rule: tuple[str, ...] = ()) -> Any:
        """Evaluate with OmegaConf's grammar, but our own lookups.

        A whole OmegaConf config would refuse a shell's `${X%y}` anywhere in the file, expand without
        limit, and call whatever resolvers this process has registered, such as `eval`.
        """
        from omegaconf.errors import OmegaConfBaseException  # slow to import, and most files need none
        from omegaconf.grammar_parser import parse
        from omegaconf.grammar_visitor import GrammarVisitor

        def look_up(key: Any, memo: object) -> Any:
            return self._look_up(getattr(key, "raw", key), path)  # a plain string before OmegaConf 2.4

        def call(name: str, args: tuple[Any, ...], args_str: object) -> Any:
            return self._call(name, args, path)

        self._check_length(text, path)
        self._interpolations += max(1, text.count("${"))
        if self._interpolations > MAX_INTERPOLATIONS:
            raise PlanError(f"{dotted(path)}: past the limit of {MAX_INTERPOLATIONS} interpolations.")
        self._characters += len(text)
        if self._characters > MAX_INTERPOLATED_TEXT:
            raise PlanError(
                f"{dotted(path)}: the interpolations pass the limit of {MAX_INTERPOLATED_TEXT:,} characters."
            )
        try:
            value = GrammarVisitor(look_up, call, memo=None).visit(parse(text, *rule))
        except OmegaConfBaseException as error:
            raise PlanError(f"{dotted(path)}: {brief(text)} is not a valid interpolation: {error}") from None
        if isinstance(value, str):
            self._check_length(value, path)
        return value

    def _check_length(self, text: str, path: KeyPath) -> None:
        if len(text) > MAX_INTERPOLATION_LENGTH:
            raise PlanError(
                f"{dotted(path)}: an interpolation passes the limit of {MAX_INTERPOLATION_LENGTH} characters."
            )

    def _look_up(self, key: str, path: KeyPath) -> Any:
        parts = tuple(re.findall(r"[^.\[\]]+", key))
        dots = len(key) - len(key.lstrip("."))
        if dots:
            bases = [path[:-dots]] if dots <= len(path) else []
        else:
            bases = [path[:1], ()] if path[0] == _PARAMETERS else [()]
        for base in bases:
            value = self.get((*base, *parts))
            if value is not ABSENT and value != "???":  # OmegaConf's mark for a value still to be given
                return value
        raise _NotFound(
            f"{dotted(path)} refers to {brief(key)}, which has no value. "
            "Set it in the file, or with a key=value override."
        )

    def _call(self, name: str, args: tuple[Any, ...], path: KeyPath) -> Any:
        if name not in ("oc.env", "oc.select", "oc.decode"):
            raise PlanError(
                f"{dotted(path)}: the resolver {brief(name)} is not run, because reading a config runs no "
                "code. Use oc.env, oc.select or oc.decode, or give the value with a key=value override."
            )
        if not 1 <= len(args) <= (1 if name == "oc.decode" else 2):
            raise PlanError(f"{dotted(path)}: {name} cannot take {len(args)} arguments.")
        argument, default = args[0], args[1] if len(args) > 1 else ABSENT
        if name == "oc.decode":
            rule = ("singleElement", "VALUE_MODE")
            return self._interpolate(argument, path, rule) if isinstance(argument, str) else argument
        if name == "oc.select":
            try:
                return self._look_up(str(argument), path)
            except _NotFound:
                return None if default is ABSENT else default
        value = os.environ.get(str(argument), default)
        if value is ABSENT:
            raise PlanError(
                f"{dotted(path)} needs the environment variable {brief(argument)}, which is not set."
            )
        return None if value is None else str(value)


def _interpolates(node: object) -> bool:
    return isinstance(node, str) and "${" in node


def _child(node: object, key: str) -> Any:
    index = int(key) if re.fullmatch(r"-?[0-9]{1,9}", str(key)) else None
    if isinstance(node, dict):
        return node.get(key, ABSENT if index is None else node.get(index, ABSENT))
    if isinstance(node, list) and index is not None and -len(node) <= index < len(node):
        return node[index]
    return ABSENT
