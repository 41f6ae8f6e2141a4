"""Keeping the ledger and the status keys in agreement, since old executors write only the keys."""

from __future__ import annotations

from collections.abc import Iterable
from datetime import datetime

from mlfleet.core.grouping import grouped
from mlfleet.pool.dlc.requests import request_key
from mlfleet.pool.model import (
    FOREIGN_LEASE,
    FOREIGN_START_WINDOW,
    MAX_INSTANCES,
    Ending,
    Holder,
    Ledger,
    PoolRef,
    QueueEntry,
    Reason,
    Status,
    is_ours,
)
from mlfleet.pool.store.admission import PoolSnapshot
from mlfleet.pool.store.mirror import StatusKey, furthest
from mlfleet.pool.store.pool import PoolStore, pool_at


async def repair_mirror(ref: PoolRef, *, dry_run: bool = False) -> list[str]:
    """Bring the status keys in line with the ledger, and count the old executors that it has not seen."""
    pool = pool_at(ref)
    # Read the status keys before the ledger. A ticket that had a key and is then not in the ledger has ended.
    keys = await pool.mirror.keys()
    view = await pool.look()
    by_name = grouped((key.name, key) for key in keys)
    changes = []
    for name in sorted(by_name.keys() | view.ledger.holders.keys()):
        if repair := _repair(name, by_name.get(name, []), view):
            changes.append(f"set {name} to {repair[1]}")
            if not dry_run:
                await _mend(pool, view, *repair)
    strangers = adopt_executors(view.ledger.draft(), keys, view.now)
    if strangers and not dry_run:
        # An executor that has finished since the listing is freed by the next granting pass.
        strangers = await pool.ledger.change(lambda ledger, now: adopt_executors(ledger, keys, now))
    return changes + [f"count {name}" for name in strangers]


def _repair(name: str, keys: list[StatusKey], view: PoolSnapshot) -> tuple[QueueEntry, Status] | None:
    holder, current = view.ledger.holders.get(name), furthest(keys)
    if name in view.ledger.ended or (holder and not holder.accepted and not holder.entry.foreign):
        return None  # A granting pass or the ticket's waiter is about to write its status keys.
    if holder and (current is None or current.status.rank < holder.status.rank):
        return holder.entry, holder.status
    if current is None or not 0 < current.instances <= MAX_INSTANCES:
        return None
    if is_ours(name) and not holder and not current.status.final:
        return _entry_of(current), Status.RUNTIME_ERROR
    finished_by_old_code = holder and is_ours(name) and current.status.final and not holder.closing
    return (_entry_of(current), current.status) if len(keys) > 1 or finished_by_old_code else None


async def _mend(pool: PoolStore, view: PoolSnapshot, entry: QueueEntry, status: Status) -> None:
    status = await pool.mirror.advance(entry, status)
    holder = view.ledger.holders.get(entry.name)
    if holder or not entry.foreign:
        await pool.bucket.delete(request_key(entry.name))
    if holder and status.final:
        await pool.close(holder.entry, Ending(reason=Reason.RELEASED, status=status), idle=None)


def adopt_executors(ledger: Ledger, keys: Iterable[StatusKey], now: datetime) -> list[str]:
    """Count old executors' instances, over the limit if need be: they are in use whatever the ledger says."""
    adopted = []
    for name, own in grouped((key.name, key) for key in keys).items():
        key = furthest(own)
        if key is None or key.status.final or is_ours(name) or name in ledger.holders or name in ledger.ended:
            continue
        expires_at = key.modified_at + (FOREIGN_LEASE if key.status is Status.RUNNING else FOREIGN_START_WINDOW)
        if expires_at > now and 0 < key.instances <= MAX_INSTANCES:
            holder = Holder(entry=_entry_of(key), granted_at=key.modified_at, expires_at=expires_at, status=key.status)
            ledger.holders[name] = holder
            adopted.append(name)
    return adopted


def _entry_of(key: StatusKey) -> QueueEntry:
    return QueueEntry(name=key.name, instances=key.instances, arrived_at=key.modified_at)
