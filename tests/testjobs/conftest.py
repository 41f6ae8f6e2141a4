import pytest

from tests.testjobs.suite import Suite


@pytest.fixture
def suite(aws, airflow, monkeypatch):
    return Suite(aws, airflow, monkeypatch)
