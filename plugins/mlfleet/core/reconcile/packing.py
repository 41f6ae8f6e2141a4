"""A goal as the text that Airflow stores while its task is deferred."""

from __future__ import annotations

import json
from typing import Any, cast

from mlfleet.core import secrets
from mlfleet.core.airflow import internals
from mlfleet.core.clients.shared import import_aside
from mlfleet.core.errors import Unavailable
from mlfleet.core.migrations import migrate_goal
from mlfleet.core.reconcile.goal import Goal


def path_of(goal_class: type[Goal[Any]]) -> str:
    return f"{goal_class.__module__}.{goal_class.__qualname__}"


def pack_goal(goal: Goal[Any]) -> str:
    """Return the goal and the secrets to hide, encrypted: Airflow stores a task's trigger in plain text."""
    fields = goal.model_dump(mode="json", by_alias=True)
    return internals.encrypt(json.dumps([path_of(type(goal)), fields, *sorted(secrets.known())]))


async def unpack_goal(packed: str) -> Goal[Any]:
    """Raises ``Unavailable`` if this process does not have the key."""
    # A worker that has no key leaves the JSON array as it is.
    text = packed if packed.startswith("[") else internals.decrypt(packed)
    if not text.startswith("["):
        raise Unavailable("The deferred request cannot be decrypted; give every component the same [core] fernet_key")
    path, fields, *known = json.loads(text)
    secrets.learn(known)
    return await load_goal(path, fields)


async def load_goal(path: str, fields: dict[str, Any]) -> Goal[Any]:
    module, _, name = migrate_goal(path, fields).rpartition(".")
    goal_class = cast("type[Goal[Any]]", getattr(await import_aside(module), name))
    return goal_class.model_validate_json(json.dumps(fields))
