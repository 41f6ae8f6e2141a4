"""The tasks in which the DAGs of a comparison and of a search differ from a suite's."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Mapping, Sequence
from datetime import datetime
from typing import Any

from mlfleet.core.aws.account import Aws
from mlfleet.core.identity import Owner
from mlfleet.core.reconcile.operator import AWS_FIELDS
from mlfleet.testjobs.cause.answers import Answers, write_answers
from mlfleet.testjobs.run.operators import PlanTestsOperator, ReportOperator
from mlfleet.testjobs.run.plan import RunPlan

#: ``plan_comparison`` or ``plan_search``.
Planner = Callable[..., Awaitable[tuple[RunPlan, str]]]


class PlanQuestionOperator(PlanTestsOperator):
    """Plan a comparison or a search. The run feeds no baseline.

    :param asked: the fields of the DAG's form, which are the planner's keyword arguments. (templated)
    """

    template_fields: Sequence[str] = ("matrix", "asked", *AWS_FIELDS)

    def __init__(self, *, planner: Planner, asked: Mapping[str, Any], **kwargs: Any) -> None:
        super().__init__(record=False, **kwargs)
        self.planner = planner
        self.asked = asked

    async def plan(self, aws: Aws, run: Owner, started_at: datetime) -> tuple[RunPlan, str]:
        return await self.planner(self.matrix, aws, run, **self.asked)


class AnswerOperator(ReportOperator):
    """Write the report of a comparison or a search, and fail if the new side is worse or the answer is open."""

    async def write(self, aws: Aws, run: Owner, base_url: str) -> Answers:
        return await write_answers(aws, run, base_url)
