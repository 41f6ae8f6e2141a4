"""The arguments that SageMaker's tasks share."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

from mlfleet.core.airflow import internals
from mlfleet.core.aws.account import Aws
from mlfleet.core.inputs import config as user_config
from mlfleet.core.inputs.arguments import Duration, flag, is_unset
from mlfleet.core.reconcile.operator import AWS_FIELDS, AwsTask, ReconcileOperator
from mlfleet.core.registry import systems

_NO_TICKET: Any = ...


class SageMakerTask(AwsTask):
    """The connection's options, as the Amazon provider's tasks take them. ``region`` is its older ``region_name``."""

    template_fields: Sequence[str] = (*AWS_FIELDS, "verify")

    def __init__(
        self,
        *,
        verify: bool | str | None = None,
        botocore_config: dict[str, Any] | None = None,
        region: str | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.region_name = self.region_name or region
        self.verify = verify
        self.botocore_config = botocore_config

    def _aws(self) -> Aws:
        fields = {"conn_id": self.aws_conn_id, "region_name": self.region_name, "verify": self.verify}
        given: dict[str, Any] = {name: None if is_unset(value) else value for name, value in fields.items()}
        if str(self.verify).lower() in ("true", "false"):  # Any other text is the path of a CA bundle.
            given["verify"] = flag("verify", self.verify)
        given["botocore_config"] = self.botocore_config
        return user_config.validate(Aws, given, "aws_conn_id and its options")


class CreatingOperator(SageMakerTask, ReconcileOperator):
    """The arguments of a task that creates a job or an endpoint, which is called the job here.

    :param config: the Create call's request, or a YAML or JSON file of it. The job's name in it is a prefix.
    :param ticket: an ``AcquireTicketOperator``'s output. The job starts and runs only while it holds.
    :param ticket_pool: in place of ``ticket``, the bucket of the pools, or a mapping with ``bucket`` and the
        ticket's options. The task queues for its instances, and gives them back when the job ends.
    :param fallback_instance_types: tried in order when there is no capacity.
    :param wait_for_completion: if false, the task ends once the job exists, and the job runs on.
    :param retry_failed_workload: if false, Airflow retries only for infrastructure and capacity.
    :param check_interval: another name for ``poll_interval``.
    :param max_ingestion_time: another name for ``timeout``.
    """

    template_fields: Sequence[str] = (
        "config",
        "ticket",
        "ticket_pool",
        "fallback_instance_types",
        "timeout",
        "poll_interval",
        "wait_for_completion",
        "retry_failed_workload",
        *SageMakerTask.template_fields,
    )
    template_fields_renderers: ClassVar[dict[str, str]] = {"config": "json"}

    def __init__(
        self,
        *,
        config: user_config.Source,
        ticket: Any = _NO_TICKET,
        ticket_pool: Mapping[str, Any] | str | None = None,
        fallback_instance_types: Sequence[str] | str | None = None,
        wait_for_completion: bool | str = True,
        retry_failed_workload: bool | str = True,
        timeout: Duration | None = None,
        poll_interval: Duration | None = None,
        check_interval: Duration | None = None,
        max_ingestion_time: Duration | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(
            timeout=(max_ingestion_time or None) if timeout is None else timeout,
            poll_interval=check_interval if poll_interval is None else poll_interval,
            **kwargs,
        )
        self.config = config
        self.ticket = None if ticket is _NO_TICKET else ticket
        self.ticket_pool = ticket_pool
        self.fallback_instance_types = fallback_instance_types
        self.wait_for_completion = wait_for_completion
        self.retry_failed_workload = retry_failed_workload
        self._ticket_as_given = ticket

    def _needs_ticket(self) -> bool:
        """A missing XCom arrives as None, which means "no ticket" only where the DAG's author wrote it."""
        if self._ticket_as_given is not None:
            return self._ticket_as_given is not _NO_TICKET
        # An expanded argument is resolved before ``__init__`` sees it.
        return internals.is_expanded_over(self, "ticket")

    def _checked_ticket(self) -> dict[str, Any] | None:
        if self.ticket is None and not self._needs_ticket():
            return None
        return systems.tickets().check_ticket(self.ticket)

    def _checked_pool(self, aws: Aws, job_type: str) -> dict[str, Any] | None:
        defaults = {"job_type": job_type, "aws_conn_id": aws.conn_id, "region_name": aws.region_name}
        return None if self.ticket_pool is None else systems.tickets().check_wish(self.ticket_pool, defaults)
