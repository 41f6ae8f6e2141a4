"""The goals of setting a limit, moving a held ticket on, and watching one."""

from __future__ import annotations

from dataclasses import dataclass
from datetime import datetime
from typing import Any

from pydantic import PrivateAttr

from mlfleet.core.errors import TimedOut, WorkFailed
from mlfleet.core.goal import Goal
from mlfleet.core.steps import Act, Done, Fail, Step, Wait
from mlfleet.pool import tickets, upkeep
from mlfleet.pool.hook import pool_at
from mlfleet.pool.model import PoolRef, Reason, Status, Ticket
from mlfleet.pool.tickets import Look

Result = dict[str, Any] | None


class _OneWrite(Goal[Result]):
    """A change that is safe to repeat and has nothing to wait for."""

    _result: Result = PrivateAttr(default=None)

    async def observe(self) -> Result:
        return self._result


class SetLimitGoal(_OneWrite):
    ref: PoolRef
    limit: int
    ageing: float | None = None

    def decide(self, snapshot: Result, now: datetime) -> Step:
        if snapshot:
            return Done(f"{self.ref.pool} has a limit of {self.limit}, and {snapshot['in_use']} in use", snapshot)
        if self.terms.overdue(now) and self.notes.get("acted"):
            return Fail(TimedOut(f"The deadline passed before the limit of {self.ref.pool} could be set"))
        return Act(f"Setting the limit of {self.ref.pool} to {self.limit}", None)

    async def act(self, action: Any) -> None:
        ledger = await upkeep.set_limit(self.ref, self.limit, self.ageing)
        self._result = {"pool": self.ref.pool, "limit": ledger.limit, "in_use": ledger.in_use}

    async def wrap_up(self) -> None:
        if self._result:
            await pool_at(self.ref).grant_to_old_requesters()


class UpdateGoal(_OneWrite):
    ticket: Ticket
    status: Status

    def decide(self, snapshot: Result, now: datetime) -> Step:
        if snapshot:
            return Done(f"Ticket {self.ticket.name} is {snapshot['status']}", snapshot)
        if self.terms.overdue(now) and self.notes.get("acted"):
            return Fail(TimedOut(f"The deadline passed before ticket {self.ticket.name} could be updated"))
        return Act(f"Moving ticket {self.ticket.name} to {self.status}", None)

    async def act(self, action: Any) -> Wait | None:
        place = await tickets.locate(self.ticket)
        if place.queued:
            return Wait(place.view.standing(place.ticket.name))
        if not place.live:
            raise tickets.lost(self.ticket.name, await tickets.fate(place))
        holder = await tickets.extend(place.ticket, self.status)
        status = await pool_at(place.ticket).mirror.advance(holder.entry, holder.status)
        self._result = {"ticket": self.ticket.name, "status": status, "released": False}
        return None


@dataclass(frozen=True)
class Sighting:
    #: A status, the reason of a dead letter, or None if nothing is known of the ticket.
    state: Status | str | None
    standing: str = ""


class WatchGoal(Goal[Sighting]):
    ticket: Ticket
    wanted: list[Status]

    async def observe(self) -> Sighting:
        place = await tickets.locate(self.ticket, Look.WATCH)
        if place.queued:
            return Sighting(None, place.view.standing(place.ticket.name))
        if place.holder:
            return Sighting(place.holder.status)
        fate = await tickets.fate(place)
        if fate == Reason.EXCHANGED:
            return Sighting(None, f"Ticket {self.ticket.name} is being exchanged")
        if place.tombstone and place.tombstone.held:
            return Sighting(place.tombstone.ending.status)
        return Sighting(fate)

    def decide(self, snapshot: Sighting, now: datetime) -> Step:
        name, state = self.ticket.name, snapshot.state
        if isinstance(state, Status) and any(_satisfies(state, each) for each in self.wanted):
            return Done(f"Ticket {name} is {state}", {"ticket": name, "status": state})
        wanted = " or ".join(self.wanted)
        if not snapshot.standing and not (isinstance(state, Status) and not state.final):
            ending = f"ended as {state}" if state else "is not in the pool"
            return Fail(WorkFailed(f"Ticket {name} {ending}, so it will never be {wanted}", retryable=False))
        if self.terms.overdue(now):
            return Fail(TimedOut(f"The deadline passed before ticket {name} was {wanted}"))
        return Wait(snapshot.standing or f"Ticket {name} is {state}")


def _satisfies(status: Status, wanted: Status) -> bool:
    """A status can come and go between two looks, so a later one counts too, unless it is a failure."""
    return status is wanted or (status is not Status.RUNTIME_ERROR and status.rank > wanted.rank)
