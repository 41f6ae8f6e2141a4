"""Read a metric from a JSON, JSON Lines or CSV file that the script wrote."""

from __future__ import annotations

import csv
import io
import json
import re
from collections.abc import Iterator
from functools import partial
from itertools import islice
from typing import Any

from mlfleet.testjobs.judge.metrics import nearest
from mlfleet.testjobs.judge.metrics.printed import Quote
from mlfleet.testjobs.judge.metrics.records import Entry, Missing, Unusable, marks_of, series_by_rank
from mlfleet.testjobs.judge.metrics.series import Measurement
from mlfleet.testjobs.matrix.fields import Threshold

MAX_FILE_BYTES = 16 << 20
_SPACE = re.compile(r"\s*")
#: The rows in which a CSV file's header is looked for. A title may stand above it.
_HEAD = 20


class _Twice:
    """Stands for the value of a key that one object has twice."""


def measure_file(
    name: str, content: bytes, problem: str, metrics: dict[str, Threshold], quote: Quote
) -> list[tuple[str, str, Measurement]]:
    """Read the metrics that one file holds. Each comes with its name, and its rank if the records name one."""
    text = content.decode(json.detect_encoding(content), "replace")
    is_table = name.lower().endswith((".csv", ".tsv"))
    try:
        if len(content) > MAX_FILE_BYTES:
            raise Unusable(f"it is larger than the limit of {MAX_FILE_BYTES >> 20} MiB")
        if problem or not text.strip():
            raise Unusable(problem or "it is empty")
        documents = [] if is_table else _documents(text)
    except Unusable as why:
        return [(metric, "", Measurement(problem=f"{metric} cannot be read from {name}: {why}")) for metric in metrics]
    found = []
    for metric, limits in metrics.items():
        entries = partial(_column, text, metric) if is_table else partial(_at_path, documents, metric)
        try:
            by_rank = series_by_rank(entries, name, metric, limits)
            found += [(metric, rank, series.measure(quote)) for rank, series in by_rank.items()]
        except Missing as why:
            found.append((metric, "", Measurement(problem=f"{name} has no number for {metric}{why}", found=False)))
        except (Unusable, csv.Error, RecursionError) as why:
            found.append((metric, "", Measurement(problem=f"{metric} cannot be read from {name}: {why}")))
    return found


def _documents(text: str) -> list[Any]:
    """Return one JSON document, or each of several. Numbers stay text, which tells how finely they were written."""
    decoder = json.JSONDecoder(parse_float=str, parse_int=str, parse_constant=str, object_pairs_hook=_object)
    documents, end = [], 0
    try:
        while (start := _SPACE.match(text, end).end()) < len(text):  # type: ignore[union-attr]
            document, end = decoder.raw_decode(text, start)
            documents.append(document)
    except json.JSONDecodeError as error:
        raise Unusable(f"it is cut short, or is not JSON ({error.msg}: line {error.lineno})") from None
    except RecursionError:
        raise Unusable("it is nested too deeply") from None
    return documents


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for key, value in pairs:
        found[key] = _Twice if key in found else value
    return found


def _at_path(documents: list[Any], path: str) -> Iterator[Entry]:
    found = False
    for entry in _walk(documents if len(documents) > 1 else documents[0], path, {}):
        found |= entry.text is not None
        yield entry
    if not found:
        raise Missing(nearest.hint(path, dict.fromkeys(islice(_paths(documents, ""), 100_000)), "it"))


def _walk(node: Any, path: str, marks: dict[str, str]) -> Iterator[Entry]:
    """Yield what lies at a dotted path. A list on the way is a series, unless the path gives an index into it."""
    if isinstance(node, list):
        index, _, rest = path.partition(".")
        if not re.fullmatch(r"-?[0-9]{1,9}", index):
            for item in node:
                yield from _walk(item, path, marks)
        elif -len(node) <= int(index) < len(node):
            yield from _walk(node[int(index)], rest, marks) if rest else _values(node[int(index)], {}, marks)
    elif isinstance(node, dict):
        yield from _walk_object(node, path, marks | marks_of(node))


