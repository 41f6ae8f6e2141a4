"""The tasks that run a job. They check their arguments and hand over to a goal."""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping, Sequence
from datetime import timedelta
from typing import TYPE_CHECKING, Any, ClassVar

from airflow.sdk import Context

from mlfleet.core.aws.s3 import S3Address
from mlfleet.core.errors import WrongRequest
from mlfleet.core.identity import fingerprint
from mlfleet.core.inputs import config as user_config
from mlfleet.core.inputs.arguments import Duration, flag, optional_seconds
from mlfleet.core.reconcile.goal import Terms
from mlfleet.sagemaker import links, request
from mlfleet.sagemaker.api import find, s3_addresses
from mlfleet.sagemaker.goal import SageMakerGoal
from mlfleet.sagemaker.model import resources_of
from mlfleet.sagemaker.processing import OutputFile, ProcessingGoal
from mlfleet.sagemaker.tasks import CreatingOperator
from mlfleet.sagemaker.training import TrainingGoal
from mlfleet.sagemaker.transform import TransformGoal

if TYPE_CHECKING:
    from airflow.providers.openlineage.extractors import OperatorLineage


class _JobOperator(CreatingOperator):
    """Run one SageMaker job of any kind.

    :param print_log: copy the job's log into the task's.
    """

    template_fields: Sequence[str] = (*CreatingOperator.template_fields, "print_log")
    output_key = "output_uri"
    goal_class: ClassVar[type[SageMakerGoal]]

    def __init__(
        self,
        *,
        print_log: bool | str = True,
        max_attempts: int | None = None,
        check_if_job_exists: bool = True,
        action_if_job_exists: str = "timestamp",
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.print_log = print_log
        self.max_attempts = max_attempts
        self.check_if_job_exists = check_if_job_exists
        self.action_if_job_exists = action_if_job_exists
        self._description: Mapping[str, Any] = {}

    def execute(self, context: Context) -> Any:
        for warning in self._arguments_that_cannot_apply():
            self.log.warning(warning)
        return self._execute(context)

    def goal(self, terms: Terms, context: Context) -> SageMakerGoal:
        job = request.load_config(self.config, self.goal_class.api)
        aws, operations = self._aws(), job.s3_operations
        detached = not flag("wait_for_completion", self.wait_for_completion)
        timeout = optional_seconds("timeout", self.timeout)
        own_type = resources_of(job.request).get("InstanceType")
        # Being detached counts, since the janitor would end an adopted job that is not tagged so.
        setting = [aws.conn_id, aws.region_name, detached]
        goal = self.goal_class(
            terms=terms,
            aws=aws,
            request_hash=fingerprint([*request.without_parse_time(job), *setting]),
            exact_hash=fingerprint([job.request, operations.model_dump(), *setting]),
            request=json.dumps(job.request),
            prefix=job.prefix,
            origin=job.origin,
            s3_operations=operations if operations.buckets or operations.uploads else None,
            fallback_types=request.fallback_types(self.fallback_instance_types, own_type),
            ticket=self._checked_ticket(),
            ticket_pool=self._checked_pool(aws, self.goal_class.api.job_type),
            print_log=flag("print_log", self.print_log),
            retry_failed_workload=flag("retry_failed_workload", self.retry_failed_workload),
            detached=detached,
            due_at=terms.started_at + timedelta(seconds=timeout) if detached and timeout else None,
            **self._particulars(job, detached=detached),
        )
        if goal.ticket or goal.ticket_pool:
            request.check_sized_for_ticket(job, goal.api)
        if goal.ticket_pool and (goal.ticket or detached):
            raise WrongRequest("ticket_pool: the task gives its ticket back, so give no ticket and wait for completion")
        request.check_room_for_tags(job.request, goal.owner_tags, job.origin)
        return goal

    def leftover(self, terms: Terms) -> SageMakerGoal:
        return self.goal_class(terms=terms, request_hash="")

    def deliver(self, result: Any, context: Context) -> Any:
        self._description = result[self.goal_class.api.name]
        return result

    def get_openlineage_facets_on_complete(self, task_instance: Any) -> OperatorLineage[Any, Any]:
        """Report the job's inputs and outputs in S3."""
        from airflow.providers.common.compat.openlineage.facet import Dataset
        from airflow.providers.openlineage.extractors import OperatorLineage

        def datasets(path: str) -> list[Any]:
            found = map(S3Address.parse, s3_addresses(self._description, path).values())
            return [Dataset(namespace=f"s3://{bucket}", name=key, facets={}) for bucket, key in found]

        api = self.goal_class.api
        return OperatorLineage(inputs=datasets(api.inputs), outputs=datasets(api.outputs))

    def _particulars(self, job: request.JobConfig, *, detached: bool) -> dict[str, Any]:
        """Check the arguments that only this kind of job has, and return them as its goal's fields."""
        return {}

    def _arguments_that_cannot_apply(self) -> Iterator[str]:
        if self.max_attempts is not None:
            yield "max_attempts is ignored: a wait is limited by time, not by polls. Set timeout instead"
        if not self.check_if_job_exists or self.action_if_job_exists != "timestamp":
            yield (
                "check_if_job_exists and action_if_job_exists are ignored: the config's name is a prefix, each task "
                "instance has a name of its own, and a retry adopts its job"
            )
        if self.botocore_config and "retries" in self.botocore_config:
            yield "botocore_config's retries are ignored: failed calls are retried until the deadline"
        if self.fallback_instance_types and str(self.wait_for_completion).lower() == "false":
            yield "fallback_instance_types cannot follow a capacity error once the task has ended"


class TrainingJobOperator(_JobOperator):
    """Run one training job. A retry adopts it; a mark or the deadline stops it.

    It takes the arguments of the Amazon provider's ``SageMakerTrainingOperator``, and those of every job here.

    :param wait_for_rules: also wait for the debug and profiler rules to end.
    :param fail_on_rules: wait for the rules; if one finds issues or breaks, stop the job and fail.
    :param pending_timeout: how long a job may wait for instances before the next type is tried, or the try fails.
        By default only a job with a fallback left gives up: after 30 minutes, or its share of ``timeout``.
    """

    goal_class = TrainingGoal
    template_fields = (*_JobOperator.template_fields, "wait_for_rules", "fail_on_rules", "pending_timeout")
    operator_extra_links = (links.JobLink(goal_class.api), links.LogsLink(goal_class.api))
    output_key = "model_uri"

    def __init__(
        self,
        *,
        wait_for_rules: bool | str = False,
        fail_on_rules: bool | str = False,
        pending_timeout: Duration | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.wait_for_rules = wait_for_rules
        self.fail_on_rules = fail_on_rules
        self.pending_timeout = pending_timeout

    def _particulars(self, job: request.JobConfig, *, detached: bool) -> dict[str, Any]:
        fail_on_rules = flag("fail_on_rules", self.fail_on_rules)
        wait_for_rules = flag("wait_for_rules", self.wait_for_rules) or fail_on_rules
        if detached and wait_for_rules:
            raise WrongRequest("wait_for_completion: rules can be awaited only with the job; set it to true")
        return {
            "has_rules": any(job.request.get(f"{kind}RuleConfigurations") for kind in ("Debug", "Profiler")),
            "wait_for_rules": wait_for_rules,
            "fail_on_rules": fail_on_rules,
            "pending_timeout": optional_seconds("pending_timeout", self.pending_timeout),
        }


class ProcessingJobOperator(_JobOperator):
    """Run one processing job, as ``TrainingJobOperator`` runs a training job.

    It takes the arguments of the Amazon provider's ``SageMakerProcessingOperator``.

    :param output_files_to_xcom: JSON files to put in the result's ``OutputFiles``, each as a mapping with
        ``result_name``, ``output_name`` and ``file_name``.
    """

    goal_class = ProcessingGoal
    template_fields = (*_JobOperator.template_fields, "output_files_to_xcom")
    operator_extra_links = (links.JobLink(goal_class.api), links.LogsLink(goal_class.api))

    def __init__(self, *, output_files_to_xcom: Sequence[Mapping[str, str]] | None = None, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.output_files_to_xcom = output_files_to_xcom

    def _particulars(self, job: request.JobConfig, *, detached: bool) -> dict[str, Any]:
        files = [
            user_config.validate(OutputFile, each, "output_files_to_xcom") for each in self.output_files_to_xcom or ()
        ]
        outputs = find(job.request, "ProcessingOutputConfig.Outputs[]").values()
        if unknown := {file.output_name for file in files} - {
            each["OutputName"] for each in outputs if "S3Output" in each
        }:
            raise WrongRequest(f"output_files_to_xcom: the config has no output {min(unknown)!r} in S3")
        if files and detached:
            raise WrongRequest("wait_for_completion: output files are read once the job has ended; set it to true")
        return {"output_files": files}


class TransformJobOperator(_JobOperator):
    """Run one batch transform job, as ``TrainingJobOperator`` runs a training job.

    It takes the arguments of the Amazon provider's ``SageMakerTransformOperator``. ``config`` is
    CreateTransformJob's request, or has that under ``Transform`` and CreateModel's under ``Model``.
    """

    goal_class = TransformGoal
    operator_extra_links = (links.JobLink(goal_class.api), links.LogsLink(goal_class.api))

    def __init__(
        self, *, check_if_model_exists: bool = True, action_if_model_exists: str = "timestamp", **kwargs: Any
    ) -> None:
        super().__init__(**kwargs)
        self.check_if_model_exists = check_if_model_exists
        self.action_if_model_exists = action_if_model_exists

    def _arguments_that_cannot_apply(self) -> Iterator[str]:
        yield from super()._arguments_that_cannot_apply()
        if not self.check_if_model_exists or self.action_if_model_exists != "timestamp":
            yield "check_if_model_exists and action_if_model_exists are ignored: the Model's ModelName is a prefix"
