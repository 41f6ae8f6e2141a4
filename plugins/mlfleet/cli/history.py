"""``mlfleet history``: show the tests' trends, or accept a new level. It uses the AWS SDK's own credentials."""

from __future__ import annotations

import argparse
import json
import sys
from collections.abc import Iterator, Sequence
from typing import Any

from mlfleet.core.airflow import settings
from mlfleet.core.aws.account import Aws
from mlfleet.core.clients.retry import patiently
from mlfleet.core.clients.shared import run_sync
from mlfleet.core.clock import utcnow
from mlfleet.core.errors import WrongRequest
from mlfleet.core.identity import fingerprint
from mlfleet.core.text import printable, suggestion, table
from mlfleet.project import MATRIX_FILE
from mlfleet.testjobs.history.records import MetricRecord
from mlfleet.testjobs.history.rule import WINDOW
from mlfleet.testjobs.history.series import Point, Series
from mlfleet.testjobs.history.store import History
from mlfleet.testjobs.matrix.catalogue import matrices
from mlfleet.testjobs.matrix.model import Matrix, load_matrix
from mlfleet.testjobs.matrix.values import normal_name
from mlfleet.testjobs.publish.report import number

_PATIENCE_SECONDS = 60
_BARS = "▁▂▃▄▅▆▇█"


