"""From the bytes of a YAML or JSON file to plain data, within limits and running nothing."""

import codecs
import json
import re
from pathlib import Path
from typing import TYPE_CHECKING, Any

import yaml

from harness._util.wording import brief
from harness.mesh.plan import PlanError

MAX_BYTES = 2**20
MAX_DEPTH = 32
MAX_VALUES = 100_000
_MAX_NUMBER_LENGTH = 100  # converting a longer one takes quadratic time
_TOO_DEEP = f"Line {{}}: the nesting passes the limit of {MAX_DEPTH} levels."
_HINTS = {
    r" *\t": "is indented with a tab: use spaces",
    r"[^#]*\xa0": "has a no-break space: use a plain one",
    r" *(//|/\*)": "is a comment in a style that neither has: use #",
    r"```": "is a Markdown fence: remove it",
}
_TORCHTITAN = r"(?m)^\[(job|parallelism|training)\][ \t]*(#.*)?\r?$"
_TAG = "tag:yaml.org,2002:"

if TYPE_CHECKING or not yaml.__with_libyaml__:
    from yaml import SafeLoader
else:
    from yaml import CSafeLoader as SafeLoader


def parse_file(path: Path) -> dict[Any, Any]:
    try:
        with path.open("rb") as file:
            data = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise PlanError(f"The file cannot be read: {error.strerror}.") from None
    if len(data) > MAX_BYTES:
        raise PlanError(f"The file is larger than the limit of {MAX_BYTES // 2**20} MiB.")
    text = _decode(data)
    if re.search(_TORCHTITAN, text) or path.suffix.lower() == ".toml":
        kind = "a torchtitan config, in TOML" if re.search(_TORCHTITAN, text) else "TOML"
        raise PlanError(f"This is {kind}. Only Composer's and llm-foundry's YAML or JSON can be read.")
    document = parse_text(text)
    if document is None:
        raise PlanError("The file is empty.")
    if not isinstance(document, dict):
        raise PlanError(f"The file must hold keys and values, but it holds {brief(document)}.")
    return document


def parse_text(text: str) -> Any:
    if text.lstrip().startswith("{"):
        text = _json_as_yaml(text)
    try:
        _check_limits(text)
        documents = [document for document in yaml.load_all(text, _Loader) if document is not None]
    except yaml.MarkedYAMLError as error:
        raise PlanError(_explain(error, text)) from None
    except (yaml.YAMLError, UnicodeError) as error:
        raise PlanError(f"Not valid YAML or JSON: {str(error).splitlines()[0]}.") from None
    if len(documents) > 1:
        raise PlanError(f"There are {len(documents)} YAML documents, split by '---', but a config is one.")
    return documents[0] if documents else None


def _decode(data: bytes) -> str:
    utf16 = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        return data.decode("utf-16" if utf16 else "utf-8-sig")
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise PlanError(f"Line {line} is not UTF-8 text. Save the file as UTF-8.") from None


def _json_as_yaml(text: str) -> str:
    """YAML parsers read all of JSON but its tabs and its escaped surrogate pairs."""
    pair = r"(?i)(?<!\\)\\ud[89ab][0-9a-f]{2}\\ud[c-f][0-9a-f]{2}"
    return re.sub(pair, lambda match: json.loads(f'"{match[0].lower()}"'), text.replace("\t", " "))


def _explain(error: yaml.MarkedYAMLError, text: str) -> str:
    cause = ", ".join(part for part in (error.context, error.problem) if part)
    if error.problem_mark is None:
        return f"Not valid YAML or JSON: {cause}."
    number = error.problem_mark.line + 1
    if "maximum nesting depth" in cause:  # libyaml reads ahead, so it can meet its own limit first
        return _TOO_DEEP.format(number)
    lines = text.splitlines()
    line = "".join(lines[number - 1 : number]).strip()
    return f"Not valid YAML or JSON at line {number}, {brief(line)}: {cause}.{_hint(lines[:number])}"


