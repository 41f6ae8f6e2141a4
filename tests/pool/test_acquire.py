import json
import math
import re

import pytest
from airflow.sdk.exceptions import AirflowFailException

from mlfleet.core.airflow import metrics, runtime
from mlfleet.core.clients.shared import run_sync
from mlfleet.core.errors import NoCapacity
from mlfleet.pool import SetPoolLimitOperator, upkeep
from mlfleet.pool.store import runs
from mlfleet.sandbox.faults import Fault, Rule
from mlfleet.sandbox.processes import wait_until
from tests.pool.scene import BUCKET, CPU, GPU, LEDGER, POOL, ref


def name_of(task):
    return json.loads(task.store["mlfleet"])["memory"]["ticket"]["name"]


def test_a_ticket_goes_through_the_established_keys(scene, jobs):
    ticket = scene.acquire("3")
    name = ticket["name"]
    assert re.fullmatch(r"[^.#/]+_\d{4}(-\d\d){5}", name)
    assert (ticket["system"], ticket["bucket"], ticket["owner"]["task_id"]) == ("pool", BUCKET, "acquire")
    assert (scene.keys(), scene.queued()) == ([f"{name}#3-preparing.json"], [])
    assert scene.record_job(ticket) is None
    assert scene.keys() == [f"{name}#3-running.json"]
    jobs.live["job"] = False
    assert scene.release(ticket, report="<testsuite/>") == {"ticket": name, "status": "completed", "released": True}
    assert scene.keys() == [f"{name}#3-completed.json"]
    assert scene.read(POOL + scene.keys()[0]) == {
        "REQUEST_TICKET_KEY": f"request_tickets/{name}.json",
        "STATUS": "completed",
        "INSTANCE_TYPE": GPU,
        "EXECUTOR_ARN": None,
        "INSTANCES_NUM": 3,
        "LOGS": {"LOG_STREAM": "", "XML_REPORT": "<testsuite />"},
    }
    assert (scene.held(), scene.keys("mlfleet/queue/")) == ({}, [])


def test_a_waiter_says_where_it_stands_and_gets_what_is_released(scene, deferrable, monkeypatch):
    timings = []
    monkeypatch.setattr(metrics, "timing", lambda name, seconds, **tags: timings.append((name, tags)))
    first = scene.acquire(3)
    task = scene.queue(2, deferrable=deferrable)
    assert task.xcom["status"] == (
        f"Place 1 in the queue of {GPU}-training; 3 of 4 instances are held, by {first['name']} (3)"
    )
    request = scene.read(f"request_tickets/{name_of(task)}.json")
    assert (request["INSTANCES_NUM"], request["TIMESTAMP"]) == (2, name_of(task)[-19:])
    scene.release(first)
    ticket = task.wait("success").result
    assert scene.held() == {ticket["name"]: 2}
    assert ticket["queue_seconds"] > 0
    assert timings.count(("pool.queue_time", {"pool": f"{GPU}-training"})) == 2


def test_priority_goes_before_arrival(scene):
    first = scene.acquire(4)
    early, urgent = scene.queue(4), scene.queue(4, priority="1")
    scene.waiting(early, "Place 2")
    scene.release(first)
    assert [urgent.wait("success").result["name"]] == list(scene.held())


def test_a_timeout_leaves_the_queue_with_a_dead_letter_and_a_retry_queues_anew(scene, airflow, deferrable):
    first = scene.acquire(4)
    task = airflow.task(scene.acquirer(timeout=0.5, retries=1, deferrable=deferrable)).start().wait("up_for_retry")
    name = name_of(task)
    assert isinstance(task.error, NoCapacity)
    assert task.xcom["outcome"]["details"]["ticket"] == name
    assert (scene.keys("dead_letter_queue/"), scene.queued()) == ([f"{name}-timeout.json"], [])
    assert scene.read(f"dead_letter_queue/{name}-timeout.json")["INSTANCES_NUM"] == 1
    scene.release(first)
    assert task.run()["name"] != name


@pytest.mark.parametrize("state", ["failed", "success"])
def test_a_marked_waiter_leaves_the_queue(scene, deferrable, state):
    scene.acquire(4)
    scene.queue(deferrable=deferrable).mark(state)
    assert (scene.queued(), scene.keys("dead_letter_queue/"), len(scene.keys("mlfleet/queue/"))) == ([], [], 1)


def test_a_takeover_and_a_clear_keep_the_place(scene):
    first = scene.acquire(4)
    task = scene.queue()
    name = name_of(task)
    task.take_over()
    scene.waiting(task.wait("deferred").clear())
    scene.release(first)
    assert task.wait("success").result["name"] == name


