"""The tasks in which the DAGs of a comparison and of a search differ from a suite's."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import Any

from airflow.sdk import Context

from mlfleet.core import sealing
from mlfleet.core.airflow.settings import fernet_key
from mlfleet.core.aws.account import Aws
from mlfleet.core.errors import WorkFailed, WrongRequest
from mlfleet.core.identity import Owner
from mlfleet.core.inputs import config
from mlfleet.core.inputs.arguments import is_unset
from mlfleet.core.reconcile.operator import AWS_FIELDS
from mlfleet.core.text import first_few
from mlfleet.testjobs.cause.answers import Answers, write_answers
from mlfleet.testjobs.cause.questions import plan_comparison, plan_search
from mlfleet.testjobs.cause.variants import Variants
from mlfleet.testjobs.matrix.fields import Variables
from mlfleet.testjobs.matrix.model import Cell, Matrix, Names, as_variables, load_matrix
from mlfleet.testjobs.run.operators import PlanTestsOperator, ReportOperator, publish_report
from mlfleet.testjobs.run.plan import RunPlan, make_plan
from mlfleet.testjobs.run.results import RESULT_KEY


class PlanComparisonOperator(PlanTestsOperator):
    """Plan each test that has a metric with ``better`` as two sides. The run feeds no baseline.

    :param base: the variables of the base side. ``new`` has those of the new side. (templated)
    :param max_jobs: the most jobs for one test. (templated)
    """

    template_fields: Sequence[str] = ("matrix", "tests", "tags", "base", "new", "max_jobs", *AWS_FIELDS)

    def __init__(
        self,
        *,
        base: Mapping[str, Any] | None,
        new: Mapping[str, Any] | None,
        max_jobs: int | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(record=False, **kwargs)
        self.base = base
        self.new = new
        self.max_jobs = max_jobs

    async def plan(self, aws: Aws, run: Owner, started_at: datetime) -> tuple[RunPlan, str]:
        base, new = (_variables(side, getattr(self, side)) for side in ("base", "new"))
        named = _named(load_matrix(self.matrix, base)[0], self.tests, self.tags)
        names = [test.name for test in named if any(each.better for each in test.metrics.values())]
        if not names or (self.tests and len(names) < len(named)):
            idle = first_few([test.name for test in named if test.name not in names], 5)
            raise WrongRequest(
                f"tests: there is nothing to compare in {idle}; add better: higher, or lower, to a metric"
            )
        plan = make_plan(self.matrix, names, run, variables=base)
        said = await plan_comparison(Variants(plan, self.matrix, aws), names, base, new, _count(self.max_jobs))
        return plan, said


class PlanSearchOperator(PlanTestsOperator):
    """Plan one test as a row of builds. The run feeds no baseline.

    :param test: the test's name. (templated)
    :param over: the variable that takes ``values``, from good to bad. With neither, the builds are the registry's
        images between the last good and the first bad run of the test's latest fall. (templated)
    :param metric: what to search by. By default the metric that fell, or else pass and fail. (templated)
    :param image_tags: which of the registry's tags are builds, in place of the matrix's ``bisect.tags``. (templated)
    :param max_jobs: in place of the matrix's ``bisect.max_jobs``. (templated)
    """

    template_fields: Sequence[str] = (
        "matrix",
        "test",
        "over",
        "values",
        "metric",
        "image_tags",
        "max_jobs",
        *AWS_FIELDS,
    )

    def __init__(
        self,
        *,
        test: str | None,
        over: str | None = None,
        values: Sequence[Any] | None = None,
        metric: str | None = None,
        image_tags: str | None = None,
        max_jobs: int | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(record=False, **kwargs)
        self.test = test
        self.over = over
        self.values = values
        self.metric = metric
        self.image_tags = image_tags
        self.max_jobs = max_jobs

    async def plan(self, aws: Aws, run: Owner, started_at: datetime) -> tuple[RunPlan, str]:
        name, over, metric, tags = (
            (each or "").strip() for each in (self.test, self.over, self.metric, self.image_tags)
        )
        if not name:
            raise WrongRequest("test: name the test to search with")
        named = [test.name for test in _named(load_matrix(self.matrix)[0], [name], None)]
        if len(named) > 1 and name not in named:
            raise WrongRequest(f"test: {name!r} stands for {len(named)} tests; name one of {first_few(named, 10)}")
        name = name if name in named else named[0]
        plan = make_plan(self.matrix, [name], run)
        values = [str(value).strip() for value in self.values or ()]
        said = await plan_search(
            Variants(plan, self.matrix, aws), name, over, values, metric, tags, _count(self.max_jobs)
        )
        return plan, said


class AnswerOperator(ReportOperator):
    """Write the report of a comparison or a search, and fail if the new side is worse or the answer is open."""

    async def write(self, aws: Aws, run: Owner, base_url: str) -> Any:
        return await write_answers(aws, run, base_url)

    def deliver(self, result: Any, context: Context) -> Any:
        assert isinstance(result, Answers)
        publish_report(context, given := result.as_json(), html=result.html)
        if given["passed"]:
            return given
        context["ti"].xcom_push(RESULT_KEY, given)
        raise WorkFailed(f"{given['summary']}; see {result.html_uri}", retryable=False)


def _named(matrix: Matrix, names: Names, tags: Names) -> Sequence[Cell]:
    """Leave out the tests that these only need."""
    return matrix.but(tests=tuple(test.but(needs=None) for test in matrix.tests)).pick(names, tags)


def _variables(side: str, given: Any) -> dict[str, str]:
    given = sealing.unseal(given, fernet_key(), sealing.FOR_A_RUN)
    return config.validate(Variables, {"variables": as_variables(given, side)}, side).variables


def _count(given: Any) -> int | None:
    try:
        return None if is_unset(given) else int(str(given))
    except ValueError:
        raise WrongRequest(f"max_jobs: give a whole number, not {str(given)[:100]!r}") from None
