"""Show a run of ``training_tests`` in a terminal or a CI log: what changes while it runs, and then its verdicts."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping, Sequence
from datetime import datetime, timedelta
from itertools import takewhile
from typing import Any

from rich.console import Console
from rich.table import Table
from rich.text import Text

from mlfleet.cli.airflow_api import DagRun
from mlfleet.core.clock import monotonic

#: An XCom is stamped before it is committed, and by the clock of whichever API server took it.
_LATE_WRITES = timedelta(seconds=30)
_CONTROL = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028\u2029]+")
#: The first character of GitHub's "::error::", which counts at a line's start, and of "##[error]" and the like of Azure
#: and TeamCity, which count anywhere.
_CI_COMMAND = re.compile(r"^\s*:(?=:)|#(?=#(?:vso|teamcity)?\[)")
_LOG_WIDTH = 200


class _Console(Console):
    def on_broken_pipe(self) -> None:
        # Rich would exit, and leave the run going with nobody to end it.
        self.quiet = True


class Progress:
    """A line for each change in a task's status. A look costs two listings, and up to two reads for each change."""

    def __init__(self, *, to_stderr: bool = False) -> None:
        self.console = _Console(markup=False, highlight=False, emoji=False, stderr=to_stderr)
        if not self.console.is_terminal:
            self.console.width = _LOG_WIDTH
        self._names: Sequence[str] = ()
        #: Why the plan refused the request, once it has. No job starts after that.
        self.refusal: str | None = None
        self._began = monotonic()
        self._said: dict[tuple[str, int], str] = {}
        self._read: dict[str, dict[tuple[str, int], datetime]] = {"status": {}, "outcome": {}}

    def say(self, who: str, what: str, style: str = "") -> None:
        elapsed = f"{monotonic() - self._began:4.0f} s  "
        line = Text.assemble((elapsed, "dim"), (f"{one_line(who):<22} ", "bold"), (one_line(what), style))
        self.console.print(line, soft_wrap=True)

    def look(self, run: DagRun) -> str | None:
        """Show what has changed. Return the run's state if it has ended."""
        state = run.state()
        for _, key, task_id, index in sorted([*self._changes(run, "status"), *self._changes(run, "outcome")]):
            value = run.xcom(task_id, key, index)
            text = (value or {}).get("message") if key == "outcome" else value
            if (task_id, key) == ("plan", "outcome") and text and value["kind"] == "wrong_request":
                self.refusal = None if value.get("retryable") else text
            if text and self._said.get((task_id, index)) != text:
                self._said[task_id, index] = text
                self.say(self._name(run, task_id, index), text, "yellow" * (key == "outcome"))
        return state if state in ("success", "failed") else None

    def conclude(self, result: Mapping[str, Any]) -> None:
        """Print the report's verdicts, and the reason for each that is not a plain pass."""
        table = Table("Test", "Verdict", "Queued", "Metrics", box=None, pad_edge=False)
        table.columns[0].overflow = "fold"
        remarks = []
        for test in result["tests"]:
            name, passed = one_line(test["name"]), test["verdict"] == "passed"
            colour = "green" if passed else "red" if test["fails_the_run"] else "yellow"
            verdict = test["verdict"] + " on retry" * bool(test.get("passed_on_retry"))
            queued = "" if test["queue_seconds"] is None else str(timedelta(seconds=round(test["queue_seconds"])))
            cells = (Text(name), Text(verdict + " (quarantine)" * test["quarantine"], colour), Text(queued))
            table.add_row(*cells, Text(one_line(metrics_of(test))))
            said = [test["reason"]] * (not passed) + test.get("notes", [])
            remarks += [Text.assemble((f"{name}: ", colour), one_line(each)) for each in said]
        self.console.print("", table, "", sep="\n")
        self.console.print(*remarks, one_line(result["summary"]), sep="\n", soft_wrap=True)

    def _changes(self, run: DagRun, key: str) -> Iterator[tuple[datetime, str, str, int]]:
        read = self._read[key]
        newest = max(read.values(), default=None)
        stamped = ((datetime.fromisoformat(entry["timestamp"]), entry) for entry in run.xcoms(key))
        for at, entry in takewhile(lambda each: not newest or each[0] > newest - _LATE_WRITES, stamped):
            if read.get(task := (entry["task_id"], entry["map_index"])) != at:
                read[task] = at
                yield at, key, *task

    def _name(self, run: DagRun, task_id: str, index: int) -> str:
        if index >= len(self._names):
            self._names = run.xcom("plan", "names") or ()
        return self._names[index] if 0 <= index < len(self._names) else task_id


def metrics_of(test: Mapping[str, Any]) -> str:
    return ", ".join(f"{name} {'none' if value is None else f'{value:.6g}'}" for name, value in test["metrics"].items())


def one_line(text: str) -> str:
    """Return text from a matrix, a job or Airflow as a line that steers neither a terminal nor a CI service."""
    return _CI_COMMAND.sub(r"\g<0> ", _CONTROL.sub(" ", text))
