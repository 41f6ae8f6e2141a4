"""Processes that push tickets through one pool with the real goals and lease, while some are killed.

A job is a file that gives its instances and its end, so it runs on when its process dies. Use is counted from
those files, and not from the ledger. The first jobs all run until the pool has been full for a while, with more
tickets waiting, so the limit is put to the test on a machine of any speed.
"""

import asyncio
import json
import math
import os
import random
import sys
import time
from collections import Counter
from dataclasses import asdict, dataclass
from datetime import timedelta
from itertools import accumulate, count
from pathlib import Path

from mlfleet.core.aws.account import Aws
from mlfleet.core.clients.retry import patiently
from mlfleet.core.clients.shared import run_sync
from mlfleet.core.clock import utcnow
from mlfleet.core.identity import Owner
from mlfleet.core.jobs import lease
from mlfleet.core.reconcile.goal import Terms
from mlfleet.core.reconcile.loop import Loop
from mlfleet.core.reconcile.steps import Done
from mlfleet.core.registry import systems
from mlfleet.pool import inventory, upkeep
from mlfleet.pool.goals.acquire import AcquireGoal, TicketRequest
from mlfleet.pool.goals.release import ReleaseGoal
from mlfleet.pool.job_tickets import record_job
from mlfleet.pool.model import PoolRef
from mlfleet.pool.store import pool as pool_store
from mlfleet.sandbox.processes import Child, end, wait_until

BUCKET = "tickets"
REF = PoolRef.at(Aws(conn_id=None), BUCKET, "ml.g5.12xlarge", "training")
ROOT = Path(__file__).parents[2]


@dataclass
class Plan:
    folder: str
    tickets: int
    processes: int
    kills: int
    limit: int = 40
    largest: int = 12
    at_once: int = 5
    poll: float = 0.5
    #: Short, so that what a killed process held comes back within the run.
    lease: float = 8.0
    job_seconds: float = 1.0

    @property
    def lanes(self):
        return self.processes * self.at_once

    @property
    def opening_size(self):
        """Instances for each lane's first ticket: they fill the pool exactly, and some are left to wait."""
        return next(size for size in count(1) if self.limit % size == 0 and size * self.lanes > self.limit)

    def receipt(self, number):
        return Path(self.folder, "done", str(number))


class Jobs:
    def __init__(self, folder):
        self.folder = Path(folder, "jobs")
        #: Its time of creation is the end of every job that was started without one.
        self.opening = Path(folder, "opening-ended")

    def start(self, name, instances, seconds):
        draft = self.folder.with_name(f"{name}.draft")
        draft.write_text(json.dumps([time.time(), time.time() + seconds, instances]))
        draft.rename(self.folder / name)

    async def is_live(self, job):
        file = self.folder / job.name
        return self.span(file)[1] >= time.time() if file.exists() else None

    async def stop(self, job):
        """They are short, and end by themselves."""

    def span(self, file):
        began, ended, instances = json.loads(file.read_text())
        if ended == math.inf and self.opening.exists():
            ended = max(began, self.opening.stat().st_mtime)
        return began, ended, instances

    def peak(self, since=0):
        """Return the most instances in use at the start of a job."""
        spans = map(self.span, self.folder.iterdir())
        changes = sorted(change for began, ended, size in spans for change in ((began, size), (ended, -size)))
        uses = zip(changes, accumulate(size for _, size in changes), strict=True)
        return max((use for (at, size), use in uses if size > 0 and at >= since), default=0)


def install(plan):
    """Make this process's pool ask about the file jobs, and log each of its S3 requests."""
    jobs, call = Jobs(plan.folder), Aws.call
    log = Path(plan.folder, f"requests-{os.getpid()}").open("a", buffering=1)  # noqa: SIM115

    async def logged(aws, service, operation, params, **options):
        kind = "/".join((params.get("Key") or params["Prefix"]).split("/")[:2]).partition("/mlf-")[0]
        log.write(f"{operation} {kind.partition('/ml.')[0].rstrip('/')}\n")
        return await call(aws, service, operation, params, **options)

    Aws.call, systems.job_kind = logged, lambda job: jobs
    pool_store.CREATE_GRACE = timedelta(seconds=30)
    return jobs


async def reach(goal):
    async def nothing(*_):
        pass

    goal.memory = goal.begin(None)
    step = await Loop(goal, publish=nothing, save=nothing).run()
    assert isinstance(step, Done), step
    return step.result


def terms(plan, number):
    owner = Owner(deployment="crowd", dag_id="crowd", task_id="test", run_id=str(os.getpid()), map_index=number)
    # As under 'airflow tasks test': no Airflow can speak for a dead process's ticket, so its lease decides.
    return Terms(owner=owner, started_at=utcnow(), poll_interval=plan.poll, throwaway=True)


