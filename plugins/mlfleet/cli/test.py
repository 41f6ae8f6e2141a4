"""``mlfleet test``: run ``training_tests`` from CI through Airflow's REST API, and exit with its verdict."""

from __future__ import annotations

import argparse
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

from mlfleet.cli import markdown, selection, starting
from mlfleet.cli.airflow_api import DagRun
from mlfleet.cli.following import add_options, follow_run, guarded
from mlfleet.cli.progress import Progress, one_line
from mlfleet.core.errors import WrongRequest


def configure(parser: argparse.ArgumentParser) -> None:
    parser.epilog = (
        "The login is MLFLEET_AIRFLOW_TOKEN, or MLFLEET_AIRFLOW_USER and MLFLEET_AIRFLOW_PASSWORD. Exits with 0 if "
        "the run passed, 1 if a test failed or regressed, 2 for a wrong request, and 3 if there is no verdict. "
        "Ctrl-C or SIGTERM ends the run and its jobs."
    )
    add_options(parser)
    selection.add_options(parser, local=False)
    add = parser.add_argument
    add("--supersede", metavar="KEY", help="end any older run that has this key, such as a pull request's number")
    add("--junit", type=Path, metavar="FILE", help="write the JUnit report here")
    add("--upload", action="store_true", help="test the matrix and the code of this checkout, from ./include")
    add("--again", metavar="RUN", help="run only the tests that did not pass in this run, given by its id or its link")
    add("--record", action=argparse.BooleanOptionalAction, help="whether the run feeds the baselines")


def run(args: argparse.Namespace) -> int:
    return guarded(args, partial(follow_run, args, args.dag, _conf, _show, start=starting.start))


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


def _show(run: DagRun, progress: Progress, result: Mapping[str, Any], stopped: str) -> str:
    progress.conclude(result)
    notices = starting.checkout_notice(run)
    for notice in notices:
        progress.console.print(one_line(notice), style="bold yellow", soft_wrap=True)
    if stopped:
        return markdown.summary({**result, "status": "no verdict"}, run.link, [stopped, *notices])
    return markdown.summary(result, run.link, notices)
