"""A job whose task takes its own ticket, and gives it back."""

import json

import pytest
from airflow.sdk.exceptions import AirflowFailException

from mlfleet.pool import ReleaseTicketOperator, SetPoolLimitOperator
from mlfleet.sagemaker import watcher
from mlfleet.sandbox.faults import Fault, Rule
from mlfleet.sandbox.processes import wait_until
from mlfleet.sandbox.sagemaker import Phase
from tests.logs import until_logged
from tests.sagemaker.samples import CREATE, DESCRIBE, config, details, shows, writes

TYPE, OTHER_TYPE = "ml.m5.large", "ml.c5.xlarge"
#: Longer than any test, so whatever happens was not brought about by a poll.
NEVER = 86400


@pytest.fixture
def deferrable():
    return True


class Pool:
    def __init__(self, s3):
        self.s3 = s3

    def keys(self, prefix):
        return [each["Key"] for each in self.s3.list_objects_v2(Bucket="pool", Prefix=prefix).get("Contents", [])]

    def read(self, key):
        return json.load(self.s3.get_object(Bucket="pool", Key=key)["Body"])

    def held(self, instance_type=TYPE):
        return list(self.read(f"mlfleet/pools/{instance_type}-training.json")["holders"])

    def statuses(self):
        return sorted(key.removesuffix(".json").rpartition("-")[2] for key in self.keys("resource_pool/"))


@pytest.fixture
def pool(aws, sagemaker, airflow):
    """Two pools, each with room for one job."""
    aws.client("s3").create_bucket(Bucket="pool")
    for kind in (TYPE, OTHER_TYPE):
        airflow.task(
            lambda kind=kind: SetPoolLimitOperator(task_id="l", bucket="pool", instance_type=kind, limit=2)
        ).run()
    return Pool(aws.client("s3"))


@pytest.fixture
def queued(pool, airflow, running, make):
    """Return a task whose job fills the pool, that job's name, and a task that waits behind it."""

    def start(**options):
        first, name = running(ticket_pool="pool")
        second = airflow.task(make(**{"ticket_pool": "pool"} | options)).start().wait("deferred")
        shows(second, "Place 1")
        return first, name, second

    return start


def test_a_job_is_looked_at_ahead_of_its_poll_only_while_a_task_queues(sagemaker, pool, airflow, make, monkeypatch):
    early = []
    monkeypatch.setattr(watcher.Budget, "next_look", lambda self: early.append(True) or 0.02)
    first = airflow.task(make(ticket_pool="pool", poll_interval=NEVER)).start().wait("deferred")
    (name,) = sagemaker.jobs
    reads = sagemaker.faults.count(DESCRIBE)
    assert not early
    second = airflow.task(make(ticket_pool="pool", poll_interval=NEVER)).start().wait("deferred")
    wait_until(lambda: sagemaker.faults.count(DESCRIBE) > reads + 5, "looks between two polls")
    sagemaker.move(name, "Completed")
    first.wait("success")
    shows(second, "InProgress")
    early.clear()
    second.restart_triggerer()
    reads = sagemaker.faults.count(DESCRIBE)
    wait_until(lambda: sagemaker.faults.count(DESCRIBE) > reads, "a look with nobody in the queue")
    second.mark("failed")
    assert not early


def test_one_task_queues_runs_and_leaves_a_final_record_with_the_log(sagemaker, pool, running, write_log, airflow):
    task, name = running(ticket_pool={"bucket": "pool", "priority": "5", "label": "resnet vision"})
    assert (len(pool.held()), pool.statuses()) == (1, ["running"])
    write_log(f"{name}/algo-1-1", "the last line")
    sagemaker.move(name, "Completed")
    ticket = task.wait("success").result["ticket"]
    assert (ticket["instances"], ticket["priority"], ticket["name"][:17]) == (2, 5, "mlf-resnet-vision")
    assert ticket["granted_at"] >= ticket["requested_at"][:19]
    assert (pool.held(), pool.statuses(), pool.keys("request_tickets/")) == ([], ["completed"], [])
    assert pool.read(pool.keys("resource_pool/")[0])["LOGS"]["LOG_STREAM"] == "the last line"


