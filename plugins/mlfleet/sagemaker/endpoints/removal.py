"""Deleting an endpoint, then its config, then its model. Whoever comes next can finish what another began."""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from contextlib import suppress
from datetime import timedelta

from mlfleet.core.aws.account import Aws
from mlfleet.core.clients.watch import next_poll
from mlfleet.core.clock import utcnow
from mlfleet.core.errors import FleetError, TryAgain
from mlfleet.core.identity import Owner, OwnerTags
from mlfleet.core.reconcile.goal import Terms
from mlfleet.core.reconcile.steps import Wait
from mlfleet.sagemaker import hook
from mlfleet.sagemaker.request import OUR_NAME
from mlfleet.sagemaker.resource import Kind, Resource

#: A creation cannot be cancelled, and one that fails can take an hour to say so.
LONGEST_CREATION = timedelta(minutes=90)

_POLL_SECONDS = 5.0


async def remains(aws: Aws, name: str) -> tuple[Resource, OwnerTags | None] | None:
    """Return the first thing of this name that is still to be deleted, with its owner tags."""
    for kind in Kind:
        if found := await hook.read(aws, kind, name):
            return found, await hook.owner_tags(aws, found, hook.SETTLE_TIME if OUR_NAME.fullmatch(name) else None)
    return None


async def remove(aws: Aws, name: str, owner: Owner) -> Wait | None:
    """Delete what can be deleted now, if it is the owner's. Return what to wait for, or None once nothing is left.

    The config goes only after the endpoint has gone. Otherwise SageMaker may go on billing for it.
    """
    for kind in Kind:
        if (found := await hook.read(aws, kind, name)) is None:
            continue
        tags = await hook.owner_tags(aws, found, hook.SETTLE_TIME)
        if tags is None or tags.owner != owner:
            if kind is Kind.ENDPOINT and found.description.get("EndpointConfigName") == name:
                return None
            continue
        if found.in_progress:
            return waiting_for(found)
        await hook.delete(aws, kind, name)
        if kind is Kind.ENDPOINT:
            return Wait(f"Waiting for endpoint {name} to be deleted")
    return None


async def persist(
    withdraw: Callable[[], Awaitable[None]], look: Callable[[], Awaitable[Resource | None]], task: Terms
) -> None:
    """Repeat a withdrawal whenever the endpoint can be deleted, until it no longer raises ``TryAgain``.

    A task that was marked may be cleared meanwhile and adopt the endpoint, so its state is read before each repeat.
    """
    from mlfleet.core.airflow import runtime  # Late: the pool asks about endpoints where there is no Airflow.

    give_up_at, marked = utcnow() + LONGEST_CREATION, None
    while True:
        try:
            return await withdraw()
        except TryAgain:
            if utcnow() >= give_up_at:
                raise
        marked = marked or await runtime.marked_ended(task.owner)
        with suppress(TryAgain):
            while utcnow() < give_up_at:
                await next_poll(min(task.poll_interval, _POLL_SECONDS))
                if not ((endpoint := await look()) and endpoint.in_progress):
                    break
        if marked and not await runtime.marked_ended(task.owner):
            raise FleetError("The task is no longer known to have ended, so its endpoint is left as it is")


def waiting_for(endpoint: Resource) -> Wait:
    if endpoint.status == "Deleting":
        return Wait(f"Waiting for endpoint {endpoint.name} to be deleted")
    return Wait(f"Waiting to delete endpoint {endpoint.name}, which SageMaker refuses while it is {endpoint.status}")
