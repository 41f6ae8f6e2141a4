"""The calls for models, endpoint configs and endpoints.

Nearly every refusal is a ValidationException, so only its text tells absence from "not now" from a wrong request.
"""

from __future__ import annotations

from collections.abc import AsyncGenerator, Mapping
from datetime import timedelta
from typing import Any

from mlfleet.core.aws.account import Aws, AwsRefusal
from mlfleet.core.aws.cloudwatch import LogGroup
from mlfleet.core.clock import utcnow
from mlfleet.core.errors import TryAgain, WrongRequest
from mlfleet.core.identity import TAG_PREFIX, OwnerTags
from mlfleet.sagemaker import hook
from mlfleet.sagemaker.endpoints.model import LOG_GROUPS, Kind, Resource
from mlfleet.sagemaker.hook import Invalid, NameTaken, QuotaFull
from mlfleet.sagemaker.model import without_variables

#: How long something new, or its tags, may stay out of sight.
SETTLE_TIME = timedelta(seconds=60)

_QUOTED_LINES = 25


class ConfigNotFound(Invalid):
    """CreateEndpoint does not see its config, which may only be too new."""


async def describe(aws: Aws, kind: Kind, name: str) -> Resource | None:
    try:
        reply = await hook.call(aws, f"Describe{kind}", **{kind.name_key: name})
    except AwsRefusal as refusal:
        if _is_absence(refusal):
            return None
        raise
    return Resource(kind, {key: value for key, value in reply.items() if key != "ResponseMetadata"})


async def owner_tags(aws: Aws, resource: Resource, *, expected: bool) -> OwnerTags | None:
    """``expected`` means that it is probably ours, so that having no tags at all is a lag while it is new."""
    try:
        tags = await hook.tags(aws, resource.arn)
    except AwsRefusal as refusal:
        if _is_absence(refusal):
            raise TryAgain(f"{resource.kind} {resource.name} went while it was being read") from None
        raise
    if not tags and expected and utcnow() < resource.created_at + SETTLE_TIME:
        raise TryAgain(f"The tags of {resource.kind} {resource.name} are not visible yet")
    return OwnerTags.from_tags(tags)


async def create(aws: Aws, kind: Kind, request: Mapping[str, Any], owner: OwnerTags) -> None:
    tags = [*request.get("Tags", ()), *({"Key": key, "Value": value} for key, value in owner.to_tags().items())]
    try:
        await hook.call(aws, f"Create{kind}", **{**request, "Tags": tags})
    except AwsRefusal as refusal:
        if refusal.text.startswith("Cannot create already existing"):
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
        await hook.call(aws, f"Delete{kind}", **{kind.name_key: name})
    except AwsRefusal as refusal:
        if _is_absence(refusal) or "in-progress" in refusal.text:
            return
        # A policy that asks for our tags denies what another deleter has just removed.
        if (found := await describe(aws, kind, name)) and not found.in_progress:
            raise


async def pages(aws: Aws, kind: Kind) -> AsyncGenerator[list[Resource]]:
    """List them, newest first, one call a page."""
    async for reply in hook.replies(aws, f"List{kind}s", SortBy="CreationTime", SortOrder="Descending"):
        yield [Resource(kind, summary) for summary in reply[f"{kind}s"]]


async def search(aws: Aws) -> AsyncGenerator[tuple[Resource, OwnerTags]]:
    """Yield the endpoints that have owner tags. The index lags."""
    expression = {"Filters": [{"Name": f"Tags.{TAG_PREFIX}format", "Operator": "Exists"}]}
    async for reply in hook.replies(aws, "Search", Resource="Endpoint", SearchExpression=expression):
        for found in (result["Endpoint"] for result in reply.get("Results", [])):
            if owned := OwnerTags.from_tags({tag["Key"]: tag["Value"] for tag in found.get("Tags", [])}):
                yield Resource(Kind.ENDPOINT, found), owned


async def log_tail(aws: Aws, name: str) -> str:
    """Return the last lines of one of an endpoint's containers. There is no log until a container has started."""
    group = LogGroup(aws, LOG_GROUPS + name)
    streams = [each for each in await group.streams("") if not each.endswith("/data-log")]
    if not streams:
        return ""
    return "\n".join((await group.tail(streams[0])).splitlines()[-_QUOTED_LINES:])


def _is_absence(refusal: AwsRefusal) -> bool:
    worded = refusal.code == "ValidationException" and refusal.text.startswith("Could not find")
    return worded or refusal.code == "ResourceNotFound"
