"""A ticket whose work is not a job: it is held while its DAG run works on it."""

import pytest
from airflow.sdk import BaseOperator
from airflow.sdk.exceptions import AirflowFailException

from mlfleet.core.identity import Owner
from mlfleet.pool.store.runs import work_lives
from mlfleet.sandbox.simulator import Simulator
from tests.pool.scene import POOL


@pytest.mark.parametrize(
    ("index", "states", "given", "lives"),
    [
        (-1, {"acquire": "success", "work": "running"}, {}, True),
        (-1, {"acquire": "success", "work": "deferred"}, {}, True),
        (-1, {"acquire": "success", "work": None}, {}, True),
        (-1, {"acquire": "success", "work": None}, {"active": False}, False),
        (-1, {"acquire": "success", "work": "up_for_retry"}, {"active": False}, False),
        (-1, {"work": "up_for_reschedule", "next_acquire": "deferred"}, {"waiters": 1}, True),
        (-1, {"acquire": "success", "work": "up_for_retry"}, {"by_hand": True}, True),
        (-1, {"acquire": "success", "work": "failed"}, {"by_hand": True, "active": False}, False),
        (-1, {"work": "failed", "release": "running"}, {"by_hand": True, "active": False}, True),
        (-1, {"acquire": "success", "next_acquire": "deferred"}, {"waiters": 1}, False),
        (-1, {"work": "running", "next_acquire": "deferred"}, {"waiters": 1}, True),
        (1, {"work_1": "running", "acquire_2": "deferred"}, {"waiters": 1}, True),
        (1, {"work_1": "failed", "work_11": "running"}, {"waiters": 1}, False),
        (1, {"work_on_all": "running"}, {}, True),
    ],
)
def test_whether_a_run_may_be_working_on_a_ticket(index, states, given, lives):
    owner = Owner(deployment="d", dag_id="dag", task_id="acquire", run_id="run", map_index=index)
    assert work_lives(owner, states, **{"active": True, "by_hand": False, "waiters": 0} | given) is lives


def at_work(scene, *, by_hand):
    """Return a ticket with a lease of 60 s, and a plain task that has been working on it for 75 s."""
    ticket = scene.airflow.task(scene.acquirer(4, lease=60), run_id="run").run()
    if by_hand:
        scene.update(ticket, "running")
    work = scene.airflow.task(lambda: BaseOperator(task_id="work"), run_id="run")
    work.state = "running"
    scene.let_pass(seconds=75)
    return ticket, work


@pytest.mark.parametrize("by_hand", [True, False])
def test_a_pass_renews_it_while_the_work_lives_and_frees_it_afterwards(scene, by_hand):
    ticket, work = at_work(scene, by_hand=by_hand)
    assert scene.sweep(dry_run=True) == []
    assert (scene.sweep(), scene.held()) == ([], {ticket["name"]: 4})
    work.state = "failed"
    assert scene.sweep() == []
    scene.let_pass(seconds=75)
    assert scene.sweep() == [f"free {ticket['name']}"]


def test_it_is_held_while_airflow_does_not_answer(scene):
    _, work = at_work(scene, by_hand=False)
    work.state, scene.airflow.unreachable = "failed", True
    assert scene.sweep() == []


def test_a_job_can_start_on_it_after_long_preparation(scene):
    ticket, _ = at_work(scene, by_hand=False)
    assert scene.record_job(ticket) is None


def test_it_is_held_for_work_that_follows_its_job(scene, jobs):
    ticket, _ = at_work(scene, by_hand=False)
    scene.record_job(ticket)
    jobs.live["job"] = False
    scene.let_pass(seconds=75)
    assert scene.sweep() == []


@pytest.mark.parametrize("work", ["plain", "by hand", "after a job"])
def test_no_other_airflow_frees_it_however_long_the_work_takes(scene, jobs, work):
    ticket, _ = at_work(scene, by_hand=work == "by hand")
    if work == "after a job":
        scene.record_job(ticket)
        jobs.live["job"] = False
    with Simulator(identity="f" * 12):
        for minutes in (31, 60 * 24 * 7):
            scene.let_pass(minutes=minutes)
            assert (scene.sweep(), scene.held()) == ([], {ticket["name"]: 4})
    assert scene.release(ticket)["status"] == "completed"


@pytest.mark.parametrize("sweeps", [1, 2], ids=["in the ledger", "forgotten"])
def test_a_ticket_that_lapsed_under_work_cannot_be_called_completed(scene, sweeps):
    ticket, work = at_work(scene, by_hand=False)
    work.state = "failed"
    scene.grant() if sweeps == 1 else scene.sweep()
    for end in (scene.release, lambda ticket: scene.update(ticket, "completed")):
        with pytest.raises(AirflowFailException, match=r"was taken away \(lapsed\)"):
            end(ticket)
    assert scene.read(POOL + scene.keys()[0])["REASON"] == "lapsed"
    assert scene.release(ticket, status="runtimeError")["released"]


def test_a_new_run_with_a_deleted_runs_id_does_not_queue_behind_its_ticket(scene, jobs):
    old = scene.airflow.task(scene.acquirer(3), run_id="run").run()
    sibling = scene.airflow.task(scene.acquirer(1, task_id="Acquire"), run_id="run").run()
    scene.airflow.delete_run("dag", "run")
    new = scene.airflow.task(scene.acquirer(3, timeout=30), run_id="run").run()
    assert scene.held() == {new["name"]: 3, sibling["name"]: 1}
    assert scene.keys(POOL + old["name"]) == ["#3-runtimeError.json"]


def test_a_deleted_runs_ticket_is_not_kept_by_the_new_runs_work(scene):
    old, _ = at_work(scene, by_hand=True)
    scene.airflow.delete_run("dag", "run")
    scene.set_limit(1, "elsewhere")
    scene.airflow.task(scene.acquirer(instance_type="elsewhere"), run_id="run").run()
    scene.airflow.run_states["dag", "run"] = "running"
    assert scene.sweep() == [f"free {old['name']}"]
