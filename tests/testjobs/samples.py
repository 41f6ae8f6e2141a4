"""Small valid inputs, for tests to change one thing in."""

from datetime import UTC, datetime, timedelta
from types import SimpleNamespace

from mlfleet.core.aws.account import Aws
from mlfleet.core.errors import FleetError
from mlfleet.core.identity import Owner
from mlfleet.core.reconcile.steps import Done, Fail
from mlfleet.testjobs.backends import backend_for
from mlfleet.testjobs.judge.metrics import MetricReader
from mlfleet.testjobs.judge.verdicts import judge
from mlfleet.testjobs.model import Expectation, RunSettings

OWNER = Owner(deployment="tests", dag_id="training_tests", task_id="plan", run_id="manual__2026-01-01T00:00:00+00:00")
DONE = {"kind": "done"}
NOON = datetime(2025, 1, 1, 12, tzinfo=UTC)


def matrix(*tests, **changes):
    return {
        "role": "arn:aws:iam::123456789012:role/training",
        "pool_bucket": "pools",
        "artifacts": "s3://artifacts/runs",
        "reshard": {"spec": "dsort/shuffle.yaml", "output": "s3://data/shards"},
        "defaults": {"owner": "platform", "image": "image", "instance_type": "ml.m5.large"},
        "tests": list(tests) or [{"name": "one"}],
    } | changes


def expectation(name="one", **changes):
    fields = {"owner": "platform", "thresholds": {"accuracy": {"min": 0.9}}, "folder": f"s3://artifacts/{name}/"}
    return Expectation(name=name, **fields | changes)


def at(seconds):
    return (NOON + timedelta(seconds=seconds)).isoformat()


def training(**changes):
    return {
        "job_name": "one-0",
        "status": "Completed",
        "instance_type": "ml.m5.large",
        "instances": 2,
        "created_at": at(10),
        "started_at": at(20),
        "ended_at": at(100),
        "billable_seconds": 180,
        "metrics": {"accuracy": 0.95},
    } | changes


def failure(kind, message="it broke", **details):
    return {"kind": kind, "message": message, "retryable": False, "details": details}


def judged(test, outcome=DONE, job=None, cases=()):
    """Judge a SageMaker job whose log gave its ``metrics``."""
    job = training() if job is None else job
    reader = MetricReader(test.thresholds)
    reader.read("rank 0", [f"{name}={value}" for name, value in job.get("metrics", {}).items()])
    step = Done("", job) if outcome == DONE else Fail(FleetError.from_json(outcome | {"details": job}))
    goal = SimpleNamespace(memory=SimpleNamespace(started_at=None, earlier=job.get("earlier_attempts", ())))
    return judge(test, backend_for("sagemaker", Aws()).ending(goal, step), reader.measurements(), cases)


def settings(**changes):
    fields = {"folder": "s3://artifacts/runs/run/", "artifacts": "s3://artifacts/runs", "started_at": NOON}
    return RunSettings(**fields | {"record": True} | changes)
