"""Training tests: a matrix file in, verdicts and a report out."""

from typing import TYPE_CHECKING

from mlfleet.core.exports import on_first_use

if TYPE_CHECKING:
    from mlfleet.testjobs.publish.notify import NotifyOperator
    from mlfleet.testjobs.run.operators import (
        PlanRerunsOperator,
        PlanTestsOperator,
        ReportOperator,
        RunTestOperator,
        VerdictOperator,
        planned,
    )
    from mlfleet.testjobs.run.supersede import SupersedeOperator

__all__ = [
    "NotifyOperator",
    "PlanRerunsOperator",
    "PlanTestsOperator",
    "ReportOperator",
    "RunTestOperator",
    "SupersedeOperator",
    "VerdictOperator",
    "planned",
]

# So that the command line can read a matrix without Airflow.
__getattr__ = on_first_use(
    __name__, "run.operators", NotifyOperator="publish.notify", SupersedeOperator="run.supersede"
)
