"""``mlfleet up``: the sandbox and an Airflow with its UI, until Ctrl-C."""

from __future__ import annotations

import argparse
import socket
import time
from pathlib import Path

from mlfleet.cli import slurm_demo
from mlfleet.cli.airflow_api import PASSWORD_VARIABLE, URL_VARIABLE, USER_VARIABLE
from mlfleet.cli.progress import Progress
from mlfleet.core.errors import WrongRequest
from mlfleet.sandbox.airflow_home import USER
from mlfleet.sandbox.live import LiveAirflow
from mlfleet.sandbox.processes import wait_until
from mlfleet.sandbox.server import HOST
from mlfleet.sandbox.workspace import Workspace

_USUAL_PORT = 8080
_PIPELINE_DAGS = ("training_tests", "train_once", "train_and_evaluate", "reshard_once")


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--port", type=int, help=f"the UI's port; by default {_USUAL_PORT}, or any if that is taken")
    parser.add_argument("--slurm", action="store_true", help="start a private Slurm, which must be installed")


def run(args: argparse.Namespace) -> int:
    port = _choose_port(args.port)
    if args.slurm:
        slurm_demo.check_installed()
    with Workspace(Path.cwd(), "up") as workspace:
        print("Starting the sandbox and Airflow on 127.0.0.1. This takes about half a minute.", flush=True)
        workspace.start_sandbox(fleets=True).simulate_history()
        slurm = slurm_demo.start(workspace, Progress()) if args.slurm else None
        settings = {"AIRFLOW__CORE__DAGS_ARE_PAUSED_AT_CREATION": "false"}
        airflow = workspace.start_airflow(settings, port=port, editable=True)
        if slurm:
            slurm.serve(airflow)
        workspace.write_env_file(workspace.folder.parent / "env", airflow.home, login_variables(airflow))
        # Wait for the DAGs to be parsed, so that the first page that a user opens lists them.
        wanted = {dag_id for dag_id in _PIPELINE_DAGS if (workspace.dags / f"{dag_id}.py").exists()}
        wait_until(lambda: _parsed(airflow, wanted), "the DAGs to be parsed", 600, interval=1)
        print(
            f"\n  Airflow   {airflow.home.url}\n  Login     {USER}\n  Password  {airflow.home.password}\n\n"
            "To run 'mlfleet test' or 'airflow tasks test' against the sandbox, in another terminal:\n\n"
            "  source .sandbox/env\n\nCtrl-C ends everything.",
            flush=True,
        )
        while True:
            time.sleep(2)
            airflow.check_running()


def login_variables(airflow: LiveAirflow) -> dict[str, str]:
    """Return the variables that lead ``mlfleet test`` to an Airflow of the sandbox."""
    return {URL_VARIABLE: airflow.home.url, USER_VARIABLE: USER, PASSWORD_VARIABLE: airflow.home.password}


def _parsed(airflow: LiveAirflow, dag_ids: set[str]) -> bool:
    """Say whether each DAG is there, or has an import error for the UI to show."""
    airflow.check_running()
    broken = {Path(error["filename"]).stem for error in airflow.api("GET", "/importErrors")["import_errors"]}
    return all(airflow.http.get(f"/api/v2/dags/{dag_id}").is_success for dag_id in dag_ids - broken)


def _choose_port(asked: int | None) -> int | None:
    """Return the port, or None for any."""
    with socket.socket() as probe:
        probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        try:
            probe.bind((HOST, _USUAL_PORT if asked is None else asked))
        except (OSError, OverflowError) as error:
            if asked is None:
                return None
            raise WrongRequest(f"--port: cannot listen on {asked} ({error}); choose another") from None
        return int(probe.getsockname()[1])
