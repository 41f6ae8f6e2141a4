"""The Jenkins autoscaler's tasks."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from airflow.sdk import Context

from mlfleet.core.inputs import config
from mlfleet.core.inputs.arguments import Duration, flag, optional_seconds
from mlfleet.core.reconcile.goal import Goal, Terms
from mlfleet.core.reconcile.operator import AWS_FIELDS, AwsTask, ReconcileOperator, ReconcileSensor
from mlfleet.jenkins.pools import DEFAULT_CONN_ID, DEFAULT_FILE, Pools


class _FleetTask(AwsTask):
    """The arguments that name a fleet. ``aws_conn_id`` is the account of its launch templates.

    :param pools: a mapping, or the path of a YAML or JSON file. (templated)
    :param jenkins_conn_id: the controller. (templated)
    """

    template_fields: Sequence[str] = ("pools", "jenkins_conn_id", *AWS_FIELDS)

    def __init__(
        self, *, pools: config.Source = DEFAULT_FILE, jenkins_conn_id: str = DEFAULT_CONN_ID, **kwargs: Any
    ) -> None:
        super().__init__(**kwargs)
        self.pools = pools
        self.jenkins_conn_id = jenkins_conn_id

    def _fleet(self) -> dict[str, Any]:
        return {
            "config": config.load(Pools, self.pools, "pools"),
            "jenkins_conn_id": self.jenkins_conn_id,
            "aws": self._aws(),
        }


class ScaleAgentsOperator(_FleetTask, ReconcileOperator):
    """Run one round: launch agents for waiting builds, retire idle ones, and clear up what is broken.

    Returns ``launch`` (pool to count), ``retire`` (names) and ``reasons``. Agents outlive the task. A retry
    finishes what an interrupted round began; a kill deletes only the nodes that have no machine yet.
    Rounds for one controller take turns.

    :param dry_run: return the plan and change nothing. (templated)
    """

    template_fields: Sequence[str] = (*_FleetTask.template_fields, "plan_only")
    usual_poll_interval = 5.0

    def __init__(self, *, dry_run: bool | str = False, timeout: Duration | None = 300, **kwargs: Any) -> None:
        super().__init__(timeout=timeout, **kwargs)
        self.plan_only = dry_run  # BaseOperator has a method named dry_run.

    def goal(self, terms: Terms, context: Context) -> Goal[Any]:
        from mlfleet.jenkins.goals import RoundGoal

        return RoundGoal(terms=terms, dry_run=flag("dry_run", self.plan_only), **self._fleet())


class QueueDemandSensor(_FleetTask, ReconcileSensor):
    """Wait until a round would launch, retire or clear up something. Returns that as ``work``.

    It changes nothing in Jenkins or EC2. Give it the same pools and connections as the operator.

    :param succeed_after: succeed after this long even with nothing to do, or sooner if another run of the DAG is
        queued behind this one. With 0 it looks once. (templated)
    """

    template_fields: Sequence[str] = (*_FleetTask.template_fields, "succeed_after")

    def __init__(self, *, succeed_after: Duration | None = None, poke_interval: Any = 10, **kwargs: Any) -> None:
        super().__init__(poke_interval=poke_interval, **kwargs)
        self.succeed_after = succeed_after

    def goal(self, terms: Terms, context: Context) -> Goal[Any]:
        from mlfleet.jenkins.goals import DemandGoal

        succeed_after = optional_seconds("succeed_after", self.succeed_after, allow_zero=True)
        return DemandGoal(terms=terms, succeed_after=succeed_after, **self._fleet())