def test_the_next_job_starts_with_no_worker_and_no_poll_between(sagemaker, pool, queued):
    first, name, second = queued(poll_interval=NEVER)
    at_create = []
    sagemaker.faults.add(Rule(CREATE, before=lambda _: at_create.append((sagemaker.states(), second.state))))
    sagemaker.script = [Phase("Completed")]
    sagemaker.move(name, "Completed")
    assert second.wait("success", timeout=30).result["ticket"]["queue_seconds"] >= 0
    assert at_create == [(["Completed"], "deferred")]
    assert (first.wait("success").deferrals, second.deferrals) == (1, 1)
    assert (pool.held(), pool.statuses()) == ([], ["completed"] * 2)


def test_a_hand_over_asks_sagemaker_only_whether_the_last_job_has_ended(sagemaker, queued):
    first, name, second = queued(poll_interval=NEVER)
    own, ended = second.operator.remembered["name"].encode(), []
    wait_until(lambda: sum(own in call.body for call in list(sagemaker.faults.calls)) == 2, "the trigger's own look")
    sagemaker.faults.calls.clear()
    sagemaker.faults.add(Rule(DESCRIBE, times=1000, after=lambda _: ended.append(sagemaker.states()[0] == "Completed")))
    sagemaker.script = [Phase("Completed")]
    sagemaker.move(name, "Completed")
    first.wait("success"), second.wait("success")
    calls = [call for call in sagemaker.faults.calls if call.operation in (CREATE, DESCRIBE)]
    assert [call.operation for call in calls if own in call.body] == [CREATE, DESCRIBE]
    assert sum(ended) == 2


def test_a_task_in_the_queue_does_not_ask_sagemaker(sagemaker, queued):
    _, _, second = queued()
    own = second.operator.remembered["name"].encode()

    def looks():
        return sum(call.operation == DESCRIBE and own in call.body for call in list(sagemaker.faults.calls))

    before, reads = looks(), sagemaker.faults.count("s3.GetObject")
    wait_until(lambda: sagemaker.faults.count("s3.GetObject") > reads + 10, "more looks at the pool")
    assert looks() <= before + 1


@pytest.mark.parametrize("event", ["restart_triggerer", "take_over", "crash"])
def test_a_job_that_was_started_with_nothing_stored_is_not_started_again(sagemaker, pool, queued, event):
    _, name, second = queued(retries=1)
    sagemaker.move(name, "Completed")
    shows(second, "Training")
    assert second.operator.remembered["started_at"] is None
    getattr(second, event)()
    sagemaker.move(list(sagemaker.jobs)[1], "Completed")
    (second.start() if event == "crash" else second).wait("success")
    assert (writes(sagemaker), pool.held(), pool.statuses()) == ([CREATE] * 2, [], ["completed"] * 2)


def test_a_mark_leaves_the_queue_or_stops_the_job(sagemaker, pool, queued):
    first, _, second = queued()
    second.mark("failed")
    assert len(pool.keys("mlfleet/queue/")) == 1
    sagemaker.stop_script = [Phase("Stopped")]
    first.mark("failed")
    assert (sagemaker.states(), pool.held(), pool.keys("mlfleet/queue/")) == (["Stopped"], [], [])


@pytest.mark.parametrize("options", [{"timeout": 600}, {"ticket_pool": {"bucket": "pool", "timeout": 600}}])
def test_a_wait_that_runs_out_is_no_capacity_and_leaves_the_queue(sagemaker, pool, queued, pass_deadline, options):
    _, _, second = queued(retries=1, retry_failed_workload=False, **options)
    pass_deadline()
    outcome = details(second.wait("up_for_retry"))
    assert (outcome["cause"], outcome["ticket"]["queue_seconds"] > 600) == ("capacity", True)
    assert (len(sagemaker.jobs), len(pool.keys("mlfleet/queue/"))) == (1, 1)