@pytest.mark.parametrize(
    ("fault", "status"), [(Fault.LOSE_REPLY, 0), (Fault.THROTTLE, 0), (Fault.ERROR, 409), (Fault.ERROR_AFTER, 412)]
)
def test_a_fault_on_the_grant_grants_once(scene, fault, status):
    # The request, its key in the queue, and the store's two probes come first.
    scene.aws.faults.inject(fault, "s3.PutObject", skip=4, status=status)
    ticket = scene.acquire(4)
    assert [call.target for call in scene.aws.faults.calls if call.fault] == [f"/{BUCKET}/{LEDGER}"]
    assert scene.held() == {ticket["name"]: 4}


def test_an_outage_is_not_taken_for_a_cancellation(scene):
    first = scene.acquire(4)
    task = scene.queue()
    scene.aws.faults.inject(Fault.ERROR, "s3.ListObjectsV2", times=math.inf)
    wait_until(lambda: any(call.fault for call in scene.aws.faults.calls), "a failed listing")
    scene.aws.faults.clear()
    scene.release(first)
    task.wait("success")


def test_a_clear_after_success_keeps_a_held_ticket_and_replaces_a_released_one(scene, airflow, jobs):
    task = airflow.task(scene.acquirer(4))
    ticket = task.run()
    scene.record_job(ticket)
    assert task.clear().wait("success").result["name"] == ticket["name"]
    assert scene.keys() == [f"{ticket['name']}#4-running.json"]
    jobs.live["job"] = False
    scene.release(ticket)
    again = task.clear().wait("success").result
    assert again["name"] != ticket["name"]
    assert scene.held() == {again["name"]: 4}


def test_a_changed_request_waits_for_the_old_job_to_stop(scene, airflow, jobs):
    scene.set_limit(4, CPU)
    task = airflow.task(scene.acquirer(2))
    old = task.run()
    scene.record_job(old)
    jobs.live["job"] = True
    scene.waiting(task.clear(scene.acquirer(2, instance_type=CPU)), "to stop")
    assert ("job" in jobs.stopped, scene.held(), scene.held(CPU)) == (True, {old["name"]: 2}, {})
    jobs.live["job"] = False
    new = task.wait("success").result
    assert (scene.held(), scene.held(CPU)) == ({}, {new["name"]: 2})


def test_a_request_edited_into_a_wrong_one_gives_up_its_ticket(scene):
    scene.acquire(4)
    scene.queue().clear(scene.acquirer("many")).wait("failed")
    assert scene.queued() == []


def test_a_dead_waiters_grant_lapses(scene):
    first = scene.acquire(4)
    dead = scene.queue(4)
    dead.crash()
    alive = scene.queue(4)
    scene.release(first)
    scene.until(lambda: list(scene.held()) == [name_of(dead)])
    scene.let_pass(minutes=4)
    assert [alive.wait("success").result["name"]] == list(scene.held())
    assert scene.keys("dead_letter_queue/") == [f"{name_of(dead)}-lapsed.json"]


def test_a_waiter_that_stalls_past_its_lease_queues_again(scene, monkeypatch):
    def stall(_):
        scene.let_pass(hours=1)
        with monkeypatch.context() as patch:  # As if the task had been between two tries, in a paused run.
            patch.setattr(runs, "work_lives", lambda *_, **__: False)
            scene.sweep()
            scene.sweep()

    # Its `preparing` key is written, and the deletion of its request then fails after a long time.
    scene.aws.faults.add(Rule("s3.DeleteObject", Fault.ERROR, before=stall))
    ticket = scene.acquire(4)
    assert scene.held() == {ticket["name"]: 4}
    keys = scene.keys()
    assert sorted(key.rpartition("-")[2] for key in keys) == ["preparing.json", "runtimeError.json"]


def test_a_cancelled_waiter_fails_and_says_so(scene):
    scene.acquire(4)
    task = scene.queue(retries=3)
    run_sync(upkeep.end_ticket(ref(), name_of(task)))
    assert "cancelled by someone else" in str(task.wait("failed").error)


def test_a_newer_duplicate_supersedes_a_waiting_ticket(scene):
    scene.acquire(4, duplicate_key="pr/1")
    older, other = scene.queue(duplicate_key="pr/1"), scene.queue(duplicate_key="pr/2")
    newer = scene.queue(duplicate_key="pr/1")
    assert "superseded" in str(older.wait("failed").error)
    assert scene.keys("duplicate_pr_requests/") == [f"{name_of(older)}-duplicatePR.json"]
    assert (other.state, newer.state, len(scene.held())) == ("deferred", "deferred", 1)


