"""The claims, with every call to Airflow a point at which a seeded scheduler may switch, fail, kill or clear a task."""

import random
import types
from collections import Counter
from contextlib import suppress
from datetime import UTC, datetime, timedelta

import pytest

from mlfleet.core.airflow import runtime, variables
from mlfleet.core.errors import TryAgain
from mlfleet.core.identity import Owner
from mlfleet.core.reconcile import exclusion
from mlfleet.core.reconcile.exclusion import Exclusion
from mlfleet.core.reconcile.goal import Terms
from tests.clock import Clock

NOON = datetime(2026, 1, 1, 12, tzinfo=UTC)
CLAIMS = Exclusion("claims.")


@types.coroutine
def switch():
    yield


class Airflow:
    def __init__(self, monkeypatch):
        self.values, self.states, self.calls = {}, {}, Counter()
        self.now, self.random, self.fault_rate = NOON, random.Random(0), 0
        for name in ("read", "write", "delete", "keys"):
            monkeypatch.setattr(variables, name, self._call(name))
        monkeypatch.setattr(runtime, "task_states", self._call("task_states"))
        Clock(monkeypatch).follow(lambda: self.now)

    def _call(self, name):
        async def call(*args):
            self.calls[name] += 1
            await self._travel()
            result = getattr(self, name)(*args)
            await self._travel()
            return result

        return call

    async def _travel(self):
        await switch()
        if self.random.random() < self.fault_rate:
            raise TryAgain("the request or its reply was lost")

    def read(self, key):
        return self.values.get(key)

    def write(self, key, text, description):
        assert len(key) <= 250
        self.values[key] = text

    def delete(self, key):
        self.values.pop(key, None)

    def keys(self, prefix):
        return sorted(key for key in self.values if key.startswith(prefix))

    def task_states(self, dag_id, run_id, task_ids, map_index):
        return {"task": self.states[run_id]} if run_id in self.states else {}

    def start(self, run_id, **terms):
        self.states[run_id] = "running"
        owner = Owner(deployment="tests", dag_id="dag", task_id="task", run_id=run_id)
        return Terms(owner=owner, started_at=NOON, **terms)


@pytest.fixture
def world(monkeypatch):
    return Airflow(monkeypatch)


def finish(work):
    while True:
        try:
            work.send(None)
        except StopIteration as end:
            return end.value


def waits(terms, *names):
    return {name: owner.run_id for name, owner in finish(CLAIMS.claim(terms, names)).items()}


class Contender:
    """A task that works on each of its names for a while. ``holding`` lasts through a retry, as its work would."""

    def __init__(self, world, run_id, holding):
        self.world, self.run_id, self.holding = world, run_id, holding
        self.names = world.random.sample("abc", world.random.randint(1, 3))
        self.skew = timedelta(seconds=world.random.choice([0, 0, -5, 5, -86400, 86400]))
        self.speed = world.random.choice([1, 1, 5, 25])
        self.tries, self.work = 0, None
        self.begin()

    def begin(self):
        self.tries += 1
        self.work = self._work(self.world.start(self.run_id, try_number=self.tries))

    def end(self, state):
        self.work.close()
        self.work, self.world.states[self.run_id] = None, state
        if state != "up_for_retry":
            self._let_go(list(self.holding))

    def _let_go(self, names):
        for name in names:
            if self.holding.get(name) == self.run_id:
                del self.holding[name]

    async def _work(self, terms):
        while self.names:
            with suppress(TryAgain):
                waiting = await CLAIMS.claim(terms, self.names)
                mine = [name for name in self.names if name not in waiting]
                for name in mine:
                    assert self.holding.setdefault(name, self.run_id) == self.run_id, f"two tasks hold {name}"
                for _ in range(self.world.random.choice([1, 10, 100])):
                    await switch()
                self._let_go(mine[:1])
                self.names = [name for name in self.names if name not in mine[:1]]
        with suppress(TryAgain):
            await CLAIMS.release(terms)


