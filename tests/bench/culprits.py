"""The search for a culprit beside plain bisection and a median of three, and the comparison of two sides.

Every trial is seeded, so the rates do not depend on load. ``python -m tests.bench.culprits 200`` runs fewer trials.
"""

import random
import sys
from collections import Counter
from dataclasses import dataclass
from statistics import median

from mlfleet.testjobs.cause.bisect import next_probes
from mlfleet.testjobs.cause.difference import Standing, difference
from mlfleet.testjobs.cause.model import Blame, Search
from mlfleet.testjobs.matrix.fields import Threshold
from mlfleet.testjobs.model import Expectation, MetricReading, Outcome, Result
from tests.bench._setup import table

NOISE, SLOW_SHARE, SLOWDOWN, BROKEN_SHARE = 0.02, 0.03, 0.2, 0.05
BUDGET = 100
TEST = Expectation(name="one", thresholds={"speed": Threshold(better="higher")})


def job(chance, level):
    value = chance.gauss(level, NOISE * 100)
    return value * (1 - SLOWDOWN) if chance.random() < SLOW_SHARE else value


@dataclass(frozen=True)
class Case:
    title: str
    images: int = 64
    step: float = 0.1
    #: "step", "machines" or "slope".
    shape: str = "step"
    #: For pass and fail, how often good and bad images fail.
    rates: tuple[float, float] | None = None


CASES = (
    Case("64 images, a 10% step"),
    Case("64 images, a 5% step", step=0.05),
    Case("64 images, a 20% step, like a slow host", step=0.2),
    Case("256 images, a 10% step", images=256),
    Case("256 images, a 5% step", images=256, step=0.05),
    Case("64 images; good ones never fail, bad ones always", rates=(0, 1)),
    Case("64 images; good ones fail 10% of the time, bad ones always", rates=(0.1, 1)),
    Case("64 images; good ones never fail, bad ones 30% of the time", rates=(0, 0.3)),
    Case("The machines got 10% slower", shape="machines"),
    Case("An even slope of 10%", shape="slope"),
)


class Trial:
    """Image 0 was good, and ``case.images`` images follow it."""

    def __init__(self, case, seed):
        self.case, self._chance = case, random.Random(f"{case.title} {seed}")
        self.culprit = self._chance.randint(1, case.images)
        self.broken = {image for image in range(1, case.images) if self._chance.random() < BROKEN_SHARE}
        self.jobs = self.rounds = 0
        self.good = [self._value(0) for _ in range(30)]
        self.bad = [1] if case.rates else [self._value(1) for _ in range(3)]

    def _value(self, badness):
        if self.case.rates:
            return float(self._chance.random() < self.case.rates[badness])
        return job(self._chance, 100 * (1 - self.case.step * badness))

    def run(self, image):
        self.jobs += 1
        badness = {"step": image >= self.culprit, "machines": 1, "slope": image / self.case.images}[self.case.shape]
        return None if image in self.broken else self._value(badness)

    def score(self, answer):
        """``answer`` is the last good and the first bad image, the name of a shape, or None."""
        if not isinstance(answer, tuple):
            return "right" if answer == self.case.shape else "nobody"
        return "right" if self.case.shape == "step" and answer[0] < self.culprit <= answer[1] else "wrong"


def outcome(order, value, rates):
    """A broken image never starts its script."""
    failed = value is None or bool(rates and value)
    readings = [] if failed else [MetricReading(name="speed", value=value)]
    facts = {"completed": not failed, "readings": readings, "hosts": [] if value is None else ["host"]}
    return Outcome(
        order=order, result=Result(test=TEST, verdict="test failed" if failed else "passed", reason="", **facts)
    )


