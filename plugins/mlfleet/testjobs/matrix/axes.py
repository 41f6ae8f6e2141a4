"""Expand a test's axes into cells, and put the values of axes and variables in place of ``${name}``."""

from __future__ import annotations

import itertools
import json
import math
import operator
import re
from collections.abc import Collection, Mapping, Sequence
from functools import reduce
from typing import Any

from mlfleet.core.errors import WrongRequest
from mlfleet.core.inputs import config, documents
from mlfleet.testjobs.matrix.fields import Axes

#: Of a whole matrix, before ``exclude`` takes any away.
MAX_COMBINATIONS = 10_000
#: Of a whole matrix, with the defaults and each test written out for each of its cells.
MAX_VALUES = 500_000
#: In all the rules of one ``exclude``.
MAX_EXCLUDED_VALUES = 5_000
_REFERENCE = re.compile(r"\$\{([\w-]{1,100})\}")


class Expander:
    """Expands one matrix, and refuses it once it has grown past the limits."""

    def __init__(self, variables: Mapping[str, str], origin: str) -> None:
        self._variables = variables
        self._origin = origin
        self._combinations = 0
        self._characters = 0
        self._values = 0

    def count(self, part: Any, copies: int = 1) -> None:
        """Count a part of the file against the limit, before the work of copying it is done."""
        self._values += _size(part) * copies
        if self._values > MAX_VALUES:
            raise WrongRequest(
                f"{self._origin}: with its defaults and axes written out it holds more than {MAX_VALUES:,} values; "
                "shorten what the tests share, or split the file"
            )

    def cells(self, test: Axes, defaults: Axes, field: str) -> list[dict[str, str]]:
        """Return the value of each axis in each cell that runs. A test with no axes is one cell."""
        where = f"{self._origin}: {field}"
        # An axis that is null takes the default's away. With no such default, its values were forgotten.
        named = {
            name: values for name, values in (defaults.axes | test.axes).items() if not _drops(name, test, defaults)
        }
        axes: dict[str, list[str]] = self.fill({name: list(values or ()) for name, values in named.items()})
        for name, values in axes.items():
            if not values or "" in values:
                raise WrongRequest(f"{where}.axes.{name}: it has no values, or an empty one; list some, or remove it")
            if name in self._variables:
                raise WrongRequest(f"{where}.axes.{name}: a variable has this name too; rename one")
        self._combinations += math.prod(map(len, axes.values()))
        if self._combinations > MAX_COMBINATIONS:
            raise WrongRequest(
                f"{where}.axes: the matrix has more than {MAX_COMBINATIONS:,} combinations; list fewer values"
            )
        rules = test.exclude if "exclude" in test.model_fields_set else defaults.exclude
        if _size(rules) > MAX_EXCLUDED_VALUES:
            raise WrongRequest(
                f"{where}.exclude: its rules name more than {MAX_EXCLUDED_VALUES:,} values; list fewer in the axes"
            )
        self.count(rules)
        excluded, known = self.fill(rules), {name: dict.fromkeys(values) for name, values in axes.items()}
        for number, rule in enumerate(excluded):
            _check_rule(rule, known, f"{where}.exclude[{number}]")
        cells = _not_excluded(axes, excluded)
        if not cells:
            raise WrongRequest(f"{where}.exclude: it leaves no cell to run; exclude less, or remove the test")
        return cells

    def fill(self, value: Any, cell: Mapping[str, str] | None = None) -> Any:
        """Return a part of the file with declared names replaced. What is put in is never read as a name again."""
        values = {**self._variables, **(cell or {})}
        return self._fill(value, values, ()) if values else value

    def _fill(self, value: Any, values: Mapping[str, str], path: tuple[str, ...]) -> Any:
        if isinstance(value, Mapping):
            return {key: self._fill(each, values, (*path, key)) for key, each in value.items()}
        if isinstance(value, list | tuple):
            return [self._fill(each, values, path) for each in value]
        if not isinstance(value, str) or "${" not in value:
            return value
        in_regex = path[:1] == ("metrics",) and path[2:] == ("regex",)

        def replacement(reference: re.Match[str]) -> str:
            if (text := values.get(reference[1])) is None:
                return reference[0]
            self._characters += len(text)
            if self._characters > documents.MAX_TEXT_BYTES:
                limit = documents.MAX_TEXT_BYTES >> 20
                raise WrongRequest(f"{self._origin}: its variables expand to more than {limit} MiB; use shorter ones")
            return re.escape(text) if in_regex else text

        return _REFERENCE.sub(replacement, value)


def cell_name(written: Any, name: str, cell: Mapping[str, str]) -> str:
    """Add the values of the axes that the name, as written, does not use."""
    used = _REFERENCE.findall(str(written))
    return "-".join([name, *(value for axis, value in cell.items() if axis not in used)])


def kept_as_text(written: Any, filled: str) -> str:
    """Quote a variable that script mode would change: it reads a hyperparameter as JSON, so 1.10 would become 1.1."""
    if not isinstance(written, str) or written == filled or not _REFERENCE.fullmatch(written):
        return filled
    try:
        return filled if str(json.loads(filled)) == filled else json.dumps(filled)
    except (ValueError, RecursionError):
        return filled


def _size(part: Any) -> int:
    if isinstance(part, Mapping | list | tuple):
        return sum(map(_size, part.values() if isinstance(part, Mapping) else part)) or 1
    return 1


def _not_excluded(axes: Mapping[str, list[str]], rules: Sequence[Mapping[str, list[str]]]) -> list[dict[str, str]]:
    # Each value has a bit for each rule that it fits, so that a cell costs the same however many rules there are.
    fits = {}
    for name, values in axes.items():
        fits[name] = dict.fromkeys(values, sum(1 << bit for bit, rule in enumerate(rules) if name not in rule))
        for bit, rule in enumerate(rules):
            for value in rule.get(name, ()):
                fits[name][value] |= 1 << bit
    cells = (dict(zip(axes, values, strict=True)) for values in itertools.product(*axes.values()))
    every_rule = (1 << len(rules)) - 1
    return [cell for cell in cells if not reduce(operator.and_, (fits[name][cell[name]] for name in cell), every_rule)]


def _drops(axis: str, test: Axes, defaults: Axes) -> bool:
    return axis in defaults.axes and axis in test.axes and test.axes[axis] is None


def _check_rule(rule: Mapping[str, list[str]], axes: Mapping[str, Collection[str]], where: str) -> None:
    if not axes or not rule:
        raise WrongRequest(f"{where}: give values of the test's axes, such as {{framework: jax}}")
    for name, values in rule.items():
        if name not in axes:
            raise WrongRequest(f"{where}: {config.unknown_keys([name], axes)}")
        if unknown := [value for value in values if value not in axes[name]]:
            some = ", ".join(itertools.islice(axes[name], 20))
            raise WrongRequest(f"{where}.{name}: the axis has no value {min(unknown)[:100]!r}; it has {some}")
