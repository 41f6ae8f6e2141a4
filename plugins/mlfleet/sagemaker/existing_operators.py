"""The tasks that watch or stop a training job which something else started."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from airflow.sdk import Context

from mlfleet.core.errors import WrongRequest
from mlfleet.core.inputs.arguments import flag, is_unset
from mlfleet.core.reconcile.goal import Terms
from mlfleet.core.reconcile.operator import ReconcileOperator, ReconcileSensor
from mlfleet.sagemaker.existing import AwaitTrainingJob, StopTrainingJob
from mlfleet.sagemaker.operators import TrainingJobOperator
from mlfleet.sagemaker.request import LEGAL_NAME
from mlfleet.sagemaker.tasks import SageMakerTask


class _ExistingJobTask(SageMakerTask):
    template_fields: Sequence[str] = ("job_name", *SageMakerTask.template_fields)
    operator_extra_links = TrainingJobOperator.operator_extra_links

    def __init__(self, *, job_name: str, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.job_name = job_name

    def _job(self) -> dict[str, Any]:
        if is_unset(name := self.job_name) or not isinstance(name, str) or not LEGAL_NAME.fullmatch(name.strip()):
            raise WrongRequest(
                f"job_name: {str(name)[:100]!r} is not a job's name; give up to 63 letters, digits and hyphens, such "
                "as the job_name in a TrainingJobOperator's result"
            )
        return {"job_name": name.strip(), "aws": self._aws()}


class TrainingJobSensor(_ExistingJobTask, ReconcileSensor):
    """Wait for a job to complete, also one that does not exist yet. It never stops the job.

    :param print_log: copy the job's log into the task's.
    """

    template_fields: Sequence[str] = (*_ExistingJobTask.template_fields, "print_log")
    output_key = "model_uri"

    def __init__(self, *, print_log: bool | str = True, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.print_log = print_log

    def goal(self, terms: Terms, context: Context) -> AwaitTrainingJob:
        return AwaitTrainingJob(terms=terms, print_log=flag("print_log", self.print_log), **self._job())


class StopTrainingJobOperator(_ExistingJobTask, ReconcileOperator):
    """Stop a job, whoever started it. That it has ended already is no error.

    :param wait_for_completion: wait until the job has ended.
    :param missing_ok: succeed if there is no such job.
    """

    template_fields: Sequence[str] = (*_ExistingJobTask.template_fields, "wait_for_completion", "missing_ok", "timeout")
    usual_poll_interval = 10.0

    def __init__(
        self, *, wait_for_completion: bool | str = True, missing_ok: bool | str = False, **kwargs: Any
    ) -> None:
        super().__init__(**kwargs)
        self.wait_for_completion = wait_for_completion
        self.missing_ok = missing_ok

    def goal(self, terms: Terms, context: Context) -> StopTrainingJob:
        wait, missing_ok = flag("wait_for_completion", self.wait_for_completion), flag("missing_ok", self.missing_ok)
        return StopTrainingJob(terms=terms, wait=wait, missing_ok=missing_ok, **self._job())
