"""The operator behind Slurm's SuspendProgram and ResumeFailProgram."""

from __future__ import annotations

from typing import Any

from airflow.sdk import Context

from mlfleet.core.inputs.arguments import Duration
from mlfleet.core.reconcile.goal import Terms
from mlfleet.slurm.arguments import NodesOperator
from mlfleet.slurm.suspend.goal import SuspendGoal


class SuspendNodesOperator(NodesOperator):
    """Delete the machines of nodes that Slurm has powered down, and wait until they are gone.

    A machine that Slurm is using or waiting for stays, and so does one that is newer than the request. Flex
    nodes are taken out of their queue. A preserved TPU is stopped. A retry goes on where the last try ended.
    A node that the cluster or Slurm does not know fails the task.

    :param nodes: a hostlist or a list of names. Templated.
    :param requested_at: when Slurm asked, as ISO 8601 text. Without it the request is the user's own: nodes that
        are up and idle are powered down in Slurm first. Templated.
    """

    def __init__(self, *, timeout: Duration | None = 1800, **kwargs: Any) -> None:
        super().__init__(timeout=timeout, **kwargs)

    def goal(self, terms: Terms, context: Context) -> SuspendGoal:
        return SuspendGoal(terms=terms, **self._goal_fields())
