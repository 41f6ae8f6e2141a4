"""Nothing healthy is stopped: what a task does when it cannot see its work or read its request."""

import json
import math
from datetime import UTC, datetime

import pytest
from airflow.sdk import ExceptionRetryPolicy, RetryAction, RetryRule
from airflow.sdk.exceptions import AirflowFailException
from cryptography.fernet import Fernet

from mlfleet.core.airflow import internals, runtime
from mlfleet.core.clients.shared import run_sync
from mlfleet.core.clock import utcnow
from mlfleet.core.errors import CannotSee, TimedOut, Unavailable
from mlfleet.core.identity import Owner
from mlfleet.core.reconcile.goal import Restart, Terms
from mlfleet.core.reconcile.record import Record
from mlfleet.core.trigger import ReconcileTrigger
from mlfleet.sandbox.faults import Fault, Rule
from mlfleet.sandbox.processes import wait_until
from mlfleet.sandbox.simulator import IDENTITY
from tests.core.toy import ToyOperator, ToySensor
from tests.logs import until_logged


def refuse(toy, operation="read", times=math.inf):
    toy.faults.inject(Fault.ERROR, operation, times=times, status=403)


def until_blind(task):
    wait_until(lambda: task.xcom.get("status", "").startswith("Cannot see"), "the refusal to show")


def shows_a_look(toy):
    reads = toy.faults.count("read")
    wait_until(lambda: toy.faults.count("read") > reads, "the trigger to look")


@pytest.fixture
def key(monkeypatch):
    fernet = Fernet(Fernet.generate_key())
    monkeypatch.setattr(internals, "get_fernet", lambda: fernet)
    return fernet


@pytest.fixture
def file(tmp_path):
    (path := tmp_path / "request").write_text("a")
    return path


class TestRefusals:
    @pytest.mark.parametrize("operation", ["read", "start"])
    def test_before_anything_exists_they_are_a_wrong_request(self, toy, airflow, make, operation):
        refuse(toy, operation)
        assert isinstance(airflow.task(make(retries=3)).start().wait("failed").error, AirflowFailException)

    def test_the_wait_goes_on_even_with_no_retries(self, toy, running, clock):
        task = running()
        for _ in range(2):  # A good look starts the ten minutes over.
            refuse(toy)
            until_blind(task)
            clock.advance(minutes=9)
            seen = toy.faults.count("read")
            wait_until(lambda seen=seen: toy.faults.count("read") > seen + 1, "more looks")
            toy.faults.clear()
            wait_until(lambda: task.xcom["status"] == "running", "a good look")
        toy.end("succeeded")
        task.wait("success")
        assert toy.faults.count("stop") == 0

    def test_so_it_does_after_a_reply_that_makes_no_sense(self, toy, running):
        task = running()
        toy.end("<html>")
        until_blind(task)
        toy.end("succeeded")
        task.wait("success")

    def test_after_ten_minutes_the_retry_gets_the_work(self, toy, running, clock):
        task = running(retries=1)
        refuse(toy)
        until_blind(task)
        clock.advance(minutes=10)
        assert isinstance(task.wait("up_for_retry").error, CannotSee)
        assert (task.xcom["outcome"]["kind"], toy.states()) == ("cannot_see", ["running"])
        until_blind(task.start())
        toy.faults.clear()
        toy.end("succeeded")
        task.wait("success")
        assert toy.states() == ["succeeded"]

    @pytest.mark.parametrize(
        "options", [{}, {"retries": 3, "retry_policy": ExceptionRetryPolicy([RetryRule(CannotSee, RetryAction.FAIL)])}]
    )
    def test_the_last_try_waits_on(self, toy, running, clock, caplog, options):
        task = running(**options)
        refuse(toy)
        until_blind(task)
        clock.advance(minutes=11)
        until_logged(caplog, "this try goes on waiting")
        shows_a_look(toy)
        toy.faults.clear()
        toy.end("succeeded")
        task.wait("success")
        assert toy.faults.count("stop") == 0

    def test_a_retry_waits_out_a_reply_that_makes_no_sense_before_it_has_adopted(self, toy, running):
        task = running(retries=1)
        task.crash()
        toy.end("<html>")
        until_blind(task.start())
        toy.end("succeeded")
        task.wait("success")

    def test_they_do_not_put_off_the_deadline(self, toy, running, clock):
        task = running(timeout=300, retries=1)
        refuse(toy)
        clock.advance(301)
        assert isinstance(task.wait("up_for_retry").error, TimedOut)
        assert toy.states() == ["failed"]

    def test_a_refused_stop_is_sent_again(self, toy, running):
        task = running()
        refuse(toy, "stop", times=1)
        task.mark("failed")
        assert toy.states() == ["failed"]

    @pytest.mark.parametrize("style", [{"mode": "poke"}, {"mode": "reschedule"}, {"deferrable": True}])
    def test_a_sensor_waits_them_out(self, toy, airflow, style):
        task = airflow.task(lambda: ToySensor(task_id="s", poke_interval=0.02, **style)).start()
        wait_until(lambda: task.xcom.get("status"), "the first look")
        refuse(toy, times=2)
        toy.jobs["awaited"] = {"state": "running"}
        task.wait("success")


