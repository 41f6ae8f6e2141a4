"""What a sweep found and did. The latest is kept as JSON in an Airflow Variable, for the Fleet page."""

from __future__ import annotations

from collections import Counter
from datetime import datetime, timedelta
from enum import StrEnum, auto

from pydantic import BaseModel, Field

from mlfleet.core.identity import Owner

REPORT_VARIABLE = "mlfleet_janitor_report"
TICKET = "ticket"
_LISTED_FOR = timedelta(days=1)
_MAX_CARRIED_OVER = 200


class Outcome(StrEnum):
    """In the order in which a report lists them."""

    FAILED = auto()
    ENDED = auto()
    WOULD_END = auto()
    #: Its task's state could not be read.
    UNKNOWN = auto()
    OVER_CAP = auto()
    IN_GRACE = auto()
    #: A ticket whose job is still live.
    HELD = auto()
    #: The last look, just before ending it, found no cause to.
    SPARED = auto()
    #: It has this deployment's name, and another Airflow made it or may have.
    NOT_OURS = auto()
    # A finished report holds neither of these.
    DUE = auto()
    STOPPING = auto()

    @property
    def pending(self) -> bool:
        return self in (Outcome.DUE, Outcome.STOPPING)


class SweepFinding(BaseModel):
    #: ``ticket``, or a kind of job such as ``training_job``.
    kind: str
    #: The kind as it is written for people. The first release stored none.
    noun: str = ""
    name: str
    where: str
    owner: Owner
    outcome: Outcome
    reason: str
    #: When its sweep began, once it has been carried over to a later report.
    at: datetime | None = None

    @property
    def label(self) -> str:
        return f"{self.noun or self.kind.replace('_', ' ')} {self.name}"


class SweepReport(BaseModel):
    at: datetime
    deployment: str
    installation: str = ""
    #: The janitor's own task.
    by: Owner
    dry_run: bool
    #: The sweep was a dry run because its Airflow had neither a name nor an identity.
    report_only: bool = False
    #: How many live jobs and tickets of this Airflow were looked at.
    checked: int = 0
    findings: list[SweepFinding] = Field(default_factory=list)
    #: What earlier sweeps ended within a day, the latest first.
    ended_earlier: list[SweepFinding] = Field(default_factory=list)
    #: How many records of finished tickets were deleted, or would be.
    expired: int = 0
    #: What the granting passes changed, or would.
    upkeep: list[str] = Field(default_factory=list)
    #: Any of these fails the task.
    problems: list[str] = Field(default_factory=list)

    def carry_over(self, last: SweepReport) -> None:
        ended = [each.model_copy(update={"at": last.at}) for each in last.findings if each.outcome is Outcome.ENDED]
        # This very sweep may have stored its report once, and lost the reply.
        recent = [each for each in ended + last.ended_earlier if each.at and self.at - _LISTED_FOR < each.at != self.at]
        self.ended_earlier = recent[:_MAX_CARRIED_OVER]

    @property
    def summary(self) -> str:
        counts = Counter(finding.outcome for finding in self.findings)
        parts = ", ".join(f"{counts[each]} {each.replace('_', ' ')}" for each in Outcome if counts[each])
        return f"Checked {self.checked} jobs and tickets: {parts or 'none is abandoned'}"
