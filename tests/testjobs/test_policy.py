"""``next_step`` as a table. A job is a word for how it went."""

import pytest

from mlfleet.testjobs.history.store import Past
from mlfleet.testjobs.model import JobSummary, Order, Outcome, Result
from mlfleet.testjobs.run.policy import next_step
from tests.testjobs.samples import expectation, settings

JOBS = {
    "pass": ("passed", False),
    "fail": ("test failed", False),
    "lost": ("infrastructure failed", True),
    "starved": ("no capacity", True),
    "refused": ("infrastructure failed", False),
}


@pytest.mark.parametrize(
    ("retries", "jobs", "purposes", "verdict"),
    [
        (2, "pass", "first", "passed"),
        (0, "fail", "first", "test failed"),
        (1, "fail pass", "first retry", "passed on retry"),
        (2, "fail fail fail", "first retry retry", "test failed"),
        (0, "lost starved pass", "first first first", "passed"),
        (2, "lost lost starved", "first first first", "no capacity"),
        (2, "refused", "first", "infrastructure failed"),
        (1, "lost fail lost lost pass", "first first retry retry retry", "passed on retry"),
        (2, "fail starved starved starved", "first retry retry retry", "test failed"),
    ],
)
def test_a_test_gets_the_jobs_that_it_needs_and_no_more(retries, jobs, purposes, verdict):
    test, outcomes, orders = expectation(retries=retries), [], []
    for job in jobs.split():
        (order,) = next_step(test, outcomes, Past(), settings())
        orders.append(order)
        result = Result(test=test, verdict=JOBS[job][0], reason=job, completed=job == "pass")
        outcomes.append(Outcome(order=order, result=result, may_relaunch=JOBS[job][1]))
    result = next_step(test, outcomes, Past(), settings())
    assert [order.purpose.split()[0] for order in orders] == purposes.split()
    assert result.verdict + " on retry" * result.passed_on_retry == verdict
    assert len(result.notes) == len(outcomes) - 1


def test_a_retry_keeps_the_type_that_failed_and_avoids_its_hosts():
    test = expectation(retries=1, instance_type="ml.m5.large")
    job = JobSummary(job_name="a", status="Failed", instance_type="ml.c5.xlarge", hosts=["a", "b"])
    failed = Outcome(order=Order(), result=Result(test=test, verdict="test failed", reason="", jobs=[job]))
    (order,) = next_step(test, [failed], Past(), settings())
    assert (order.instance_type, order.avoid) == ("ml.c5.xlarge", (("a", "b"),))
