import math

import pytest

from mlfleet.testjobs.judge.verdicts import without_verdict
from mlfleet.testjobs.model import JUnitCase, Verdict
from tests.testjobs.samples import DONE, expectation, failure, judged, training

PASSED, FAILED, REGRESSED, BROKEN, NO_ROOM, STOPPED, _ = Verdict


@pytest.mark.parametrize(
    ("metrics", "cases", "verdict", "reason"),
    [
        ({"accuracy": 0.9, "loss": 1}, [JUnitCase(name="a"), JUnitCase(name="b", status="skipped")], PASSED, ""),
        ({"accuracy": 0.89, "loss": 1}, [], FAILED, "accuracy is 0.89, below 0.9"),
        ({"accuracy": 0, "loss": 2}, [], FAILED, "accuracy is 0, below 0.9; loss is 2, above 1"),
        ({"accuracy": 1}, [], FAILED, "the job reported no number for loss; the log has 'accuracy'"),
        ({"accuracy": 1, "loss": math.nan}, [], FAILED, "the last loss in the log is 'nan', not a number ('loss=nan')"),
        ({"accuracy": 0.8999999999, "loss": 0}, [], FAILED, "accuracy is 0.8999999999, below 0.9"),
        (
            {"accuracy": 1, "loss": 0},
            [JUnitCase(name="a", status="skipped")],
            FAILED,
            "no case ran: 1 of 1 were skipped",
        ),
        (
            {"accuracy": 1, "loss": 0},
            [JUnitCase(name="a"), JUnitCase(name="b", status="error")],
            FAILED,
            "1 of 2 cases failed: b",
        ),
        ({"accuracy": 1, "loss": 0}, "no junit.xml", FAILED, "no junit.xml"),
    ],
)
def test_a_completed_job_is_judged_by_its_metrics_and_cases(metrics, cases, verdict, reason):
    test = expectation(thresholds={"accuracy": {"min": 0.9}, "loss": {"max": 1}})
    result = judged(test, DONE, training(metrics=metrics), cases)
    assert (result.verdict, result.reason) == (verdict, reason)


@pytest.mark.parametrize(
    ("kind", "cause", "verdict"),
    [
        ("work_failed", "workload", FAILED),
        ("work_failed", "max_runtime", FAILED),
        ("work_failed", "request", FAILED),
        ("timed_out", "timeout", NO_ROOM),
        ("work_failed", "infrastructure", BROKEN),
        ("work_failed", "stopped", BROKEN),
        ("work_failed", "lost", BROKEN),
        ("work_failed", "one that a later release adds", BROKEN),
        ("wrong_request", None, BROKEN),
        ("no_capacity", "capacity", NO_ROOM),
        ("wrong_request", "quota", NO_ROOM),
        ("no_capacity", None, NO_ROOM),
    ],
)
def test_good_metrics_never_pass_a_job_that_did_not_complete(kind, cause, verdict):
    result = judged(expectation(), failure(kind), training(status="Failed", cause=cause), [])
    assert (result.verdict, result.reason) == (verdict, "it broke")


def test_when_the_runner_exits_1_the_reason_starts_with_the_first_failed_cases():
    cases = [JUnitCase(name=name, status="failure") for name in "abcde"] + [JUnitCase(name="fine")]
    result = judged(expectation(), failure("work_failed"), training(status="Failed", cause="workload"), cases)
    assert result.reason == "5 of 6 cases failed: a, b, c and 2 more; it broke"


def test_instance_hours_count_every_attempt():
    earlier = [training(job_name="first", status="Failed", billable_seconds=3420)]
    result = judged(expectation(), DONE, training(earlier_attempts=earlier), [])
    assert [job.job_name for job in result.jobs] == ["first", "one-0"]
    assert result.instance_hours == 1


@pytest.mark.parametrize(
    ("state", "reshard", "own", "verdict", "fails_in_quarantine"),
    [
        ("failed", None, failure("cannot_see"), BROKEN, False),
        ("upstream_failed", failure("work_failed"), None, BROKEN, True),
        ("failed", None, failure("error", "Interrupted: the task is marked failed"), STOPPED, True),
        ("failed", None, None, STOPPED, True),
        ("skipped", None, None, STOPPED, True),
        ("success", None, None, STOPPED, True),
    ],
)
def test_a_missing_verdict_is_never_a_pass(state, reshard, own, verdict, fails_in_quarantine):
    result = without_verdict(expectation(), state, reshard=reshard, own=own)
    assert (result.verdict, result.fails_the_run) == (verdict, True)
    excused = without_verdict(expectation(quarantine=True), state, reshard=reshard, own=own)
    assert excused.fails_the_run is fails_in_quarantine
