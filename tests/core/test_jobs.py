"""What a job's goal decides, for each thing that it can remember and see."""

import asyncio
from datetime import UTC, datetime, timedelta

import pytest

from mlfleet.core.clock import utcnow
from mlfleet.core.errors import Throttled, TryAgain, WorkFailed, WrongRequest
from mlfleet.core.identity import Owner
from mlfleet.core.jobs.goal import JobMemory, JobState, Sighting
from mlfleet.core.jobs.state import OwnTicket
from mlfleet.core.reconcile.goal import Restart, Terms
from mlfleet.core.reconcile.steps import Act, Done, Fail, Remember, Wait
from tests.core.toy import ToyGoal

ABSENT, FOREIGN, RUNNING, STOPPING, SUCCEEDED, FAILED = JobState
RETRY, CLEAR, CLEAR_AFTER_SUCCESS = Restart
OWNER = Owner(deployment="d", dag_id="dag", task_id="task", run_id="run")
NOW = datetime(2020, 1, 1, tzinfo=UTC)
LONG_AGO = NOW - timedelta(minutes=5)

NEW = {}
RESERVED = {"reserved": True}
STARTED = RESERVED | {"started_at": LONG_AGO}


class Named(ToyGoal):
    settle_time = timedelta(minutes=1)


class Unnamed(Named):
    unique_names = False


def goal_of(memory, kind=Named, deadline=None):
    terms = Terms(owner=OWNER, started_at=LONG_AGO, deadline=deadline)
    return kind(terms=terms, request_hash="same", memory=JobMemory(**{"name": f"{OWNER.key}-0"} | memory))


def decided(goal, state, request_hash="same", now=NOW):
    match goal.decide(Sighting(state, request_hash=request_hash), now):
        case Act(action=action):
            return action.__name__.removeprefix("send_")
        case Remember(memory=memory) if memory.generation != goal.memory.generation:
            assert memory == goal.fresh_memory(goal.memory.generation + 1)
            return "replace"
        case Remember(memory=memory) if memory.found_free and not goal.memory.found_free:
            goal.memory = memory
            return decided(goal, state, request_hash, now)
        case Remember(memory=memory):
            assert memory.inherited is None
            return "adopt" if memory.started_at else "reserve" if memory.reserved else "rename"
        case Fail(error=error):
            return error.kind
        case step:
            return {Wait: "wait", Done: "done"}[type(step)]


@pytest.mark.parametrize(
    ("memory", "state", "in_time", "overdue"),
    [
        (NEW, ABSENT, "reserve", "timed_out"),
        (NEW, FOREIGN, "replace", "replace"),
        (NEW, RUNNING, "adopt", "adopt"),
        (NEW, SUCCEEDED, "replace", "replace"),
        (NEW, FAILED, "replace", "replace"),
        (RESERVED, ABSENT, "start", "timed_out"),
        (RESERVED, FOREIGN, "replace", "replace"),
        (RESERVED, RUNNING, "adopt", "adopt"),
        (RESERVED, FAILED, "adopt", "adopt"),
        (RESERVED | {"requested_at": NOW}, ABSENT, "wait", "wait"),
        (RESERVED | {"requested_at": LONG_AGO}, ABSENT, "start", "timed_out"),
        (RESERVED | {"started_at": NOW}, ABSENT, "wait", "wait"),
        (STARTED, ABSENT, "work_failed", "work_failed"),
        (STARTED, FOREIGN, "work_failed", "work_failed"),
        (STARTED, RUNNING, "wait", "stop"),
        (STARTED, STOPPING, "wait", "wait"),
        (STARTED, SUCCEEDED, "done", "done"),
        (STARTED, FAILED, "work_failed", "work_failed"),
        (STARTED | {"stop_asked": True}, RUNNING, "wait", "stop"),
        (STARTED | {"stop_asked": True}, SUCCEEDED, "done", "done"),
        (STARTED | {"stop_asked": True}, FAILED, "work_failed", "timed_out"),
        (STARTED | {"stop_accepted_at": NOW}, RUNNING, "wait", "wait"),
        (STARTED | {"stop_accepted_at": LONG_AGO}, RUNNING, "wait", "stop"),
        (RESERVED | {"inherited": RETRY}, ABSENT, "start", "timed_out"),
        (RESERVED | {"inherited": CLEAR, "name": "old"}, ABSENT, "rename", "timed_out"),
        (RESERVED | {"inherited": CLEAR, "place": {"region": "old"}}, ABSENT, "rename", "timed_out"),
    ],
)
def test_before_and_after_the_deadline(memory, state, in_time, overdue):
    assert [decided(goal_of(memory, deadline=deadline), state) for deadline in (None, NOW)] == [in_time, overdue]


