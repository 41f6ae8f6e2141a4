"""The rule that tells a regression from noise, over many nights."""

import random
from datetime import timedelta

import pytest

from mlfleet.testjobs.history.records import MetricRecord
from mlfleet.testjobs.history.rule import MetricStatus, Trend, compare
from mlfleet.testjobs.history.series import Point, Series
from mlfleet.testjobs.matrix.fields import Threshold
from tests.bench.regressions import ALARMS, HIGHER, Nights
from tests.testjobs.samples import NOON

NOISY = [100, 101, 99, 100.5, 99.5] * 4


def trend(good, *later):
    return Trend.of([*((value, MetricStatus.STEADY) for value in good), *later])


def play(earlier, levels, threshold=HIGHER):
    """Run nights on which every job gives the night's level, and return their statuses."""
    nights = [(value, MetricStatus.STEADY) for value in earlier]
    for level in levels:
        values = [level]
        while (found := compare(Trend.of(nights), values, threshold)).open:
            values.append(level)
        nights.append((found.value, found.status))
    return [status for _, status in nights[len(earlier) :]]


@pytest.mark.parametrize(
    ("good", "values", "threshold", "status", "again", "value"),
    [
        (NOISY[:4], [50], {}, "new", False, 50),
        (NOISY, [99], {}, "steady", False, 99),
        (NOISY, [150], {}, "steady", False, 150),
        (NOISY, [85], {}, "suspect", True, 85),
        (NOISY, [85, 100], {}, "steady", False, 100),
        (NOISY, [85, 86], {}, "suspect", True, 85.5),
        (NOISY, [85, 86, 99], {}, "steady", False, 99),
        (NOISY, [85, 86, 84], {}, "regressed", False, 85),
        (NOISY, [92], {"tolerance": "10%"}, "steady", False, 92),
        (NOISY, [85], {"better": "lower"}, "steady", False, 85),
        (NOISY, [115, 115, 115], {"better": "lower"}, "regressed", False, 115),
        ([-value for value in NOISY], [-115], {}, "suspect", True, -115),
        # One bad night moves neither the baseline nor its width.
        ([*NOISY[:10], 10, *NOISY[10:]], [90], {}, "suspect", True, 90),
        ([100, 101, 10, 99, 100], [85], {}, "suspect", True, 85),
        # A metric that never varies
        ([0.9] * 9, [0.9], {"tolerance": "0%"}, "steady", False, 0.9),
        ([0.9] * 9, [0.895], {}, "steady", False, 0.895),
        ([0.9] * 9, [0.88] * 3, {}, "regressed", False, 0.88),
        ([0] * 9, [1] * 3, {"better": "lower"}, "regressed", False, 1),
    ],
)
def test_a_nights_values_are_compared_with_the_good_ones(good, values, threshold, status, again, value):
    found = compare(trend(good), values, Threshold(**{"better": "higher"} | threshold))
    assert (found.status, found.open, found.value) == (status, again, value)


@pytest.mark.parametrize(
    ("values", "status", "again"),
    [
        ([85], "regressed", False),
        ([93], "regressed", False),
        ([100], "regressed", True),
        ([100, 85], "regressed", False),
        ([100, 99, 101], "recovered", False),
    ],
)
def test_a_standing_regression_costs_no_job_and_ends_only_when_three_agree(values, status, again):
    found = compare(trend(NOISY, (85, MetricStatus.REGRESSED)), values, HIGHER)
    assert (found.status, found.open) == (status, again)


def test_a_regression_never_becomes_the_baseline_by_itself():
    nights = Nights.after(30, "stays", slow_hosts=True)
    assert {nights.night(88) for _ in range(200)} == {MetricStatus.REGRESSED}


def test_an_accepted_level_is_the_baseline_at_once():
    accepted = trend(NOISY, (85, MetricStatus.REGRESSED), (85, MetricStatus.ACCEPTED))
    assert [compare(accepted, [value], HIGHER).status for value in (84, 75)] == ["steady", "suspect"]


def test_falling_back_from_an_improvement_is_a_regression():
    assert play(NOISY, [120, 121, 119, 120, 121, 100]) == ["steady"] * 5 + ["regressed"]
    assert play(NOISY, [120, 100]) == ["steady"] * 2


def test_slow_drift_is_reported_and_stays_reported():
    statuses = play(NOISY, [100 - night / 10 + night % 2 for night in range(60)] + [94, 95] * 40)
    assert "regressed" not in statuses
    assert set(statuses[60:]) == {"drifting"}


def test_with_a_month_of_history_drops_are_caught_and_noise_is_not():
    """A small sample of ``make bench ONLY=regressions``, which also covers a series' first nights."""
    tests = [Nights.after(30, seed, slow_hosts=True) for seed in range(50)]
    assert sum(test.night() in ALARMS for test in tests for _ in range(20)) <= 1
    assert sum(test.extra_jobs for test in tests) <= 50 * 50 / 10
    assert sum(test.night(90) in ALARMS for test in tests) >= 45


def test_pruning_a_series_changes_no_comparison():
    source, whole, pruned, level = random.Random(1), [], Series(), 100
    for night in range(330):
        level *= {80: 0.8, 140: 1.5, 170: 0.8}.get(night, 0.999)
        values = [source.gauss(level, 1) for _ in range(3)]
        found = compare(Trend.of(whole), values, HIGHER)
        assert compare(pruned.trend("x"), values, HIGHER) == found, night
        status = MetricStatus.ACCEPTED if night == 230 else found.status
        verdict = {MetricStatus.REGRESSED: "regressed", MetricStatus.ACCEPTED: None}.get(status, "passed")
        whole.append((found.value, status))
        metrics = [MetricRecord(name="x", value=found.value, status=status)]
        run = {"file_name": str(night), "run_id": str(night), "started_at": NOON + timedelta(days=night)}
        pruned.points.append(Point(name="one", verdict=verdict, metrics=metrics, **run))
        pruned.prune()
        assert len(pruned.points) < 100
    assert {status for _, status in whole} >= {"regressed", "recovered", "drifting"}
