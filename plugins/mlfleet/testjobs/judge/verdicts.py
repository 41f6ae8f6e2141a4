"""How one job of a test went. Everything here is pure."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from mlfleet.core.text import first_few
from mlfleet.testjobs.judge.metrics import Measurement
from mlfleet.testjobs.matrix.fields import Threshold
from mlfleet.testjobs.model import Expectation, JobEnding, JUnitCase, MetricReading, Result, Verdict

_LISTED_CASES = 20
_CASES_IN_A_REASON = 3


def judge(
    test: Expectation, ending: JobEnding, metrics: Mapping[str, Measurement], cases: Sequence[JUnitCase] | str
) -> Result:
    """Judge a job that has ended.

    :param metrics: what the job's log and results files gave.
    :param cases: the script's JUnit cases, or why they could not be had.
    """
    metrics = {**metrics, **{name: Measurement(value, unit="s") for name, value in ending.measured.items()}}
    readings = [
        _reading(name, limits, measured)
        for name, limits in test.thresholds.items()
        if (measured := metrics.get(name, Measurement(found=False))).found or not ending.failure
    ]
    listed = [] if isinstance(cases, str) else cases
    failed = [case for case in listed if case.failed]
    if ending.failure:
        # A test runner that exits 1 has already said what matters in its report.
        verdict = ending.failure
        problems = [_failed_cases(listed), ending.message] if verdict is Verdict.TEST_FAILED else [ending.message]
    else:
        problems = [reading.problem for reading in readings]
        problems.append(cases if isinstance(cases, str) else _failed_cases(cases) or _nothing_ran(cases))
        verdict = Verdict.TEST_FAILED if any(problems) else Verdict.PASSED
    return Result(
        test=test,
        verdict=verdict,
        reason="; ".join(filter(None, problems)),
        completed=not ending.failure,
        readings=readings,
        jobs=ending.jobs,
        model_uri=ending.jobs[-1].model_uri if ending.jobs else None,
        log_tail=ending.log_tail,
        queued_at=ending.queued_at,
        queue_seconds=ending.queue_seconds,
        case_count=len(listed),
        failed_case_count=len(failed),
        skipped_case_count=sum(case.status == "skipped" for case in listed),
        failed_cases=failed[:_LISTED_CASES],
    )


def _reading(name: str, limits: Threshold, measured: Measurement) -> MetricReading:
    return MetricReading(
        name=name,
        value=measured.value,
        rank=measured.rank,
        advice=measured.advice,
        min=limits.min,
        max=limits.max,
        unreadable=measured.problem,
        unit=None if measured.value is None else measured.unit,
        resolution=measured.resolution,
        sketch=measured.sketch,
    )


def _failed_cases(cases: Sequence[JUnitCase]) -> str | None:
    names = [case.name[:100] for case in cases if case.failed]
    return f"{len(names)} of {len(cases)} cases failed: {first_few(names, _CASES_IN_A_REASON)}" if names else None


def _nothing_ran(cases: Sequence[JUnitCase]) -> str | None:
    if cases and all(case.status == "skipped" for case in cases):
        why = cases[0].message.partition("\n")[0][:200]
        return f"no case ran: {len(cases)} of {len(cases)} were skipped" + (f" ({why})" if why else "")
    return None


def without_verdict(
    test: Expectation, state: str | None, *, reshard: Mapping[str, Any] | None, own: Mapping[str, Any] | None
) -> Result:
    """Give a verdict to a test whose task gave none. It is never "passed".

    :param state: the task's.
    :param reshard: the ``outcome`` XCom of the reshard, if that failed; ``own`` is that of the test's task.
    """
    if reshard:
        reason = f"its reshard task failed: {reshard['message']}"
        return Result(test=test, verdict=Verdict.INFRASTRUCTURE_FAILED, reason=reason, interrupted=True)
    if own and not own["message"].startswith("Interrupted"):
        return Result(test=test, verdict=Verdict.INFRASTRUCTURE_FAILED, reason=f"its task failed: {own['message']}")
    # Marking a run skips each of its tasks that has not started, and fails the others.
    cause = "the run was stopped" if state == "skipped" else "its task or the run was marked, or its worker died,"
    return Result(test=test, verdict=Verdict.STOPPED, reason=f"{cause} before this test had ended", interrupted=True)


def blocked(test: Expectation, needed: Verdict | None) -> Result:
    """Return the verdict of a test that gets no model. ``needed`` is the needed test's, if it has one."""
    reason = f"it needs {test.needs}, which " + (f"did not pass ({needed})" if needed else "has no verdict")
    if needed is Verdict.PASSED:
        reason = f"needs: {test.needs} passed but left no model; have its script save one in SM_MODEL_DIR"
    return Result(test=test, verdict=Verdict.BLOCKED, reason=reason)
