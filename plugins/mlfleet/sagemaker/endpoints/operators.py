"""The task that brings an endpoint up for a DAG run, and its teardown."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any, ClassVar

from airflow.sdk import Context, XComArg
from pydantic import Field, ValidationError

from mlfleet.core.airflow import runtime
from mlfleet.core.airflow.run_check import CheckedTeardown
from mlfleet.core.clients.retry import patiently
from mlfleet.core.clients.shared import run_sync
from mlfleet.core.errors import WrongRequest
from mlfleet.core.frozen import Frozen
from mlfleet.core.identity import fingerprint
from mlfleet.core.inputs import config as user_config
from mlfleet.core.inputs.arguments import Duration, flag, is_unset, optional_seconds
from mlfleet.core.reconcile.goal import Terms
from mlfleet.core.reconcile.operator import ReconcileOperator
from mlfleet.sagemaker import request
from mlfleet.sagemaker.endpoints.goal import DEFAULT_LIFETIME, EndpointGoal
from mlfleet.sagemaker.endpoints.model import JOB_TYPE
from mlfleet.sagemaker.endpoints.request import load_config
from mlfleet.sagemaker.endpoints.teardown import DeleteEndpointGoal
from mlfleet.sagemaker.tasks import CreatingOperator, SageMakerTask

_ASK_SECONDS = 60


class _Made(Frozen):
    """What a teardown reads of an ``EndpointOperator``'s output."""

    endpoint_name: str = Field(pattern=f"^{request.LEGAL_NAME.pattern}$")
    endpoint_arn: str = Field(default="", pattern="^(arn(:[^:]*){5})?$")
    place: dict[str, Any] | None = None
    ticket: dict[str, Any] | None = None


class EndpointOperator(CreatingOperator):
    """Bring up an endpoint for this DAG run. It is deleted when the run has ended, or its lifetime has.

    It takes the arguments of the Amazon provider's ``SageMakerEndpointOperator``, and those that ``CreatingOperator``
    lists. A retry adopts the endpoint. One that fails, is marked or runs out of time is deleted, with its config
    and model. A ticket from ``ticket_pool`` stays held for ``DeleteEndpointOperator`` to give back.

    :param config: CreateEndpoint's request, or that under ``Endpoint`` with ``EndpointConfig`` and ``Model`` beside it.
    :param lifetime: how long after its creation the janitor deletes the endpoint, whatever its run is doing.
    :param wait_for_completion: if false, the task ends once the endpoint exists.
    """

    template_fields: Sequence[str] = (*CreatingOperator.template_fields, "lifetime")
    output_key = "endpoint_name"

    def __init__(self, *, lifetime: Duration = DEFAULT_LIFETIME, operation: str = "create", **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.lifetime = lifetime
        self.operation = operation

    def goal(self, terms: Terms, context: Context) -> EndpointGoal:
        if str(self.operation).lower() != "create":
            raise WrongRequest(
                "operation: this makes a new endpoint for each run and never updates one; for an endpoint that is to "
                "last, use the Amazon provider's SageMakerEndpointOperator"
            )
        wanted, aws = load_config(self.config), self._aws()
        goal = EndpointGoal(
            terms=terms,
            aws=aws,
            request=wanted,
            request_hash=fingerprint([wanted.parts, wanted.s3_operations.model_dump(), aws.conn_id, aws.region_name]),
            fallback_types=request.fallback_types(self.fallback_instance_types, wanted.size[0]),
            lifetime=optional_seconds("lifetime", self.lifetime) or DEFAULT_LIFETIME,
            awaits_service=flag("wait_for_completion", self.wait_for_completion),
            retry_failed_workload=flag("retry_failed_workload", self.retry_failed_workload),
            ticket=self._checked_ticket(),
            ticket_pool=self._checked_pool(aws, JOB_TYPE),
        )
        if (goal.ticket or goal.ticket_pool) and not all(wanted.size):
            raise WrongRequest(
                f"{wanted.origin}: EndpointConfig: a ticket is for one instance type; give this part, with the same "
                "InstanceType and an InitialInstanceCount in every variant"
            )
        if goal.ticket and goal.ticket_pool:
            raise WrongRequest("ticket_pool: the task takes its own ticket, so give no ticket")
        for kind, part in wanted.parts.items():
            request.check_room_for_tags(part, goal.owner_tags, f"{wanted.origin}: {kind}")
        return goal

    def leftover(self, terms: Terms) -> EndpointGoal:
        return EndpointGoal(terms=terms, request_hash="")


class DeleteEndpointOperator(CheckedTeardown, SageMakerTask, ReconcileOperator):
    """Delete an endpoint, then its config and model, and give back its ticket. It waits out a creation.

    It deletes only what this Airflow's ``EndpointOperator`` made, and succeeds if that is gone already.

    :param endpoint: an ``EndpointOperator``'s output, which names the connection too, or an endpoint's name.
    :param timeout: how long to wait for SageMaker. After that the task fails, and the janitor goes on.
    """

    template_fields: Sequence[str] = ("endpoint", "timeout", "poll_interval", *SageMakerTask.template_fields)
    usual_poll_interval: ClassVar[float] = 10.0

    def __init__(self, *, endpoint: Any, timeout: Duration | None = 7200, **kwargs: Any) -> None:
        super().__init__(timeout=timeout, **kwargs)
        self.endpoint = endpoint
        self._makers = [task.task_id for task, _ in XComArg.iter_xcom_references(endpoint)]

    def goal(self, terms: Terms, context: Context) -> DeleteEndpointGoal:
        given = self._unfinished(terms) if is_unset(self.endpoint) else self.endpoint
        if isinstance(given, str):
            given = user_config.read(given, "endpoint")[0] if "{" in given else {"endpoint_name": given.strip()}
        if given is None:
            return DeleteEndpointGoal(terms=terms)
        try:
            made, aws = _Made.model_validate(given), self._aws()
        except ValidationError:
            raise WrongRequest(
                "endpoint: give the output of an EndpointOperator, or the name of its endpoint"
            ) from None
        if made.place is not None:
            aws = aws.but(**{key: made.place.get(key) for key in ("conn_id", "region_name", "verify")})
        return DeleteEndpointGoal(
            terms=terms, aws=aws, name=made.endpoint_name, arn=made.endpoint_arn, ticket=made.ticket
        )

    def _unfinished(self, terms: Terms) -> dict[str, Any] | None:
        """A task that failed or was marked has no output, but it has published what it was making."""
        owner = terms.owner
        for maker in (owner.but(task_id=each, map_index=at) for each in self._makers for at in {owner.map_index, -1}):
            memory = run_sync(patiently(partial(runtime.published, maker, runtime.MEMORY_KEY), _ASK_SECONDS))
            if memory and memory.get("reserved"):
                own = memory.get("own_ticket") or {}
                known = {"endpoint_arn": memory.get("arn", ""), "ticket": own.get("ticket")}
                return {"endpoint_name": memory["name"], "place": memory["place"], **known}
        return None
