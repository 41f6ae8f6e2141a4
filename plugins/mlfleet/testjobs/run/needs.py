"""A test's wait for the test that it needs, and the model that it gets from that one."""

from __future__ import annotations

from mlfleet.core.airflow import runtime
from mlfleet.core.aws.account import Aws
from mlfleet.core.identity import Owner
from mlfleet.testjobs.backends import backend_for
from mlfleet.testjobs.judge.verdicts import blocked
from mlfleet.testjobs.model import PlannedTest, Result, Verdict


async def model_for(planned: PlannedTest, own_task: Owner, aws: Aws) -> str | Result | None:
    """Return the model's address, the verdict that there is none to be had, or None to go on waiting."""
    task = own_task.but(map_index=planned.needs)
    state = await runtime.task_state(task, missing="removed")
    if state not in runtime.ENDED_STATES:
        return None
    # A task that was marked has no verdict, or an earlier one that no longer stands.
    given = await runtime.published(task, "return_value") if state in ("success", "failed") else None
    needed = Result.model_validate(given) if given else None
    if needed and (
        needed.test.name != planned.test.needs or (needed.verdict is Verdict.PASSED) != (state == "success")
    ):
        needed = None
    model = None
    if needed and needed.verdict is Verdict.PASSED and needed.model_uri:
        model = await backend_for(needed.test.runs_on, aws).find_model(needed.model_uri)
    return model or blocked(planned.test, needed.verdict if needed else None)
