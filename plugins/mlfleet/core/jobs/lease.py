"""How a ticket governs a job, without either system importing the other.

A ticket is plain JSON whose ``system`` names a package with a ``lease`` module. A job's ``system`` names a
``JobKind``.
"""

from __future__ import annotations

import asyncio
import importlib
import random
from collections.abc import Callable, Mapping
from typing import Any, Protocol, cast

from pydantic import Field

from mlfleet.core.errors import NoCapacity, WrongRequest
from mlfleet.core.frozen import Frozen
from mlfleet.core.reconcile.goal import Terms, task_log
from mlfleet.core.reconcile.steps import Wait

_LEASE_SYSTEMS = ("pool",)
_RENEW_AGAIN_SECONDS = 5.0


class LeaseLost(NoCapacity):
    """The ticket was released, cancelled or has lapsed. No job may be started on it."""


class JobRef(Frozen):
    """Enough to find a job from another task or installation. It is stored in the bucket: no secrets."""

    system: str
    name: str
    place: dict[str, Any] = Field(default_factory=dict)


class Lease(Protocol):
    """A ticket, as the job that runs on it sees it. Every method is safe to repeat."""

    async def claim(self, job: JobRef, instance_type: str, instances: int) -> str | None:
        """Record the job on the ticket. Call it before every Create, and create only if it returns None.

        For another instance type than the ticket now holds, the ticket is exchanged for one in that type's
        pool; while that one queues, the return value says where it stands. Raises ``LeaseLost``, or
        ``WrongRequest`` if the job needs more than the ticket grants.
        """

    async def renew(self) -> float:
        """Extend the lease, and return the seconds until it should be renewed again. Raises ``LeaseLost``."""


class OwnTickets(Protocol):
    """The pool, as a task that takes its own tickets sees it. ``wish`` is the operator's ``ticket_pool``."""

    def check(self, wish: object, defaults: Mapping[str, Any]) -> dict[str, Any]:
        """Return the argument as plain JSON, or raise ``WrongRequest``."""

    def new_ticket(self, wish: Mapping[str, Any], terms: Terms, instance_type: str, instances: int) -> dict[str, Any]:
        """Name a ticket. This reads and writes nothing."""

    async def wait_for_grant(self, ticket: Mapping[str, Any], wish: Mapping[str, Any], terms: Terms) -> Wait | None:
        """Join the queue if need be, and return None once the ticket holds its instances.

        Raises ``LeaseLost``, which is retryable if another ticket may be taken in its place.
        """

    async def give_back(self, ticket: Mapping[str, Any], *, ended: str = "", succeeded: bool = False) -> dict[str, Any]:
        """End a ticket, and return it with its times. ``ended`` names a job that is known to hold nothing now."""


def own_tickets() -> OwnTickets:
    return cast("OwnTickets", importlib.import_module("mlfleet.pool.own_tickets"))


def open_lease(ticket: Mapping[str, Any]) -> Lease:
    """Return the lease of a ticket. This reads nothing, so it also serves to check the argument."""
    if not isinstance(ticket, Mapping) or ticket.get("system") not in _LEASE_SYSTEMS:
        raise WrongRequest("ticket: this is not a ticket; pass the output of an AcquireTicketOperator")
    return cast("Lease", importlib.import_module(f"mlfleet.{ticket['system']}.lease").open_lease(ticket))


async def hold(held: Callable[[], Mapping[str, Any] | None], interval: float) -> str:
    """Renew whichever ticket ``held`` returns until that one is lost, and return why it was."""
    last_failure = ""
    while True:
        pause = interval
        try:
            if ticket := held():
                pause = await (await asyncio.to_thread(open_lease, ticket)).renew()  # The first use imports the pool.
        except LeaseLost as lost:
            if held() == ticket:
                return str(lost)
        except Exception as error:
            # A pool that cannot be reached has not taken the ticket back, so the job runs on.
            if last_failure != str(error):
                task_log.warning("Could not renew the ticket, and will try again: %s", error)
            last_failure, pause = str(error), _RENEW_AGAIN_SECONDS * random.uniform(1, 2)
        await asyncio.sleep(pause)
