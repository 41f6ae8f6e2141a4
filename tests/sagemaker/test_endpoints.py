"""The two endpoint operators, and the janitor behind them, against the stand-in."""

import asyncio
import math
import time

import pytest
from airflow.sdk import DAG

from mlfleet.core.clients.shared import run_sync
from mlfleet.core.identity import Owner, OwnerTags
from mlfleet.core.reconcile.packing import unpack_goal
from mlfleet.pool import ReleaseTicketOperator
from mlfleet.sagemaker import DeleteEndpointOperator, EndpointOperator
from mlfleet.sagemaker.system import SYSTEM, Region
from mlfleet.sandbox.faults import Fault, Rule
from mlfleet.sandbox.processes import wait_until
from mlfleet.sandbox.sagemaker.hosted import GONE, NO_PING
from mlfleet.sandbox.sagemaker.output import LogStream
from tests.janitor.yard import BUCKET, TYPE, Yard, hurry, outcomes
from tests.sagemaker.samples import details, endpoint, host, shows

pytestmark = pytest.mark.long

OTHER_TYPE = "ml.c5.xlarge"
PLACES = {"sagemaker": [{}], "pools": [{"bucket": BUCKET}]}


class Site(Yard):
    def __init__(self, aws, sagemaker, airflow):
        super().__init__(aws, sagemaker, None, airflow)
        self.hosting, self.deferrable = sagemaker.hosting, False
        self.hosting.creating_seconds = self.hosting.deleting_seconds = 0
        for instance_type in (TYPE, OTHER_TYPE):
            self.open_pool(2, instance_type, "inference")

    def maker(self, **options):
        usual = {"task_id": "up", "config": endpoint(), "poll_interval": 0.03, "deferrable": self.deferrable}
        return lambda: EndpointOperator(**usual | options)

    def up(self, run_id="run", **options):
        return self.airflow.task(self.maker(**options), run_id=run_id)

    def creating(self, **options):
        """Return a task that waits on its endpoint, and that endpoint's name."""
        self.hosting.creating_seconds = math.inf
        shows(task := self.up(**options).start(), "is Creating")
        self.hosting.creating_seconds = 0
        return task.wait("deferred" if self.deferrable else "running"), self.hosting.created[-1].name

    def down(self, given, **options):
        options |= {"task_id": "down", "endpoint": given, "poll_interval": 0.03, "deferrable": self.deferrable}
        return self.airflow.task(lambda: DeleteEndpointOperator(**options), run_id="run")

    def down_with_no_output(self):
        def teardown():
            with DAG("dag"):
                operator = DeleteEndpointOperator(task_id="down", endpoint=self.maker()().output, poll_interval=0.03)
            operator.endpoint = None  # As Airflow renders it.
            return operator

        return self.airflow.task(teardown, run_id="run")

    def left(self):
        tickets = [name for each in (TYPE, OTHER_TYPE) for name in self.held(each, "inference")]
        return self.hosting.leftovers() + tickets + self.hosting.deleted_in_use


@pytest.fixture
def site(aws, sagemaker, airflow, monkeypatch):
    hurry(monkeypatch)
    return Site(aws, sagemaker, airflow)


@pytest.fixture
def either(site, deferrable):
    site.deferrable = deferrable
    return site


def test_it_serves_on_its_ticket_until_its_teardown_has_seen_it_go(either):
    task, name = either.creating(ticket_pool=BUCKET)
    either.hosting.move(name, "InService")
    result = task.wait("success").result
    assert name.startswith("Resnet-")
    assert (result["Endpoint"]["EndpointName"], task.xcom["endpoint_name"]) == (name, name)
    assert result["EndpointConfig"]["ProductionVariants"][0]["ModelName"] == name
    began, served = (at for _, at in either.hosting.created[0].history)
    assert result["startup_seconds"] == pytest.approx(served - began, abs=0.002)

    either.hosting.deleting_seconds = math.inf
    shows(teardown := either.down(result).start(), "to be deleted")
    assert len(either.left()) == 4
    either.hosting.move(name, GONE)
    assert (teardown.wait("success").result["endpoint_name"], either.left()) == (name, [])
    assert either.down(result).run()["endpoint_name"] == name


