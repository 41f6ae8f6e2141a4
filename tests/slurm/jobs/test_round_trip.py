"""``training_tests`` on a live Airflow and a real Slurm whose nodes are powered down. Two runs go side by side."""

import json
import shutil
import subprocess
import sys

import pytest

from mlfleet.cli import main
from mlfleet.sandbox import private_slurm
from mlfleet.sandbox.elastic_slurm import POWER_DAGS, ElasticSlurm
from mlfleet.sandbox.processes import wait_until
from mlfleet.sandbox.world import Sandbox
from tests.programs import ROOT
from tests.slurm.controller.lab import require_slurm

GPU_ZONE = "us-central1-b"
CPU_NODES = {"lab-cpu-0", "lab-cpu-1"}


def write_matrix(path, **test):
    digits = {
        "name": "digits",
        "owner": "platform",
        "runs_on": "slurm",
        "script": "digits/train.py",
        "junit": "junit.xml",
        "metrics": {"accuracy": {"min": 0.9}},
        "hyperparameters": {"shuffle": True},
        "channels": {"train": "s3://mlfleet-data/digits/"},
    }
    path.write_text(
        json.dumps({"artifacts": "s3://mlfleet-artifacts/runs", "poll_interval": 1, "tests": [digits | test]})
    )
    return {"matrix": str(path)}


@pytest.mark.live
@pytest.mark.long
def test_a_test_powers_up_its_nodes_is_judged_and_leaves_none_and_a_stockout_is_no_capacity(tmp_path, live_airflow):
    require_slurm()
    (dags := tmp_path / "dags").mkdir()
    for dag_id in POWER_DAGS:
        shutil.copy(ROOT / f"dags/{dag_id}.py", dags)
    shutil.copy(ROOT / "dags/training_tests.py", dags)
    env = {"AIRFLOW__MLFLEET__INCLUDE_FOLDER": str(ROOT / "include"), "AIRFLOW__SCHEDULER__USE_JOB_SCHEDULE": "false"}
    with (
        Sandbox(ROOT / "include", fleets=False, run_scripts=False) as sandbox,
        ElasticSlurm({"cpu": "us-central1-a", "gpu": GPU_ZONE}, idle_seconds=3) as site,
        live_airflow(sandbox.connections() | site.connections(), dags, env) as airflow,
    ):
        site.compute.capacity[GPU_ZONE] = 0
        site.serve(airflow)
        on_cpus = write_matrix(tmp_path / "a.json", instances=2, slurm={"options": {"nodelist": "lab-cpu-[0-1]"}})
        on_gpu = write_matrix(tmp_path / "b.json", slurm={"options": {"nodelist": "lab-gpu-0", "no-requeue": True}})
        good, stocked_out = (airflow.trigger("training_tests", conf) for conf in (on_cpus, on_gpu))

        # A relaunch would only meet the same stockout, so the run is ended in the pause before it.
        status = f"{stocked_out.path}/taskInstances/test.train/xcomEntries/status?map_index=0"
        wait_until(lambda: "relaunched" in airflow.http.get(f"/api/v2{status}").text, "the first job to fail", 600, 1)
        stocked_out.wait_for("test.train", "deferred", map_index=0)
        stocked_out.mark("failed")
        assert stocked_out.wait() == "failed"
        [test] = stocked_out.xcom("report")["tests"]
        assert [step["verdict"] for step in test["steps"]] == ["no capacity", "stopped"]
        assert "ZONE_RESOURCE_POOL_EXHAUSTED" in stocked_out.xcom("report", "html")

        assert good.wait() == "success", good.xcom("report")
        [test] = good.xcom("report")["tests"]
        assert (test["verdict"], test["metrics"]["accuracy"] > 0.9) == ("passed", True)
        assert good.xcom("test.train", map_index=0)["jobs"][0]["hosts"] == sorted(CPU_NODES)
        assert sorted(site.compute.created) == sorted(CPU_NODES)
        wait_until(lambda: not site.compute.vms(), "the VMs to be deleted", 300, 0.5)
        for node in CPU_NODES:
            site.slurm.wait_for(node, "IDLE", "POWERED_DOWN")
        assert (site.compute.violations, site.slurm.run("squeue", "--noheader")) == ([], "")


@pytest.mark.live
@pytest.mark.long
def test_the_demo_runs_the_digits_on_a_private_slurm(tmp_path, machine_to_myself):
    require_slurm()
    with machine_to_myself():
        command = [sys.executable, "-m", "mlfleet", "demo", "--slurm", "linear"]
        done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    for words in ("Started the VM of lab-cpu-", "VMs left running: 0", "1 passed"):
        assert words in done.stdout


def test_a_build_with_no_munge_is_turned_down(tmp_path, monkeypatch):
    (tmp_path / "lib/slurm").mkdir(parents=True)
    monkeypatch.setattr(private_slurm, "find", lambda program: str(tmp_path / "bin" / program))
    assert "built without munge or JSON" in private_slurm.why_not()


def test_without_slurm_the_demo_says_what_to_install(monkeypatch, capsys):
    monkeypatch.setattr(private_slurm, "find", lambda program: None)
    assert main(["demo", "--slurm"]) == 1
    assert "apt-get install slurmctld slurmd slurm-client munge" in capsys.readouterr().err
