"""dSort jobs as the janitor and the Fleet page see them."""

from __future__ import annotations

from mlfleet.core.jobs.lease import JobRef
from mlfleet.core.registry.systems import JobKind, LiveJob, Place
from mlfleet.dsort.hook import AIStoreHook
from mlfleet.dsort.model import MARKER, DsortJob


class DsortJobs(JobKind):
    noun = "dSort job"
    service = "AIStore"

    async def live_jobs(self, place: Place) -> list[LiveJob]:
        hook = AIStoreHook(place.conn_id)
        if not (jobs := await hook.list_jobs(MARKER, only_active=True)):
            await hook.check()  # The list leaves out targets that are away.
        return [live for job in sorted(jobs, key=lambda job: job.id) if (live := _live_job(place.conn_id, job))]

    async def read(self, job: JobRef) -> LiveJob | None:
        found = await AIStoreHook(job.place["conn_id"]).get_job(job.name)
        return _live_job(job.place["conn_id"], found) if found else None

    async def stop(self, job: JobRef) -> None:
        await AIStoreHook(job.place["conn_id"]).abort_job(job.name)


DSORT_JOBS = DsortJobs()


def _live_job(conn_id: str, job: DsortJob) -> LiveJob | None:
    if not (job.running and job.description.owner_tags):
        return None
    return LiveJob(
        ref=JobRef(system="dsort", name=job.id, place={"conn_id": conn_id}),
        key=job.id,
        owner_tags=job.description.owner_tags,
        work_name=job.description.token,
        phase=job.status.partition(" (")[0],
        detail=f"dSort {job.progress}",
        started_at=job.started_at,
    )
