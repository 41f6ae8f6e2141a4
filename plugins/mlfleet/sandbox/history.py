"""Four weeks of made-up nights for the shipped examples, so that the Tests view has something to show.

Each record says that it is simulated. A test that is not one of the examples gets none. One example's
slump has its culprit among simulated builds in the sandbox's ECR, for ``mlfleet bisect`` to find.
"""

from __future__ import annotations

import random
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime, timedelta
from pathlib import Path

from mlfleet.core.aws.account import Aws
from mlfleet.core.clock import utcnow
from mlfleet.core.identity import Owner
from mlfleet.sandbox import images
from mlfleet.sandbox.aws import AwsStandIn
from mlfleet.testjobs.cause.control import fall_key
from mlfleet.testjobs.cause.model import Cause, Diagnosis
from mlfleet.testjobs.history.records import MetricRecord, ResultRecord, RunRecord
from mlfleet.testjobs.history.rule import MOST_JOBS, MetricStatus, Trend, compare
from mlfleet.testjobs.history.store import History
from mlfleet.testjobs.matrix.model import Matrix
from mlfleet.testjobs.model import Expectation, Verdict
from mlfleet.testjobs.run.plan import make_plan

NIGHTS = 28
_SLUMP_NIGHTS = range(6, 10)
#: The nights before the slump ran the first of these builds, and its own nights the last.
_BUILDS, _CULPRIT = 12, 8


@dataclass(frozen=True)
class _Story:
    #: What the script really prints, and the noise to put on it.
    metrics: Mapping[str, tuple[float, float]] = field(default_factory=dict)
    #: The nights, counted back from the last, on which it did worse on a GPU.
    slump: range = range(0)
    always_fails: str = ""
    flakiness: float = 0.0


_STORIES = {
    ("linear", "digits/train.py"): _Story({"accuracy": (0.95, 0.003), "loss": (0.19, 0.004)}, flakiness=0.04),
    ("hidden-layer", "digits/train.py"): _Story({"accuracy": (0.975, 0.002), "loss": (0.09, 0.003)}),
    ("unshuffled", "digits/train.py"): _Story(
        {"accuracy": (0.13, 0.01), "loss": (3.2, 0.03)}, always_fails="accuracy is below 0.9"
    ),
    ("allreduce", "frameworks/allreduce.py"): _Story({"records": (1797, 0)}, flakiness=0.08),
    ("matmul", "frameworks/matmul.py"): _Story({"precise_bits": (21.8, 0.1)}, slump=_SLUMP_NIGHTS),
    ("checks", "frameworks/checks/run.py"): _Story(flakiness=0.02),
}
_NIGHT_WITHOUT_GPUS = 17
_SLUMP = 0.87
_PLANNER = Owner(deployment="sandbox", dag_id="training_tests", task_id="plan", run_id="simulated")


def push_builds(aws: AwsStandIn, matrix: Matrix) -> dict[str, list[str]]:
    """Push the builds that led into the slump. Return their digests, by the image that they are earlier builds of."""
    slumps = {key for key, story in _STORIES.items() if story.slump}
    named = sorted({test.image for test in matrix.tests if (test.family, test.script) in slumps})
    return {
        image: [
            images.push(aws, image.replace(":nightly", f":simulated-{number:02}"), _contents(number))
            for number in range(1, _BUILDS + 1)
        ]
        for image in named
        if ":nightly" in image
    }


def _contents(build: int) -> images.Contents:
    packages = {"simulated-kernels": "2.23" if build >= _CULPRIT else "2.21", "simulated-tools": f"1.{build // 5}"}
    return images.Contents(environment={"MATMUL_INPUT_BITS": "18"} if build >= _CULPRIT else {}, packages=packages)


