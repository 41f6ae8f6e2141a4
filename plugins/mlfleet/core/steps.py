"""What a decision can be. Each step carries the reason that is logged for it."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Self

from pydantic import BaseModel, ConfigDict

from mlfleet.core.errors import FleetError


class Memory(BaseModel):
    """What a task must not forget if it dies: kept in the task state store, so small and free of secrets.

    Give every field a default, so that what an older release stored still loads.
    """

    model_config = ConfigDict(frozen=True)

    def but(self, **changes: Any) -> Self:
        return self.model_copy(update=changes)


@dataclass(frozen=True)
class Wait:
    """Look again at the next poll, or after ``seconds`` if that is sooner. The reason is the task's status."""

    reason: str
    seconds: float | None = None


@dataclass(frozen=True)
class Act:
    """Pass ``action`` to the goal's ``act``, then look again at once.

    ``intent`` is stored before the action. Only a worker can store, so such an action never runs in a
    triggerer: use it for a call that is not safe to send twice.
    """

    reason: str
    action: Any
    intent: Memory | None = None


@dataclass(frozen=True)
class Remember:
    """Store a new memory, then decide again on a fresh look."""

    reason: str
    memory: Memory


@dataclass(frozen=True)
class Done:
    """The task succeeds with ``result``, which is plain JSON."""

    reason: str
    result: Any = None


@dataclass(frozen=True)
class Fail:
    """The task fails and nothing needs stopping. Raise the error instead if work may still be running."""

    error: FleetError


Step = Wait | Act | Remember | Done | Fail
