"""The goals of setting and checking a pool's limit, and of advancing a held ticket's status."""

from __future__ import annotations

from datetime import datetime
from typing import Any

from pydantic import PrivateAttr

from mlfleet.core.errors import TimedOut
from mlfleet.core.reconcile.goal import Goal
from mlfleet.core.reconcile.steps import Act, Done, Fail, Step, Wait
from mlfleet.pool import upkeep
from mlfleet.pool.model import Ledger, PoolRef, Status, Ticket
from mlfleet.pool.store import tickets
from mlfleet.pool.store.pool import over_limit, pool_at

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
        if self.terms.overdue(now) and self.notes.acted:
            return Fail(TimedOut(f"The deadline passed before the limit of {self.ref.pool} could be set"))
        return Act(f"Setting the limit of {self.ref.pool} to {self.limit}", None)

    async def act(self, action: Any) -> None:
        ledger = await upkeep.set_limit(self.ref, self.limit, self.ageing)
        self._result = {"pool": self.ref.pool, "limit": ledger.limit, "in_use": ledger.in_use}

    async def wrap_up(self) -> None:
        if self._result:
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


class UpdateGoal(_OneWrite):
    ticket: Ticket
    status: Status

    def decide(self, snapshot: Result, now: datetime) -> Step:
        if snapshot:
            return Done(f"Ticket {self.ticket.name} is {snapshot['status']}", snapshot)
        if self.terms.overdue(now) and self.notes.acted:
            return Fail(TimedOut(f"The deadline passed before ticket {self.ticket.name} could be updated"))
        return Act(f"Moving ticket {self.ticket.name} to {self.status}", None)

    async def act(self, action: Any) -> Wait | None:
        location = await tickets.locate(self.ticket)
        if location.queued:
            return Wait(location.view.standing(location.ticket.name))
        if not location.live:
            raise tickets.lost(self.ticket.name, await tickets.fate(location))
        holder = await tickets.extend(location.ticket, self.status)
        status = await pool_at(location.ticket).mirror.advance(holder.entry, holder.status)
        self._result = {"ticket": self.ticket.name, "status": status, "released": False}
        return None
