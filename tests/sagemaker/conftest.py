import time
from datetime import timedelta

import pytest

from mlfleet.sagemaker import TrainingJobOperator, hook
from mlfleet.sagemaker.api import TRAINING
from mlfleet.sagemaker.existing import StopTrainingJob
from mlfleet.sagemaker.training import TrainingGoal
from mlfleet.sandbox.sagemaker import SageMakerStandIn
from tests.sagemaker.samples import config, shows


@pytest.fixture
def sagemaker(aws, monkeypatch):
    """The stand-in, with our pacing and settling times cut so that tests do not sit them out."""
    budgets = [f"sagemaker.{name}" for name in (*hook.RATES, *hook.SIDE_RATES)]
    budgets += ["logs.DescribeLogStreams", "logs.GetLogEvents"]
    monkeypatch.setenv("AIRFLOW__MLFLEET__RATE_LIMITS", " ".join(f"{name}=1000" for name in budgets))
    monkeypatch.setattr(TrainingGoal, "settle_time", timedelta(seconds=0.3))
    monkeypatch.setattr(StopTrainingJob, "settle_time", timedelta(seconds=0))
    with SageMakerStandIn(aws) as stand_in:
        yield stand_in


@pytest.fixture
def write_log(aws):
    logs = aws.client("logs")
    logs.create_log_group(logGroupName=TRAINING.log_group)
    streams = set()

    def write(stream, *lines):
        where = {"logGroupName": TRAINING.log_group, "logStreamName": stream}
        if stream not in streams:
            streams.add(stream)
            logs.create_log_stream(**where)
        now = int(time.time() * 1000)
        logs.put_log_events(**where, logEvents=[{"timestamp": now, "message": line} for line in lines])

    return write


@pytest.fixture
def make(deferrable):
    def make(**options):
        options = {"config": config(), "poll_interval": 0.05, "print_log": False, "deferrable": deferrable} | options
        return lambda: TrainingJobOperator(task_id="train", **options)

    return make


@pytest.fixture
def running(sagemaker, airflow, make, deferrable):
    """Start a task, and return it with its job's name once the job is training."""

    def start(**options):
        task = airflow.task(make(**options)).start()
        shows(task, "InProgress: Training")
        return task.wait("deferred" if deferrable else "running"), list(sagemaker.jobs)[-1]

    return start


@pytest.fixture
def pass_deadline(clock):
    """Move past a ten-minute deadline, so that no test races a short one on a busy machine."""
    return lambda: clock.advance(601)
