"""One pool: granting its instances and taking them back.

Every change is decided by a write to the ledger. The other keys follow, and anyone may finish writing them.
"""

from __future__ import annotations

import asyncio
import logging
from collections.abc import Awaitable, Callable, Collection, Mapping
from datetime import datetime, timedelta
from functools import partial

from mlfleet.core.airflow import metrics
from mlfleet.core.clients.shared import shared
from mlfleet.core.clients.watch import Merger
from mlfleet.core.errors import FleetError, WrongRequest
from mlfleet.core.jobs import lease
from mlfleet.core.registry import systems
from mlfleet.pool.dlc.requests import request_key
from mlfleet.pool.model import (
    FOREIGN_LEASE,
    Ending,
    Holder,
    Ledger,
    PoolRef,
    QueueEntry,
    Reason,
    Status,
    Ticket,
    Tombstone,
)
from mlfleet.pool.store import admission, runs
from mlfleet.pool.store.admission import PoolSnapshot
from mlfleet.pool.store.bucket import Bucket
from mlfleet.pool.store.ledger import LedgerStore
from mlfleet.pool.store.mirror import Mirror, furthest
from mlfleet.pool.store.queue import Queue

log = logging.getLogger(__name__)

#: How long a job may be absent after it was recorded on its ticket, because the Create is still on its way.
CREATE_GRACE = timedelta(seconds=60)
#: How long whoever ended a ticket has to write its keys, report and all, before a pass does it without.
TIDY_GRACE = timedelta(seconds=60)
_ASK_JOB_SECONDS = 30.0
#: How long a waiter counts as waiting after its last poll. A task that is killed does not say goodbye.
_DEMAND_SECONDS = 120.0


def pool_at(ref: PoolRef) -> PoolStore:
    """Return this event loop's one object for a pool."""
    bucket = shared(("pool.bucket", ref.aws.key, ref.bucket), partial(Bucket, ref.aws, ref.bucket))
    return shared(("pool", ref.aws.key, ref.bucket, ref.pool), partial(PoolStore, bucket, ref))