async def acquire(plan, number, instances):
    request = TicketRequest(**REF.model_dump(), instances=instances, lease=plan.lease)
    return await reach(AcquireGoal(terms=terms(plan, number), request=request))


async def release(plan, ticket):
    return await reach(ReleaseGoal(terms=terms(plan, 0), ticket=ticket))


async def put_job_on(ticket):
    job = lease.JobRef(system="file", name=ticket["name"])
    assert await patiently(lambda: record_job(ticket, job, REF.instance_type, ticket["instances"]), 120) is None
    return job


async def push(plan, jobs, number):
    chance = random.Random(number)
    instances = plan.opening_size if number < plan.lanes else chance.randint(1, plan.largest)
    while True:
        ticket = await acquire(plan, number, instances)
        try:
            job = await put_job_on(ticket)
        except lease.LeaseLost:
            continue  # On a busy machine, so short a lease can lapse under a live process.
        seconds = plan.job_seconds * chance.uniform(0.5, 1.5) if jobs.opening.exists() else math.inf
        jobs.start(job.name, instances, seconds)
        while await jobs.is_live(job):  # noqa: ASYNC110
            await asyncio.sleep(0.05)
        await release(plan, ticket)
        return plan.receipt(number).touch()


async def work(plan, slot):
    jobs = install(plan)
    numbers = (n for n in range(slot, plan.tickets, plan.processes) if not plan.receipt(n).exists())

    async def lane():
        for number in numbers:
            await push(plan, jobs, number)

    await asyncio.gather(*(lane() for _ in range(plan.at_once)))


def run(plan, env):
    """Run the crowd against the store in ``env``. A killed process's tickets are left; its successor asks anew."""
    folder = Path(plan.folder)
    for name in ("jobs", "done"):
        (folder / name).mkdir(parents=True)

    def start(role):
        command = [sys.executable, "-m", "tests.pool.crowd", json.dumps(asdict(plan)), str(role)]
        return Child(command, env=env, log=folder / f"{role}.log", cwd=ROOT)

    def done():
        for child in children:
            assert child.process.poll() in (None, 0), child.tail()
        return len(list((folder / "done").iterdir()))

    def alone(role):
        children.append(child := start(role))
        assert child.process.wait(600) == 0, child.tail()
        return children.pop().tail(1)

    children, kills, jobs = [], 0, Jobs(folder)
    try:
        alone("set-limit")
        began = time.monotonic()
        children += map(start, range(plan.processes))
        wait_until(lambda: done() or jobs.peak() >= plan.limit, "the pool to fill", 600, 0.1)
        time.sleep(3 * plan.poll)  # Time for a wrong grant to show.
        jobs.opening.touch()
        for kill in range(1, plan.kills + 1):
            wait_until(lambda kill=kill: done() >= plan.tickets * kill // (plan.kills + 2), "progress", 600, 0.1)
            slot = kill % plan.processes
            kills += children[slot].running
            end([children[slot]], grace=0)
            children[slot] = start(slot)
        wait_until(lambda: done() == plan.tickets, "the tickets", 1800, 0.2)
        seconds, requests = time.monotonic() - began, count_requests(folder)
        statuses = json.loads(alone("clear-up"))
    finally:
        end(children, grace=0)
    peaks = {"peak": jobs.peak(), "later_peak": jobs.peak(since=jobs.opening.stat().st_mtime)}
    return {**peaks, "kills": kills, "seconds": seconds, "requests": requests, **statuses}


def count_requests(folder):
    return Counter(line for file in folder.glob("requests-*") for line in file.read_text().splitlines())


def split_polls(requests):
    """Return the requests that were polls, and the rest. A poll is a pass's three reads, or a release's listing."""
    polls = 2 * requests["ListObjectsV2 mlfleet/queue"] + requests["ListObjectsV2 request_tickets"]
    return polls, requests.total() - polls


async def clear_up(plan):
    """Sweep until what the dead left has lapsed, and say how the tickets ended."""
    install(plan)
    pool_store.TIDY_GRACE = timedelta()
    pool = pool_store.pool_at(REF)
    while (state := await inventory.read_pool(REF)).holders or state.waiting or (await pool.look()).entries:
        await upkeep.sweep(REF)
        await asyncio.sleep(plan.poll)
    await upkeep.sweep(REF)
    keys = await pool.mirror.keys()
    statuses = Counter(key.status.value for key in keys)
    dead = len(await pool.bucket.list("dead_letter_queue/"))
    print(json.dumps({"statuses": statuses, "names": len({key.name for key in keys}), "dead_letters": dead}))


if __name__ == "__main__":
    plan, role = Plan(**json.loads(sys.argv[1])), sys.argv[2]
    if role == "set-limit":
        run_sync(patiently(lambda: upkeep.set_limit(REF, plan.limit), 120))
    else:
        run_sync(clear_up(plan) if role == "clear-up" else work(plan, int(role)))
