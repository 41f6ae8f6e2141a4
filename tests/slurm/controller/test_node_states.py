"""What resume and sync make of a real controller's nodes, with Cluster Toolkit's SuspendTimeout of two minutes.

One controller serves all the stories. Each has a nodeset of its own, and they run side by side.
"""

import os
from concurrent.futures import ThreadPoolExecutor
from threading import Lock

import pytest

from mlfleet.sandbox.compute import ComputeStandIn
from mlfleet.sandbox.processes import wait_until
from mlfleet.slurm import ResumeNodesOperator, SuspendNodesOperator, SyncNodesOperator
from tests.slurm.controller.conftest import ROOT_VARIABLE
from tests.slurm.controller.lab import Lab, require_slurm
from tests.slurm.sync_lab import HOUR, ago, nodeset

pytestmark = pytest.mark.long

#: The partitions of the nodes that never come give up on them after this many seconds.
SHORT_WAIT = 20


class Story:
    """One nodeset of two nodes, as a cluster of its own."""

    def __init__(self, name, lab, gce, airflow, turn):
        self.lab, self.gce, self.airflow, self.turn = lab, gce, airflow, turn
        self.name, self.node, self.other = name, f"lab-{name}-0", f"lab-{name}-1"
        self.settings = nodeset("cpu", node_count_dynamic_max=2)
        self.variable = f"mlfleet.slurm.rest.lab.{name}"

    def run(self, operator, **arguments):
        cluster = {"slurm_cluster_name": "lab", "project": "lab-project", "nodeset": {self.name: self.settings}}
        cluster["partitions"] = {each.__name__: {"partition_nodeset": [each.__name__]} for each in STORIES}
        with self.turn:
            task = self.airflow.task(lambda: operator(task_id="task", cluster=cluster, poll_interval=0.3, **arguments))
        return task.start().wait(timeout=200)

    def resume(self):
        self.lab.wait_for(self.node, "POWERING_UP")
        return self.run(ResumeNodesOperator, nodes=self.node)

    def suspend(self):
        assert self.run(SuspendNodesOperator, nodes=self.node, requested_at=ago(0)).state == "success"

    def sync(self):
        task = self.run(SyncNodesOperator, grace=0)
        assert task.state == "success", task.xcom["outcome"]["message"]
        return sorted(each["action"] for each in task.result["changes"])

    def update(self, *fields):
        self.lab.run("scontrol", "update", f"nodename={self.node}", *fields)

    def submit(self):
        return self.lab.submit(f"--partition={self.name}", f"--nodelist={self.node}", script="sleep 600")

    def boot(self):
        assert self.resume().state == "success"
        self.lab.boot(self.node)
        wait_until(lambda: "POWERING_UP" not in self.lab.state(self.node), "the node to join", 120, 0.25)

    def is_back(self):
        return self.lab.state(self.node) - {"CLOUD", "NOT_RESPONDING"} == {"IDLE", "POWERED_DOWN"}


def gone(story):
    """A template that has gone rests the nodeset, until someone ends the rest."""
    story.settings["instance_template"] = "deleted"
    job = story.submit()
    assert "NOT_FOUND" in story.resume().xcom["outcome"]["message"]
    assert "NOT_FOUND" in story.lab.job(job, "admin_comment")
    story.lab.wait_for(story.node, "POWERING_DOWN")
    assert story.sync() == ["resume"]
    assert "NODESET_RESTING" in story.resume().xcom["outcome"]["message"]
    assert story.sync() == []
    assert all("DRAIN" in story.lab.state(node) for node in (story.node, story.other))
    story.lab.run("scancel", str(job))
    del story.airflow.variables[story.variable]
    assert (story.sync(), story.is_back(), "DRAIN" in story.lab.state(story.other)) == (["resume"], True, False)


def silent(story):
    """The job of a VM that never joins is told, and a repeat rests the nodeset."""
    job = story.submit()
    for _ in range(2):
        assert story.resume().state == "success"
        story.lab.wait_for(story.node, "DOWN", "POWERED_DOWN")
        story.suspend()
        assert story.sync() == ["resume", "tell"]
        assert story.lab.job(job, "admin_comment").startswith(f"mlfleet: {story.node}: NEVER_JOINED")
    assert "NODESET_RESTING" in story.resume().xcom["outcome"]["message"]
    assert story.gce.created.count(story.node) == 2


