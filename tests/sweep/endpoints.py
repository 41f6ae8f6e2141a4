import json
import math
from collections import Counter

from mlfleet.doctor import policy
from mlfleet.janitor import places
from mlfleet.sagemaker import DeleteEndpointOperator, EndpointOperator
from mlfleet.sagemaker.endpoints.request import load_config
from mlfleet.sandbox.sagemaker.hosted import GONE, NO_CAPACITY, NO_PING, instances_in
from tests.janitor.yard import BUCKET, TYPE
from tests.sagemaker.samples import endpoint, host
from tests.sweep.account import BYSTANDER, LIMIT, InAccount, is_ledger_write

OTHER_TYPE = "ml.c5.xlarge"


class WithEndpoints(InAccount):
    """Someone else's endpoint serves throughout. A creation or a deletion ends once it has been seen twice.

    The printed policy is enforced.
    """

    endpoint_pools = ()

    def prepare(self, stack):
        super().prepare(stack)
        files = self.files() | {"janitor.yaml": places.load({"pools": [{"bucket": BUCKET}]})}
        self.aws.enforce(policy.iam_policy(policy.grants(files, "aws"), "aws"))

    def is_swept(self, point):
        # ``Endpoint`` has the reads, and the training scenarios have the pool's calls.
        return type(self) is Endpoint or (point.writes and point.operation.startswith("sagemaker."))

    def files(self):
        return {"endpoint/a.json": load_config(endpoint())}

    def furnish(self, yard):
        for instance_type in self.endpoint_pools:
            yard.open_pool(LIMIT, instance_type, "inference")

    def arrange(self, stack):
        arranged = super().arrange(stack)
        self.hosting, self._seen = self.sagemaker.hosting, Counter()
        self.hosting.creating_seconds = self.hosting.deleting_seconds = math.inf
        host(self.aws, BYSTANDER)
        self.hosting.move(BYSTANDER, "InService")
        return arranged

    def after(self, call):
        super().after(call)
        if call.operation == "sagemaker.DescribeEndpoint":
            self._move_endpoint_on(self.hosting.endpoints.get(json.loads(call.body)["EndpointName"]))
        if call.operation == "sagemaker.CreateEndpoint" or is_ledger_write(call):
            for instance_type in self.endpoint_pools:
                running = sum(instances_in(each.config)[instance_type] for each in self.live)
                self.over_limit += not running <= sum(self.yard.held(instance_type, "inference").values()) <= LIMIT

    def finish_creation(self, created):
        self.hosting.move(created.name, "InService")

    @property
    def made(self):
        return [each for each in self.hosting.created if each.name != BYSTANDER]

    @property
    def live(self):
        return [each for each in self.made if each.status != GONE]

    @property
    def left(self):
        tickets = [name for each in self.endpoint_pools for name in self.yard.held(each, "inference")]
        return [arn for arn in self.hosting.leftovers() if BYSTANDER not in arn] + tickets

    def bystanders_harmed(self):
        theirs = sum(BYSTANDER in arn for arn in self.hosting.leftovers())
        serves = self.hosting.created[0].status == "InService"
        return super().bystanders_harmed() + (theirs != 3 or not serves) + len(self.hosting.deleted_in_use)

    def _move_endpoint_on(self, found):
        if found:
            self._seen[found.name, found.status] += 1
            if self._seen[found.name, "Deleting"] >= 2:
                self.hosting.move(found.name, GONE)
            elif found.status == "Creating" and self._seen[found.name, found.status] >= 2:
                self.finish_creation(found)


class Endpoint(WithEndpoints):
    operator, withdraws, file_argument = EndpointOperator, True, "config"

    def arguments(self):
        return {"config": endpoint()}

    def edited(self):
        return {"config": endpoint(Image="edited")}

    def ran_edit(self, result):
        return self.sagemaker.models[result["endpoint_name"]]["PrimaryContainer"]["Image"] == "edited"

    def achieved(self, result):
        return [(each.name, each.status) for each in self.live] == [(result["endpoint_name"], "InService")]

    def duplicates(self):
        return len([each for each in self.made if not has_failed(each)][1:])

    def stopped(self):
        return sum(each.status in ("Deleting", GONE) and not has_failed(each) for each in self.made)

    def orphans(self):
        return len(self.left) - (3 + bool(self.endpoint_pools)) * (self.task.state == "success")


class EndpointOnItsOwnTicket(Endpoint):
    endpoint_pools = (TYPE,)

    def arguments(self):
        return super().arguments() | {"ticket_pool": BUCKET}


class EndpointWithAFallback(Endpoint):
    def arguments(self):
        return super().arguments() | {"fallback_instance_types": [OTHER_TYPE]}

    def finish_creation(self, created):
        lacking = TYPE in instances_in(created.config)
        self.hosting.move(created.name, *(("Failed", NO_CAPACITY) if lacking else ("InService",)))


class EndpointThatNeverServes(Endpoint):
    ending = "failed"

    def arguments(self):
        return super().arguments() | {"retry_failed_workload": False}

    def finish_creation(self, created):
        self.hosting.move(created.name, "Failed", NO_PING.format("all"))


class EndpointPastItsDeadline(Endpoint):
    ending, withdraws = "failed", False

    def arguments(self):
        self.late_try = 0
        return super().arguments() | {"timeout": 600}

    def before(self, call):
        if any(each.status == "Creating" for each in self.made) and self.late_try != self.task.ti.try_number:
            self.late_try = self.task.ti.try_number
            self.clock.advance(601)

    def finish_creation(self, created):
        # One that serves at the first look past the deadline is a success.
        if "refuses while" in self.task.xcom.get("status", ""):
            super().finish_creation(created)

    def duplicates(self):
        return len(self.made) - self.task.ti.try_number


class DeleteEndpoint(WithEndpoints):
    """The endpoint is still being created."""

    operator, endpoint_pools = DeleteEndpointOperator, (TYPE,)

    def arguments(self):
        self.output = {}
        return {"endpoint": self.output}

    def rehearse(self, airflow):
        options = {"config": endpoint(), "ticket_pool": BUCKET, "wait_for_completion": False}
        self.output |= airflow.task(lambda: EndpointOperator(task_id="up", poll_interval=0.02, **options)).run()

    def achieved(self, result):
        return not self.left

    def orphans(self):
        return len(self.left)


def has_failed(created):
    return any(status == "Failed" for status, _ in created.history)