def test_scattered_throttles_after_the_deadline_do_not_end_the_wait_for_the_stop(toy, running, clock, monkeypatch):
    monkeypatch.setattr("mlfleet.core.reconcile.loop._MAX_BACKOFF_SECONDS", 0.02)
    monkeypatch.setenv("AIRFLOW__MLFLEET__RATE_LIMITS", "toy.read=10000")
    toy.stopped_state = "stopping"
    task = running(timeout=300)
    for number in range(10):
        toy.faults.inject(Fault.THROTTLE, "read", skip=3 * number + 2)
    clock.advance(301)
    wait_until(lambda: task.error or sum(bool(call.fault) for call in toy.faults.calls) == 10, "the throttles")
    toy.end("succeeded")
    task.wait("success")


class TestTheFileIsAway:
    @pytest.mark.parametrize("restart", ["start", "clear"])
    def test_the_try_fails_and_the_next_adopts(self, toy, running, file, restart):
        task = running(request=file, retries=3)
        task.crash()
        file.unlink()
        assert isinstance(getattr(task, restart)().wait("up_for_retry").error, CannotSee)
        assert toy.states() == ["running"]
        file.write_text("a")
        toy.end("succeeded")
        task.run()
        assert toy.states() == ["succeeded"]

    def test_a_clear_is_still_a_clear_once_it_is_back(self, toy, running, file):
        task = running(request=file, retries=3)
        file.unlink()
        task.clear().wait("up_for_retry")
        file.write_text("b")
        toy.first_state = "succeeded"
        task.run()
        assert toy.states() == ["failed", "succeeded"]

    def test_a_half_written_one_does_not_stop_a_retry_either(self, toy, running, file):
        task = running(request=file, retries=3)
        task.crash()
        file.write_text("")
        task.start().wait("up_for_retry")
        assert toy.states() == ["running"]

    @pytest.mark.parametrize(
        ("then", "state", "job"),
        [("comes back", "success", "succeeded"), ("stays away", "failed", "failed"), ("marked", "failed", "failed")],
    )
    @pytest.mark.parametrize("harm", ["unlink", "touch"], ids=["gone", "half written"])
    def test_the_last_try_waits_for_it(self, toy, running, file, clock, caplog, harm, then, state, job):
        task = running(request=file, retries=1, timeout=3600)
        task.crash()
        file.write_text("")
        getattr(file, harm)()
        task.start()
        until_logged(caplog, "Waiting to read the request")
        if then == "comes back":
            clock.advance(minutes=30)
            toy.end("succeeded")
            file.write_text("a")
        elif then == "marked":
            wait_until(lambda: task.operator._try.worker and task.operator._try.worker.event_loop, "the wait")
            task.mark("failed")
        else:
            wait_until(lambda: clock.advance(minutes=10) or task.error, "the deadline")
        assert (task.wait().state, toy.states()) == (state, [job])

    @pytest.mark.parametrize("ending", ["succeeded", "failed"])
    def test_with_nothing_under_way_it_is_a_wrong_request(self, toy, running, file, ending):
        task = running(request=file)
        toy.end(ending)
        task.wait()
        file.unlink()
        assert isinstance(task.clear().wait("failed").error, AirflowFailException)


