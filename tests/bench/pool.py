"""The ticket pool on a real MinIO: use under contention and kills, requests per ticket, and time to the next grant."""

import asyncio
import os
import random
import statistics
import sys
import time
from pathlib import Path

from mlfleet.core.clients.shared import run_sync
from tests.bench._setup import go_offline
from tests.pool import crowd
from tests.pool.minio import MISSING, PROGRAM, minio

TICKETS = 1000
ALONE = 10
HANDOVERS = 10


def crowded(folder, env, tickets):
    plan = crowd.Plan(str(folder / "crowd"), tickets, processes=8, kills=6, largest=3, at_once=4, poll=1.0, lease=10)
    outcome = crowd.run(plan, env)
    polls, rest = crowd.split_polls(outcome["requests"])
    made = outcome["names"] + outcome["dead_letters"]
    print(
        f"{plan.tickets} tickets of 1 to {plan.largest} instances, {plan.processes} processes, a poll of {plan.poll} s"
    )
    print(f"  took {outcome['seconds']:.0f} s; {outcome['kills']} processes were killed")
    print(f"  peak use, counted from the jobs: {outcome['peak']} of {plan.limit}")
    print(f"  and after the opening, which holds the pool full on purpose: {outcome['later_peak']}")
    print(f"  tickets, with those of the killed: {outcome['statuses']}, {outcome['dead_letters']} dead letters")
    print(f"  S3 requests per ticket: {rest / made:.1f} (aim: 15), and {polls / made:.1f} in polls")
    for kind, count in outcome["requests"].most_common():
        print(f"    {count / made:6.2f}  {kind}")
    return outcome["peak"] == plan.limit


def uncontended(folder):
    """Each ticket has an event loop of its own, as on a worker, so nothing is shared or remembered."""
    plan = crowd.Plan(str(folder / "alone"), tickets=ALONE, processes=1, kills=0, lease=600)
    for name in ("jobs", "done"):
        Path(plan.folder, name).mkdir(parents=True)
    jobs = crowd.install(plan)
    for number in range(ALONE):
        ticket = run_sync(crowd.acquire(plan, number, 1))
        jobs.start(run_sync(crowd.put_job_on(ticket)).name, 1, 0)
        run_sync(crowd.release(plan, ticket))
    requests = crowd.count_requests(Path(plan.folder))
    polls, rest = crowd.split_polls(requests)
    probes = requests["PutObject mlfleet/probe.json"]
    print(f"One ticket at a time, each step in a new event loop ({ALONE} tickets)")
    print(f"  S3 requests per ticket: {(rest - probes) / ALONE:.1f} (aim: 15), and {polls / ALONE:.1f} in polls")
    print(f"  and {probes / ALONE:.1f} to check conditional writes, which a process does before its first grant")


async def handovers(folder):
    """The releaser has its own thread and event loop, so the waiter learns of the release only from the store."""
    plan = crowd.Plan(str(folder), tickets=0, processes=1, kills=0, poll=1.0, lease=600)
    ticket, waits, chance = await crowd.acquire(plan, 0, plan.limit), [], random.Random(0)
    for number in range(1, HANDOVERS + 1):
        waiter = asyncio.create_task(crowd.acquire(plan, number, plan.limit))
        await asyncio.sleep(0.3 + chance.random())
        await asyncio.to_thread(run_sync, crowd.release(plan, ticket))
        released = time.monotonic()
        ticket = await waiter
        waits.append(time.monotonic() - released)
    print(f"From the end of a release until the next waiter has its ticket ({HANDOVERS} times, a poll of 1 s)")
    print(f"  median {statistics.median(waits):.2f} s, longest {max(waits):.2f} s (aim: within one poll)")


def main():
    if not PROGRAM:
        print(f"Skipped the pool's benchmark: {MISSING}")
        return 0
    sys.stdout.reconfigure(line_buffering=True)
    with minio(folder := go_offline(), crowd.BUCKET) as env:
        within_limit = crowded(folder, env, int(sys.argv[1]) if sys.argv[1:] else TICKETS)
        os.environ.update(env)
        uncontended(folder)
        run_sync(handovers(folder))
    return 0 if within_limit else 1


if __name__ == "__main__":
    sys.exit(main())
