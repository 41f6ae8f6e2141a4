import ssl
from functools import cache

import botocore.session
import pytest

from mlfleet.core.registry import systems
from tests.pool.scene import BUCKET, Jobs, Scene

_one_loader = cache(botocore.session.create_loader)


@pytest.fixture(autouse=True)
def cheap_clients(monkeypatch):
    """Each simulated visit to a worker builds a client. Done in full, that would be most of the tests' time."""
    monkeypatch.setattr(botocore.session, "create_loader", _one_loader)
    # The stand-in speaks plain HTTP.
    monkeypatch.setattr(ssl.SSLContext, "load_verify_locations", lambda *_, **__: None)


@pytest.fixture
def jobs(monkeypatch):
    jobs = Jobs()
    monkeypatch.setattr(systems, "job_kind", lambda job: jobs)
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