def configure(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [TEST] [options]\n       %(prog)s accept TEST [options]"
    add = parser.add_argument
    add("test", nargs="?", metavar="TEST", help="show this test's runs; by default, a line for each test's metrics")
    add("accepted", nargs="?", metavar="accept TEST", help="make the present level of its metrics the baseline")
    add("--matrix", metavar="PATH", help=f"default: {MATRIX_FILE}, or else the one that has TEST")
    add("--artifacts", metavar="S3_URI", help="that folder itself, in place of a matrix")
    add("--region", help="default: the AWS SDK's")
    add("--json", action="store_true", help="print JSON instead of a table")


def run(args: argparse.Namespace) -> int:
    if (args.test == "accept") != (args.accepted is not None):
        raise WrongRequest("name one test: 'mlfleet history TEST' or 'mlfleet history accept TEST'")
    if args.artifacts and not args.artifacts.startswith("s3://"):
        raise WrongRequest("--artifacts: give s3://bucket/prefix, as in the matrix")
    name = normal_name(args.accepted or args.test)
    matrix = None if args.artifacts else load_matrix(args.matrix or _matrix_with(name))[0]
    artifacts = matrix.artifacts if matrix else args.artifacts
    history = History(Aws(conn_id=None, region_name=args.region), artifacts)
    past = run_sync(patiently(history.read, _PATIENCE_SECONDS))
    for line in past.skipped:
        print(f"mlfleet history: {line}", file=sys.stderr)
    series = [past.series[key] for key in sorted(past.series) if past.series[key].runs]
    series = _series_of(name, series, matrix) if name else series
    if args.accepted:
        now, series = utcnow(), _as_now_defined(name, series, matrix)
        record = run_sync(patiently(lambda: history.accept(name, series, now), _PATIENCE_SECONDS))
        value: Any = record.model_dump(mode="json")
        text = "\n".join(
            f"{test.name} on {test.series.machines}: the baseline of {metric.name} is now {number(metric.value)}"
            for test in record.tests
            for metric in test.metrics
        )
    else:
        value = [_as_json(each) for each in series]
        text = (
            "\n\n".join(_runs_table(each, _title(each, series)) for each in series)
            if name
            else _overview(series, artifacts)
        )
    print(json.dumps(value, indent=2) if args.json else "\n".join(map(printable, text.split("\n"))))
    return 0


def _matrix_with(name: str | None) -> str:
    """Return the path of the matrix that has this test. The default one comes first, and stands for an unknown test."""
    found = [
        path
        for path, matrix in (matrices(settings.include_folder()) if name else {}).items()
        if isinstance(matrix, Matrix) and any(name in (test.name, test.family) for test in matrix.tests)
    ]
    if len(found) > 1 and MATRIX_FILE not in found:
        raise WrongRequest(f"{' and '.join(found)} each have a test {name!r}; choose one with --matrix")
    return found[0] if len(found) == 1 else MATRIX_FILE


def _series_of(name: str, series: Sequence[Series], matrix: Matrix | None) -> list[Series]:
    """Return the series of a test, or of all its cells."""
    # Records of the first release do not name the family.
    cells = {test.name for test in matrix.tests if test.family == name} if matrix else set()
    if found := [each for each in series if each.key.name in cells or name in (each.key.name, each.runs[-1].family)]:
        return found
    hint = suggestion(name, sorted({each.key.name for each in series}))
    raise WrongRequest(f"the history has no test {name[:100]!r}; {hint}")


def _as_now_defined(name: str, series: Sequence[Series], matrix: Matrix | None) -> list[Series]:
    """Leave out a test's earlier definitions, and another matrix's test of the same name."""
    now = {test.name: test.definition for test in matrix.tests} if matrix else {}
    if found := [
        each for each in series if each.key.name not in now or each.runs[-1].definition in ({}, now[each.key.name])
    ]:
        return found
    raise WrongRequest(f"{name!r} has not run as its matrix now defines it, so there is no level to accept")


def _title(series: Series, among: Sequence[Series]) -> str:
    """Return its machines, and what tells it from the other definitions of its test."""
    twins = sum(each.key._replace(definition=()) == series.key._replace(definition=()) for each in among) > 1
    return series.key.machines + f", definition {fingerprint(series.key.definition, 4)}" * twins


def _as_json(series: Series) -> dict[str, Any]:
    left_out: dict[str, Any] = dict.fromkeys(("file_name", "reason", *series.key._fields), True)
    left_out["metrics"] = {"__all__": {"sketch"}}
    passed, judged = series.pass_rate
    runs = [point.model_dump(mode="json", exclude=left_out) for point in series.runs]
    return series.points[-1].model_dump(include={*series.key._fields}) | {
        "passed": passed,
        "judged": judged,
        "runs": runs,
    }


def _overview(series: Sequence[Series], artifacts: str) -> str:
    if not series:
        return f"No run is recorded under {artifacts} yet"
    headings = ("TEST", "ON", "LAST RUN", "VERDICT", "PASSED", "METRIC", "LAST", "BASELINE", "STATUS", "TREND")
    return table(headings, [row for each in series for row in _overview_rows(each, _title(each, series))])


def _overview_rows(series: Series, title: str) -> Iterator[Sequence[str]]:
    last = series.runs[-1]
    test = [last.name, title, _day(last), _verdict(last), "{} of {}".format(*series.pass_rate)]
    for name in series.metric_names:
        measured = series.measured(name, series.how_read(name))
        values = [metric for point, metric in measured if point.verdict][-WINDOW:]
        latest = values[-1]
        accepted = series.points[-1].metric(name) if not series.points[-1].verdict else None
        baseline, status = (accepted.value, accepted.status) if accepted else (latest.baseline, latest.status)
        level = "" if baseline is None else number(baseline)
        yield [*test, name, number(latest.value), level, status or "", _trend(values)]
        test = [""] * len(test)
    if not series.metric_names:
        yield test + [""] * 5


def _runs_table(series: Series, title: str) -> str:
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
    return f"{series.key.name} on {title}\n{table(headings, rows)}"


def _day(point: Point) -> str:
    return f"{point.started_at:%Y-%m-%d}"


def _verdict(point: Point) -> str:
    return (point.verdict or "accepted") + " on retry" * point.passed_on_retry + " (simulated)" * point.simulated


def _trend(metrics: Sequence[MetricRecord]) -> str:
    values = [metric.value for metric in metrics]
    lowest, span = min(values), max(values) - min(values) or 1
    return "".join(_BARS[round((value - lowest) / span * (len(_BARS) - 1))] for value in values)
