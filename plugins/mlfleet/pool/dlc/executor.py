"""``update_pool``, for executors that run outside Airflow."""

from __future__ import annotations

import logging
import os
from datetime import datetime

from mlfleet.core.aws.account import Aws
from mlfleet.core.clients.retry import patiently
from mlfleet.core.clients.shared import run_sync
from mlfleet.core.clock import utcnow
from mlfleet.core.errors import FleetError, WrongRequest
from mlfleet.core.inputs.arguments import whole_number
from mlfleet.pool import logs
from mlfleet.pool.dlc.requests import requested_name
from mlfleet.pool.model import FOREIGN_START_WINDOW, Ending, Holder, Ledger, PoolRef, QueueEntry, Reason, Status
from mlfleet.pool.store.ledger import NoSuchPool
from mlfleet.pool.store.pool import PoolStore, pool_at

BUCKET_VARIABLE = "MLFLEET_POOL_BUCKET"
_PATIENCE_SECONDS = 120

log = logging.getLogger(__name__)


def update_pool(
    status: str,
    instance_type: str,
    num_of_instances: int | str,
    job_type: str,
    report_path: str | os.PathLike[str] | None = None,
    *,
    bucket: str | None = None,
) -> str:
    """Move the ticket that ``TICKET_KEY`` names on to ``status``, and return the status that it then has.

    A ticket never moves back or out of a final status. A final one carries the log of the build in
    ``CODEBUILD_BUILD_ARN`` and the JUnit report at ``report_path``, as far as they can be read.

    :param bucket: by default, ``MLFLEET_POOL_BUCKET``.
    """
    wanted = Status.parse(status)
    bucket = bucket or os.environ.get(BUCKET_VARIABLE, "").strip()
    if not bucket:
        raise WrongRequest(f"bucket: pass it, or set {BUCKET_VARIABLE}")
    name = requested_name(os.environ.get("TICKET_KEY", "").strip())
    if not name or "#" in name:
        raise WrongRequest("TICKET_KEY: set it to the request's key, such as request_tickets/<name>.json, with no '#'")
    count = whole_number("num_of_instances", num_of_instances, 1, 99999)
    ref = PoolRef.at(Aws(conn_id=None), bucket, instance_type, job_type)
    entry = QueueEntry(name=name, instances=count, arrived_at=utcnow())
    return run_sync(update(ref, entry, wanted, os.environ.get("CODEBUILD_BUILD_ARN") or None, report_path)).value


async def update(
    ref: PoolRef, entry: QueueEntry, status: Status, build_arn: str | None, report: str | os.PathLike[str] | None
) -> Status:
    pool = pool_at(ref)
    attached = await logs.of_executor(ref.aws, build_arn, report) if status.final else None
    now_has = await patiently(
        lambda: pool.mirror.advance(entry, status, logs=attached, executor_arn=build_arn), _PATIENCE_SECONDS
    )
    try:
        await patiently(lambda: _tell_ledger(pool, entry, now_has), _PATIENCE_SECONDS)
    except NoSuchPool:
        pass  # Setting the first limit counts the executors that are at work.
    except FleetError as error:
        # An old executor's role may reach only the established keys. Those are enough for the next sweep.
        log.warning("Ticket %s is %s, but the ledger does not know yet: %s", entry.name, now_has, error)
    return now_has


async def _tell_ledger(pool: PoolStore, entry: QueueEntry, status: Status) -> None:
    def hold(ledger: Ledger, now: datetime) -> None:
        holder = ledger.holders.get(entry.name)
        if holder is None and entry.foreign and entry.name not in ledger.ended:
            # Over the limit if need be: the instances are in use whatever the ledger says.
            holder = Holder(entry=entry, granted_at=now, expires_at=now + FOREIGN_START_WINDOW)
        if holder:
            renews = status is Status.RUNNING or not entry.foreign
            ledger.holders[entry.name] = (holder.renewed(now) if renews else holder).but(status=status)

    if not status.final:
        await pool.ledger.change(hold)
    elif holder := (await pool.ledger.read()).ledger.holders.get(entry.name):
        if tombstone := await pool.close(holder.entry, Ending(reason=Reason.RELEASED, status=status), idle=None):
            await pool.tidy(tombstone)
        await pool.grant_to_old_requesters()
