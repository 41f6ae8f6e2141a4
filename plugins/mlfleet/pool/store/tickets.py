"""Finding, renewing and ending a ticket. One that was exchanged is followed to its successor."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass
from datetime import datetime
from enum import Enum, auto

from mlfleet.core.jobs import lease
from mlfleet.core.jobs.lease import LeaseLost
from mlfleet.core.reconcile.goal import Terms, task_log
from mlfleet.pool.model import Ending, Holder, Ledger, QueueEntry, Reason, Status, Ticket, Tombstone
from mlfleet.pool.store.admission import PoolSnapshot
from mlfleet.pool.store.pool import PoolStore, over_limit, pool_at


class Look(Enum):
    """How to read the pool when locating a ticket."""

    #: In order to change the ticket. For a holder this is one read.
    DIRECT = auto()
    #: In one read with the process's other sensors, changing nothing.
    WATCH = auto()
    #: As the ticket's waiter, in a granting pass.
    WAIT = auto()


@dataclass(frozen=True)
class Location:
    """Where a ticket is. After exchanges, ``ticket`` is the latest successor."""

    ticket: Ticket
    view: PoolSnapshot

    @property
    def holder(self) -> Holder | None:
        return self.view.ledger.holders.get(self.ticket.name)

    @property
    def tombstone(self) -> Tombstone | None:
        return self.view.ledger.ended.get(self.ticket.name)

    @property
    def queued(self) -> bool:
        return self.ticket.name in self.view.positions

    @property
    def live(self) -> bool:
        return self.queued or self.holder is not None

    @property
    def gone(self) -> bool:
        """The pool knows nothing of it: it has ended and is forgotten, or it never joined."""
        return not self.live and self.tombstone is None


async def locate(ticket: Ticket, how: Look = Look.DIRECT) -> Location:
    while True:
        pool = pool_at(ticket)
        location = Location(ticket, await _view(pool, ticket.name, how))
        if location.live:
            return location
        if tombstone := location.tombstone:
            successor = tombstone.ending.successor
            if successor and how is not Look.WATCH:
                await pool.tidy(tombstone)  # Whoever began the exchange may have died before the successor joined.
            elif ticket.name in location.view.listed:
                return location
        else:
            successor = await pool.queue.successor(ticket.name)
        if successor is None:
            return location
        ticket = successor


async def _view(pool: PoolStore, name: str, how: Look) -> PoolSnapshot:
    if how is Look.DIRECT:
        version = await pool.ledger.read()
        if name in version.ledger.holders or name in version.ledger.ended:
            return PoolSnapshot(pool.name, version.ledger, version.now)
    return await (pool.waiters if how is Look.WAIT else pool.onlookers).ask(name)


async def fate(location: Location) -> Status | str | None:
    """Return the final status or the reason with which a ticket ended, or None if it left no trace."""
    if tombstone := location.tombstone:
        ending = tombstone.ending
        return ending.status if ending.reason is Reason.RELEASED and tombstone.held else ending.reason
    return await pool_at(location.ticket).mirror.fate(location.ticket.name)


def lost(name: str, how: object = None) -> LeaseLost:
    return LeaseLost(
        f"Ticket {name} has ended{f' ({how})' if how else ''}, so nothing may run on it. "
        "Clear the task that acquired it to queue for another.",
        retryable=False,
    )


def usable(ledger: Ledger, name: str) -> Holder:
    """Return a holder that may go on, or raise ``LeaseLost``. An expired one may, until a pass has ended it."""
    holder = ledger.holders.get(name)
    if holder is None:
        raise lost(name, ledger.ended[name].ending.reason if name in ledger.ended else None)
    if holder.closing:
        raise lost(name, holder.closing.reason)
    return holder


async def extend(ticket: Ticket, status: Status = Status.PREPARING) -> Holder:
    """Renew a held ticket's lease, and move its status on to ``status`` if that is further."""

    def edit(ledger: Ledger, now: datetime) -> Holder:
        holder = usable(ledger, ticket.name)
        further = max(holder.status, status, key=lambda each: each.rank)
        ledger.holders[ticket.name] = holder.renewed(now).but(status=further)
        return ledger.holders[ticket.name]

    return await pool_at(ticket).ledger.change(edit)


