"""What the pool costs in S3 requests."""

import asyncio
from collections import Counter

from mlfleet.core.clients.shared import run_sync
from mlfleet.core.clock import utcnow
from mlfleet.core.identity import Owner
from mlfleet.pool.model import Ending, Reason, Ticket, ticket_name
from mlfleet.pool.store import tickets
from mlfleet.pool.store.pool import pool_at
from mlfleet.pool.store.tickets import Look
from tests.pool.scene import POOL, ref

POLL = {"s3.GetObject": 1, "s3.ListObjectsV2": 2}


def ticket(number):
    owner = Owner(deployment="d", dag_id="dag", task_id="t", run_id="r", map_index=number)
    name = ticket_name(owner, 0, now := utcnow())
    return Ticket(**ref().model_dump(), name=name, instances=1, owner=owner, requested_at=now)


async def joined(count):
    waiters = [ticket(number) for number in range(count)]
    for each in waiters:
        await pool_at(each).queue.join(each)
    return waiters


async def counted(aws, work):
    aws.faults.calls.clear()
    results = await asyncio.gather(*work, return_exceptions=True)
    return results, Counter(call.operation for call in aws.faults.calls)


def test_all_waiters_of_a_process_share_one_read_and_one_pass(scene, aws):
    async def check():
        waiters = await joined(100)
        await pool_at(ref()).bucket.require_conditional_writes()
        places, calls = await counted(aws, [tickets.locate(each, Look.WAIT) for each in waiters])
        assert calls == POLL | {"s3.PutObject": 1}
        assert [place.queued for place in places] == [False] * 4 + [True] * 96
        for how in (Look.WAIT, Look.WATCH):
            assert (await counted(aws, [tickets.locate(each, how) for each in waiters]))[1] == POLL

    run_sync(check())


def test_changes_that_arrive_together_share_a_write_and_not_a_failure(scene, aws):
    async def check():
        *held, queued = await joined(5)
        await pool_at(ref()).grant()
        results, calls = await counted(aws, [tickets.extend(each) for each in (queued, *held)])
        assert calls["s3.PutObject"] == 1
        assert [type(result).__name__ for result in results] == ["LeaseLost"] + ["Holder"] * 4

    run_sync(check())


def test_a_cancelled_waiter_does_not_take_the_pass_with_it(scene, aws):
    async def check():
        first, second = [asyncio.create_task(tickets.locate(each, Look.WAIT)) for each in await joined(2)]
        aws.faults.calls.clear()
        while not aws.faults.calls:  # noqa: ASYNC110
            await asyncio.sleep(0.001)
        first.cancel()
        assert (await second).holder

    run_sync(check())


def test_a_tickets_life_costs_fifteen_requests_beside_polls(scene, aws, jobs, monkeypatch):
    # On a busy machine the release's read could grow old enough to be made again.
    monkeypatch.setattr("mlfleet.pool.store.ledger._FRESH_SECONDS", 60)
    aws.faults.calls.clear()
    held = scene.acquire()
    scene.record_job(held)
    jobs.live["job"] = False
    scene.release(held)
    targets = [call.target for call in aws.faults.calls]
    passes, probes = sum("prefix=mlfleet" in each for each in targets), sum("probe" in each for each in targets)
    # The release's look for old requesters is the one poll that is not a whole pass.
    assert (passes, probes, len(targets) - 3 * passes - 1 - probes) == (2, 2, 15)


def test_a_release_grants_to_an_old_requester_which_polls_no_ledger(scene):
    held = scene.acquire(4)
    scene.old_request("old")
    scene.release(held)
    assert scene.held() == {"old": 3}


def test_a_release_frees_the_instances_before_it_fetches_the_log(scene, jobs, monkeypatch):
    held, held_meanwhile = scene.acquire(), []
    scene.record_job(held)
    jobs.live["job"] = False

    async def log_tail(job):
        held_meanwhile.append(await asyncio.to_thread(scene.held))
        return "the log"

    monkeypatch.setattr(jobs, "log_tail", log_tail)
    scene.release(held)
    assert (held_meanwhile, scene.read(POOL + scene.keys()[0])["LOGS"]["LOG_STREAM"]) == ([{}], "the log")


def test_a_release_wakes_the_waiters_of_its_process_without_a_poll(scene, airflow):
    held = Ticket.parse(scene.acquire(4, lease=86400))
    waiter = scene.queue(4, poll_interval=86400)
    scene.until(lambda: airflow.in_triggerer(is_waiting_for_news()))
    airflow.in_triggerer(tickets.end(held, Ending(reason=Reason.RELEASED)))
    waiter.wait("success", timeout=30)  # Without the news it would look again after a minute.


async def is_waiting_for_news():
    return bool(pool_at(ref()).ledger.news._waiters)
