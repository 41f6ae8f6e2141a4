from collections import Counter

from mlfleet.sandbox.compute import ComputeStandIn
from mlfleet.sandbox.slurmrestd import Slurmrestd
from mlfleet.slurm import ResumeNodesOperator, SuspendNodesOperator, SyncNodesOperator, hostlist
from tests.slurm.resume.rig import cluster_file
from tests.slurm.sync_lab import GOING, OFF, UP, ago, open_lab
from tests.sweep.harness import Scenario

EVERY_KIND = "lab-cpu-0,lab-flex-0,lab-gpu-0,lab-tpu-0"
SPOT = {"scheduling": {"provisioningModel": "SPOT"}}


class Resume(Scenario):
    """The flex node stays in its queue until the task has seen it there."""

    operator, withdraws = ResumeNodesOperator, True
    file_argument = "cluster"

    def arrange(self, stack):
        self.gce, slurmrestd = stack.enter_context(ComputeStandIn()), stack.enter_context(Slurmrestd(EVERY_KIND))
        self.connect(self.gce.connections() | slurmrestd.connections())
        self.gce.add_template("gpu", "a2-highgpu-1g")
        self.gce.seed(cluster_file())
        self.gce.flex_queued = True
        slurmrestd.cluster.power_up(EVERY_KIND)
        return [self.gce, slurmrestd], {"nodes": EVERY_KIND, "cluster": cluster_file()}

    def before(self, call):
        if self.gce.faults.count("compute.regionInstanceGroupManagerResizeRequests.list") > 1 and not self.marked:
            self.gce.flex_queued = False

    def achieved(self, result):
        up = [name for name, vm in self.gce.vms().items() if vm["status"] == "RUNNING"]
        up += [name for name, tpu in self.gce.tpus().items() if tpu["state"] == "READY"]
        # A nodeset that is refused before it has a machine goes back to Slurm, and the result says so.
        return hostlist.compress(set(up)) == result["started"] and (result["started"] == EVERY_KIND or self.refused)

    def duplicates(self):
        made = sum(count - 1 for count in Counter(self.gce.created).values())
        return made + len(list(self.gce.groups())[1:]) + len(list(self.gce.policies())[1:])

    def stopped(self):
        endings = ("ResizeRequests.cancel", "instances.delete", "nodes.delete")
        return sum(call.operation.endswith(endings) for call in self.gce.faults.calls)

    def orphans(self):
        return sum(request["state"] in ("CREATING", "ACCEPTED") for request in self.gce.resize_requests())


class _InLab(Scenario):
    file_argument = "cluster"

    def open(self, stack):
        self.lab = lab = stack.enter_context(open_lab())
        self.connect(lab.connections())
        lab.vms("lab-cpu-10", UP)
        lab.vms("lab-cpu-11", OFF, labels={"slurm_cluster_name": "other"})
        return lab

    def machines(self):
        vms = {name: vm["status"] for name, vm in self.lab.gce.vms().items()}
        every = vms | {name: tpu["state"] for name, tpu in self.lab.gce.tpus().items()}
        return {name: status for name, status in every.items() if name not in ("lab-cpu-10", "lab-cpu-11")}

    def bystanders_harmed(self):
        vms = self.lab.gce.vms()
        lost = sum(vms.get(name, {}).get("status") != "RUNNING" for name in ("lab-cpu-10", "lab-cpu-11"))
        return lost + (self.lab.state("lab-cpu-10") != {"IDLE"})


class Suspend(_InLab):
    operator = SuspendNodesOperator

    def arrange(self, stack):
        lab = self.open(stack)
        lab.vms("lab-cpu-0", GOING)
        lab.slurm.nodes["lab-cpu-0"].boot_time = ago(0).timestamp()  # It shows that machines with no stamp are ours.
        lab.tpu("lab-kept-0", GOING)
        lab.tpu("lab-pod-[0-1]", GOING)
        lab.group("lab-flex-job-1", "lab-flex-0")
        nodes = "lab-cpu-[0,11],lab-kept-0,lab-pod-[0-1],lab-flex-0"
        return [lab.gce, lab.slurmrestd], {"nodes": nodes, "cluster": lab.cluster, "requested_at": ago(0).isoformat()}

    def achieved(self, result):
        return self.machines() == {"lab-kept-0": "STOPPED"}

    def orphans(self):
        return sum(status != "STOPPED" for status in self.machines().values())


class Sync(_InLab):
    """An orphan, a preempted VM, a node with no machine, a stuck node and a forgotten TPU."""

    operator = SyncNodesOperator

    def arrange(self, stack):
        lab = self.open(stack)
        lab.vms("lab-cpu-1", OFF)
        lab.vms("lab-cpu-4", UP, status="TERMINATED", **SPOT)
        lab.slurm.set_state("lab-cpu-5", UP)
        lab.slurm.set_state("lab-cpu-6", "DOWN+CLOUD+POWERED_DOWN", "ResumeTimeout reached")
        lab.tpu("lab-kept-0", OFF)
        return [lab.gce, lab.slurmrestd], {"cluster": lab.cluster, "grace": 0}

    def achieved(self, result):
        mended = "DOWN" not in self.lab.state("lab-cpu-6") and self.lab.state("lab-cpu-5") != {"IDLE"}
        return mended and self.machines() == {"lab-cpu-4": "RUNNING", "lab-kept-0": "STOPPED"}

    def orphans(self):
        return "lab-cpu-1" in self.machines()
