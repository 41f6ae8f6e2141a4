import pytest

from mlfleet.sandbox.dsort import DsortStandIn
from mlfleet.sandbox.sagemaker import SageMakerStandIn
from mlfleet.sandbox.simulator import Simulator
from tests.dsort.shards import seed
from tests.janitor.yard import Yard, hurry


@pytest.fixture
def yard(aws, connect, monkeypatch):
    hurry(monkeypatch)
    with SageMakerStandIn(aws) as sagemaker, DsortStandIn() as cluster, Simulator() as airflow:
        seed(cluster)
        connect(cluster.connections())
        yard = Yard(aws, sagemaker, cluster, airflow)
        yard.open_pool()
        yield yard
