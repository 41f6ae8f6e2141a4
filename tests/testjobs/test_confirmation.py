"""Night after night through ``next_step`` and the records, with no Airflow and no S3."""

from datetime import timedelta

import pytest

from mlfleet.testjobs.history.records import RunRecord
from mlfleet.testjobs.history.series import Series, points_of
from mlfleet.testjobs.history.store import Past
from mlfleet.testjobs.judge.baseline import regressions, with_history
from mlfleet.testjobs.judge.metrics.sketch import Sketch
from mlfleet.testjobs.model import MetricReading, Outcome, Result
from mlfleet.testjobs.run.policy import next_step
from tests.testjobs.samples import NOON, OWNER, expectation, settings

HIGHER = {"better": "higher"}


class Nightly:
    """One test, after five good nights with the image "good"."""

    def __init__(self):
        self.series, self._day = Series(), 0
        for speed in (100, 100.2, 99.9, 100.1, 100):
            self.run(speed)

    def run(self, *jobs, record=True, speed=HIGHER, unit="", image="good", **fields):
        """Return the verdict, which must take exactly these jobs. Each is a value, or a verdict with no value."""
        self._day += 1
        run = settings(started_at=NOON + timedelta(days=self._day), record=record)
        test = expectation(thresholds={"speed": speed}, image=image, **fields)
        past, outcomes = Past({self.series.key: self.series} if self.series.points else {}), []
        for job in jobs:
            (order,) = next_step(test, outcomes, past, run)
            result = Result(test=test, verdict=job if isinstance(job, str) else "passed", reason="")
            if not isinstance(job, str):
                reading = MetricReading(name="speed", value=job, unit=unit, sketch=Sketch(count=self._day))
                result = result.but(completed=True, readings=[reading])
            outcomes.append(Outcome(order=order, result=result))
        result = with_history(next_step(test, outcomes, past, run), self.series, past, run)
        if record:
            self.series.points += points_of(RunRecord.of(OWNER, run, [result], ""), str(self._day))
            self.series.prune()
        return result


@pytest.fixture
def nightly():
    return Nightly()


@pytest.mark.parametrize(
    ("retries", "jobs", "verdict"),
    [
        (0, (50, "no capacity"), "no capacity"),
        (0, (50, 50, "infrastructure failed"), "infrastructure failed"),
        (0, (50, "test failed"), "test failed"),
        (2, (50, "test failed", "test failed", "test failed"), "test failed"),
        (1, (50, "test failed", 100), "passed"),
        (2, ("test failed", 50, 50, 50), "regressed"),
    ],
)
def test_a_suspect_passes_only_on_a_good_rerun(nightly, retries, jobs, verdict):
    assert nightly.run(*jobs, retries=retries).verdict == verdict
    assert len(nightly.series.trend("speed", {}).good) == 5 + (verdict == "passed")


@pytest.mark.parametrize(
    ("speed", "loss", "reruns", "verdict"),
    [(100, None, 1, "test failed"), (100, 9, 3, "test failed"), (30, 0.5, 2, "regressed")],
)
def test_a_rerun_that_failed_can_confirm_a_suspect_but_not_clear_it(nightly, speed, loss, reruns, verdict):
    test = expectation(thresholds={"speed": HIGHER | {"min": 40}, "loss": {"max": 1}}, image="good")
    past, run = Past({nightly.series.key: nightly.series}), settings(started_at=NOON + timedelta(days=9))

    def job(verdict, speed, loss):
        readings = [MetricReading(name="speed", value=speed, min=40), MetricReading(name="loss", value=loss, max=1)]
        return Outcome(result=Result(test=test, verdict=verdict, reason="", completed=True, readings=readings))

    outcomes = [job("passed", 50, 0.5)] + [job("test failed", speed, loss)] * reruns
    assert isinstance(next_step(test, outcomes[:-1], past, run), list)
    assert next_step(test, outcomes, past, run).verdict == verdict


def test_a_regression_says_nothing_of_the_baselines_own_image_or_of_a_pull_requests(nightly):
    nightly.run(85, 85, 85, image="bad")
    assert nightly.run(85, 100, record=False).notes == ["A suspect value of speed was a one-off; 2 jobs gave 85, 100"]
    assert nightly.run(100, record=False).notes == []
    assert nightly.run(85, 100, image="fix", record=False).verdict == "passed"
    assert "still 15.0% below" in nightly.run(85, image="next").reason
    assert nightly.run(85, 100).verdict == "passed"


def test_a_regression_that_deepens_is_confirmed_again(nightly):
    nights = [nightly.run(*speeds) for speeds in ([98] * 3, [98], [73, 98], [73] * 3, [74])]
    assert [regressions(each)["speed"] for each in nights] == [2, 2, 2, 27, 27]
    assert nights[3].reason.startswith("speed has worsened from 98 to 73, 27.0% below its baseline of 100")


def test_reading_a_metric_in_another_way_starts_a_series_for_it_and_going_back_resumes(nightly):
    median = nightly.run(50, speed=HIGHER | {"take": "median"})
    assert median.notes[-1] == "A new series for speed: it is not read in the same way as before"
    assert nightly.run(50, 50, 50, speed=HIGHER | {"min": 1, "tolerance": "2%"}).verdict == "regressed"


@pytest.mark.parametrize(("how_read", "count"), [({}, 5), ({"regex": "(.)"}, 5), ({"take": "median"}, 0)])
def test_values_from_the_first_release_are_last_values(nightly, how_read, count):
    for point in nightly.series.points:
        point.metric("speed").how_read = None
    assert len(nightly.series.trend("speed", how_read).good) == count


def test_a_unit_that_changed_since_the_last_good_run_fails_until_it_is_declared(nightly):
    for _ in range(2):
        changed = nightly.run(1.9, unit="s", speed={"max": 1000})
        assert changed.verdict == "test failed"
        assert changed.reason.startswith("speed is printed in s, but with no unit in the last good run")
    assert nightly.run(1.9, unit="s", speed={"unit": "s"}).verdict == "passed"


def test_only_the_last_good_runs_keep_their_sketches(nightly):
    nightly.run(85, 85, 85)
    assert nightly.series.last_good("speed", {}).sketch.count == 5
    assert sum(bool(point.metric("speed").sketch) for point in nightly.series.points) == 2
