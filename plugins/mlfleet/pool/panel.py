"""The pools on the Fleet page."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from typing import Any

from mlfleet.core.clients.shared import shared
from mlfleet.core.errors import FleetError
from mlfleet.core.identity import Owner
from mlfleet.core.registry import systems
from mlfleet.core.registry.panels import Part, parts
from mlfleet.pool.inventory import LiveTicket, PoolState, list_pools
from mlfleet.pool.system import PoolBucket

TICKET_TONES = {"running": "busy", "preparing": "starting", "closing": "ending"}


@dataclass(frozen=True)
class ShownPool:
    state: PoolState
    key: str
    bar: list[Part]
    holders: list[LiveTicket]
    waiting: list[LiveTicket]
    #: Tickets of DAGs that the viewer may not see. They still count in the bar.
    hidden: int
    wanted: int
    #: The age of the oldest ticket shown, in seconds.
    span: float
    #: A ticket may have ended since, so its age stops here.
    read_at: datetime


async def read(place: PoolBucket) -> list[PoolState]:
    # A ticket's owner costs a read and never changes.
    known: dict[str, Owner] = shared(("page", "owners", place.aws.key, place.bucket), dict)
    pools = await list_pools(place.aws, place.bucket, known=known)
    known.clear()
    known.update({each.name: each.owner for pool in pools for each in pool.holders + pool.waiting if each.owner})
    await _note_absent_jobs(place, [ticket for pool in pools for ticket in pool.holders])
    return pools


async def _note_absent_jobs(place: PoolBucket, holders: list[LiveTicket]) -> None:
    """A job is recorded on its ticket before each Create. One that is absent after two of those was refused."""
    seen: set[tuple[str, int]] = shared(("page", "jobs seen", place.aws.key, place.bucket), set)
    seen &= {(ticket.name, ticket.starts) for ticket in holders}
    for ticket in holders:
        if ticket.job and ticket.starts > 1 and (ticket.name, ticket.starts) not in seen:
            with suppress(FleetError):  # Another deployment's job may be out of reach.
                if await systems.job_kind(ticket.job).is_live(ticket.job) is None:
                    ticket.awaits_quota = True
                else:
                    seen.add((ticket.name, ticket.starts))


def shown(readings: Iterable[Any], hides: Callable[[Owner], bool]) -> list[ShownPool]:
    """Each reading has a bucket's pools as its ``value``, and the time ``at`` which they were read."""
    found = [_show(state, hides, reading.at) for reading in readings for state in reading.value or ()]
    return sorted(found, key=lambda pool: (not pool.state.problems, -pool.wanted, -(pool.state.in_use or 0), pool.key))


def _show(state: PoolState, hides: Callable[[Owner], bool], read_at: datetime) -> ShownPool:
    def visible(tickets: list[LiveTicket]) -> list[LiveTicket]:
        return [each for each in tickets if not (each.owner and hides(each.owner))]

    holders = sorted(visible(state.holders), key=lambda ticket: ticket.granted_at or ticket.requested_at)
    waiting = sorted(visible(state.waiting), key=lambda ticket: ticket.place or 0)
    return ShownPool(
        state=state,
        key=f"{state.ref.bucket}/{state.name}",
        bar=parts(((each.status, each.instances) for each in state.holders), TICKET_TONES, state.limit or 0),
        holders=holders,
        waiting=waiting,
        hidden=len(state.holders) + len(state.waiting) - len(holders) - len(waiting),
        wanted=sum(ticket.instances for ticket in state.waiting),
        span=max([1.0, *((read_at - each.requested_at).total_seconds() for each in holders + waiting)]),
        read_at=read_at,
    )
