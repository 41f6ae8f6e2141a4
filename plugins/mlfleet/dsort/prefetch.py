"""Decide about the prefetch that copies cloud input into the cluster before a dSort job starts.

A prefetch carries no description, so one whose id was lost cannot be told from anyone else's. It is waited out and
never aborted. The prefetch that follows it skips what has been copied, and so shows that the input is whole.
"""

from __future__ import annotations

from dataclasses import dataclass
from datetime import datetime, timedelta
from enum import Enum, auto
from typing import Any

from pydantic import AliasPath, BaseModel, Field

from mlfleet.core.errors import WorkFailed
from mlfleet.core.frozen import Frozen
from mlfleet.core.reconcile.goal import Terms
from mlfleet.core.reconcile.steps import Act, Fail, Wait


class PrefetchShare(BaseModel):
    """One target's part of a prefetch."""

    ended_at: datetime = Field(alias="end-time")
    aborted: bool
    abort_error: str = Field("", alias="abort-err")
    error: str = Field("", alias="err")
    objects: int = Field(0, validation_alias=AliasPath("stats", "loc-objs"))

    @property
    def running(self) -> bool:
        return self.ended_at.year == 1

    @property
    def failure(self) -> str:
        return self.error or self.abort_error or ("it was aborted" if self.aborted else "")


class Prefetch(Frozen):
    """What a task remembers of its prefetch. It is stored before the start is sent."""

    bucket: dict[str, Any]
    request_hash: str
    requested_at: datetime
    #: The try that started or adopted it, and so has to report its failure.
    try_number: int
    id: str = ""
    done: bool = False


class PrefetchAction(Enum):
    START = auto()
    ABORT = auto()


@dataclass(frozen=True)
class Keep:
    """Remember this in place of the present record."""

    reason: str
    prefetch: Prefetch | None


def decide_prefetch(
    prefetch: Prefetch,
    shares: list[PrefetchShare],
    *,
    wanted: bool,
    terms: Terms,
    settle_time: timedelta,
    now: datetime,
) -> Wait | Act | Fail | Keep:
    """Take an unfinished prefetch a step on. ``wanted`` is false once the request no longer calls for it."""
    running, label = any(share.running for share in shares), f"prefetch {prefetch.id}"
    if not prefetch.id:
        if (running or now < prefetch.requested_at + settle_time) and not terms.overdue(now):
            return Wait("Waiting out a prefetch whose start got no reply", seconds=None if running else 2)
        return Keep("No longer waiting for the prefetch whose start got no reply", None)
    if terms.overdue(now) or not wanted:
        why = "the deadline has passed" if wanted else "the request has changed"
        return (
            Act(f"Aborting {label}: {why}", PrefetchAction.ABORT) if running else Keep(f"The {label} has ended", None)
        )
    if prefetch.try_number != terms.try_number:
        if running:
            return Keep(f"Adopted {label}", prefetch.but(try_number=terms.try_number))
        return Keep(f"The earlier {label} has ended; a new one copies whatever it left", None)
    if running:
        return Wait(f"The {label} is copying the input into the cluster")
    failures = [share.failure for share in shares if share.failure] if shares else ["the cluster has forgotten it"]
    if failures:
        return Fail(WorkFailed(f"The {label} failed: {failures[0][:500]}"))
    copied = sum(share.objects for share in shares)
    return Keep(f"The {label} copied {copied} shards", prefetch.but(done=True))
