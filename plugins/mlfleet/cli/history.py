"""``mlfleet history``: show the tests' trends, or accept a new level. It uses the AWS SDK's own credentials."""

from __future__ import annotations

import argparse
import difflib
import json
import sys
from collections.abc import Iterator, Sequence
from typing import Any

from mlfleet.core.aws.account import Aws
from mlfleet.core.clients.retry import patiently
from mlfleet.core.clients.shared import run_sync
from mlfleet.core.clock import utcnow
from mlfleet.core.errors import WrongRequest
from mlfleet.core.text import printable, table
from mlfleet.testjobs.history.records import MetricRecord
from mlfleet.testjobs.history.series import Point, Series
from mlfleet.testjobs.history.store import History, Past
from mlfleet.testjobs.matrix.fields import normal_name
from mlfleet.testjobs.matrix.model import load_matrix
from mlfleet.testjobs.publish.report import number

_PATIENCE_SECONDS = 60
_BARS = "▁▂▃▄▅▆▇█"


def configure(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [TEST] [options]\n       %(prog)s accept TEST [options]"
    add = parser.add_argument
    add("test", nargs="?", metavar="TEST", help="show this test's runs; by default, a line for each test's metrics")
    add("accepted", nargs="?", metavar="accept TEST", help="make the present level of its metrics the baseline")
    add("--matrix", default="training_tests.yaml", metavar="PATH", help="the matrix whose artifacts hold the history")
    add("--artifacts", metavar="S3_URI", help="that folder itself, in place of a matrix")
    add("--region", help="default: the AWS SDK's")
    add("--json", action="store_true", help="print JSON instead of a table")


def run(args: argparse.Namespace) -> int:
    if (args.test == "accept") != (args.accepted is not None):
        raise WrongRequest("name one test: 'mlfleet history TEST' or 'mlfleet history accept TEST'")
    if args.artifacts and not args.artifacts.startswith("s3://"):
        raise WrongRequest("--artifacts: give s3://bucket/prefix, as in the matrix")
    artifacts = args.artifacts or load_matrix(args.matrix)[0].artifacts
    history = History(Aws(conn_id=None, region_name=args.region), artifacts)
    past = run_sync(patiently(history.read, _PATIENCE_SECONDS))
    for line in past.skipped:
        print(f"mlfleet history: {line}", file=sys.stderr)
    name = args.accepted or args.test
    series = _series_of(past, name) if name else [past.series[key] for key in sorted(past.series)]
    series = [each for each in series if each.runs]
    if args.accepted:
        now = utcnow()
        record = run_sync(patiently(lambda: history.accept(series, now), _PATIENCE_SECONDS))
        value: Any = record.model_dump(mode="json")
        text = "\n".join(
            f"{test.name} on {test.series.machines}: the baseline of {metric.name} is now {number(metric.value)}"
            for test in record.tests
            for metric in test.metrics
        )
    else:
        value = [_as_json(each) for each in series]
        text = "\n\n".join(map(_runs_table, series)) if name else _overview(series, artifacts)
    print(json.dumps(value, indent=2) if args.json else "\n".join(map(printable, text.split("\n"))))
    return 0


def _series_of(past: Past, name: str) -> list[Series]:
    if found := past.of_test(normal_name(name)):
        return found
    nearest = difflib.get_close_matches(name[:100], {key.name for key in past.series}, n=1, cutoff=0.4)
    hint = f"did you mean {nearest[0]!r}?" if nearest else "'mlfleet history' lists those that it has"
    raise WrongRequest(f"the history has no test {name[:100]!r}; {hint}")


def _as_json(series: Series) -> dict[str, Any]:
    left_out = {"file_name", "reason", *series.key._fields}
    passed, judged = series.pass_rate
    runs = [point.model_dump(mode="json", exclude=left_out) for point in series.runs]
    return series.key._asdict() | {"passed": passed, "judged": judged, "runs": runs}


def _overview(series: Sequence[Series], artifacts: str) -> str:
    if not series:
        return f"No run is recorded under {artifacts} yet"
    headings = ("TEST", "ON", "LAST RUN", "VERDICT", "PASSED", "METRIC", "LAST", "BASELINE", "STATUS", "TREND")
    return table(headings, [row for each in series for row in _overview_rows(each)])


def _overview_rows(series: Series) -> Iterator[Sequence[str]]:
    last = series.runs[-1]
    test = [last.name, series.key.machines, _day(last), _verdict(last), "{} of {}".format(*series.pass_rate)]
    for name in series.metric_names:
        values = [metric for point in series.judged if (metric := point.metric(name))]
        latest = values[-1]
        accepted = series.points[-1].metric(name) if not series.points[-1].verdict else None
        baseline, status = (accepted.value, accepted.status) if accepted else (latest.baseline, latest.status)
        level = "" if baseline is None else number(baseline)
        yield [*test, name, number(latest.value), level, status or "", _trend(values)]
        test = [""] * len(test)
    if not series.metric_names:
        yield test + [""] * 5


def _runs_table(series: Series) -> str:
    def cell(metric: MetricRecord | None) -> str:
        remark = f" ({metric.status})" if metric and metric.status not in (None, "new", "steady") else ""
        return number(metric.value) + remark if metric else ""

    names, since = series.metric_names, series.runs[0].started_at
    rows = [
        [_day(point), _verdict(point), *(cell(point.metric(name)) for name in names), point.run_id, point.image]
        for point in series.points
        if point.started_at >= since
    ]
    headings = ("DAY (UTC)", "VERDICT", *names, "RUN", "IMAGE")
    return f"{series.key.name} on {series.key.machines}\n{table(headings, rows)}"


def _day(point: Point) -> str:
    return f"{point.started_at:%Y-%m-%d}"


def _verdict(point: Point) -> str:
    return (point.verdict or "accepted") + " on retry" * point.passed_on_retry + " (simulated)" * point.simulated


def _trend(metrics: Sequence[MetricRecord]) -> str:
    values = [metric.value for metric in metrics]
    lowest, span = min(values), max(values) - min(values) or 1
    return "".join(_BARS[round((value - lowest) / span * (len(_BARS) - 1))] for value in values)
