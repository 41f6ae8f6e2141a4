"""The rule that tells a regression from noise, over many nights."""

import random
from datetime import timedelta

import pytest

from mlfleet.testjobs.history.records import MetricRecord
from mlfleet.testjobs.history.rule import MOST_JOBS, Finding, MetricStatus, Trend, compare
from mlfleet.testjobs.history.series import Point, Series
from mlfleet.testjobs.matrix.fields import Threshold
from tests.testjobs.nights import HIGHER, LOWER, NOISES, Nights, replay
from tests.testjobs.samples import NOON

NOISY = [100, 101, 99, 100.5, 99.5] * 4
TWO_LEVELS = [100, 100.5, 99.6, 92, 92.3, 100.2, 99.8, 100.4] * 4


def trend(good, *later):
    return Trend.of([*(Finding(value=value) for value in good), *(Finding(value=v, status=s) for v, s in later)])


def play(earlier, levels):
    """Run nights on which every job gives the night's level, and return their statuses."""
    return [found.status for found in replay([*earlier, *levels])[len(earlier) :]]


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
        # A small drop takes more jobs, and is not believed of jobs that agree far better than nights do.
        (NOISY, [97, 98, 97.5], {}, "suspect", True, 97.5),
        (NOISY, [97, 98, 97.5, 97.5], {}, "regressed", False, 97.5),
        (NOISY, [97.5, 97.5, 97.5], {}, "steady", False, 97.5),
        # One bad night moves neither the baseline nor its width, and does not excuse a fall to its level.
        ([*NOISY[:10], 10, *NOISY[10:]], [90], {}, "suspect", True, 90),
        ([100, 101, 10, 99, 100], [85], {}, "suspect", True, 85),
        ([100, 101, 85, 99, 100, 99], [85] * MOST_JOBS, {}, "regressed", False, 85),
        # Two kinds of host
        (TWO_LEVELS, [91.7], {}, "steady", False, 91.7),
        (TWO_LEVELS, [83, 92.1, 91], {}, "suspect", True, 91),
        (TWO_LEVELS, [85, 85, 78], {}, "regressed", False, 85),
        (TWO_LEVELS, [96, 96.2, 88], {}, "regressed", False, 96),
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
    ("good", "value", "resolution", "status"),
    [
        (0.25, 0.26, 0.01, "steady"),
        (0.25, 0.27, 0.01, "regressed"),
        (0, 1, 1, "steady"),
        (0, 2, 1, "regressed"),
        (0.25, 0.3, 0.1, "regressed"),  # Python prints 0.30 as 0.3.
    ],
)
def test_no_margin_is_finer_than_what_is_printed(good, value, resolution, status):
    assert compare(trend([good] * 9), [value] * 3, LOWER, resolution).status == status


@pytest.mark.parametrize(
    ("values", "status", "again", "confirmed"),
    [
        ([85], "regressed", False, 85),
        ([93], "regressed", False, 85),
        ([100], "regressed", True, 85),
        ([100, 85, 85, 86], "regressed", False, 85),
        ([100, 99, 101], "recovered", False, None),
        ([100, 85, 99, 101], "recovered", False, None),
        ([60], "regressed", True, 85),
        ([60, 85], "regressed", False, 85),
        ([60, 61, 62], "regressed", False, 61),
    ],
)
def test_a_standing_regression_costs_no_job_and_moves_only_when_three_agree(values, status, again, confirmed):
    found = compare(trend(NOISY, (85, "regressed")), values, HIGHER)
    assert (found.status, found.open, found.confirmed) == (status, again, confirmed)


def test_the_rule_never_asks_for_more_than_its_most_jobs():
    source = random.Random(0)
    for _ in range(500):
        values = [source.choice((60, 85, 92, 97, 98, 100)) for _ in range(MOST_JOBS)]
        earlier = trend(source.choice((NOISY[:5], NOISY, TWO_LEVELS)), *[(85, "regressed")] * source.randrange(2))
        assert not compare(earlier, values, HIGHER).open


def test_a_regression_never_becomes_the_baseline_by_itself():
    nights = Nights("2% noise; 3% of hosts 20% slower", "stays", earlier=30)
    assert {nights.night(88) for _ in range(200)} == {MetricStatus.REGRESSED}


def test_an_accepted_level_is_the_baseline_at_once_and_keeps_its_noise():
    accepted = trend(TWO_LEVELS, (85, "regressed"), (85, "accepted"))
    assert [compare(accepted, [value], HIGHER).status for value in (84.5, 77, 70)] == ["steady", "steady", "suspect"]


def test_falling_back_from_an_improvement_is_a_regression():
    assert play(NOISY, [120, 121, 119, 120, 121, 100]) == ["steady"] * 5 + ["regressed"]
    assert play(NOISY, [120, 100]) == ["steady"] * 2
    assert play(NOISY, [104, 104.3] * 25 + [100])[-1] == "regressed"


@pytest.mark.parametrize(("lucky", "nights"), [(103, 4), (102, 8), (105, 6), (104, 25)])
def test_the_end_of_a_lucky_spell_is_no_regression(lucky, nights):
    calm = [100, 100.2, 99.8, 100.1, 99.9] * 6
    assert "regressed" not in play(calm, [lucky] * nights + calm * 2)


def test_slow_drift_is_reported_and_stays_reported():
    statuses = play(NOISY, [100 - night / 20 + night % 2 for night in range(120)] + [94, 95] * 40)
    assert "regressed" not in statuses
    assert set(statuses[120:]) == {"drifting"}


@pytest.mark.parametrize("noise", NOISES)
def test_with_no_change_at_most_three_nights_in_a_thousand_are_red(noise):
    """A small sample of ``make bench ONLY=regressions``, as is the next test."""
    tests = [Nights(noise, seed) for seed in range(20)]
    assert sum(test.is_red() for test in tests for _ in range(100)) <= 6


def test_drops_are_caught_for_few_extra_jobs():
    small, large = ([Nights("2% noise", seed, earlier=30) for seed in range(50)] for _ in range(2))
    assert sum(test.extra_jobs for test in small) <= 50 * 30 / 10
    assert sum(test.is_red(95) for test in small) >= 25
    assert sum(test.is_red(90) for test in large) >= 45


def test_pruning_a_series_changes_no_comparison():
    source, whole, pruned, level = random.Random(1), Trend(), Series(), 100
    statuses = set()
    for night in range(330):
        level *= {80: 0.8, 140: 1.5, 170: 0.8}.get(night, 0.9995)
        values = [source.gauss(level, 1) for _ in range(MOST_JOBS)]
        found = compare(whole, values, HIGHER)
        assert compare(pruned.trend("x", {}), values, HIGHER) == found, night
        metric = MetricRecord(name="x", how_read={}, **found.model_dump())
        if night == 230:
            metric.status, metric.values = MetricStatus.ACCEPTED, whole.moved_to(found.value)
        verdict = {MetricStatus.REGRESSED: "regressed", MetricStatus.ACCEPTED: None}.get(metric.status, "passed")
        whole.add(metric)
        statuses.add(metric.status)
        run = {"file_name": str(night), "run_id": str(night), "started_at": NOON + timedelta(days=night)}
        pruned.points.append(Point(name="one", verdict=verdict, metrics=[metric], **run))
        pruned.prune()
        assert len(pruned.points) < 110
    assert statuses >= {"regressed", "recovered", "drifting"}
