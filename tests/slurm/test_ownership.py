"""Staging has a copy of production's settings and cluster file, its own database and its own Slurm controller."""

import time
from contextlib import contextmanager

import pytest

from mlfleet.sandbox.simulator import Simulator
from mlfleet.sandbox.slurmrestd import Slurmrestd
from mlfleet.slurm import ResumeNodesOperator, hostlist
from tests.slurm.sync_lab import GOING, HOUR, OFF, REGION, UP, Lab, ago, simulated_lab

NODES = "lab-cpu-[0-1],lab-flex-0,lab-kept-0"
BUSY = "ALLOCATED+CLOUD"


@pytest.fixture
def lab(connect):
    with simulated_lab(connect) as lab:
        del lab.airflow.identity_variables["mlfleet.installation.cluster.lab.none"]
        yield lab


@pytest.fixture
def staging(lab, connect):
    @contextmanager
    def run(variables=()):
        nodes = "lab-cpu-[0-11],lab-big-gpu-[0-11],lab-flex-[0-11],lab-kept-[0-11],lab-pod-[0-11]"
        with Slurmrestd(nodes) as slurmrestd, Simulator(identity=None) as airflow:
            airflow.identity_variables.update(variables)
            (other := Lab(lab.gce, slurmrestd)).airflow = airflow
            connect(other.connections())
            yield other
        connect(lab.connections())

    return run


def resume(lab, nodes):
    lab.slurm.power_up(nodes)
    arguments = {"cluster": lab.cluster, "nodes": nodes, "requested_at": ago(0), "poll_interval": 0.05}
    return lab.airflow.task(lambda: ResumeNodesOperator(task_id="resume", **arguments)).start().wait()


def by_resume(lab):
    assert resume(lab, NODES).state == "success"
    lab.slurm.set_state(NODES, BUSY)


def by_toolkit(lab, **vm):
    lab.vms("lab-cpu-[0-1]", BUSY, **vm)
    lab.group("lab-flex-job-1", "lab-flex-0", BUSY)
    lab.tpu("lab-kept-0", BUSY)
    for name in hostlist.expand(NODES):
        lab.slurm.nodes[name].boot_time = time.time() - HOUR + 30


def by_the_last_release(lab):
    by_toolkit(lab, labels={"slurm_cluster_name": "lab", "mlfleet_resume": "0123456789abcdef"})


def running(lab):
    vms = [name for name, vm in lab.gce.vms().items() if vm["status"] == "RUNNING"]
    return hostlist.compress({*vms, *(name for name, tpu in lab.gce.tpus().items() if tpu["state"] == "READY")})


@pytest.mark.parametrize("make", [by_resume, by_toolkit, by_the_last_release])
def test_staging_leaves_productions_machines_and_production_removes_them(lab, staging, clock, make):
    make(lab)
    clock.advance(minutes=5)
    with staging() as other:
        synced = other.sync(grace=0).run()
        assert (synced["changes"], synced["unknown"]) == ([], NODES)
        assert "NAME_TAKEN" in str(resume(other, "lab-cpu-0,lab-kept-0").error)
        other.slurm.set_state(NODES, GOING)
        assert "nothing shows that its machine is this Airflow's" in str(other.suspend(NODES).start().wait().error)
    assert running(lab) == NODES
    lab.slurm.set_state(NODES, GOING)
    lab.suspend(NODES, timeout=600).run()
    assert running(lab) == ""


@pytest.mark.parametrize("renamed", [False, True], ids=["a copy of the Variables", "renamed"])
def test_our_identity_under_another_name_needs_the_controllers_word(lab, staging, clock, monkeypatch, renamed):
    by_resume(lab)
    clock.advance(minutes=5)
    monkeypatch.setenv("AIRFLOW__MLFLEET__DEPLOYMENT", "another")
    lab.slurm.set_state("lab-cpu-0", OFF)
    if renamed:
        lab.sync(grace=0).run()
    else:
        with staging(lab.airflow.identity_variables) as other:
            other.sync(grace=0).run()
    assert ("lab-cpu-0" in lab.gce.vms()) is not renamed


def test_a_rebuilt_airflow_takes_its_machines_back_by_the_old_variable(lab, clock):
    by_resume(lab)
    clock.advance(minutes=5)
    lab.slurm.set_state("lab-cpu-0", OFF)
    old, first = dict(lab.airflow.identity_variables), lab.airflow
    with Simulator(identity=None) as lab.airflow:
        assert lab.sync(grace=0).run()["changes"] == []
        lab.airflow.identity_variables |= old
        assert [change["action"] for change in lab.sync(grace=0).run()["changes"]] == ["delete"]
    lab.airflow = first


def test_one_machine_that_the_controller_has_run_vouches_for_all_that_have_no_stamp(lab):
    lab.vms("lab-cpu-0", OFF)
    lab.gce.add_policy("lab-slurmgcp-managed-big-gpu-77-0", REGION, age=HOUR)
    assert lab.sync(grace=0).run()["changes"] == []
    lab.vms("lab-cpu-1", UP)
    known = dict(lab.airflow.identity_variables)
    assert (len(lab.sync(dry_run=True).run()["changes"]), lab.airflow.identity_variables) == (2, known)
    lab.sync().run()
    assert (running(lab), lab.gce.policies()) == ("lab-cpu-1", {})
    lab.slurm.set_state("lab-cpu-1", OFF)  # With no boot time, as after the controller's restart.
    lab.sync().run()
    assert running(lab) == ""


def test_a_placement_policy_is_deleted_only_by_the_airflow_that_made_it(lab, staging, clock):
    lab.gce.add_template("gpu", "a2-highgpu-1g")
    lab.cluster["nodeset"]["big-gpu"]["enable_placement"] = True
    lab.cluster["partitions"] = {"gpu": {"partition_nodeset": ["big-gpu"], "enable_job_exclusive": True}}
    job = lab.slurm.submit(nodes := "lab-big-gpu-[0-1]", "gpu")
    assert (resume(lab, nodes).state, len(lab.gce.policies())) == ("success", 1)
    lab.slurm.finish(job)
    lab.slurm.set_state(nodes, GOING)
    lab.suspend(nodes).run()
    clock.advance(minutes=5)
    with staging() as other:
        assert other.sync(grace=0).run()["changes"] == []
    lab.sync().run()
    assert lab.gce.policies() == {}
