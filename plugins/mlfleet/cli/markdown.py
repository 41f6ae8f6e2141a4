"""A run's summary for a pull request. All that a matrix or a job wrote is in code spans, where nothing is markup."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any
from urllib.parse import quote

from mlfleet.cli.progress import metrics_of
from mlfleet.core.text import printable

#: GitHub refuses a comment of more than 65,536 characters.
_MAX_LENGTH = 60_000
_MAX_TEXT = 1000


def summary(result: Mapping[str, Any], link: str, notices: Sequence[str]) -> str:
    """Return the page of a run that has a report: the tests that need a look first, then the others, folded."""
    cost = [] if result.get("cost") is None else [f"cost {result['cost']:,.2f}"]
    variables = [_code(f"{name}={value}", 200) for name, value in result.get("variables", {}).items()]
    facts = " · ".join([result["summary"], *cost, *variables[:20], f"[The run]({quote(link, safe=':/%')})"])
    head = [f"### Training tests: {result['status']}", facts, *map(_notice, notices)]
    tests = sorted(result["tests"], key=lambda test: (not test["fails_the_run"], test["verdict"] == "passed"))
    troubled, passed, room = list[str](), list[str](), _MAX_LENGTH - sum(map(len, head))
    for test in tests:
        text = _row(test) if test["verdict"] == "passed" else "\n".join(_trouble(test))
        if (room := room - len(text) - 2) > 0:
            (passed if test["verdict"] == "passed" else troubled).append(text)
    table = "\n".join(["| Test | Metrics | Notes |", "|---|---|---|", *passed])
    folded = [f"<details><summary>{len(passed)} passed</summary>", table, "</details>"] if passed else []
    left_out = len(tests) - len(troubled) - len(passed)
    return "\n\n".join([*head, *troubled, *folded, *[f"The report has {left_out} more tests."] * bool(left_out)]) + "\n"


def answer(word: str, lines: Sequence[str], spent: str, link: str) -> str:
    """Return the page of a comparison or a search."""
    listed = "\n".join(f"- {_code(line)}" for line in lines[: _MAX_LENGTH // _MAX_TEXT - 1])
    return f"### Training tests: {word}\n\n{spent} · [The run]({quote(link, safe=':/%')})\n\n{listed}\n"


def without_report(why: str) -> str:
    return "\n\n".join(["### Training tests: no verdict", *map(_notice, why.splitlines()[:20])]) + "\n"


def _trouble(test: Mapping[str, Any]) -> Iterator[str]:
    yield f"**{test['verdict'].capitalize()}**{' (in quarantine)' * test['quarantine']}: {_code(test['name'])}"
    for text in filter(None, [test["reason"], *test.get("notes", ()), metrics_of(test)]):
        yield f"- {_code(text)}"


def _row(test: Mapping[str, Any]) -> str:
    cells = (test["name"], metrics_of(test), " ".join(test.get("notes", ())))
    # A table is cut into cells before its code spans are read.
    return "| " + " | ".join(_code(cell).replace("|", "\N{BROKEN BAR}") for cell in cells) + " |"


def _notice(text: str) -> str:
    return f"> {_code(text)}"


def _code(text: str, limit: int = _MAX_TEXT) -> str:
    line = printable(" ".join(text.split()))
    line = line[:limit] + "\N{HORIZONTAL ELLIPSIS}" * (len(line) > limit)
    fence = "`" * (max(map(len, re.findall("`+", line)), default=0) + 1)
    space = " " * ("`" in line)
    return line and f"{fence}{space}{line}{space}{fence}"
