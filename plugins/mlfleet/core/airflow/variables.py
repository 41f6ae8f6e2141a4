"""Airflow's Variables, for what must outlive a task. An outage raises ``TryAgain`` and never reads as "not set"."""

from __future__ import annotations

from typing import TypeVar

from airflow.sdk import Variable
from pydantic import TypeAdapter, ValidationError

from mlfleet.core.airflow import internals, runtime
from mlfleet.core.errors import TryAgain
from mlfleet.core.reconcile.goal import task_log

T = TypeVar("T")


async def read(key: str) -> str | None:
    text: str | None = await runtime.request(Variable.get, key, None)
    # Airflow reports a failed read as "no such Variable". A failed listing raises, so a task checks with one.
    if text is None and runtime.in_task() and key in await keys(key):
        raise TryAgain(f"Airflow has the Variable {key} but did not return it")
    return text


async def load(key: str, kind: type[T], loss: str) -> T:
    """Return a Variable's JSON, or an empty ``kind`` if it is not set or is damaged. ``loss`` is what that costs."""
    try:
        return TypeAdapter(kind).validate_json(await read(key) or "{}")
    except ValidationError:
        task_log.warning("The Variable %s is damaged, so %s", key, loss)
        return kind()


async def write(key: str, text: str, description: str | None = None) -> None:
    await runtime.request(Variable.set, key, text, description)


async def delete(key: str) -> None:
    await runtime.request(Variable.delete, key)


async def keys(prefix: str) -> list[str]:
    """List keys. Unlike a value, a key can only come from Airflow's database."""
    return await runtime.request(
        lambda: list(Variable.keys(prefix)) if runtime.in_task() else internals.variable_keys(prefix)
    )
