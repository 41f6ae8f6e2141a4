"""Read each matrix's history into memory. A record is fetched once, and kept in a small fraction of its size."""

from __future__ import annotations

import math
from array import array
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from datetime import UTC, date, datetime
from functools import partial
from pathlib import Path
from typing import NamedTuple

from mlfleet.core.airflow import settings
from mlfleet.core.aws.account import Aws
from mlfleet.core.clients.pacing import in_batches
from mlfleet.core.clients.shared import shared
from mlfleet.core.errors import WrongRequest
from mlfleet.core.identity import Owner, fingerprint
from mlfleet.testjobs.history.records import ResultRecord, RunRecord
from mlfleet.testjobs.history.series import Point, points_of
from mlfleet.testjobs.history.store import CALLS_AT_ONCE, History, ListedRecord
from mlfleet.testjobs.matrix.catalogue import matrices
from mlfleet.testjobs.model import Verdict
from mlfleet.testjobs.publish.report import Spending
from mlfleet.ui.cache import Feed
from mlfleet.ui.feeds import failing_read

#: Of the runs that feed the baselines, and again of those that do not.
MOST_RUNS = 1000
ABSENT = " "
_NUMBERS_PER_METRIC = 3
_CODES = {
    Verdict.PASSED: "p",
    Verdict.TEST_FAILED: "f",
    Verdict.REGRESSED: "r",
    Verdict.INFRASTRUCTURE_FAILED: "i",
    Verdict.NO_CAPACITY: "c",
    Verdict.STOPPED: "s",
    Verdict.BLOCKED: "b",
}
#: What each letter of a run's ``codes`` stands for.
WORDS = {code: str(verdict) for verdict, code in _CODES.items()} | {"y": "passed on retry"}


class MetricKey(NamedTuple):
    test: str
    machines: str
    metric: str
    #: A digest of the test's definition and of how the metric is read. Empty if the record has neither.
    definition: str


@dataclass(frozen=True)
class SuiteRun:
    report: Owner
    started_at: datetime
    simulated: bool
    #: By owner and instance type. It is all that is kept of a run that feeds no baseline.
    spent: Mapping[tuple[str, str], Spending]
    report_uri: str | None = None
    #: One letter for each of the suite's ``rows``: a key of ``WORDS``, or ``ABSENT``.
    codes: str = ""
    reasons: Mapping[str, str] = field(default_factory=dict)
    #: A value, its baseline and its margin for each of the suite's ``metrics``; NaN where there is none.
    numbers: Sequence[float] = ()
    #: The pair of images that each test fell between.
    falls: Mapping[str, str] = field(default_factory=dict)

    @property
    def night(self) -> date:
        return self.started_at.date()

    def code(self, row: int) -> str:
        return self.codes[row : row + 1] or ABSENT

    def metric(self, place: int) -> tuple[float, float, float] | None:
        start = place * _NUMBERS_PER_METRIC
        if start >= len(self.numbers) or math.isnan(self.numbers[start]):
            return None
        return self.numbers[start], self.numbers[start + 1], self.numbers[start + 2]


@dataclass(frozen=True)
class Latest:
    """What the newest record of a test says of it."""

    at: datetime
    owner: str
    quarantine: bool


@dataclass(frozen=True)
class Suite:
    """One history. Runs are the oldest first."""

    runs: Sequence[SuiteRun]
    unrecorded: Sequence[SuiteRun]
    rows: Mapping[str, int]
    metrics: Mapping[MetricKey, int]
    latest: Mapping[str, Latest]
    skipped: Sequence[str]
    #: What ``mlfleet history accept`` did: each has the new baselines of one series.
    acceptances: Sequence[Point]


