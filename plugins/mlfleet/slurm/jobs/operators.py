"""The tasks for Slurm jobs: run one, wait for one, cancel one."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

from airflow.sdk import BaseOperator, Context

from mlfleet.core.errors import WrongRequest
from mlfleet.core.identity import fingerprint
from mlfleet.core.inputs.arguments import Duration, connection_id, flag, optional_seconds
from mlfleet.core.inputs.config import Source
from mlfleet.core.reconcile.goal import Terms
from mlfleet.core.reconcile.operator import ReconcileOperator, ReconcileSensor
from mlfleet.slurm.controller import DEFAULT_CONN_ID
from mlfleet.slurm.jobs.existing import AwaitSlurmJob, CancelSlurmJob
from mlfleet.slurm.jobs.goal import SlurmJobGoal
from mlfleet.slurm.jobs.request import load_request

JobId = int | str | Mapping[str, Any]


class SlurmJobOperator(ReconcileOperator):
    """Run one batch job, exactly once. A retry adopts it; a mark or the deadline cancels it.

    Returns the job's id, state, nodes, times, exit code, restarts and output path.

    :param script: text that starts with ``#!``, or the path of a file, whose content is not rendered. (templated)
    :param options: sbatch's long options by name, over the script's ``#SBATCH`` lines. A flag is True. (templated)
    :param slurm_conn_id: the ``slurm`` connection. (templated)
    :param environment: variables for the script. It gets none of Airflow's own. (templated)
    :param timeout: seconds or a timedelta for each try, the queue included; None for no limit. (templated)
    :param queue_timeout: give up with "no capacity" if the job has not begun by then. (templated)
    :param wait_for_completion: if false, return once the job is in the queue. (templated)
    :param print_log: copy the job's output into the task's log. Not possible over REST. (templated)
    :param retry_failed_workload: let Airflow retry a job that its script, time limit or memory ended. (templated)
    """

    template_fields: Sequence[str] = (
        "script",
        "options",
        "slurm_conn_id",
        "environment",
        "timeout",
        "queue_timeout",
        "poll_interval",
        "wait_for_completion",
        "print_log",
        "retry_failed_workload",
    )
    template_fields_renderers = {"script": "bash", "options": "json"}  # noqa: RUF012 - Airflow declares it this way
    output_key: ClassVar = "output"
    usual_poll_interval = 10.0

    def __init__(
        self,
        *,
        script: str | os.PathLike[str],
        options: Source | None = None,
        slurm_conn_id: str = DEFAULT_CONN_ID,
        environment: Source | None = None,
        queue_timeout: Duration | None = None,
        wait_for_completion: bool | str = True,
        print_log: bool | str = True,
        retry_failed_workload: bool | str = True,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.script = script
        self.options = options
        self.slurm_conn_id = slurm_conn_id
        self.environment = environment
        self.queue_timeout = queue_timeout
        self.wait_for_completion = wait_for_completion
        self.print_log = print_log
        self.retry_failed_workload = retry_failed_workload

    def goal(self, terms: Terms, context: Context) -> SlurmJobGoal:
        request = load_request(self.script, self.options, self.environment)
        conn_id = connection_id("slurm", self.slurm_conn_id)
        detached = not flag("wait_for_completion", self.wait_for_completion)
        # A name or a comment changes no work, and may be a template that differs in every try.
        work = request.model_dump() | {"options": request.options | {"job-name": "", "comment": ""}}
        return SlurmJobGoal(
            terms=terms,
            conn_id=conn_id,
            request=request,
            request_hash=fingerprint([conn_id, work, detached]),
            detached=detached,
            queue_timeout=optional_seconds("queue_timeout", self.queue_timeout),
            print_log=flag("print_log", self.print_log),
            retry_failed_workload=flag("retry_failed_workload", self.retry_failed_workload),
        )

    def leftover(self, terms: Terms) -> SlurmJobGoal:
        return SlurmJobGoal(terms=terms, request_hash="")


class _ExistingJobTask(BaseOperator):
    """The arguments that name a job.

    :param job_id: the job's id, or the result of a ``SlurmJobOperator``. (templated)
    :param slurm_conn_id: the ``slurm`` connection. (templated)
    """

    template_fields: Sequence[str] = ("job_id", "slurm_conn_id")

    def __init__(self, *, job_id: JobId, slurm_conn_id: str = DEFAULT_CONN_ID, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.job_id = job_id
        self.slurm_conn_id = slurm_conn_id

    def _job(self) -> dict[str, Any]:
        text = str(self.job_id.get("job_id") if isinstance(self.job_id, Mapping) else self.job_id).strip()
        if not re.fullmatch(r"[1-9][0-9]{0,8}", text):
            raise WrongRequest(f"job_id: {text[:80]!r} is not a Slurm job's id; give the number that sbatch printed")
        return {"job_id": int(text), "conn_id": connection_id("slurm", self.slurm_conn_id)}


class SlurmJobSensor(_ExistingJobTask, ReconcileSensor):
    """Wait for a Slurm job to succeed, by the same rules as ``SlurmJobOperator`` and with the same result.

    :param cancel_on_timeout: cancel the job when the sensor's ``timeout`` passes. Nothing else makes the sensor
        touch it. (templated)
    :param print_log: copy the job's output into the task's log. Not possible over REST. (templated)
    """

    template_fields: Sequence[str] = (*_ExistingJobTask.template_fields, "cancel_on_timeout", "print_log")
    output_key: ClassVar = "output"

    def __init__(self, *, cancel_on_timeout: bool | str = False, print_log: bool | str = True, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.cancel_on_timeout = cancel_on_timeout
        self.print_log = print_log

    def goal(self, terms: Terms, context: Context) -> AwaitSlurmJob:
        cancels, print_log = flag("cancel_on_timeout", self.cancel_on_timeout), flag("print_log", self.print_log)
        return AwaitSlurmJob(terms=terms, stop_on_timeout=cancels, print_log=print_log, **self._job())


class CancelSlurmJobOperator(_ExistingJobTask, ReconcileOperator):
    """Cancel a Slurm job, whoever submitted it, and wait until it has ended. One that has ended is left as it is.

    Returns ``{"job_id", "state"}``.
    """

    usual_poll_interval = 2.0

    def __init__(self, *, timeout: Duration | None = 600, **kwargs: Any) -> None:
        super().__init__(timeout=timeout, **kwargs)

    def goal(self, terms: Terms, context: Context) -> CancelSlurmJob:
        return CancelSlurmJob(terms=terms, **self._job())
