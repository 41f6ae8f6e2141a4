from datetime import UTC, datetime, timedelta

import pytest

from mlfleet.core.identity import Holding, Owner
from mlfleet.janitor.plan import FirstSeen, Item, RunState, Use, judge, plan

NOW = datetime(2026, 1, 1, 12, tzinfo=UTC)
MINUTE = timedelta(minutes=1)
OWNER = Owner(deployment="d", dag_id="dag", task_id="t", run_id="r")
FAILED, RUNNING, GONE = RunState({"t": "failed"}), RunState({"t": "running"}, active=True), RunState({})
REMADE = RunState({"t": "running"}, active=True, holding=Holding(name="adopted", since=NOW))
ALIVE = [None, "scheduled", "queued", "running", "deferred", "up_for_retry", "up_for_reschedule", "restarting", "new"]


def job(key="job", **fields):
    return Item(**{"kind": "training_job", "key": key, "name": key, "where": "here", "owner": OWNER} | fields)


def ticket(key="ticket", **fields):
    return job(key, kind="ticket", **fields)


def mapped(index):
    return job(owner=OWNER.model_copy(update={"map_index": index}))


def seen(minutes_ago, where="here"):
    return FirstSeen(where=where, at=NOW - minutes_ago * MINUTE)


def planned(items, sightings=None, grace=0, cap=10, **more):
    cases, kept = plan(items, sightings or {}, now=NOW, grace=grace * MINUTE, cap=cap, **more)
    return [(case.item.key, case.outcome) for case in cases], kept


@pytest.mark.parametrize(
    ("item", "run", "standing"),
    [
        *[(job(), RunState({"t": state}), Use.IN_USE) for state in ALIVE],
        *[
            (job(), RunState({"t": state}, active=True), Use.ORPHANED)
            for state in ("failed", "success", "skipped", "upstream_failed", "removed")
        ],
        (job(), GONE, Use.FORGOTTEN),
        (job(), RunState({"other": "running"}, active=True), Use.FORGOTTEN),
        (job(), None, Use.UNKNOWN),
        (job(due_at=NOW - MINUTE), RUNNING, Use.IN_USE),  # A retry has a later deadline than the mark's.
        (mapped(0), RunState({"t_0": "running", "t_1": "failed"}), Use.IN_USE),
        (mapped(1), RunState({"t_0": "running", "t_1": "failed"}), Use.ORPHANED),
        (job(detached=True, due_at=NOW + MINUTE), FAILED, Use.IN_USE),
        (job(detached=True, due_at=NOW + MINUTE), GONE, Use.IN_USE),
        (job(detached=True), GONE, Use.IN_USE),
        (job(detached=True, due_at=NOW), RunState({"t": "success"}), Use.OVERDUE),
        (job(detached=True, due_at=NOW), RUNNING, Use.IN_USE),
        (job(detached=True, due_at=NOW), None, Use.UNKNOWN),
        (ticket(), RunState({"t": "success", "train": None}, active=True), Use.IN_USE),
        (ticket(), RunState({"t": "success", "release": "running"}), Use.IN_USE),
        (ticket(due_at=NOW + MINUTE), RunState({"t": "success", "release": None}), Use.ORPHANED),
        (ticket(), GONE, Use.ORPHANED),
        (ticket(due_at=NOW - MINUTE), RUNNING, Use.IN_USE),
        (ticket(due_at=NOW - MINUTE, waiters=1), RUNNING, Use.OVERDUE),
        (ticket(due_at=NOW - MINUTE), RunState({"t": "success"}, active=True), Use.IN_USE),
        (ticket(due_at=NOW - MINUTE, by_hand=True), RunState({"t": "success"}, active=True), Use.IN_USE),
        (ticket(due_at=NOW - MINUTE, by_hand=True), FAILED, Use.OVERDUE),
        *[(make(work_name="old", created_at=NOW - MINUTE), REMADE, Use.ORPHANED) for make in (job, ticket)],
        (ticket(work_name="old", created_at=NOW - MINUTE, due_at=NOW - MINUTE, by_hand=True), REMADE, Use.OVERDUE),
        (job(work_name="adopted", created_at=NOW - MINUTE), REMADE, Use.IN_USE),
        (job(work_name="fallback", created_at=NOW + MINUTE), REMADE, Use.IN_USE),
        (job(created_at=NOW - MINUTE), REMADE, Use.IN_USE),
        (job(work_name="old", created_at=NOW - MINUTE, detached=True), REMADE, Use.IN_USE),
        (ticket(due_at=NOW - MINUTE), None, Use.UNKNOWN),
    ],
)
def test_where_an_item_stands(item, run, standing):
    assert judge(item, run, NOW)[0] is standing


@pytest.mark.parametrize(
    ("item", "run", "before", "outcome", "after"),
    [
        (job(), FAILED, None, "in_grace", seen(0)),
        (job(), FAILED, seen(9), "in_grace", seen(9)),
        (job(), FAILED, seen(10), "due", seen(10)),
        (job(), RUNNING, seen(60), None, None),
        (job(), None, seen(60), "unknown", seen(60)),
        (job(), None, None, "unknown", None),
        (job(detached=True, due_at=NOW), GONE, None, "due", None),
    ],
)
def test_the_grace_period_runs_from_the_first_sighting(item, run, before, outcome, after):
    cases, kept = planned([(item, run)], {"job": before} if before else {}, grace=10)
    assert cases == ([("job", outcome)] if outcome else [])
    assert kept.get("job") == after


def test_a_sighting_outlasts_an_outage_of_its_place_but_not_its_item():
    assert planned([], {"a": seen(5, "away"), "b": seen(5)}, unread={"away"})[1] == {"a": seen(5, "away")}


def test_the_cap_goes_to_jobs_first_and_to_the_oldest_among_them():
    items = [(ticket("a"), GONE), (job("b"), GONE), (job("c"), GONE)]
    cases, _ = planned(items, {"a": seen(9), "b": seen(1), "c": seen(2)}, cap=1)
    assert cases == [("c", "due"), ("b", "over_cap"), ("a", "over_cap")]


def test_a_ticket_follows_its_job_and_uses_none_of_the_cap_while_that_lives():
    items = [(job("dead"), GONE), (job("live"), RUNNING), (ticket("a", carries="live"), GONE)]
    cases, _ = planned([*items, (ticket("b", carries="dead"), GONE)], cap=2)
    assert cases == [("dead", "due"), ("a", "held"), ("b", "due")]


@pytest.mark.parametrize(
    ("due_in", "seen_ago", "grace", "outcome"),
    [
        (None, 11, 10, "in_grace"),
        (None, 24 * 60, 10, "due"),
        (1, 6 * 24 * 60, 10, "in_grace"),
        (0, 11, 10, "due"),
        (0, 9, 10, "in_grace"),
        (1, 0, 0, "due"),
    ],
)
def test_a_job_whose_task_is_unknown_is_left_until_its_deadline_or_for_a_day(due_in, seen_ago, grace, outcome):
    item = job(due_at=None if due_in is None else NOW + due_in * MINUTE)
    assert planned([(item, GONE)], {item.key: seen(seen_ago)}, grace=grace)[0] == [(item.key, outcome)]
