"""Environment variables that keep a process on loopback and point it at stand-ins."""

from __future__ import annotations

import json
import os
from collections.abc import Mapping
from typing import Any

_AMBIENT = ("AWS_", "GOOGLE_", "CLOUDSDK_", "AIRFLOW_", "AIS_", "MLFLEET_", "OPENLINEAGE_")
# Airflow starts many short processes, and without bytecode each would compile its imports anew.
_SLOWING = ("PYTHONDONTWRITEBYTECODE",)
_PROXIES = ("HTTP_PROXY", "HTTPS_PROXY", "ALL_PROXY")

#: Dummy credentials, no metadata look-ups, and a default endpoint on which nothing listens.
OFFLINE = {
    "AWS_ACCESS_KEY_ID": "dummy",
    "AWS_SECRET_ACCESS_KEY": "dummy",
    "AWS_DEFAULT_REGION": "us-east-1",
    "AWS_ENDPOINT_URL": "http://127.0.0.1:9",
    "AWS_EC2_METADATA_DISABLED": "true",
    "AWS_CONFIG_FILE": os.devnull,
    "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
    "GOOGLE_APPLICATION_CREDENTIALS": os.devnull,
    "NO_GCE_CHECK": "true",
    "GCE_METADATA_HOST": "127.0.0.1:9",
    "GCE_METADATA_IP": "127.0.0.1:9",
    "LITELLM_LOCAL_MODEL_COST_MAP": "True",
    "AIRFLOW__MLFLEET__REGISTRY_HOSTS": "127.0.0.1",
    "AIRFLOW__OPENLINEAGE__DISABLED": "true",
    # For a live task's log the UI also asks the task's host, at these ports. It has the files already.
    "AIRFLOW__CORE__HOSTNAME_CALLABLE": f"{__name__}.hostname",
    "AIRFLOW__LOGGING__WORKER_LOG_SERVER_PORT": "9",
    "AIRFLOW__LOGGING__TRIGGER_LOG_SERVER_PORT": "9",
}


def hostname() -> str:
    return "127.0.0.1"


def offline(environ: Mapping[str, str]) -> dict[str, str]:
    """Return an environment without the user's own cloud, proxy and Airflow settings."""
    kept = {
        name: value
        for name, value in environ.items()
        if not name.startswith(_AMBIENT) and name.upper() not in (*_PROXIES, *_SLOWING)
    }
    return kept | OFFLINE


def connection_variables(connections: Mapping[str, Mapping[str, Any]]) -> dict[str, str]:
    return {f"AIRFLOW_CONN_{conn_id.upper()}": json.dumps(fields) for conn_id, fields in connections.items()}
