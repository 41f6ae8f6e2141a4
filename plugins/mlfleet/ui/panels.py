"""The page's own sections, as one viewer is shown them. A system's section is in its ``panel.py``."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import TYPE_CHECKING

from mlfleet.core.registry.panels import Part, parts
from mlfleet.core.registry.systems import LiveJob
from mlfleet.ui.cache import CachedRead
from mlfleet.ui.viewer import Viewer

if TYPE_CHECKING:
    from mlfleet.ui.records import RunReport


@dataclass(frozen=True)
class JobRow:
    job: LiveJob
    where: str
    #: The job may have ended since, so its age stops here.
    read_at: datetime

    @property
    def seconds(self) -> float | None:
        return max((self.read_at - self.job.started_at).total_seconds(), 0) if self.job.started_at else None

    @property
    def instance_hours(self) -> float | None:
        return None if self.seconds is None or self.job.instances is None else self.job.instances * self.seconds / 3600


def job_rows(readings: Sequence[CachedRead], viewer: Viewer) -> list[JobRow]:
    rows = [
        JobRow(job, reading.label, reading.at)
        for reading in readings
        if reading.at
        for job in reading.value or ()
        if viewer.sees(job.owner_tags.owner)
    ]
    return sorted(rows, key=lambda row: -(row.seconds or 0))


def verdict_bar(report: RunReport) -> list[Part]:
    names = (
        "passed" if test.verdict == "passed" else "failed" if test.fails_the_run else "in quarantine"
        for test in report.tests
    )
    return parts(((name, 1) for name in names), {"passed": "good", "in quarantine": "warn", "failed": "bad"})
