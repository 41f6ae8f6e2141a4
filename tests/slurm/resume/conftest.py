import pytest

from mlfleet.sandbox.compute import ComputeStandIn
from mlfleet.sandbox.slurmrestd import Slurmrestd
from mlfleet.slurm.resume import handback
from tests.slurm.resume.rig import NODES, Rig, cluster_file
from tests.slurm.sync_lab import inherit


@pytest.fixture
def gce(connect):
    with ComputeStandIn() as stand_in:
        connect(stand_in.connections())
        stand_in.add_template("gpu", "a2-highgpu-1g")
        stand_in.seed(cluster_file())
        yield stand_in
    assert stand_in.violations == [], "a request does not fit Google's discovery documents"


@pytest.fixture
def slurmrestd(connect):
    with Slurmrestd(NODES) as stand_in:
        connect(stand_in.connections())
        yield stand_in


@pytest.fixture
def rig(gce, slurmrestd, airflow, monkeypatch):
    # The stand-in powers a node down only when a test advances it, so there is nothing to wait for.
    monkeypatch.setattr(handback, "_POWER_DOWN_LOOKS", (0, 0, 0))
    inherit(airflow)
    return Rig(gce, slurmrestd, airflow)


@pytest.fixture
def anywhere(rig, deferrable):
    """The rig, once on a worker and once deferred."""
    rig.deferrable = deferrable
    return rig
