"""Why Slurm did not take a submission, and for how long it is worth sending again. Pure."""

from __future__ import annotations

import re
from datetime import datetime, timedelta
from typing import Self

from mlfleet.core.errors import FleetError, NoCapacity, TryAgain, WrongRequest
from mlfleet.core.frozen import Frozen
from mlfleet.slurm.controller import Refused, replies
from mlfleet.slurm.jobs.status import Cause

#: Slurm's own verdicts that pass by themselves: a closed partition, a full queue, a controller whose disk is full.
_NOT_NOW = re.compile(
    r"partition not available|submissions disabled|temporarily unavailable|I/O error writing", re.IGNORECASE
)
_SUBMIT_LIMIT = re.compile(r"(Max|Grp)Submit")
_LIMIT_NAME = re.compile(r"\b(QOS|Assoc)[A-Z]\w+")
_POLICY = "violates accounting/QOS policy"
#: All that Slurm says when a submit plugin returns ``slurm.ERROR``. A few of its own faults read the same.
UNSPECIFIED = "Unspecified error"
_DENIED = "permission denied"

#: slurmrestd does not name the limit. One on the number of jobs passes, and one on a job's size never does.
_UNNAMED_LIMIT_SECONDS = 1800.0
_UNEXPLAINED_SECONDS = 15.0
_MAX_PAUSE_SECONDS = 300.0


class NotNow(Refused):
    """Slurm made no job, and may take the same one later.

    :param patience: for how many seconds that is worth trying; None for as long as the task waits.
    :param cause: what the task fails with afterwards.
    """

    def __init__(self, message: str, patience: float | None = None, cause: Cause = Cause.CAPACITY) -> None:
        super().__init__(message)
        self.patience, self.cause = patience, cause


def submission_error(verdict: str, remarks: str, where: str) -> FleetError:
    """Sort a refusal by Slurm's ``verdict``. ``remarks`` are a site's own words, and may hold any phrase."""
    message = f"{where}: {replies.one_line('; '.join(filter(None, (remarks.strip(), verdict))))}"
    if _NOT_NOW.search(verdict) or _SUBMIT_LIMIT.search(f"{remarks} {verdict}"):
        return NotNow(message)
    if _POLICY in verdict and not _LIMIT_NAME.search(f"{remarks} {verdict}"):
        return NotNow(message, _UNNAMED_LIMIT_SECONDS)
    if UNSPECIFIED in verdict and not remarks.strip():
        hint = "which is how a site's submit plugin refuses a job. Only sbatch shows its reason, if it gives one"
        return NotNow(f"{message}, {hint}", _UNEXPLAINED_SECONDS, Cause.REQUEST)
    if UNSPECIFIED in verdict or _DENIED in verdict:
        return Refused(message)
    error = replies.error_for(verdict, where)
    return type(error)(message) if isinstance(error, Refused | TryAgain) else error


def refused_job(text: str) -> WrongRequest:
    return WrongRequest(f"Slurm refused the job: {text}", details={"cause": Cause.REQUEST.value})


class TurnedAway(Frozen):
    """A submission that Slurm has not taken so far."""

    since: datetime
    text: str
    cause: Cause
    resend_at: datetime
    give_up_at: datetime | None = None

    @classmethod
    def after(cls, error: NotNow, before: Self | None, now: datetime, *, pause: float, limit: float | None) -> Self:
        """Pause for as long as has been waited, so that the pauses double. ``limit`` is the task's own bound."""
        since = before.since if before else now
        pause = min(max(pause, (now - since).total_seconds()), _MAX_PAUSE_SECONDS)
        patience = limit or error.patience if error.cause is Cause.CAPACITY else error.patience
        return cls(
            since=since,
            text=str(error),
            cause=error.cause,
            resend_at=now + timedelta(seconds=pause),
            give_up_at=since + timedelta(seconds=patience) if patience else None,
        )

    def error(self, now: datetime) -> FleetError:
        if self.cause is Cause.REQUEST:
            return refused_job(self.text)
        message = f"Slurm did not take the job within {(now - self.since).total_seconds():.0f} s: {self.text}"
        return NoCapacity(message, details={"cause": self.cause.value})
