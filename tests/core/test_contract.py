import asyncio
import json
import math
import threading
import time
from datetime import timedelta
from types import SimpleNamespace

import pytest
from airflow.sdk import Asset, AssetAlias
from airflow.sdk.exceptions import AirflowFailException, AirflowSensorTimeout

from mlfleet.core.clock import utcnow
from mlfleet.core.errors import TimedOut, WorkFailed
from mlfleet.core.identity import Owner
from mlfleet.core.reconcile.goal import Terms
from mlfleet.core.trigger import ReconcileTrigger
from mlfleet.sandbox.faults import Fault, Rule
from mlfleet.sandbox.processes import wait_until
from mlfleet.sandbox.simulator import IDENTITY
from tests.core.toy import ToyOperator, ToySensor, ToyWatch


def test_a_job_runs_once_and_its_outcome_is_published(toy, running):
    task = running()
    toy.end("succeeded")
    assert task.wait("success").result == next(iter(toy.jobs))
    assert task.xcom["outcome"] == {"kind": "done"}
    assert toy.faults.count("start") == 1


@pytest.mark.parametrize("fault", list(Fault))
@pytest.mark.parametrize("operation", ["read", "start"])
def test_a_passing_fault_starts_nothing_twice(toy, airflow, make, fault, operation):
    toy.first_state = "succeeded"
    toy.faults.inject(fault, operation)
    airflow.task(make()).run()
    assert toy.states() == ["succeeded"]


@pytest.mark.parametrize("moment", ["before", "after"])
def test_a_retry_adopts_what_a_dead_worker_started(toy, airflow, make, moment):
    toy.first_state = "succeeded"
    task = airflow.task(make(retries=1))
    toy.faults.add(Rule("start", **{moment: lambda _: task.crash()}))
    task.start().wait("crashed").run()
    assert toy.states() == ["succeeded"]


def test_failed_work_fails_the_try_and_starts_again_under_a_new_name(toy, running):
    task = running(retries=1)
    toy.end("failed")
    assert isinstance(task.wait("up_for_retry").error, WorkFailed)
    assert task.xcom["outcome"]["kind"] == "work_failed"
    toy.first_state = "succeeded"
    task.run()
    assert toy.states() == ["failed", "succeeded"]


def test_a_clear_adopts_the_same_request(toy, running):
    task = running().clear()
    wait_until(lambda: task.xcom.get("status") == "running", "the adoption")
    assert toy.states() == ["running"]


def test_a_clear_stops_a_changed_request_before_starting_the_new(toy, running, make):
    running().clear(make(request="b"))
    wait_until(lambda: len(toy.jobs) == 2, "the new job")
    assert [call.operation for call in toy.faults.calls if call.method != "GET"] == ["start", "stop", "start"]


def test_a_clear_into_a_wrong_request_stops_the_old_work(toy, running, make):
    task = running(retries=2).clear(make(request="", retries=2))
    assert isinstance(task.wait("failed").error, AirflowFailException)
    assert toy.states() == ["failed"]


def test_success_runs_again_after_a_clear_but_not_after_a_retry(toy, airflow, make):
    toy.first_state = "succeeded"
    task = airflow.task(make(retries=1))
    first = task.run()
    assert task.run() == first
    assert task.clear().wait("success").result != first


def test_an_old_success_is_not_reported_for_a_run_that_reuses_its_id(toy, airflow, make):
    toy.first_state = "succeeded"
    assert airflow.task(make(), run_id="same").run() != airflow.task(make(), run_id="same").run()


@pytest.mark.parametrize("state", ["failed", "success", "skipped"])
def test_a_mark_stops_the_work(toy, running, state):
    running().mark(state)
    assert toy.states() == ["failed"]
    assert toy.faults.count("stop") == 1


def test_a_kill_stops_nothing_when_the_state_cannot_be_read(toy, airflow, running):
    task = running()
    airflow.unreachable = True
    task.mark("failed")
    assert toy.states() == ["running"]


@pytest.mark.parametrize("limit", [{"timeout": 1}, {"execution_timeout": timedelta(seconds=1)}])
def test_the_deadline_stops_the_work(toy, airflow, make, limit):
    toy.faults.add(Rule("stop", Fault.ERROR))
    with pytest.raises(TimedOut):
        airflow.task(make(**limit)).run()
    assert "running" not in toy.states()