def _hint(lines: list[str]) -> str:
    """Look for a cause that is hard to see, which may lie a line before the parser gave up."""
    for number, line in list(enumerate(lines, 1))[-2:]:
        for pattern, fix in _HINTS.items():
            if re.match(pattern, line):
                return f" Line {number} {fix}."
    return ""


def _check_limits(text: str) -> None:
    """Measure the document as if its aliases were expanded, without building it."""
    values = 0
    anchors: dict[str | None, tuple[int, int]] = {}  # how many values each holds, and how deep they go
    opened: list[tuple[str | None, int]] = []  # each unfinished collection's anchor, and the count before it
    deepest = [0]  # the greatest depth reached in each
    for event in yaml.parse(text, _Loader):
        if isinstance(event, yaml.ScalarEvent):
            values += 1
            anchors[event.anchor] = (1, 0)
        elif isinstance(event, yaml.CollectionStartEvent):
            opened.append((event.anchor, values))
            deepest.append(len(opened))
            values += 1
        elif isinstance(event, yaml.CollectionEndEvent):
            (anchor, before), depth = opened.pop(), deepest.pop()
            anchors[anchor] = (values - before, depth - len(opened))
            deepest[-1] = max(deepest[-1], depth)
        elif isinstance(event, yaml.AliasEvent):
            if event.anchor not in anchors:
                raise PlanError(
                    f"Line {_line(event)}: the alias *{event.anchor} must come after the end of its anchor."
                )
            size, depth = anchors[event.anchor]
            values += size
            deepest[-1] = max(deepest[-1], len(opened) + depth)
        if deepest[-1] > MAX_DEPTH:
            raise PlanError(_TOO_DEEP.format(_line(event)))
        if values > MAX_VALUES:
            raise PlanError(
                f"Line {_line(event)}: with its aliases expanded, the file passes the limit of "
                f"{MAX_VALUES:,} keys and values."
            )


def _line(item: yaml.Event | yaml.Node) -> int:
    return item.start_mark.line + 1 if item.start_mark else 0


class _Loader(SafeLoader):
    """Builds only what JSON can hold, and refuses a repeated key."""

    def __init__(self, stream: str) -> None:
        super().__init__(stream)
        self._flattened: set[yaml.Node] = set()

    def flatten_mapping(self, node: yaml.MappingNode) -> None:
        if node in self._flattened:  # it now holds its merged keys too, which may repeat
            return
        self._flattened.add(node)
        seen: dict[tuple[str, str], yaml.Node] = {}
        for key, _ in node.value:
            if not isinstance(key, yaml.ScalarNode):
                raise PlanError(f"Line {_line(key)}: a key must be plain text. Is a template unfilled?")
            if key.tag != f"{_TAG}merge" and (key.tag, key.value) in seen:
                raise PlanError(
                    f"Line {_line(key)}: duplicate key {brief(key.value)}, first set on line "
                    f"{_line(seen[key.tag, key.value])}. Keep one."
                )
            seen[key.tag, key.value] = key
        super().flatten_mapping(node)


def _number_or_bool(loader: _Loader, node: yaml.Node) -> Any:
    if len(node.value) <= _MAX_NUMBER_LENGTH:
        try:
            return SafeLoader.yaml_constructors[node.tag](loader, node)
        except (ValueError, LookupError):
            pass
    return _text(loader, node)


def _text(loader: _Loader, node: Any) -> Any:
    return loader.construct_scalar(node)


def _refuse_tag(loader: _Loader, node: yaml.Node) -> Any:
    raise PlanError(
        f"Line {_line(node)}: the tag {brief(node.tag.replace(_TAG, '!!'))} is not allowed. "
        "A config holds plain data, and reading it runs no code."
    )


_Loader.yaml_constructors = {
    **{_TAG + kind: SafeLoader.yaml_constructors[_TAG + kind] for kind in ("null", "str", "seq", "map")},
    **{_TAG + kind: _number_or_bool for kind in ("int", "float", "bool")},
    **{_TAG + kind: _text for kind in ("timestamp", "value", "merge")},
    None: _refuse_tag,
}
