"""The jobs and the answer of a search for the first bad build. Everything here is pure."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from statistics import fmean, median
from typing import Any

from mlfleet.core.text import first_few
from mlfleet.testjobs.cause import compare
from mlfleet.testjobs.cause.difference import Standing
from mlfleet.testjobs.cause.jobs import after_losses, change, fail_alike, is_lost, packages_between, value_of
from mlfleet.testjobs.cause.model import Blame, Found, Search, packages_sentence
from mlfleet.testjobs.cause.search import SURE, Belief, Sample, Worlds, believe, failure_worlds, metric_worlds
from mlfleet.testjobs.images.reference import pinned
from mlfleet.testjobs.model import Expectation, Order, Outcome, Purpose, Result, Verdict

#: Jobs that run side by side cannot learn from each other, so a search runs several only while its budget is ample.
_MOST_AT_ONCE, _JOBS_LEFT_FOR_EACH = 4, 6
#: The search checks both ends again, so they need fewer jobs than a comparison does.
_PAIRS_FOR_THE_ENDS = 3
#: After this many passes the last build counts as good. It takes more if a recorded run saw it fail.
_PASSES_IF_SAID, _PASSES_IF_SEEN = 4, 12

_Step = list[Order] | Found


def next_probes(test: Expectation, search: Search, outcomes: Sequence[Outcome], room: int) -> _Step:
    """:param room: how many of its jobs the pool has instances for."""
    state = _State(test, search, outcomes, room)
    if search.bad:
        return state.by_metric(search.metric, search.good, search.bad) if search.metric else state.by_failure()
    compared = {name for name, each in test.thresholds.items() if each.better and search.metric in (None, name)}
    if not compared:
        return state.by_failure()
    last = state.jobs(len(search.builds) - 1)
    # Only the first job of the last build decides, so that a later flake cannot change what is searched for.
    if search.metric is None and last and last[0].verdict is Verdict.TEST_FAILED:
        return state.by_failure()
    return state.between_the_ends(compared)


@dataclass
class _State:
    test: Expectation
    search: Search
    outcomes: Sequence[Outcome]
    room: int
    metric: str = ""
    samples: list[Sample] = field(default_factory=list)
    broken: set[int] = field(default_factory=set)

    def jobs(self, build: int) -> list[Result]:
        return compare.jobs_of(str(build), self.outcomes)

    def between_the_ends(self, metrics: set[str]) -> _Step:
        """With no history, the levels and the noise come from the first and the last build that can be run."""
        self._measure(min(metrics))
        if len(usable := [build for build in range(len(self.search.builds)) if build not in self.broken]) < 2:
            return self._undecided("Fewer than two of the builds gave a value.")
        first, last = usable[0], usable[-1]
        own = [each for each in self.outcomes if each.order.purpose is Purpose.COMPARE]
        thresholds = {name: each for name, each in self.test.thresholds.items() if name in metrics}
        sides = (compare.jobs_of(str(build), own) for build in (first, last))
        found = compare.differences(thresholds, next(sides), next(sides), _PAIRS_FOR_THE_ENDS)
        if worse := [each for each in found if each.standing is Standing.WORSE]:
            fallen = max(worse, key=lambda each: abs((each.change or 0) / (each.level or 1)))
            if median(fallen.base) != median(fallen.new):
                return self.by_metric(fallen.name, fallen.base, fallen.new)
        said = f"From {self._name(first)} to {self._name(last)}, {' '.join(map(compare.describe, found))}"
        if all(each.standing not in (Standing.UNDECIDED, Standing.WORSE) for each in found):
            if ends := self.broken & {0, len(self.search.builds) - 1}:
                return self._undecided(f"{said} But {self._name(max(ends))} gave no value.")
            return self._found(Blame.NOT_THE_IMAGE, f"There is no fall to search for. {said}")
        pair = compare.interleaved({str(build): self._name(build) for build in (first, last)}, 1, len(own))
        return self._afford(pair) or self._undecided(said)

    def by_metric(self, metric: str, good: Sequence[float], bad: Sequence[float]) -> _Step:
        self._measure(metric)
        return self._narrow(metric_worlds(good, bad))

    def by_failure(self) -> _Step:
        last = len(self.search.builds) - 1
        jobs = self.jobs(last)
        # The last build's failure is the fault to look for. A build that fails in another way is broken.
        fault = next((each for each in jobs if each.verdict is Verdict.TEST_FAILED), None)
        self._take(lambda job: 0 if job.verdict is Verdict.PASSED else 1 if fault and fail_alike(job, fault) else None)
        if last in self.broken:
            return self._undecided(f"{self._name(last)} cannot be run.")
        if fault:
            return self._narrow(failure_worlds(self.search.good, self.search.bad))
        passes = sum(each.verdict is Verdict.PASSED for each in jobs)
        if passes >= (_PASSES_IF_SEEN if self.search.bad else _PASSES_IF_SAID):
            said = f"There is no failure to search for: {self._name(last)} passed {passes} jobs and failed none."
            return self._found(Blame.NOT_THE_IMAGE, said)
        return self._probe([last]) or self._undecided(f"{self._name(last)} has not failed.")

    def _measure(self, metric: str) -> None:
        self.metric = metric
        self._take(lambda job: value_of(job, metric))

    def _take(self, value_of_job: Callable[[Result], float | None]) -> None:
        ran = [(int(each.order.variant), value_of_job(each.result)) for each in self.outcomes if not is_lost(each)]
        self.samples = [Sample(build, value) for build, value in ran if value is not None]
        self.broken = {*self.search.missing, *(build for build, _ in ran)} - {each.build for each in self.samples}

    def _narrow(self, worlds: Worlds) -> _Step:
        if len(self.search.builds) - len(self.broken) < 2:
            return self._undecided("Fewer than two of the builds can be run.")
        belief = believe(len(self.search.builds), worlds, self.samples, self.broken)
        place, usable = belief.likeliest, belief.usable
        # No build is named, or cleared, without a job of its own.
        beside = usable[max(place - 1, 0) : place + 1] if place is not None else ()
        untried = [build for build in beside if not self.jobs(build)]
        if belief.confidence >= SURE and not untried:
            return self._answer(belief)
        at_once = min(self.room, _MOST_AT_ONCE, (self.search.max_jobs - len(self.outcomes)) // _JOBS_LEFT_FOR_EACH)
        wanted = untried[:1] if belief.confidence >= SURE else belief.next_builds(max(at_once, 1))
        return self._probe(wanted) or self._undecided(self._best_guess(belief), belief.confidence)

    def _answer(self, belief: Belief) -> Found:
        place, usable, sure = belief.likeliest, belief.usable, _sure(belief.confidence)
        first, last = self._name(usable[0]), self._name(usable[-1])
        if place is None:
            said = f"No one build did it: {self.metric or 'the test'} gets worse step by step from {first} to {last}"
            return self._found(Blame.SLOPE, f"{said} ({sure}).", belief.confidence)
        if 0 < place < len(usable):
            return self._culprit(usable[place - 1], usable[place], belief.confidence)
        end, said = (
            (0, f"{first} is bad today too") if place == 0 else (len(self.search.builds) - 1, f"{last} is good today")
        )
        if end in self.broken:
            return self._undecided(f"{said}, and {self._name(end)} cannot be run.")
        return self._found(Blame.NOT_THE_IMAGE, f"It is not the {self._noun}: {said} ({sure}).", belief.confidence)

    def _culprit(self, good: int, bad: int, confidence: float) -> Found:
        before, after = ([each.value for each in self.samples if (each.build >= bad) == side] for side in (False, True))
        effect = f"the test failed {fmean(after):.0%} of its jobs from there on, and {fmean(before):.0%} before"
        if self.metric:
            effect = f"{self.metric} is {change(median(before), median(after))} than with {self._name(good)}"
        who, skipped = self._name(bad), [self._name(build) for build in range(good + 1, bad)]
        if skipped:
            who += f", or one of the broken builds before it ({first_few(skipped, 5)}),"
        packages, its = packages_between(self.jobs(good), self.jobs(bad)), self.jobs(bad)[0].test
        sentence = f"{who} did it: {effect} ({_sure(confidence)}). {packages_sentence(packages)}".strip()
        named = {"last_good": self.search.builds[good], "first_bad": self.search.builds[bad], "packages": packages}
        answer = Blame.RANGE if skipped else Blame.CULPRIT
        return self._found(answer, sentence, confidence, **named, image=pinned(its.image, its.digest) or None)

    def _best_guess(self, belief: Belief) -> str:
        place = belief.likeliest
        guess = "a slope" if place is None else f"that it is not the {self._noun}"
        if place and place < len(belief.usable):
            guess = self._name(belief.usable[place])
        return f"The likeliest answer is {guess}, at {math.floor(100 * belief.confidence)}%."

    def _probe(self, builds: Sequence[int]) -> list[Order]:
        return self._afford([Order(purpose=Purpose.SEARCH, variant=str(each), why=self._name(each)) for each in builds])

    def _afford(self, orders: Sequence[Order]) -> list[Order]:
        if len(self.outcomes) + len(orders) > self.search.max_jobs:
            return []

        def placed(order: Order) -> Order:
            # A repeat on the same slow host would only agree with itself.
            earlier = tuple(tuple(each.nodes) for each in self.jobs(int(order.variant)) if each.nodes)
            return order.but(avoid=earlier, instance_type=self.search.instance_type or None)

        return after_losses([placed(order) for order in orders], self.outcomes)

    def _undecided(self, why: str, confidence: float | None = None) -> Found:
        said = f"Undecided after {len(self.outcomes)} of {self.search.max_jobs} jobs. {why}"
        if self.outcomes and (last := self.outcomes[-1].result).verdict is not Verdict.PASSED:
            said += f" The last job: {last.verdict}: {last.reason[:300]}"
        return self._found(Blame.UNDECIDED, said, confidence)

    def _found(self, answer: Blame, sentence: str, confidence: float | None = None, **named: Any) -> Found:
        seen = {"values": self.samples, "broken": sorted(self.broken), "metric": self.metric}
        return Found(answer=answer, sentence=sentence, confidence=confidence, jobs=len(self.outcomes), **seen, **named)

    @property
    def _noun(self) -> str:
        return f"value of {self.search.over}" if self.search.over else "image"

    def _name(self, build: int) -> str:
        return f"{self.search.over}=" * bool(self.search.over) + self.search.builds[build]


def _sure(confidence: float) -> str:
    return f"{min(math.floor(1000 * confidence), 999) / 10:g}% sure"
