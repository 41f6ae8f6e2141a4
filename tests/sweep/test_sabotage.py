"""The sweep is worth something only if it fails when the product is broken."""

import re

import pytest

from mlfleet.core.jobs.goal import JobGoal
from mlfleet.core.reconcile import withdrawal
from mlfleet.core.reconcile.goal import Restart
from mlfleet.core.reconcile.loop import Loop
from mlfleet.core.reconcile.record import Record
from mlfleet.core.reconcile.steps import Done
from mlfleet.dsort.reshard import ReshardGoal
from mlfleet.pool.model import Ledger
from mlfleet.pool.store.bucket import Bucket
from mlfleet.pool.store.pool import PoolStore
from mlfleet.sagemaker.existing import StopTrainingJob
from tests.sweep import reshards, tickets, training
from tests.sweep.harness import leaves_doubt
from tests.sweep.mishaps import Mishap, Point, Trial


async def nothing(*args, **kwargs):
    return []


def start_anew(goal, sighting, now):
    return goal.next_generation("Starting again")


def put_unconditionally(bucket, key, body, *, put=Bucket.put, **condition):
    return put(bucket, key, body, **({} if key.startswith("mlfleet/pools/") else condition))


def stop_and_leave(goal, job, now, decide=StopTrainingJob.decide):
    return Done("Stopped", {}) if goal.memory.stop_answered else decide(goal, job, now)


@pytest.mark.parametrize(
    ("scenario", "owner", "name", "broken", "breach"),
    [
        (training.Training, JobGoal, "_decide_inherited", start_anew, "die_after at .*Create.*duplicates"),
        (reshards.Reshard, ReshardGoal, "_search", nothing, "die_after at Start.*duplicates"),
        (training.Training, Loop, "cancel", nothing, "mark_failed at .*Create.*orphans"),
        (reshards.Reshard, Loop, "cancel", nothing, "mark_failed at Start.*orphans"),
        (tickets.Acquire, Loop, "cancel", nothing, "mark_failed at .*orphans"),
        (tickets.Acquire, Bucket, "put", put_unconditionally, "over-admissions"),
        (tickets.Acquire, Ledger, "in_use", property(lambda _: 0), "over-admissions"),
        (tickets.Release, PoolStore, "job_is_live", nothing, "over-admissions"),
        (training.StopTraining, StopTrainingJob, "decide", stop_and_leave, "false successes"),
    ],
    ids=lambda value: value.__name__ if isinstance(value, type) else "",
)
def test_the_sweep_notices(sweep_of, monkeypatch, scenario, owner, name, broken, breach):
    sweep = sweep_of(scenario)
    monkeypatch.setattr(owner, name, broken)
    assert re.search(breach, next(sweep.breaches(leaves_doubt), "no breach"))


@pytest.mark.parametrize(
    ("mishap", "owner", "name", "answer", "breach"),
    [
        (Mishap.REFUSE_PERMISSION, withdrawal, "is_waited_out", False, "healthy work stopped"),
        (Mishap.DIE_AND_ALL_CHANGES, withdrawal, "after_refusal", withdrawal.Refusal.WITHDRAW, "healthy work stopped"),
        (Mishap.DIE_AND_ALL_CHANGES, Record, "restart", Restart.CLEAR, "duplicates"),
        (Mishap.DIE_AND_EDITED_CLEAR, Record, "restart", Restart.RETRY, "false successes"),
        (Mishap.THROTTLE, Trial, "play", False, "never fired"),
    ],
)
def test_it_notices_under_the_other_mishaps(sweep_of, monkeypatch, mishap, owner, name, answer, breach):
    sweep = sweep_of(reshards.Reshard)
    monkeypatch.setattr(owner, name, lambda *args, **kwargs: answer)
    first_poll = Point(0, "Get", 0)
    assert breach in next(sweep.breaches(lambda *trial: trial == (first_poll, mishap)), "no breach")
