"""The tasks that watch or stop a training job which something else started."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import Any

from airflow.sdk import Context

from mlfleet.core.arguments import flag, is_unset
from mlfleet.core.errors import WrongRequest
from mlfleet.core.goal import Terms
from mlfleet.core.operator import ReconcileOperator, ReconcileSensor
from mlfleet.sagemaker.existing import StopGoal, WatchGoal
from mlfleet.sagemaker.operators import SageMakerTask, TrainingJobOperator

_LINKS = TrainingJobOperator.operator_extra_links
_JOB_NAME = re.compile(r"[A-Za-z0-9]([A-Za-z0-9-]{0,61}[A-Za-z0-9])?")


class TrainingJobSensor(SageMakerTask, ReconcileSensor):
    """Wait for a job to complete, also one that does not exist yet. It never stops the job.

    :param print_log: copy the job's log into the task's.
    """

    template_fields: Sequence[str] = ("job_name", "print_log", *SageMakerTask.template_fields)
    operator_extra_links = _LINKS
    output_key = "model_uri"

    def __init__(self, *, job_name: str, print_log: bool | str = True, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.job_name = job_name
        self.print_log = print_log

    def goal(self, terms: Terms, context: Context) -> WatchGoal:
        name = _checked_name(self.job_name)
        return WatchGoal(terms=terms, aws=self._aws(), job_name=name, print_log=flag("print_log", self.print_log))


class StopTrainingJobOperator(SageMakerTask, ReconcileOperator):
    """Stop a job, whoever started it. That it has ended already is no error.

    :param wait_for_completion: wait until the job has ended.
    :param missing_ok: succeed if there is no such job.
    """

    template_fields: Sequence[str] = (
        "job_name",
        "wait_for_completion",
        "missing_ok",
        "timeout",
        *SageMakerTask.template_fields,
    )
    operator_extra_links = _LINKS
    usual_poll_interval = 10.0

    def __init__(
        self, *, job_name: str, wait_for_completion: bool | str = True, missing_ok: bool | str = False, **kwargs: Any
    ) -> None:
        super().__init__(**kwargs)
        self.job_name = job_name
        self.wait_for_completion = wait_for_completion
        self.missing_ok = missing_ok

    def goal(self, terms: Terms, context: Context) -> StopGoal:
        return StopGoal(
            terms=terms,
            aws=self._aws(),
            job_name=_checked_name(self.job_name),
            wait=flag("wait_for_completion", self.wait_for_completion),
            missing_ok=flag("missing_ok", self.missing_ok),
        )


def _checked_name(name: object) -> str:
    if is_unset(name) or not isinstance(name, str) or not _JOB_NAME.fullmatch(name.strip()):
        raise WrongRequest(
            f"job_name: {str(name)[:100]!r} is not a job's name; give up to 63 letters, digits and hyphens, such "
            "as the job_name in a TrainingJobOperator's result"
        )
    return name.strip()
