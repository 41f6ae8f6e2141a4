import pytest
from tests.pool.scene import BUCKET, Jobs, Scene

from mlfleet.core import lease


@pytest.fixture
def jobs(monkeypatch):
    jobs = Jobs()
    monkeypatch.setattr(lease, "remote_jobs", lambda job: jobs)
    return jobs


@pytest.fixture
def scene(aws, jobs, airflow, monkeypatch):
    """A bucket with a pool of 4, reachable from Airflow and from a plain SDK."""
    aws.client("s3").create_bucket(Bucket=BUCKET)
    for name, value in (aws.environment() | {"MLFLEET_POOL_BUCKET": BUCKET}).items():
        monkeypatch.setenv(name, value)
    scene = Scene(aws, airflow, monkeypatch)
    scene.set_limit(4)
    return scene