@dataclass(frozen=True)
class Ended:
    """How far ending a ticket got. With a ``job``, its instances stay held until that has ended."""

    job: lease.JobRef | None = None
    status: Status | None = None
    #: The ticket was exchanged or ended by someone else meanwhile, so it has to be looked for again.
    moved: bool = False

    @property
    def done(self) -> bool:
        return self.job is None and not self.moved


async def end_entry(
    pool: PoolStore,
    entry: QueueEntry,
    view: PoolSnapshot,
    ending: Ending,
    *,
    job_is_live: bool | None = None,
    logs: Callable[[], Awaitable[Mapping[str, str]]] | None = None,
    force: bool = False,
) -> Ended:
    """End a ticket that ``view`` knows, stopping its job if that is live. It does not wait for the job.

    :param job_is_live: the answer for the holder in ``view``, if it has been asked already.
    :param logs: fetches the final record's ``LOGS``. It is called once the instances are free.
    :param force: free the instances without asking about the job.
    """
    holder = view.ledger.holders.get(entry.name)
    if job_is_live is None:
        job_is_live = holder is not None and not force and await pool.job_is_live(holder, view.now)
    tombstone = view.ledger.ended.get(entry.name)
    tombstone = tombstone or await pool.close(entry, ending, idle=None if job_is_live else holder, force=force)
    if tombstone:
        status = await pool.tidy(tombstone, await logs() if logs else None)
        forgotten = holder is not None and tombstone.held is None
        return Ended(status=status, moved=forgotten or tombstone.ending.successor is not None)
    if holder and holder.job and job_is_live:
        await pool.stop_job(holder.job)
        return Ended(job=holder.job)
    return Ended(moved=True)


async def end(ticket: Ticket, ending: Ending) -> Ended:
    """End a ticket. If its job is live, the job is told to stop and a later pass frees the instances."""
    while not (location := await locate(ticket)).gone:
        ended = await end_entry(pool_at(location.ticket), location.ticket.entry, location.view, ending)
        if not ended.moved:
            return ended
    return Ended()


async def join(location: Location, terms: Terms, timeout: float | None) -> None:
    """Put a ticket in its pool's queue. Raises ``WrongRequest`` if it could never be granted."""
    ticket, limit = location.ticket, location.view.ledger.limit
    if ticket.instances > limit:
        raise over_limit(ticket.instances, ticket.pool, limit)
    if not terms.throwaway:
        await _end_earlier(ticket, location.view, terms.first_started_at or ticket.requested_at)
    await pool_at(ticket).queue.join(ticket, timeout)


async def _end_earlier(ticket: Ticket, view: PoolSnapshot, since: datetime) -> None:
    """End the tickets that a deleted run of the same id left in the pool, since a new one would queue behind them.

    :param since: when this task instance first started. Tickets from then on are its own: it may hold several.
    """
    pool, own = pool_at(ticket), ticket.entry
    for entry in view.entries or ():
        # The name narrows it down without a read for each ticket of the run.
        alike = entry.run == own.run and _stem(entry.name) == _stem(own.name) and entry.arrived_at < own.arrived_at
        earlier = await pool.queue.ticket(entry) if alike else None
        if earlier and earlier.owner == ticket.owner and earlier.requested_at < since:
            task_log.warning("Ending ticket %s, which an earlier run with the same id left behind", earlier.name)
            await end(earlier, Ending(reason=Reason.CANCELLED))


def _stem(name: str) -> str:
    return name.partition("_")[0].rpartition("-")[0]
