"""How ``mlfleet test`` starts its run: after an earlier one with ``--again``, and on the checkout with ``--upload``."""

from __future__ import annotations

import base64
from collections.abc import Mapping
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import httpx

from mlfleet.cli.airflow_api import DagRun
from mlfleet.cli.progress import Progress
from mlfleet.core import sealing
from mlfleet.core.errors import FleetError, WrongRequest
from mlfleet.core.text import first_few
from mlfleet.testjobs.matrix import checkout
from mlfleet.testjobs.matrix.model import as_variables

#: The params that ``--again`` takes over. Not ``supersede``: with that key, the repeat would end a newer push's run.
_REPEATED = ("tests", "tags", "matrix")


def start(run: DagRun, conf: Mapping[str, Any], progress: Progress) -> None:
    if "again" in conf:
        conf = _like_earlier(DagRun(run.api, run.dag_id, conf["again"]), conf)
    if "upload" not in conf:
        run.start(conf)
        return
    name = conf.get("matrix") or run.params["matrix"]["value"]
    packed = checkout.pack(_include(), name, conf.get("variables", {}), conf.get("tests"), conf.get("tags"))
    for warning in packed.warnings:
        progress.say("upload", warning, "yellow")
    size, key = len(packed.archive), run.public_key()
    pieces = (packed.archive[at : at + checkout.PART_BYTES] for at in range(0, size, checkout.PART_BYTES))
    # A matrix may hold a secret, and Airflow's audit log keeps every request.
    parts = [sealing.seal_text(base64.b64encode(each).decode(), key, checkout.SEALED_FOR) for each in pieces]
    progress.say("upload", f"Sending {packed.files:,} files of this checkout, {size / 1024:,.1f} KiB packed")
    run.start({**conf, "upload": len(parts)})
    try:
        for number, part in enumerate(parts):
            run.post_xcom(checkout.HOLDING_TASK, checkout.part_key(number), part)
    except FleetError:
        run.stop("mlfleet test could not send its upload")
        raise


def run_id_in(text: str) -> str:
    """Take a run's id, or the link that the command prints."""
    text = text.strip()
    return unquote(text.partition("/runs/")[2].partition("/")[0]) if "://" in text and "/runs/" in text else text


def checkout_notice(run: DagRun) -> list[str]:
    """Say so if the files that ran on Airflow's side are not those of this checkout."""
    ran = run.xcom("plan", checkout.DIGESTS_KEY)
    if not (isinstance(ran, Mapping) and (changed := checkout.differences(ran, _include()))):
        return []
    return [
        f"This checkout was not tested: the files on Airflow's side ran, and it differs from them in "
        f"{first_few(changed, 10)}. To test it, add --upload"
    ]


def _include() -> Path:
    # Not [mlfleet] include_folder, which beside a sandbox names the folder on Airflow's side.
    return Path("include").absolute()


def _like_earlier(earlier: DagRun, conf: Mapping[str, Any]) -> dict[str, Any]:
    found = earlier.api.call("GET", earlier.path, excused=httpx.codes.NOT_FOUND)
    if not found:
        raise WrongRequest(f"--again: the DAG {earlier.dag_id} has no run {earlier.run_id!r}")
    if found["state"] not in ("success", "failed"):
        raise WrongRequest(f"--again: the run {earlier.run_id} has not ended; wait for it, or stop it")
    before = found["conf"] or {}
    if before.get("upload") and "upload" not in conf:
        raise WrongRequest(f"--again: the run {earlier.run_id} tested an upload; add --upload")
    repeated = {name: before[name] for name in _REPEATED if before.get(name)}
    variables = as_variables(before.get("variables")) | conf.get("variables", {})
    return repeated | dict(conf) | ({"variables": variables} if variables else {})
