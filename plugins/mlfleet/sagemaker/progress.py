"""Bring a job's log, status messages and rule statuses into the task's log.

Cursors live in the goal's notes. When those are lost, lines are repeated rather than skipped.
"""

from __future__ import annotations

import asyncio
import re
from collections.abc import Awaitable, Callable, Sequence
from contextlib import AbstractAsyncContextManager, nullcontext

from pydantic import BaseModel, Field

from mlfleet.core.aws.account import Aws
from mlfleet.core.aws.cloudwatch import LogGroup
from mlfleet.core.clients.retry import patiently
from mlfleet.core.errors import TryAgain
from mlfleet.core.reconcile.goal import task_log
from mlfleet.core.reconcile.steps import Notes
from mlfleet.core.secrets import hide
from mlfleet.sagemaker import hook
from mlfleet.sagemaker.api import TRAINING, Api
from mlfleet.sagemaker.model import SageMakerJob

#: A page is logged in one go, since a cancellation half-way would repeat it. So it must not stall the event loop.
_LINES_PER_PAGE = 400
_PAGES_PER_ROUND = 10
_DRAIN_SECONDS = 20.0


class JobProgress(BaseModel):
    """What has been seen and logged of one job."""

    name: str = ""
    transitions: int = 0
    message: str = ""
    rules: dict[str, str] = Field(default_factory=dict)
    #: How far each stream has been copied.
    log: dict[str, str] = Field(default_factory=dict)
    #: Why the job could not be created yet.
    blocked: str = ""
    completed: bool = False


class ProgressNotes(Notes):
    job: JobProgress = Field(default_factory=JobProgress)

    def about(self, job_name: str) -> JobProgress:
        """Return the notes on this job. Those on an earlier one are dropped."""
        if self.job.name != job_name:
            self.job = JobProgress(name=job_name)
        return self.job


def report_changes(job: SageMakerJob, notes: ProgressNotes) -> None:
    """Log what is new in a description, and note the rules' statuses."""
    if not job.description:
        return
    about = notes.about(job.name)
    transitions = job.description.get("SecondaryStatusTransitions", [])
    for number, each in enumerate(transitions, 1):
        # Within one status, the message changes in place.
        message = each.get("StatusMessage", "")
        if number > about.transitions or (number == about.transitions and message != about.message):
            task_log.info("%s %s: %s", f"{each['StartTime']:%H:%M:%S}", each["Status"], message)
            about.transitions, about.message = number, message
    for name, status in job.rules.items():
        if about.rules.get(name) != status:
            task_log.info("Rule %s is %s", name, status)
    about.rules = job.rules


async def repeat(what: str, interval: float, work: Callable[[], Awaitable[bool | None]]) -> None:
    """Do something every ``interval`` until it returns true or is refused."""
    while True:
        try:
            if await work():
                return
        except TryAgain:
            pass
        except Exception as error:
            task_log.warning("Cannot follow %s; the task goes on without: %s", what, error)
            return
        await asyncio.sleep(interval)


class LogTail:
    """Follow every stream of one job. ``secrets`` are hidden wherever a line holds them."""

    def __init__(self, aws: Aws, job: JobProgress, secrets: Sequence[str], api: Api = TRAINING) -> None:
        self._group = LogGroup(aws, api.log_group)
        self._prefix = f"{job.name}/"  # Without the slash, generation 1 would match generation 10.
        self._cursors = job.log
        self._secrets = secrets

    async def follow(self) -> None:
        """Copy a bounded number of new lines, within the budget that all followers share."""
        await self._copy(_PAGES_PER_ROUND, aside=True)

    async def drain(self) -> None:
        """Copy the rest, ahead of those who only follow."""
        try:
            async with asyncio.timeout(_DRAIN_SECONDS):
                await patiently(lambda: self._copy(None, aside=False), pauses=(1, 2))
        except TimeoutError:
            task_log.warning("The rest of the job's log is in CloudWatch, under %s %s", self._group.name, self._prefix)

    async def _copy(self, most_pages: int | None, *, aside: bool) -> None:
        async with self._turn(aside):  # Listed every time, since each instance and each restart adds a stream.
            streams = await self._group.streams(self._prefix)
        for stream in streams:
            pages = 0
            while pages != most_pages and await self._copy_page(stream, aside):
                pages += 1

    async def _copy_page(self, stream: str, aside: bool) -> bool:
        """Say whether more may follow."""
        cursor = self._cursors.get(stream)
        async with self._turn(aside):
            reply = await self._group.page(stream, cursor, startFromHead=True, limit=_LINES_PER_PAGE)
        # A stream's name ends in its start time, which is dropped.
        host = re.sub(r"-\d+(?=/|$)", "", stream.removeprefix(self._prefix))
        for event in reply.get("events", []):
            task_log.info("[%s] %s", host, hide(event["message"].rstrip(), self._secrets))
        if reply.get("nextForwardToken", cursor) == cursor:
            return False
        self._cursors[stream] = reply["nextForwardToken"]
        return True

    def _turn(self, aside: bool) -> AbstractAsyncContextManager[None]:
        return hook.side_turn(self._group.aws, "logs") if aside else nullcontext()
