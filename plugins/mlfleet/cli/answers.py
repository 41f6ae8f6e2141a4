"""What ``mlfleet compare`` and ``mlfleet bisect`` share: their options, and how they show and save an answer."""

from __future__ import annotations

import argparse
import json
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from mlfleet.cli import markdown
from mlfleet.cli.airflow_api import DagRun
from mlfleet.cli.following import add_options, follow_run, guarded
from mlfleet.cli.progress import Progress
from mlfleet.core.errors import WrongRequest
from mlfleet.core.text import printable

LOGIN = "It reaches Airflow as 'mlfleet test' does, and Ctrl-C or SIGTERM ends the run and its jobs."


def add_answer_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--max-jobs", type=int, metavar="N", help="the most jobs for one test; by default 30")
    add("--json", action="store_true", help="print the answer as JSON, and the progress on standard error")
    add_options(parser)


def ask(args: argparse.Namespace, conf: Callable[[argparse.Namespace], dict[str, Any]]) -> int:
    """Run the DAG of this command, and return the exit code."""

    def whole_conf(args: argparse.Namespace) -> dict[str, Any]:
        given = conf(args) | {"matrix": args.matrix, "max_jobs": args.max_jobs}
        # What a CI variable that is not set expands to.
        for name in (name for name, value in given.items() if value == "" or (isinstance(value, list) and "" in value)):
            raise WrongRequest(f"{name}: it is empty, or one of its values is; give a value or leave it out")
        return {name: value for name, value in given.items() if value not in (None, [], {})}

    def show(run: DagRun, progress: Progress, result: Mapping[str, Any], stopped: str) -> str:
        lines = [printable(f"{test['name']}: {test['sentence']}") for test in result["tests"]]
        spent = f"{result['jobs']} jobs" + ("" if result["cost"] is None else f", costing {result['cost']:,.2f}")
        progress.console.print("", *(f"- {line}" for line in lines), spent, sep="\n", soft_wrap=True)
        if args.json:
            print(json.dumps(result, indent=1))
        return markdown.answer(result["answer"], lines, spent, run.link)

    return guarded(args, partial(follow_run, args, f"{args.dag}_{args.command}", whole_conf, show))
