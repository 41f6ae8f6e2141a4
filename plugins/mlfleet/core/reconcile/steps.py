"""What a decision can be. Each step carries the reason that is logged for it."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any, NamedTuple, TypeVarTuple

from pydantic import BaseModel

from mlfleet.core.errors import FleetError
from mlfleet.core.frozen import Frozen

Ts = TypeVarTuple("Ts")


class Memory(Frozen):
    """What a task must not forget if it dies: kept in the task state store, so small and free of secrets.

    Give every field a default, so that what an older release stored still loads.
    """


class Notes(BaseModel):
    """A goal's working state, such as a log cursor. It follows the try between worker and triggerer.

    A retry starts without it, and a restarted triggerer goes back to what it was at the deferral. So losing it may
    cost a repeated call or log line, and no more. Give every field a default.
    """

    #: The last status and the last action that were logged, so that each is logged once.
    status: str = ""
    acted: str = ""
    #: The task has waited or may have work, so a refusal no longer means that its request is wrong.
    under_way: bool = False
    #: Since when every pass has been refused.
    refused_since: datetime | None = None


@dataclass(frozen=True)
class Wait:
    """Look again at the next poll, or sooner: after ``seconds``, or when ``news`` is set. The reason is the status."""

    reason: str
    seconds: float | None = None
    news: asyncio.Event | None = field(default=None, compare=False)


@dataclass(frozen=True)
class Act:
    """Call ``action``, a method of the goal that changes something. It may assign the goal's ``memory``.

    ``intent`` is stored before the action. Only a worker can store, so such an action never runs in a
    triggerer: use it for a call that is not safe to send twice.
    """

    reason: str
    action: Callable[..., Awaitable[Acted]]
    intent: Memory | None = None
    #: Kept apart from the method, as a ``partial`` equals no other and the loop must notice a repeated action.
    arguments: tuple[Any, ...] = ()

    @classmethod
    def calling(
        cls, reason: str, method: Callable[[*Ts], Awaitable[Acted]], *arguments: *Ts, intent: Memory | None = None
    ) -> Act:
        """Return the step, with the arguments checked against the method's types."""
        return cls(reason, method, intent, arguments)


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


class Part(NamedTuple):
    """A goal that is a part of another. ``prefix`` goes before its status."""

    goal: Any
    prefix: str = ""


@dataclass(frozen=True)
class RunParts:
    """Run these goals side by side, each in a loop of its own, until one ends. See ``Goal.keep_part``."""

    parts: Mapping[int, Part]


#: What an action returns: None to look again at once, a pause, or the ending if the action itself settles the task.
Acted = Wait | Done | Fail | None
Step = Wait | Act | Remember | RunParts | Done | Fail
