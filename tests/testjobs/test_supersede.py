"""Runs that share a key, in the simulator. ``tests/pipeline/test_ci.py`` has two on a live Airflow."""

from datetime import UTC, datetime
from types import SimpleNamespace

import pytest
from airflow.sdk import DAG, BaseOperator

from mlfleet.core.airflow import runtime
from mlfleet.sandbox.processes import wait_until
from mlfleet.testjobs.run.supersede import SupersedeOperator


class Triggered(SupersedeOperator):
    def __init__(self, *, minute, **kwargs):
        super().__init__(**kwargs)
        self.run_after = datetime(2026, 1, 1, 0, minute, tzinfo=UTC)

    def goal(self, terms, context):
        return super().goal(terms, context | {"dag_run": SimpleNamespace(run_after=self.run_after, clear_number=0)})


@pytest.fixture
def start(airflow, monkeypatch):
    """Start a run whose mapped task is in the given states. Return its watcher, those instances and a teardown."""

    async def skip_tasks(tasks):
        # As Airflow does it: within the run that has just said that it is superseded, and not a running task.
        runs = {task.ti.run_id for task in airflow.tasks if task.xcom.keys() & {"superseded_by", "overdue_after"}}
        for task in airflow.tasks:
            if task.ti.run_id in runs and (task.ti.task_id, task.ti.map_index) in tasks and task.state != "running":
                task.state = "skipped"

    monkeypatch.setattr(runtime, "skip_tasks", skip_tasks)

    def start(minute, *states, key="pr-7", time_limit=None):
        def make(task_id):
            with DAG("dag") as dag:
                BaseOperator(task_id="train") >> BaseOperator(task_id="release").as_teardown()
                Triggered(task_id="supersede", key=key, time_limit=time_limit, minute=minute, poll_interval=0.02)
            return dag.get_task(task_id)

        def add(task_id, state=None, map_index=-1):
            task = airflow.task(lambda: make(task_id), run_id=f"run-{minute}", map_index=map_index)
            task.state = state
            return task

        trains, release = [add("train", state, index) for index, state in enumerate(states)], add("release")
        return add("supersede").start(), trains, release

    return start


def states(tasks):
    return [task.state for task in tasks]


@pytest.mark.parametrize("order", [(1, 2), (2, 1)], ids=["in order", "the older starts late"])
def test_the_run_that_was_triggered_first_ends_itself(start, airflow, order):
    runs = {}
    for minute in order:
        runs[minute] = start(minute, "success", "deferred", None, "scheduled", "up_for_retry")
        runs[minute][0].wait("deferred", "success")
    (older, its_trains, its_release), (newer, trains, _) = runs[1], runs[2]
    assert older.wait().result == {"superseded_by": "run-2"}
    assert (states(its_trains), its_release.state) == (["success", *["skipped"] * 4], None)
    assert "skipped" not in states(trains)
    for train in trains:
        train.state = "success"
    assert (newer.wait().result, airflow.variables) == ({"superseded_by": None}, {})


def test_a_task_that_holds_something_and_has_no_hook_just_now_is_skipped_once_it_has_one(start):
    older, trains, _ = start(1, "running", "queued", None)
    trains[1].xcom["status"] = "Training"
    start(2, "deferred")
    wait_until(lambda: trains[2].state == "skipped", "the first skip")
    assert (states(trains[:2]), older.result) == (["running", "queued"], None)
    trains[0].state = trains[1].state = "deferred"
    assert (older.wait().state, states(trains)) == ("success", ["skipped"] * 3)


def test_a_newer_run_that_is_over_at_once_still_ends_the_older(start):
    older, trains, _ = start(1, "deferred")
    older.wait("deferred").crash()
    newer = start(2, "failed")[0]
    wait_until(lambda: newer.xcom.get("status") == "Ending the older run run-1", "the newer run to wait")
    assert older.run() == {"superseded_by": "run-2"}
    assert (newer.wait().state, states(trains)) == ("success", ["skipped"])


@pytest.mark.parametrize("other", ["another key", "marked", "ended with no hook"])
def test_only_a_live_run_with_the_same_key_supersedes(start, airflow, other):
    newer = start(2, "deferred", key="pr-8" if other == "another key" else "pr-7")[0].wait("deferred")
    if other == "marked":
        newer.mark("failed")
        assert airflow.variables == {}
    elif other == "ended with no hook":
        newer.crash()
        newer.state = "failed"
    older, trains, _ = start(1, "deferred")
    assert older.wait("deferred").xcom["status"] == "Holding the key 'pr-7'"
    assert (states(trains), len(airflow.variables)) == (["deferred"], 1 + (other == "another key"))


@pytest.mark.parametrize("key", [None, "", " "])
def test_a_run_with_no_key_skips_the_task(start, airflow, key):
    assert (start(1, "deferred", key=key)[0].wait().state, airflow.variables) == ("skipped", {})


@pytest.mark.parametrize("key", [None, "pr-7"])
def test_a_run_ends_itself_once_its_time_limit_has_passed(start, airflow, key):
    watcher, trains, release = start(1, "success", "deferred", None, key=key, time_limit=100)
    assert (watcher.wait().state, watcher.xcom["overdue_after"]) == ("success", 100)
    assert (states(trains), release.state, airflow.variables) == (["success", "skipped", "skipped"], None, {})


def test_a_time_limit_ends_nothing_before_it_has_passed(start):
    watcher, (train,), _ = start(1, "deferred", key=None, time_limit=9 * 365 * 86400)
    watcher.wait("deferred")
    assert train.state == "deferred"
    train.state = "success"
    assert (watcher.wait().state, "overdue_after" in watcher.xcom) == ("success", False)
