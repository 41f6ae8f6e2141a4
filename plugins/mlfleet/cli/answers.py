"""What ``mlfleet compare`` and ``mlfleet bisect`` share: their options, and how they show and save an answer."""

from __future__ import annotations

import argparse
import json
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from mlfleet.cli import markdown
from mlfleet.cli.airflow_api import DagRun
from mlfleet.cli.following import Exit, add_options, follow_run
from mlfleet.cli.progress import Progress
from mlfleet.core.errors import WrongRequest
from mlfleet.core.text import printable

LOGIN = "It reaches Airflow as 'mlfleet test' does, and Ctrl-C or SIGTERM ends the run and its jobs."


def add_answer_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--max-jobs", type=int, metavar="N", help="the most jobs for one test; by default 30")
    add("--json", action="store_true", help="print the answer as JSON, and the progress on standard error")
    add("--markdown", type=Path, metavar="FILE", help="write the answer here, for a pull request or a job's summary")
    add_options(parser)


def ask(
    args: argparse.Namespace, conf: Callable[[argparse.Namespace], dict[str, Any]], exits: Mapping[str, Exit]
) -> int:
    """Run the DAG of this command. ``exits`` has the code of each answer that is not "no verdict"."""

    def whole_conf(args: argparse.Namespace) -> dict[str, Any]:
        given = conf(args) | {"matrix": args.matrix, "max_jobs": args.max_jobs}
        # What a CI variable that is not set expands to.
        for name in (name for name, value in given.items() if value == "" or (isinstance(value, list) and "" in value)):
            raise WrongRequest(f"{name}: it is empty, or one of its values is; give a value or leave it out")
        return {name: value for name, value in given.items() if value not in (None, [], {})}

    def conclude(run: DagRun, progress: Progress, files: Mapping[str, Path], stopped: str) -> tuple[Exit, str]:
        if not (result := run.xcom("report")):
            failures = (run.xcom(task_id, "outcome") or {} for task_id in ("plan", "report"))
            failure = next((each["message"] for each in failures if "message" in each), "The run left no report")
            return Exit.NO_VERDICT, f"{stopped or failure}: {run.link}"
        lines = [printable(f"{test['name']}: {test['sentence']}") for test in result["tests"]]
        spent = f"{result['jobs']} jobs" + ("" if result["cost"] is None else f", costing {result['cost']:,.2f}")
        for kind, file in files.items():
            text = (
                run.xcom("report", "html")
                if kind == "html"
                else markdown.answer(result["answer"], lines, spent, run.link)
            )
            file.write_text(text or "", encoding="utf-8", errors="replace")
        report = f"Report: {files.get('html', result['html_uri'])}"
        progress.console.print("", *(f"- {line}" for line in lines), f"{spent}. {report}", sep="\n", soft_wrap=True)
        if args.json:
            print(json.dumps(result, indent=1))
        return (Exit.NO_VERDICT, stopped) if stopped else (exits.get(result["answer"], Exit.NO_VERDICT), "")

    return follow_run(args, f"{args.dag}_{args.command}", whole_conf, conclude, ("html", "markdown"))
