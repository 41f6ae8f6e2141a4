"""What the rules for a job look at: what was seen of it, and what its task remembers."""

from __future__ import annotations

import asyncio
from dataclasses import dataclass
from datetime import datetime
from enum import StrEnum, auto
from typing import Any, Generic, TypeVar

from pydantic import ConfigDict, Field

from mlfleet.core.reconcile.goal import Restart
from mlfleet.core.reconcile.steps import Memory, Notes

JobT = TypeVar("JobT")


class JobState(StrEnum):
    ABSENT = auto()
    #: Something holds the name, and its owner tags are not this task's.
    FOREIGN = auto()
    RUNNING = auto()
    STOPPING = auto()
    SUCCEEDED = auto()
    #: Ended in any way that is not success: failed, stopped or aborted.
    FAILED = auto()


@dataclass(frozen=True)
class Sighting(Generic[JobT]):
    """What is under the current generation's name. ``request_hash`` is from the job's owner tags, if it was read."""

    state: JobState
    status: str = ""
    job: JobT | None = None
    request_hash: str | None = None
    #: A running job is looked at before the next poll: after this many seconds, or when this is set.
    sooner: float | None = None
    news: asyncio.Event | None = None


class OwnTicket(Memory):
    """A ticket that a task takes for one job. It is stored before it joins the queue."""

    ticket: dict[str, Any]
    #: A fingerprint of the pool and the size that it was taken for.
    wanted: str
    given_back: bool = False


class JobMemory(Memory):
    model_config = ConfigDict(populate_by_name=True, serialize_by_alias=True)

    generation: int = 0
    name: str = ""
    #: The connection and region that the name lives in, which a clear may change.
    place: dict[str, Any] = Field(default_factory=dict)
    #: The name was seen free, so whatever of ours appears under it belongs to this run of the task.
    reserved: bool = False
    #: When a start that is not safe to repeat was last about to be sent.
    requested_at: datetime | None = None
    #: When the job was first known to exist.
    started_at: datetime | None = None
    #: We have asked for a stop, whether or not the reply came, so an ending from now on may be our doing.
    stop_asked: bool = False
    stop_accepted_at: datetime | None = None
    #: How the task came to this generation, until it has adopted or started the job in this try.
    inherited: Restart | None = None
    #: This try saw the inherited name free, so a job that appears under it with the same request is this try's.
    found_free: bool = False
    #: A fingerprint of the ticket on which the job is recorded.
    recorded_on: str = Field(default="", alias="claimed")
    #: Why the ticket was lost, if this try has asked for a stop because of that.
    ticket_lost: str = ""
    own_ticket: OwnTicket | None = None


class JobNotes(Notes):
    #: The name under which this try has sent a start, whether or not the reply came.
    start_sent: str = ""
    #: The name under which the only start so far was refused, so that no job can be on its way.
    start_refused: str = ""
    #: Where the ticket stands while it waits.
    queued: str = ""
    #: Why the pool says that the ticket is lost. The next renewal would say so again.
    ticket_lost: str = ""