@pytest.mark.parametrize(
    ("restart", "state", "same_request", "changed_request"),
    [
        (RETRY, RUNNING, "adopt", "adopt"),
        (RETRY, SUCCEEDED, "adopt", "adopt"),
        (CLEAR, RUNNING, "adopt", "stop"),
        (CLEAR, SUCCEEDED, "adopt", "replace"),
        (CLEAR_AFTER_SUCCESS, RUNNING, "adopt", "stop"),
        (CLEAR_AFTER_SUCCESS, SUCCEEDED, "replace", "replace"),
        *[(restart, STOPPING, "wait", "wait") for restart in Restart],
        *[(restart, state, "replace", "replace") for restart in Restart for state in (FAILED, ABSENT, FOREIGN)],
    ],
)
def test_the_job_of_an_earlier_try(restart, state, same_request, changed_request):
    goal = goal_of(STARTED | {"inherited": restart})
    assert [decided(goal, state, seen) for seen in ("same", "other")] == [same_request, changed_request]


@pytest.mark.parametrize(
    ("pending", "restart", "inherited"),
    [
        (None, RETRY, RETRY),
        (RETRY, CLEAR, CLEAR),
        (CLEAR, RETRY, CLEAR),
        (CLEAR_AFTER_SUCCESS, CLEAR, CLEAR_AFTER_SUCCESS),
    ],
)
def test_a_clear_outlasts_the_tries_that_did_not_deal_with_it(pending, restart, inherited):
    assert goal_of(STARTED | {"inherited": pending}).begin(restart).inherited is inherited


@pytest.mark.parametrize(("kind", "intent"), [(Named, None), (Unnamed, NOW)])
def test_a_start_is_recorded_first_only_where_a_repeat_would_make_a_second_job(kind, intent):
    step = goal_of(RESERVED, kind).decide(Sighting(ABSENT), NOW)
    assert (step.intent and step.intent.requested_at) == intent


async def fail_to_start(goal, error, monkeypatch):
    async def start(_):
        raise error("no")

    monkeypatch.setattr(ToyGoal, "start", start)
    with pytest.raises(error):
        await goal.send_start()


@pytest.mark.parametrize(("error", "step"), [(TryAgain, "wait"), (Throttled, "timed_out"), (WrongRequest, "timed_out")])
@pytest.mark.parametrize(("kind", "memory"), [(Named, RESERVED), (Unnamed, RESERVED | {"requested_at": NOW})])
async def test_giving_up_waits_only_for_a_start_that_may_have_had_an_effect(monkeypatch, kind, memory, error, step):
    goal, now = goal_of(memory, kind, deadline=NOW), NOW if kind is Unnamed else utcnow()
    await fail_to_start(goal, error, monkeypatch)
    assert decided(goal, ABSENT, now=now) == step


@pytest.mark.parametrize(("seen", "step"), [("same", "adopt"), ("other", "replace")])
async def test_a_failed_job_is_this_trys_if_this_try_sent_its_request(monkeypatch, seen, step):
    goal = goal_of(RESERVED | {"inherited": CLEAR})
    assert decided(goal, ABSENT) == "start"
    await fail_to_start(goal, TryAgain, monkeypatch)
    goal.notes = type(goal.notes)()  # As after a restart of the triggerer.
    assert decided(goal, FAILED, seen) == step


@pytest.mark.parametrize("verdict", [Done("", {"a": 1}), Fail(WorkFailed("", details={"a": 1}))])
def test_adding_the_ticket_to_a_verdict_changes_nothing_in_place(monkeypatch, verdict):
    monkeypatch.setattr(Named, "judge", lambda self, sighting, now: verdict)
    own = OwnTicket(ticket={"name": "t"}, wanted="", given_back=True)
    goal = goal_of(RESERVED | {"started_at": LONG_AGO, "own_ticket": own})
    steps = goal.decide(Sighting(FAILED), NOW), verdict
    contents = [step.result if isinstance(step, Done) else step.error.details for step in steps]
    assert contents == [{"a": 1, "ticket": {"name": "t"}}, {"a": 1}]


async def test_a_job_stopped_for_a_lost_ticket_fails_even_if_the_notes_are_lost(monkeypatch):
    monkeypatch.setattr(Named, "stop", lambda self: asyncio.sleep(0))
    goal = goal_of(RESERVED | {"started_at": LONG_AGO})
    goal.notes.ticket_lost = "It was cancelled"
    await goal.decide(Sighting(JobState.RUNNING), NOW).action()
    goal.notes = type(goal.notes)()
    assert decided(goal, JobState.SUCCEEDED) == "no_capacity"
