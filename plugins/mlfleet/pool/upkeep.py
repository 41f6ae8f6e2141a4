"""Changes to a pool as a whole: its limit, and the sweeps that the janitor and ``mlfleet pool sweep`` run.

Each sweep returns a line for every change, and with ``dry_run`` makes none.
"""

from __future__ import annotations

import re
from collections.abc import AsyncIterator, Collection, Sequence
from datetime import datetime, timedelta

from mlfleet.core.aws.account import Aws
from mlfleet.core.clock import utcnow
from mlfleet.core.errors import WrongRequest
from mlfleet.core.inputs.arguments import whole_number
from mlfleet.pool.dlc.repair import adopt_executors, repair_mirror
from mlfleet.pool.dlc.requests import REQUESTS, requested_name
from mlfleet.pool.model import (
    MAX_INSTANCES,
    Ending,
    Ledger,
    PoolRef,
    Reason,
    Status,
    first_name,
    is_from,
    is_ours,
)
from mlfleet.pool.store import admission, tickets
from mlfleet.pool.store.bucket import MAX_DELETES, Bucket
from mlfleet.pool.store.ledger import NoSuchPool
from mlfleet.pool.store.mirror import DEAD_LETTERS, DUPLICATES, POOLS
from mlfleet.pool.store.pool import pool_at
from mlfleet.pool.store.queue import EXCHANGES, QUEUES
from mlfleet.pool.store.tickets import Ended

KEEP_FINISHED = timedelta(days=30)
#: A request of ours is written just before its key in the queue. After this long, that key is not coming.
_ORPHAN_AGE = timedelta(hours=1)
_FINISHED = re.compile(rf".*#[0-9]+-({Status.COMPLETED}|{Status.RUNTIME_ERROR})\.json")


async def set_limit(ref: PoolRef, limit: int, ageing: float | None = None) -> Ledger:
    """Create a pool or change its limit. Lowering it evicts nobody."""
    whole_number("limit", limit, 0, MAX_INSTANCES)
    pool = pool_at(ref)
    await pool.bucket.require_conditional_writes()

    def edit(ledger: Ledger, now: datetime) -> Ledger:
        ledger.limit = limit
        ledger.ageing = ledger.ageing if ageing is None else ageing
        return ledger

    try:
        return await pool.ledger.change(edit)
    except NoSuchPool:
        # Old executors may be at work already, and the first grant has to count them.
        first = edit(Ledger(limit=limit, holders={}), utcnow())
        adopt_executors(first, await pool.mirror.keys(), utcnow())
        await pool.ledger.create(first)
        return await pool.ledger.change(edit)


async def end_ticket(ref: PoolRef, name: str, *, force: bool = False) -> Ended | None:
    """Cancel a ticket by name, or return None if it is not live in this pool.

    A live job on it is told to stop, and a later pass frees the instances. ``force`` frees them unasked.
    """
    pool = pool_at(ref)
    while True:
        view = await pool.look()
        known = [*view.waiting, *(holder.entry for holder in view.ledger.holders.values())]
        if (entry := next((each for each in known if each.name == name), None)) is None:
            return None
        ended = await tickets.end_entry(pool, entry, view, Ending(reason=Reason.CANCELLED), force=force)
        if not ended.moved:
            return ended


async def sweep(ref: PoolRef, *, dry_run: bool = False) -> list[str]:
    """Repair the established keys, free what has lapsed, and grant what fits."""
    pool = pool_at(ref)
    changes = await repair_mirror(ref, dry_run=dry_run)
    before = await pool.look()
    if dry_run:
        after = before.ledger.draft()
        admission.admit(after, before.entries or (), before.now)
    else:
        after = (await pool.grant()).ledger

        async def forget(ledger: Ledger, now: datetime) -> None:
            admission.forget_ended(ledger, (await pool.queue.read())[0], list(ledger.ended))

        if after.ended:
            await pool.ledger.transact(forget)
    changes += [f"free {name}" for name in before.ledger.holders if name not in after.holders]
    changes += [f"turn away {name}" for name in before.positions if name in after.ended]
    return changes + [f"grant {name}" for name in after.holders if name not in before.ledger.holders]


async def expire_finished(
    aws: Aws, bucket: str, *, keep: timedelta = KEEP_FINISHED, dry_run: bool = False
) -> list[str]:
    """Delete what ``expired_keys`` finds, of every deployment."""
    keys = await expired_keys(aws, bucket, keep=keep)
    return [f"delete {key}" for key in (keys if dry_run else [key async for key in delete_keys(aws, bucket, keys)])]


async def delete_keys(aws: Aws, bucket: str, keys: Sequence[str]) -> AsyncIterator[str]:
    """Delete in bulk, and yield each key once it is gone, so that a caller that is cut short knows how many were."""
    store, refused = Bucket(aws, bucket), dict[str, str]()
    for start in range(0, len(keys), MAX_DELETES):
        refused |= await store.delete_many(batch := keys[start : start + MAX_DELETES])
        for key in batch:
            if key not in refused:
                yield key
    for key, code in refused.items():
        raise WrongRequest(f"S3 refused to delete {len(refused)} keys, such as {store.uri(key)}: {code}")


async def expired_keys(aws: Aws, bucket: str, *, keep: timedelta, homes: Collection[str] | None = None) -> list[str]:
    """Return our own finished tickets and dead letters that are older than ``keep``. Old tools' are left out.

    :param homes: leave out every other Airflow's too.
    """
    store, now = Bucket(aws, bucket), utcnow()
    doomed = []
    for each in await store.list(REQUESTS):
        if is_ours(requested_name(each.key)) and now - each.modified_at > _ORPHAN_AGE:
            doomed.append((requested_name(each.key), each.key))
    for prefix in (POOLS, DEAD_LETTERS, DUPLICATES, EXCHANGES):
        for each in await store.list(prefix):
            name = re.sub(r"(#.*|-[A-Za-z]+)$", "", requested_name(each.key))
            if is_ours(name) and now - each.modified_at > keep and (prefix != POOLS or _FINISHED.fullmatch(each.key)):
                doomed.append((name, each.key))
    # The records that lead from an exchanged ticket to a live successor have to stay.
    live = {first_name(name) for each in await store.list(QUEUES) for name in each.key.split("#")[1:2]}
    if homes is not None:
        doomed = [(name, key) for name, key in doomed if is_from(name, homes)]
    return [key for name, key in doomed if first_name(name) not in live]