def test_an_error_while_leaving_the_queue_does_not_start_its_time_over(aws, pool, queued, pass_deadline):
    _, _, second = queued(ticket_pool={"bucket": "pool", "timeout": 600})
    aws.faults.inject(Fault.ERROR_AFTER, "s3.DeleteObject")
    pass_deadline()
    assert details(second.wait("failed", timeout=10))["cause"] == "capacity"
    assert (any(call.fault for call in aws.faults.calls), len(pool.keys("dead_letter_queue/"))) == (True, 1)


def test_a_refused_look_at_the_pool_costs_no_place(aws, sagemaker, queued, caplog):
    _, name, second = queued()
    aws.refuse("AccessDenied", "s3.GetObject")
    until_logged(caplog, "Cannot see")
    sagemaker.move(name, "Completed")
    shows(second, "Training")


def test_a_ticket_that_someone_ends_in_the_queue_fails_its_task(sagemaker, airflow, queued):
    _, _, second = queued(retries=1)
    ticket = second.operator.remembered["own_ticket"]["ticket"]
    airflow.task(lambda: ReleaseTicketOperator(task_id="release", ticket=ticket)).run()
    assert "cancelled by someone else" in str(second.wait("failed").error)
    assert (details(second)["cause"], len(sagemaker.jobs)) == ("ticket", 1)


def test_each_job_of_a_task_has_a_ticket_of_its_own(sagemaker, airflow, pool, make):
    sagemaker.no_capacity.add(TYPE)
    sagemaker.script = [Phase("Failed", reason="InternalServerError: oops")]
    task = airflow.task(make(ticket_pool="pool", fallback_instance_types=[OTHER_TYPE], retries=1))
    assert details(task.start().wait("up_for_retry"))["ticket"]["instance_type"] == OTHER_TYPE
    assert (pool.held(), pool.held(OTHER_TYPE)) == ([], [])
    sagemaker.no_capacity, sagemaker.script = set(), [Phase("Completed")]
    assert task.run()["ticket"]["instance_type"] == TYPE
    assert pool.statuses() == ["completed", "runtimeError", "runtimeError"]


def test_a_clear_keeps_the_place_unless_the_size_changed(pool, queued, make):
    _, _, second = queued()
    waiting = pool.keys("mlfleet/queue/")
    shows(second.clear(), "Place 1")
    assert pool.keys("mlfleet/queue/") == waiting
    resources = {"InstanceType": OTHER_TYPE, "InstanceCount": 1, "VolumeSizeInGB": 1}
    shows(second.clear(make(ticket_pool="pool", config=config(ResourceConfig=resources))), "Training")
    assert (len(pool.keys(f"mlfleet/queue/{TYPE}")), len(pool.held(OTHER_TYPE))) == (1, 1)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"ticket_pool": "None"}, "give the bucket"),
        ({"ticket_pool": "s3://pool"}, "without s3://"),
        ({"ticket_pool": {"bucket": "pool", "priorty": 1}}, "did you mean 'priority'"),
        ({"ticket_pool": {"bucket": "pool", "lease": "long"}}, "lease"),
        ({"ticket_pool": {"bucket": "pool", "job_type": "other"}}, "There is no pool"),
        ({"wait_for_completion": False}, "wait for completion"),
        ({"config": config(ResourceConfig={"InstanceType": TYPE, "InstanceCount": 3, "VolumeSizeInGB": 1})}, "limit"),
    ],
)
def test_a_wrong_pool_is_refused_before_any_job(sagemaker, airflow, pool, make, options, message):
    with pytest.raises(AirflowFailException, match=message):
        airflow.task(make(**{"ticket_pool": "pool"} | options)).run()
    assert (sagemaker.jobs, pool.keys("mlfleet/queue/")) == ({}, [])


def test_a_new_run_with_a_deleted_runs_id_ends_its_ticket_and_its_job(sagemaker, airflow, pool, make):
    shows(airflow.task(make(ticket_pool="pool"), run_id="run").start(), "InProgress")
    airflow.delete_run("dag", "run")
    renamed = make(ticket_pool="pool", config=config(TrainingJobName="renamed"))
    shows(airflow.task(renamed, run_id="run").start(), "InProgress")
    assert (sagemaker.states(), len(pool.held())) == (["Stopped", "InProgress"], 1)
