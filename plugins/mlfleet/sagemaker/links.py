"""Links from a task to its job in the AWS console."""

from __future__ import annotations

from typing import Any

import attrs
from airflow.sdk import BaseOperatorLink

from mlfleet.sagemaker.api import TRAINING, Api


@attrs.define  # The base is an attrs class, so a copy would otherwise lose the field.
class JobLink(BaseOperatorLink):
    api: Api = TRAINING

    @property
    def name(self) -> str:
        return f"SageMaker {self.api.noun}"

    @property
    def xcom_key(self) -> str:
        return f"_link_{self.api.name}{type(self).__name__}"

    def get_link(self, operator: Any, *, ti_key: Any) -> str:
        return self.api.job_page(*_region_and_job(operator))


class LogsLink(JobLink):
    name = "CloudWatch logs"

    def get_link(self, operator: Any, *, ti_key: Any) -> str:
        return self.api.logs_page(*_region_and_job(operator))


def _region_and_job(operator: Any) -> tuple[str, str]:
    """Airflow asks each time the task leaves a worker. A task with its own ticket leaves before its job exists."""
    memory = getattr(operator, "remembered", {})
    region = memory["arn"].split(":")[3] if memory.get("arn") else memory.get("own_ticket") and memory.get("region")
    return region or "", memory.get("name", "")
