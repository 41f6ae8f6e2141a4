"""Jobs as the janitor, the Fleet page and a ticket see them.

A reference may be read by another installation, where the same connection name leads elsewhere. So it holds
the job's region and account, and nothing is believed or stopped through a connection to another account.
"""

from __future__ import annotations

import logging
from collections.abc import AsyncIterator
from contextlib import aclosing
from datetime import timedelta
from typing import Literal

from mlfleet.core import secrets
from mlfleet.core.aws.account import Aws, AwsRefusal
from mlfleet.core.aws.cloudwatch import LogGroup
from mlfleet.core.clock import utcnow
from mlfleet.core.errors import WrongRequest
from mlfleet.core.identity import OwnerTags
from mlfleet.core.jobs.lease import JobRef
from mlfleet.core.registry.systems import AwsPlace, JobKind, LiveJob
from mlfleet.sagemaker import hook
from mlfleet.sagemaker.api import PROCESSING, TRAINING, TRANSFORM, Api
from mlfleet.sagemaker.model import ENDED_STATUSES, LIVE_STATUSES, SageMakerJob, instances_of, secrets_in
from mlfleet.sagemaker.request import OUR_NAME

log = logging.getLogger(__name__)

_OLDEST_LIVE = timedelta(days=30)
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
        tagged = _search(place.aws) if self.api is TRAINING else _list(place.aws, self.api)
        return [_live_job(place.aws, job, owned) async for job, tags in tagged if (owned := OwnerTags.from_tags(tags))]

    async def read(self, job: JobRef) -> LiveJob | None:
        found = await self._find(job)
        if found is None or found.status not in LIVE_STATUSES:
            return None
        owner_tags = OwnerTags.from_tags(await hook.tags(aws_of(job), found.arn))
        return _live_job(aws_of(job), found, owner_tags) if owner_tags else None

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


def _search(aws: Aws) -> AsyncIterator[tuple[SageMakerJob, dict[str, str]]]:
    """Search's index lags: a new job can be missing, and one that has ended can linger."""
    return hook.search(aws, {"Name": "TrainingJobStatus", "Operator": "In", "Value": ",".join(LIVE_STATUSES)})


async def _list(aws: Aws, api: Api) -> AsyncIterator[tuple[SageMakerJob, dict[str, str]]]:
    """Search knows only training jobs, and a listing shows no tags. So those that are named like ours are read."""
    try:
        async with aclosing(hook.pages(aws, api)) as pages:
            async for page in pages:
                for each in page:
                    if each.status in LIVE_STATUSES and OUR_NAME.fullmatch(each.name):
                        yield await hook.describe(aws, each.name, api) or each, await hook.tags(aws, each.arn)
                if page and page[-1].created_at < utcnow() - _OLDEST_LIVE:
                    return
    except AwsRefusal as refusal:
        # An IAM policy may allow listing only training jobs. Those must still be swept.
        if refusal.code != "AccessDeniedException" or f"List{api.name}Jobs" not in str(refusal):
            raise
        log.warning("No %s is looked for, since the connection may not list them", api.noun)


def _live_job(aws: Aws, job: SageMakerJob, owner_tags: OwnerTags) -> LiveJob:
    instance_type, instances = instances_of(job.description)
    phase = job.status if job.status == "Stopping" else job.secondary or job.status
    return LiveJob(
        ref=reference_in(job.arn, aws, job.api.system, job.name),
        key=job.arn,
        owner_tags=owner_tags,
        work_name=job.name,
        phase=phase.replace("InProgress", "running").lower(),
        stage=_STAGES.get(phase, "starting"),
        detail=f"{instances} \N{MULTIPLICATION SIGN} {instance_type or 'instance'}",
        started_at=job.created_at,
        instances=instances,
    )