def test_our_own_stop_is_a_timeout_even_if_its_reply_is_lost(toy, running):
    toy.faults.inject(Fault.LOSE_REPLY, "stop")
    assert isinstance(running(timeout=2).wait("failed").error, TimedOut)


def test_work_that_finishes_as_it_is_stopped_is_a_success(toy, running):
    toy.stopped_state = "succeeded"
    running(timeout=2).wait("success")
    assert toy.faults.count("stop") == 1


def test_an_outage_past_the_deadline_fails_the_task_and_still_sends_a_stop(toy, running):
    task = running(timeout=2, retries=1)
    toy.faults.inject(Fault.ERROR, "read", times=math.inf)
    assert "not answering" in str(task.wait("up_for_retry").error)
    assert toy.states() == ["failed"]


def test_vanished_work_is_a_failure(toy, running):
    task = running()
    toy.jobs.clear()
    assert "vanished" in str(task.wait("failed").error)
    assert toy.faults.count("start") == 1


def test_a_foreign_job_is_neither_adopted_nor_stopped(toy, airflow, make):
    toy.first_state = "succeeded"
    name = airflow.task(make(), run_id="same").run()
    toy.jobs[name] = {"state": "running", "tags": {}}
    assert airflow.task(make(), run_id="same").run() != name
    assert toy.states() == ["running", "succeeded"]


@pytest.mark.parametrize("options", [{"request": ""}, {"timeout": "soon"}, {"poll_interval": -1}])
def test_wrong_input_is_not_retried_and_reaches_no_service(toy, airflow, make, options):
    task = airflow.task(make(retries=3, **options)).start().wait("failed")
    assert str(task.error).startswith(next(iter(options)))
    assert toy.faults.count() == 0


def test_state_from_a_newer_release_is_refused_and_kept(toy, airflow, make):
    task = airflow.task(make())
    task.store["mlfleet"] = stored = json.dumps({"format": 2})
    with pytest.raises(AirflowFailException, match="format 2"):
        task.run()
    assert task.store["mlfleet"] == stored


@pytest.mark.parametrize("deferrable", [True])
class TestDeferred:
    @pytest.mark.parametrize("event", ["restart_triggerer", "take_over"])
    def test_a_handover_stops_nothing(self, toy, running, event):
        task = running()
        getattr(task, event)()
        assert toy.states() == ["running"]
        toy.end("succeeded")
        task.wait("success")

    def test_a_triggerer_that_wakes_after_a_real_success_withdraws_nothing(self, toy, airflow, running):
        task = running()
        stale = task._life.trigger
        toy.end("succeeded")
        task.wait("success")
        airflow.in_triggerer(stale.on_kill())
        assert toy.faults.count("stop") == 0

    def test_a_mark_that_lands_just_before_the_deferral_stops_the_work(self, toy, airflow, make):
        task = airflow.task(make())
        toy.faults.add(Rule("start", after=lambda _: setattr(task, "state", "failed")))
        task.start()
        wait_until(lambda: task.error, "the try to end")
        assert (toy.states(), task.deferrals) == (["failed"], 0)

    def test_a_mark_waits_for_a_start_that_is_on_its_way(self, toy, airflow, make):
        toy.faults.inject(Fault.ERROR, "start", times=math.inf)
        task, sent = airflow.task(make()).start().wait("deferred"), threading.Event()
        toy.faults.clear()
        toy.faults.add(Rule("start", before=lambda _: (sent.set(), time.sleep(0.5))))
        assert sent.wait(30)
        task.mark("failed")
        assert wait_until(toy.states, "the start to land") == ["failed"]

    def test_a_worker_goes_on_when_the_deferral_expires(self, toy, running):
        task = running(timeout=2)
        task.expire_deferral()
        assert isinstance(task.wait("failed").error, TimedOut)
        assert toy.states() == ["failed"]


@pytest.mark.parametrize("deferrable", [False])
def test_a_worker_shutdown_leaves_the_work_for_the_retry(toy, running):
    task = running(retries=1)
    task.shut_down_worker()
    task.wait("up_for_retry")
    assert toy.states() == ["running"]


