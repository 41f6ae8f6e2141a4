"""``mlfleet demo``: one run of ``training_tests`` on a real scheduler, against the sandbox."""

from __future__ import annotations

import argparse
import time
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.table import Table
from rich.text import Text

from mlfleet.core.errors import FleetError, WrongRequest
from mlfleet.core.identity import Owner
from mlfleet.sandbox.live import Run
from mlfleet.sandbox.workspace import Workspace
from mlfleet.testjobs import report

DAG_ID = "training_tests"
_SETTINGS = {
    # Unpausing the DAG must not start the nightly run as well.
    "AIRFLOW__SCHEDULER__USE_JOB_SCHEDULE": "false",
    "AIRFLOW__DAG_PROCESSOR__MIN_FILE_PROCESS_INTERVAL": "3600",
}
_BUSY = ("running", "deferred")
_ENDED = ("success", "failed", "up_for_retry")


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("tests", nargs="*", metavar="TEST", help="the tests to run; all by default")


def run(args: argparse.Namespace) -> int:
    progress = Progress()
    with Workspace(Path.cwd(), "demo") as workspace:
        progress.say("sandbox", "Starting S3, SageMaker and AIStore on 127.0.0.1")
        sandbox = workspace.start_sandbox(fleets=False)
        progress.names = _check(workspace, args.tests)
        pools = ", ".join(f"{limit} {instance_type}" for instance_type, limit in sandbox.limits.items())
        progress.say("sandbox", f"The pool has {pools} for {len(progress.names)} of the matrix's tests")
        progress.say("airflow", "Starting a scheduler, a triggerer and an API server")
        airflow = workspace.start_airflow(_SETTINGS)
        try:
            dag_run = airflow.trigger(DAG_ID, {"tests": args.tests})
            state = progress.follow(dag_run)
        except (RuntimeError, TimeoutError) as error:
            raise FleetError(str(error)) from error
        if result := dag_run.xcom("report"):
            for name, key in (("report.html", "html_uri"), ("junit.xml", "junit_uri")):
                (workspace.folder / name).write_bytes(sandbox.read(result[key]))
            progress.console.print("", _verdicts(result["tests"]), "", result["summary"], sep="\n")
            progress.console.print(f"Report: {workspace.folder / 'report.html'}", soft_wrap=True)
        if state != "success":
            progress.console.print(f"The run failed. Its logs are in {airflow.home.folder / 'logs'}", soft_wrap=True)
    return 0 if state == "success" else 1


def _check(workspace: Workspace, tests: list[str]) -> list[str]:
    """Refuse now what the plan task would refuse once Airflow is up, and return the tests' names."""
    from mlfleet.sandbox.world import MATRIX_FILE
    from mlfleet.testjobs.plan import make_plan

    if not (dag_file := workspace.dags / f"{DAG_ID}.py").exists():
        raise WrongRequest(f"There is no {dag_file}")
    owner = Owner(deployment="sandbox", dag_id=DAG_ID, task_id="plan", run_id="check")
    return [test.name for test in make_plan(workspace.include / MATRIX_FILE, tests, owner).picked]


class Progress:
    """A line for each change in a task's status."""

    def __init__(self) -> None:
        self.console = Console(markup=False, highlight=False, emoji=False)
        self.names: list[str] = []
        self._began = time.monotonic()
        self._said: dict[tuple[str, int], str] = {}
        self._settled: set[tuple[str, int, int]] = set()

    def say(self, who: str, what: str, style: str = "") -> None:
        line = Text.assemble(
            (f"{time.monotonic() - self._began:4.0f} s  ", "dim"), (f"{who:<22} ", "bold"), (what, style)
        )
        self.console.print(line, soft_wrap=True)

    def follow(self, run: Run) -> str:
        """Show the run until it has ended, and return its state."""
        while True:
            run.airflow.check_running()
            state = run.state()
            for task in sorted(run.tasks(), key=lambda task: (task["end_date"] or "later", task["map_index"])):
                self._show(run, task)
            if state in ("success", "failed"):
                return state
            time.sleep(1)

    def _show(self, run: Run, task: dict[str, Any]) -> None:
        task_id, index, state = task["task_id"], task["map_index"], task["state"]
        if state not in _BUSY + _ENDED or (task_id, index, task["try_number"]) in self._settled:
            return
        status, style = run.xcom(task_id, "status", index), ""
        if state in _ENDED:
            self._settled.add((task_id, index, task["try_number"]))
        if state in _ENDED and state != "success":
            status = (run.xcom(task_id, "outcome", index) or {}).get("message", "Failed")
            status, style = status + (" (will retry)" if state == "up_for_retry" else ""), "yellow"
        if status and self._said.get((task_id, index)) != status:
            self._said[task_id, index] = status
            stage = task_id.rpartition(".")[2]
            self.say(f"{self.names[index]} {stage}" if 0 <= index < len(self.names) else stage, status, style)


def _verdicts(tests: list[dict[str, Any]]) -> Table:
    table = Table("Test", "Verdict", "Queued", "Metrics", box=None, pad_edge=False)
    for test in tests:
        colour = "green" if test["verdict"] == "passed" else "red" if test["fails_the_run"] else "yellow"
        verdict = test["verdict"] + (" (quarantine)" if test["quarantine"] else "")
        metrics = ", ".join(f"{name} {report.number(value)}" for name, value in test["metrics"].items())
        table.add_row(Text(test["name"]), Text(verdict, colour), report.duration(test["queue_seconds"]), Text(metrics))
    return table
