"""A last task that gives a DAG run with teardowns its true state."""

from __future__ import annotations

from functools import partial
from typing import Any

from airflow.sdk import BaseOperator, Context
from airflow.sdk.exceptions import AirflowFailException

from mlfleet.core.airflow import runtime
from mlfleet.core.clients.retry import patiently
from mlfleet.core.clients.shared import run_sync
from mlfleet.core.text import first_few

_PATIENCE_SECONDS = 600


class CheckRunOperator(BaseOperator):
    """Fail the run unless every task directly upstream has succeeded. Put it after the last task and the teardowns.

    Airflow takes a run's state from its last tasks, leaving out teardowns, and counts a skipped task as a success.
    Marking a run skips its waiting tasks, and a run with a teardown to do then gets its state in that way, so it
    ends green. This task is a teardown, which a mark does not skip, and one that does count for the run's state.

    :param allow_skipped: accept a skipped task, such as a branch that was not taken. A mark can then go unnoticed.
    """

    def __init__(self, *, allow_skipped: bool = False, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.allow_skipped = allow_skipped
        self.as_teardown(on_failure_fail_dagrun=True)

    def execute(self, context: Context) -> None:
        if not self.upstream_task_ids:
            raise AirflowFailException(
                f"{self.task_id} has no task to check; put it downstream of the DAG's last tasks"
            )
        ti = context["ti"]
        read = partial(runtime.task_states, ti.dag_id, ti.run_id, self.upstream_task_ids)
        states = run_sync(patiently(read, _PATIENCE_SECONDS))
        bad = {"failed", "upstream_failed"} | (set() if self.allow_skipped else {"skipped"})
        if unmet := [f"{task} is {state}" for task, state in sorted(states.items()) if state in bad]:
            raise AirflowFailException(f"The run has not succeeded: {first_few(unmet, 10)}")
