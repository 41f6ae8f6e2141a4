"""The loop in a triggerer."""

from __future__ import annotations

import asyncio
import json
import sys
from collections.abc import AsyncIterator
from contextlib import closing, suppress
from functools import partial
from typing import Any, cast

from airflow.triggers.base import BaseTrigger, TriggerEvent
from pydantic_core import to_json

from mlfleet.core.airflow import internals, runtime
from mlfleet.core.clients.shared import import_aside, run_sync
from mlfleet.core.errors import FleetError
from mlfleet.core.reconcile.goal import Goal, task_log
from mlfleet.core.reconcile.loop import Loop
from mlfleet.core.reconcile.steps import Done, Fail

_PATIENCE_SECONDS = 8.0
_KILL_SECONDS = 60.0
#: Under an executor that is not known to resume safely, the worker that deferred is given this long to exit. See
#: ``internals.guard_resumes``.
_HANDOVER_SECONDS = 5.0


class ReconcileTrigger(BaseTrigger):
    """Run a goal until it has a verdict or needs a worker.

    :param goal_class: the import path of a ``Goal``.
    :param goal: its fields as JSON text, which Airflow's serialiser leaves alone.
    """

    def __init__(self, goal_class: str, goal: str) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.goal_class = goal_class
        self.goal = goal
        self._loop: Loop | None = None
        self._killed = False

    @classmethod
    def of(cls, goal: Goal[Any]) -> ReconcileTrigger:
        return cls(stored_path(type(goal)), goal.model_dump_json(by_alias=True))

    def serialize(self) -> tuple[str, dict[str, Any]]:
        return "mlfleet.core.trigger.ReconcileTrigger", {"goal_class": self.goal_class, "goal": self.goal}

    def __repr__(self) -> str:
        return f"<ReconcileTrigger {self.goal_class}>"  # The goal may hold a job's environment.

    async def run(self) -> AsyncIterator[TriggerEvent]:
        loop = await self._open()
        not_before = asyncio.get_running_loop().time() + _HANDOVER_SECONDS
        event: dict[str, Any]
        try:
            step = await loop.run()
        except Exception as error:
            if not isinstance(error, FleetError):
                task_log.exception("The wait broke")
            known = error if isinstance(error, FleetError) else FleetError(f"The wait broke: {error!r}")
            event = {"exit": "raised", "error": known.to_json()}
        else:
            if isinstance(step, Done):
                event = {"exit": "done", "result": step.result}
            elif isinstance(step, Fail):
                event = {"exit": "failed", "error": step.error.to_json()}
            else:
                event = {"exit": "needs_worker"}
        event |= loop.goal.model_dump(mode="json", include={"terms", "memory", "notes"})
        if self.task_instance and not loop.goal.terms.resumes_safely:  # Only a real triggerer sets the first.
            await asyncio.sleep(not_before - asyncio.get_running_loop().time())
        yield TriggerEvent(json.dumps(event))

    async def on_kill(self) -> None:
        # The triggerer cancels a killed trigger again on each of its rounds, about once a second, and that
        # lands here. A stop must outlast it.
        self._killed = True
        killing = asyncio.create_task(self._withdraw_or_leave())
        clock = asyncio.get_running_loop().time
        give_up_at = clock() + _KILL_SECONDS
        while not killing.done() and clock() < give_up_at:
            with suppress(asyncio.CancelledError):
                await asyncio.wait([killing], timeout=give_up_at - clock())

    async def _withdraw_or_leave(self) -> None:
        with closing(await self._open()) as loop:
            if reason := await runtime.reason_to_withdraw(loop.goal.terms):
                await loop.cancel(reason, patience=_PATIENCE_SECONDS)
            else:
                task_log.info("Leaving the work as it is, for whichever try or triggerer has the task now")

    async def cleanup(self) -> None:
        # The triggerer calls this while a kill is still at work, and that may be waiting for a start to land.
        if self._loop and not self._killed:
            self._loop.close()

    async def _open(self) -> Loop:
        if self._loop is None:
            goal = (await _load(self.goal_class)).model_validate_json(self.goal)
            self._loop = Loop(goal, publish=partial(runtime.publish, goal.terms.owner, runtime.STATUS_KEY))
        return self._loop


def stored_path(goal_class: type[Goal[Any]]) -> str:
    """A goal that has moved keeps its first path, which an older triggerer can load too."""
    path = f"{goal_class.__module__}.{goal_class.__qualname__}"
    moved = getattr(sys.modules.get(_package(path)), "MOVED_GOALS", {})
    return str(next((first for first, present in moved.items() if present == path), path))


def _package(path: str) -> str:
    return ".".join(path.split(".")[:-1][:2])


def pack_goal(goal: Goal[Any]) -> str:
    """Return the whole goal as text, for the worker that resumes the task. It may hold secrets, so it is encrypted."""
    worker_only = {name: getattr(goal, name) for name, field in type(goal).model_fields.items() if field.exclude}
    fields = goal.model_dump(mode="json", by_alias=True, exclude={"memory", "notes"}) | worker_only
    return internals.encrypt(to_json([stored_path(type(goal)), fields]).decode())


def unpack_goal(packed: str | None) -> Goal[Any] | None:
    """Return None if the first release deferred the task, or if this worker has another key."""
    if packed is None:
        return None
    try:
        path, fields = json.loads(internals.decrypt(packed))
        return run_sync(_load(path)).model_validate_json(json.dumps(fields))
    except Exception as error:
        task_log.warning("Reading the arguments again, as the deferred request cannot be opened: %s", type(error))
        return None


async def _load(path: str) -> type[Goal[Any]]:
    """Import a goal. A package's ``MOVED_GOALS`` maps each stored path that has moved to the present one."""
    package = await import_aside(_package(path))
    module, _, name = getattr(package, "MOVED_GOALS", {}).get(path, path).rpartition(".")
    return cast("type[Goal[Any]]", getattr(await import_aside(module), name))
