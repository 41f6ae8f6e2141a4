"""The plan's count of jobs, against the longest experiment that ``next_step`` can be led into."""

import pytest

from mlfleet.testjobs.history import rule
from mlfleet.testjobs.history.store import Past
from mlfleet.testjobs.judge import baseline
from mlfleet.testjobs.matrix.model import load_matrix
from mlfleet.testjobs.model import MetricReading, Outcome, Result
from mlfleet.testjobs.run.estimate import most_jobs
from mlfleet.testjobs.run.policy import RELAUNCHES, next_step
from tests.testjobs.samples import expectation, matrix, settings


def undecided_for_as_long_as_it_may(trend, values, threshold, resolution):
    return rule.Comparison(status="suspect", value=1, values=values, baseline=2, open=len(values) < rule.MOST_JOBS)


def longest(test, outcomes):
    """Each order is lost as often as it may be, and then passes or crashes."""
    if isinstance(step := next_step(test, outcomes, Past(), settings()), Result):
        return len(outcomes)
    (order,), readings = step, [MetricReading(name=name, value=1) for name in test.thresholds]
    endings = [{"verdict": "passed", "completed": True, "readings": readings}, {"verdict": "test failed"}]
    if lost := order.relaunches < RELAUNCHES:
        endings = [{"verdict": "infrastructure failed"}]
    results = (Result(test=test, reason="", **ending) for ending in endings)
    return max(longest(test, [*outcomes, Outcome(order=order, result=each, may_relaunch=lost)]) for each in results)


@pytest.mark.parametrize(
    ("retries", "metrics", "spare"), [(0, {}, 0), (2, {}, 0), (2, {"speed": {"better": "higher"}}, 6)]
)
def test_no_test_has_more_jobs_than_the_plan_says(monkeypatch, retries, metrics, spare):
    monkeypatch.setattr(baseline, "compare", undecided_for_as_long_as_it_may)
    test = expectation(retries=retries, thresholds=metrics)
    counted = most_jobs(test, load_matrix(matrix({"name": "one"}))[0])
    assert 0 <= sum(counted.values()) - counted["controls"] - longest(test, []) <= spare
