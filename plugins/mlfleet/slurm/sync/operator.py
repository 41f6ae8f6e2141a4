"""The operator that replaces a periodic sync on the controller."""

from __future__ import annotations

from typing import Any

from airflow.sdk import Context

from mlfleet.core.inputs.arguments import Duration, seconds
from mlfleet.core.reconcile.goal import Terms
from mlfleet.slurm.arguments import ClusterOperator
from mlfleet.slurm.sync.goal import SyncGoal


class SyncNodesOperator(ClusterOperator):
    """Compare Slurm's nodes with their machines once, and mend what disagrees.

    It restarts preempted VMs, deletes orphans, twins and leftover groups and policies, and brings back nodes that
    are stuck, static, repaired or rested. It tells the jobs of nodes that never join.
    Nodes with a live resume are left alone. Those whose resume never arrived are
    returned as ``resume``, with their ``resume_data``, for ``ResumeNodesOperator``.

    :param grace: how long to wait for a late resume, and for the changes to end. Seconds or a timedelta.
    :param cool_down: how long a nodeset first rests when its nodes keep failing to join; 0 for not at all.
    """

    template_fields = (*ClusterOperator.template_fields, "grace", "cool_down")
    usual_poll_interval = 15.0

    def __init__(
        self, *, grace: Duration = 60, cool_down: Duration = 600, timeout: Duration | None = 600, **kwargs: Any
    ) -> None:
        super().__init__(timeout=timeout, **kwargs)
        self.grace = grace
        self.cool_down = cool_down

    def goal(self, terms: Terms, context: Context) -> SyncGoal:
        return SyncGoal(
            terms=terms,
            grace=seconds("grace", self.grace, allow_zero=True),
            cool_down=seconds("cool_down", self.cool_down, allow_zero=True),
            **self._goal_fields(),
        )