async def simulate(
    aws: Aws, path: Path, matrix: Matrix, digests: Mapping[str, str], builds: Mapping[str, Sequence[str]]
) -> None:
    """:param digests: those of the matrix's images today. ``builds`` is from ``push_builds``."""
    history = History(aws, matrix.artifacts)
    for back, record in zip(reversed(range(NIGHTS)), simulated_runs(path, matrix, utcnow()), strict=False):
        for test in record.tests:
            test.digest = digests.get(test.image, "")
            if (earlier := builds.get(test.image)) and back >= _SLUMP_NIGHTS.start:
                test.digest = earlier[-1 if back in _SLUMP_NIGHTS else 0]
                if test.verdict is Verdict.REGRESSED and back in _SLUMP_NIGHTS:
                    evidence = "The last good run's image, run again, gave its usual value (simulated)."
                    fall = fall_key(earlier[0], earlier[-1])
                    test.diagnosis = Diagnosis(cause=Cause.IMAGE, evidence=evidence, fall=fall)
        await history.write(record)


def simulated_runs(path: Path, matrix: Matrix, now: datetime) -> Iterator[RunRecord]:
    """Yield a record for each night up to the last one before ``now``, the oldest first."""
    told = {test.name: story for test in matrix.tests if (story := _STORIES.get((test.family, test.script or "")))}
    # From a real plan, so that the first real run differs from these only in what has really changed.
    planned = make_plan(path, list(told), _PLANNER).tests if told else []
    stories = [(each.test, told[each.test.name]) for each in planned]
    last = (now - timedelta(hours=3)).replace(hour=2, minute=0, second=0, microsecond=0)
    last -= timedelta(days=last > now)
    nights = zip(*(_results(test, story, matrix) for test, story in stories), strict=True)
    for back, tests in zip(reversed(range(NIGHTS)), nights, strict=False):
        at = last - timedelta(days=back)
        run = {"deployment": "sandbox", "dag_id": "training_tests", "run_id": f"simulated__{at:%Y-%m-%d}"}
        yield RunRecord.model_validate(run | {"started_at": at, "matrix": path.name, "simulated": True, "tests": tests})


def _results(test: Expectation, story: _Story, matrix: Matrix) -> Iterator[ResultRecord]:
    chance, on_gpu = random.Random(test.name), test.instance_type.startswith("ml.g")
    trends = {name: Trend() for name in story.metrics if name in test.thresholds}
    for back in reversed(range(NIGHTS)):
        result = ResultRecord.about(test, verdict=Verdict.PASSED, instance_hours=0)
        if back == _NIGHT_WITHOUT_GPUS and on_gpu:
            result.verdict, result.reason = Verdict.NO_CAPACITY, f"no {test.instance_type} could be had"
            yield result
            continue
        for name, trend in trends.items():
            level, noise = story.metrics[name]
            level *= _SLUMP if back in story.slump and on_gpu else 1
            result.metrics.append(_metric(name, [chance.gauss(level, noise) for _ in range(MOST_JOBS)], trend, test))
        if failure := story.always_fails or ("the script exited with 1" if chance.random() < story.flakiness else ""):
            result.passed_on_retry = bool(test.retries and not story.always_fails and chance.random() < 0.8)
            if not result.passed_on_retry:
                result.verdict, result.reason = Verdict.TEST_FAILED, failure
        elif worse := next((each for each in result.metrics if each.status is MetricStatus.REGRESSED), None):
            result.verdict = Verdict.REGRESSED
            result.reason = f"{worse.name} is {worse.value:.4g}, against its baseline of {worse.baseline:.4g}"
        result.instance_hours = test.instances * chance.uniform(0.2, 0.3) * (1 + result.passed_on_retry)
        price = matrix.prices.get(test.instance_type)
        result.cost = None if price is None else price * result.instance_hours
        yield result


def _metric(name: str, jobs: list[float], trend: Trend, test: Expectation) -> MetricRecord:
    """Judge a night by the real rule, on as many of its jobs as that asks for, and add it to the trend."""
    threshold = test.thresholds[name]
    if not threshold.better or test.quarantine:
        return MetricRecord(name=name, how_read=threshold.how_read, value=jobs[0])
    count = 1
    while (found := compare(trend, jobs[:count], threshold)).open:
        count += 1
    trend.add(found)
    return MetricRecord(name=name, how_read=threshold.how_read, **found.model_dump())