class PoolStore:
    """One pool's ledger, queue and status keys. Get it through ``pool_at``."""

    def __init__(self, bucket: Bucket, ref: PoolRef) -> None:
        self.name = ref.pool
        self.bucket = bucket
        self.ledger = LedgerStore(bucket, ref)
        self.queue = Queue(bucket, ref)
        self.mirror = Mirror(bucket, ref)
        self._far_standings: dict[str, str] = {}
        #: Set while a task of this process queues here.
        self.demand = asyncio.Event()
        self._demand_ends: asyncio.TimerHandle | None = None
        #: For waiters: a granting pass, which also tells the pool that the named ticket's waiter is alive.
        self.waiters: Merger[str, PoolSnapshot] = Merger(self.grant, polls="pool")
        #: For onlookers: it changes nothing.
        self.onlookers: Merger[str, PoolSnapshot] = Merger(lambda _: self.look(), polls="pool")

    async def look(self) -> PoolSnapshot:
        version = await self.ledger.read()
        return await self._snapshot(version.ledger, version.now)

    async def grant(self, present: Collection[str] = (), *, ask_jobs: bool = True) -> PoolSnapshot:
        """Run a granting pass. Any number of processes may do so at once."""
        admit = partial(self._admit, frozenset(present))
        view = await self.ledger.transact(admit)
        if await self._follow_up(view, ask_jobs):
            view = await self.ledger.transact(admit)
            await self._follow_up(view, ask_jobs=False)
        self._note_demand(view, present)
        metrics.gauge("pool.in_use", view.ledger.in_use, pool=self.name)
        metrics.gauge("pool.waiting", len(view.waiting), pool=self.name)
        return view

    async def grant_to_old_requesters(self) -> None:
        """Run a pass if an old requester waits, since it runs none. Otherwise one would only contend with waiters'."""
        if await self.queue.old_requests():
            await self.grant(ask_jobs=False)

    async def job_is_live(self, holder: Holder, now: datetime) -> bool:
        """Say whether a holder's job runs or may be about to. Raises if that cannot be learned."""
        if holder.job is None or holder.last_start_at is None:
            return False
        live = await systems.job_kind(holder.job).is_live(self._reachable(holder.job))
        return now <= holder.last_start_at + CREATE_GRACE if live is None else live

    async def stop_job(self, job: lease.JobRef) -> None:
        await systems.job_kind(job).stop(self._reachable(job))

    async def close(
        self, entry: QueueEntry, ending: Ending, *, idle: Holder | None, force: bool = False
    ) -> Tombstone | None:
        """End a ticket in the ledger. If it may carry a live job, only bar new ones and return None.

        :param idle: the holder as it was when its job was found to have ended.
        """

        def edit(ledger: Ledger, now: datetime) -> Tombstone | None:
            holder = ledger.holders.get(entry.name)
            if holder and holder.job and not force and not (idle and idle.starts == holder.starts):
                ledger.holders[entry.name] = holder.but(closing=holder.closing or ending)
                return None
            return ledger.end(entry, ending, now)

        return await self.ledger.change(edit)

    async def tidy(self, tombstone: Tombstone, logs: Mapping[str, str] | None = None) -> Status | None:
        """Write an ended ticket's keys, and return its final status if it has one. Safe to repeat."""
        entry, ending, status = tombstone.entry, tombstone.ending, None
        if ending.successor:
            await self._hand_over(entry, ending.successor)
        keys, cause = await self.mirror.keys(entry.name), ending.reason if tombstone.cut_short else None
        # A slow pass may be about to write `preparing` for a foreign holder. Only a final status outranks that.
        if keys or (tombstone.held and (entry.foreign or ending.reason in (Reason.RELEASED, Reason.EXCHANGED))):
            status = await self.mirror.advance(entry, ending.status, keys=keys, logs=logs, reason=cause)
        elif ending.reason is not Reason.WITHDRAWN:
            reason = Reason.CANCELLED if ending.reason is Reason.RELEASED else ending.reason
            await self.mirror.write_dead_letter(entry.name, reason)
        if tombstone.held is not Status.RUNNING and not entry.foreign:
            await self.bucket.delete(request_key(entry.name))
        # Last: while this key exists, the tombstone stays to tell the next pass what is left to do.
        await self.bucket.delete(self.queue.key(entry))
        if entry.foreign:
            await self.ledger.change(partial(_note_tidy, entry.name))
        return status

    def _note_demand(self, view: PoolSnapshot, present: Collection[str]) -> None:
        if any(name in view.positions for name in present):
            if self._demand_ends:
                self._demand_ends.cancel()
            self._demand_ends = asyncio.get_running_loop().call_later(_DEMAND_SECONDS, self.demand.clear)
            self.demand.set()
        elif not view.waiting:
            self.demand.clear()

    def _reachable(self, job: lease.JobRef) -> lease.JobRef:
        if self.bucket.aws.conn_id is None and job.place.get("conn_id"):
            # Outside Airflow there are no connections. The job's system checks that the account is the right one.
            return job.but(place=job.place | {"conn_id": None})
        return job

    async def _admit(self, present: Collection[str], ledger: Ledger, now: datetime) -> PoolSnapshot:
        view, held = await self._snapshot(ledger, now), set(ledger.holders)
        admission.admit(ledger, view.entries or (), now, present)
        if ledger.holders.keys() - held:
            await self.bucket.require_conditional_writes()
        return view

    async def _snapshot(self, ledger: Ledger, now: datetime) -> PoolSnapshot:
        entries, problems = await self.queue.read()
        for name in self._far_standings.keys() - {entry.name for entry in entries}:
            del self._far_standings[name]
        return PoolSnapshot(self.name, ledger, now, entries, problems, self._far_standings)

    async def _follow_up(self, view: PoolSnapshot, ask_jobs: bool) -> bool:
        """Check on expired, closing and old holders, and write ended tickets' keys. Say if instances were freed."""
        chores: dict[str, Callable[[], Awaitable[bool]]] = {}
        for name, holder in view.ledger.holders.items():
            if holder.entry.foreign:
                chores[name] = partial(self._follow_executor, holder, view)
            elif ask_jobs and (holder.closing or holder.expired(view.now)):
                chores[name] = partial(self._follow_work, holder, view)
        for name, tombstone in view.ledger.ended.items():
            untidy = name in view.listed or (tombstone.entry.foreign and not tombstone.tidy)
            # Only a release comes with a report that is worth waiting for.
            if untidy and (tombstone.ending.reason is not Reason.RELEASED or view.now > tombstone.at + TIDY_GRACE):
                chores[name] = partial(self._finish_ending, tombstone)
        freed = False
        for name, chore in chores.items():
            try:
                freed |= await chore()
            except Exception as error:
                # One ticket's trouble must not fail the others' waits. Its instances stay held.
                log.warning("Ticket %s is left as it is for now: %r", name, error)
        return freed

    async def _finish_ending(self, tombstone: Tombstone) -> bool:
        await self.tidy(tombstone)
        return False

    async def _follow_work(self, holder: Holder, view: PoolSnapshot) -> bool:
        """End a closing or expired holder, unless its job is live or other work may be under it."""
        entry = holder.entry
        async with asyncio.timeout(_ASK_JOB_SECONDS):
            if await self.job_is_live(holder, view.now):
                return False
            if not holder.closing:
                if (ticket := await self.queue.ticket(entry)) is None:
                    return False
                in_use = await runs.is_in_use(ticket, by_hand=holder.by_hand, waiters=view.waiters_by_run[entry.run])
                if in_use:
                    await self._swap(holder, holder.renewed(view.now))
                if in_use or (in_use is None and not ticket.one_job):
                    return False
        return await self._swap(holder, Ending(reason=Reason.LAPSED))

    async def _follow_executor(self, holder: Holder, view: PoolSnapshot) -> bool:
        """Update an old executor's holder from its status keys, which are all that it writes."""
        entry = holder.entry
        if entry.name in view.listed:
            await self.mirror.advance(entry, Status.PREPARING)
            await self.bucket.delete(request_key(entry.name))
        current = furthest(await self.mirror.keys(entry.name))
        if current and current.status.final:
            return await self._swap(holder, Ending(reason=Reason.RELEASED, status=current.status))
        running_until = current.modified_at + FOREIGN_LEASE if current and current.status is Status.RUNNING else None
        if running_until and running_until > holder.expires_at:
            await self._swap(holder, holder.but(status=Status.RUNNING, expires_at=running_until))
            return False
        return holder.expired(view.now) and await self._swap(holder, Ending(reason=Reason.LAPSED))

    async def _swap(self, seen: Holder, then: Holder | Ending) -> bool:
        """Replace or end a holder, unless it has been renewed or given a job since it was seen."""

        def edit(ledger: Ledger, now: datetime) -> bool:
            if ledger.holders.get(seen.entry.name) != seen:
                return False
            if isinstance(then, Holder):
                ledger.holders[seen.entry.name] = then
            else:
                ledger.end(seen.entry, then, now)
            return True

        return await self.ledger.change(edit)

    async def _hand_over(self, entry: QueueEntry, successor: Ticket) -> None:
        if await self.queue.successor(entry.name) is None:
            # Through our own connection: the successor's may be another installation's.
            queue, mirror = Queue(self.bucket, successor), Mirror(self.bucket, successor)
            if await mirror.fate(successor.name) is None:
                await queue.join(successor)
            await self.queue.record_successor(entry.name, successor)


def over_limit(instances: int, pool: str, limit: int) -> FleetError:
    return WrongRequest(f"instances: {instances} is over the limit of {pool}, {limit}; ask for fewer or raise it")


def _note_tidy(name: str, ledger: Ledger, now: datetime) -> None:
    if name in ledger.ended:
        ledger.ended[name] = ledger.ended[name].but(tidy=True)
