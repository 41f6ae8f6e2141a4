"""Who gets instances next. Pure: a ledger, a queue and the store's time go in."""

from __future__ import annotations

import heapq
import statistics
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field
from datetime import datetime, timedelta
from functools import cached_property

from mlfleet.pool.model import (
    ACCEPT_WINDOW,
    FOREIGN_START_WINDOW,
    Ending,
    Holder,
    Ledger,
    QueueEntry,
    Reason,
)

_HISTORY_NEEDED = 3
_HOLDERS_NAMED = 5
#: Only this many waiters keep their status current. With all, each release would cost a write for every waiter.
_NEAR_THE_HEAD = 5
#: An estimate is one of these, so that a waiter's status does not change with every poll.
_ROUND_MINUTES = (1, 2, 5, 10, 15, 20, 30, 45, 60, 90)


def in_order(entries: Iterable[QueueEntry], ledger: Ledger) -> list[QueueEntry]:
    """Return the tickets that wait, next first.

    A step of priority counts as having arrived ``ageing`` seconds earlier. So the order of two tickets never
    changes, and only those that arrive within a bounded time can pass one.
    """

    def rank(entry: QueueEntry) -> tuple[float, str, str]:
        # An old requester's arrival is known to the second; the time in its name settles a tie.
        return entry.arrived_at.timestamp() - entry.priority * ledger.ageing, entry.name[-19:], entry.name

    decided = ledger.holders.keys() | ledger.ended.keys()
    return sorted((entry for entry in entries if entry.name not in decided), key=rank)


def admit(ledger: Ledger, entries: Sequence[QueueEntry], now: datetime, present: Collection[str] = ()) -> None:
    """Edit the ledger: end what is over, then grant from the head of the queue until a ticket does not fit.

    :param entries: the queue's keys, listed *after* the ledger was read. The other way round, a ticket that
        ended in between would look as if it still waited.
    :param present: the tickets whose waiters are asking, and so are known to be alive.
    """
    before = ledger.draft()
    _accept(ledger, now, present)
    for holder in list(ledger.holders.values()):
        # Work may be under a grant that was accepted, so someone has to look before its instances are free.
        if holder.expired(now) and not (holder.accepted or holder.entry.foreign):
            ledger.end(holder.entry, Ending(reason=Reason.LAPSED), now)
    free = ledger.limit - ledger.in_use
    for entry in _turn_away(ledger, in_order(entries, ledger), now):
        if entry.instances > free:
            break  # Letting smaller tickets pass would starve this large one.
        free -= entry.instances
        window = FOREIGN_START_WINDOW if entry.foreign else min(ACCEPT_WINDOW, timedelta(seconds=entry.lease))
        ledger.holders[entry.name] = Holder(entry=entry, granted_at=now, expires_at=now + window)
    _accept(ledger, now, present)
    if ledger != before:  # Old tombstones are dropped only when the ledger is being written anyway.
        forget_ended(ledger, entries, before.ended)


def forget_ended(ledger: Ledger, entries: Sequence[QueueEntry], names: Iterable[str]) -> None:
    """Drop those of the named tombstones whose work is done."""
    for name in set(names) - {entry.name for entry in entries}:
        if ledger.ended[name].tidy or not ledger.ended[name].entry.foreign:
            del ledger.ended[name]


def _accept(ledger: Ledger, now: datetime, present: Collection[str]) -> None:
    for name, holder in ledger.holders.items():
        if name in present and not holder.accepted:
            ledger.holders[name] = holder.renewed(now)


def _turn_away(ledger: Ledger, waiting: list[QueueEntry], now: datetime) -> list[QueueEntry]:
    newest = {entry.duplicate: entry for entry in sorted(waiting, key=lambda entry: entry.arrived_at)}
    for entry in waiting:
        if entry.instances > ledger.limit:
            ledger.end(entry, Ending(reason=Reason.OVER_LIMIT), now)
        elif entry.give_up_at and now > entry.give_up_at:
            ledger.end(entry, Ending(reason=Reason.TIMEOUT), now)
        elif entry.duplicate and newest[entry.duplicate] is not entry:
            ledger.end(entry, Ending(reason=Reason.DUPLICATE), now)
    return [entry for entry in waiting if entry.name not in ledger.ended]


