"""Finding and freeing tickets. A job is never stopped for its ticket's sake: it is judged by its own owner tags."""

from __future__ import annotations

from collections import Counter
from collections.abc import Awaitable, Callable, Iterator
from datetime import datetime, timedelta

from mlfleet.core.airflow import installation
from mlfleet.core.registry import systems
from mlfleet.janitor.places import Places
from mlfleet.janitor.plan import Item
from mlfleet.janitor.report import TICKET, SweepReport
from mlfleet.pool import inventory, upkeep
from mlfleet.pool.model import Ending, Ledger, Reason, Tombstone, first_name
from mlfleet.pool.store.pool import pool_at
from mlfleet.pool.system import PoolBucket


def buckets(places: Places) -> list[PoolBucket]:
    return [place for _, place in places if isinstance(place, PoolBucket)]


async def live_tickets(place: PoolBucket) -> tuple[list[Item], list[str]]:
    """Return the tickets that have an owner, and what is wrong with each pool that cannot be read."""
    pools = await inventory.list_pools(place.aws, place.bucket)
    found = [item for pool in pools for item in _items(pool, place.label)]
    return found, [problem for pool in pools if pool.limit is None for problem in pool.problems]


def _items(pool: inventory.PoolState, where: str) -> Iterator[Item]:
    waiters = Counter((each.owner.dag_id, each.owner.run_id) for each in pool.waiting if each.owner)
    for ticket in (*pool.holders, *pool.waiting):
        if ticket.owner:
            yield Item(
                kind=TICKET,
                key=ticket.name,
                name=ticket.name,
                where=where,
                owner=ticket.owner,
                pool=pool.ref,
                due_at=ticket.lease_ends_at,
                work_name=first_name(ticket.name),
                created_at=ticket.requested_at,
                by_hand=ticket.status == "running" and ticket.job is None,
                waiters=waiters[ticket.owner.dag_id, ticket.owner.run_id],
            )


async def renew(ticket: Item) -> None:
    """Extend the lease of a ticket that its run is working on, so that those who cannot ask about the run leave it."""

    def edit(ledger: Ledger, now: datetime) -> None:
        if (holder := ledger.holders.get(ticket.name)) and holder.accepted and not holder.closing:
            ledger.holders[ticket.name] = holder.renewed(now)

    assert ticket.pool
    await pool_at(ticket.pool).ledger.change(edit)


async def with_its_job(ticket: Item) -> list[Item]:
    """Return a ticket that knows whether its job is live, and that job, which a listing may not show yet."""
    assert ticket.pool
    pool = pool_at(ticket.pool)
    version = await pool.ledger.read()
    holder = version.ledger.holders.get(ticket.name)
    if not (holder and holder.job and await pool.job_is_live(holder, version.now)):
        return [ticket]
    kind = systems.job_kind(holder.job)
    live = await kind.read(holder.job)
    job = live and Item.of_job(live, kind, kind.service)
    if job is None and not await pool.job_is_live(holder, version.now):
        return [ticket]  # It ended between the two reads.
    return [ticket.but(carries=job.key if job else holder.job.name), *([job] if job else [])]


async def free(ticket: Item, has_cause: Callable[[Item, datetime], Awaitable[bool]]) -> bool:
    """End a ticket, and say whether it has ended. It stays if its job is live, or it changed since the last look.

    :param has_cause: asked last of all, with the ticket as it is now and the store's time.
    """
    assert ticket.pool
    pool = pool_at(ticket.pool)
    view = await pool.look()
    holder, tombstone = view.ledger.holders.get(ticket.name), view.ledger.ended.get(ticket.name)
    entry = holder.entry if holder else next((each for each in view.waiting if each.name == ticket.name), None)
    if entry:
        if holder and await pool.job_is_live(holder, view.now):
            return False
        if not await has_cause(ticket.but(due_at=holder and holder.expires_at), view.now):
            return False
        ending = Ending(reason=Reason.LAPSED if holder and holder.expired(view.now) else Reason.CANCELLED)

        def edit(ledger: Ledger, now: datetime) -> Tombstone | None:
            # A renewal or a new job since the look means that someone is using it after all.
            return ledger.end(entry, ending, now) if ledger.holders.get(entry.name) == holder else None

        if (tombstone := await pool.ledger.change(edit)) is None:
            return False
    if tombstone:
        await pool.tidy(tombstone)
    return True


async def expire(place: PoolBucket, report: SweepReport) -> None:
    """Delete old records, and count them in the report as they go."""
    if place.expire_finished:
        keep = timedelta(days=place.keep_finished_days)
        keys = await upkeep.expired_keys(place.aws, place.bucket, keep=keep, homes=(await installation.current()).homes)
        if report.dry_run:
            report.expired += len(keys)
        else:
            async for _ in upkeep.delete_keys(place.aws, place.bucket, keys):
                report.expired += 1


async def run_passes(place: PoolBucket, *, dry_run: bool) -> list[str]:
    refs = await inventory.pool_refs(place.aws, place.bucket) if place.granting_pass else []
    would = "would " if dry_run else ""
    return [f"{ref.pool}: {would}{change}" for ref in refs for change in await upkeep.sweep(ref, dry_run=dry_run)]