def _walk_object(node: dict[str, Any], path: str, marks: dict[str, str]) -> Iterator[Entry]:
    # A key may have dots of its own.
    keys = [key for dot in re.finditer(r"\.|\Z", path) if (key := path[: dot.start()]) in node]
    keys = [key for key in keys if key == path or isinstance(node[key], dict | list) or node[key] is _Twice]
    if len(keys) > 1:
        raise Unusable(f"it has both the keys {keys[0]!r} and {keys[1]!r}; rename one")
    if not keys:
        yield Entry(None, node, marks)
    elif node[keys[0]] is _Twice:
        raise Unusable(f"one object has the key {keys[0]!r} twice")
    elif keys[0] == path:
        yield from _values(node[path], node, marks)
    else:
        yield from _walk(node[keys[0]], path[len(keys[0]) + 1 :], marks)


def _values(node: Any, record: dict[str, Any], marks: dict[str, str]) -> Iterator[Entry]:
    for item in node if isinstance(node, list) else [node]:
        if isinstance(item, dict):
            raise Unusable(f"it is not a number; add one of its keys after a dot: {', '.join(islice(item, 8))}")
        if isinstance(item, list):
            raise Unusable("it is a list of lists, not of numbers")
        yield Entry(item.strip() if isinstance(item, str) else json.dumps(item), record, marks)


def _paths(node: Any, prefix: str) -> Iterator[str]:
    if isinstance(node, dict):
        for key, value in node.items():
            yield from _paths(value, f"{prefix}{key}.")
    elif isinstance(node, list):
        for item in node:
            yield from _paths(item, prefix)
    elif prefix:
        yield prefix[:-1]


def _column(text: str, name: str) -> Iterator[Entry]:
    header, rows, delimiter = _table(text, name)
    if header.count(name) > 1:
        raise Unusable("two columns have that name")
    value, fewest_digits, before = "", None, None
    for row in rows:
        # With one column, an empty cell is written as "", and is not a blank line.
        if row == header or not row or (len(header) > 1 and not any(row)):
            continue
        if len(row) < len(header) or any(row[len(header) :]):
            raise Unusable(f"it is cut short or damaged: a row has {len(row)} cells, and the header {len(header)}")
        value = row[header.index(name)]
        if delimiter != "," and "," in value:
            raise Unusable(f"{value[:40]!r} may have a decimal comma; write numbers with a point and no separators")
        if value:
            before, fewest_digits = fewest_digits, min(_digits(value), fewest_digits or _digits(value))
        record = {column: cell for column, cell in zip(header, row, strict=False) if cell}
        yield Entry(value or None, record, marks_of(record))
    # Some programs end a file with no line break, so that alone proves nothing.
    if not (value and header[-1] == name and text.endswith(value)):
        return
    looks_cut = text.endswith((f'"{value}', ".")) or (before and _digits(value) < before)
    if looks_cut:
        raise Unusable(
            f"it may be cut short inside its last number, {value[:40]!r}; end a whole file with a line break"
        )


def _digits(number: str) -> tuple[bool, int]:
    """Return what a cut takes from a number: its point, and the characters after that or else all."""
    return "." in number, len(number.rpartition(".")[2])


def _table(text: str, name: str) -> tuple[list[str], Iterator[list[str]], str]:
    """Return the header that has a column of this name, the rows below it, and their delimiter."""
    first_rows = []
    for delimiter in ",;\t":
        reader = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True)
        rows = ([cell.strip() for cell in row] for row in reader)
        for row in islice(rows, _HEAD):
            if name in row:
                return row, rows, delimiter
            first_rows.append(row)
    raise Missing(nearest.hint(name, max(first_rows, key=len), "it"))
