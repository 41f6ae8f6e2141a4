"""What ``--slurm`` adds to ``demo`` and ``up``: a real Slurm whose nodes are powered down, and a matrix for it."""

from __future__ import annotations

import json
from contextlib import suppress
from typing import TYPE_CHECKING

from mlfleet.cli.progress import Progress
from mlfleet.core.errors import WrongRequest
from mlfleet.core.inputs import config
from mlfleet.sandbox import private_slurm
from mlfleet.sandbox.processes import wait_until
from mlfleet.sandbox.workspace import Workspace

if TYPE_CHECKING:
    from mlfleet.sandbox.elastic_slurm import ElasticSlurm

_SUSPENSION_SECONDS = 120


def check_installed() -> None:
    if reason := private_slurm.why_not():
        raise WrongRequest(reason)


def start(workspace: Workspace, progress: Progress) -> ElasticSlurm:
    from mlfleet.sandbox.elastic_slurm import POWER_DAGS

    # The sync would hold this cluster against the project's cluster file, which describes another.
    workspace.use_dags([f"{dag_id}.py" for dag_id in POWER_DAGS], without=["slurm_sync.py"])
    progress.say("slurm", "Starting a Slurm controller on 127.0.0.1, with two nodes that are powered down")
    slurm = workspace.start_slurm()
    slurm.compute.on_start.append(lambda node: progress.say("slurm_resume", f"Started the VM of {node}"))
    slurm.compute.on_stop.append(lambda node: progress.say("slurm_suspend", f"Deleted the VM of {node}"))
    return slurm


def write_matrix(workspace: Workspace, source: str) -> str:
    """Write a copy of a matrix whose tests run on Slurm, and return its path."""
    matrix = dict(config.read(source, "matrix")[0])
    # These nodes have no pyxis, so the script runs with this Python, as it does on the SageMaker stand-in.
    matrix["defaults"] = (matrix.get("defaults") or {}) | {"runs_on": "slurm", "slurm": {"pyxis": False}}
    (path := workspace.folder / "slurm_tests.json").write_text(json.dumps(matrix, indent=1))
    return str(path)


def await_suspension(slurm: ElasticSlurm, progress: Progress) -> None:
    if slurm.compute.vms():
        progress.say("slurm", "Waiting for Slurm to suspend its idle nodes")
        with suppress(TimeoutError):
            wait_until(lambda: not slurm.compute.vms(), "the suspension", _SUSPENSION_SECONDS, 0.5)
    progress.say("slurm", f"VMs left running: {len(slurm.compute.vms())}")
