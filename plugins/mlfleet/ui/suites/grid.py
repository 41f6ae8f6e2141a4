"""A suite as one viewer sees it: tests by nights, a year at a glance, and what each owner spent. All pure."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from datetime import date, datetime, timedelta
from itertools import pairwise, zip_longest

from mlfleet.testjobs.history.series import Point
from mlfleet.testjobs.publish.report import Spending
from mlfleet.ui.suites.reader import ABSENT, Suite, SuiteRun

NIGHTS = 30
YEAR = 365
#: The letters of the verdicts that say something of the test.
PASSES, FAILURES = "py", "fr"
_NO_VERDICTS = "icsb"
_RUNS_TO_KNOW_THE_RHYTHM = 5
#: A run is recorded when it ends, under the time at which it began.
_TIME_TO_FINISH = timedelta(hours=12)


@dataclass(frozen=True)
class Row:
    name: str
    owner: str
    quarantine: bool
    #: One letter a night.
    codes: str
    #: Whether its level was accepted after its last run.
    accepted: bool = False

    @property
    def last(self) -> str:
        """Its last verdict. A run that gave none does not end a failure."""
        judged = self.codes.rstrip(ABSENT + _NO_VERDICTS)[-1:]
        return judged if judged and judged in FAILURES else self.codes.rstrip(ABSENT)[-1:]

    @property
    def judged(self) -> int:
        return sum(map(self.codes.count, PASSES + FAILURES))

    @property
    def clean(self) -> int:
        return self.codes.count("p")

    @property
    def urgency(self) -> tuple[bool, bool, bool, float, str]:
        failing, unjudged = self.last in FAILURES, self.last not in PASSES
        return self.quarantine, not failing, not unjudged, self.clean / (self.judged or 1), self.name


@dataclass
class Bill:
    owner: str
    total: Spending = field(default_factory=Spending)
    #: The part that went on runs which feed no baseline, such as those of pull requests.
    unrecorded: Spending = field(default_factory=Spending)
    hours_by_type: defaultdict[str, float] = field(default_factory=lambda: defaultdict(float))


@dataclass(frozen=True)
class Column:
    """One night of the year, as shares of the tests that ran."""

    night: date
    failed: float
    unjudged: float


class Grid:
    """The ``NIGHTS`` nights up to ``until``. A night is a day in UTC, and shows each test's last verdict that day."""

    def __init__(self, suite: Suite, sees: Callable[[str], bool], until: date) -> None:
        self.suite = suite
        self.runs = [run for run in suite.runs if sees(run.report.dag_id)]
        self.nights = [until - timedelta(days=back) for back in reversed(range(NIGHTS))]
        self.shown = [run for run in self.runs if self.nights[0] <= run.night <= until]
        self._unrecorded = [
            run for run in suite.unrecorded if self.nights[0] <= run.night <= until and sees(run.report.dag_id)
        ]
        self._codes: dict[date, str] = {}
        for run in self.runs:
            earlier = self._codes.get(run.night)
            self._codes[run.night] = _overlaid(earlier, run.codes) if earlier else run.codes

    def rows(self) -> list[Row]:
        """Return the tests that ran in these nights, those that need a look first."""
        columns = (self._codes.get(night, "").ljust(len(self.suite.rows)) for night in self.nights)
        latest = self.suite.latest
        accepted = {
            each.name
            for each in self.suite.acceptances
            if each.name in latest
            and latest[each.name].at < each.started_at
            and each.started_at.date() <= self.nights[-1]
        }
        rows = [
            Row(name, latest[name].owner, latest[name].quarantine, "".join(codes), name in accepted)
            for name, codes in zip(self.suite.rows, zip(*columns, strict=True), strict=True)
        ]
        return sorted((row for row in rows if row.last), key=lambda row: row.urgency)

    def acceptances(self, test: str) -> list[Point]:
        """Return those of these nights, the newest first."""
        own = [each for each in self.suite.acceptances if each.name == test]
        return [each for each in reversed(own) if self.nights[0] <= each.started_at.date() <= self.nights[-1]]

    def year(self, today: date) -> list[Column]:
        columns = []
        for night, codes in self._codes.items():
            if 0 <= (today - night).days < YEAR and (ran := len(codes) - codes.count(ABSENT)):
                failed, passed = (sum(map(codes.count, letters)) for letters in (FAILURES, PASSES))
                columns.append(Column(night, failed / ran, (ran - failed - passed) / ran))
        return columns

    def bills(self) -> list[Bill]:
        bills: dict[str, Bill] = {}
        for runs in (self.shown, self._unrecorded):
            for (owner, instance_type), spent in (each for run in runs for each in run.spent.items()):
                bill = bills.get(owner) or bills.setdefault(owner, Bill(owner))
                bill.total.add(spent)
                bill.hours_by_type[instance_type] += spent.hours
                if runs is self._unrecorded:
                    bill.unrecorded.add(spent)
        return sorted(bills.values(), key=lambda bill: (-bill.total.money, -bill.total.hours, bill.owner))


def is_overdue(runs: Sequence[SuiteRun], now: datetime) -> bool:
    """Say whether a run has been missed, going by the rhythm of the last nights, such as daily or on weekdays."""
    starts = list({run.night: run.started_at for run in reversed(runs)}.values())[:15]
    if len(starts) < _RUNS_TO_KNOW_THE_RHYTHM:
        return False
    # Not the longest gap: one missed night must not excuse the next.
    usual = sorted(later - earlier for later, earlier in pairwise(starts))[-2]
    return now - runs[-1].started_at > usual + _TIME_TO_FINISH


def _overlaid(earlier: str, later: str) -> str:
    return "".join(
        old if new == ABSENT or (new in _NO_VERDICTS and old in PASSES + FAILURES) else new
        for old, new in zip_longest(earlier, later, fillvalue=ABSENT)
    )
