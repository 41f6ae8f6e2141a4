"""Read YAML or JSON as people really save it, within stated limits."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, ClassVar

import yaml

from mlfleet.core.errors import Unavailable, WrongRequest

MAX_BYTES = 1 << 20
MAX_DEPTH = 32
MAX_VALUES = 200_000
#: Of all keys and values together, once aliases are followed.
MAX_TEXT_BYTES = 16 << 20
_TOO_DEEP = f"it is nested more than {MAX_DEPTH} levels deep"
_TOO_MANY = f"it holds more than {MAX_VALUES:,} values"
_SURROGATE = re.compile("[\ud800-\udfff]")
_MAX_NUMBER_LENGTH = 400


def read_file(path: Path) -> Any:
    return parse(read_text(path, "a YAML or JSON file"), str(path))


def read_text(path: Path, expected: str) -> str:
    try:
        if path.exists() and not path.is_file():
            raise WrongRequest(f"{path}: this is not a file; name {expected}")
        with path.open("rb") as file:
            data = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise Unavailable(f"{path}: cannot read it: {error.strerror}") from None
    _check_size(len(data), str(path))
    try:
        return data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise WrongRequest(f"{path}, line {line}: this is not Unicode text; save the file as UTF-8") from None


def parse(text: str, origin: str) -> Any:
    """Parse one document. ``origin`` is the file or argument that errors name."""
    _check_size(len(text), origin)
    text = text.lstrip("\ufeff")
    try:
        try:
            document = json.loads(text, object_pairs_hook=_unique_keys)
        except json.JSONDecodeError:
            document = _parse_yaml(text)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        problem = " ".join(filter(None, (error.context, error.problem)))
        problem = _TOO_DEEP if "nesting depth" in problem else problem
        raise WrongRequest(f"{origin}{line}: {problem}") from None
    except RecursionError:
        raise WrongRequest(f"{origin}: {_TOO_DEEP}") from None
    except (yaml.YAMLError, ValueError) as error:
        raise WrongRequest(f"{origin}: {error}") from None
    check_limits(document, origin)
    return document


def check_limits(document: Any, origin: str) -> None:
    """Refuse what is too deep or too large once YAML's aliases are followed."""
    pending, values, size = [(document, 1)], 0, 0
    while pending:
        value, depth = pending.pop()
        if isinstance(value, str | bytes):
            if (size := size + len(value)) > MAX_TEXT_BYTES:
                raise WrongRequest(f"{origin}: it holds more than {MAX_TEXT_BYTES >> 20} MiB of text")
            if isinstance(value, str) and _SURROGATE.search(value):
                raise WrongRequest(f"{origin}: a \\u escape is half of a surrogate pair; type the character itself")
        elif isinstance(value, Mapping | list | tuple | set):
            values += len(value)
            if depth > MAX_DEPTH or values > MAX_VALUES:
                raise WrongRequest(f"{origin}: {_TOO_DEEP if depth > MAX_DEPTH else _TOO_MANY}")
            pending += [
                (item, depth + 1) for item in ([*value, *value.values()] if isinstance(value, Mapping) else value)
            ]


def _check_size(size: int, origin: str) -> None:
    if size > MAX_BYTES:
        raise WrongRequest(f"{origin}: it is larger than the limit of {MAX_BYTES >> 20} MiB")


def _unique_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    mapping: dict[str, Any] = {}
    for key, value in pairs:
        if key in mapping:
            raise ValueError(f"the key {key!r} appears twice; keep one")
        mapping[key] = value
    return mapping


def _parse_yaml(text: str) -> Any:
    depth = 0
    # Checked on the event stream, because libyaml builds the tree by recursion and would crash the process.
    for event in yaml.parse(text, _Loader):
        depth += isinstance(event, yaml.CollectionStartEvent) - isinstance(event, yaml.CollectionEndEvent)
        if depth > MAX_DEPTH:
            raise ValueError(_TOO_DEEP)
    return yaml.load(text, _Loader)  # noqa: S506 - _Loader is a safe loader


class _Loader(getattr(yaml, "CSafeLoader", yaml.SafeLoader)):  # type: ignore[misc]
    """YAML without the guesses that change what was typed: ``no``, ``010``, ``1.10`` and ``1:30`` stay text.

    The model then reads such text as a number or a flag where its field is one.
    """

    yaml_implicit_resolvers: ClassVar[dict[str, Any]] = {}
    _merged = 0

    def flatten_mapping(self, node: yaml.MappingNode) -> None:
        if not getattr(node, "checked", False):
            node.checked = True  # type: ignore[attr-defined]
            _refuse_repeated_keys(node)
        super().flatten_mapping(node)
        self._merged += len(node.value)
        if self._merged > MAX_VALUES:
            raise ValueError(_TOO_MANY)

    def construct_object(self, node: yaml.Node, deep: bool = False) -> Any:
        if not isinstance(node, yaml.ScalarNode):
            return super().construct_object(node, deep)
        # PyYAML trusts an explicit tag: it raises whatever a wrong value leads to, and reads base 60 in square time.
        kind = node.tag.rpartition(":")[2]
        if kind not in ("int", "float") or len(node.value) <= _MAX_NUMBER_LENGTH:
            with suppress(LookupError, AttributeError, ValueError):
                return super().construct_object(node, deep)
        raise yaml.MarkedYAMLError(problem=f"this is not a valid !!{kind}", problem_mark=node.start_mark)

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[str, Any]:
        return {str(key): value for key, value in super().construct_mapping(node, deep).items()}


def _refuse_repeated_keys(node: yaml.MappingNode) -> None:
    seen = set()
    for key, _ in node.value:
        if isinstance(key, yaml.ScalarNode) and key.value != "<<":
            if key.value in seen:
                problem = f"the key {key.value!r} appears twice; keep one"
                raise yaml.MarkedYAMLError(problem=problem, problem_mark=key.start_mark)
            seen.add(key.value)


def _float_or_text(loader: _Loader, node: yaml.ScalarNode) -> float | str:
    text = str(node.value)
    return float(text) if repr(float(text)) == text else text


for _tag, _pattern in {
    "null": r"~|null|Null|NULL|",
    "bool": r"true|True|TRUE|false|False|FALSE",
    "int": r"0|-?[1-9][0-9]{0,30}",
    "float": r"-?[0-9]{1,30}\.[0-9]{1,30}",
    "merge": r"<<",
}.items():
    _Loader.add_implicit_resolver(f"tag:yaml.org,2002:{_tag}", re.compile(rf"(?:{_pattern})\Z"), None)
_Loader.add_constructor("tag:yaml.org,2002:float", _float_or_text)
