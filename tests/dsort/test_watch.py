"""How many calls a wait costs."""

import asyncio

import pytest

from mlfleet.core.clients.shared import close_shared, run_sync
from mlfleet.dsort.model import MARKER
from mlfleet.dsort.watch import watch
from mlfleet.sandbox.dsort import DsortStandIn
from mlfleet.sandbox.dsort.job import Job
from mlfleet.sandbox.dsort.request import Spec
from mlfleet.sandbox.processes import wait_until
from tests.dsort.shards import SPEC, seed


def add_jobs(cluster, count, *, ours=True):
    """Put held jobs on the cluster, and return the id and token of each."""
    cluster.hold, keys = True, []
    for number in range(len(cluster.jobs), len(cluster.jobs) + count):
        job_id, token = f"srt-{number}", f"{MARKER}{number:022d}" if ours else ""
        cluster.jobs[job_id] = Job(job_id, Spec(SPEC | {"description": token}), cluster.targets, cluster.store)
        keys.append((job_id, token))
    return keys


def calls(cluster):
    return cluster.faults.count("List"), cluster.faults.count("Get")


async def poll(keys, conn_id="aistore_default"):
    return await asyncio.gather(*(watch(conn_id, *key) for key in keys))


@pytest.mark.parametrize(("count", "ours"), [(2, True), (50, True), (1000, True), (200, False)])
def test_one_list_call_serves_every_waiter(cluster, count, ours):
    keys = add_jobs(cluster, count, ours=ours)
    jobs = run_sync(poll(keys))
    assert [(job.id, job.state) for job in jobs] == [(job_id, "running") for job_id, _ in keys]
    assert calls(cluster) == (1, 0)


def test_endings_and_absences_are_read_by_id(cluster):
    keys = add_jobs(cluster, 10)
    cluster.abort("srt-0", "the cause")
    del cluster.jobs["srt-1"]
    with cluster.lock:
        while not cluster.jobs["srt-2"].archived:
            cluster.jobs["srt-2"].step()
    aborted, absent, done, *_ = run_sync(poll(keys))
    assert (aborted.errors[0], absent, done.shards_written) == ("the cause", None, 3)
    assert calls(cluster) == (1, 3)


def test_an_abort_on_one_target_shows_while_the_others_run_on(cluster):
    keys = add_jobs(cluster, 2)
    cluster.phase_seconds = 3600
    cluster.jobs["srt-0"].reports[cluster.targets[-1]].aborted = True
    assert [job.state for job in run_sync(poll(keys))] == ["failed", "running"]


def test_a_partial_list_ends_nobodys_wait(cluster):
    keys = add_jobs(cluster, 2)
    cluster.down.update(cluster.targets)

    async def outcomes():
        return await asyncio.gather(*(watch("aistore_default", *key) for key in keys), return_exceptions=True)

    assert [error.kind for error in run_sync(outcomes())] == ["try_again", "try_again"]


async def test_a_few_sensors_on_a_busy_cluster_stop_listing_it(cluster):
    watched = add_jobs(cluster, 150, ours=False)[:2]
    for _ in range(3):
        await poll(watched)
    await close_shared()
    assert calls(cluster) == (1, 4)


def test_connections_share_nothing(cluster, connect):
    with DsortStandIn() as other:
        seed(other)
        connect({"other": other.connections()["aistore_default"]})
        keys = add_jobs(cluster, 2)

        async def both():
            return await asyncio.gather(poll(keys), poll(keys, "other"))

        here, there = run_sync(both())
    assert ([job.id for job in here], there) == (["srt-0", "srt-1"], [None, None])


def test_a_lone_job_never_lists_while_it_waits(cluster, running):
    task = running()
    lists, reads = calls(cluster)
    wait_until(lambda: cluster.faults.count("Get") > reads + 5, "some polls")
    cluster.hold = False
    task.wait("success")
    assert cluster.faults.count("List") == lists == 3


@pytest.mark.parametrize("deferrable", [True])
def test_deferred_tasks_share_their_polls_and_not_their_fates(cluster, running):
    tasks = [running(poll_interval=0.2) for _ in range(8)]

    def three_polls_in_a_row_of_one_call_for_all():
        last = cluster.faults.calls[-3:]
        return [(each.operation, each.target.count(MARKER)) for each in last] == [("List", 8)] * 3

    wait_until(three_polls_in_a_row_of_one_call_for_all, "the waits to fall into step")
    tasks[0].mark("failed")
    cluster.abort(list(cluster.jobs)[1])
    cluster.hold = False
    assert [task.wait().state for task in tasks] == ["failed"] * 2 + ["success"] * 6
