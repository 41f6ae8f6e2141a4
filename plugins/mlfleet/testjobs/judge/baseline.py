"""Set a test's result beside its earlier runs. Everything here is pure."""

from __future__ import annotations

from collections.abc import Sequence

from mlfleet.testjobs.history.records import SeriesKey
from mlfleet.testjobs.history.rule import FEWEST_VALUES, WINDOW, Comparison, MetricStatus, compare
from mlfleet.testjobs.history.series import Point, Series
from mlfleet.testjobs.history.store import Past
from mlfleet.testjobs.model import MetricReading, Result, RunSettings, Verdict

#: After this many passes in a row, a test in quarantine gets a note.
_LONG_PASSING = 10


def with_comparisons(result: Result, rounds: Sequence[Result], series: Series, past: Past) -> tuple[Result, str | None]:
    if past.unreadable:
        # A pass would turn a standing regression green.
        reason = f"it met its limits, but the history cannot be read, so it was not compared: {past.unreadable}"
        return result.but(verdict=Verdict.INFRASTRUCTURE_FAILED, reason=reason), None
    # A rerun that is slow enough to break a limit still counts. One that crashed has no last value.
    usable = [each for each in rounds if each.completed and SeriesKey.of(each) == SeriesKey.of(result)]
    readings = [_with_comparison(reading, result, usable, series) for reading in result.readings]
    compared = {reading.name: reading.comparison for reading in readings if reading.comparison}
    lines = {name: _describe(name, comparison, series) for name, comparison in compared.items()}
    regressed = [name for name, comparison in compared.items() if comparison.status is MetricStatus.REGRESSED]
    notes = [line[0].upper() + line[1:] for name, line in lines.items() if line and name not in regressed]
    result = result.but(readings=readings, notes=result.notes + notes)
    if regressed:
        result = result.but(verdict=Verdict.REGRESSED, reason="; ".join(lines[name] for name in regressed))
    doubts = [
        f"{name} is {each.values[0]:.6g} against {each.baseline:.6g}" for name, each in compared.items() if each.open
    ]
    return result, "; ".join(doubts) or None


def _with_comparison(reading: MetricReading, result: Result, rounds: Sequence[Result], series: Series) -> MetricReading:
    threshold = result.test.thresholds[reading.name]
    if not threshold.better:
        return reading
    readings = (each for one in rounds for each in one.readings if each.name == reading.name)
    comparison = compare(
        series.trend(reading.name), [each.value for each in readings if each.value is not None], threshold
    )
    return reading.model_copy(update={"value": comparison.value, "comparison": comparison})


def _describe(name: str, comparison: Comparison, series: Series) -> str:
    if comparison.baseline is None:
        have = len(series.trend(name).good)
        return f"no baseline yet for {name}: it has {have} of the {FEWEST_VALUES} earlier values that it needs"
    against = f"{_change(comparison.baseline, comparison.value)} its baseline of {comparison.baseline:.6g}"
    jobs = f"{len(comparison.values)} jobs gave {', '.join(f'{value:.6g}' for value in comparison.values)}"
    if comparison.status is MetricStatus.REGRESSED:
        if not series.trend(name).regressed:
            return f"{name} is {comparison.value:.6g}, {against}; {jobs}"
        if comparison.open:
            return f"{name} is back at {comparison.value:.6g}, but its reruns could not confirm that"
        return (
            f"{name} is still {against}, at {comparison.value:.6g}; mend it, or accept it with 'mlfleet history accept'"
        )
    if comparison.status is MetricStatus.SUSPECT:
        return f"a suspect value of {name}, {against}, could not be confirmed by reruns and is left out of the baseline"
    if comparison.status is MetricStatus.RECOVERED:
        return f"the regression of {name} is mended; {jobs}"
    if comparison.drift:
        old, new = comparison.drift
        return f"slow drift: {name} is now about {new:.6g}, {_change(old, new)} its earlier level of {old:.6g}"
    if comparison.value != comparison.values[0]:
        return f"a suspect value of {name} was a one-off; {jobs}"
    return ""


def _change(old: float, new: float) -> str:
    size = f"{abs(new / old - 1):.1%} " if old else ""
    return size + ("below" if new < old else "above")


def with_history(result: Result, series: Series, past: Past, settings: RunSettings) -> Result:
    others = [each.before(settings.started_at) for each in past.of_test(result.test.name)]
    clean = [point.passed_at_once for point in series.judged]
    notes = list(result.notes)
    if result.verdict.is_about_the_test:
        clean.append(result.verdict is Verdict.PASSED and not result.passed_on_retry)
        if not series.points and any(each.points[0].started_at < settings.started_at for each in past.series.values()):
            notes.append(f"A new series: no earlier run has this name on {SeriesKey.of(result).machines}")
    if result.test.quarantine and len(clean) >= _LONG_PASSING and all(clean[-_LONG_PASSING:]):
        notes.append(f"It has passed its last {_LONG_PASSING} runs, so it may be time to end its quarantine")
    good = [point for each in others for point in each.points if point.verdict is Verdict.PASSED]
    if good and result.verdict in (Verdict.TEST_FAILED, Verdict.REGRESSED):
        notes.append(_since(max(good, key=lambda point: point.started_at), result))
    clean = clean[-WINDOW:]
    return result.but(notes=notes, pass_rate=(sum(clean), len(clean)) if series.judged else None)


def _since(good: Point, result: Result) -> str:
    test = result.test
    pairs = {"image": (good.image, test.image), "script": (good.script, test.script)}
    pairs["machines"] = (good.series.machines, SeriesKey.of(result).machines)
    for name in good.variables | test.variables:
        pairs[f"variable {name}"] = (good.variables.get(name, ""), test.variables.get(name, ""))
    changes = [
        f"{what} {old or 'none'} \N{RIGHTWARDS ARROW} {new or 'none'}"
        for what, (old, new) in pairs.items()
        if old != new
    ]
    since = (
        f"Changed since: {'; '.join(changes)}" if changes else "It had the same image, variables, script and machines"
    )
    return f"Last good run: {good.run_id}{' (simulated)' * good.simulated}, on {good.started_at:%Y-%m-%d}. {since}"
