"""Every call to SageMaker, with its refusals translated.

Nearly every refusal is a ValidationException, so only its text tells absence from "not now" from a wrong request.
"""

from __future__ import annotations

import asyncio
import logging
import re
from collections.abc import AsyncGenerator, AsyncIterator, Iterator, Mapping
from contextlib import aclosing, asynccontextmanager, contextmanager
from datetime import datetime, timedelta
from enum import Enum, auto
from functools import partial
from typing import Any

from mlfleet.core.aws.account import Aws, AwsRefusal
from mlfleet.core.clients.pacing import Pacer
from mlfleet.core.clients.shared import shared
from mlfleet.core.clock import utcnow
from mlfleet.core.errors import NoCapacity, TryAgain, WrongRequest
from mlfleet.core.identity import TAG_PREFIX, OwnerTags
from mlfleet.sagemaker.api import APIS, TRAINING, Api
from mlfleet.sagemaker.model import SageMakerJob, without_variables
from mlfleet.sagemaker.request import OUR_NAME
from mlfleet.sagemaker.resource import Kind, Resource

log = logging.getLogger(__name__)

#: Calls a second for an account and region. ``[mlfleet] rate_limits`` overrides them.
RATES = {"ListTags": 5.0, "Search": 5.0, "DescribeTrainingPlan": 5.0} | {
    f"{verb}{noun}{'s' * (verb == 'List')}": rate
    for noun in (*(api.kind for api in APIS), *Kind)
    for verb, rate in {"Create": 1.0, "Describe": 5.0, "List": 2.0, "Stop" if "Job" in noun else "Delete": 1.0}.items()
}
#: Turns a second for side work. A turn of a job that is queued for quota ends in a Create, so it gets half of those.
SIDE_RATES = {"logs": 5.0, "queued": 0.5, "rules": 1.0}
PAGE_SIZE = 100
#: How long something new, or its tags, may stay out of sight.
SETTLE_TIME = timedelta(seconds=60)

#: No job lives longer. An account keeps its ended jobs and its models for years, and each hundred costs a call.
_OLDEST_LISTED = timedelta(days=30)
_ABSENT = re.compile(r"Requested resource not found|Could not find (\w+ )?(job|endpoint|model)", re.I)
_QUOTA = re.compile(r" is (\d+) .*request delta of (\d+)", re.S)
_NOT_OFFERED = re.compile(r"not (available|supported)", re.I)


class NameTaken(WrongRequest):
    """Something of this name exists, perhaps from our own Create whose reply was lost."""


class Invalid(WrongRequest):
    """SageMaker does not accept the request, perhaps only with this instance type."""


class ConfigNotFound(Invalid):
    """CreateEndpoint does not see its config, which may only be too new."""


class QuotaFull(NoCapacity):
    """An account quota refused the job. ``for_ever`` means that it would not fit even in an idle account.

    A type that the region lacks is refused in the same way.
    """

    def __init__(self, text: str) -> None:
        super().__init__(text)
        numbers = _QUOTA.search(text)
        self.for_ever = int(numbers[2]) > int(numbers[1]) if numbers else _NOT_OFFERED.search(text) is not None


class StopReply(Enum):
    ACCEPTED = auto()
    ALREADY_ENDING = auto()
    NO_SUCH_JOB = auto()


async def read(aws: Aws, kind: str, name: str) -> Resource | None:
    with _excusing_absence():
        return Resource.read(kind, await call(aws, f"Describe{kind}", **{f"{kind}Name": name}), described=True)
    return None


async def describe(aws: Aws, name: str, api: Api = TRAINING) -> SageMakerJob | None:
    return SageMakerJob.of(await read(aws, api.kind, name))


async def describe_aside(aws: Aws, name: str, api: Api = TRAINING, *, budget: str = "rules") -> SageMakerJob | None:
    """Describe a job without holding up those who wait for a running job's status."""
    async with side_turn(aws, budget):
        return await describe(aws, name, api)


@asynccontextmanager
async def side_turn(aws: Aws, budget: str) -> AsyncIterator[None]:
    """Wait for a turn in a budget of side work.

    Side calls queue here and go on one at a time, so a call that a verdict needs is behind at most one of them.
    """
    key = (budget, aws.conn_id, aws.region_name)
    pacer = shared(("side pacer", key), partial(Pacer, f"sagemaker.{budget}", SIDE_RATES[budget]))
    async with shared(("side lock", key), asyncio.Lock), pacer.turn():
        yield


async def tags(aws: Aws, found: Resource) -> dict[str, str]:
    with _excusing_absence():
        listing = replies(aws, "ListTags", ResourceArn=found.arn)
        return {tag["Key"]: tag["Value"] async for reply in listing for tag in reply.get("Tags", [])}
    raise TryAgain(f"{found.kind} {found.name} went while it was being read")


async def owner_tags(aws: Aws, found: Resource, lag: timedelta | None = None) -> OwnerTags | None:
    """Give ``lag`` for what is probably ours. Until it is that old, having no tags means that they do not show yet."""
    if not (shown := await tags(aws, found)) and lag and utcnow() < found.created_at + lag:
        raise TryAgain(f"The tags of {found.kind} {found.name} are not visible yet")
    return OwnerTags.from_tags(shown)


