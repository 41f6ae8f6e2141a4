"""The ``LOGS`` of a finished ticket. Nothing here raises: a release must go through without them."""

from __future__ import annotations

import asyncio
import os
from collections.abc import Awaitable
from pathlib import Path
from xml.etree.ElementTree import tostring

from defusedxml.ElementTree import fromstring

from mlfleet.core import secrets
from mlfleet.core.aws.account import Aws
from mlfleet.core.aws.cloudwatch import LogGroup
from mlfleet.core.aws.s3 import S3Address
from mlfleet.core.errors import FleetError
from mlfleet.core.inputs import config
from mlfleet.core.jobs.lease import JobRef
from mlfleet.core.reconcile.goal import task_log
from mlfleet.core.registry import systems
from mlfleet.pool.model import Ticket
from mlfleet.pool.store.bucket import Bucket
from mlfleet.pool.store.mirror import furthest
from mlfleet.pool.store.pool import pool_at

MAX_REPORT_BYTES = 5 * 2**20
_SECONDS = 20.0
_EXECUTOR_GROUP = "/aws/codebuild/DLCTestJobExecutor"


async def of_executor(aws: Aws, build_arn: str | None, report: str | os.PathLike[str] | None) -> dict[str, str]:
    # CodeBuild's messages end in their own line breaks.
    log = LogGroup(aws, _EXECUTOR_GROUP).tail(build_arn.rpartition(":")[2], "") if build_arn else None
    return await _gather(log, _report(aws, os.fspath(report), Path(report)) if report else None)


async def of_job(aws: Aws, job: JobRef | None, report: str | None) -> dict[str, str]:
    log = _job_log(job) if job else None
    return await _gather(log, _report(aws, report, None) if report else None)


async def attach_report(ticket: Ticket, report: str) -> None:
    """Add a JUnit report to the record of a ticket that has been given back."""
    mirror = pool_at(ticket).mirror
    try:
        if (last := furthest(keys := await mirror.keys(ticket.name))) and last.status.final:
            await mirror.advance(ticket.entry, last.status, keys=keys, logs=await of_job(ticket.aws, None, report))
    except FleetError as error:
        task_log.warning("The ticket goes without its report: %s", error)


async def _gather(log: Awaitable[str] | None, report: Awaitable[str] | None) -> dict[str, str]:
    # The log first: reading it may teach the job's secrets.
    return {
        "LOG_STREAM": secrets.hide(await _or_nothing("log", log)),
        "XML_REPORT": await _or_nothing("report", report),
    }


async def _or_nothing(what: str, reading: Awaitable[str] | None) -> str:
    try:
        return await asyncio.wait_for(reading, _SECONDS) if reading else ""
    except Exception as error:
        task_log.warning("The ticket goes without its %s: %s", what, str(error) or type(error).__name__)
        return ""


async def _job_log(job: JobRef) -> str:
    return await systems.job_kind(job).log_tail(job)


async def _report(aws: Aws, source: str, path: Path | None) -> str:
    """Return a JUnit report in the established form: parsed and written again, in ASCII."""
    data: bytes | str = source.lstrip("\ufeff \t\r\n")
    if source.startswith("s3://"):
        bucket, key = S3Address.parse(source)
        stored = await Bucket(aws, bucket).get(key, at_most=MAX_REPORT_BYTES + 1)
        if stored is None:
            raise FileNotFoundError(f"there is no {source}")
        data = stored.body
    elif data[:1] != "<":
        data = await asyncio.to_thread(_read, path or config.resolve(source))
    if len(data) > MAX_REPORT_BYTES:
        raise ValueError(f"it is over {MAX_REPORT_BYTES // 2**20} MiB")
    return await asyncio.to_thread(lambda: tostring(secrets.hide_in_xml(fromstring(data))).decode("ascii"))


def _read(path: Path) -> bytes:
    if not path.is_file():  # Opening a pipe would block for ever.
        raise FileNotFoundError(f"there is no file {path}")
    with path.open("rb") as file:
        return file.read(MAX_REPORT_BYTES + 1)
