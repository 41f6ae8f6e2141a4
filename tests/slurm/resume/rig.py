"""A cluster on the two stand-ins, and the shortest way to resume its nodes."""

import copy

from mlfleet.sandbox.processes import wait_until
from mlfleet.slurm import ResumeNodesOperator, hostlist

A, B, C = ZONES = ["us-central1-a", "us-central1-b", "us-central1-c"]
TPU_ZONE = "us-central2-b"
OURS = {"slurm_cluster_name": "lab"}
NODES = "lab-cpu-[0-39],lab-one-[0-39],lab-any-[0-3],lab-gpu-[0-39],lab-flex-[0-19],lab-tpu-[0-3],lab-pod-[0-15]"

BULK = "compute.instances.bulkInsert"
REGIONAL_BULK = "compute.regionInstances.bulkInsert"
POLICY = "compute.resourcePolicies.insert"
GROUP = "compute.regionInstanceGroupManagers.insert"
RESIZE = "compute.regionInstanceGroupManagerResizeRequests.insert"
LIST_VMS = "compute.instances.aggregatedList"


def nodeset(template, size, zones, **more):
    return {
        "instance_template": f"projects/sandbox/global/instanceTemplates/{template}",
        "subnetwork": "projects/sandbox/regions/us-central1/subnetworks/default",
        "node_count_dynamic_max": size,
        "zone_policy_allow": zones,
        **more,
    }


def cluster_file():
    tpu = {"zone": TPU_ZONE, "tf_version": "tpu-vm-tf-2.14.0"}
    return {
        "slurm_cluster_name": "lab",
        "project": "sandbox",
        "nodeset": {
            "cpu": nodeset("cpu", 40, ZONES),
            "one": nodeset("cpu", 40, [A]),
            "any": nodeset("cpu", 4, []),
            "gpu": nodeset("gpu", 40, [A, B], enable_placement=True, placement_max_distance=1),
            "flex": nodeset("gpu", 20, [A, B], dws_flex={"enabled": True, "use_job_duration": True}),
        },
        "nodeset_tpu": {
            "tpu": {**tpu, "node_type": "v4-8", "node_count_dynamic_max": 4, "preserve_tpu": True},
            "pod": {**tpu, "node_type": "v4-32", "node_count_dynamic_max": 16},
        },
        "partitions": {
            "batch": {"partition_nodeset": ["cpu", "one", "any", "gpu"]},
            "excl": {
                "partition_nodeset": ["cpu", "one", "gpu", "flex"],
                "partition_nodeset_tpu": ["tpu", "pod"],
                "enable_job_exclusive": True,
            },
        },
    }


class Rig:
    def __init__(self, gce, slurmrestd, airflow):
        self.gce, self.slurmrestd, self.slurm, self.airflow = gce, slurmrestd, slurmrestd.cluster, airflow
        self.cluster = cluster_file()
        self.deferrable = False

    def operator(self, nodes, **options):
        options = {
            "cluster": copy.deepcopy(self.cluster),
            "poll_interval": 0.03,
            "deferrable": self.deferrable,
        } | options
        return lambda: ResumeNodesOperator(task_id="resume", nodes=nodes, **options)

    def task(self, nodes, **options):
        """A resume of nodes that Slurm is powering up for no job."""
        self.slurm.power_up(hostlist.compress(set(hostlist.expand(nodes)) & self.slurm.nodes.keys()))
        return self.airflow.task(self.operator(nodes, **options))

    def for_jobs(self, *job_ids, **options):
        data = self.slurm.resume_data(*job_ids)
        return self.task(data["all_nodes_resume"], **{"resume_data": data} | options)

    def waiting(self, task, what):
        task.start()
        wait_until(lambda: what in task.xcom.get("status", "") or task.error, f"a wait for {what}")
        return task.wait("deferred" if self.deferrable else "running")

    def running(self):
        return hostlist.compress({name for name, vm in self.gce.vms().items() if vm["status"] == "RUNNING"})

    def bodies(self, operation):
        return [body for _, body in self.gce.requests(operation)]

    def handed_back(self):
        return hostlist.compress({name for name, node in self.slurm.nodes.items() if "POWER_DOWN" in node.flags})

    def changes(self):
        """Every call that could have changed something, in Google or in Slurm."""
        calls = (*self.gce.faults.calls, *self.slurmrestd.faults.calls)
        reads = ("oauth2.token", "compute.regionInstanceGroupManagers.listManagedInstances")
        return [call.operation for call in calls if call.method != "GET" and call.operation not in reads]

    def stock_out(self, *zones):
        self.gce.capacity.update(dict.fromkeys(zones or [*ZONES, "us-central1-f"], 0))


def failure(task):
    """Run a task that starts nothing, and return its outcome."""
    return task.start().wait("failed").xcom["outcome"]


def codes(result):
    return {reason.partition(":")[0]: nodes for reason, nodes in result["failed"].items()}
