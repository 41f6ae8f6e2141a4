"""What AIStore says about a job, and the rule that makes an outcome of it."""

from __future__ import annotations

import re
from collections.abc import Iterable
from dataclasses import dataclass, replace
from datetime import datetime
from enum import IntEnum
from typing import Any

from pydantic import BaseModel, Field

from mlfleet.core.identity import Owner, OwnerTags
from mlfleet.core.jobs.goal import JobState
from mlfleet.dsort.spec import bucket_uri

#: Starts every token, so one filter lists all our jobs. The digit is the version of the description's format.
MARKER = "mlfleet1"

_MAX_MESSAGES = 10
_MAX_MESSAGE_LENGTH = 500
_TOLD_TO_STOP = re.compile(r"\[dsort\] \S+ aborted$")


def token(owner: Owner, generation: int) -> str:
    """Name one generation of a task's job. The length is fixed, because the list's filter is unanchored."""
    return f"{MARKER}{owner.key}{generation:06d}"


@dataclass(frozen=True)
class Description:
    """The only field that a job can be found by. Ours is ``<the user's text> <token> <the owner tags as JSON>``."""

    text: str
    token: str = ""
    owner_tags: OwnerTags | None = None

    def __str__(self) -> str:
        if self.owner_tags is None:
            return self.text
        # With no space left in the owner tags, the last two words are ours whatever the user's text holds.
        owner_tags = self.owner_tags.model_dump_json().replace(" ", r"\u0020")
        return f"{self.text} {self.token} {owner_tags}".lstrip()

    @classmethod
    def parse(cls, description: str) -> Description:
        try:
            text, word, owner_tags = f" {description}".rsplit(" ", 2)
            if word.startswith(MARKER):
                return cls(text.strip(), word, OwnerTags.model_validate_json(owner_tags))
        except ValueError:
            pass
        return cls(description)


class Phase(IntEnum):
    STARTING = 0
    EXTRACTING = 1
    SORTING = 2
    WRITING = 3
    FINISHING = 4


class _PhaseInfo(BaseModel):
    running: bool = False
    finished: bool = False
    total_count: int = 0
    extracted_count: int = 0
    extracted_record_count: int = 0
    to_create: int = 0
    created_count: int = 0


class _Metrics(BaseModel):
    local_extraction: _PhaseInfo | None = None
    meta_sorting: _PhaseInfo | None = None
    shard_creation: _PhaseInfo | None = None
    description: str = ""
    errors: list[str] | None = None
    warnings: list[str] | None = None


class JobInfo(BaseModel):
    """One target's report, or one merged entry of the list."""

    id: str
    aborted: bool
    archived: bool
    started_time: datetime | None = None
    shards_read: int = Field(default=0, alias="loc-objs")
    destination: dict[str, Any] = Field(default_factory=dict, alias="dst-bck")
    metrics: _Metrics = Field(default=_Metrics(), alias="Metrics")

    @property
    def phases(self) -> list[_PhaseInfo]:
        metrics = self.metrics
        return [
            each or _PhaseInfo() for each in (metrics.local_extraction, metrics.meta_sorting, metrics.shard_creation)
        ]

    @property
    def phase(self) -> Phase:
        finished = sum(each.finished for each in self.phases)
        return Phase(finished + 1) if finished or self.phases[0].running else Phase.STARTING


@dataclass(frozen=True)
class DsortJob:
    """A job across its targets. Only a read by id gives the counts and errors that an outcome needs."""

    id: str
    description: Description = Description("")
    aborted: bool = False
    archived: bool = False
    started_at: datetime | None = None
    phase: Phase = Phase.STARTING
    output_bucket: str = ""
    input_shards: int = 0
    shards_read: int = 0
    records: int = 0
    shards_planned: int = 0
    shards_written: int = 0
    errors: tuple[str, ...] = ()
    warnings: tuple[str, ...] = ()

    @classmethod
    def of_targets(cls, targets: list[JobInfo]) -> DsortJob:
        extraction, _, creation = zip(*(target.phases for target in targets), strict=True)
        errors = _messages(target.metrics.errors for target in targets)
        starts = [at for target in targets if (at := target.started_time) and at.year > 1]
        return replace(
            cls.of_entry(targets[0]),
            aborted=any(target.aborted for target in targets),
            archived=all(target.archived for target in targets),
            started_at=min(starts, default=None),
            phase=min(target.phase for target in targets),
            # Every target repeats the whole input's size; the other counters are its own share.
            input_shards=max(each.total_count for each in extraction),
            shards_read=sum(each.extracted_count for each in extraction),
            records=sum(each.extracted_record_count for each in extraction),
            shards_planned=sum(each.to_create for each in creation),
            shards_written=sum(each.created_count for each in creation),
            # Targets that were only told to stop would bury the one that knows why.
            errors=tuple(sorted(errors, key=lambda error: bool(_TOLD_TO_STOP.search(error)))[:_MAX_MESSAGES]),
            warnings=tuple(_messages(target.metrics.warnings for target in targets)[:_MAX_MESSAGES]),
        )

    @classmethod
    def of_entry(cls, entry: JobInfo) -> DsortJob:
        """Read an entry of the list. Its metrics are one target's, so their counts are left out."""
        return cls(
            id=entry.id,
            description=Description.parse(entry.metrics.description),
            aborted=entry.aborted,
            archived=entry.archived,
            started_at=at if (at := entry.started_time) and at.year > 1 else None,
            phase=entry.phase,
            output_bucket=bucket_uri(entry.destination),
            input_shards=entry.phases[0].total_count,
            shards_read=entry.shards_read,
        )

    @property
    def request_hash(self) -> str | None:
        return self.description.owner_tags.request_hash if self.description.owner_tags else None

    @property
    def running(self) -> bool:
        # A finished last phase proves nothing: it is also set when the phase exits on an error.
        return not self.aborted and not self.archived

    @property
    def failure(self) -> str | None:
        """Say why a job that has ended is no success."""
        if self.running:
            return None
        if self.aborted:
            return f"was aborted: {'; '.join(self.errors) or 'no target says why'}"
        if self.shards_read != self.input_shards:
            return (
                f"read {self.shards_read} of {self.input_shards} input shards. Check input_format and "
                "input_extension, and set prefetch if the input is in a cloud bucket"
            )
        if not self.shards_written:
            return "wrote no shards. Check that the input shards hold records"
        if self.shards_written != self.shards_planned:
            return f"wrote {self.shards_written} of {self.shards_planned} output shards"
        return None

    @property
    def state(self) -> JobState:
        if self.running:
            return JobState.RUNNING
        return JobState.FAILED if self.failure else JobState.SUCCEEDED

    @property
    def status(self) -> str:
        if not self.running:
            return "aborted" if self.aborted else self.state.value
        number = f" (phase {self.phase} of 3)" if Phase.STARTING < self.phase < Phase.FINISHING else ""
        return self.phase.name.lower() + number

    @property
    def progress(self) -> str:
        if self.phase >= Phase.WRITING and self.shards_planned:
            return f"wrote {self.shards_written} of {self.shards_planned} shards"
        return f"read {self.shards_read} of {self.input_shards} shards"

    def to_result(self) -> dict[str, Any]:
        return {
            "job_id": self.id,
            "input_shards": self.shards_read,
            "output_shards": self.shards_written,
            "records": self.records,
            "output_bucket": self.output_bucket,
            "warnings": list(self.warnings),
        }


def _messages(of_targets: Iterable[list[str] | None]) -> list[str]:
    return list(dict.fromkeys(text[:_MAX_MESSAGE_LENGTH] for texts in of_targets for text in texts or () if text))
