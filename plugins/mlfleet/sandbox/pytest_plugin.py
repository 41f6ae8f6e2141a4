"""The ``mlfleet_sandbox`` fixture. pytest loads this in every project that has mlfleet installed: keep it light."""

from __future__ import annotations

import json
import shutil
import subprocess
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pytest

if TYPE_CHECKING:
    from mlfleet.sandbox.airflow_home import AirflowHome
    from mlfleet.sandbox.world import Sandbox


class SandboxRunner:
    """Run a project's DAGs against the stand-ins, in an Airflow of the test's own."""

    def __init__(self, sandbox: Sandbox, home: AirflowHome) -> None:
        self._sandbox = sandbox
        self._home = home

    def run_dag(self, dag_id: str, conf: Mapping[str, Any] | None = None) -> subprocess.CompletedProcess[str]:
        """Run ``airflow dags test``. The result's ``returncode`` is 0 on success, and its ``stdout`` is the log."""
        return self._home.cli("dags", "test", dag_id, "--conf", json.dumps(conf or {}), check=False)

    def run_task(
        self, dag_id: str, task_id: str, params: Mapping[str, Any] | None = None
    ) -> subprocess.CompletedProcess[str]:
        """Run ``airflow tasks test``, with the same kind of result."""
        return self._home.cli("tasks", "test", dag_id, task_id, "-t", json.dumps(params or {}), check=False)

    def client(self, service: str) -> Any:
        """Return a boto3 client of the sandbox's AWS, to put data in and to check what happened."""
        return self._sandbox.aws.client(service)


@pytest.fixture(scope="session")
def _mlfleet_database(tmp_path_factory: pytest.TempPathFactory) -> Path:
    from mlfleet.sandbox.airflow_home import AirflowHome

    folder = tmp_path_factory.mktemp("mlfleet-database")
    AirflowHome(folder, folder / "no-dags", {}).migrate()
    return folder


@pytest.fixture
def mlfleet_sandbox(
    request: pytest.FixtureRequest, tmp_path_factory: pytest.TempPathFactory, _mlfleet_database: Path
) -> Iterator[SandboxRunner]:
    """New stand-ins and a new Airflow, around the ``dags/`` and ``include/`` in pytest's root folder."""
    from mlfleet.sandbox.airflow_home import AirflowHome
    from mlfleet.sandbox.world import Sandbox

    root, folder = request.config.rootpath, tmp_path_factory.mktemp("mlfleet-airflow")
    if not (root / "dags").is_dir():
        pytest.fail(f"mlfleet_sandbox needs {root / 'dags'}; pass --rootdir with the folder that holds dags/", False)
    for file in _mlfleet_database.glob("airflow.db*"):
        shutil.copy(file, folder)
    with Sandbox(root / "include") as sandbox:
        settings = {"AIRFLOW__CORE__PLUGINS_FOLDER": str(root / "plugins")}
        yield SandboxRunner(sandbox, AirflowHome(folder, root / "dags", sandbox.connections(), env=settings))
