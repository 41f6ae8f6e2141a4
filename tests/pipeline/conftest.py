import json
from pathlib import Path

import pytest
import yaml

from mlfleet.core.aws.account import Aws
from mlfleet.core.clients.shared import run_sync
from mlfleet.pool.inventory import list_pools
from mlfleet.sandbox.world import Sandbox

ROOT = Path(__file__).parents[2]


@pytest.fixture
def sandbox(connect):
    with Sandbox(ROOT / "include", fleets=False) as sandbox:
        connect(sandbox.connections())
        yield sandbox


@pytest.fixture
def held(sandbox):
    """Return the tickets that hold instances or wait for them."""

    def held():
        pools = run_sync(list_pools(Aws(), sandbox.pool_bucket))
        assert pools
        return [ticket for pool in pools for ticket in pool.holders + pool.waiting]

    return held


@pytest.fixture
def matrix_with(tmp_path):
    """Write the shipped matrix with other tests, and return the run's conf."""

    def write(*tests):
        path = tmp_path / f"{tests[0]['name']}.json"
        shipped = yaml.safe_load((ROOT / "include" / "training_tests.yaml").read_text())
        path.write_text(json.dumps(shipped | {"tests": tests}))
        return {"matrix": str(path)}

    return write


@pytest.fixture
def dags(tmp_path):
    """A DAGs folder with only the pipeline, so that nothing else is parsed."""
    (folder := tmp_path / "dags").mkdir()
    (folder / "training_tests.py").write_text((ROOT / "dags" / "training_tests.py").read_text())
    return folder


@pytest.fixture
def settings():
    return {
        "AIRFLOW__MLFLEET__INCLUDE_FOLDER": str(ROOT / "include"),
        "AIRFLOW__CORE__DEFAULT_TASK_RETRY_DELAY": "0",
    }