@pytest.mark.parametrize("deferrable", [True])
class TestBackFromTheTriggerer:
    def hand_back(self, toy, task):
        """Make the trigger store something, for which it needs a worker."""
        toy.stopped_state = "stopping"
        deferrals = task.deferrals
        return lambda: wait_until(lambda: task.deferrals > deferrals or task.error, "the visit to a worker")

    @pytest.mark.parametrize("edit", ["unlink", "touch"])
    def test_the_task_needs_no_file(self, toy, running, file, clock, edit):
        task = running(request=file, timeout=300)
        visit = self.hand_back(toy, task)
        file.write_text("")
        getattr(file, edit)()
        clock.advance(301)
        visit()
        toy.end("succeeded")
        task.wait("success")

    def test_a_worker_with_another_key_reads_the_arguments_again(self, toy, running, clock, monkeypatch, key):
        task = running(timeout=300)
        shows_a_look(toy)
        visit = self.hand_back(toy, task)
        monkeypatch.setattr(internals, "decrypt", lambda text: text)
        clock.advance(301)
        visit()
        toy.end("succeeded")
        task.wait("success")

    def test_the_goal_is_stored_once_and_encrypted(self, toy, airflow, make, key):
        task = airflow.task(make(prefix="hunter2-")).start().wait("deferred")
        deferral = task.operator._pause(task.operator._try.goal)
        assert not any(deferral.kwargs.values())
        arguments = deferral.trigger.serialize()[1]
        assert "hunter2" not in json.dumps(arguments)
        assert b"hunter2" in key.decrypt(arguments["packed"])

    def test_the_worker_waits_if_the_triggerer_has_another_key(self, toy, airflow, make, key, monkeypatch, caplog):
        async def refuse_key(packed):
            raise Unavailable("give every component the same [core] fernet_key")

        monkeypatch.setattr("mlfleet.core.trigger.unpack_goal", refuse_key)
        task = airflow.task(make(retries=1)).start()
        until_logged(caplog, "This worker takes over the wait")
        toy.end("succeeded")
        assert (task.wait("success").deferrals, toy.states()) == (1, ["succeeded"])

    def test_a_worker_with_no_key_is_understood_by_a_triggerer_with_one(self, toy, running, key, monkeypatch):
        monkeypatch.setattr(internals, "encrypt", lambda text: text)
        task = running()
        shows_a_look(toy)
        assert task.state == "deferred"

    def test_release_0_1_kept_the_whole_goal_in_the_deferral(self, toy, airflow, make, file, key, clock):
        task = airflow.task(make(request=file, timeout=300)).start().wait("deferred")
        goal = task.operator._try.goal
        task.crash()
        file.unlink()
        path, fields = "tests.core.toy.ToyGoal", goal.model_dump(mode="json", exclude={"memory", "notes"})
        kept = {"mlfleet_goal": key.encrypt(json.dumps([path, fields]).encode()).decode()}
        task.start(deferred_to=ReconcileTrigger(path, goal.model_dump_json()), kwargs=kept).wait("deferred")
        visit = self.hand_back(toy, task)
        clock.advance(301)
        visit()
        toy.end("succeeded")
        task.wait("success")

    def test_an_expired_deferral_stops_the_work_without_the_file(self, toy, running, file):
        task = running(request=file, retries=1)
        file.unlink()
        task.expire_deferral()
        assert isinstance(task.wait("up_for_retry").error, TimedOut)
        assert toy.states() == ["failed"]

    @pytest.mark.parametrize(("retries", "state"), [(0, "running"), (1, "up_for_retry")])
    def test_a_broken_trigger_stops_nothing(self, toy, running, retries, state):
        task = running(retries=retries)
        task.expire_deferral("Trigger failure")
        wait_until(lambda: task.state == state, "the worker")
        toy.end("succeeded")
        (task.start() if retries else task).wait("success")
        assert toy.faults.count("stop") == 0


RETRY, CLEAR, CLEAR_AFTER_SUCCESS = Restart


