from datetime import UTC, datetime, timedelta

import pytest

from mlfleet.core.identity import Owner
from mlfleet.pool.model import Ending, Ledger, QueueEntry, Reason, is_from, is_ours, ticket_name
from mlfleet.pool.store.admission import PoolSnapshot, admit, in_order, roughly

NOW = datetime(2026, 1, 1, tzinfo=UTC)


def entry(name, instances=1, waited=0, priority=0):
    return QueueEntry(name=name, instances=instances, arrived_at=NOW - timedelta(seconds=waited), priority=priority)


@pytest.mark.parametrize(
    ("first", "second"),
    [
        pytest.param({"waited": 1}, {}, id="arrival"),
        pytest.param({"priority": 1}, {"waited": 299}, id="priority before arrival"),
        pytest.param({"waited": 301}, {"priority": 1}, id="waiting outweighs priority"),
        pytest.param({"waited": 60_001, "priority": -100}, {"priority": 100}, id="even the lowest gets its turn"),
    ],
)
def test_order(first, second):
    queue = [entry("a", **second), entry("b", **first)]
    assert [each.name for each in in_order(queue, Ledger(limit=1, holders={}))] == ["b", "a"]


@pytest.mark.parametrize(
    ("sizes", "granted", "refused"),
    [
        pytest.param([2, 2, 1], "01", "", id="to the last instance"),
        pytest.param([3, 2, 1], "0", "", id="nobody passes one that does not fit"),
        pytest.param([5, 4], "1", "0", id="what can never fit does not block"),
        pytest.param([4, 1, 5], "0", "2", id="and is refused wherever it stands"),
    ],
)
def test_a_pool_of_four(sizes, granted, refused):
    ledger = Ledger(limit=4, holders={})
    admit(ledger, [entry(str(place), size, waited=-place) for place, size in enumerate(sizes)], NOW)
    assert (list(ledger.holders), list(ledger.ended)) == (list(granted), list(refused))


def test_the_wait_is_estimated_once_there_is_history():
    queue = [entry("held", 3, 9), entry("next", 2, 8), entry("with", 2, 7), entry("last", 4, 6)]
    ledger = Ledger(limit=4, holders={}, history=[600, 9000])
    admit(ledger, queue, NOW)
    later = NOW + timedelta(seconds=100)
    assert "expected" not in PoolSnapshot("p", ledger, later, queue).standing("next")
    ledger.history.append(30)
    view = PoolSnapshot("p", ledger, later, queue)
    assert view.estimates == {"next": 500, "with": 500, "last": 1100}
    assert view.standing("last") == (
        "Place 3 in the queue of p; 3 of 4 instances are held, by held (3); expected wait about 20 min"
    )
    assert [roughly(seconds) for seconds in (0, 61, 5500)] == ["about 1 min", "about 2 min", "about 2 h"]


@pytest.mark.parametrize("task_id", ["tf2.1/a#b", "試験", "x" * 250])
def test_any_task_gets_a_name_that_old_readers_can_parse(task_id):
    name = ticket_name(Owner(deployment="d", dag_id=task_id, task_id=task_id, run_id="r"), 0, NOW)
    assert is_ours(name)
    assert (is_from(name, ["d"]), is_from(name, ["e"])) == (True, False)
    assert name.split("_")[1:] == ["2026-01-01-00-00-00"]
    assert len(name) < 100
    assert not set(name) & set(".#/")


def status_writes(waiters):
    """Count the changes of status while a queue drains through two instances."""
    queue = [QueueEntry(name=f"t{n}", instances=1, arrived_at=NOW + timedelta(seconds=n)) for n in range(waiters)]
    ledger, shown, far, writes, now = Ledger(limit=2, holders={}), {}, {}, 0, NOW
    while queue:
        admit(ledger, queue, now, [entry.name for entry in queue])
        view = PoolSnapshot("p", ledger, now, queue, far_standings=far)
        standings = {name: view.standing(name) for name in view.positions}
        writes += len(standings.items() - shown.items())
        shown, now = standings, now + timedelta(minutes=7)
        ledger.end(queue.pop(0), Ending(reason=Reason.RELEASED), now)
    return writes


def test_status_writes_grow_no_faster_than_the_queue():
    assert (status_writes(30), status_writes(300)) == (153, 1773)


def test_a_waiter_far_back_says_when_it_looked():
    queue = [QueueEntry(name=f"t{n}", instances=1, arrived_at=NOW) for n in range(6)]
    view = PoolSnapshot("p", Ledger(limit=1, holders={}), NOW, queue)
    assert view.standing("t5") == f"Place 6 in the queue of p at {NOW:%H:%M} UTC; the next word comes at place 5"


@pytest.mark.parametrize(("label", "stem"), [("ResNet 50, vision", "mlf-resnet-50-vision-3-"), ("Ü", "mlf-d-t-3-")])
def test_a_label_takes_the_tasks_place_in_a_name(label, stem):
    name = ticket_name(Owner(deployment="prod", dag_id="d", task_id="t", run_id="r", map_index=3), 0, NOW, label)
    assert name.startswith(stem)
    assert is_from(name, ["prod"])