class SuiteReader:
    """Keeps what it has fetched, also through a read that fails or runs out of time."""

    def __init__(self, history: History) -> None:
        self._history = history
        #: A run, why its record is unusable, or its acceptances.
        self._known: dict[ListedRecord, SuiteRun | str | list[Point]] = {}
        self._rows: dict[str, int] = {}
        self._metrics: dict[MetricKey, int] = {}
        self._latest: dict[str, Latest] = {}
        #: Each search's ETag and answer, by its fall.
        self._culprits: dict[str, tuple[str, str]] = {}

    async def read(self) -> Suite:
        listings = [await self._history.list_records(MOST_RUNS, recorded=recorded) for recorded in (True, False)]
        listed = [*listings[0], *listings[1]]
        new = [each for each in listed if each not in self._known]
        async for each, record in in_batches(self._history.read_record, new, CALLS_AT_ONCE):
            self._known[each] = self._kept(record)
        self._known = {each: self._known[each] for each in listed}
        runs, unrecorded = (
            [run for each in reversed(listing) if isinstance(run := self._known[each], SuiteRun)]
            for listing in listings
        )
        runs = await self._with_culprits(runs)
        skipped = [why for why in self._known.values() if isinstance(why, str)]
        accepted = [one for each in reversed(self._known.values()) if isinstance(each, list) for one in each]
        return Suite(runs, unrecorded, dict(self._rows), dict(self._metrics), dict(self._latest), skipped, accepted)

    async def _with_culprits(self, runs: list[SuiteRun]) -> list[SuiteRun]:
        """A search ends after the run that began it, so its answer is not in that run's record."""
        listed = await self._history.list_culprits() if any(run.falls for run in runs) else {}
        for fall in listed.keys() & {fall for run in runs for fall in run.falls.values()}:
            if self._culprits.get(fall, ("",))[0] != listed[fall] and (found := await self._history.culprit(fall)):
                self._culprits[fall] = listed[fall], found.sentence

        def told(run: SuiteRun) -> SuiteRun:
            known = {name: self._culprits[fall][1] for name, fall in run.falls.items() if fall in self._culprits}
            reasons = {name: f"{said} {run.reasons[name]}" for name, said in known.items()}
            return replace(run, reasons={**run.reasons, **reasons}) if known else run

        return list(map(told, runs))

    def _kept(self, record: RunRecord | str) -> SuiteRun | str | list[Point]:
        if isinstance(record, str):
            return record
        return self._packed(record) if record.kind == "run" else points_of(record, record.file_name)

    def _packed(self, record: RunRecord) -> SuiteRun:
        report = Owner(
            **record.model_dump(include={"deployment", "installation", "dag_id", "run_id"}), task_id="report"
        )
        started_at = record.started_at.astimezone(UTC)
        run = partial(SuiteRun, report, started_at, record.simulated, _spent(record.tests), record.report_uri)
        if not record.recorded:
            return run()
        codes, numbers = {}, {}
        for test in record.tests:
            code = "y" if test.passed_on_retry else _CODES[test.verdict] if test.verdict else ABSENT
            codes[self._rows.setdefault(test.name, len(self._rows))] = code
            if test.name not in self._latest or self._latest[test.name].at <= record.started_at:
                self._latest[test.name] = Latest(record.started_at, test.owner, test.quarantine)
            for each in test.metrics:
                definition = fingerprint([test.definition, each.how_read]) if test.definition else ""
                key = MetricKey(test.name, test.series.machines, each.name, definition)
                place = self._metrics.setdefault(key, len(self._metrics))
                numbers[place] = (each.value, each.baseline, each.margin)
        empty = (None,) * _NUMBERS_PER_METRIC
        flat = (number for place in range(len(self._metrics)) for number in numbers.get(place, empty))
        return run(
            "".join(codes.get(row, ABSENT) for row in range(len(self._rows))),
            {test.name: _reason(test) for test in record.tests if test.verdict is not Verdict.PASSED or test.diagnosis},
            array("d", (math.nan if number is None else number for number in flat)),
            {test.name: test.diagnosis.fall for test in record.tests if test.diagnosis and test.diagnosis.fall},
        )


def _reason(test: ResultRecord) -> str:
    cause = test.diagnosis.sentence if test.diagnosis and test.diagnosis.evidence else ""
    return ". ".join(filter(None, [test.reason.rstrip(".") if cause else test.reason, cause]))


def _spent(tests: Sequence[ResultRecord]) -> dict[tuple[str, str], Spending]:
    spent: dict[tuple[str, str], Spending] = {}
    for test in tests:
        hours = test.instance_hours
        own = Spending(test.cost or 0, hours or 0, unpriced=test.cost is None and hours != 0, untimed=hours is None)
        spent.setdefault((test.owner, test.instance_type or test.runs_on), Spending()).add(own)
    return spent


def feeds() -> list[Feed]:
    """Return a feed for each ``artifacts`` folder, named for the first matrix that writes there."""
    found: dict[str, Feed] = {}
    for name, matrix in sorted(matrices(settings.include_folder()).items(), key=lambda each: _order(each[0])):
        if isinstance(matrix, WrongRequest):
            found[name] = Feed("suites", name, partial(failing_read, str(matrix)))
        else:
            found.setdefault(matrix.artifacts.rstrip("/"), Feed("suites", name, partial(_read, matrix.artifacts)))
    return list(found.values())


def _order(name: str) -> tuple[bool, str]:
    return Path(name).stem != "training_tests", name


async def _read(artifacts: str) -> Suite:
    return await shared(("suite", artifacts), lambda: SuiteReader(History(Aws(), artifacts))).read()