@dataclass(frozen=True)
class PoolSnapshot:
    """A pool at one moment. The waiters of a process share it, so what is derived from it is cached."""

    pool: str
    ledger: Ledger
    now: datetime
    #: Every key in the queue, also those of holders. None if only the ledger was read.
    entries: Sequence[QueueEntry] | None = None
    #: What was skipped in the queue, and why.
    problems: Sequence[str] = ()
    #: What each waiter that is not near the head was told first. It is carried from one snapshot to the next.
    far_standings: dict[str, str] = field(default_factory=dict)

    @cached_property
    def listed(self) -> set[str]:
        return {entry.name for entry in self.entries or ()}

    @cached_property
    def waiting(self) -> list[QueueEntry]:
        return in_order(self.entries or (), self.ledger)

    @cached_property
    def positions(self) -> dict[str, int]:
        return {entry.name: position for position, entry in enumerate(self.waiting, 1)}

    @cached_property
    def waiters_by_run(self) -> Counter[str]:
        return Counter(entry.run for entry in self.waiting)

    @cached_property
    def estimates(self) -> dict[str, float]:
        """Seconds until each grant, if every ticket is held for as long as the median of the latest."""
        if len(self.ledger.history) < _HISTORY_NEEDED:
            return {}
        typical = statistics.median(self.ledger.history)
        returns = sorted(
            (max(typical - (self.now - holder.granted_at).total_seconds(), 0.0), holder.entry.instances)
            for holder in self.ledger.holders.values()
        )
        free, clock, estimates = self.ledger.limit - self.ledger.in_use, 0.0, {}
        for entry in self.waiting:
            if entry.instances <= self.ledger.limit:
                while free < entry.instances:
                    clock, returned = heapq.heappop(returns)
                    free += returned
                free -= entry.instances
                heapq.heappush(returns, (clock + typical, entry.instances))
                estimates[entry.name] = clock
        return estimates

    def standing(self, name: str) -> str:
        """Say where a waiting ticket stands."""
        text = f"Place {self.positions[name]} in the queue of {self.pool}"
        wait = f"; expected wait {roughly(self.estimates[name])}" if name in self.estimates else ""
        if self.positions[name] <= _NEAR_THE_HEAD:
            self.far_standings.pop(name, None)
            return f"{text}; {self._holders}{wait}"
        dated = f"{text} at {self.now:%H:%M} UTC{wait}; the next word comes at place {_NEAR_THE_HEAD}"
        return self.far_standings.setdefault(name, dated)

    def waits_on_own_run(self, entry: QueueEntry) -> bool:
        """Say whether a waiting ticket cannot be granted until another of its DAG run is released."""
        own = sum(each.entry.instances for each in self.ledger.holders.values() if each.entry.run == entry.run)
        return any(each.instances > self.ledger.limit - own for each in self.waiting[: self.positions[entry.name]])

    @cached_property
    def _holders(self) -> str:
        names = [f"{name} ({holder.entry.instances})" for name, holder in self.ledger.holders.items()]
        if len(names) > _HOLDERS_NAMED:
            names[_HOLDERS_NAMED:] = [f"{len(names) - _HOLDERS_NAMED} more"]
        held = f"{self.ledger.in_use} of {self.ledger.limit} instances are held"
        return f"{held}, by {', '.join(names)}" if names else held


def roughly(seconds: float) -> str:
    minutes = next((step for step in _ROUND_MINUTES if seconds <= step * 60), None)
    return f"about {minutes} min" if minutes else f"about {round(seconds / 3600)} h"