def faulty(story):
    """An administrator's note changes nothing. The bare word has the host repaired, and the node returns."""
    story.update("state=power_up")
    story.boot()
    story.update("state=drain", "reason=XID 79 seen, keep it up for the vendor")
    assert story.sync() == []
    story.gce.repairs_held = True
    story.update("state=drain", "reason=XID")
    assert [story.sync(), story.sync()] == [["drain", "report_host"], []]
    story.gce.repairs_held = False
    assert story.sync() == ["power_down"]
    story.lab.wait_for(story.node, "POWERING_DOWN")
    story.lab.halt(story.node)
    story.suspend()
    assert (story.sync(), story.is_back()) == (["resume"], True)


def twins(story):
    """Of two VMs, the one that began after the node had booted goes, and the job runs on."""
    job = story.submit()
    story.boot()
    later = story.gce.add_vm(story.node, "us-central1-b", age=-HOUR, labels=story.gce.vms()[story.node]["labels"])
    assert story.sync() == ["delete"]
    wait_until(lambda: story.gce.vms()[story.node] is not later, "the twin to go")
    assert (story.lab.job(job, "RestartCnt"), story.gce.vms()[story.node]["status"]) == ("0", "RUNNING")


def toolkit(story):
    """Slurm keeps the boot time of a node that it has powered down, which shows that a VM with no stamp is ours."""
    story.update("state=power_up")
    story.lab.wait_for(story.node, "POWERING_UP")
    story.gce.add_vm(story.node, "us-central1-a")
    story.lab.boot(story.node)
    wait_until(lambda: "POWERING_UP" not in story.lab.state(story.node), "the node to join", 120, 0.25)
    story.update("state=power_down")
    story.lab.wait_for(story.node, "POWERING_DOWN")
    story.suspend()
    assert story.node not in story.gce.vms()


def queued(story):
    """A bulkInsert that stays open ends when Slurm gives its node up."""
    story.settings["instance_properties"] = {"scheduling": {"provisioningModel": "FLEX_START"}}
    story.gce.flex_queued = True
    story.update("state=power_up")
    assert "NOT_WANTED" in story.resume().xcom["outcome"]["message"]
    wait_until(lambda: story.node not in story.gce.vms(), "the queued VM to go")
    assert (story.sync(), story.is_back()) == (["resume"], True)


STORIES = (gone, silent, faulty, twins, toolkit, queued)


@pytest.mark.parametrize("release", ["real", "real-24.11"])
def test_each_story(tmp_path, connect, airflow, release):
    require_slurm()
    root = os.environ[ROOT_VARIABLE] if release == "real-24.11" else None
    lab = Lab(
        tmp_path,
        ",".join(f"lab-{each.__name__}-[0-1]" for each in STORIES),
        root=root,
        settings={"SuspendTimeout": 120},
    )
    lines = [line for line in lab.conf.read_text().splitlines() if not line.startswith("PartitionName")]
    for name in (each.__name__ for each in STORIES):
        patience = SHORT_WAIT if name in ("silent", "queued") else 600
        lines.append(f"PartitionName={name} Nodes=lab-{name}-[0-1] ResumeTimeout={patience}")
    lab.conf.write_text("\n".join(lines) + "\n")
    with ComputeStandIn() as gce, lab, ThreadPoolExecutor(len(STORIES)) as pool:
        gce.seed({"slurm_cluster_name": "lab", "project": "lab-project", "nodeset": {"cpu": nodeset("cpu")}})
        connect(gce.connections() | {"slurm_default": lab.connection()})
        turn = Lock()
        running = {each.__name__: pool.submit(each, Story(each.__name__, lab, gce, airflow, turn)) for each in STORIES}
        errors = {name: future.exception() for name, future in running.items()}
    if failed := [error for error in errors.values() if error]:
        raise ExceptionGroup(f"Of the stories: {errors}", failed)
