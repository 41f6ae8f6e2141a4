"""The folders in S3 that a run needs only for a while: its resharded data, and what carries its secrets.

The plan lists each under ``<artifacts>/scratch/``, before anything is in it. A later run's report empties it.
"""

from __future__ import annotations

import asyncio
import re
from contextlib import suppress
from datetime import timedelta

from pydantic import BaseModel, ValidationError

from mlfleet.core.airflow import runtime
from mlfleet.core.aws.account import Aws
from mlfleet.core.aws.s3 import S3Address
from mlfleet.core.clock import utcnow
from mlfleet.core.errors import FleetError
from mlfleet.core.identity import Owner, fingerprint
from mlfleet.core.reconcile.goal import task_log
from mlfleet.testjobs import s3
from mlfleet.testjobs.backends import SECRETS_FOLDER
from mlfleet.testjobs.run.plan import RunPlan, folder_name

#: From the plan. Until then a test can be cleared without its reshard.
KEEP = timedelta(days=7)

_MOST_LISTED = 10_000
_SWEEP_SECONDS = 60


class Scratch(BaseModel):
    """It is stored in users' buckets: add fields with defaults, and change none."""

    run: Owner
    folder: str

    @property
    def is_the_runs_own(self) -> bool:
        """Tests' jobs can write to the bucket, so an address is believed only if it has this run's digest."""
        last = rf"([0-9a-f]{{8}}|{SECRETS_FOLDER})"
        return bool(re.fullmatch(rf"s3://.+/{re.escape(folder_name(self.run))}/{last}/", self.folder))


async def note(aws: Aws, plan: RunPlan, run: Owner) -> None:
    carries = any(each.secrets and each.test.runs_on == "sagemaker" for each in plan.tests)
    for folder in filter(None, [plan.shards, carries and s3.join(plan.folder, SECRETS_FOLDER, "")]):
        uri = f"{_list_of(plan.matrix.artifacts, run)}{fingerprint(folder)}.json"
        await s3.put(aws, uri, Scratch(run=run, folder=folder).model_dump_json().encode(), "application/json")


async def sweep(aws: Aws, artifacts: str, run: Owner) -> None:
    """Empty the old folders of this Airflow's ended runs. What fails or takes too long is left for the next run."""
    folder = _list_of(artifacts, run)
    with suppress(TimeoutError):
        async with asyncio.timeout(_SWEEP_SECONDS):
            try:
                listed = await s3.listing(aws, folder, _MOST_LISTED)
            except FleetError as error:
                return task_log.warning("Old runs' data stays for now: %s", error)
            for each in (each for each in listed if each["LastModified"] < utcnow() - KEEP):
                try:
                    await _empty(aws, f"s3://{S3Address.parse(folder).bucket}/{each['Key']}", run)
                except (FleetError, ValidationError) as error:
                    task_log.warning("The data that %s lists stays for now: %s", each["Key"], error)
    return None


async def _empty(aws: Aws, uri: str, here: Owner) -> None:
    scratch = Scratch.model_validate_json(await s3.get(aws, uri))
    # Under another name this may be a copy of that Airflow, which cannot see whether the run has ended.
    if scratch.run.home != here.home or not scratch.is_the_runs_own:
        return
    if not await runtime.run_is_active(scratch.run.dag_id, scratch.run.run_id):
        carries = scratch.folder.endswith(f"/{SECRETS_FOLDER}/")
        await (s3.remove_for_good if carries else s3.remove)(aws, scratch.folder)
        await aws.call("s3", "DeleteObject", s3.address(uri))
        task_log.info("Emptied %s, which the run %s no longer needs", scratch.folder, scratch.run.run_id)


def _list_of(artifacts: str, run: Owner) -> str:
    return s3.join(artifacts, "scratch", fingerprint(run.home, 12), "")
