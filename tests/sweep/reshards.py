from mlfleet.core.identity import Owner, OwnerTags
from mlfleet.dsort import AbortDsortOperator, DsortOperator
from mlfleet.dsort.model import Description, token
from mlfleet.janitor import JanitorOperator
from mlfleet.sandbox.dsort import DsortStandIn
from mlfleet.sandbox.processes import wait_until
from mlfleet.sandbox.simulator import IDENTITY
from tests.dsort import shards
from tests.janitor.yard import PLACES, TYPE
from tests.sweep.account import InAccount
from tests.sweep.harness import Scenario


def open_cluster(stack, connect):
    cluster = stack.enter_context(DsortStandIn())
    cluster.hold = True
    shards.seed(cluster)
    connect(cluster.connections())
    return cluster


class Reshard(Scenario):
    operator, withdraws = DsortOperator, True
    file_argument = "spec"

    def arrange(self, stack):
        self.cluster, self.looks = open_cluster(stack, self.connect), 0
        return [self.cluster], {"spec": shards.SPEC}

    def after(self, call):
        self.looks += call.operation == "Get" and bool(self.cluster.jobs)

    def before(self, call):
        if self.looks >= 2 and not self.marked:
            self.cluster.hold = False
            wait_until(lambda: "running" not in self.cluster.states(), "the job's end", interval=0.005)

    def achieved(self, result):
        return self.cluster.jobs[result["job_id"]].state == "archived" and len(shards.written(self.cluster)) == 3

    def edited(self):
        return {"spec": shards.SPEC | {"algorithm": {"kind": "none"}}}

    def ran_edit(self, result):
        return self.cluster.jobs[result["job_id"]].spec.kind == "none"

    def stopped(self):
        return self.cluster.states().count("aborted")

    def duplicates(self):
        return len(self.cluster.states()[1:])

    def orphans(self):
        return self.cluster.states().count("running")


class AbortReshard(Scenario):
    operator = AbortDsortOperator

    def arrange(self, stack):
        self.cluster = open_cluster(stack, self.connect)
        doomed, _ = shards.start(self.cluster), shards.start(self.cluster)
        return [self.cluster], {"job_id": doomed}

    def achieved(self, result):
        return self.cluster.states()[0] == "aborted"

    def bystanders_harmed(self):
        return self.cluster.states()[1] != "running"


class Janitor(InAccount):
    """A training job on a ticket and a dSort job, whose runs are gone, beside another deployment's dSort job."""

    operator, pools = JanitorOperator, (TYPE,)
    file_argument, reports_blindness = "places", True

    def furnish(self, yard):
        yard.abandon_training(run_id="deleted", ticket=yard.acquire("deleted"))

    def arguments(self):
        return {"places": PLACES, "grace": 0}

    def arrange(self, stack):
        stand_ins, arguments = super().arrange(stack)
        self.cluster = open_cluster(stack, self.connect)
        for deployment in ("tests", "theirs"):
            owner = Owner(
                deployment=deployment, installation=IDENTITY, dag_id="dag", task_id="reshard", run_id="deleted"
            )
            shards.start(self.cluster, description=str(Description("", token(owner, 0), OwnerTags(owner=owner))))
        return [*stand_ins, self.cluster], arguments

    def achieved(self, result):
        return not self.orphans()

    def orphans(self):
        return sum(job.live for job in self.jobs) + len(self.yard.held()) + (self.cluster.states()[0] == "running")

    def bystanders_harmed(self):
        return super().bystanders_harmed() + (self.cluster.states()[1] != "running")
