"""How many calls many waits cost."""

import asyncio
import json
import threading
import time
from datetime import UTC, datetime

import pytest

from mlfleet.core.aws.account import Aws
from mlfleet.core.clients.shared import run_sync
from mlfleet.core.clock import utcnow
from mlfleet.core.identity import Owner
from mlfleet.core.jobs.goal import JobState
from mlfleet.core.reconcile import loop
from mlfleet.core.reconcile.goal import Terms
from mlfleet.core.reconcile.packing import unpack_goal
from mlfleet.sagemaker import TrainingJobSensor, hook, watcher
from mlfleet.sagemaker.api import TRAINING
from mlfleet.sagemaker.state import SageMakerMemory
from mlfleet.sagemaker.training import TrainingGoal
from mlfleet.sandbox.faults import Fault
from mlfleet.sandbox.processes import wait_until
from tests.sagemaker.samples import CREATE, DESCRIBE, LIST, STOP, config

EPOCH = time.time() - 80_000


def add(sagemaker, count, prefix="ours"):
    """Add jobs ten to a second, after those that there are, and return their keys."""
    jobs = [
        sagemaker.add_job(f"{prefix}-{number}", created_at=EPOCH + len(sagemaker.jobs) / 10) for number in range(count)
    ]
    return [(job.name, datetime.fromtimestamp(job.created_at, UTC)) for job in jobs]


def poll(sagemaker, keys, times=1):
    """Return the last poll's jobs, and each poll's counts of List and Describe."""

    async def polls():
        counts = []
        for _ in range(times):
            sagemaker.faults.calls.clear()
            jobs = await asyncio.gather(*(watcher.look(Aws(), *key) for key in keys))
            counts.append((sagemaker.faults.count(LIST), sagemaker.faults.count(DESCRIBE)))
        return jobs, counts

    return run_sync(polls())


def goal_of(name, **memory):
    terms = Terms(owner=Owner(deployment="tests", dag_id="d", task_id=name, run_id="r"), started_at=utcnow())
    remembered = SageMakerMemory(name=name, reserved=True, role_arn=config()["RoleArn"], **memory)
    return TrainingGoal(terms=terms, request_hash="hash", request=json.dumps(config()), memory=remembered)


def restored(trigger):
    return run_sync(unpack_goal(trigger.packed))


def test_a_thousand_waits_cost_ten_calls_however_long_the_history(sagemaker):
    add(sagemaker, 2000, "history")
    keys = add(sagemaker, 1000)
    jobs, counts = poll(sagemaker, keys)
    assert counts == [(10, 0)]
    assert [job.name for job in jobs] == [name for name, _ in keys]


@pytest.mark.parametrize(("jobs", "rest"), [(1, 2), (2, 3), (300, 9), (1000, 30)])
def test_early_looks_leave_out_the_time_that_the_last_one_cost(sagemaker, clock, jobs, rest):
    keys = add(sagemaker, jobs)

    async def seconds_to_the_next():
        clock.stop_at(utcnow())
        await asyncio.gather(*(watcher.look(Aws(), *key) for key in keys))
        return watcher.budget(Aws(), TRAINING.system).next_look()

    assert run_sync(seconds_to_the_next()) == pytest.approx(rest)


def test_a_lone_job_never_lists(sagemaker):
    assert poll(sagemaker, add(sagemaker, 1))[1] == [(0, 1)]


def test_one_old_job_behind_20000_others_is_read_directly(sagemaker):
    old = add(sagemaker, 1, "old")
    add(sagemaker, 20_000, "theirs")
    assert poll(sagemaker, old + add(sagemaker, 200), times=2)[1] == [(2, 1), (2, 1)]


def test_a_listing_that_did_not_pay_is_not_tried_at_the_next_poll(sagemaker):
    keys = add(sagemaker, 10)
    add(sagemaker, 5000, "theirs")
    assert poll(sagemaker, keys, times=2)[1] == [(5, 10), (0, 10)]


def test_waits_that_arrived_in_batches_too_small_to_list_are_listed_together(sagemaker):
    keys = add(sagemaker, 40)
    add(sagemaker, 600, "theirs")

    async def arrive_then_poll():
        for batch in (*(keys[start : start + 10] for start in range(0, 40, 10)), keys):
            sagemaker.faults.calls.clear()
            await asyncio.gather(*(watcher.look(Aws(), *key) for key in batch))

    run_sync(arrive_then_poll())
    assert (sagemaker.faults.count(LIST), sagemaker.faults.count(DESCRIBE)) == (7, 0)


