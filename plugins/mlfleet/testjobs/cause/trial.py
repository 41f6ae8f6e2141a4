"""Say whether a variant of a test is as bad as tonight's, and ask for a job where that is open. All of it is pure."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from statistics import median

from mlfleet.testjobs.cause.jobs import fail_alike, is_lost, value_of
from mlfleet.testjobs.cause.model import LAST_GOOD, MAIN
from mlfleet.testjobs.history.series import Series
from mlfleet.testjobs.model import Order, Outcome, Purpose, Result, Verdict

#: The most that naming a cause adds to a test's jobs, and the most for one variant.
MOST_JOBS, _MOST_FOR_ONE = 8, 4
#: Logarithms of the odds that a variant is good, which add up over its jobs. One clearly good job settles a variant.
#: A bad job may have met a slow host, so it takes two.
_SETTLED, _ONE_GOOD_JOB, _ONE_BAD_JOB = 4.0, 4.5, -3.0
#: For a test that has failed by chance before, it takes three failures.
_ONE_FLAKY_FAILURE = -1.5
_WHY = {
    "": "to see whether it fails again",
    LAST_GOOD: "the last good run's image, script and variables",
    MAIN: "the matrix without this run's changes",
}


class JobWanted(Exception):
    """Ends a diagnosis that needs another job. The diagnosis is made again from the start once that job has run."""

    def __init__(self, order: Order) -> None:
        self.order = order


@dataclass(frozen=True)
class Fall:
    metric: str
    good: float
    bad: float
    deviation: float

    @property
    def noise(self) -> float:
        """Builds differ a little even where jobs do not."""
        return max(self.deviation, abs(self.bad - self.good) / 10) or 1

    @property
    def clarity(self) -> float:
        return abs(self.bad - self.good) / self.noise

    def odds_of_good(self, job: Result) -> float:
        """Return the logarithm of the odds that the job is a good build's, or 0 if it gave no value."""
        if (value := value_of(job, self.metric)) is None:
            return 0
        odds = (self.good - self.bad) / self.noise * (value - (self.good + self.bad) / 2) / self.noise
        return max(min(odds, _ONE_GOOD_JOB), _ONE_BAD_JOB)


@dataclass(frozen=True)
class Trial:
    """The jobs of one test. A variant is named as in ``Order``, where "" is tonight's own build."""

    result: Result
    outcomes: Sequence[Outcome]
    #: None if the test failed.
    fall: Fall | None
    series: Series = field(default_factory=Series)

    @property
    def first_nodes(self) -> list[str]:
        return next((each.nodes for each in self._own if self._odds(each) < 0), [])

    def is_bad(self, variant: str, nodes: Sequence[str] = (), also: Sequence[Result] = ()) -> bool | None:
        """Return None if its jobs cannot tell, or raise ``JobWanted``.

        :param nodes: where its jobs run. With none, they stay off tonight's.
        :param also: other jobs that count as its own.
        """
        asked = self._asked(variant)
        jobs = [*also, *(self._own if not (variant or self.fall) else ()), *self.jobs(variant)]
        odds = [self._odds(each) for each in jobs]
        if not self.fall and jobs and max(odds) > 0 > min(odds):
            return None
        if abs(sum(odds)) >= _SETTLED:
            return sum(odds) < 0
        spent = sum(not each.order.is_for_the_verdict for each in self.outcomes)
        lost = sum(map(is_lost, asked))
        broken = any(not is_lost(each) and not self._is_usable(each.result) for each in asked)
        if broken or lost > 1 or len(asked) >= _MOST_FOR_ONE or spent >= MOST_JOBS:
            return None
        raise JobWanted(
            Order(
                purpose=Purpose.CONTROL,
                variant=variant,
                why="on the slow job's nodes" if also else _WHY.get(variant, f"with the last good run's {variant}"),
                instance_type=self.result.instance_type,
                nodes=tuple(nodes),
                avoid=() if nodes else tuple(tuple(each.nodes) for each in self._own if each.nodes),
                relaunches=lost,
            )
        )

    def is_as_bad(self, variant: str) -> bool:
        """Say whether a bad variant accounts for all of tonight's fall."""
        if not (fall := self.fall):
            return True
        left = (fall.bad - median(self._values(variant))) / (fall.bad - fall.good)
        return left * fall.clarity <= 3

    def nodes_to_blame(self) -> list[str]:
        """Return the nodes that all bad jobs had and no good one. A failure is first tried on others."""
        if self.first_nodes and not self.fall:
            self.is_bad("")
        jobs = [*self._own, *self.jobs(""), *self.jobs(LAST_GOOD)]
        return [
            node for node in self.first_nodes if all((node in each.nodes) == (self._odds(each) < 0) for each in jobs)
        ]

    def jobs(self, variant: str) -> list[Result]:
        return [each.result for each in self._asked(variant) if self._is_usable(each.result)]

    def said(self, variant: str) -> str:
        """Return what its jobs did, as the rest of a sentence."""
        if not (jobs := self.jobs(variant)):
            last = [each.result for each in self._asked(variant)][-1:]
            return "gave no answer" + "".join(f" ({each.verdict}: {each.reason[:200]})" for each in last)
        if self.fall:
            values = ", ".join(f"{value:.6g}" for value in self._values(variant))
            return f"gave {values} for {self.fall.metric}, against a baseline of {self.fall.good:.6g}"
        passes = sum(each.verdict is Verdict.PASSED for each in jobs)
        if 0 < passes < len(jobs):
            return f"passed {passes} of {len(jobs)} times"
        return "passed" if passes else "failed in the same way"

    @property
    def _own(self) -> list[Result]:
        return [each.result for each in self.outcomes if each.order.is_for_the_verdict and self._is_usable(each.result)]

    def _asked(self, variant: str) -> list[Outcome]:
        return [
            each for each in self.outcomes if (each.order.purpose, each.order.variant) == (Purpose.CONTROL, variant)
        ]

    def _values(self, variant: str) -> list[float]:
        values = (value_of(each, self.fall.metric) for each in self.jobs(variant)) if self.fall else ()
        return [value for value in values if value is not None]

    def _is_usable(self, job: Result) -> bool:
        if self.fall:
            return value_of(job, self.fall.metric) is not None
        return job.verdict is Verdict.PASSED or fail_alike(job, self.result)

    def _odds(self, job: Result) -> float:
        if self.fall:
            return self.fall.odds_of_good(job)
        if job.verdict is Verdict.PASSED:
            return _ONE_GOOD_JOB
        clean, runs = self.series.pass_rate
        return _ONE_FLAKY_FAILURE if clean < 0.95 * runs else _ONE_BAD_JOB
