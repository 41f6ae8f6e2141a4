"""The models that are made for transform jobs. Each is only a definition: its data stays in S3.

They carry a tag of their own and no owner tags, which would make the janitor take them for an endpoint's remains.
"""

from __future__ import annotations

import re
from collections.abc import Mapping
from contextlib import suppress
from datetime import timedelta
from typing import Any

from mlfleet.core.aws.account import Aws
from mlfleet.core.clock import utcnow
from mlfleet.core.errors import FleetError
from mlfleet.core.identity import TAG_PREFIX, Owner
from mlfleet.core.reconcile.goal import task_log
from mlfleet.sagemaker import hook
from mlfleet.sagemaker.resource import Kind

#: Its value is the Airflow that made the model.
MODEL_TAG = f"{TAG_PREFIX}transform-model"
#: Longer than any job may run.
KEEP_AT_MOST = timedelta(days=30)

_PAGES_PER_SWEEP = 10
_LOOKS_PER_SWEEP = 20
_OUR_NAME = re.compile(r"(.+-)[0-9a-f]{16}-[0-9a-f]{8}")


async def create(aws: Aws, model: Mapping[str, Any], owner: Owner) -> None:
    with suppress(hook.NameTaken):
        await hook.create(aws, Kind.MODEL, model, {MODEL_TAG: _maker(owner)})


async def delete(aws: Aws, name: str, owner: Owner) -> None:
    """Delete a model if this Airflow made it. A failure fails no task, since ``delete_old`` will find it."""
    try:
        found = await hook.read(aws, Kind.MODEL, name)
        if found and (await hook.tags(aws, found)).get(MODEL_TAG) == _maker(owner):
            await hook.delete(aws, Kind.MODEL, name)
            task_log.info("Deleted the model %s, which was made for a transform job", name)
    except FleetError as error:
        task_log.warning("The model %s stays for now: %s", name, error)


async def delete_old(aws: Aws, like: str, owner: Owner) -> None:
    """Delete some old models with the same prefix as ``like``: their tasks died, or did not wait for their jobs."""
    pages = hook.pages(
        aws, Kind.MODEL, NameContains=_OUR_NAME.sub(r"\1", like), CreationTimeBefore=utcnow() - KEEP_AT_MOST
    )
    names: list[str] = []
    for _ in range(_PAGES_PER_SWEEP):
        if len(names) >= _LOOKS_PER_SWEEP or (page := await anext(pages, None)) is None:
            break
        names += filter(_OUR_NAME.fullmatch, (each.name for each in page))
    for name in names[:_LOOKS_PER_SWEEP]:
        await delete(aws, name, owner)


def _maker(owner: Owner) -> str:
    return owner.installation or "unknown"
