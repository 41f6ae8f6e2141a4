"""What tells the DAGs of a comparison and of a search from a suite's: their forms, their texts, and their tasks."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from airflow.sdk import BaseOperator, Param

from mlfleet.core.airflow.params import param
from mlfleet.testjobs.cause.operators import Planner
from mlfleet.testjobs.cause.questions import plan_comparison, plan_search
from mlfleet.testjobs.matrix.fields import MAX_JOBS, USUAL_MAX_JOBS
from mlfleet.testjobs.publish.notify import NotifyCulpritOperator
from mlfleet.testjobs.run.params import variables_param

_TASKS = """
- **plan** says the most that the run can cost, before any job starts.
- Open the answer and its picture from the **report** task's links. The run feeds no baseline.
"""


@dataclass(frozen=True)
class Question:
    name: str
    description: str
    about: str
    #: The fields of the suite's form that it has too, and then its own.
    shared_params: tuple[str, ...]
    params: Callable[[], dict[str, Param]]
    planner: Planner
    notify: Callable[..., BaseOperator] | None = None


def _budget(usual: str) -> Param:
    description = f"The most jobs for one test. By default {usual}."
    return param(None, "Budget", description, type="integer", minimum=1, maximum=MAX_JOBS)


def _comparison_params() -> dict[str, Param]:
    sides = {name: variables_param(name.capitalize(), f"The variables of the {name} side") for name in ("base", "new")}
    return sides | {"max_jobs": _budget(str(USUAL_MAX_JOBS))}


def _search_params() -> dict[str, Param]:
    return {
        "test": param(None, "Test", "The name of the test to search with."),
        "over": param(None, "Variable", "Leave it empty to search the images since the test's last good run."),
        "values": param([], "Values", "The variable's values, one a line, from good to bad."),
        "metric": param(None, "Metric", "What to search by. By default the metric that fell, or else pass and fail."),
        "image_tags": param(None, "Image tags", "Which of the registry's tags are builds, such as nightly-*."),
        "max_jobs": _budget(f"the matrix's bisect.max_jobs, or {USUAL_MAX_JOBS}"),
    }


QUESTIONS = (
    Question(
        "compare",
        "Whether the tests do worse with one value of a variable than with another",
        "### Compare two builds\n\nRuns the base side and the new side of each test in turn, until each metric with "
        f"`better` is settled. The run fails if the new side is worse, or if that is undecided.\n{_TASKS}",
        ("tests", "tags", "matrix"),
        _comparison_params,
        plan_comparison,
    ),
    Question(
        "bisect",
        "The first build with which a test regresses or fails",
        "### Find the build that did it\n\nRuns one test with the builds that tell most, until one answer is 99% "
        f"likely. The run fails if the budget is spent first.\n{_TASKS}",
        ("matrix",),
        _search_params,
        plan_search,
        NotifyCulpritOperator,
    ),
)
