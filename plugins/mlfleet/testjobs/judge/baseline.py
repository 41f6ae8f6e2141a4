"""Set a test's result beside its earlier runs. Everything here is pure."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from mlfleet.testjobs.history.noise import FEWEST_VALUES
from mlfleet.testjobs.history.records import SeriesKey
from mlfleet.testjobs.history.rule import WINDOW, Comparison, MetricStatus, Trend, compare
from mlfleet.testjobs.history.series import Point, Series
from mlfleet.testjobs.history.store import Past
from mlfleet.testjobs.images.reference import described
from mlfleet.testjobs.judge.metrics import units
from mlfleet.testjobs.model import Expectation, MetricReading, Result, RunSettings, Verdict

#: After this many passes in a row, a test in quarantine gets a note.
_LONG_PASSING = 10
#: After this many reruns that gave no value, a suspect stays unconfirmed.
LOST_RERUNS = 3


def with_known_units(result: Result, series: Series) -> Result:
    """Fail a job that printed a metric in another unit than the last good run did."""
    readings, problems = [], []
    for reading in result.readings:
        good = series.last_good(reading.name, result.test.thresholds[reading.name].how_read)
        if good and reading.value is not None and (why := units.changed(reading.name, good.unit, reading.unit)):
            problems.append(why)
            readings.append(reading.model_copy(update={"value": None, "unreadable": why}))
        else:
            readings.append(reading)
    if not (problems and result.completed):
        return result
    reason = "; ".join(filter(None, [*problems, result.reason]))
    return result.but(verdict=Verdict.TEST_FAILED, reason=reason, readings=readings)


def with_comparisons(
    result: Result, rounds: Sequence[Result], series: Series, past: Past, *, recorded: bool = True
) -> tuple[Result, str | None]:
    """Return the verdict of a test that met its limits, and why it needs another job, if it does.

    The verdict holds if that job never runs: a suspect is no pass.

    :param rounds: ``result``, and the results of the jobs after it.
    :param recorded: whether this run feeds the baselines.
    """
    if past.unreadable:
        # A pass would turn a standing regression green.
        reason = f"it met its limits, but the history cannot be read, so it was not compared: {past.unreadable}"
        return result.but(verdict=Verdict.INFRASTRUCTURE_FAILED, reason=reason), None
    usable = [each for each in rounds if each.completed and SeriesKey.of(each) == SeriesKey.of(result)]
    readings, compared, lines = [], {}, {}
    for reading in result.readings:
        name, threshold = reading.name, result.test.thresholds[reading.name]
        if not threshold.better:
            readings.append(reading)
            continue
        # A rerun that failed counts only where it broke the limit. It may be fast because it went wrong.
        jobs = [
            each
            for one in usable
            for each in one.readings
            if each.name == name and (one.verdict is Verdict.PASSED or each.problem)
        ]
        trend = _trend_for(result.test, name, series, recorded)
        values = [each.value for each in jobs if each.value is not None]
        found = compared[name] = compare(trend, values, threshold, _resolution(jobs))
        readings.append(reading.model_copy(update={"value": found.value, "comparison": found}))
        lines[name] = _describe(name, found, trend)
    regressed, suspect = (
        [name for name, each in compared.items() if each.status is status]
        for status in (MetricStatus.REGRESSED, MetricStatus.SUSPECT)
    )
    reason = "; ".join(lines.pop(name) for name in regressed or suspect)
    notes = [line[0].upper() + line[1:] for line in lines.values() if line]
    result = result.but(readings=readings, notes=result.notes + notes)
    if regressed:
        result = result.but(verdict=Verdict.REGRESSED, reason=reason)
    elif suspect:
        result = _unconfirmed(result, reason, rounds[-1])
    doubts = [
        f"{name} is {each.values[0]:.6g} against {each.baseline:.6g}"
        for name, each in compared.items()
        if each.open and len(rounds) - len(each.values) < LOST_RERUNS
    ]
    return result, "; ".join(doubts) or None


def regressions(result: Result) -> dict[str, float]:
    """Return how far from its baseline each regressed metric was last confirmed to be."""
    return {
        reading.name: abs(found.baseline - found.confirmed)
        for reading in result.readings
        if (found := reading.comparison) and found.baseline is not None and found.confirmed is not None
    }


def _resolution(readings: Sequence[MetricReading]) -> float:
    return min((each.resolution for each in readings if each.resolution), default=0)


def _unconfirmed(result: Result, reason: str, last: Result) -> Result:
    if last.verdict is Verdict.PASSED:
        return result.but(verdict=Verdict.INFRASTRUCTURE_FAILED, reason=reason)
    return result.but(verdict=last.verdict, reason=f"{reason}; its last job: {last.reason}", log_tail=last.log_tail)


def _trend_for(test: Expectation, metric: str, series: Series, recorded: bool) -> Trend:
    """Leave out a standing regression that is no evidence about this run's image, script and variables.

    That is so if one of them has gone back to a good run's, or if this is a pull request that changes one.
    """
    how_read = test.thresholds[metric].how_read
    trend = series.trend(metric, how_read)
    if not trend.regressed:
        return trend
    untried = _build(test).items() - {
        part for point in series.standing(metric, how_read) for part in _build(point).items()
    }
    good = {part for point in series.points if point.verdict is Verdict.PASSED for part in _build(point).items()}
    return Trend(trend.good) if untried & good or (untried and not recorded) else trend


def _build(test: Expectation | Point) -> dict[str, str]:
    variables = {f"variable {name}": value for name, value in test.variables.items()}
    return {"image": described(test.image, test.digest), "script": test.script} | variables


def _describe(name: str, found: Comparison, trend: Trend) -> str:
    if found.baseline is None:
        return (
            f"no baseline yet for {name}: it has {len(trend.good)} of the {FEWEST_VALUES} earlier values that it needs"
        )
    against = f"{_change(found.baseline, found.value)} its baseline of {found.baseline:.6g}"
    jobs = f"{len(found.values)} jobs gave {', '.join(f'{value:.6g}' for value in found.values)}"
    if found.status is MetricStatus.REGRESSED:
        if trend.confirmed is None:
            return f"{name} is {found.value:.6g}, {against}; {jobs}"
        if found.confirmed != trend.confirmed:
            return f"{name} has worsened from {trend.confirmed:.6g} to {found.value:.6g}, {against}; {jobs}"
        if found.open:
            return f"{name} had regressed to {trend.confirmed:.6g}, and reruns could not confirm {found.value:.6g}"
        return f"{name} is still {against}, at {found.value:.6g}; mend it, or accept it with 'mlfleet history accept'"
    if found.status is MetricStatus.SUSPECT:
        return f"{name} is {found.value:.6g}, {against}, and reruns could neither confirm nor clear that"
    if found.status is MetricStatus.RECOVERED:
        return f"the regression of {name} is mended; {jobs}"
    if found.drift:
        old, new = found.drift
        return f"slow drift: {name} is now about {new:.6g}, {_change(old, new)} its earlier level of {old:.6g}"
    if found.value != found.values[0]:
        return f"a suspect value of {name} was a one-off; {jobs}"
    return ""


def _change(old: float, new: float) -> str:
    size = f"{abs(new / old - 1):.1%} " if old else ""
    return size + ("below" if new < old else "above")


def with_history(result: Result, series: Series, past: Past, settings: RunSettings) -> Result:
    """Add the test's pass rate, and notes on its series, its quarantine and its last good run."""
    earlier = [each.before(settings.started_at) for each in past.of_test(result.test.name)]
    runs = sorted((point for each in earlier for point in each.points if point.verdict), key=lambda at: at.started_at)
    clean = [point.passed_at_once for point in series.judged]
    notes = list(result.notes)
    if result.verdict.is_about_the_test:
        clean.append(result.verdict is Verdict.PASSED and not result.passed_on_retry)
        if any(each.points[0].started_at < settings.started_at for each in past.series.values()):
            notes += _series_notes(result, series, runs)
    if result.test.quarantine and len(clean) >= _LONG_PASSING and all(clean[-_LONG_PASSING:]):
        notes.append(f"It has passed its last {_LONG_PASSING} runs, so it may be time to end its quarantine")
    good = [point for point in runs if point.verdict is Verdict.PASSED]
    # Another matrix's test of this name may have passed since.
    good = [point for point in good if not _redefined(point, result.test)] or good
    if good and result.verdict in (Verdict.TEST_FAILED, Verdict.REGRESSED):
        notes.append(_since(good[-1], result))
    clean = clean[-WINDOW:]
    return result.but(notes=notes, pass_rate=(sum(clean), len(clean)) if series.judged else None)


