"""The operator behind Slurm's SuspendProgram and ResumeFailProgram."""

from __future__ import annotations

from collections.abc import Sequence
from datetime import datetime
from typing import Any

from airflow.sdk import Context

from mlfleet.core.errors import WrongRequest
from mlfleet.core.inputs.arguments import Duration
from mlfleet.core.reconcile.goal import Terms
from mlfleet.slurm import hostlist
from mlfleet.slurm.arguments import ClusterOperator, node_names, optional_time, unknown_nodes
from mlfleet.slurm.suspend.goal import SuspendGoal


class SuspendNodesOperator(ClusterOperator):
    """Delete the machines of nodes that Slurm has powered down, and wait until they are gone.

    A machine that Slurm is using or waiting for stays, and so does one that is newer than the request. Flex
    nodes are taken out of their queue. A preserved TPU is stopped. A retry goes on where the last try ended.
    A node that the cluster or Slurm does not know fails the task.

    :param nodes: a hostlist or a list of names. Templated.
    :param requested_at: when Slurm asked, as ISO 8601 text. Without it the request is the user's own: nodes that
        are up and idle are powered down in Slurm first. Templated.
    """

    template_fields = (*ClusterOperator.template_fields, "nodes", "requested_at")

    def __init__(
        self,
        *,
        nodes: str | Sequence[str],
        requested_at: datetime | str | None = None,
        timeout: Duration | None = 1800,
        **kwargs: Any,
    ) -> None:
        super().__init__(timeout=timeout, **kwargs)
        self.nodes = nodes
        self.requested_at = requested_at

    def goal(self, terms: Terms, context: Context) -> SuspendGoal:
        goal = SuspendGoal(
            terms=terms,
            nodes=hostlist.compress(node_names(self.nodes)),
            requested_at=optional_time("requested_at", self.requested_at),
            **self._goal_fields(),
        )
        # Slurm's own list may mix ours with others. Then ours are removed, and the task fails afterwards.
        if not goal.requested_at and (problem := unknown_nodes(goal.cluster, hostlist.expand(goal.nodes))):
            raise WrongRequest(problem)
        return goal
