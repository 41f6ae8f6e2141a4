"""A task that does a few seconds of repeatable I/O, with the loop's back-off, deadline and ``outcome``."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Sequence
from datetime import datetime
from typing import Any

from airflow.sdk import Context

from mlfleet.core.aws.account import Aws
from mlfleet.core.inputs.arguments import Duration
from mlfleet.core.reconcile.goal import Goal, Terms
from mlfleet.core.reconcile.operator import AWS_FIELDS, AwsTask, ReconcileOperator
from mlfleet.core.reconcile.steps import Act, Done, Step


class QuickGoal(Goal[None]):
    """Call ``work`` until it returns. It never goes to a triggerer, which is why it may hold a function."""

    reason: str
    work: Callable[[], Awaitable[Done]]

    async def observe(self) -> None:
        return None

    def decide(self, snapshot: None, now: datetime) -> Step:
        return Act.calling(self.reason, self.work)


class QuickOperator(AwsTask, ReconcileOperator):
    """Run ``work`` on the worker.

    :param timeout: how long S3 may stay away before the try fails.
    """

    template_fields: Sequence[str] = AWS_FIELDS
    reason: str

    def __init__(self, *, timeout: Duration | None = 600, **kwargs: Any) -> None:
        kwargs["deferrable"] = False
        super().__init__(timeout=timeout, **kwargs)

    async def work(self, aws: Aws, terms: Terms, context: Context) -> Done:
        raise NotImplementedError

    def goal(self, terms: Terms, context: Context) -> QuickGoal:
        return QuickGoal(terms=terms, reason=self.reason, work=lambda: self.work(self._aws(), terms, context))
