"""The ``[mlfleet]`` section of Airflow's configuration."""

from __future__ import annotations

import math
import os
import sys
from pathlib import Path

from mlfleet.core.errors import WrongRequest
from mlfleet.core.inputs.arguments import flag

DEFAULT_DEPLOYMENT = "default"


#: Starts the key of an XCom's copy that is kept out of an XCom backend, where the REST API cannot follow.
PLAIN_COPY = "plain_"


def option(name: str) -> str:
    """Return an option's text, or "" if it is not set."""
    if "airflow" not in sys.modules:
        # A program that only calls ``update_pool`` must not wait for Airflow's import, nor get an airflow.cfg.
        return os.environ.get(f"AIRFLOW__MLFLEET__{name.upper()}", "").strip()
    from airflow.sdk import conf

    return str(conf.get("mlfleet", name, fallback="") or "").strip()


def deployment() -> str:
    """Return the name by which people know this Airflow."""
    return option("deployment") or DEFAULT_DEPLOYMENT


def fernet_key() -> str:
    from airflow.sdk import conf

    return str(conf.get("core", "fernet_key", fallback="") or "")


def include_folder() -> Path:
    """Return the folder that relative file names start from: by default ``include/`` beside the DAGs."""
    if folder := option("include_folder"):
        return Path(folder).expanduser()
    if "airflow" not in sys.modules:
        return Path("include").absolute()
    from airflow.sdk import conf

    return Path(str(conf.get("core", "dags_folder"))).expanduser().absolute().parent / "include"


def guards_resumes() -> bool:
    """Say whether the scheduler's LocalExecutor may be patched against Airflow's resume race."""
    return flag("[mlfleet] guard_resumes", option("guard_resumes") or True)


def rate_limit(call: str) -> float | None:
    """Return the calls a second that ``rate_limits`` allows for ``<service>.<Operation>``, if it names it."""
    for entry in option("rate_limits").replace(",", " ").split():
        name, _, text = entry.partition("=")
        try:
            rate = float(text)
        except ValueError:
            rate = math.nan
        if not rate > 0:
            raise WrongRequest(
                f"[mlfleet] rate_limits: cannot read {entry!r}; write it like sagemaker.DescribeTrainingJob=5"
            )
        if name == call:
            return rate
    return None
