from datetime import timedelta

import pytest

from mlfleet.core.jobs.existing import ExistingJob
from mlfleet.dsort import DsortOperator
from mlfleet.dsort.operators import DEFAULT_TIMEOUT
from mlfleet.dsort.reshard import ReshardGoal
from mlfleet.sandbox.dsort import DsortStandIn
from mlfleet.sandbox.processes import wait_until
from tests.dsort.shards import SPEC, seed


@pytest.fixture
def cluster(connect):
    with DsortStandIn() as stand_in:
        seed(stand_in)
        connect(stand_in.connections())
        yield stand_in


@pytest.fixture
def short_settle(monkeypatch):
    monkeypatch.setattr(ReshardGoal, "settle_time", timedelta(seconds=0.1))
    monkeypatch.setattr(ExistingJob, "settle_time", timedelta(seconds=0.1))


@pytest.fixture
def pass_deadline(clock):
    """Put the default deadline in the past, so that no test races a short one on a busy machine."""
    return lambda: clock.advance(DEFAULT_TIMEOUT)


@pytest.fixture
def make(deferrable):
    """Return what the simulator builds a reshard task from."""
    defaults = {"task_id": "reshard", "spec": SPEC, "poll_interval": 0.03, "deferrable": deferrable}
    return lambda **options: lambda: DsortOperator(**defaults | options)


@pytest.fixture
def running(cluster, airflow, make, deferrable):
    """Start a task, and return it once it is waiting for its job, which the cluster holds."""

    def start(**options):
        cluster.hold = True
        task = airflow.task(make(**options)).start()
        wait_until(lambda: " is " in task.xcom.get("status", "") or task.error, "the job to run")
        return task.wait("deferred" if deferrable else "running")

    return start
