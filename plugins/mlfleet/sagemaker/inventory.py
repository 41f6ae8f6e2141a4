"""Jobs as the janitor, the Fleet page and a ticket see them.

A reference may be read by another installation, where the same connection name leads elsewhere. So it holds
the job's region and account, and nothing is believed or stopped through a connection to another account.
"""

from __future__ import annotations

from typing import Literal

from mlfleet.core import secrets
from mlfleet.core.aws.account import Aws
from mlfleet.core.aws.cloudwatch import LogGroup
from mlfleet.core.errors import WrongRequest
from mlfleet.core.identity import OwnerTags
from mlfleet.core.jobs.lease import JobRef
from mlfleet.core.registry.systems import AwsPlace, JobKind, LiveJob
from mlfleet.sagemaker import hook
from mlfleet.sagemaker.api import PROCESSING, TRAINING, TRANSFORM, Api
from mlfleet.sagemaker.model import ENDED_STATUSES, SageMakerJob, instances_of, secrets_in
from mlfleet.sagemaker.resource import LIVE_STATUSES, Resource

_STAGES: dict[str, Literal["busy", "ending"]] = {
    "InProgress": "busy",
    "Training": "busy",
    "Uploading": "ending",
    "Stopping": "ending",
}


class SageMakerJobs(JobKind):
    service = "SageMaker"

    def __init__(self, api: Api) -> None:
        self.api = api
        self.noun = api.noun

    async def live_jobs(self, place: AwsPlace) -> list[LiveJob]:
        aws, kind = place.aws, self.api.kind
        if self.api is TRAINING:  # Search knows no other kind of job.
            live = {"Name": "TrainingJobStatus", "Operator": "In", "Value": ",".join(LIVE_STATUSES)}
            return [self._live_job(aws, *found) async for found in hook.search(aws, kind, live)]
        names = [each.name for each in await hook.named_like_ours(aws, kind, self.noun) if each.in_progress]
        return [job for name in names if (job := await self._if_live(aws, await hook.read(aws, kind, name)))]

    async def read(self, job: JobRef) -> LiveJob | None:
        return await self._if_live(aws_of(job), await self._find(job))

    async def is_live(self, job: JobRef) -> bool | None:
        found = await self._find(job)
        return None if found is None else found.status not in ENDED_STATUSES

    async def stop(self, job: JobRef) -> None:
        if (found := await self._find(job)) and found.status not in (*ENDED_STATUSES, "Stopping"):
            await hook.stop(aws_of(job), job.name, self.api)

    async def log_tail(self, job: JobRef) -> str:
        group = LogGroup(aws_of(job), self.api.log_group)
        if not (streams := await group.streams(f"{job.name}/")):
            return ""
        # Whoever ends a ticket, such as a release task or the janitor, may never have seen the job's request.
        found = await hook.describe(aws_of(job), job.name, self.api)
        secrets.learn(found_secrets := secrets_in(found.description) if found else [])
        return secrets.hide(await group.tail(streams[0]), found_secrets)

    async def _find(self, job: JobRef) -> SageMakerJob | None:
        found = await hook.describe(aws_of(job), job.name, self.api)
        await check_account(job, found.arn if found else None)
        return found

    async def _if_live(self, aws: Aws, job: Resource | None) -> LiveJob | None:
        if job and job.in_progress and (owner_tags := await hook.owner_tags(aws, job)):
            return self._live_job(aws, job, owner_tags)
        return None

    def _live_job(self, aws: Aws, job: Resource, owner_tags: OwnerTags) -> LiveJob:
        instance_type, instances = instances_of(job.description)
        phase = job.status if job.status == "Stopping" else job.secondary or job.status
        return LiveJob(
            ref=reference_in(job.arn, aws, self.api.system, job.name),
            key=job.arn,
            owner_tags=owner_tags,
            work_name=job.name,
            phase=phase.replace("InProgress", "running").lower(),
            stage=_STAGES.get(phase, "starting"),
            detail=f"{instances} \N{MULTIPLICATION SIGN} {instance_type or 'instance'}",
            started_at=job.created_at,
            instances=instances,
        )


TRAINING_JOBS, PROCESSING_JOBS, TRANSFORM_JOBS = map(SageMakerJobs, (TRAINING, PROCESSING, TRANSFORM))


async def reference(aws: Aws, name: str, system: str = TRAINING.system) -> JobRef:
    place = {"conn_id": aws.conn_id, "region_name": await hook.region(aws), "account": await hook.account(aws)}
    return JobRef(system=system, name=name, place=place | ({} if aws.verify is None else {"verify": aws.verify}))


def reference_in(arn: str, aws: Aws, system: str, name: str) -> JobRef:
    """Return a reference to something in the region and account of an ARN."""
    region, account = arn.split(":")[3:5]
    place = {"conn_id": aws.conn_id, "region_name": region, "account": account, "verify": aws.verify}
    return JobRef(system=system, name=name, place=place)


def aws_of(job: JobRef) -> Aws:
    if not job.place.get("account") or not job.place.get("region_name"):
        raise WrongRequest(f"Cannot ask about {job.name}: its account and region were not recorded")
    return Aws(conn_id=job.place.get("conn_id"), region_name=job.place["region_name"], verify=job.place.get("verify"))


async def check_account(job: JobRef, arn: str | None = None) -> None:
    """Refuse a connection that leads to another account. ``arn`` is of something that was found through it."""
    aws = aws_of(job)
    account = arn.split(":")[4] if arn else await hook.account(aws)
    if account != job.place["account"]:
        raise WrongRequest(
            f"Cannot ask about {job.name}: it is in account {job.place['account']}, and here the connection "
            f"{aws.conn_id!r} leads to account {account}"
        )
