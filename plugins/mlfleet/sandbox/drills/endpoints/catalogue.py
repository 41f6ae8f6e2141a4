"""A DAG for each case: bring an endpoint up, use it, and delete it in a teardown."""

from __future__ import annotations

import time
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import timedelta
from enum import StrEnum, auto
from typing import TYPE_CHECKING, Any

from mlfleet.sandbox.drills.catalogue import INSTANCE_TYPE, JANITOR_DAG, POOL_BUCKET

if TYPE_CHECKING:
    from airflow.sdk import DAG

UP, USE = "up", "use"
#: The stock operator writes no owner tags, so our policy would refuse its calls.
STOCK_CONN_ID = "unrestricted"
PLACES = {"sagemaker": [{}], "pools": [{"bucket": POOL_BUCKET}]}
TASK_SECONDS, RUN_SECONDS = 20, 90

_POLL_SECONDS = 2


class EndpointMishap(StrEnum):
    KILLED_WHILE_CREATING = auto()
    MARKED_WHILE_CREATING = auto()
    TIMEOUT_WHILE_CREATING = auto()
    KILLED_WHILE_SERVING = auto()
    MARKED_WHILE_SERVING = auto()
    TIMEOUT_WHILE_SERVING = auto()

    @property
    def while_creating(self) -> bool:
        return self.endswith("creating")

    @property
    def needs_janitor(self) -> bool:
        """Airflow runs no teardown after a setup that failed, nor after ``dagrun_timeout``."""
        return self in (EndpointMishap.KILLED_WHILE_CREATING, EndpointMishap.TIMEOUT_WHILE_SERVING)


@dataclass(frozen=True)
class EndpointCase:
    mishap: EndpointMishap
    stock: bool

    @property
    def operator(self) -> str:
        return "stock" if self.stock else "mlfleet"

    @property
    def dag_id(self) -> str:
        return f"{self.operator}.{self.mishap}"

    @property
    def code(self) -> str:
        """It starts the name of all that the case makes, and names its pool."""
        return f"{self.operator}{list(EndpointMishap).index(self.mishap)}"

    @property
    def config(self) -> dict[str, Any]:
        name, role = self.code, "arn:aws:iam::123456789012:role/serving"
        variant = {"VariantName": "all", "ModelName": name, "InstanceType": INSTANCE_TYPE, "InitialInstanceCount": 1}
        return {
            "Model": {"ModelName": name, "ExecutionRoleArn": role, "PrimaryContainer": {"Image": "example.invalid/a"}},
            "EndpointConfig": {"EndpointConfigName": name, "ProductionVariants": [variant]},
            "Endpoint": {"EndpointName": name, "EndpointConfigName": name},
        }


def build(cases: list[tuple[str, bool]]) -> Iterator[DAG]:
    """Yield the DAGs of these cases and the janitor's or, in a task's process, only that task's."""
    from airflow.sdk import DAG, get_parsing_context

    from mlfleet.janitor import JanitorOperator

    wanted = get_parsing_context().dag_id
    for case in (EndpointCase(EndpointMishap(mishap), stock) for mishap, stock in cases):
        if wanted in (None, case.dag_id):
            limit = timedelta(seconds=RUN_SECONDS) if case.mishap is EndpointMishap.TIMEOUT_WHILE_SERVING else None
            with DAG(case.dag_id, dagrun_timeout=limit, is_paused_upon_creation=False) as dag:
                _add_tasks(case)
            yield dag
    if wanted in (None, JANITOR_DAG):
        with DAG(JANITOR_DAG, is_paused_upon_creation=False) as dag:
            JanitorOperator(task_id="sweep", places=PLACES, grace=0, poll_interval=_POLL_SECONDS)
        yield dag


def _add_tasks(case: EndpointCase) -> None:
    from airflow.sdk import task

    from mlfleet.sagemaker import DeleteEndpointOperator, EndpointOperator

    options: dict[str, Any] = {
        "task_id": UP,
        "config": case.config,
        "check_interval": _POLL_SECONDS,
        "deferrable": case.mishap is not EndpointMishap.KILLED_WHILE_CREATING,
        "max_ingestion_time": TASK_SECONDS if case.mishap is EndpointMishap.TIMEOUT_WHILE_CREATING else None,
    }
    up: Any
    delete: Any
    if case.stock:
        from airflow.providers.amazon.aws.operators.sagemaker import SageMakerEndpointOperator

        up = SageMakerEndpointOperator(aws_conn_id=STOCK_CONN_ID, **options)
        delete = task(task_id="delete")(_delete_by_hand)(case.code)
    else:
        up = EndpointOperator(ticket_pool={"bucket": POOL_BUCKET, "job_type": case.code}, **options)
        delete = DeleteEndpointOperator(task_id="delete", endpoint=up.output, poll_interval=_POLL_SECONDS)
    up >> task(task_id=USE)(_use)() >> delete.as_teardown(setups=up)


def _use() -> None:
    time.sleep(3600)


def _delete_by_hand(name: str) -> None:
    """The Amazon provider has no operator for this, so its users write such a teardown."""
    from airflow.providers.amazon.aws.hooks.sagemaker import SageMakerHook

    client = SageMakerHook(aws_conn_id=STOCK_CONN_ID).conn
    client.delete_endpoint(EndpointName=name)
    client.delete_endpoint_config(EndpointConfigName=name)
    client.delete_model(ModelName=name)