async def create(aws: Aws, kind: str, request: Mapping[str, Any], our_tags: Mapping[str, str]) -> None:
    all_tags = [*request.get("Tags", ()), *({"Key": key, "Value": value} for key, value in our_tags.items())]
    try:
        await call(aws, f"Create{kind}", **{**request, "Tags": all_tags})
    except AwsRefusal as refusal:
        if refusal.code == "ResourceInUse" or refusal.text.startswith("Cannot create already existing"):
            raise NameTaken(refusal.text) from None
        if refusal.code == "ResourceLimitExceeded":
            raise QuotaFull(refusal.text) from None
        if refusal.text.startswith("Could not find endpoint configuration"):
            raise ConfigNotFound(str(refusal)) from None
        # A validation error repeats the values that it did not like.
        error = Invalid if refusal.code == "ValidationException" else WrongRequest
        raise error(without_variables(str(refusal), request)) from None


async def delete(aws: Aws, kind: Kind, name: str) -> None:
    """Ask for a deletion. That it is absent, or cannot be deleted just now, is no error: look again afterwards."""
    try:
        with _excusing_absence():
            await call(aws, f"Delete{kind}", **{kind.name_key: name})
    except AwsRefusal as refusal:
        # A policy that asks for our tags denies what another deleter has just removed.
        if "in-progress" not in refusal.text and (found := await read(aws, kind, name)) and not found.in_progress:
            raise


async def stop(aws: Aws, name: str, api: Api = TRAINING) -> StopReply:
    try:
        with _excusing_absence():
            await call(aws, f"Stop{api.kind}", **{api.name_key: name})
            return StopReply.ACCEPTED
    except AwsRefusal as refusal:
        # The kinds word this refusal differently, so the job's status decides.
        if refusal.code == "ValidationException" and ("in status" in refusal.text or await _is_ending(aws, name, api)):
            return StopReply.ALREADY_ENDING
        # A policy may allow stopping only the jobs that have our tags, and a job that is absent has none.
        if not refusal.code.startswith("AccessDenied") or await describe(aws, name, api):
            raise
    return StopReply.NO_SUCH_JOB


async def pages(aws: Aws, kind: str, **filters: str | datetime) -> AsyncGenerator[list[Resource]]:
    """List them, newest first, one call a page. The service filters a page after cutting it, so it can be empty."""
    key = f"{kind}Summaries" if kind.endswith("Job") else f"{kind}s"
    async for reply in replies(aws, f"List{kind}s", SortBy="CreationTime", SortOrder="Descending", **filters):
        yield [Resource.read(kind, summary, described=False) for summary in reply[key]]


async def named_like_ours(aws: Aws, kind: str, noun: str = "") -> list[Resource]:
    """List what may be ours, as a listing shows no tags. Only an endpoint is looked for whatever its age."""
    found: list[Resource] = []
    try:
        async with aclosing(pages(aws, kind)) as listing:
            async for page in listing:
                found += (each for each in page if OUR_NAME.fullmatch(each.name))
                if kind != Kind.ENDPOINT and page and page[-1].created_at < utcnow() - _OLDEST_LISTED:
                    break
    except AwsRefusal as refusal:
        # An IAM policy may allow listing only some kinds. Those must still be swept.
        if refusal.code != "AccessDeniedException" or f"List{kind}s" not in str(refusal):
            raise
        log.warning("No %s is looked for by its name, since the connection may not list them", noun or kind)
    return found


async def search(aws: Aws, kind: str, *conditions: Mapping[str, str]) -> AsyncGenerator[tuple[Resource, OwnerTags]]:
    """Yield the training jobs or the endpoints that have owner tags and meet the conditions. The index lags."""
    filters = [{"Name": f"Tags.{TAG_PREFIX}format", "Operator": "Exists"}, *conditions]
    async for reply in replies(aws, "Search", Resource=kind, SearchExpression={"Filters": filters}):
        for found in (result[kind] for result in reply.get("Results", [])):
            if owned := OwnerTags.from_tags({tag["Key"]: tag["Value"] for tag in found.get("Tags", [])}):
                yield Resource.read(kind, found, described=True), owned


async def plan_end(aws: Aws, arn: str) -> datetime | None:
    """Return when a training plan ends, or None if that may not be read."""
    try:
        return (await call(aws, "DescribeTrainingPlan", TrainingPlanName=arn.rpartition("/")[2])).get("EndTime")
    except AwsRefusal:
        return None


async def account(aws: Aws) -> str:
    """Return the account that the connection leads to. This needs no permission."""
    return str((await aws.call("sts", "GetCallerIdentity", {}))["Account"])


async def region(aws: Aws) -> str:
    return str((await aws.client("sagemaker")).meta.region_name)


async def _is_ending(aws: Aws, name: str, api: Api) -> bool:
    return (job := await describe(aws, name, api)) is not None and job.status != "InProgress"


async def call(aws: Aws, operation: str, **params: Any) -> dict[str, Any]:
    return await aws.call("sagemaker", operation, params, rate=RATES[operation])


def replies(aws: Aws, operation: str, **params: Any) -> AsyncIterator[dict[str, Any]]:
    return aws.pages("sagemaker", operation, params | {"MaxResults": PAGE_SIZE}, rate=RATES[operation])


@contextmanager
def _excusing_absence() -> Iterator[None]:
    try:
        yield
    except AwsRefusal as refusal:
        absent = refusal.code == "ValidationException" and _ABSENT.match(refusal.text)
        if not absent and refusal.code != "ResourceNotFound":
            raise
