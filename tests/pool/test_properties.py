"""The real goals and lease, in processes that interleave, stall and die between any two S3 calls."""

import asyncio
import json
import os
import random
from collections import Counter
from dataclasses import dataclass, field
from datetime import datetime
from itertools import count
from typing import ClassVar
from unittest.mock import AsyncMock

import pytest
from hypothesis import HealthCheck, Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, precondition, rule, run_state_machine_as_test

from mlfleet.core.aws.account import Aws
from mlfleet.core.clients import watch
from mlfleet.core.clients.retry import patiently
from mlfleet.core.errors import TryAgain
from mlfleet.core.identity import Owner
from mlfleet.core.jobs.lease import JobRef, LeaseLost
from mlfleet.core.reconcile import goal
from mlfleet.core.reconcile.goal import Restart, Terms
from mlfleet.core.reconcile.loop import Loop
from mlfleet.core.reconcile.steps import Done
from mlfleet.core.registry import systems
from mlfleet.pool import job_tickets, upkeep
from mlfleet.pool.dlc import executor
from mlfleet.pool.goals.acquire import AcquireGoal, TicketRequest
from mlfleet.pool.goals.release import ReleaseGoal
from mlfleet.pool.model import QueueEntry, Status
from mlfleet.pool.store import pool as pool_store
from mlfleet.pool.store import runs
from tests.clock import Clock
from tests.pool.scene import BUCKET, CPU, GPU, GPU_IMAGE, ref
from tests.pool.world import World

LIMIT = 4
POLL = 20
FAULTS = ["refused", "lost", "409", "412"]
seeds = st.integers(0, 2**16)


@dataclass
class Client:
    """Acquire, run a job and release, as three tasks would. What is stored here outlives a process."""

    number: int
    instances: int
    priority: int
    instance_types: list
    memory: object = None
    ticket: dict | None = None
    trained: bool = False
    finished: bool = False
    process: object = None
    task: object = None


@dataclass
class Job:
    instance_type: str
    instances: int
    ends_at: float


@dataclass
class Record:
    """What the test has seen written, independently of the code under test."""

    ledgers: dict = field(default_factory=dict)
    grants: Counter = field(default_factory=Counter)
    #: Each ticket's pool and rank, in the order in which they joined.
    joined: dict = field(default_factory=dict)
    joined_at_revision: dict = field(default_factory=dict)
    endings: dict = field(default_factory=dict)
    cancelled: set = field(default_factory=set)