def test_a_retry_and_a_clear_adopt_it(either):
    task, name = either.creating(retries=2, ticket_pool=BUCKET)
    task.crash()
    shows(task.start(), "is Creating")
    shows(task.clear(), "is Creating")
    either.hosting.move(name, "InService")
    assert (task.wait("success").result["endpoint_name"], len(either.hosting.created)) == (name, 1)


@pytest.mark.parametrize("succeeded", [False, True])
def test_a_changed_request_or_a_clear_after_success_deletes_the_old_one_first(site, succeeded):
    task, name = site.creating(ticket_pool=BUCKET)
    if not succeeded:
        shows(task.clear(site.maker(config=endpoint(Image="new"), ticket_pool=BUCKET)), "refuses while it is Creating")
    site.hosting.move(name, "InService")
    result = (task.wait("success").clear() if succeeded else task).wait("success").result
    old, new = site.hosting.created
    assert (old.ended_at <= new.created_at + 0.001, result["endpoint_name"], len(site.left())) == (True, new.name, 4)


def test_a_failure_quotes_the_log_without_secrets_and_leaves_nothing(either):
    task, name = either.creating(config=endpoint(Environment={"HF_TOKEN": "hunter22"}), ticket_pool=BUCKET)
    stream = LogStream(either.aws.client("logs"), f"/aws/sagemaker/Endpoints/{name}", "all/i-1")
    stream.put(["token hunter22", "MemoryError: too big"])
    either.hosting.move(name, "Failed", NO_PING.format("all"))
    error = str(task.wait("failed").error)
    assert "did not pass the ping health check" in error
    assert error.endswith("token ***\nMemoryError: too big")
    assert (details(task)["cause"], either.left()) == ("workload", [])


def test_a_failed_container_is_not_hidden_by_a_retry_after_a_crash(site):
    task, name = site.creating(retries=1, retry_failed_workload=False)
    task.crash()
    site.hosting.move(name, "Failed", NO_PING.format("all"))
    task.start().wait("failed")
    assert (len(site.hosting.created), site.left()) == (1, [])


@pytest.mark.parametrize("lack", ["capacity", "quota"])
@pytest.mark.parametrize("own_ticket", [True, False])
def test_it_falls_back_to_another_type(site, lack, own_ticket):
    site.sagemaker.no_capacity.add(TYPE) if lack == "capacity" else site.sagemaker.quotas.update({TYPE: 1})
    ticket = {"ticket_pool": BUCKET} if own_ticket else {"ticket": site.acquire(job_type="inference")}
    result = site.up(fallback_instance_types=[OTHER_TYPE], **ticket).run()
    assert (result["instance_type"], [each["cause"] for each in result["earlier_attempts"]]) == (OTHER_TYPE, [lack])
    assert (site.held(TYPE, "inference"), len(site.left())) == ({}, 4)


def test_with_no_type_left_it_fails_for_capacity(site):
    site.sagemaker.no_capacity |= {TYPE, OTHER_TYPE}
    task = site.up(fallback_instance_types=[OTHER_TYPE]).start().wait("failed")
    assert (details(task)["cause"], details(task)["billable_seconds"], site.left()) == ("capacity", 0, [])


def test_a_full_quota_is_waited_for(site):
    site.sagemaker.quotas[TYPE] = 2
    first = site.up().run()
    shows(second := site.up("other").start(), "room in the account's quota")
    site.down(first).run()
    second.wait("success")


