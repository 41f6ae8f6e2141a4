"""How a test went. Everything here is pure."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from datetime import datetime
from enum import StrEnum
from typing import Any

from pydantic import BaseModel

from mlfleet.testjobs.matrix import Threshold

_LISTED_CASES = 20
#: The causes of a failed job that are the test's own doing. ``TrainingJobOperator`` does not retry these.
_OWN_CAUSES = ("workload", "max_runtime", "timeout", "rule", "request")


class Verdict(StrEnum):
    PASSED = "passed"
    TEST_FAILED = "test failed"
    INFRASTRUCTURE_FAILED = "infrastructure failed"
    NO_CAPACITY = "no capacity"


class Expectation(BaseModel):
    """What the plan says of one test."""

    name: str
    owner: str = ""
    quarantine: bool = False
    instance_type: str = ""
    instances: int = 1
    thresholds: dict[str, Threshold] = {}
    junit: str | None = None
    #: The test's own folder in S3.
    folder: str = ""

    @property
    def junit_uri(self) -> str | None:
        """Where the verdict task keeps the script's report."""
        return f"{self.folder}junit.xml" if self.junit else None


class Job(BaseModel):
    """One SageMaker job of a test, as ``TrainingJobOperator`` reports it. A retry or a fallback adds another."""

    job_name: str
    status: str
    failure_reason: str | None = None
    instance_type: str | None = None
    instances: int | None = None
    #: Of all its instances together.
    billable_seconds: float = 0
    created_at: datetime | None = None
    started_at: datetime | None = None
    ended_at: datetime | None = None


class Case(BaseModel):
    """One case of a script's JUnit report."""

    name: str
    classname: str = ""
    #: passed, failure, error or skipped.
    status: str = "passed"
    message: str = ""
    seconds: float = 0

    @property
    def failed(self) -> bool:
        return self.status in ("failure", "error")


class Reading(BaseModel):
    """One metric against its threshold."""

    name: str
    value: float | None = None
    min: float | None = None
    max: float | None = None

    @property
    def problem(self) -> str | None:
        if self.value is None:
            return f"the job reported no number for {self.name}"
        if self.min is not None and self.value < self.min:
            return f"{self.name} is {self.value:.7g}, below {self.min:.7g}"
        if self.max is not None and self.value > self.max:
            return f"{self.name} is {self.value:.7g}, above {self.max:.7g}"
        return None


class Result(BaseModel):
    """A test's verdict and what it rests on. The ``verdict`` task returns it as JSON."""

    test: Expectation
    verdict: Verdict
    reason: str
    #: The run was marked or broke before the test could end. That fails the run even in quarantine: a run that
    #: is marked failed would otherwise end green.
    interrupted: bool = False
    readings: list[Reading] = []
    jobs: list[Job] = []
    queued_at: datetime | None = None
    #: Of its last try for a ticket, whether or not it got one.
    queue_seconds: float | None = None
    case_count: int = 0
    failed_case_count: int = 0
    failed_cases: list[Case] = []
    junit_uri: str | None = None

    @property
    def fails_the_run(self) -> bool:
        return self.interrupted or (self.verdict is not Verdict.PASSED and not self.test.quarantine)

    @property
    def instance_hours(self) -> float:
        return sum(job.billable_seconds for job in self.jobs) / 3600


def judge(
    test: Expectation, outcome: Mapping[str, Any] | None, training: Mapping[str, Any], cases: Sequence[Case] | str
) -> Result:
    """Judge a test whose training task has ended.

    :param outcome: that task's ``outcome`` XCom; None if it was marked or its worker died.
    :param training: its result, or the details of its failure.
    :param cases: the script's JUnit cases, or why they could not be had.
    """
    completed = outcome is not None and outcome["kind"] == "done" and training.get("status") == "Completed"
    metrics = training.get("metrics") or {}
    readings = [
        Reading(name=name, value=_finite(metrics.get(name)), min=limits.min, max=limits.max)
        for name, limits in test.thresholds.items()
        if completed or name in metrics
    ]
    failed = [] if isinstance(cases, str) else [case for case in cases if case.failed]
    verdict, reason = _judge_completed(readings, cases, failed) if completed else _judge_unfinished(outcome, training)
    attempts = [*training.get("earlier_attempts", ()), training]
    return Result(
        test=test,
        verdict=verdict,
        reason=reason,
        readings=readings,
        jobs=[Job.model_validate(attempt) for attempt in attempts if attempt.get("status")],
        case_count=0 if isinstance(cases, str) else len(cases),
        failed_case_count=len(failed),
        failed_cases=failed[:_LISTED_CASES],
    )


def _finite(value: float | None) -> float | None:
    # NaN is neither below a minimum nor above a maximum, so it would pass.
    return value if value is not None and math.isfinite(value) else None


def _judge_completed(readings: list[Reading], cases: Sequence[Case] | str, failed: list[Case]) -> tuple[Verdict, str]:
    problems = [problem for reading in readings if (problem := reading.problem)]
    if isinstance(cases, str):
        problems.append(cases)
    elif failed:
        problems.append(f"{len(failed)} of {len(cases)} cases failed")
    return (Verdict.TEST_FAILED, "; ".join(problems)) if problems else (Verdict.PASSED, "")


def _judge_unfinished(outcome: Mapping[str, Any] | None, training: Mapping[str, Any]) -> tuple[Verdict, str]:
    if outcome is None or "message" not in outcome:
        return Verdict.INFRASTRUCTURE_FAILED, "its train task was marked, or lost its worker, before the job had ended"
    if outcome["kind"] == "no_capacity" or training.get("cause") in ("capacity", "quota", "ticket"):
        return Verdict.NO_CAPACITY, outcome["message"]
    own = training.get("cause") in _OWN_CAUSES
    return Verdict.TEST_FAILED if own else Verdict.INFRASTRUCTURE_FAILED, outcome["message"]


def derive(test: Expectation, states: Mapping[str, str | None], outcomes: Mapping[str, Any]) -> Result:
    """Give a verdict to a test whose ``verdict`` task gave none. It is never "passed".

    :param states: the states of its ``reshard``, ``ticket``, ``train`` and ``verdict`` tasks, in that order.
    :param outcomes: their ``outcome`` XComs.
    """
    for stage, state in states.items():
        outcome = outcomes.get(stage) or {}
        if state == "failed" and "message" in outcome:
            verdict = Verdict.NO_CAPACITY if outcome["kind"] == "no_capacity" else Verdict.INFRASTRUCTURE_FAILED
            reason = f"its {stage} task failed: {outcome['message']}"
            interrupted = stage == "reshard" or states["verdict"] == "skipped"
            return Result(test=test, verdict=verdict, reason=reason, interrupted=interrupted)
    reason = "it was cut short: the run or one of its tasks was marked, or a worker died"
    return Result(test=test, verdict=Verdict.INFRASTRUCTURE_FAILED, reason=reason, interrupted=True)
