"""Endpoints as the janitor, the Fleet page and a ticket see them. One counts until its config and model are gone."""

from __future__ import annotations

import asyncio

from mlfleet.core.aws.account import Aws
from mlfleet.core.aws.cloudwatch import LogGroup
from mlfleet.core.errors import TryAgain
from mlfleet.core.identity import OwnerTags
from mlfleet.core.jobs.lease import JobRef
from mlfleet.core.registry.systems import AwsPlace, JobKind, LiveJob
from mlfleet.sagemaker import hook
from mlfleet.sagemaker.endpoints import removal
from mlfleet.sagemaker.endpoints.model import LOG_GROUPS, SYSTEM, cause_of, serves
from mlfleet.sagemaker.inventory import aws_of, check_account, reference_in
from mlfleet.sagemaker.model import without_variables
from mlfleet.sagemaker.resource import Kind, Resource

_QUOTED_LINES = 25


class Endpoints(JobKind):
    noun = "endpoint"
    service = "SageMaker"
    serves_run = True

    async def live_jobs(self, place: AwsPlace) -> list[LiveJob]:
        """Search lags and knows no configs, so whatever else is named like ours is read directly."""
        aws = place.aws
        found = {each.name: (each, tags) async for each, tags in hook.search(aws, Kind.ENDPOINT)}
        named = {each.name for kind in Kind for each in await hook.named_like_ours(aws, kind)}
        rest = await asyncio.gather(*(removal.remains(aws, name) for name in sorted(named - found.keys())))
        return [_live(aws, each, tags) for each, tags in (*found.values(), *filter(None, rest)) if tags]

    async def read(self, job: JobRef) -> LiveJob | None:
        aws = await self._reach(job)
        found, tags = await removal.remains(aws, job.name) or (None, None)
        return _live(aws, found, tags) if found and tags else None

    async def is_live(self, job: JobRef) -> bool | None:
        aws = await self._reach(job)
        if await hook.read(aws, Kind.ENDPOINT, job.name):
            return True
        # The config is made before the endpoint goes on a ticket. While the config exists, a Create may yet succeed.
        return None if await hook.read(aws, Kind.CONFIG, job.name) else False

    async def stop(self, job: JobRef) -> None:
        """Raise ``TryAgain`` until nothing is left, since each step of the deletion needs a call."""
        live = await self.read(job)
        if live and (waiting := await removal.remove(aws_of(job), job.name, live.owner_tags.owner)):
            raise TryAgain(waiting.reason)

    async def log_tail(self, job: JobRef) -> str:
        model = await hook.read(aws_of(job), Kind.MODEL, job.name)
        # The model's variables are hidden in the log. Once the model is deleted, they cannot be looked up.
        return without_variables(await log_tail(aws_of(job), job.name), model.description if model else {})

    async def _reach(self, job: JobRef) -> Aws:
        await check_account(job)
        return aws_of(job)


ENDPOINTS = Endpoints()


async def log_tail(aws: Aws, name: str) -> str:
    """Return the last lines of one of an endpoint's containers. There is no log until a container has started."""
    group = LogGroup(aws, LOG_GROUPS + name)
    streams = [each for each in await group.streams("") if not each.endswith("/data-log")]
    return "\n".join((await group.tail(streams[0])).splitlines()[-_QUOTED_LINES:]) if streams else ""


def _live(aws: Aws, found: Resource, owner_tags: OwnerTags) -> LiveJob:
    if found.kind != Kind.ENDPOINT and not owner_tags.detached:
        owner_tags = owner_tags.but(deadline=None)  # Its task may be queueing, and the lifetime has not begun.
    variants = found.description.get("ProductionVariants", ()) if found.kind == Kind.ENDPOINT else ()
    instances = sum(each.get("CurrentInstanceCount", 0) for each in variants)
    until = f"until {owner_tags.deadline:%Y-%m-%d %H:%M} UTC at most" if owner_tags.deadline else ""
    size = f"{instances} \N{MULTIPLICATION SIGN} instance, " * bool(instances)
    return LiveJob(
        ref=reference_in(found.arn, aws, SYSTEM, found.name),
        key=f"{found.arn.rpartition(':')[0]}:endpoint/{found.name.lower()}",
        owner_tags=owner_tags,
        work_name=found.name,
        phase=found.status.replace("InService", "in service").lower() or "no endpoint",
        stage="busy" if serves(found) else "ending" if cause_of(found) else "starting",
        detail=size + until if found.status else "only its config or model",
        started_at=found.created_at,
        instances=instances,
    )
