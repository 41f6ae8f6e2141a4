from mlfleet.core.identity import OwnerTags
from mlfleet.core.jobs.lease import JobRef
from mlfleet.core.registry.systems import JobKind, LiveJob
from tests.core.toy import SERVICE


class ToyJobs(JobKind):
    noun = "toy job"
    service = "the toy service"

    async def live_jobs(self, place):
        jobs = (await SERVICE.request("read", "GET", "")).json()
        return [live for name, job in jobs.items() if (live := _live_job(name, job))]

    async def read(self, job):
        response = await SERVICE.request("read", "GET", job.name)
        return _live_job(job.name, response.json()) if response.status_code == 200 else None

    async def is_live(self, job):
        response = await SERVICE.request("read", "GET", job.name)
        return response.json()["state"] in ("running", "stopping") if response.status_code == 200 else None

    async def stop(self, job):
        await SERVICE.request("stop", "DELETE", job.name)

    async def log_tail(self, job):
        return f"{job.name} played"


TOY_JOBS = ToyJobs()


def _live_job(name, job):
    if job["state"] in ("running", "stopping") and (owner_tags := OwnerTags.from_tags(job["tags"])):
        return LiveJob(ref=JobRef(system="toy", name=name), key=name, owner_tags=owner_tags, phase=job["state"])
    return None
