"""The loop on a worker, and under Airflow's test commands."""

from __future__ import annotations

import asyncio
import contextvars
import threading
from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from typing import Any, NoReturn, TypeVar

from mlfleet.core.airflow import runtime
from mlfleet.core.clients.shared import run_sync
from mlfleet.core.clock import utcnow
from mlfleet.core.errors import CannotSee, FleetError
from mlfleet.core.reconcile import withdrawal
from mlfleet.core.reconcile.goal import Goal, task_log
from mlfleet.core.reconcile.loop import Exit, Loop
from mlfleet.core.reconcile.steps import Wait

T = TypeVar("T")

#: Airflow follows its SIGTERM with SIGKILL after 5 s.
_PATIENCE_SECONDS = 3.0
_KILL_SECONDS = 30.0


class WorkerLoop:
    """Run a goal in a thread of its own.

    Kills arrive as signal handlers on the main thread, at any instruction. With that thread doing nothing
    but wait, a handler can neither deadlock on a lock nor tear a request in half.

    :param retry_follows: says whether Airflow will retry after an error, so that the work can be left for that try.
    """

    def __init__(
        self, goal: Goal[Any], save: Callable[[], Awaitable[None]], retry_follows: Callable[[Exception], bool]
    ) -> None:
        publish = partial(runtime.publish, goal.terms.owner, runtime.STATUS_KEY)
        self._loop = Loop(goal, publish=publish, save=save)
        self._retry_follows = retry_follows
        self._inline = runtime.runs_inline()
        self._killed: Future[None] = Future()
        self.withdrew = False
        self.thread: threading.Thread | None = None
        self.event_loop: asyncio.AbstractEventLoop | None = None

    def run(self, *, leave_to_wait: bool) -> Exit:
        return self.attempt(partial(self._run, leave_to_wait))

    def waits_on(self, error: FleetError) -> bool:
        """Say whether the loop goes on after an error, and if so log why."""
        if waits := withdrawal.waits_on(error, self._loop.goal, utcnow()) and not self._retry_follows(error):
            task_log.warning("%s. No retry would follow, so this try goes on waiting", error)
        return waits

    def give_up(self, error: FleetError) -> NoReturn:
        """Raise an error from elsewhere as if the loop had, which withdraws the work if that is due."""

        async def fail() -> NoReturn:
            raise error

        self.attempt(fail)

    def attempt(self, work: Callable[[], Awaitable[T]]) -> T:
        """Run ``work`` in the thread. If it raises or the task is killed, withdraw the goal's work or leave it."""
        result: Future[T] = Future()

        def main() -> None:
            try:
                result.set_result(run_sync(self._supervise(work)))
            except BaseException as error:
                result.set_exception(error)

        self.thread = threading.Thread(target=contextvars.copy_context().run, args=(main,), daemon=True)
        self.thread.start()
        try:
            while not result.done():
                # Python runs signal handlers only on the main thread, and only when that thread wakes.
                with suppress(TimeoutError):
                    result.exception(timeout=0.2)
        except BaseException:  # Ctrl-C, or Airflow's own alarm
            self.kill()
            raise
        return result.result()

    def kill(self) -> None:
        """Interrupt the loop, and return once it has withdrawn the work or chosen to leave it."""
        if not self._killed.done():
            self._killed.set_result(None)
        if self.thread:
            self.thread.join(_KILL_SECONDS)

    async def _run(self, leave_to_wait: bool) -> Exit:
        step = None
        while step is None:
            try:
                step = await self._loop.run(leave_to_wait=leave_to_wait)
            except CannotSee as error:
                if not await asyncio.to_thread(self.waits_on, error):
                    raise
        # A mark reaches a worker only with its next heartbeat. If the task defers first, no hook ever runs.
        if isinstance(step, Wait) and (reason := await runtime.marked_ended(self._loop.goal.terms.owner)):
            raise FleetError(f"Interrupted: {reason}", retryable=False)
        return step

    async def _supervise(self, work: Callable[[], Awaitable[T]]) -> T:
        self.event_loop = asyncio.get_running_loop()
        working = asyncio.ensure_future(work())
        either: list[asyncio.Future[Any]] = [working, asyncio.wrap_future(self._killed)]
        await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
        if not working.done():
            working.cancel()
            await asyncio.wait([working])
            raise await self._interrupted()
        try:
            return working.result()
        except Exception as error:
            retry_follows = await asyncio.to_thread(self._retry_follows, error)
            if reason := withdrawal.after_error(error, retry_follows=retry_follows):
                self.withdrew = await self._loop.cancel(reason, patience=_PATIENCE_SECONDS)
            raise

    async def _interrupted(self) -> FleetError:
        reason: str | None = "the command was interrupted"
        if not self._inline:
            reason = await runtime.reason_to_withdraw(self._loop.goal.terms)
        if reason:
            await self._loop.cancel(reason, patience=_PATIENCE_SECONDS)
            return FleetError(f"Interrupted: {reason}", retryable=not self._inline)
        task_log.info("Leaving the work as it is, for the next try to adopt")
        return FleetError("Interrupted: the task was cleared or its worker is shutting down")
