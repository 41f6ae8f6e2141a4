"""The rules for awaiting and stopping a job that something else started."""

from datetime import UTC, datetime

import pytest

from mlfleet.core.errors import WorkFailed
from mlfleet.core.identity import Owner
from mlfleet.core.jobs.existing import AwaitJob, ExistingMemory, StopJob
from mlfleet.core.jobs.state import JobState, Sighting
from mlfleet.core.reconcile.goal import Terms
from mlfleet.core.reconcile.steps import Done, Fail, Wait

NOW = datetime(2026, 1, 1, tzinfo=UTC)
OWNER = Owner(deployment="d", dag_id="dag", task_id="task", run_id="run")
ASKED, ANSWERED = ExistingMemory(stop_asked=True), ExistingMemory(stop_asked=True, stop_answered=True)


class Toy:
    label = property(lambda self: "the job")

    async def observe(self): ...

    async def stop(self): ...


class Await(Toy, AwaitJob[None]):
    def judge(self, sighting, now):
        return {"succeeded": Done(""), "failed": Fail(WorkFailed(""))}.get(sighting.state, Wait(""))


class Stop(Toy, StopJob[None]):
    def judge(self, sighting, now):
        return Done("")


@pytest.mark.parametrize(
    ("kind", "fields", "state", "in_time", "overdue"),
    [
        (Await, {}, "absent", "wait", "timed_out"),
        (Await, {}, "running", "wait", "timed_out"),
        (Await, {}, "stopping", "wait", "wait"),
        (Await, {}, "succeeded", "done", "done"),
        (Await, {}, "failed", "work_failed", "work_failed"),
        (Await, {"stop_on_timeout": True}, "absent", "wait", "timed_out"),
        (Await, {"stop_on_timeout": True}, "running", "wait", "act"),
        (Await, {"stop_on_timeout": True, "memory": ASKED}, "failed", "timed_out", "timed_out"),
        (Await, {"stop_on_timeout": True, "memory": ASKED}, "succeeded", "done", "done"),
        (Stop, {}, "running", "act", "act"),
        (Stop, {"memory": ANSWERED}, "running", "act", "timed_out"),
        (Stop, {}, "stopping", "wait", "timed_out"),
        (Stop, {}, "failed", "done", "done"),
        (Stop, {"wait": False, "memory": ASKED}, "running", "act", "act"),
        (Stop, {"wait": False, "memory": ANSWERED}, "running", "done", "done"),
    ],
)
def test_before_and_after_the_deadline(kind, fields, state, in_time, overdue):
    def decided(deadline):
        goal = kind(terms=Terms(owner=OWNER, started_at=NOW, deadline=deadline), **fields)
        step = goal.decide(Sighting(JobState(state)), NOW)
        return step.error.kind if isinstance(step, Fail) else type(step).__name__.lower()

    assert (decided(None), decided(NOW)) == (in_time, overdue)
