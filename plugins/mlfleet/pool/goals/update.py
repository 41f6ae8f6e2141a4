"""The goals of setting and checking a pool's limit, and of advancing a held ticket's status."""

from __future__ import annotations

from datetime import datetime

from mlfleet.core.errors import TimedOut
from mlfleet.core.reconcile.goal import Goal
from mlfleet.core.reconcile.steps import Act, Done, Fail, Step, Wait
from mlfleet.pool import upkeep
from mlfleet.pool.model import Ledger, PoolRef, Status, Ticket
from mlfleet.pool.store import tickets
from mlfleet.pool.store.pool import over_limit, pool_at
from mlfleet.pool.store.tickets import Location


class SetLimitGoal(Goal[None]):
    ref: PoolRef
    limit: int
    ageing: float | None = None

    async def observe(self) -> None:
        return None

    def decide(self, snapshot: None, now: datetime) -> Step:
        if self.terms.overdue(now) and self.notes.acted:
            return Fail(TimedOut(f"The deadline passed before the limit of {self.ref.pool} could be set"))
        return Act.calling(f"Setting the limit of {self.ref.pool} to {self.limit}", self._set)

    async def _set(self) -> Done:
        ledger = await upkeep.set_limit(self.ref, self.limit, self.ageing)
        result = {"pool": self.ref.pool, "limit": ledger.limit, "in_use": ledger.in_use}
        return Done(f"{self.ref.pool} has a limit of {self.limit}, and {ledger.in_use} in use", result)

    async def wrap_up(self) -> None:
        await pool_at(self.ref).grant_to_old_requesters()


class CheckPoolGoal(Goal[Ledger]):
    ref: PoolRef
    instances: int

    async def observe(self) -> Ledger:
        return (await pool_at(self.ref).ledger.read()).ledger

    def decide(self, snapshot: Ledger, now: datetime) -> Step:
        pool, limit = self.ref.pool, snapshot.limit
        if self.instances > limit:
            return Fail(over_limit(self.instances, pool, limit))
        return Done(f"{pool} has a limit of {limit}", {"pool": pool, "limit": limit, "in_use": snapshot.in_use})


class UpdateGoal(Goal[Location]):
    ticket: Ticket
    status: Status

    async def observe(self) -> Location:
        return await tickets.locate(self.ticket)

    def decide(self, snapshot: Location, now: datetime) -> Step:
        if self.terms.overdue(now) and (self.notes.acted or snapshot.queued):
            return Fail(TimedOut(f"The deadline passed before ticket {self.ticket.name} could be updated"))
        if snapshot.queued:
            return Wait(snapshot.view.standing(snapshot.ticket.name))
        return Act.calling(f"Moving ticket {self.ticket.name} to {self.status}", self._move, snapshot)

    async def _move(self, location: Location) -> Done:
        if not location.live:
            raise tickets.lost(self.ticket.name, await tickets.fate(location))
        holder, name = await tickets.extend(location.ticket, self.status), self.ticket.name
        status = await pool_at(location.ticket).mirror.advance(holder.entry, holder.status)
        return Done(f"Ticket {name} is {status}", {"ticket": name, "status": status, "released": False})