def test_lowering_the_limit_evicts_nobody_and_refuses_what_can_never_fit(scene, airflow):
    ticket = scene.acquire(4)
    big, small = scene.queue(3), scene.queue(1)
    lower = airflow.task(lambda: SetPoolLimitOperator(task_id="limit", bucket=BUCKET, instance_type=GPU, limit="2"))
    assert lower.run() == {"pool": f"{GPU}-training", "limit": 2, "in_use": 4}
    assert "over the limit" in str(big.wait("failed").error)
    assert scene.keys("dead_letter_queue/") == [f"{name_of(big)}-overLimit.json"]
    assert (small.state, scene.held()) == ("deferred", {ticket["name"]: 4})


def test_run_one_task_at_a_time_it_does_not_wait_on_its_own_run(scene, airflow, monkeypatch):
    monkeypatch.setattr(runtime, "runs_inline", lambda: True)
    other = scene.acquire(2)
    airflow.task(scene.acquirer(2), run_id="run", map_index=0).run()
    with pytest.raises(AirflowFailException, match="one task at a time"):
        airflow.task(scene.acquirer(3), run_id="run", map_index=1).run()
    assert scene.queued() == []
    patient = scene.waiting(airflow.task(scene.acquirer(2), run_id="run", map_index=2).start())
    scene.release(other)
    patient.wait("success")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"instances": 5}, "instances: 5 is over the limit .* 4"),
        ({"instances": 0}, "instances: '0' is not a whole number from 1 to"),
        ({"instances": True}, "instances: 'True' is not a whole number"),
        ({"instances": "2.5"}, "instances: '2.5' is not a whole number"),
        ({"priority": 101}, "priority: '101' is not a whole number from -100 to 100"),
        ({"lease": "soon"}, "lease: 'soon' is not a duration"),
        ({"instance_type": "ml/g5"}, "instance_type: .*ml.g5.12xlarge"),
        ({"job_type": "a-b"}, "job_type: .*training"),
        ({"bucket": "s3://tickets"}, "bucket: .*without s3://"),
        ({"bucket": "missing"}, "no bucket 'missing'"),
        ({"instance_type": CPU}, "no pool ml.c5.9xlarge-training .*set-limit"),
    ],
)
def test_a_wrong_request_is_refused_and_creates_nothing(scene, options, message):
    before = scene.keys(""), scene.body(LEDGER)
    with pytest.raises(AirflowFailException, match=message):
        scene.acquire(retries=2, **options)
    assert (scene.keys(""), scene.body(LEDGER)) == before


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (b"", "damaged"),
        (b'{"format": 1, "limit": 4, "hold', "damaged"),
        (b'{"format": 1, "limit": 4}', "damaged"),
        (b"[]", "damaged"),
        (b'{"format": 2, "limit": 4, "holders": {}}', "has format 2"),
    ],
)
def test_an_unreadable_ledger_stops_admission_and_is_left_alone(scene, body, message):
    scene.acquire(4)
    task = scene.queue()
    scene.put(LEDGER, body)
    wait_until(lambda: task.xcom["status"].startswith("Cannot see"), "the wait for a mended ledger")
    assert re.search(f"{LEDGER} .*{message}", task.xcom["status"])
    task.mark("failed")
    with pytest.raises(Exception, match=message):
        scene.set_limit(8)
    assert (scene.body(LEDGER), scene.queued()) == (body, [])


def test_a_newer_key_in_the_queue_is_refused_by_name(scene):
    scene.put(f"mlfleet/queue/{GPU}-training/2#whatever")
    with pytest.raises(AirflowFailException, match="2#whatever has format 2"):
        scene.acquire()


@pytest.mark.parametrize("header", ["If-Match", "If-None-Match"])
def test_a_store_that_ignores_conditions_is_refused(scene, monkeypatch, header):
    moto = scene.aws.moto

    def careless(request):
        del request.headers[header]
        return moto(request)

    monkeypatch.setattr(scene.aws, "moto", careless)
    with pytest.raises(Exception, match="ignores conditional writes"):
        scene.set_limit(4, CPU)
    with pytest.raises(AirflowFailException, match="ignores conditional writes"):
        scene.acquire()
    assert (scene.held(), scene.queued(), scene.keys("mlfleet/pools/")) == ({}, [], [f"{GPU}-training.json"])
