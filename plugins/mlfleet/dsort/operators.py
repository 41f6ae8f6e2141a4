"""dSort's tasks: run a job, wait for one, abort one."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

from airflow.sdk import BaseOperator, Context

from mlfleet.core.errors import WrongRequest
from mlfleet.core.identity import fingerprint
from mlfleet.core.inputs.arguments import Duration, connection_id, flag, is_unset
from mlfleet.core.inputs.config import Source
from mlfleet.core.reconcile.goal import Terms
from mlfleet.core.reconcile.operator import ReconcileOperator, ReconcileSensor
from mlfleet.dsort.existing import AwaitDsortJob, StopDsortJob
from mlfleet.dsort.hook import DEFAULT_CONN_ID, JOB_ID
from mlfleet.dsort.reshard import ReshardGoal
from mlfleet.dsort.spec import load_spec

JobId = str | Mapping[str, Any]
DEFAULT_TIMEOUT = 300.0

#: Few and round, so that tasks with different timeouts still wake together and share a list call.
_POLL_INTERVALS = (1.0, 2.0, 10.0, 30.0)
_POLLS_PER_TIMEOUT = 100


class DsortOperator(ReconcileOperator):
    """Run one dSort job. A retry adopts it; a mark or the deadline aborts it.

    It succeeds only if no target aborted, every input shard was read, and every planned shard was written.

    :param spec: a mapping, or the path of a YAML or JSON file. (templated)
    :param output_to: a location such as ``s3://bucket/runs/7/``, whose bucket replaces ``output_bck`` and whose
        folder goes before ``output_format``. (templated)
    :param aistore_conn_id: the cluster's connection. (templated)
    :param timeout: seconds or a timedelta for each try; None for no limit. (templated)
    :param wait_for_completion: if false, return once the job has started. The janitor still ends it at the
        ``timeout``. (templated)
    :param verbose: log each phase and the shard counts. (templated)
    :param prefetch: first copy the input from its cloud or remote bucket into the cluster, within the same
        ``timeout``. dSort reads only what is there. (templated)
    """

    template_fields: Sequence[str] = (
        "spec",
        "prefetch",
        "output_to",
        "aistore_conn_id",
        "timeout",
        "poll_interval",
        "wait_for_completion",
        "verbose",
    )
    output_key: ClassVar = "output_uri"
    template_fields_renderers = {"spec": "json"}  # noqa: RUF012 - Airflow declares it this way

    def __init__(
        self,
        *,
        spec: Source,
        output_to: str | None = None,
        aistore_conn_id: str = DEFAULT_CONN_ID,
        timeout: Duration | None = DEFAULT_TIMEOUT,
        wait_for_completion: bool | str = True,
        verbose: bool | str = True,
        prefetch: bool | str = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(timeout=timeout, **kwargs)
        self.prefetch = prefetch
        self.spec = spec
        self.output_to = output_to
        self.aistore_conn_id = aistore_conn_id
        self.wait_for_completion = wait_for_completion
        self.verbose = verbose

    def default_poll_interval(self, timeout: float | None) -> float:
        fitting = (each for each in _POLL_INTERVALS if timeout is None or each * _POLLS_PER_TIMEOUT <= timeout)
        return max(fitting, default=_POLL_INTERVALS[0])

    def goal(self, terms: Terms, context: Context) -> ReshardGoal:
        spec, conn_id = load_spec(self.spec, self.output_to), connection_id("aistore", self.aistore_conn_id)
        request, detached = spec.to_request(), not flag("wait_for_completion", self.wait_for_completion)
        return ReshardGoal(
            terms=terms,
            conn_id=conn_id,
            request=request,
            # The description changes no shard, and may be a template that differs in every try. Being detached
            # counts, since the janitor would end an adopted job that is not marked so.
            request_hash=fingerprint([conn_id, request | {"description": ""}, detached]),
            output={"output_uri": spec.output_uri, "output_format": spec.output_format},
            detached=detached,
            prefetches=flag("prefetch", self.prefetch),
            input_names=spec.input_names,
            verbose=flag("verbose", self.verbose),
        )

    def leftover(self, terms: Terms) -> ReshardGoal:
        return ReshardGoal(terms=terms, request_hash="")


class _ExistingJobTask(BaseOperator):
    """The arguments that name a job.

    :param job_id: the job's id, or the result of a ``DsortOperator``. (templated)
    :param aistore_conn_id: the cluster's connection. (templated)
    """

    template_fields: Sequence[str] = ("job_id", "aistore_conn_id")

    def __init__(self, *, job_id: JobId, aistore_conn_id: str = DEFAULT_CONN_ID, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.job_id = job_id
        self.aistore_conn_id = aistore_conn_id

    def _job(self) -> dict[str, Any]:
        # With an empty id the server would answer for every job.
        job_id = self.job_id.get("job_id") if isinstance(self.job_id, Mapping) else self.job_id
        if not isinstance(job_id, str) or is_unset(job_id) or not JOB_ID.fullmatch(job_id.strip()):
            raise WrongRequest(f"job_id: {str(job_id)[:80]!r} is not a dSort job's id, which looks like srt-M8ld-VU_i")
        return {"job_id": job_id.strip(), "conn_id": connection_id("aistore", self.aistore_conn_id)}


class DsortSensor(_ExistingJobTask, ReconcileSensor):
    """Wait for a dSort job to succeed, by the same rule as ``DsortOperator``.

    :param abort_on_timeout: abort the job when the sensor's ``timeout`` passes. Nothing else makes the
        sensor touch it. (templated)
    :param verbose: log each phase and the shard counts. (templated)
    """

    template_fields: Sequence[str] = (*_ExistingJobTask.template_fields, "abort_on_timeout", "verbose")

    def __init__(self, *, abort_on_timeout: bool | str = False, verbose: bool | str = True, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.abort_on_timeout = abort_on_timeout
        self.verbose = verbose

    def goal(self, terms: Terms, context: Context) -> AwaitDsortJob:
        aborts, verbose = flag("abort_on_timeout", self.abort_on_timeout), flag("verbose", self.verbose)
        return AwaitDsortJob(terms=terms, stop_on_timeout=aborts, verbose=verbose, **self._job())


class AbortDsortOperator(_ExistingJobTask, ReconcileOperator):
    """Abort a dSort job, whoever started it, and wait until it has ended. One that has ended is left as it is."""

    usual_poll_interval = 2.0

    def __init__(self, *, timeout: Duration | None = DEFAULT_TIMEOUT, **kwargs: Any) -> None:
        super().__init__(timeout=timeout, **kwargs)

    def goal(self, terms: Terms, context: Context) -> StopDsortJob:
        return StopDsortJob(terms=terms, **self._job())
