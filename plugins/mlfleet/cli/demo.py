"""``mlfleet demo``: one run of ``training_tests`` on a real scheduler, against the sandbox."""

from __future__ import annotations

import argparse
import time
from pathlib import Path
from typing import Any

from mlfleet.cli import slurm_demo
from mlfleet.cli.airflow_api import AirflowApi, DagRun
from mlfleet.cli.progress import Progress
from mlfleet.cli.up import login_variables
from mlfleet.core.errors import WrongRequest
from mlfleet.core.identity import Owner
from mlfleet.sandbox.live import LiveAirflow
from mlfleet.sandbox.workspace import Workspace

DAG_ID = "training_tests"
_SETTINGS = {
    # Unpausing the DAG must not start the nightly run as well.
    "AIRFLOW__SCHEDULER__USE_JOB_SCHEDULE": "false",
    "AIRFLOW__DAG_PROCESSOR__MIN_FILE_PROCESS_INTERVAL": "3600",
    "AIRFLOW__SCHEDULER__SCHEDULER_IDLE_SLEEP_TIME": "0.2",
}


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("tests", nargs="*", metavar="TEST", help="the tests to run; all by default")
    parser.add_argument("--slurm", action="store_true", help="run them on a private Slurm, which must be installed")


def run(args: argparse.Namespace) -> int:
    if args.slurm:
        slurm_demo.check_installed()
    progress = Progress()
    with Workspace(Path.cwd(), "demo") as workspace:
        progress.say("sandbox", "Starting S3, SageMaker and AIStore on 127.0.0.1")
        sandbox = workspace.start_sandbox(fleets=False)
        names, conf = _check(workspace, args.tests), {"tests": args.tests}
        slurm = slurm_demo.start(workspace, progress) if args.slurm else None
        if slurm:
            conf["matrix"] = slurm_demo.write_matrix(workspace)
        else:
            used = sandbox.matrix.largest_jobs if sandbox.matrix else {}
            pools = ", ".join(f"{limit} {kind}" for kind, limit in sandbox.limits.items() if kind in used)
            progress.say("sandbox", f"The pool has {pools} for {len(names)} of the matrix's tests")
        progress.say("airflow", "Starting a scheduler, a triggerer and an API server")
        airflow = workspace.start_airflow(_SETTINGS)
        if slurm:
            slurm.serve(airflow)
        dag_run, state = _follow(airflow, conf, progress)
        if slurm:
            slurm_demo.await_suspension(slurm, progress)
        if result := dag_run.xcom("report"):
            for name, key in (("report.html", "html_uri"), ("junit.xml", "junit_uri")):
                (workspace.folder / name).write_bytes(sandbox.read(result[key]))
            progress.conclude(result)
            progress.console.print(f"Report: {workspace.folder / 'report.html'}", soft_wrap=True)
        if state != "success":
            progress.console.print(f"The run failed. Its logs are in {airflow.home.folder / 'logs'}", soft_wrap=True)
    return 0 if state == "success" else 1


def _check(workspace: Workspace, tests: list[str]) -> list[str]:
    """Refuse now what the plan task would refuse once Airflow is up, and return the tests' names."""
    from mlfleet.sandbox.world import MATRIX_FILE
    from mlfleet.testjobs.run.plan import make_plan

    if not (dag_file := workspace.dags / f"{DAG_ID}.py").exists():
        raise WrongRequest(f"There is no {dag_file}")
    owner = Owner(deployment="sandbox", dag_id=DAG_ID, task_id="plan", run_id="check")
    return [test.name for test in make_plan(workspace.include / MATRIX_FILE, tests, owner).picked]


def _follow(airflow: LiveAirflow, conf: dict[str, Any], progress: Progress) -> tuple[DagRun, str]:
    """Start a run and show it. Return it with its final state."""
    airflow.unpause(DAG_ID)
    api = AirflowApi(airflow.home.url, login_variables(airflow), patience=60, warn=lambda _: airflow.check_running())
    dag_run = DagRun(api, DAG_ID, "demo")
    dag_run.start(conf)
    while not (state := progress.look(dag_run)):
        airflow.check_running()
        time.sleep(0.5)
    return dag_run, state
