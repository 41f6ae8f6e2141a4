"""The operator behind Slurm's ResumeProgram."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import Any

from airflow.sdk import Context

from mlfleet.core.errors import WrongRequest, prefixed
from mlfleet.core.inputs import config, documents
from mlfleet.core.inputs.arguments import Duration, flag, is_unset, seconds
from mlfleet.core.inputs.config import Source
from mlfleet.core.reconcile.goal import Goal, Terms, task_log
from mlfleet.slurm import hostlist
from mlfleet.slurm.arguments import NodesOperator
from mlfleet.slurm.cluster import TpuNodeset
from mlfleet.slurm.cluster.source import folder_of
from mlfleet.slurm.controller import ResumeData
from mlfleet.slurm.resume.goal import ResumeGoal
from mlfleet.slurm.resume.preview import PreviewGoal

#: Google's limit for one metadata value.
_MAX_SCRIPT_BYTES = 256 * 1024


class ResumeNodesOperator(NodesOperator):
    """Start a machine for each node that Slurm is powering up, and hand back the nodes that cannot have one.

    A retry or a clear adopts the requests that are running. A mark or the deadline withdraws those that are still
    queued, and never deletes a machine that works. The task fails if a node is unknown, or if none could be
    started. Otherwise it returns ``requests``, ``started`` and ``failed``. A dry run fails where a real one would.

    :param nodes: a hostlist, or a list of them.
    :param resume_data: the content of Slurm's resume file. Without it, Slurm is asked for the jobs.
    :param requested_at: when Slurm asked. A running VM that is older than this is replaced rather than adopted.
    :param cool_down: how long a nodeset first rests when its nodes cannot start; 0 for not at all.
    :param power_up: first ask Slurm to power up the nodes that are powered down, for a run started by hand.
    :param tpu_startup_script: the path of the script that makes a TPU worker a Slurm node. The default is
        ``startup.sh`` beside the cluster file.
    """

    template_fields = (
        *NodesOperator.template_fields,
        "resume_data",
        "cool_down",
        "power_up",
        "tpu_startup_script",
    )

    def __init__(
        self,
        *,
        resume_data: Source | None = None,
        cool_down: Duration = 600,
        power_up: bool | str = False,
        tpu_startup_script: str | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.resume_data = resume_data
        self.cool_down = cool_down
        self.power_up = power_up
        self.tpu_startup_script = tpu_startup_script

    def goal(self, terms: Terms, context: Context) -> Goal[Any]:
        request = self._goal_fields()
        cluster, cool_down = request["cluster"], seconds("cool_down", self.cool_down, allow_zero=True)
        request |= {
            "terms": terms,
            "resume_data": ResumeData.load(self.resume_data),
            "power_up": flag("power_up", self.power_up),
        }
        has_tpus = any(isinstance(cluster.nodeset_of(node), TpuNodeset) for node in hostlist.expand(request["nodes"]))
        script = self._startup_script() if has_tpus else ""
        if request["dry_run"]:
            return PreviewGoal(**request)
        return ResumeGoal(**request, cool_down=cool_down, tpu_startup_script=script)

    def leftover(self, terms: Terms) -> Goal[Any]:
        # Its ``cancel`` reads only the memory.
        return ResumeGoal.model_construct(terms=terms)  # type: ignore[call-arg]

    def _startup_script(self) -> str:
        if not is_unset(self.tpu_startup_script):
            path = config.resolve(str(self.tpu_startup_script))
        elif isinstance(self.cluster, Mapping) or not os.path.isfile(path := folder_of(self.cluster) / "startup.sh"):
            task_log.warning("No startup.sh is beside the cluster file, so the TPUs' image must start slurmd itself")
            return ""
        with prefixed("tpu_startup_script: "):
            text = documents.read_text(path, "a script")
        if len(text.encode()) > _MAX_SCRIPT_BYTES:
            raise WrongRequest(f"tpu_startup_script: {path} is over 256 KiB; have a shorter script fetch it")
        return text.replace("\r\n", "\n")
