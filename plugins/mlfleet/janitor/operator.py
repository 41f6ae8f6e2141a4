"""The janitor's operator."""

from __future__ import annotations

from collections.abc import Sequence
from datetime import timedelta
from typing import Any

from airflow.sdk import Context

from mlfleet.core.airflow import settings
from mlfleet.core.inputs import config
from mlfleet.core.inputs.arguments import Duration, flag, seconds, whole_number
from mlfleet.core.reconcile.goal import Goal, Terms
from mlfleet.core.reconcile.operator import ReconcileOperator
from mlfleet.janitor.places import DEFAULT_FILE, dump, load


class JanitorOperator(ReconcileOperator):
    """Stop this Airflow's jobs whose task has ended or vanished, then free the tickets that nobody will.

    It does nothing where it cannot learn a task's state. A place that cannot be reached fails the task, after
    the others have been swept.

    :param places: where to sweep, as a mapping or the path of a YAML or JSON file.
    :param grace: how long after a sweep first saw an orphan a sweep may end it. Unless this is 0, a job whose task
        Airflow does not know is left until its deadline, or for a day if it has none.
    :param cap: the most jobs and tickets that one sweep ends.
    :param dry_run: report what would be ended, and end nothing.
    :param timeout: how long to wait for stopped jobs to end.
    """

    template_fields: Sequence[str] = ("places", "grace", "cap", "plan_only", "timeout", "poll_interval")
    usual_poll_interval = 10.0

    def __init__(
        self,
        *,
        places: config.Source = DEFAULT_FILE,
        grace: Duration = 600,
        cap: int | str = 50,
        dry_run: bool | str = False,
        timeout: Duration | None = 600,
        **kwargs: Any,
    ) -> None:
        super().__init__(timeout=timeout, **kwargs)
        self.places = places
        self.grace = grace
        self.cap = cap
        self.plan_only = dry_run  # BaseOperator has a method named dry_run.

    def goal(self, terms: Terms, context: Context) -> Goal[Any]:
        from mlfleet.janitor.goal import JanitorGoal  # Late: a DAG file need not load the pool.

        return JanitorGoal(
            terms=terms,
            places=dump(load(self.places)),
            deployment=settings.deployment(),
            grace=timedelta(seconds=seconds("grace", self.grace, allow_zero=True)),
            cap=whole_number("cap", self.cap, 0),
            dry_run=flag("dry_run", self.plan_only),
        )
