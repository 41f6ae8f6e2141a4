"""Links from a task to its job in the AWS console."""

from __future__ import annotations

from typing import Any
from urllib.parse import quote

from airflow.sdk import BaseOperatorLink

_CONSOLES = {
    "aws": "console.aws.amazon.com",
    "aws-cn": "console.amazonaws.cn",
    "aws-us-gov": "console.amazonaws-us-gov.com",
}


class TrainingJobLink(BaseOperatorLink):
    name = "SageMaker training job"

    def get_link(self, operator: Any, *, ti_key: Any) -> str:
        return _console_url(operator, "sagemaker", "/jobs/{job}")


class TrainingLogsLink(BaseOperatorLink):
    name = "CloudWatch logs"

    def get_link(self, operator: Any, *, ti_key: Any) -> str:
        # The console escapes its fragment twice, and then writes "$" for "%".
        group = "logsV2:log-groups/log-group/$252Faws$252Fsagemaker$252FTrainingJobs"
        return _console_url(operator, "cloudwatch", group + "$3FlogStreamNameFilter$3D{job}$252F")


def _console_url(operator: Any, service: str, fragment: str) -> str:
    """Airflow asks on the worker, each time the task leaves it."""
    if not (arn := getattr(operator, "remembered", {}).get("arn")):
        return ""
    _, partition, _, region, *_ = arn.split(":")
    if partition not in _CONSOLES:
        return ""
    job = quote(operator.remembered["name"], safe="")
    return f"https://{_CONSOLES[partition]}/{service}/home?region={quote(region)}#{fragment.format(job=job)}"