def ours(trial, at_once=1):
    if not (rates := trial.case.rates) and median(trial.good) <= median(trial.bad):
        return None
    builds, outcomes = [str(image) for image in range(trial.case.images + 1)], []
    search = Search(builds=builds, max_jobs=BUDGET, metric="" if rates else "speed", good=trial.good, bad=trial.bad)
    while isinstance(step := next_probes(TEST, search, outcomes, at_once), list):
        trial.rounds += 1
        outcomes += [outcome(order, trial.run(int(order.variant)), rates) for order in step]
    if step.first_bad:
        return int(step.last_good), int(step.first_bad)
    return {Blame.SLOPE: "slope", Blame.NOT_THE_IMAGE: "machines"}.get(step.answer)


def bisection(trial, repeats):
    left, halfway = list(range(trial.case.images + 1)), (median(trial.good) + median(trial.bad)) / 2
    while len(left) > 2:
        middle, trial.rounds = len(left) // 2, trial.rounds + 1
        if (first := trial.run(left[middle])) is None:
            del left[middle]
            continue
        values = [first, *(trial.run(left[middle]) for _ in range(repeats - 1))]
        # For pass and fail it is told the better rule: any pass is good, or any failure is bad.
        is_bad = (all if trial.case.rates[0] else any)(values) if trial.case.rates else median(values) < halfway
        left = left[: middle + 1] if is_bad else left[middle:]
    return tuple(left)


METHODS = {
    "Plain bisection": lambda trial: bisection(trial, 1),
    "Median of three": lambda trial: bisection(trial, 3),
    "mlfleet": ours,
    "mlfleet, four at once": lambda trial: ours(trial, 4),
}


def search_rates(case, method, trials):
    """Return the shares of right and of wrong answers, and the mean numbers of jobs and of rounds."""
    played = [Trial(case, seed) for seed in range(trials)]
    scores = Counter(trial.score(METHODS[method](trial)) for trial in played)
    jobs, rounds = sum(trial.jobs for trial in played), sum(trial.rounds for trial in played)
    return scores["right"] / trials, scores["wrong"] / trials, jobs / trials, rounds / trials


def comparison_rates(loss, tolerance, budget, trials):
    """Return the share of each standing, the mean number of jobs, and how often the interval held the truth."""
    threshold, standings, jobs, held = Threshold(better="higher", tolerance=tolerance), Counter(), 0, 0
    for seed in range(trials):
        chance, base, new = random.Random(f"{loss} {seed}"), [], []
        while not (found := difference("speed", base, new, threshold)).standing.is_settled and 2 * len(base) < budget:
            base.append(job(chance, 100))
            new.append(job(chance, 100 * (1 - loss)))
        standings[found.standing] += 1
        jobs += 2 * len(base)
        held += found.interval[0] <= -100 * loss <= found.interval[1]
    return {standing: standings[standing] / trials for standing in Standing}, jobs / trials, held / trials


def main(trials=1000):
    def cell(case, method):
        if method.endswith("at once") and case not in CASES[:2]:
            return ""
        right, wrong, jobs, rounds = search_rates(case, method, trials)
        return f"{right:.1%} / {wrong:.1%} / {jobs:.1f}" + f" in {rounds:.1f} rounds" * method.endswith("at once")

    rows = [[case.title, *(cell(case, method) for method in METHODS)] for case in CASES]
    table([f"Right / wrong / mean jobs, in {trials} trials", *METHODS], rows)
    rows = []
    for loss, tolerance, budget in ((0, "1%", 16), (0, "1%", 30), (0, "3%", 30), (0.05, "1%", 16), (0.05, "1%", 30)):
        shares, jobs, held = comparison_rates(loss, tolerance, budget, trials)
        worse, undecided = shares[Standing.WORSE], shares[Standing.UNDECIDED]
        percentages = (f"{share:.1%}" for share in (worse, 1 - worse - undecided, undecided, held))
        rows.append([f"{loss:.0%}", tolerance, budget, *percentages, f"{jobs:.1f}"])
    header = ["Loss", "Tolerance", "Budget", "Worse", "No worse", "Undecided", "Interval held it", "Mean jobs"]
    table(header, rows)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
