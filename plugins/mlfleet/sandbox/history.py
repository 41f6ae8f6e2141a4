"""Four weeks of made-up nights for the shipped examples, so that the Tests view has something to show.

Each record says that it is simulated. A test that is not one of the examples gets none.
"""

from __future__ import annotations

import random
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from datetime import datetime, timedelta

from mlfleet.core.aws.account import Aws
from mlfleet.core.clock import utcnow
from mlfleet.testjobs.history.records import MetricRecord, ResultRecord, RunRecord
from mlfleet.testjobs.history.rule import MetricStatus, Trend, compare
from mlfleet.testjobs.history.store import History
from mlfleet.testjobs.matrix.model import Cell, Matrix
from mlfleet.testjobs.model import Verdict

NIGHTS = 28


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
    ("matmul", "frameworks/matmul.py"): _Story({"precise_bits": (21.8, 0.1)}, slump=range(6, 10)),
    ("checks", "frameworks/checks/run.py"): _Story(flakiness=0.02),
}
_NIGHT_WITHOUT_GPUS = 17
_SLUMP = 0.87


async def simulate(aws: Aws, name: str, matrix: Matrix) -> None:
    history = History(aws, matrix.artifacts)
    for record in simulated_runs(name, matrix, utcnow()):
        await history.write(record)


def simulated_runs(name: str, matrix: Matrix, now: datetime) -> Iterator[RunRecord]:
    """Yield a record for each night up to the last one before ``now``, the oldest first."""
    stories = [(test, story) for test in matrix.tests if (story := _STORIES.get((test.family, test.script or "")))]
    last = (now - timedelta(hours=3)).replace(hour=2, minute=0, second=0, microsecond=0)
    last -= timedelta(days=last > now)
    nights = zip(*(_results(test, story, matrix) for test, story in stories), strict=True)
    for back, tests in zip(reversed(range(NIGHTS)), nights, strict=False):
        at = last - timedelta(days=back)
        run = {"deployment": "sandbox", "dag_id": "training_tests", "run_id": f"simulated__{at:%Y-%m-%d}"}
        yield RunRecord.model_validate(run | {"started_at": at, "matrix": name, "simulated": True, "tests": tests})


def _results(test: Cell, story: _Story, matrix: Matrix) -> Iterator[ResultRecord]:
    chance, on_gpu = random.Random(test.name), test.instance_type.startswith("ml.g")
    earlier: dict[str, list[tuple[float, MetricStatus]]] = {name: [] for name in story.metrics if name in test.metrics}
    for back in reversed(range(NIGHTS)):
        result = ResultRecord(
            **test.model_dump(include={"name", "owner", "instance_type", "instances", "quarantine", "image"}),
            verdict=Verdict.PASSED,
            variables=matrix.variables,
            instance_hours=0,
        )
        if back == _NIGHT_WITHOUT_GPUS and on_gpu:
            result.verdict, result.reason = Verdict.NO_CAPACITY, f"no {test.instance_type} could be had"
            yield result
            continue
        for name, values in earlier.items():
            level, noise = story.metrics[name]
            level *= _SLUMP if back in story.slump and on_gpu else 1
            result.metrics.append(_metric(name, [chance.gauss(level, noise) for _ in range(3)], values, test))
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


def _metric(name: str, jobs: list[float], earlier: list[tuple[float, MetricStatus]], test: Cell) -> MetricRecord:
    """Judge a night's value by the real rule, and add it to ``earlier``."""
    if not test.metrics[name].better or test.quarantine:
        return MetricRecord(name=name, value=jobs[0])
    found = compare(Trend.of(earlier), jobs, test.metrics[name])
    earlier.append((found.value, found.status))
    return MetricRecord(name=name, **found.model_dump(include={"value", "status", "baseline", "margin"}))
