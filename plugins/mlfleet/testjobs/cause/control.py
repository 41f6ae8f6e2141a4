"""Find out why a test regressed or newly failed, by running its last good run's build again. All of it is pure.

The verdict is settled before this begins, and nothing here changes it.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import median

from mlfleet.core.identity import fingerprint
from mlfleet.core.text import first_few
from mlfleet.testjobs.cause.jobs import change, differing_packages, installed, value_of
from mlfleet.testjobs.cause.model import LAST_GOOD, MAIN, Cause, Controls, Diagnosis
from mlfleet.testjobs.cause.trial import Fall, JobWanted, Trial
from mlfleet.testjobs.history.records import SeriesKey
from mlfleet.testjobs.history.rule import RECENT, Baseline, MetricStatus
from mlfleet.testjobs.history.series import Point, Series
from mlfleet.testjobs.history.store import Past
from mlfleet.testjobs.images.reference import Reference, described
from mlfleet.testjobs.model import Expectation, Order, Outcome, Result, RunSettings, Verdict

_NAMED_NODES = 10
_SHARED = "the machines, or something else that every build shares, such as the data"


def build_of(test: Expectation | Point) -> str:
    return fingerprint([test.image, test.digest, test.script, test.variables])


def last_good(series: Series) -> Point | None:
    return next((point for point in reversed(series.points) if point.verdict is Verdict.PASSED), None)


def fall_key(good_digest: str, bad_digest: str) -> str:
    return fingerprint([good_digest, bad_digest])


def fall_between(good: Point, bad: Expectation | Point) -> str:
    """Name the two images, if a search among the builds between them is possible."""
    old, new = Reference.parse(good.image), Reference.parse(bad.image)
    alike = old and new and (old.registry, old.repository) == (new.registry, new.repository)
    return fall_key(good.digest, bad.digest) if alike and "" != good.digest != bad.digest != "" else ""


def explained(
    result: Result, controls: Controls, outcomes: Sequence[Outcome], past: Past, settings: RunSettings
) -> list[Order] | Result:
    """Return the next job that the cause needs, or else the result with its diagnosis."""
    if not result.verdict.is_about_the_test:
        return result
    series = past.series_of(SeriesKey.of(result)).before(settings.started_at)
    case = _Case(result, controls, outcomes, series, past, settings.record)
    try:
        return result.but(diagnosis=case.slow_nodes() if result.verdict is Verdict.PASSED else case.diagnosis())
    except JobWanted as wanted:
        return [wanted.order]


@dataclass(frozen=True)
class _Case:
    result: Result
    controls: Controls
    outcomes: Sequence[Outcome]
    series: Series
    past: Past
    recorded: bool

    def slow_nodes(self) -> Diagnosis | None:
        """A job that was slow, where its rerun on other nodes was not, is tried once more on its own nodes."""
        first, *later = (each.result for each in self.outcomes if each.order.is_for_the_verdict)
        for name, baseline in self._baselines().items() if later and first.nodes else ():
            value = value_of(first, name)
            if value is None or baseline.level - baseline.sign * value <= _clearly(baseline):
                continue
            fall = Fall(name, baseline.sign * baseline.level, value, baseline.deviation)
            fine = [each for each in later if fall.odds_of_good(each) > 0]
            nodes = [node for node in first.nodes if all(node not in each.nodes for each in fine)]
            variant = LAST_GOOD if self.controls.differing and not self.controls.obstacle else ""
            trial = Trial(self.result, self.outcomes, fall)
            if fine and nodes and trial.is_bad(variant, first.nodes, also=[first]):
                which = "the last good run's build" if variant else "it"
                evidence = (
                    f"A job on {_nodes(nodes)} was slow: {name} was {change(fall.good, value)} there, and usual "
                    f"elsewhere. Run there again, {which} {trial.said(variant)}."
                )
                return Diagnosis(cause=Cause.MACHINES, evidence=evidence, nodes=nodes)
        return None

    def diagnosis(self) -> Diagnosis:
        if standing := self._standing():
            return standing
        if not (good := last_good(self.series)):
            return Diagnosis()
        old = installed(self.past.packages.get(good.packages, {}), good.driver)
        found = self._finding(good)
        found.packages = found.packages or differing_packages(old, installed(self.result.packages, self.result.driver))
        # A search among the images says nothing about a test whose cause is another.
        found.fall = fall_between(good, self.result.test) if found.cause in (Cause.IMAGE, Cause.UNKNOWN) else ""
        return found

    def _standing(self) -> Diagnosis | None:
        """Return what is known already, if this is what the last recorded run did too."""
        judged = self.series.judged
        if not judged or not self._is_as_before(judged):
            return None
        last = next((point for point in reversed(judged) if point.verdict is self.result.verdict), judged[-1])
        earlier = last.diagnosis or Diagnosis()
        found = earlier.model_copy(update={"since": earlier.since or last.run_id})
        if self.recorded:
            return found
        evidence = f"Main does the same: its run {last.run_id} was no better. {found.evidence}"
        return found.model_copy(update={"excused": True, "evidence": evidence.strip()})

    def _is_as_before(self, judged: Sequence[Point]) -> bool:
        if self.result.verdict is Verdict.TEST_FAILED:
            last, failed = judged[-1], [point.verdict is Verdict.TEST_FAILED for point in judged[-2:]]
            # Main's one unexplained failure may have been chance, and excuses no other build.
            sure = all(failed) or (last.diagnosis or Diagnosis()).cause is not Cause.UNKNOWN
            return failed[-1] and (self.recorded or sure or build_of(last) == build_of(self.result.test))
        for fall, baseline in self._falls():
            before = self.series.trend(fall.metric, self.result.test.thresholds[fall.metric].how_read).regressed
            if not before:
                return False
            # A pull request answers for what it adds to a standing regression.
            if not self.recorded and baseline.sign * (median(before[-RECENT:]) - fall.bad) > _clearly(baseline):
                return False
        return True

    def _finding(self, good: Point) -> Diagnosis:
        controls, run = self.controls, f"the last good run, {good.run_id}"
        if name := self._stricter(good):
            return Diagnosis(evidence=f"The limits of {name} have changed: {run}, would not meet them either.")
        if controls.build != build_of(good):
            return Diagnosis(evidence=f"No control was planned for {run}.")
        falls = [fall for fall, _ in self._falls()]
        trial = Trial(self.result, self.outcomes, max(falls, key=lambda each: each.clarity, default=None), self.series)
        if not controls.differing:
            return self._unchanged(good, trial)
        bad = None if controls.obstacle else trial.is_bad(LAST_GOOD, trial.first_nodes)
        said = controls.obstacle or f"Run again, the build of {run}, {trial.said(LAST_GOOD)}."
        if bad:
            return self._shared(good, trial, said, trial.jobs(LAST_GOOD)[0])
        if controls.has_main and trial.is_bad(MAIN) and trial.is_as_bad(MAIN):
            return Diagnosis(
                evidence=f"Main does the same: without this run's changes it {trial.said(MAIN)}.",
                excused=not self.recorded,
            )
        return Diagnosis(evidence=said) if bad is None else self._changed_part(good, trial, said)

    def _unchanged(self, good: Point, trial: Trial) -> Diagnosis:
        if self.controls.doubt:
            return Diagnosis(evidence=f"The script and the variables are the last good run's. {self.controls.doubt}")
        said = f"The image, the script and the variables are those of the last good run, {good.run_id}."
        # One failure may be chance. A regression has been confirmed by several jobs.
        return self._shared(good, trial, said, self.result) if trial.fall else Diagnosis(evidence=said)

    def _shared(self, good: Point, trial: Trial, said: str, repeat: Result) -> Diagnosis:
        """``repeat`` had the last good run's build, and was bad too."""
        if repeat is not self.result and not trial.is_as_bad(LAST_GOOD):
            return Diagnosis(evidence=f"{said} That accounts for only a part of the fall.")
        # The control has this run's settings, apart from the build. If main is good, one of those settings did it.
        if self.controls.has_main and trial.is_bad(MAIN) is False:
            return Diagnosis(evidence=f"{said} Yet without this run's changes the test {trial.said(MAIN)}.")
        excused = not self.recorded
        if self.controls.doubt:
            return Diagnosis(evidence=f"{said} {self.controls.doubt}", excused=excused)
        if changed := differing_packages(self.past.packages.get(good.packages, {}), repeat.packages):
            evidence = f"{said} Yet that build now has other packages, as when requirements.txt does not pin them."
            return Diagnosis(evidence=evidence, packages=changed, excused=excused)
        nodes = trial.nodes_to_blame()
        where = f"That points to {_nodes(nodes) if nodes else _SHARED}."
        return Diagnosis(cause=Cause.MACHINES, evidence=f"{said} {where}", nodes=nodes, excused=excused)

    def _changed_part(self, good: Point, trial: Trial, said: str) -> Diagnosis:
        if not (trial.fall or trial.is_bad("")):
            return Diagnosis(evidence=f"{said} But this run's build {trial.said('')}, so the failure may be chance.")
        parts = self.controls.differing
        blamed = parts if len(parts) == 1 else [part for part in parts if trial.is_bad(part) is False]
        if len(blamed) != 1:
            return Diagnosis(evidence=f"{said} Its {' and '.join(parts)} differ, and no single one explains it.")
        if len(parts) > 1:
            said += f" With only the {blamed[0]} put back, the test {trial.said(blamed[0])}."
        return Diagnosis(cause=blamed[0], evidence=f"{_what_changed(blamed[0], good, self.result.test)} {said}")

    def _stricter(self, good: Point) -> str | None:
        for reading in self.result.readings if self.result.completed else ():
            then = good.metric(reading.name)
            if reading.problem and not (then and self.result.test.thresholds[reading.name].allows(then.value)):
                return reading.name
        return None

    def _baselines(self) -> dict[str, Baseline]:
        compared = ((name, each) for name, each in self.result.test.thresholds.items() if each.better)
        found = {name: Baseline.of(self.series.trend(name, each.how_read), each) for name, each in compared}
        return {name: baseline for name, baseline in found.items() if baseline}

    def _falls(self) -> list[tuple[Fall, Baseline]]:
        baselines = self._baselines()
        return [
            (Fall(each.name, baseline.sign * baseline.level, found.value, baseline.deviation), baseline)
            for each in self.result.readings
            if (found := each.comparison) and found.status is MetricStatus.REGRESSED
            if (baseline := baselines.get(each.name))
        ]


def _clearly(baseline: Baseline) -> float:
    return max(3 * baseline.deviation, baseline.least)


def _nodes(nodes: Sequence[str]) -> str:
    return f"the node {nodes[0]}" if len(nodes) == 1 else f"one of the nodes {first_few(nodes, _NAMED_NODES)}"


def _what_changed(part: Cause, good: Point, test: Expectation) -> str:
    if part is Cause.VARIABLES:
        names = [name for name, value in test.variables.items() if good.variables.get(name, value) != value]
        return f"Other values were given to {first_few(names, 5)}."
    if part is Cause.SCRIPT:
        return f"It went from {good.script} to {test.script}."
    return f"It went from {described(good.image, good.digest)} to {described(test.image, test.digest)}."
