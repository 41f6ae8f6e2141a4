"""What Airflow learns about this provider from its entry point. Every Airflow process imports it: keep it light."""

from __future__ import annotations

from typing import Any

from mlfleet import __version__
from mlfleet.core.registry import systems

_OPTIONS = {
    "deployment": (
        "A name for this Airflow, for people to read. It is written on every job and agent, beside the identity "
        "that mlfleet makes by itself and keeps in the database.",
        "ml-platform-prod",
    ),
    "guard_resumes": (
        "With false, mlfleet does not patch the scheduler's LocalExecutor against Airflow's resume race, and each "
        "deferral lasts at least 5 s instead. The default is true, on the versions of Airflow that were tested.",
        "false",
    ),
    "include_folder": (
        "The folder that relative file names start from. The default is include/ beside the DAGs folder.",
        "/opt/airflow/include",
    ),
    "rate_limits": (
        "Calls a second for each process, where the defaults do not match the account's quotas.",
        "sagemaker.DescribeTrainingJob=10, sagemaker.CreateTrainingJob=2",
    ),
    "registry_hosts": (
        "The only hosts that may be asked about images, ECR's apart. The default is any. An image of another "
        "registry runs by its tag.",
        "registry.example.com, *.docker.io",
    ),
}


def get_provider_info() -> dict[str, Any]:
    options = {
        name: {
            "description": text,
            "example": example,
            "type": "string",
            "default": "",
            "version_added": "0.1.0",
        }
        for name, (text, example) in _OPTIONS.items()
    }
    return {
        "package-name": "airflow-provider-mlfleet",
        "name": "mlfleet",
        "description": "ML test jobs and elastic clusters that never start twice or stay running.",
        "versions": [__version__],
        "connection-types": [each for system in systems.declared() for each in system.connection_types],
        "config": {"mlfleet": {"description": "Settings of the mlfleet provider.", "options": options}},
    }
