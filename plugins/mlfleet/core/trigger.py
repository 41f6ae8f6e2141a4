"""The loop in a triggerer."""

from __future__ import annotations

import asyncio
import json
from collections.abc import AsyncIterator
from contextlib import closing, suppress
from functools import partial
from typing import Any

from airflow.triggers.base import BaseTrigger, TriggerEvent

from mlfleet.core import secrets
from mlfleet.core.airflow import runtime
from mlfleet.core.errors import FleetError, Unavailable
from mlfleet.core.reconcile.goal import Goal, task_log
from mlfleet.core.reconcile.loop import Loop
from mlfleet.core.reconcile.packing import load_goal, pack_goal, path_of, unpack_goal
from mlfleet.core.reconcile.steps import Done, Fail

_PATIENCE_SECONDS = 8.0
_KILL_SECONDS = 60.0
#: Under an executor that is not known to resume safely, the worker that deferred is given this long to exit. See
#: ``internals.guard_resumes``.
_HANDOVER_SECONDS = 5.0


class ReconcileTrigger(BaseTrigger):
    """Run a goal until it has a verdict or needs a worker.

    :param goal_class: the import path of a ``Goal``.
    :param packed: the goal, from ``pack_goal``. The trigger's row is the only place where it is stored, so an event
        that needs a worker to go on carries it back.
    :param goal: what the rows of release 0.1 have in place of ``packed``: the fields as plain JSON.
    """

    def __init__(self, goal_class: str, goal: str = "", packed: str = "") -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.goal_class = goal_class
        self.goal = goal
        self.packed = packed
        self._loop: Loop | None = None
        self._killed = False
        self._secrets: set[str] = set()

    @classmethod
    def of(cls, goal: Goal[Any]) -> ReconcileTrigger:
        return cls(path_of(type(goal)), packed=pack_goal(goal))

    def serialize(self) -> tuple[str, dict[str, Any]]:
        stored = {"packed": self.packed} if self.packed else {"goal": self.goal}
        return "mlfleet.core.trigger.ReconcileTrigger", {"goal_class": self.goal_class, **stored}

    def __repr__(self) -> str:
        return f"<ReconcileTrigger {self.goal_class}>"  # The goal may hold a job's environment.

    async def run(self) -> AsyncIterator[TriggerEvent]:
        not_before = asyncio.get_running_loop().time() + _HANDOVER_SECONDS
        try:
            loop = await self._open()
        except Unavailable as error:
            event, resumes_safely = {"exit": "unreadable", "error": error.to_json()}, False
        else:
            with secrets.scope(self._secrets):
                event = await _run_to_exit(loop)
            event |= loop.goal.model_dump(mode="json", include={"terms", "memory", "notes"})
            resumes_safely = loop.goal.terms.resumes_safely
        if event["exit"] not in ("done", "failed"):
            event["packed"] = self.packed
        if self.task_instance and not resumes_safely:  # Only a real triggerer sets ``task_instance``.
            await asyncio.sleep(not_before - asyncio.get_running_loop().time())
        yield TriggerEvent(json.dumps(event))

    async def on_kill(self) -> None:
        # The triggerer cancels this hook again on each of its rounds, about once a second. So the stop runs in
        # a task of its own, and those cancellations are ignored.
        self._killed = True
        with secrets.scope(self._secrets):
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
        # The triggerer calls this while ``on_kill`` still runs, which may be waiting for a start's reply.
        if self._loop and not self._killed:
            self._loop.close()

    async def _open(self) -> Loop:
        if self._loop is None:
            with secrets.scope(self._secrets):
                goal = await (
                    unpack_goal(self.packed) if self.packed else load_goal(self.goal_class, json.loads(self.goal))
                )
            self._loop = Loop(goal, publish=partial(runtime.publish, goal.terms.owner, runtime.STATUS_KEY))
        return self._loop


async def _run_to_exit(loop: Loop) -> dict[str, Any]:
    try:
        step = await loop.run()
    except FleetError as error:
        return {"exit": "raised", "error": error.to_json()}
    except Exception as error:
        task_log.exception("The wait broke")
        return {"exit": "raised", "error": FleetError(f"The wait broke: {error!r}").to_json()}
    if isinstance(step, Done):
        return {"exit": "done", "result": step.result}
    return {"exit": "failed", "error": step.error.to_json()} if isinstance(step, Fail) else {"exit": "needs_worker"}