def test_past_its_deadline_it_waits_out_the_creation_and_deletes_it(either, clock):
    task, name = either.creating(timeout=600, ticket_pool=BUCKET)
    clock.advance(minutes=45)
    shows(task, "refuses while it is Creating")
    either.hosting.move(name, "InService")
    assert "deadline passed" in str(task.wait("failed").error)
    assert either.left() == []


def test_a_deadline_in_the_queue_leaves_no_model(site, clock):
    site.up("holder", ticket_pool=BUCKET).run()
    shows(task := site.up(ticket_pool=BUCKET, timeout=600).start(), "in the queue")
    clock.advance(601)
    assert (details(task.wait("failed"))["cause"], len(site.left())) == ("capacity", 4)


@pytest.mark.parametrize("cleared", [False, True])
def test_after_a_mark_the_triggerer_deletes_it_unless_a_clear_has_adopted_it(site, monkeypatch, cleared):
    monkeypatch.setattr("mlfleet.core.reconcile.loop._CANCEL_SECONDS", 0.2)
    site.deferrable = True
    task, name = site.creating(ticket_pool=BUCKET)
    task.mark("failed")
    if cleared:
        shows(task.clear(), "is Creating")
    site.hosting.move(name, "InService")
    if cleared:
        task.wait("success")
        time.sleep(0.2)
    wait_until(lambda: len(site.left()) == 4 * cleared, "the deletion", 20)


def test_a_teardown_finds_the_endpoint_of_a_task_that_has_no_output(site):
    task, name = site.creating(ticket_pool=BUCKET)
    task.crash()

    shows(down := site.down_with_no_output().start(), "refuses while it is Creating")
    site.hosting.move(name, "Failed")
    down.wait("success")
    assert site.left() == []


def test_a_teardown_waits_for_an_endpoint_that_a_dead_task_had_only_just_asked_for(site):
    task = site.up(ticket_pool=BUCKET)
    site.aws.faults.add(Rule("sagemaker.CreateEndpoint", after=lambda _: task.crash()))
    task.start().wait("crashed")
    site.hosting.created[0].created_at += 2  # Out of sight until then.
    site.down_with_no_output().run()
    assert site.left() == []


@pytest.mark.parametrize(
    "given",
    [
        "arn:aws:sagemaker:us-east-1:123456789012:endpoint/e",
        {"endpoint_name": ""},
        {"endpoint_name": "e", "endpoint_arn": "e"},
        {"endpoint_name": "e", "place": "us-east-1"},
    ],
)
def test_a_teardown_refuses_what_names_no_endpoint(site, given):
    assert str(site.down(given).start().wait("failed").error).startswith("endpoint: ")


def test_a_last_try_that_cannot_see_its_endpoint_ends_with_the_lifetime(site, clock):
    task, _ = site.creating(lifetime=3600)
    site.aws.faults.inject(Fault.ERROR, "sagemaker.DescribeEndpoint", times=math.inf, status=403)
    shows(task, "Cannot see")
    wait_until(lambda: clock.advance(hours=1) or task.error, "the end of the lifetime", 20)
    assert task.xcom["outcome"]["kind"] == "cannot_see"


def test_tasks_that_do_not_wait_get_their_results_from_no_listing(site):
    site.deferrable = True
    tasks = [site.creating(run_id=run)[0] for run in "ab"]
    goals = [run_sync(unpack_goal(task._life.trigger.packed)) for task in tasks]

    async def look_together():
        return await asyncio.gather(*(goal.model_copy(update={"awaits_service": False}).observe() for goal in goals))

    assert [seen.job.config["EndpointConfigName"] for seen in run_sync(look_together())] == list(site.hosting.configs)


@pytest.mark.parametrize("status", ["Deleting", GONE])
def test_a_deletion_by_someone_else_is_a_failure(site, status):
    task, name = site.creating()
    site.hosting.move(name, status)
    if status != GONE:
        shows(task, "to be deleted")
        site.hosting.move(name, GONE)
    assert ("deleted by someone else" in str(task.wait("failed").error), site.left()) == (True, [])


