"""A run's report as JSON, which the commands print and exit by. Everything here is pure."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from mlfleet.core.text import first_few
from mlfleet.testjobs.cause.model import Diagnosis
from mlfleet.testjobs.judge.baseline import regressions
from mlfleet.testjobs.model import Result, RunSettings, Verdict
from mlfleet.testjobs.publish import report

_NAMED_FAILURES = 10


@dataclass
class Report:
    settings: RunSettings
    results: list[Result]
    html_uri: str
    junit_uri: str = ""
    #: What went wrong with the history.
    problems: list[str] = field(default_factory=list)
    #: Whether its record is among those that feed the baselines.
    recorded: bool = False
    #: The texts that its task publishes, by their XComs' keys.
    files: dict[str, str] = field(default_factory=dict)

    @property
    def failure(self) -> str:
        """Why its task fails, if it does."""
        failing = [f"{each.test.name} ({each.verdict})" for each in self.results if each.fails_the_run]
        return f"The run fails on {first_few(failing, _NAMED_FAILURES)}"

    def as_json(self) -> dict[str, Any]:
        failing = [result for result in self.results if result.fails_the_run]
        judged = any(result.verdict.is_about_the_test and not _diagnosis(result).excused for result in failing)
        stopped = any(result.verdict is Verdict.STOPPED for result in failing)
        return {
            "html_uri": self.html_uri,
            "junit_uri": self.junit_uri,
            "passed": not failing,
            "status": "passed" if not failing else "failed" if judged and not stopped else "no verdict",
            "summary": report.summary(self.results),
            "matrix": self.settings.matrix,
            "variables": self.settings.variables,
            "cost": report.Spending.of(self.results).cost,
            "recorded": self.recorded,
            "history_problems": self.problems,
            "tests": [_brief(result) for result in self.results],
        }


def _diagnosis(result: Result) -> Diagnosis:
    return result.diagnosis or Diagnosis()


def _brief(result: Result) -> dict[str, Any]:
    said = {"verdict", "reason", "queue_seconds", "cost", "notes", "passed_on_retry", "steps"}
    return {
        **result.test.model_dump(include={"name", "owner", "quarantine", "image", "digest", "tags"}),
        **result.model_dump(include=said, mode="json"),
        **_diagnosis(result).model_dump(mode="json"),
        "cause": result.diagnosis and str(result.diagnosis.cause),
        "fails_the_run": result.fails_the_run,
        "metrics": {reading.name: reading.value for reading in result.readings},
        "regressions": regressions(result),
        "instance_hours": result.instance_hours,
    }
