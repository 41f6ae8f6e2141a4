"""``mlfleet demo``: one run of ``training_tests`` on a real scheduler, against the sandbox."""

from __future__ import annotations

import argparse
import time
from pathlib import Path
from typing import Any

from mlfleet.cli import selection, slurm_demo
from mlfleet.cli.airflow_api import AirflowApi, DagRun
from mlfleet.cli.following import DAG_ID
from mlfleet.cli.progress import Progress
from mlfleet.cli.up import login_variables
from mlfleet.core.errors import WrongRequest
from mlfleet.core.identity import Owner
from mlfleet.sandbox.live import LiveAirflow
from mlfleet.sandbox.workspace import Workspace
from mlfleet.testjobs.run.plan import RunPlan, make_plan

_SETTINGS = {
    # Unpausing the DAG must not start the nightly run as well.
    "AIRFLOW__SCHEDULER__USE_JOB_SCHEDULE": "false",
    "AIRFLOW__DAG_PROCESSOR__MIN_FILE_PROCESS_INTERVAL": "3600",
    "AIRFLOW__SCHEDULER__SCHEDULER_IDLE_SLEEP_TIME": "0.2",
}


def configure(parser: argparse.ArgumentParser) -> None:
    selection.add_options(parser)
    parser.add_argument("--slurm", action="store_true", help="run them on a private Slurm, which must be installed")


def run(args: argparse.Namespace) -> int:
    if args.slurm:
        slurm_demo.check_installed()
    progress, variables = Progress(), selection.variables(args)
    conf = {"tests": args.tests, "matrix": args.matrix, "tags": args.tag, "variables": variables}
    with Workspace(Path.cwd(), "demo") as workspace:
        progress.say("sandbox", "Starting S3, SageMaker and AIStore on 127.0.0.1")
        sandbox = workspace.start_sandbox(fleets=False)
        plan = _check(workspace, conf)
        progress.say("matrix", plan.origin + ", with its tests moved to Slurm" * args.slurm)
        slurm = slurm_demo.start(workspace, progress) if args.slurm else None
        if slurm:
            conf["matrix"] = slurm_demo.write_matrix(workspace, args.matrix)
        else:
            used = plan.matrix.largest_jobs
            pools = ", ".join(f"{limit} {kind}" for kind, limit in sandbox.limits.items() if kind in used)
            progress.say("sandbox", f"The pool has {pools} for {len(plan.picked)} of the matrix's tests")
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


def _check(workspace: Workspace, conf: dict[str, Any]) -> RunPlan:
    """Refuse now what the plan task would refuse once Airflow is up."""
    if not (dag_file := workspace.dags / f"{DAG_ID}.py").exists():
        raise WrongRequest(f"There is no {dag_file}")
    owner = Owner(deployment="sandbox", dag_id=DAG_ID, task_id="plan", run_id="check")
    return make_plan(conf["matrix"], conf["tests"], owner, tags=conf["tags"], variables=conf["variables"])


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