def test_in_service_with_no_instance_is_not_yet_a_success(site):
    task, name = site.creating()
    site.hosting.endpoints[name].starved = True
    site.hosting.move(name, "InService")
    shows(task, "with no instance yet")
    site.hosting.endpoints[name].starved = False
    task.wait("success")


def test_it_waits_for_what_is_not_visible_yet(site):
    site.aws.faults.visibility_lag = 0.2
    assert site.up().run()["endpoint_name"] == site.hosting.created[0].name


@pytest.mark.parametrize("taken", ["Endpoint", "EndpointConfig", "Model"])
def test_a_name_that_is_someone_elses_is_passed_over_and_never_deleted(site, clock, taken):
    site.down(first := site.up().run()).run()
    site.airflow.delete_run("dag", "run")
    name, client = first["endpoint_name"], host(site.aws, first["endpoint_name"])
    if taken != "Endpoint":
        client.delete_endpoint(EndpointName=name)
        other = "Model" if taken == "EndpointConfig" else "EndpointConfig"
        getattr(client, "delete_model" if other == "Model" else "delete_endpoint_config")(**{f"{other}Name": name})
    theirs = site.hosting.leftovers()
    clock.advance(61)
    site.down(site.up().run()).run()
    assert "did not make" in str(site.down(name).start().wait("failed").error)
    assert site.left() == theirs


def test_an_existing_config_is_used_and_kept(site):
    host(site.aws, "theirs").delete_endpoint(EndpointName="theirs")
    result = site.up(config={"EndpointName": "mine", "EndpointConfigName": "theirs"}).run()
    assert (result["instance_type"], result["instances"]) == (TYPE, 1)
    site.down(result["endpoint_name"]).run()
    assert [arn.rpartition(":")[2] for arn in site.left()] == ["model/theirs", "endpoint-config/theirs"]


def test_a_teardown_does_not_take_another_accounts_silence_for_a_deletion(site):
    elsewhere = {"endpoint_name": "e", "endpoint_arn": "arn:aws:sagemaker:us-east-1:999999999999:endpoint/e"}
    assert "leads to account 123456789012" in str(site.down(elsewhere).start().wait("failed").error)


def test_a_teardown_waits_for_a_permission_that_is_away(site):
    result = site.up().run()
    site.aws.refuse("AccessDeniedException", "sagemaker.DeleteEndpoint")
    site.down(result).run()
    assert site.left() == []


def test_the_fleet_page_is_told_its_phase_and_its_instances(site):
    name = site.up().run()["endpoint_name"]
    (job,) = site.airflow.in_triggerer(SYSTEM.live_jobs(Region()))
    assert (job.ref.name, job.phase, job.stage, job.instances) == (name, "in service", "busy", 2)


def test_releasing_its_ticket_deletes_it(site):
    ticket = site.acquire(job_type="inference")
    site.up(ticket=ticket).run()
    site.airflow.task(lambda: ReleaseTicketOperator(task_id="release", ticket=ticket, poll_interval=0.03)).run()
    assert (site.hosting.endpoints, site.held(TYPE, "inference")) == ({}, {})


