"""``mlfleet test``: run ``training_tests`` from CI through Airflow's REST API, and exit with its verdict."""

from __future__ import annotations

import argparse
import base64
import gzip
import shutil
import tempfile
from collections.abc import Mapping
from itertools import count, takewhile
from pathlib import Path
from typing import Any

from mlfleet.cli import selection
from mlfleet.cli.airflow_api import DagRun
from mlfleet.cli.following import Exit, add_options, exit_code, follow_run, leave_junit
from mlfleet.cli.progress import Progress


def configure(parser: argparse.ArgumentParser) -> None:
    parser.epilog = (
        "The login is MLFLEET_AIRFLOW_TOKEN, or MLFLEET_AIRFLOW_USER and MLFLEET_AIRFLOW_PASSWORD. Exits with 0 if "
        "the run passed, 1 if a test failed or regressed, 2 for a wrong request, and 3 if there is no verdict. "
        "Ctrl-C or SIGTERM ends the run and its jobs."
    )
    add_options(parser)
    add = parser.add_argument
    add("tests", nargs="*", metavar="TEST", help="the tests to run; all by default")
    add("--tag", action="append", default=[], help="run the tests that have this tag; may be repeated")
    add("--set", action="append", default=[], metavar="NAME=VALUE", help="override one of the matrix's variables")
    add("--supersede", metavar="KEY", help="end any older run that has this key, such as a pull request's number")
    add("--junit", type=Path, metavar="FILE", help="write the JUnit report here")
    add("--record", action=argparse.BooleanOptionalAction, help="whether the run feeds the baselines")


def run(args: argparse.Namespace) -> int:
    return follow_run(args, args.dag, _conf, _conclude, ("junit", "html"), leave_junit)


def _conf(args: argparse.Namespace) -> dict[str, Any]:
    conf = {
        "tests": args.tests,
        "matrix": args.matrix,
        "tags": args.tag,
        "variables": selection.variables(args),
        "supersede": args.supersede,
    }
    return {name: value for name, value in conf.items() if value} | (
        {} if args.record is None else {"record": args.record}
    )


def _conclude(run: DagRun, progress: Progress, files: Mapping[str, Path], stopped: str) -> tuple[Exit, str]:
    """Show and save the report. Return the exit code, and what the report alone does not explain."""
    if newer := run.xcom("supersede", "superseded_by"):
        stopped = stopped or f"Superseded by the newer run {newer}"
    if not (result := run.xcom("report")):
        failures = (run.xcom(task_id, "outcome") or {} for task_id in ("plan", "supersede", "report"))
        failure = next((each for each in failures if "message" in each), {"message": "The run left no report"})
        return Exit.NO_VERDICT, f"{stopped or failure['message']}: {run.link}"
    progress.conclude(result)
    for kind, file in files.items():
        if (text := run.xcom("report", kind)) is None:
            return Exit.NO_VERDICT, f"The report task published no {kind}; upgrade mlfleet in Airflow"
        if kind != "junit" or not _save_junit_from_parts(run, file):
            file.write_text(text, encoding="utf-8", errors="replace")
    progress.console.print(f"Report: {files.get('html', result['html_uri'])}", soft_wrap=True)
    code = exit_code(result)
    if code is Exit.PASSED:
        return code, ""
    return (Exit.NO_VERDICT, stopped) if stopped else (code, "")


def _save_junit_from_parts(run: DagRun, file: Path) -> bool:
    """A file with too many cases for one XCom is also published whole: gzipped, cut, and in base64."""
    with tempfile.TemporaryFile() as packed:
        for part in takewhile(bool, (run.xcom("report", f"junit_part_{number}") for number in count())):
            packed.write(base64.b64decode(part))
        if not packed.tell():
            return False
        packed.seek(0)
        with gzip.GzipFile(fileobj=packed, mode="rb") as whole, file.open("wb") as saved:
            shutil.copyfileobj(whole, saved)
    return True
