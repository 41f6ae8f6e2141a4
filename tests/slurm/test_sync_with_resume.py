"""Resume, suspend and sync together: what one makes, the others must recognise."""

import json
import sqlite3
from contextlib import closing

import pytest
from airflow.sdk.execution_time.secrets.execution_api import ExecutionAPISecretsBackend

from mlfleet.core.clients.shared import run_sync
from mlfleet.core.errors import TryAgain
from mlfleet.sandbox.processes import wait_until
from mlfleet.slurm import ResumeNodesOperator
from mlfleet.slurm.claims import node_claims
from tests.slurm.sync_lab import OFF, open_lab, simulated_lab

NODES = "lab-big-gpu-[0-1],lab-cpu-0,lab-flex-[0-1],lab-kept-0,lab-pod-[0-1]"


@pytest.fixture
def lab(connect):
    with simulated_lab(connect) as lab:
        yield lab


def resume(lab, nodes, data):
    arguments = {"nodes": nodes, "resume_data": data, "cluster": lab.cluster, "poll_interval": 0.05}
    return lab.airflow.task(lambda: ResumeNodesOperator(task_id="resume", **arguments))


def test_a_lost_resume_is_made_up_for_and_its_machines_are_all_suspended(lab):
    job = lab.slurm.submit(NODES)
    lost = lab.sync(grace=0).run()
    assert resume(lab, lost["resume"], lost["resume_data"]).run()["started"] == NODES
    lab.slurm.register(NODES)
    quiet = lab.sync().run()
    assert (quiet["changes"], quiet["resume"], quiet["unknown"]) == ([], "", "")
    lab.slurm.finish(job)
    lab.slurm.set_state(NODES, OFF)
    lab.suspend(NODES).run()
    assert (lab.gce.vms(), lab.gce.groups(), list(lab.gce.tpus())) == ({}, {}, ["lab-kept-0"])


def test_sync_leaves_a_live_resume_alone_until_its_task_ends(lab):
    lab.gce.hold = True
    lab.slurm.power_up("lab-flex-0")
    task = resume(lab, "lab-flex-0", None).start()
    wait_until(lab.gce.groups, "the group, still without its request", 30)
    assert lab.sync(grace=0).run()["resume"] == ""
    task.crash()
    task.state = "failed"
    assert lab.sync(grace=0).run()["resume"] == "lab-flex-0"


@pytest.mark.long
def test_the_sync_dag_hands_a_lost_resume_on_even_when_part_of_the_pass_fails(airflow_home, tmp_path):
    with open_lab() as lab:
        lab.cluster["nodeset"]["big-gpu"]["future_reservation"] = "missing"
        (path := tmp_path / "cluster.json").write_text(json.dumps(lab.cluster))
        job = lab.slurm.submit("lab-cpu-[0-1]")
        home = airflow_home(lab.connections())
        done = home.cli(
            "dags", "test", "slurm_sync", "--conf", json.dumps({"cluster": str(path), "grace": 0}), check=False
        )
    assert done.returncode == 1, done.stdout[-3000:]
    with closing(sqlite3.connect(home.folder / "airflow.db")) as database:
        confs = database.execute("select conf from dag_run where dag_id = 'slurm_resume'").fetchall()
    assert len(confs) == 1, done.stdout[-6000:]
    conf = json.loads(confs[0][0])
    assert (conf["nodes"], conf["resume_data"]["jobs"][0]["job_id"]) == ("lab-cpu-[0-1]", job)


def test_a_claim_that_cannot_be_read_is_not_taken_for_no_claim(airflow, monkeypatch):
    airflow.variables["mlfleet.slurm.resume.lab.0123456789abcdef"] = "{}"
    assert run_sync(node_claims("lab").claimed()) == set()
    # This is what Airflow's backend returns when its API server answers with an error.
    monkeypatch.setattr(ExecutionAPISecretsBackend, "get_variable", lambda *_, **__: None)
    with pytest.raises(TryAgain, match="did not return it"):
        run_sync(node_claims("lab").claimed())