@pytest.mark.parametrize(
    ("changes", "problem"),
    [
        ({"operation": "update"}, "operation: this makes a new endpoint"),
        ({"lifetime": "soon"}, "lifetime"),
        ({"config": endpoint({"ModelName": "other"})}, "none names the Model beside it"),
        ({"config": endpoint({"InstanceTyp": "x"})}, "did you mean 'InstanceType'"),
        ({"config": endpoint() | {"EndpointConfig": None}}, "EndpointConfig: the Model gets a new name"),
        ({"config": endpoint() | {"Endpoint": {"EndpointConfigName": "x"}}}, "Endpoint.EndpointConfigName: give"),
        ({"config": endpoint() | {"Modle": {"a": 1}}}, "did you mean 'Model'"),
        ({"config": endpoint() | {"Endpoint": {"Tags": [{"Key": "mlfleet:x", "Value": ""}]}}}, "is mlfleet's own"),
        ({"config": endpoint(ModelDataUrl=f"s3://{BUCKET}/none")}, "ModelDataUrl: there is nothing at"),
        ({"config": {"EndpointName": "e"}}, "EndpointConfigName: this is required"),
        ({"config": {"EndpointConfigName": "none"}}, "Could not find endpoint configuration"),
        ({"config": {"EndpointConfigName": "c"}, "ticket_pool": BUCKET}, "a ticket is for one instance type"),
        ({"config": endpoint({"InstanceType": "ml.p5.48xlarge"}), "ticket_pool": BUCKET}, "ml.p5.48xlarge-inference"),
    ],
)
def test_a_wrong_request_is_refused_with_no_retry_and_leaves_nothing(site, changes, problem):
    task = site.up(retries=2, **changes).start().wait("failed")
    assert (problem in str(task.error), site.hosting.created, site.left()) == (True, [], []), task.error


def test_the_janitor_leaves_it_while_its_run_goes_on_and_then_removes_all_of_it(site):
    site.up(ticket_pool=BUCKET).run()
    site.airflow.run_states["dag", "run"] = "running"
    assert outcomes(site.sweep(places=PLACES)) == []
    site.airflow.run_states["dag", "run"] = "failed"
    assert (outcomes(site.sweep(places=PLACES)), site.left()) == ([("endpoint", "ended"), ("ticket", "ended")], [])


def test_the_janitor_removes_one_that_is_past_its_lifetime_in_a_live_run(site, clock):
    site.up(lifetime=600).run()
    site.airflow.run_states["dag", "run"] = "running"
    clock.advance(601)
    assert (outcomes(site.sweep(places=PLACES, grace=3600)), site.left()) == ([("endpoint", "ended")], [])


def test_the_janitor_waits_out_a_creation_that_search_does_not_show(site):
    site.sagemaker.search_lag = 3600
    task, name = site.creating()
    task.crash()
    task.state = "failed"
    shows(sweep := site.sweeper(places=PLACES).start(), "Waiting for the abandoned work")
    site.hosting.move(name, "InService")
    assert (outcomes(sweep.wait("success").result), site.left()) == ([("endpoint", "ended")], [])


@pytest.mark.parametrize("last_call", ["CreateModel", "CreateEndpointConfig"])
def test_the_janitor_removes_a_model_or_config_whose_endpoint_never_came(site, last_call):
    host(site.aws, "theirs-0123456789abcdef-0")
    for each in (*site.hosting.models.values(), *site.hosting.configs.values(), *site.hosting.created):
        each.tags = OwnerTags(owner=Owner(deployment="other", dag_id="d", task_id="t", run_id="r")).to_tags()
    theirs, task = site.left(), site.up()
    site.aws.faults.add(Rule(f"sagemaker.{last_call}", after=lambda _: task.crash()))
    task.start().wait("crashed").state = "failed"
    assert (outcomes(site.sweep(places=PLACES)), site.left()) == ([("endpoint", "ended")], theirs)


def test_a_hundred_waiting_endpoints_cost_at_most_two_calls_a_poll(site):
    site.deferrable, site.hosting.creating_seconds = True, math.inf
    for number in range(100):
        site.up(f"run{number}", poll_interval=0.5).start().wait("deferred")
    calls = site.aws.faults.calls
    wait_until(lambda: {call.operation for call in calls[-2:]} == {"sagemaker.ListEndpoints"}, "the waits to settle")
    before, began = len(calls), time.monotonic()
    wait_until(lambda: len(calls) >= before + 6, "six more calls")
    polls = math.ceil((time.monotonic() - began) / 0.5)
    assert len(calls) - before <= 2 * polls