def test_empty_pages_do_not_end_a_listing_that_pays(sagemaker):
    keys = add(sagemaker, 200)
    add(sagemaker, 300, "theirs")
    assert poll(sagemaker, keys, times=2)[1] == [(5, 0), (5, 0)]


def test_endings_and_absences_are_confirmed_directly(sagemaker):
    keys = add(sagemaker, 20)
    sagemaker.move("ours-3", "Failed", reason="AlgorithmError: exit 1")
    sagemaker.remove("ours-7")
    jobs, counts = poll(sagemaker, keys)
    assert counts == [(1, 2)]
    assert (jobs[3].failure_reason, jobs[7]) == ("AlgorithmError: exit 1", None)


def test_without_permission_to_list_every_job_is_still_seen(sagemaker):
    sagemaker.faults.inject(Fault.ERROR, LIST, status=403)
    jobs, counts = poll(sagemaker, add(sagemaker, 5), times=2)
    assert counts == [(1, 5), (0, 5)]
    assert all(jobs)


@pytest.mark.parametrize("deferrable", [True])
def test_restored_operators_and_sensors_are_served_by_the_listing_from_their_first_look(
    sagemaker, airflow, running, monkeypatch
):
    trained, name = running(poll_interval=86400)
    watching = airflow.task(
        lambda: TrainingJobSensor(task_id="s", job_name=name, print_log=False, poke_interval=86400, deferrable=True)
    )
    tasks = [trained, running(poll_interval=86400)[0], watching.start().wait("deferred")]
    goals = [restored(task._life.trigger) for task in tasks]
    for task in tasks:
        task.crash()

    async def first_look():
        return await asyncio.gather(*(goal.observe() for goal in goals))

    # Counted as they are sent, since a call of the crashed tasks may still be on its way to the stand-in.
    sent, call, here = [], Aws.call, threading.current_thread()

    async def noted(aws, service, operation, *args, **options):
        if threading.current_thread() is here:
            sent.append(f"{service}.{operation}")
        return await call(aws, service, operation, *args, **options)

    monkeypatch.setattr(Aws, "call", noted)
    assert [seen.state for seen in run_sync(first_look())] == [JobState.RUNNING] * 3
    assert sent == [LIST]


@pytest.mark.parametrize("budget", ["rules", "queued"])
def test_side_reads_do_not_hold_up_a_status(sagemaker, monkeypatch, budget):
    monkeypatch.delenv("AIRFLOW__MLFLEET__RATE_LIMITS")
    add(sagemaker, 2)

    async def status_behind_side_reads():
        side = [asyncio.create_task(hook.describe_aside(Aws(), "ours-0", budget=budget)) for _ in range(500)]
        await side[0]
        await hook.describe(Aws(), "ours-1")
        return sum(task.done() for task in side)

    assert run_sync(status_behind_side_reads()) < 30


@pytest.mark.long
def test_a_burst_of_creates_keeps_to_the_documented_rate(sagemaker, monkeypatch):
    monkeypatch.delenv("AIRFLOW__MLFLEET__RATE_LIMITS")
    sagemaker.faults.limit(CREATE, 1, burst=2)

    async def burst():
        return await asyncio.gather(*(goal_of(f"job-{number}").start() for number in range(4)))

    assert run_sync(burst()) == [None] * 4
    assert sagemaker.faults.count(CREATE) == len(sagemaker.jobs) == 4


def test_stops_that_outlast_the_kill_hooks_are_still_sent(sagemaker, airflow, monkeypatch):
    monkeypatch.setattr(loop, "_CANCEL_SECONDS", 0.001)
    sagemaker.faults.inject(Fault.THROTTLE, STOP, times=3)
    goals = [goal_of(name, created_at=at, started_at=at, request_hash="hash") for name, at in add(sagemaker, 10)]
    for goal in goals:
        airflow.in_triggerer(loop.Loop(goal, publish=None).cancel("marked failed", patience=0))
    wait_until(lambda: set(sagemaker.states()) == {"Stopped"}, "every job to be stopped")


def test_a_create_that_is_still_queued_when_its_task_is_killed_is_not_sent(sagemaker):
    async def kill_then_reach_the_front():
        goal = goal_of("queued")
        await goal.cancel()
        await goal.send_start()

    run_sync(kill_then_reach_the_front())
    assert sagemaker.faults.count(CREATE) == 0
