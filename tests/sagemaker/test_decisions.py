from datetime import UTC, datetime, timedelta

import pytest

from mlfleet.core.identity import Owner
from mlfleet.core.jobs.goal import Sighting
from mlfleet.core.reconcile.goal import Terms
from mlfleet.core.reconcile.steps import Done, Fail, Remember, Wait
from mlfleet.sagemaker.hook import QuotaFull
from mlfleet.sagemaker.model import SageMakerJob, instances_of
from mlfleet.sagemaker.state import SageMakerMemory
from mlfleet.sagemaker.training import TrainingGoal

START = datetime(2026, 1, 1, tzinfo=UTC)
DEADLINE = START + timedelta(hours=1)
PENDING_RULE = [{"RuleConfigurationName": "r", "RuleEvaluationStatus": "InProgress"}]


def decide(status, secondary="", description=None, *, now=START, **options):
    owner = Owner(deployment="d", dag_id="dag", task_id="train", run_id="run")
    goal = TrainingGoal(
        terms=Terms(owner=owner, started_at=START, deadline=DEADLINE),
        request_hash="hash",
        memory=SageMakerMemory(name="job", reserved=True, started_at=START, created_at=START),
        **options,
    )
    job = SageMakerJob("job", "arn", START, status, secondary, description or {})
    return goal.decide(Sighting(job.state, job.progress, job, "hash"), now)


@pytest.mark.parametrize(
    ("status", "secondary", "reason", "kind", "cause", "always_retried"),
    [
        ("Failed", "Failed", "AlgorithmError: exit 1", "work_failed", "workload", False),
        ("Failed", "Failed", "ClientError: Data download failed", "work_failed", "request", False),
        ("Failed", "Failed", "InternalServerError: try again", "work_failed", "infrastructure", True),
        ("Failed", "Failed", "", "work_failed", "infrastructure", True),
        ("Failed", "Failed", "CapacityError: none", "no_capacity", "capacity", True),
        ("Failed", "Failed", "AlgorithmError: saw CapacityError: none", "work_failed", "workload", False),
        ("Stopped", "Stopped", "", "work_failed", "stopped", False),
        ("Stopped", "MaxRuntimeExceeded", "", "work_failed", "max_runtime", False),
        ("Stopped", "MaxWaitTimeExceeded", "", "no_capacity", "capacity", True),
        ("Deleting", "Completed", "", "work_failed", "lost", True),
    ],
)
def test_endings_are_sorted_by_cause(status, secondary, reason, kind, cause, always_retried):
    ending = (status, secondary, {"FailureReason": reason})
    error = decide(*ending).error
    assert (error.kind, error.details["cause"], error.retryable) == (kind, cause, True)
    assert decide(*ending, retry_failed_workload=False).error.retryable == always_retried
    assert isinstance(decide(*ending, fallback_types=["ml.g5.xlarge"]), Remember) == (cause == "capacity")


def test_a_stockout_that_is_seen_after_the_deadline_stays_a_stockout():
    ending = {"FailureReason": "CapacityError: none"}
    step = decide("Failed", "Failed", ending, now=DEADLINE, fallback_types=["ml.g5.xlarge"])
    assert (type(step), step.error.details["cause"]) == (Fail, "capacity")


def test_a_job_stopped_after_the_deadline_has_timed_out_whoever_sent_the_stop():
    times = {"TrainingStartTime": START, "TrainingEndTime": DEADLINE}
    error = decide("Stopped", "Stopped", times, now=DEADLINE).error
    assert (error.kind, error.details["cause"], error.details["billable_seconds"]) == ("timed_out", "timeout", 3600)


@pytest.mark.parametrize(
    ("description", "options", "step"),
    [
        ({"DebugRuleEvaluationStatuses": PENDING_RULE}, {}, Wait),
        ({"ProfilerRuleEvaluationStatuses": PENDING_RULE}, {}, Wait),
        ({"ProfilerRuleEvaluationStatuses": PENDING_RULE, "ProfilingStatus": "Disabled"}, {}, Done),
        ({"DebugRuleEvaluationStatuses": PENDING_RULE}, {"wait_for_rules": False}, Done),
        ({"DebugRuleEvaluationStatuses": PENDING_RULE}, {"now": DEADLINE}, Done),
        ({"DebugRuleEvaluationStatuses": PENDING_RULE}, {"now": DEADLINE, "fail_on_rules": True}, Fail),
    ],
)
def test_a_completed_job_with_a_rule_still_running(description, options, step):
    assert isinstance(decide("Completed", "Completed", description, **{"wait_for_rules": True} | options), step)


@pytest.mark.parametrize(
    ("resources", "expected"),
    [
        ({"InstanceType": "a"}, ("a", 1)),
        ({"InstanceGroups": [{"InstanceType": "a", "InstanceCount": n} for n in (1, 2)]}, ("a", 3)),
        ({"InstanceGroups": [{"InstanceType": kind, "InstanceCount": 2} for kind in "ab"]}, (None, 4)),
        ({"InstancePreferences": [{"InstanceType": "a"}], "InstanceCount": 2}, (None, 2)),
        ({"SelectedInstanceType": "b", "InstanceCount": 2}, ("b", 2)),
    ],
)
def test_instances_are_counted_however_they_were_asked_for(resources, expected):
    assert instances_of({"ResourceConfig": resources}) == expected


def test_a_quota_message_that_cannot_be_read_means_wait():
    assert not QuotaFull("Resource limits for this account have been exceeded.").for_ever