def contend(world, seed):
    world.values.clear()
    world.random, holding = random.Random(seed), {}
    world.fault_rate = world.random.choice([0, 0, 0.01])
    tasks = [Contender(world, f"run{number}", holding) for number in range(world.random.randint(2, 4))]
    sweep, upsets = None, 4
    for _ in range(30_000):
        unfinished = [task for task in tasks if world.states[task.run_id] != "success"]
        if not unfinished:
            return
        task = world.random.choice(unfinished)
        world.now = NOON + task.skew
        if task.work is None:
            if world.random.random() < 0.1:
                task.begin()
        elif upsets and world.random.random() < 0.02:
            upsets -= 1
            task.end(world.random.choice(["up_for_retry", "failed"]))
        else:
            try:
                for _ in range(task.speed):
                    task.work.send(None)
            except StopIteration:
                task.end("success")
        try:
            (sweep := sweep or CLAIMS.sweep()).send(None) if seed % 2 else None
        except (StopIteration, TryAgain):
            sweep = None
    raise AssertionError(f"seed {seed}: some task never got its turn")


def test_no_name_is_held_twice_and_every_task_gets_its_turn(world):
    for seed in range(300):
        contend(world, seed)


def test_that_check_fails_when_claims_are_ordered_by_their_clocks(world, monkeypatch):
    monkeypatch.setattr(exclusion.Claim, "rank", property(lambda claim: (claim.since, claim.owner.key)))
    with pytest.raises(AssertionError, match="two tasks hold"):
        [contend(world, seed) for seed in range(300)]


def test_only_shared_names_wait_and_they_pass_on_in_order(world):
    first, second, third = map(world.start, ["first", "second", "third"])
    assert waits(first, "a", "b") == {}
    assert waits(second, "b", "c") == {"b": "first"}
    assert waits(third, "b") == {"b": "first"}
    assert waits(first, "a") == {}
    assert (waits(third, "b"), waits(second, "b", "c")) == ({"b": "second"}, {})
    assert waits(first, "a", "b") == {"b": "second"}
    for terms in (first, second, third):
        finish(CLAIMS.release(terms))
    assert world.values == {}


def test_a_retry_keeps_its_place_and_a_task_that_was_passed_does_not(world):
    rival = world.start("rival")
    assert (waits(world.start("run"), "a"), waits(rival, "a")) == ({}, {"a": "run"})
    assert (waits(world.start("run", try_number=2), "a"), waits(rival, "a")) == ({}, {"a": "run"})
    finish(CLAIMS.release(world.start("run", try_number=1)))
    assert waits(rival, "a") == {"a": "run"}
    world.states["run"] = "failed"
    assert waits(rival, "a") == {}
    assert waits(world.start("run", try_number=3), "a") == {"a": "rival"}


@pytest.mark.parametrize(
    ("state", "throwaway", "minutes_overdue", "blocks"),
    [
        ("running", False, 600, True),
        ("deferred", False, 600, True),
        ("up_for_retry", False, 14, True),
        ("up_for_retry", False, 16, False),
        (None, False, 0, True),
        ("running", True, 14, True),
        ("running", True, 16, False),
        ("failed", False, -5, False),
        ("deleted", False, -5, False),
    ],
)
def test_a_dead_holder_does_not_block_for_ever(world, state, throwaway, minutes_overdue, blocks):
    waits(world.start("holder", deadline=NOON, throwaway=throwaway), "a")
    world.states = {} if state == "deleted" else {"holder": state}
    world.now += timedelta(minutes=minutes_overdue)
    assert finish(CLAIMS.claimed()) == ({"a"} if blocks else set())
    assert bool(waits(world.start("next"), "a")) == blocks


def test_200_tasks_with_names_of_their_own_cost_a_few_calls_each(world):
    for number in range(200):
        assert waits(world.start(f"run{number}"), f"node-{number}", f"other-{number}") == {}
    assert world.calls == {"keys": 600, "write": 400, "read": 400}


@pytest.mark.parametrize("names", [[f"node-{number}" for number in range(99)], ["a/b?c#d"]], ids=["long", "odd"])
def test_names_that_do_not_fit_a_key_are_still_excluded(world, names):
    assert waits(world.start("first"), *names) == {}
    assert waits(world.start("second"), names[-1], "free") == {names[-1]: "first"}


def test_a_claim_with_no_number_in_the_released_form_goes_first(world):
    old, new = world.start("old"), world.start("new")
    world.values[f"claims.{old.owner.key}"] = (
        f'{{"owner": {old.owner.model_dump_json()}, "nodes": "a", "since": "2027-01-01T00:00:00Z"}}'
    )
    assert (waits(new, "a"), waits(old, "a"), waits(new, "a")) == ({"a": "old"}, {}, {"a": "old"})
