"""Every call to SageMaker, with its refusals translated."""

from __future__ import annotations

import asyncio
import re
from collections.abc import AsyncGenerator, AsyncIterator, Iterator, Mapping
from contextlib import asynccontextmanager, contextmanager
from datetime import datetime
from enum import Enum, auto
from functools import partial
from typing import Any

from mlfleet.core.aws.account import Aws, AwsRefusal
from mlfleet.core.clients.pacing import Pacer
from mlfleet.core.clients.shared import shared
from mlfleet.core.errors import NoCapacity, WrongRequest
from mlfleet.core.identity import TAG_PREFIX
from mlfleet.sagemaker.api import APIS, TRAINING, Api
from mlfleet.sagemaker.model import SageMakerJob, without_variables

#: Calls a second for an account and region. ``[mlfleet] rate_limits`` overrides them.
RATES = {"ListTags": 5.0, "Search": 5.0, "DescribeTrainingPlan": 5.0} | {
    f"{verb}{noun}{'s' * (verb == 'List')}": rate
    for noun in (*(f"{api.name}Job" for api in APIS), "Model", "EndpointConfig", "Endpoint")
    for verb, rate in {"Create": 1.0, "Describe": 5.0, "List": 2.0, "Stop" if "Job" in noun else "Delete": 1.0}.items()
}
#: Turns a second for side work. A turn of a job that is queued for quota ends in a Create, so it gets half of those.
SIDE_RATES = {"logs": 5.0, "queued": 0.5, "rules": 1.0}
PAGE_SIZE = 100

_ABSENT = re.compile(r"Requested resource not found|Could not find (\w+ )?job", re.I)
_QUOTA = re.compile(r" is (\d+) .*request delta of (\d+)", re.S)
_NOT_OFFERED = re.compile(r"not (available|supported)", re.I)


class NameTaken(WrongRequest):
    """A job of this name exists, perhaps from our own Create whose reply was lost."""


class Invalid(WrongRequest):
    """SageMaker does not accept the request, perhaps only with this instance type."""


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


async def describe(aws: Aws, name: str, api: Api = TRAINING) -> SageMakerJob | None:
    with _excusing_absence():
        return SageMakerJob.of(api, await call(aws, f"Describe{api.name}Job", **{api.name_key: name}), described=True)
    return None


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


async def tags(aws: Aws, arn: str) -> dict[str, str]:
    with _excusing_absence():
        listing = replies(aws, "ListTags", ResourceArn=arn)
        return {tag["Key"]: tag["Value"] async for reply in listing for tag in reply.get("Tags", [])}
    return {}


async def create(aws: Aws, request: Mapping[str, Any], api: Api) -> None:
    try:
        await call(aws, f"Create{api.name}Job", **request)
    except AwsRefusal as refusal:
        if refusal.code == "ResourceInUse":
            raise NameTaken(refusal.text) from None
        if refusal.code == "ResourceLimitExceeded":
            raise QuotaFull(refusal.text) from None
        # A validation error repeats the values that it did not like.
        error = Invalid if refusal.code == "ValidationException" else WrongRequest
        raise error(without_variables(str(refusal), request)) from None


async def create_model(aws: Aws, model: Mapping[str, Any]) -> None:
    try:
        await call(aws, "CreateModel", **model)
    except AwsRefusal as refusal:
        if "already existing model" not in refusal.text:
            raise WrongRequest(without_variables(str(refusal), model)) from None


async def describe_model(aws: Aws, name: str) -> dict[str, Any]:
    """Return a model's description, or only its name if it has been deleted or may not be read."""
    try:
        reply = await call(aws, "DescribeModel", ModelName=name)
    except AwsRefusal:
        return {"ModelName": name}
    return {key: value for key, value in reply.items() if key != "ResponseMetadata"}


async def stop(aws: Aws, name: str, api: Api = TRAINING) -> StopReply:
    try:
        with _excusing_absence():
            await call(aws, f"Stop{api.name}Job", **{api.name_key: name})
            return StopReply.ACCEPTED
    except AwsRefusal as refusal:
        # The kinds word this refusal differently, so the job's status decides.
        if refusal.code == "ValidationException" and ("in status" in refusal.text or await _is_ending(aws, name, api)):
            return StopReply.ALREADY_ENDING
        # A policy may allow stopping only the jobs that have our tags, and a job that is absent has none.
        if not refusal.code.startswith("AccessDenied") or await describe(aws, name, api):
            raise
    return StopReply.NO_SUCH_JOB


async def pages(aws: Aws, api: Api, **filters: datetime) -> AsyncGenerator[list[SageMakerJob]]:
    """List jobs, newest first, one call a page. The service filters a page after cutting it, so it can be empty."""
    async for reply in replies(aws, f"List{api.name}Jobs", SortBy="CreationTime", SortOrder="Descending", **filters):
        yield [SageMakerJob.of(api, summary, described=False) for summary in reply[f"{api.name}JobSummaries"]]


async def search(aws: Aws, condition: Mapping[str, str]) -> AsyncGenerator[tuple[SageMakerJob, dict[str, str]]]:
    """Yield the training jobs that have owner tags and meet a condition, with their tags. The index lags."""
    filters = [{"Name": f"Tags.{TAG_PREFIX}format", "Operator": "Exists"}, condition]
    async for reply in replies(aws, "Search", Resource="TrainingJob", SearchExpression={"Filters": filters}):
        for found in (result["TrainingJob"] for result in reply.get("Results", [])):
            job = SageMakerJob.of(TRAINING, found, described=True)
            yield job, {tag["Key"]: tag["Value"] for tag in found.get("Tags", [])}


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
