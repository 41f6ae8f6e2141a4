"""How a ticket governs a job, without either system importing the other. A ticket is plain JSON."""

from __future__ import annotations

import asyncio
import random
from collections.abc import Callable, Mapping
from typing import Any, Protocol

from pydantic import Field

from mlfleet.core.errors import NoCapacity
from mlfleet.core.frozen import Frozen
from mlfleet.core.reconcile.goal import Terms, task_log
from mlfleet.core.reconcile.steps import Wait

_RENEW_AGAIN_SECONDS = 5.0


class LeaseLost(NoCapacity):
    """The ticket was released, cancelled or has lapsed. No job may be started on it."""


class JobRef(Frozen):
    """Enough to find a job from another task or installation. It is stored in the bucket: no secrets."""

    system: str
    name: str
    place: dict[str, Any] = Field(default_factory=dict)


class Tickets(Protocol):
    """The pool, as a job sees it. ``systems.tickets()`` returns it. Every method is safe to repeat.

    A ticket is named, granted, carries a job, and is given back. A task that was handed a ``ticket`` does only the
    carrying, and one with a ``ticket_pool`` does it all. ``wish`` is that argument once it has been checked.
    """

    def check_ticket(self, ticket: object) -> dict[str, Any]:
        """Return the argument ``ticket`` as plain JSON, or raise ``WrongRequest``."""

    def check_wish(self, wish: object, defaults: Mapping[str, Any]) -> dict[str, Any]:
        """Return the argument ``ticket_pool`` as plain JSON, or raise ``WrongRequest``."""

    def new_ticket(self, wish: Mapping[str, Any], terms: Terms, instance_type: str, instances: int) -> dict[str, Any]:
        """Name a ticket. This reads and writes nothing."""

    async def wait_for_grant(self, ticket: Mapping[str, Any], wish: Mapping[str, Any], terms: Terms) -> Wait | None:
        """Join the queue if need be, and return None once the ticket holds its instances.

        Raises ``LeaseLost``, which is retryable if another ticket may be taken in its place.
        """

    async def record_job(
        self, ticket: Mapping[str, Any], job: JobRef, instance_type: str, instances: int
    ) -> str | None:
        """Record the job on the ticket. Call it before every Create, and create only if it returns None.

        For another instance type than the ticket now holds, the ticket is exchanged for one in that type's
        pool; while that one queues, the return value says where it stands. Raises ``LeaseLost``, or
        ``WrongRequest`` if the job needs more than the ticket grants.
        """

    async def renew(self, ticket: Mapping[str, Any]) -> float:
        """Extend the lease, and return the seconds until it should be renewed again. Raises ``LeaseLost``."""

    def demand(self, ticket: Mapping[str, Any]) -> asyncio.Event:
        """Return an event that is set while a task of this process queues in the ticket's pool. This reads nothing."""

    async def give_back(self, ticket: Mapping[str, Any], *, ended: str = "", succeeded: bool = False) -> dict[str, Any]:
        """End a ticket, and return it with its times. ``ended`` names a job that is known to hold nothing now."""


async def hold(pool: Tickets, held: Callable[[], Mapping[str, Any] | None], interval: float) -> str:
    """Renew whichever ticket ``held`` returns until that one is lost, and return why it was."""
    last_failure = ""
    while True:
        pause = interval
        try:
            if ticket := held():
                pause = await pool.renew(ticket)
        except LeaseLost as lost:
            if held() == ticket:
                return str(lost)
        except Exception as error:
            # A pool that cannot be reached has not taken the ticket back, so the job runs on.
            if last_failure != str(error):
                task_log.warning("Could not renew the ticket, and will try again: %s", error)
            last_failure, pause = str(error), _RENEW_AGAIN_SECONDS * random.uniform(1, 2)
        await asyncio.sleep(pause)
