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

from mlfleet.cli import markdown, selection, starting
from mlfleet.cli.airflow_api import DagRun
from mlfleet.cli.following import Exit, add_options, exit_code, follow_run, leave_junit
from mlfleet.cli.progress import Progress, one_line
from mlfleet.core.errors import WrongRequest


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
    add("--markdown", type=Path, metavar="FILE", help="write a summary for a pull request here")
    add("--upload", action="store_true", help="test the matrix and the code of this checkout, from ./include")
    add("--again", metavar="RUN", help="run only the tests that did not pass in this run, given by its id or its link")
    add("--record", action=argparse.BooleanOptionalAction, help="whether the run feeds the baselines")


def run(args: argparse.Namespace) -> int:
    return follow_run(args, args.dag, _conf, _conclude, ("junit", "html", "markdown"), _leave_cause, starting.start)


def _conf(args: argparse.Namespace) -> dict[str, Any]:
    if args.again is not None and not starting.run_id_in(args.again):
        raise WrongRequest("--again: it is empty; give it a value or leave it out")
    if args.upload and args.record:
        raise WrongRequest("--record: a run that tests an upload never feeds the baselines; drop one of the two")
    conf = {
        "tests": args.tests,
        "matrix": args.matrix,
        "tags": args.tag,
        "variables": selection.variables(args),
        "supersede": args.supersede,
        "again": args.again and starting.run_id_in(args.again),
        "upload": args.upload,
    }
    return {name: value for name, value in conf.items() if value} | (
        {} if args.record is None else {"record": args.record}
    )


def _conclude(run: DagRun, progress: Progress, files: Mapping[str, Path], stopped: str) -> tuple[Exit, str]:
    """Show and save the report. Return the exit code, and what the report alone does not explain."""
    if newer := run.xcom("supersede", "superseded_by"):
        stopped = stopped or f"Superseded by the newer run {newer}"
    elif limit := run.xcom("supersede", "overdue_after"):
        stopped = stopped or f"The run was stopped after {limit:g} s"
    if not (result := run.xcom("report")):
        failures = (run.xcom(task_id, "outcome") or {} for task_id in ("plan", "supersede", "report"))
        failure = next((each for each in failures if "message" in each), {"message": "The run left no report"})
        return Exit.NO_VERDICT, f"{stopped or failure['message']}: {run.link}"
    if not isinstance(result, Mapping):
        return (
            Exit.NO_VERDICT,
            "An XCom backend holds the report, where the REST API cannot read it; upgrade mlfleet in Airflow",
        )
    progress.conclude(result)
    code = exit_code(result)
    code, why = (Exit.NO_VERDICT, stopped) if stopped and code is not Exit.PASSED else (code, "")
    notices = starting.checkout_notice(run)
    for kind, file in files.items():
        if kind == "markdown":
            shown = {**result, "status": "no verdict"} if why else result
            text = markdown.summary(shown, run.link, [*filter(None, [why]), *notices])
        # An earlier release gives an XCom backend's address in place of the file.
        elif not (text := str(run.xcom("report", kind))).lstrip().startswith("<"):
            return Exit.NO_VERDICT, f"The report task published no {kind} that can be read; upgrade mlfleet in Airflow"
        if kind != "junit" or not _save_junit_from_parts(run, file):
            file.write_text(text, encoding="utf-8", errors="replace")
    progress.console.print(f"Report: {files.get('html', result['html_uri'])}", soft_wrap=True)
    for notice in notices:
        progress.console.print(one_line(notice), style="bold yellow", soft_wrap=True)
    return code, why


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


def _leave_cause(files: Mapping[str, Path], why: str) -> None:
    leave_junit(files, why)
    if (page := files.get("markdown")) and not page.exists():
        page.write_text(markdown.without_report(why), encoding="utf-8")