class Pool(RuleBasedStateMachine):
    seen: ClassVar = Counter()

    def __init__(self):
        super().__init__()
        self.world = world = World()
        self.record, self.jobs, self.clients, self.chores, self.numbers = Record(), {}, [], [], count()
        self.broken = False
        world.on_put = self.check_write

        self.patch = pytest.MonkeyPatch()
        Clock(self.patch).follow(lambda: world.now)
        for logger in (goal.task_log, pool_store.log, watch.log):
            self.patch.setattr(logger, "disabled", True)
        self.patch.setattr(watch, "_PHASE", 0)
        self.patch.setattr(Aws, "call", staticmethod(world.call))
        self.patch.setattr(systems, "job_kind", lambda job: self)
        for _ in range(3):
            world.spawn()
        self.chore(upkeep.set_limit, ref(GPU), LIMIT)
        self.chore(upkeep.set_limit, ref(CPU), LIMIT)
        self.drain(lambda: all(chore.done() for chore in self.chores))

    @rule(
        instances=st.lists(st.integers(1, LIMIT), min_size=1, max_size=3),
        priority=st.integers(0, 2),
        types=st.sampled_from([[GPU], [GPU], [GPU, CPU], [GPU, CPU, GPU]]),
        seed=seeds,
    )
    def arrive(self, instances, priority, types, seed):
        for each in instances:
            self.clients.append(client := Client(next(self.numbers), each, priority, types))
            self.start(client, random.Random(seed + client.number).choice(self.world.processes))
        self.interleave(seed % 60, seed, 0.1)

    @rule(instances=st.integers(1, LIMIT))
    def old_requester_arrives(self, instances):
        name = f"pr{next(self.numbers):05}-pytorch0_2026-01-01-00-00-00"
        request = {"ECR-URI": GPU_IMAGE, "INSTANCES_NUM": instances}
        self.world.PutObject(BUCKET, f"request_tickets/{name}.json", json.dumps(request).encode())

    @rule()
    def old_executors_finish(self):
        for key in self.world.keys(f"resource_pool/{GPU}-training/pr"):
            name, _, rest = key.rpartition("/")[2].partition("#")
            if "preparing" in rest:
                entry = QueueEntry(name=name, instances=int(rest[0]), arrived_at=self.world.now)
                self.chore(executor.update, ref(), entry, Status.COMPLETED, None, None)

    @rule(calls=st.integers(1, 150), seed=seeds, fault_rate=st.sampled_from([0, 0.05, 0.3]))
    def interleave(self, calls, seed, fault_rate):
        """One process is served less often than the others, so its calls land long after it decided on them."""
        chance, world = random.Random(seed), self.world
        slow = chance.choice(world.processes)
        for _ in range(calls):
            ready = [call for call in world.calls if call.process is not slow or chance.random() < 0.2]
            if ready:
                self.serve(chance.choice(ready), chance.choice(FAULTS) if chance.random() < fault_rate else None)
            else:
                world.skip_to_next_timer()

    @rule(seed=seeds, retried=st.booleans())
    def crash(self, seed, retried):
        self.interleave(seed % 40, seed, 0)
        chance, world = random.Random(seed), self.world
        process = chance.choice([call.process for call in world.calls] or world.processes)
        for call in [call for call in world.calls if call.process is process and chance.random() < 0.5]:
            self.serve(call, "lost")
        world.kill(process)
        world.spawn()
        self.seen["crashes"] += 1
        for client in [each for each in self.clients if each.process is process and not each.finished]:
            self.start(client, chance.choice(world.processes)) if retried else self.clients.remove(client)

    @rule(seconds=st.sampled_from([1, 45, 200, 700]))
    def stall(self, seconds):
        self.world.seconds += seconds
        self.world.settle()

    @rule(seed=seeds)
    def abandon(self, seed):
        """The other rules seldom line up to let a lease run out."""
        self.arrive([1], 2, [GPU], seed)
        self.crash(seed, retried=False)
        self.stall(700)

    @precondition(lambda self: self.record.joined)
    @rule(seed=seeds)
    def cancel(self, seed):
        name = random.Random(seed).choice(list(self.record.joined)[-5:])
        self.record.cancelled.add(name)
        self.chore(upkeep.end_ticket, ref(self.record.joined[name][0]), name)

    @rule(limit=st.integers(LIMIT, LIMIT + 3))
    def set_limit(self, limit):
        self.chore(upkeep.set_limit, ref(), limit)

    @rule()
    def sweep(self):
        self.chore(upkeep.sweep, ref())

    def teardown(self):
        try:
            if not self.broken:
                self.finish()
        finally:
            for process in list(self.world.processes):
                self.world.kill(process)
            self.patch.undo()

    def finish(self):
        """With the faults over, every client ends, and then nothing is left and nothing is lost."""
        world, record = self.world, self.record
        for _ in range(60):
            self.old_executors_finish()
            for instance_type in (GPU, CPU):
                self.chore(upkeep.sweep, ref(instance_type))
            self.drain(lambda: all(chore.done() for chore in self.chores))
            busy = any(ledger["holders"] or ledger["ended"] for ledger in record.ledgers.values())
            queued = world.keys("mlfleet/queue/") + world.keys("request_tickets/pr")
            if not busy and not queued and all(each.task.done() for each in self.clients):
                break
            until = world.seconds + 100
            self.drain(lambda until=until: world.seconds >= until or all(each.task.done() for each in self.clients))
            self.stall(max(until - world.seconds, 0))
        else:
            pytest.fail(f"Starved or leaked: {world.keys('mlfleet/queue/')} {record.ledgers}")
        for instance_type in (GPU, CPU):
            self.chore(upkeep.sweep, ref(instance_type))
        self.drain(lambda: all(chore.done() for chore in self.chores))
        for task in [*self.chores, *(client.task for client in self.clients)]:
            task.cancelled() or task.result()
        for name in record.joined:
            statuses = [key for key in world.keys("resource_pool/") if f"/{name}#" in key]
            assert len(statuses) <= 1
            assert all(key.endswith(("-completed.json", "-runtimeError.json")) for key in statuses)
            assert statuses or world.keys(f"dead_letter_queue/{name}-") or record.endings[name] == "withdrawn"
            assert f"request_tickets/{name}.json" not in world.objects

    def check_write(self, key, body):
        record = self.record
        if key.startswith("mlfleet/queue/"):
            ticket = json.loads(body)
            rank = datetime.fromisoformat(ticket["requested_at"]).timestamp() - 300 * ticket["priority"]
            record.joined.setdefault(ticket["name"], (ticket["instance_type"], rank))
        elif key.startswith("request_tickets/pr"):
            record.joined[key.partition("/")[2].removesuffix(".json")] = GPU, None
        elif key.startswith("mlfleet/pools/"):
            instance_type, ledger = key.rpartition("/")[2].rpartition("-")[0], json.loads(body)
            before = record.ledgers.get(instance_type, {"holders": {}})
            record.ledgers[instance_type] = ledger
            record.joined_at_revision[instance_type, ledger["revision"]] = len(record.joined)
            for name, tombstone in ledger["ended"].items():
                if name not in record.endings:
                    record.endings[name] = tombstone["ending"]["reason"]
                    self.seen[record.endings[name]] += 1
            assert before["holders"].keys() <= ledger["holders"].keys() | ledger["ended"].keys(), "lost ticket"
            for name in ledger["holders"].keys() - before["holders"].keys():
                # A sweep may count an old executor again, from a key that it listed just before the end. That is no
                # grant: it has no request behind it, and ``finish`` sees that it is freed.
                entry = QueueEntry.model_validate(ledger["holders"][name]["entry"])
                if not (entry.foreign and entry.give_up_at is None and name in record.endings):
                    self.check_grant(name, instance_type, ledger)

    def check_grant(self, name, instance_type, ledger):
        record = self.record
        assert sum(each["entry"]["instances"] for each in ledger["holders"].values()) <= ledger["limit"], "over limit"
        assert name not in record.grants, "granted twice"
        assert name not in record.endings, "granted after its end"
        record.grants[name] += 1
        rank = record.joined[name][1]
        # A pass cannot know of a ticket that joined after it had read the ledger.
        for other in list(record.joined)[: record.joined_at_revision[instance_type, ledger["revision"] - 1]]:
            pool, other_rank = record.joined[other]
            if pool == instance_type and rank and other_rank and other not in {*record.endings, *record.grants}:
                assert other_rank >= rank or other in ledger["holders"], "passed in the queue"

    def check_jobs(self):
        for name, job in self.jobs.items():
            if job.ends_at > self.world.seconds:
                holders = self.record.ledgers[job.instance_type]["holders"].values()
                carriers = [each["entry"]["instances"] for each in holders if each.get("job", {}).get("name") == name]
                assert carriers == [job.instances], "a live job's instances are not counted"

    def serve(self, call, fault=None):
        self.seen["calls"] += 1
        self.broken = True
        self.world.serve(call, fault)
        self.check_jobs()
        self.broken = False

    def drain(self, done):
        self.world.settle()
        for _ in range(20_000):
            if done():
                return
            self.serve(self.world.calls[0]) if self.world.calls else self.world.skip_to_next_timer()
        pytest.fail("The pool does not settle")

    def chore(self, work, *arguments):
        process = self.world.processes[len(self.chores) % len(self.world.processes)]
        self.chores.append(process.create_task(patiently(lambda: work(*arguments), 3600)))
        process.settle()

    def start(self, client, process):
        client.process, client.task = process, process.create_task(self.live(client))
        process.settle()

    async def live(self, client):
        owner = Owner(deployment="d", dag_id="dag", task_id="t", run_id="r", map_index=client.number)
        terms = Terms(owner=owner, started_at=self.world.now, poll_interval=POLL)

        async def nothing(*_):
            pass

        async def save():
            client.memory = acquire.memory

        if client.ticket is None:
            request = TicketRequest(
                **ref().model_dump(), instances=client.instances, priority=client.priority, lease=600
            )
            acquire = AcquireGoal(terms=terms, request=request, **({"memory": client.memory} if client.memory else {}))
            client.memory = acquire.memory = acquire.begin(Restart.RETRY if client.memory else None)
            step = await Loop(acquire, publish=nothing, save=save).run()
            assert isinstance(step, Done) or acquire.ticket.name in self.record.cancelled, step
            client.ticket = step.result if isinstance(step, Done) else None
        if client.ticket and not client.trained:
            await self.train(client)
        step = await Loop(ReleaseGoal(terms=terms, ticket=client.ticket), publish=nothing, save=nothing).run()
        # A fallback exchanges the ticket, so a client may have had several.
        endings = {how for name, how in self.record.endings.items() if name.startswith(f"mlf-dag-t-{client.number}-")}
        assert isinstance(step, Done) or ("taken away" in str(step.error) and endings & {"cancelled", "lapsed"}), step
        client.finished = True

    async def train(self, client):
        for instance_type in client.instance_types:
            job = JobRef(system="test", name=f"job-{next(self.numbers)}")
            while True:
                try:
                    if await job_tickets.record_job(client.ticket, job, instance_type, client.instances) is None:
                        break
                except TryAgain:
                    pass
                except LeaseLost:
                    return
                await asyncio.sleep(POLL)
            # One in three outlives its lease, unrenewed; and the last is still running when its ticket is released.
            seconds = 900 if client.number % 3 == 0 and len(client.instance_types) == 1 else 30
            self.jobs[job.name] = Job(instance_type, client.instances, self.world.seconds + seconds)
            self.seen["jobs"] += 1
            await asyncio.sleep(25)
        client.trained = True

    async def is_live(self, job):
        return self.jobs[job.name].ends_at > self.world.seconds if job.name in self.jobs else None

    async def stop(self, job):
        if job.name in self.jobs:
            self.jobs[job.name].ends_at = min(self.jobs[job.name].ends_at, self.world.seconds + 10)


def test_no_over_admission_double_grant_lost_ticket_or_starvation(monkeypatch):
    # The clients have no Airflow. Theirs would say that a crashed one's run is not at work.
    monkeypatch.setattr(runs, "is_in_use", AsyncMock(return_value=False))
    thorough = settings(
        max_examples=int(os.environ.get("POOL_EXAMPLES", 30)),
        stateful_step_count=25,
        suppress_health_check=list(HealthCheck),
        phases=[Phase.generate],
        report_multiple_bugs=False,
    )
    run_state_machine_as_test(Pool, settings=thorough)
    assert {"crashes", "jobs", "released", "lapsed", "exchanged", "cancelled"} - set(+Pool.seen) == set()
