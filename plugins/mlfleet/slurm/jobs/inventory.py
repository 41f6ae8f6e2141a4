"""Slurm jobs as the janitor and the Fleet page see them."""

from __future__ import annotations

from collections.abc import Sequence

from mlfleet.core.airflow import runtime
from mlfleet.core.grouping import grouped
from mlfleet.core.jobs.lease import JobRef
from mlfleet.core.registry.systems import JobKind, LiveJob, Place
from mlfleet.slurm import hostlist
from mlfleet.slurm.jobs.hook import connect_queue
from mlfleet.slurm.jobs.model import JobRecord
from mlfleet.slurm.jobs.tracking import Tally, array_status


class SlurmJobs(JobKind):
    noun = "Slurm job"
    service = "Slurm"

    async def live_jobs(self, place: Place) -> list[LiveJob]:
        if place.optional and not await runtime.has_connection(place.conn_id):
            return []
        by_id = grouped((each.job_id, each) for each in await (await connect_queue(place.conn_id)).listing())
        return [job for job_id in sorted(by_id) if (job := _live_job(place.conn_id, by_id[job_id]))]

    async def read(self, job: JobRef) -> LiveJob | None:
        conn_id = job.place["conn_id"]
        return _live_job(conn_id, await (await connect_queue(conn_id)).read(int(job.name)))

    async def stop(self, job: JobRef) -> None:
        await (await connect_queue(job.place["conn_id"])).cancel([int(job.name)])


SLURM_JOBS = SlurmJobs()


def _live_job(conn_id: str, records: Sequence[JobRecord]) -> LiveJob | None:
    live = [record for record in records if record.live]
    if not live or not (owner_tags := live[0].owner_tags):
        return None
    record = array_status(live[0], live, Tally(), 0).record
    nodes = {node for each in live for node in hostlist.expand(each.nodes)}
    facts = (record.partition, hostlist.compress(nodes) or record.reason, f"array of {record.array_size}")
    return LiveJob(
        ref=JobRef(system="slurm", name=str(record.job_id), place={"conn_id": conn_id}),
        key=f"{record.token} {record.job_id}",
        work_name=record.token,
        owner_tags=owner_tags,
        phase=record.state.capitalize(),
        stage="starting" if record.waiting else "ending" if record.state == "COMPLETING" else "busy",
        detail=", ".join(filter(None, facts if record.index else facts[:2])),
        started_at=record.submitted_at,
        instances=len(nodes) or None,
    )