def _series_notes(result: Result, series: Series, runs: Sequence[Point]) -> Iterator[str]:
    """Say why this run is not compared with the last one of its name."""
    machines = SeriesKey.of(result).machines
    last = next((point for point in reversed(runs) if point.series.machines == machines), None)
    if not last:
        yield f"A new series: no earlier run has this name on {machines}"
    elif parts := _redefined(last, result.test):
        run = last.run_id + f" of {last.matrix}" * bool(last.matrix)
        which = "A series of its own" if series.points else "A new series"
        yield f"{which}: the last run of this name, {run}, had other values for {' and '.join(parts)}"
    for name, threshold in result.test.thresholds.items():
        if name in series.metric_names and not series.measured(name, threshold.how_read):
            yield f"A new series for {name}: it is not read in the same way as before"


def _redefined(point: Point, test: Expectation) -> list[str]:
    return [part for part, digest in test.definition.items() if point.definition.get(part, digest) != digest]


def _since(good: Point, result: Result) -> str:
    old = _build(good) | {"machines": good.series.machines}
    new = _build(result.test) | {"machines": SeriesKey.of(result).machines}
    # A tag can move, so with no digest on either side it says neither "same" nor "changed".
    unsure = bool(good.image) and good.image == result.test.image and not (good.digest and result.test.digest)
    if unsure:
        new["image"] = old["image"]
    changes = [
        f"{what} {old.get(what) or 'none'} \N{RIGHTWARDS ARROW} {new.get(what) or 'none'}"
        for what in old | new
        if old.get(what, "") != new.get(what, "")
    ] + _redefined(good, result.test)
    same = f"It had the same {'image, ' * (not unsure)}variables, script and machines"
    since = f"Changed since: {'; '.join(changes)}" if changes else same
    since += ". Whether the image's tag has moved is not known" * unsure
    return f"Last good run: {good.run_id}{' (simulated)' * good.simulated}, on {good.started_at:%Y-%m-%d}. {since}"
