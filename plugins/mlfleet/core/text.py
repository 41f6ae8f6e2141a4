"""Text for logs and terminals."""

from __future__ import annotations

import difflib
from collections.abc import Collection, Iterable, Sequence

from tabulate import tabulate

from mlfleet.core.reconcile.goal import task_log

_MAX_ROWS = 500


def printable(text: str) -> str:
    """Return one line. Names and messages from outside must not steer a terminal."""
    if text.isprintable():
        return text
    return "".join(character if character.isprintable() else "?" for character in text)


def first_few(names: Sequence[str], limit: int) -> str:
    return ", ".join(names[:limit]) + (f" and {len(names) - limit} more" if len(names) > limit else "")


def duration(seconds: float | None, unknown: str = "unknown") -> str:
    """Return a length of time in its two largest units. Days begin at 48 hours."""
    if seconds is None:
        return unknown
    minutes, rest = divmod(max(round(seconds), 0), 60)
    parts = [(minutes // 60, "h"), (minutes % 60, "min")] if minutes >= 60 else [(minutes, "min"), (rest, "s")]
    parts = [(minutes // 1440, "d"), (minutes // 60 % 24, "h")] if minutes >= 48 * 60 else parts
    return " ".join(f"{count} {unit}" for count, unit in parts if count) or "0 s"


def suggestion(name: str, known: Collection[str]) -> str:
    """Return the end of a message about an unknown name: the nearest known one, or else the choices."""
    if nearest := difflib.get_close_matches(name[:100], known, n=1):
        return f"did you mean {nearest[0]!r}?"
    return f"the choices are {first_few(list(known), 20)}" if known else "there are none"


def table(header: Sequence[str], rows: Iterable[Iterable[object]]) -> str:
    """Return a line for each row, never wrapped or cut. Put a column of long text, such as a reason, last."""
    cells = [[" ".join(str(cell).split()) for cell in row] for row in rows]
    return str(tabulate(cells, header, tablefmt="plain", disable_numparse=True))


def log_table(title: str, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    rows = list(rows)
    task_log.info("%s:%s", title, "" if rows else " nothing")
    for line in table(header, rows[:_MAX_ROWS]).splitlines() if rows else ():
        task_log.info("%s", line)
    if len(rows) > _MAX_ROWS:
        task_log.info("and %d more rows", len(rows) - _MAX_ROWS)
