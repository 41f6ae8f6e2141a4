"""Nodes whose machine was asked for and that do not join Slurm: who is told, and what is counted. Pure."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator, Mapping
from datetime import datetime, timedelta

from mlfleet.core.grouping import grouped
from mlfleet.slurm import hostlist
from mlfleet.slurm.changes import job_message
from mlfleet.slurm.cluster import Cluster
from mlfleet.slurm.controller import Node, SlurmJob
from mlfleet.slurm.cooldown import CoolDown, FailedStart

_ADVICE = "read the log of its machine's startup script"
TIMED_OUT = f"NEVER_JOINED: it had not joined Slurm by ResumeTimeout; {_ADVICE}"
STUCK = f"NEVER_JOINED: its flex VM runs, but slurmd has not registered; {_ADVICE}"
SLOW = f"its machine has run for longer than its startup scripts may take, and has not joined Slurm; {_ADVICE}"

#: Slurm requeues a job within this time of giving up on its node.
_REQUEUE_TIME = timedelta(seconds=15)
#: A node keeps its reason for as long as it is drained, which may be longer than a failure is remembered.
_RECENT = timedelta(hours=1)


def timed_out(nodes: Iterable[Node], record: CoolDown, now: datetime) -> dict[str, datetime]:
    """Return when Slurm gave up on each node of one nodeset, leaving out those that the record has counted."""
    since = max([now - _RECENT, *(each.at for each in record.recent if each.cause == TIMED_OUT)])
    return {
        node.name: at
        for node in nodes
        if node.has("DOWN") and "ResumeTimeout reached" in node.reason and (at := node.reason_changed_at) and at > since
    }


def failed_start(nodes: Collection[str], cause: str, at: datetime) -> FailedStart:
    """Count nodes that were found together as one failure."""
    return FailedStart(at=at, nodes=hostlist.compress(nodes, sort=True), cause=cause, event=f"sync-{at.timestamp()}")


def requeued_jobs(
    cluster: Cluster, nodeset: str, lost: Mapping[str, datetime], jobs: Iterable[SlurmJob]
) -> Iterator[tuple[int, str]]:
    """Yield each job that lost these nodes, with its message. A requeue erases a job's nodes, so its time must tell."""
    elsewhere = {each.partition_name for each in cluster.partitions.values() if not each.holds(nodeset)}
    by_time = grouped((at, node) for node, at in lost.items())
    for job in jobs:
        if job.live and job.restarts and job.queued_at and not elsewhere.issuperset(job.partition.split(",")):
            near = (nodes for at, nodes in by_time.items() if abs(job.queued_at - at) <= _REQUEUE_TIME)
            if theirs := [node for nodes in near for node in nodes]:
                yield job.job_id, job_message(theirs, TIMED_OUT)


def waiting_jobs(slow: set[str], jobs: Iterable[SlurmJob]) -> Iterator[tuple[int, str]]:
    """Yield each job that waits for one of the ``slow`` nodes and has not been told, with its message."""
    for job in jobs:
        if job.live and (theirs := slow.intersection(job.nodes)) and not job.admin_comment.endswith(SLOW):
            yield job.job_id, job_message(theirs, SLOW)


def last_joined(nodes: Iterable[Node]) -> datetime | None:
    return max((node.boot_time for node in nodes if node.ready and node.boot_time), default=None)
