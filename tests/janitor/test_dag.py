from pathlib import Path

import pytest

from mlfleet.core.identity import Owner, OwnerTags
from mlfleet.sandbox.world import Sandbox

ROOT = Path(__file__).parents[2]


@pytest.mark.long
def test_the_shipped_dag_and_file_sweep_the_sandbox(airflow_home):
    run_id = "manual__deleted"
    with Sandbox(ROOT / "include", fleets=False, run_scripts=False) as sandbox:
        home = airflow_home(sandbox.connections())
        home.cli("variables", "set", f"mlfleet.installation.{'a' * 12}", "of the Airflow that this one replaces")
        for installation in ("a" * 12, "b" * 12):
            owner = Owner(
                deployment="sandbox", installation=installation, dag_id="train_once", task_id="train", run_id=run_id
            )
            sandbox.sagemaker.add_job(installation, tags=OwnerTags(owner=owner).to_tags())
        sandbox.sagemaker.stop_script = sandbox.sagemaker.stop_script[1:]
        arguments = ("--dagfile-path", str(ROOT / "dags/fleet_janitor.py"), "--conf", '{"grace": 0}')
        done = home.cli("dags", "test", "fleet_janitor", *arguments)
        assert "its task no longer exists" in done.stdout
        assert sandbox.sagemaker.states() == ["Stopped", "InProgress"]
