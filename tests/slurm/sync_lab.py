"""A small cluster on both stand-ins, for the tests of suspend and sync."""

import json
from contextlib import contextmanager
from copy import deepcopy
from datetime import UTC, datetime, timedelta

import httpx

from mlfleet.sandbox.compute import ComputeStandIn
from mlfleet.sandbox.compute.cloud import timestamp
from mlfleet.sandbox.slurmrestd import Slurmrestd
from mlfleet.slurm import SuspendNodesOperator, SyncNodesOperator, hostlist

ZONE, REGION = "us-central1-a", "us-central1"
OFF, GOING, UP = "IDLE+CLOUD+POWERED_DOWN", "IDLE+CLOUD+POWERING_DOWN", "IDLE+CLOUD"
HOUR = 3600


def nodeset(name, **more):
    template = f"projects/lab-project/global/instanceTemplates/{name}"
    return {"instance_template": template, "zone_policy_allow": [ZONE], "node_count_dynamic_max": 12} | more


def tpu_nodeset(node_type, **more):
    return {"zone": ZONE, "node_type": node_type, "tf_version": "base", "node_count_dynamic_max": 12} | more


CLUSTER = {
    "slurm_cluster_name": "lab",
    "project": "lab-project",
    "nodeset": {"cpu": nodeset("cpu"), "big-gpu": nodeset("gpu"), "flex": nodeset("flex", dws_flex={"enabled": True})},
    "nodeset_tpu": {"kept": tpu_nodeset("v4-8", preserve_tpu=True), "pod": tpu_nodeset("v4-16")},
}


def ago(seconds):
    return datetime.now(UTC) - timedelta(seconds=seconds)


class Lab:
    def __init__(self, gce, slurmrestd):
        self.gce, self.slurmrestd, self.slurm = gce, slurmrestd, slurmrestd.cluster
        self.cluster = deepcopy(CLUSTER)
        self.airflow = None
        self.deferrable = False
        gce.seed(self.cluster)

    def connections(self):
        return self.gce.connections() | self.slurmrestd.connections()

    def vms(self, nodes, state, age=HOUR, **properties):
        self.slurm.set_state(nodes, state)
        for name in hostlist.expand(nodes):
            self.gce.add_vm(name, ZONE, age=age, **properties)

    def tpu(self, nodes, state, tpu_state="READY", **fields):
        self.slurm.set_state(nodes, state)
        names = hostlist.expand(nodes)
        metadata = {"slurm_names": ";".join(f"WORKER_{index}:{name}" for index, name in enumerate(names))}
        kind = f"v4-{8 * len(names)}"
        return self.gce.add_tpu(names[0], ZONE, tpu_state, age=HOUR, acceleratorType=kind, metadata=metadata, **fields)

    def group(self, name, nodes="", state=GOING, *, cluster="lab", template="flex", age=HOUR):
        """Make a group and its resize request through the API. ``cluster=None`` leaves no mark."""
        url = f"{self.gce.url}/compute/beta/projects/lab-project/regions/{REGION}/instanceGroupManagers"
        headers = {"Authorization": f"Bearer {self.gce.account.issue()}"}
        body = {
            "name": name,
            "description": json.dumps({"slurm_cluster_name": cluster}) if cluster else "",
            "targetSize": 0,
            "versions": [{"instanceTemplate": f"global/instanceTemplates/{template}"}],
            "distributionPolicy": {"targetShape": "ANY_SINGLE_ZONE"},
            "updatePolicy": {"instanceRedistributionType": "NONE"},
            "instanceLifecyclePolicy": {"defaultActionOnFailure": "DO_NOTHING"},
        }
        with httpx.Client(headers=headers, verify=False) as client:
            client.post(url, json=body).raise_for_status()
            if nodes:
                self.slurm.set_state(nodes, state)
                request = {"name": "all", "instances": [{"name": node} for node in hostlist.expand(nodes)]}
                request["requestedRunDuration"] = {"seconds": str(2 * HOUR)}
                client.post(f"{url}/{name}/resizeRequests", json=request).raise_for_status()
        made = [vm for vm in self.gce.vms().values() if vm["name"] in hostlist.expand(nodes)]
        for resource in [self.gce.groups()[name], *made]:
            resource["creationTimestamp"] = timestamp(ago(age).timestamp())

    def suspend(self, nodes, **arguments):
        arguments = {"requested_at": ago(0).isoformat(), "nodes": nodes} | arguments
        return self._task(SuspendNodesOperator, arguments)

    def sync(self, **arguments):
        return self._task(SyncNodesOperator, {"grace": 30} | arguments)

    def state(self, node):
        return self.slurm.state(node) - {"CLOUD"}

    def writes(self):
        """Every call that could have changed something."""
        calls = self.gce.faults.calls + self.slurmrestd.faults.calls
        reads = ("oauth2.token", "listManagedInstances")
        return [call.operation for call in calls if call.method != "GET" and not call.operation.endswith(reads)]

    def _task(self, operator, arguments):
        usual = {"cluster": self.cluster, "poll_interval": 0.05, "timeout": 50, "deferrable": self.deferrable}
        return self.airflow.task(lambda: operator(task_id="task", **usual | arguments))


def inherit(airflow, cluster="lab"):
    """Make the machines that a test adds, which have no stamp, this Airflow's. See test_ownership.py."""
    airflow.identity_variables[f"mlfleet.installation.cluster.{cluster}.none"] = ""


@contextmanager
def open_lab():
    with ComputeStandIn() as gce, Slurmrestd("lab-cpu-[0-11],lab-big-gpu-[0-11],lab-flex-[0-11]") as slurmrestd:
        slurmrestd.cluster.add_nodes("lab-kept-[0-11],lab-pod-[0-11]")
        yield Lab(gce, slurmrestd)
        assert gce.violations == []


@contextmanager
def simulated_lab(connect):
    from mlfleet.sandbox.simulator import Simulator

    with open_lab() as lab, Simulator() as lab.airflow:
        connect(lab.connections())
        inherit(lab.airflow)
        yield lab