@pytest.mark.parametrize(
    ("stored", "max_tries", "retries", "stamp", "restart"),
    [
        ({}, 2, 2, "a", RETRY),
        ({}, 2, 1, "a", RETRY),
        ({}, 2, 5, "a", RETRY),
        ({"succeeded": True}, 2, 2, "a", RETRY),
        ({}, 3, 2, "b", CLEAR),
        ({}, 3, 2, "a", CLEAR),
        ({}, 2, 1, "b", CLEAR),
        ({"succeeded": True}, 2, 1, "b", CLEAR_AFTER_SUCCESS),
        ({"succeeded": True}, 2, 1, "a", CLEAR_AFTER_SUCCESS),
        ({"clear_stamp": ""}, 2, 2, "a", RETRY),
        ({"clear_stamp": ""}, 2, 1, "a", CLEAR),
    ],
)
def test_a_clear_is_told_from_a_retry(stored, max_tries, retries, stamp, restart):
    owner = Owner(deployment="d", dag_id="dag", task_id="task", run_id="run")
    terms = Terms(owner=owner, started_at=datetime(2020, 1, 1, tzinfo=UTC))
    record = Record(**{"terms": terms, "max_tries": 2, "clear_stamp": "a"} | stored)
    assert record.restart(max_tries=max_tries, retries=retries, clear_stamp=stamp) is restart


@pytest.mark.parametrize(("old", "jobs"), [("succeeded", ["succeeded"] * 2), ("running", ["failed", "succeeded"])])
def test_a_clear_that_lowers_retries_runs_the_edited_request(toy, running, make, old, jobs):
    task = running(retries=1)
    if old == "succeeded":
        toy.end(old)
        task.wait("success")
    toy.first_state = "succeeded"
    task.clear(make(request="b", retries=0)).wait("success")
    assert (task.ti.max_tries, toy.states()) == (1, jobs)


def test_a_success_that_no_try_saw_is_adopted_by_one_clear_however_late(toy, running, clock, caplog):
    task = running()
    task.crash()
    toy.end("succeeded")
    clock.advance(days=5)
    first = task.clear().wait("success").result
    assert "To run it anew, clear the task again" in caplog.text
    toy.first_state = "succeeded"
    assert (first, task.clear().wait("success").result) == tuple(toy.jobs)


def test_the_event_of_another_tasks_trigger_is_no_verdict(toy, airflow, caplog):
    """SQLite gives a new trigger the id of one that was just deleted, and Airflow delivers events by that id."""
    marked, task = (
        airflow.task(lambda name=name: ToyOperator(task_id=name, deferrable=True)).start().wait("deferred")
        for name in ("marked", "healthy")
    )
    trigger = ReconcileTrigger.of(marked.operator._try.goal)
    marked.crash()
    task.crash()
    task.start(deferred_to=trigger).wait("deferred")
    next(iter(toy.jobs.values()))["state"] = "succeeded"
    wait_until(lambda: task.state == "success" or "This worker takes over" in caplog.text, "the event")
    toy.end("failed")
    assert (task.wait().state, toy.states()) == ("failed", ["succeeded", "failed"])


class TestTwoRunsWithOneId:
    OWNER = Owner(deployment="tests", installation=IDENTITY, dag_id="dag", task_id="toy", run_id="same")

    @pytest.mark.parametrize(("prefix", "disowned"), [("", False), ("other", True)])
    def test_the_new_one_disowns_what_it_did_not_adopt(self, toy, airflow, prefix, disowned):
        def start(prefix):
            task = airflow.task(lambda: ToyOperator(task_id="toy", prefix=prefix, deferrable=True), run_id="same")
            return task.start().wait("deferred")

        start("")
        old, created_at = next(iter(toy.jobs)), utcnow()
        airflow.delete_run("dag", "same")
        assert run_sync(runtime.holding(self.OWNER)) is None
        start(prefix)
        holding = run_sync(runtime.holding(self.OWNER))
        assert holding.disowns(old, created_at) is disowned
        assert not holding.disowns(list(toy.jobs)[-1], utcnow())

    def test_a_task_says_what_it_holds_before_it_starts_it(self, toy, airflow, make):
        task, said = airflow.task(make(retries=1), run_id="same"), []
        toy.faults.add(Rule("start", times=2, before=lambda _: said.append(task.xcom["work"])))
        toy.first_state = "failed"
        task.start().wait("up_for_retry").start().wait("failed")
        assert [each["name"] for each in said] == list(toy.jobs)
        assert said[0]["since"] == said[1]["since"]
