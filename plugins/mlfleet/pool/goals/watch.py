"""The goal of waiting for a ticket's status."""

from __future__ import annotations

from dataclasses import dataclass
from datetime import datetime

from mlfleet.core.errors import TimedOut, WorkFailed
from mlfleet.core.reconcile.goal import Goal
from mlfleet.core.reconcile.steps import Done, Fail, Step, Wait
from mlfleet.pool.model import Reason, Status, Ticket
from mlfleet.pool.store import tickets
from mlfleet.pool.store.tickets import Look


@dataclass(frozen=True)
class TicketSnapshot:
    #: A status, the reason of a dead letter, or None if nothing is known of the ticket.
    state: Status | str | None
    standing: str = ""


class WatchGoal(Goal[TicketSnapshot]):
    ticket: Ticket
    wanted: list[Status]

    async def observe(self) -> TicketSnapshot:
        location = await tickets.locate(self.ticket, Look.WATCH)
        if location.queued:
            return TicketSnapshot(None, location.view.standing(location.ticket.name))
        if location.holder:
            return TicketSnapshot(location.holder.status)
        fate = await tickets.fate(location)
        if fate == Reason.EXCHANGED:
            return TicketSnapshot(None, f"Ticket {self.ticket.name} is being exchanged")
        if location.tombstone and location.tombstone.held:
            return TicketSnapshot(location.tombstone.ending.status)
        return TicketSnapshot(fate)

    def decide(self, snapshot: TicketSnapshot, now: datetime) -> Step:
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
