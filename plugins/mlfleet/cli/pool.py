"""``mlfleet pool``: show or change a bucket's pools. It uses the AWS SDK's own credentials and needs no Airflow."""

from __future__ import annotations

import argparse
import json
import os
from collections.abc import Sequence
from datetime import datetime
from typing import Any

from mlfleet.core.aws.account import Aws
from mlfleet.core.clients.retry import patiently
from mlfleet.core.clients.shared import run_sync
from mlfleet.core.errors import WrongRequest
from mlfleet.core.inputs.arguments import optional_seconds
from mlfleet.core.text import printable, table
from mlfleet.pool import inventory, upkeep
from mlfleet.pool.dlc.executor import BUCKET_VARIABLE
from mlfleet.pool.dlc.requests import requested_name
from mlfleet.pool.inventory import LiveTicket, PoolState
from mlfleet.pool.model import PoolRef, Unreadable
from mlfleet.pool.store.admission import roughly
from mlfleet.pool.store.pool import pool_at

#: What to print with ``--json``, what to print without, and the exit code.
Answer = tuple[Any, list[str], int]

_PATIENCE_SECONDS = 20
_HEADINGS = ("TICKET", "STATUS", "INSTANCES", "PRIORITY", "SINCE (UTC)", "LEASE OR WAIT", "JOB")


def configure(parser: argparse.ArgumentParser) -> None:
    common = argparse.ArgumentParser(add_help=False)
    common.add_argument("--bucket", default=os.environ.get(BUCKET_VARIABLE), help=f"default: ${BUCKET_VARIABLE}")
    common.add_argument("--region", help="default: the AWS SDK's")
    common.add_argument("--json", action="store_true", help="print JSON instead of a table")
    actions = parser.add_subparsers(dest="action", required=True)

    def add(name: str, work: Any, summary: str) -> argparse.ArgumentParser:
        action = actions.add_parser(name, parents=[common], help=summary, description=summary)
        action.set_defaults(work=work)
        return action

    add("status", _status, "show each pool's limit, holders and queue")
    set_limit = add("set-limit", _set_limit, "create a pool or change its limit; nobody is evicted")
    set_limit.add_argument("instance_type", help="such as ml.g5.12xlarge")
    set_limit.add_argument("limit", type=int)
    set_limit.add_argument("--job-type", default="training", help="default: training")
    set_limit.add_argument("--ageing", metavar="SECONDS", help="the wait that is worth one step of priority")
    cancel = add("cancel", _cancel, "end a ticket, and stop its job")
    cancel.add_argument("ticket", help="its name, as status shows it")
    cancel.add_argument("--force", action="store_true", help="free the instances without asking about the job")
    sweep = add("sweep", _sweep, "free what has lapsed, grant what fits, and repair and expire keys")
    sweep.add_argument("--dry-run", action="store_true", help="only say what would change")


def run(args: argparse.Namespace) -> int:
    if not args.bucket:
        raise WrongRequest(f"name the bucket with --bucket or {BUCKET_VARIABLE}")
    aws = Aws(conn_id=None, region_name=args.region)
    value, lines, exit_code = run_sync(patiently(lambda: args.work(aws, args), _PATIENCE_SECONDS))
    print(json.dumps(value, indent=2) if args.json else "\n".join(map(printable, lines)))
    return int(exit_code)


async def _status(aws: Aws, args: argparse.Namespace) -> Answer:
    pools = await inventory.list_pools(aws, args.bucket, owners=args.json)
    lines = [line for pool in pools for line in _describe(pool)]
    none = [f"s3://{args.bucket} has no pools; create one with `mlfleet pool set-limit`"]
    unreadable = any(pool.limit is None for pool in pools)
    return [pool.model_dump(mode="json") for pool in pools], lines or none, int(unreadable)


async def _set_limit(aws: Aws, args: argparse.Namespace) -> Answer:
    ref = PoolRef.at(aws, args.bucket, args.instance_type, args.job_type)
    await upkeep.set_limit(ref, args.limit, optional_seconds("--ageing", args.ageing, allow_zero=True))
    ledger = (await pool_at(ref).grant(ask_jobs=False)).ledger
    value = {"pool": ref.pool, "limit": ledger.limit, "in_use": ledger.in_use}
    return value, [f"{ref.pool}: {ledger.in_use} of {ledger.limit} in use"], 0


async def _cancel(aws: Aws, args: argparse.Namespace) -> Answer:
    name, unread = requested_name(args.ticket.strip()), []
    for ref in await inventory.pool_refs(aws, args.bucket):
        try:
            ended = await upkeep.end_ticket(ref, name, force=args.force)
        except Unreadable as error:
            unread.append(str(error))
            continue
        except WrongRequest as error:
            raise WrongRequest(f"{error}\nIf the ticket's job is known to have ended, --force does not ask") from None
        if ended:
            job = ended.job.name if ended.job else None
            rest = f"; its instances stay held until job {job} has stopped" if job else ""
            return {"ticket": name, "pool": ref.pool, "stopping": job}, [f"Cancelled {name} in {ref.pool}{rest}"], 0
    raise WrongRequest("\n".join([f"no live ticket is named {name!r}; `mlfleet pool status` lists them", *unread]))


async def _sweep(aws: Aws, args: argparse.Namespace) -> Answer:
    changes, problems = [], []
    for ref in await inventory.pool_refs(aws, args.bucket):
        try:
            changes += [f"{ref.pool}: {change}" for change in await upkeep.sweep(ref, dry_run=args.dry_run)]
        except Unreadable as error:
            problems.append(str(error))
    changes += await upkeep.expire_finished(aws, args.bucket, dry_run=args.dry_run)
    value = {"changes": changes, "problems": problems, "dry_run": args.dry_run}
    return value, [*changes, *problems] or ["Nothing to do"], int(bool(problems))


def _describe(pool: PoolState) -> list[str]:
    use = "unreadable" if pool.limit is None else f"{pool.in_use} of {pool.limit} in use, {len(pool.waiting)} waiting"
    rows = [map(printable, _row(ticket)) for ticket in (*pool.holders, *pool.waiting)]
    details = [*(table(_HEADINGS, rows).splitlines() if rows else []), *pool.problems]
    return [f"{pool.name}: {use}", *(f"  {line}" for line in details)]


def _row(ticket: LiveTicket) -> Sequence[str]:
    wait = "" if ticket.expected_wait_seconds is None else roughly(ticket.expected_wait_seconds)
    return (
        ticket.name,
        f"queued #{ticket.place}" if ticket.place else ticket.status,
        str(ticket.instances),
        str(ticket.priority),
        _time(ticket.granted_at or ticket.requested_at),
        f"until {_time(ticket.lease_ends_at)}" if ticket.lease_ends_at else wait,
        ticket.job.name if ticket.job else "",
    )


def _time(at: datetime) -> str:
    return f"{at:%m-%d %H:%M:%S}"
