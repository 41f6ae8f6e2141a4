"""This Airflow's identity, which its first task makes and its database keeps.

The identity is the end of a Variable's key, and not a value. A value can come from the environment or from a
secrets backend, so copied settings would copy it. Airflow lists keys from its database alone.
"""

from __future__ import annotations

import asyncio
import re
import secrets
from collections.abc import Collection
from datetime import datetime

from mlfleet.core.airflow import internals, runtime, settings, variables
from mlfleet.core.clock import utcnow
from mlfleet.core.errors import TimedOut, TryAgain
from mlfleet.core.grouping import grouped
from mlfleet.core.identity import Installation, Owner, Whose
from mlfleet.core.reconcile.goal import task_log

PREFIX = "mlfleet.installation."
#: A user's word that the work which carries no identity, under this deployment's name, is this Airflow's.
UNMARKED_KEY = f"{PREFIX}none"

_IDENTITY = re.compile(rf"{re.escape(PREFIX)}([0-9a-f]{{12}})")
_DRAFT = re.compile(rf"{re.escape(PREFIX)}draft\.([0-9]+)\.([0-9a-f]{{12}})")
_ABOUT = (
    "The end of this key is this Airflow's identity, by which mlfleet tells its own work from another Airflow's. "
    "Do not delete it, and do not copy it to an Airflow that runs beside this one."
)
_MAX_WRITES = 20
_MAX_PAUSE_SECONDS = 10.0


async def current() -> Installation:
    """Return this Airflow's identity. A task makes it if there is none. Raises ``TryAgain`` if it cannot be read."""
    try:
        return await _agree() if runtime.in_task() else _parse(await variables.keys(PREFIX))
    except TryAgain as error:
        raise TryAgain(f"This Airflow's identity cannot be read, so nothing is started or ended: {error}") from None


def stored() -> Installation:
    """Read the identity in the API server or a command. It has no ``id`` until a task has run."""
    return _parse(internals.variable_keys(PREFIX))


async def wait_for(task: Owner, deadline: datetime | None, poll_interval: float) -> Installation:
    """Return ``current()`` once Airflow answers, and meanwhile show in the task's status why it waits."""
    told = ""
    while True:
        try:
            return await current()
        except TryAgain as error:
            if deadline and utcnow() >= deadline:
                raise TimedOut(f"The deadline passed. {error}") from None
            if told != str(error):
                task_log.warning("%s", told := str(error))
                await runtime.publish(task, runtime.STATUS_KEY, told)
        await asyncio.sleep(min(poll_interval, _MAX_PAUSE_SECONDS))


async def owns(installation: Installation, owner: Owner, work_name: str | None) -> bool:
    """Say whether a job or ticket is this Airflow's. Where its tags cannot prove that, its task must name it."""
    whose = installation.whose(owner)
    if whose is Whose.UNPROVEN:
        holding = await runtime.holding(owner)
        # A job's name holds its owner's key, which also vouches for the ticket that the task took for that job.
        return holding is not None and (holding.name == work_name or owner.key in holding.name)
    return whose is Whose.OURS


async def inherit(what: str, description: str) -> None:
    """Add to ``Installation.inherited``."""
    await variables.write(PREFIX + what, settings.deployment(), description)


def next_key(keys: Collection[str], fresh: str) -> str:
    """Return the key to write next, for a task that has listed ``keys`` and found no identity among them.

    Variables have no compare-and-swap, so tasks agree by drafts in numbered rounds. Each carries a draft of the
    highest round into the next. Once a round has begun while the one before holds a single draft, no other draft
    can enter it or any later round, and that draft is the identity.
    """
    rounds = grouped((int(found[1]), found[2]) for key in keys if (found := _DRAFT.fullmatch(key)))
    if not rounds:
        return f"{PREFIX}draft.0.{fresh}"
    highest = max(rounds)
    draft = min(rounds[highest])
    return f"{PREFIX}{draft}" if rounds.get(highest - 1) == [draft] else f"{PREFIX}draft.{highest + 1}.{draft}"


async def _agree() -> Installation:
    for _ in range(_MAX_WRITES):
        keys = await variables.keys(PREFIX)
        if (found := _parse(keys)).ids:
            for key in filter(_DRAFT.fullmatch, keys):
                await variables.delete(key)
            return found
        await variables.write(next_key(keys, secrets.token_hex(6)), settings.deployment(), _ABOUT)
    raise TryAgain(f"The Variables under {PREFIX} keep changing")


def _parse(keys: Collection[str]) -> Installation:
    ids = tuple(sorted(found[1] for key in keys if (found := _IDENTITY.fullmatch(key))))
    inherited = frozenset(key.removeprefix(PREFIX) for key in keys if not _DRAFT.fullmatch(key)) - set(ids)
    return Installation(
        deployment=settings.deployment(), ids=ids, owns_unmarked=UNMARKED_KEY in keys, inherited=inherited
    )
