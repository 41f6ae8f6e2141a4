"""Find in a test's history where it last went from good to bad. Everything here is pure."""

from __future__ import annotations

from itertools import pairwise
from statistics import median

from mlfleet.core.errors import WrongRequest
from mlfleet.testjobs.cause.control import fall_between
from mlfleet.testjobs.cause.model import Cause, Search
from mlfleet.testjobs.history import noise
from mlfleet.testjobs.history.records import SeriesKey
from mlfleet.testjobs.history.rule import WINDOW, MetricStatus
from mlfleet.testjobs.history.series import Point, Series
from mlfleet.testjobs.history.store import Past
from mlfleet.testjobs.model import Expectation, Verdict

_INSTEAD = "give a variable's values with --over"


def latest_fall(past: Past, test: Expectation, search: Search) -> tuple[Point, Point]:
    """Return the last good run and the first bad one, and put what the history knows of them into ``search``."""
    definition = SeriesKey.planned(test).definition
    falls = [
        (series, good, bad)
        for series in past.of_test(test.name)
        if series.key.definition == definition and series.key.instances == test.instances
        for good, bad in _falls(series)
    ]
    if not falls:
        raise WrongRequest(f"its history has no regression or failure after a good run; {_INSTEAD}")
    series, good, bad = max(falls, key=lambda each: each[2].started_at)
    runs = f"its last good run, {good.run_id}, and its first bad one, {bad.run_id},"
    if not (good.digest and bad.digest):
        raise WrongRequest(f"{runs} do not both have a digest; {_INSTEAD}")
    if not (fall := fall_between(good, bad)):
        raise WrongRequest(
            f"{runs} had {'the same image' if good.digest == bad.digest else 'images of two repositories'}"
        )
    search.fall, search.instance_type = fall, bad.instance_type
    together = (point for other in past.series.values() for point in other.points if point.run_id == bad.run_id)
    search.fallen = {bad.name: bad.owner} | {
        point.name: point.owner
        for point in together
        if (found := point.diagnosis) and (found.cause, found.fall) == (Cause.IMAGE, fall) and not point.quarantine
    }
    _take_levels(Series(points=series.points[: series.points.index(bad)]), bad, test, search)
    return good, bad


def _falls(series: Series) -> list[tuple[Point, Point]]:
    judged = [point for point in series.points if point.verdict and point.verdict.is_about_the_test]
    return [(old, new) for old, new in pairwise(judged) if old.verdict is Verdict.PASSED is not new.verdict]


def _take_levels(before: Series, bad: Point, test: Expectation, search: Search) -> None:
    """Choose the metric that fell most clearly, or pass and fail if none regressed."""
    fallen = {}
    for record in bad.metrics:
        threshold = test.thresholds.get(record.name)
        wanted = record.name == search.metric or (not search.metric and record.status is MetricStatus.REGRESSED)
        if wanted and threshold and (good := before.trend(record.name, threshold.how_read).good[-WINDOW:]):
            sign = -1 if threshold.better == "lower" else 1
            good = [sign * each for each in noise.after_improvement([sign * each for each in good])[1]]
            values = record.values or [record.value]
            if (loss := sign * (median(good) - median(values))) > 0:
                fallen[record.name] = (loss / max(noise.deviation(good), loss / 100), good, values)
    if fallen:
        search.metric = max(fallen, key=lambda name: fallen[name][0])
        _, search.good, search.bad = fallen[search.metric]
    elif search.metric or bad.verdict is Verdict.REGRESSED:
        raise WrongRequest(
            f"its history has no fall of {search.metric or 'a present metric'} in {bad.run_id}; {_INSTEAD}"
        )
    else:
        # How often a good build fails. An earlier spell of failures counts once, as its later nights were no chance.
        search.good = [float(point.passed_on_retry) for point in before.judged if point.verdict is Verdict.PASSED]
        search.good += [1.0 for _, point in _falls(before) if point.verdict is Verdict.TEST_FAILED]
        search.metric, search.bad = "", [1.0]
