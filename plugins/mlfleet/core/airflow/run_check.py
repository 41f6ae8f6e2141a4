"""A last task that gives a DAG run with teardowns its true state."""

from __future__ import annotations

from functools import partial
from typing import Any, Self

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


class CheckedTeardown(BaseOperator):
    """An operator whose failure fails the run, also when it is a teardown."""

    def as_teardown(self, *, setups: Any = None, on_failure_fail_dagrun: bool | None = None) -> Self:
        """Given ``setups`` alone, also add the task ``<task_id>_check``, which fails the run if this one fails.

        Airflow ignores a teardown's failure, so a run that had lost its ticket or left its endpoint would end green.
        Its own switch, ``on_failure_fail_dagrun=True``, would make it ignore a failure of the work instead.
        """
        group, checked = self.task_group, self.is_teardown
        super().as_teardown(setups=setups, on_failure_fail_dagrun=on_failure_fail_dagrun)
        if group is not None and setups is not None and on_failure_fail_dagrun is None and not checked:
            name = f"{self.task_id.removeprefix(group.child_id(''))}_check"
            self >> CheckRunOperator(task_id=name, dag=self.dag, task_group=group, allow_skipped=True, retries=0)
        return self