@pytest.mark.parametrize("style", [{"mode": "poke"}, {"mode": "reschedule"}, {"deferrable": True}])
class TestSensor:
    def test_it_waits(self, toy, airflow, style):
        task = airflow.task(lambda: ToySensor(task_id="s", poke_interval=0.02, **style)).start()
        wait_until(lambda: toy.faults.count() > 2, "a few looks")
        toy.jobs["awaited"] = {"state": "running"}
        assert task.wait("success").result == "awaited"

    def test_a_timeout_is_final(self, toy, airflow, style):
        task = airflow.task(lambda: ToySensor(task_id="s", poke_interval=0.05, timeout=0.3, retries=1, **style))
        assert isinstance(task.start().wait("failed").error, AirflowSensorTimeout)

    def test_soft_fail_skips(self, toy, airflow, style):
        task = airflow.task(lambda: ToySensor(task_id="s", timeout=0.1, soft_fail=True, **style))
        assert task.start().wait().state == "skipped"


@pytest.mark.parametrize("wrong", [{"timeout": "soon"}, {"poll_interval": -1}])
def test_a_clear_into_a_wrong_duration_stops_the_old_job(toy, running, make, wrong):
    assert isinstance(running().clear(make(**wrong)).wait("failed").error, AirflowFailException)
    assert toy.states() == ["failed"]


def test_a_retry_reports_the_failure_of_its_own_job_even_if_the_start_lost_its_reply(toy, airflow, make):
    toy.first_state = "failed"
    task = airflow.task(make(retries=1))
    toy.faults.add(Rule("read", skip=1, before=lambda _: task.crash()))
    task.start().wait("crashed")
    toy.faults.inject(Fault.LOSE_REPLY, "start")
    assert isinstance(task.start().wait("failed").error, WorkFailed)
    assert toy.states() == ["failed"]


def test_a_mapped_task_asks_only_for_its_own_state(toy, airflow, monkeypatch):
    asked, send = [], airflow.send
    monkeypatch.setattr(airflow, "send", lambda msg: asked.append(msg) or send(msg))
    airflow.task(lambda: ToyOperator(task_id="toy", deferrable=True), map_index=7).start().wait("deferred")
    assert {msg.map_index for msg in asked if msg.type == "GetTaskStates"} == {7}


@pytest.mark.parametrize("safe", [False, True])
def test_a_quick_verdict_is_held_back_only_under_an_executor_that_needs_it(toy, airflow, monkeypatch, safe):
    naps, sleep = [], asyncio.sleep
    monkeypatch.setattr(asyncio, "sleep", lambda seconds: naps.append(seconds) or sleep(0))
    toy.jobs["awaited"] = {"state": "running"}
    airflow.task(lambda: ToySensor(task_id="task"), run_id="run")
    owner = Owner(deployment="tests", installation=IDENTITY, dag_id="dag", task_id="task", run_id="run")
    terms = Terms(owner=owner, started_at=utcnow(), resumes_safely=safe)
    trigger = ReconcileTrigger.of(ToyWatch(terms=terms, name="awaited"))
    trigger.task_instance = SimpleNamespace(task_id="task")
    monkeypatch.setattr("mlfleet.core.trigger._HANDOVER_SECONDS", 1000)

    async def first_event():
        return await anext(trigger.run())

    assert json.loads(airflow.in_triggerer(first_event()).payload)["exit"] == "done"
    assert (max(naps, default=0) > 900) is not safe


class Reporting(ToyOperator):
    output_key = "uri"

    def deliver(self, result, context):
        return {"name": result, "uri": "s3://models/a", "status": "Completed", "reason": None}


@pytest.mark.parametrize(("push", "keys"), [(True, {"name", "uri"}), (False, set())])
def test_a_result_can_be_indexed_and_an_outlet_gets_its_address(toy, airflow, deferrable, caplog, push, keys):
    toy.first_state, model = "succeeded", Asset("model")
    options = {"outlets": [model, AssetAlias("models")], "do_xcom_push": push, "deferrable": deferrable}
    task = airflow.task(lambda: Reporting(task_id="toy", **options))
    result = task.run()
    own = {key: value for key, value in task.xcom.items() if key not in ("status", "outcome", "work", "return_value")}
    assert (own, task.xcom["status"]) == ({key: result[key] for key in keys}, "Succeeded")
    assert task.outlet_events[model].extra == {"uri": "s3://models/a"}
    assert "The output is at s3://models/a" in caplog.text
