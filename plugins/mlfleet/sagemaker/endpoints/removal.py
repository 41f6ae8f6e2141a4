"""Deleting an endpoint, then its config, then its model. Whoever comes next can finish what another began."""

from __future__ import annotations

from mlfleet.core.aws.account import Aws
from mlfleet.core.identity import Owner, OwnerTags
from mlfleet.sagemaker.endpoints import hook
from mlfleet.sagemaker.endpoints.model import Kind, Resource
from mlfleet.sagemaker.request import OUR_NAME


async def remains(aws: Aws, name: str) -> tuple[Resource, OwnerTags | None] | None:
    """Return the first thing of this name that is still to be deleted, with its owner tags."""
    for kind in Kind:
        if found := await hook.describe(aws, kind, name):
            return found, await hook.owner_tags(aws, found, expected=bool(OUR_NAME.fullmatch(name)))
    return None


async def remove(aws: Aws, name: str, owner: Owner) -> str:
    """Delete what can be deleted now, if it is the owner's. Return what to wait for, or "" once nothing is left.

    The config goes only after the endpoint has gone. Otherwise SageMaker may go on billing for it.
    """
    for kind in Kind:
        if (found := await hook.describe(aws, kind, name)) is None:
            continue
        tags = await hook.owner_tags(aws, found, expected=True)
        if tags is None or tags.owner != owner:
            if kind is Kind.ENDPOINT and found.description.get("EndpointConfigName") == name:
                return ""
            continue
        if found.in_progress:
            return waiting_for(found)
        await hook.delete(aws, kind, name)
        if kind is Kind.ENDPOINT:
            return f"Waiting for endpoint {name} to be deleted"
    return ""


def waiting_for(endpoint: Resource) -> str:
    if endpoint.status == "Deleting":
        return f"Waiting for endpoint {endpoint.name} to be deleted"
    return f"Waiting to delete endpoint {endpoint.name}, which SageMaker refuses while it is {endpoint.status}"
