"""The one loop: observe, decide, act. It knows nothing of where it runs."""

from __future__ import annotations

import asyncio
import random
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

from tenacity import AsyncRetrying, RetryCallState, wait_random_exponential

from mlfleet.core.clients.watch import ListingFailed, next_poll
from mlfleet.core.clock import utcnow
from mlfleet.core.errors import CannotSee, FleetError, TimedOut, TryAgain, WrongRequest
from mlfleet.core.reconcile import withdrawal
from mlfleet.core.reconcile.goal import Goal, task_log
from mlfleet.core.reconcile.steps import Act, Acted, Done, Fail, Part, Remember, RunParts, Step, Wait
from mlfleet.core.secrets import hide

#: How many passes in a row may fail after the deadline.
_FAILURES_AFTER_DEADLINE = 6
_REFUSED_CANCELS = 3
_OVERDUE_POLL_SECONDS = 5.0
_MAX_BACKOFF_SECONDS = 60.0
_CANCEL_SECONDS = 20.0
_WRAP_UP_SECONDS = 60.0


@dataclass(frozen=True)
class NeedsWorker:
    """The loop cannot go on until something is stored, and it has no store."""


class _Refused(TryAgain):
    """A call was refused while the task is under way."""


Exit = Done | Fail | Wait | NeedsWorker


class Loop:
    """Drive a goal.

    :param publish: shows a status where users can see it.
    :param save: stores the goal's memory; None in a triggerer, which cannot.
    """

    def __init__(
        self,
        goal: Goal[Any],
        *,
        publish: Callable[[str], Awaitable[None]],
        save: Callable[[], Awaitable[None]] | None = None,
    ) -> None:
        self.goal = goal
        self._publish = publish
        self._save = save
        self._saved = goal.memory
        self._acting: asyncio.Task[Acted] | None = None
        self._sleeping: asyncio.Task[None] | None = None
        self._last_act: Act | None = None
        self._failures = 0
        self._late_failures = 0
        self._last_failure = ""
        self._parts: dict[int, Loop] = {}
        self._leaves_to_wait = False

    async def run(self, *, leave_to_wait: bool = False) -> Exit:
        """Run until there is a verdict, a worker is needed or, if asked, there is only waiting to do."""
        self._leaves_to_wait = leave_to_wait
        has_side_work = type(self.goal).accompany is not Goal.accompany and not leave_to_wait
        side_work = asyncio.create_task(self._accompany()) if has_side_work else None
        try:
            while isinstance(step := await self._advance(), Wait) and not self._leaves_to_wait:
                self._sleeping = asyncio.create_task(self._sleep(step))
                await asyncio.wait([self._sleeping])
                if self._leaves_to_wait:
                    break
        finally:
            for task in filter(None, (side_work, self._sleeping)):
                task.cancel()
        if isinstance(step, Done | Fail):
            await self._wrap_up(side_work)
        return step

    async def cancel(self, reason: str, *, patience: float) -> bool:
        """Withdraw the goal's work, and say whether that worked. What cannot be stopped here is the janitor's."""
        task_log.warning("Withdrawing this task's work: %s", reason)
        if acting := self._actions():
            # A stop that overtook a Create still on its way would find nothing, and the job would run on.
            await asyncio.wait(acting, timeout=patience)
        retrying = AsyncRetrying(retry=_worth_repeating, wait=wait_random_exponential(0.2, max=3))
        try:
            async with asyncio.timeout(_CANCEL_SECONDS):
                await retrying(self.goal.cancel)
        except Exception as error:
            task_log.error("The work could not be withdrawn and may still be running: %r", error)
            return False
        return True

    def close(self) -> None:
        for action in self._actions():
            action.cancel()

    def _actions(self) -> list[asyncio.Task[Acted]]:
        return [*filter(None, [self._acting]), *(each for part in self._parts.values() for each in part._actions())]

    async def _advance(self) -> Exit:
        """Take steps until one of them is a wait or an ending."""
        notes = self.goal.notes
        while True:
            try:
                step = await self._pass()
            except TryAgain as error:
                step = self._back_off(error)
                if isinstance(error, _Refused):
                    await self._announce(f"Cannot see just now, so nothing is changed: {error}")
            else:
                self._failures, self._late_failures, self._last_failure = 0, 0, ""
                notes.refused_since = None
                notes.under_way |= isinstance(step, Wait)
                if isinstance(step, Wait | Done):
                    await self._announce(step.reason)
            notes.under_way |= self.goal.has_work
            if not await self._store() and not isinstance(step, Done | Fail):
                return NeedsWorker()
            if isinstance(step, Wait):
                self._last_act = None
                self._check_grace(step)
            if step is not None:
                return step

    async def _pass(self) -> Exit | None:
        with self._waiting_out_refusals(acting=False):
            snapshot = await self.goal.observe()
        step: Step = self.goal.decide(snapshot, utcnow())
        if isinstance(step, Remember):
            await self._announce(step.reason)
            self.goal.memory = step.memory
            return None
        if isinstance(step, RunParts):
            return await self._run_parts(step)
        return await self._act(step) if isinstance(step, Act) else step

    async def _run_parts(self, step: RunParts) -> Exit | None:
        self._parts = {key: self._parts.get(key) or self._loop_of(key, part) for key, part in step.parts.items()}
        for loop in self._parts.values():
            loop._leaves_to_wait = self._leaves_to_wait
        runs = {key: asyncio.create_task(loop._run_as_part()) for key, loop in self._parts.items()}
        try:
            await asyncio.wait(runs.values(), return_when=asyncio.FIRST_COMPLETED)
            # The others stop at their next wait. Cut off sooner, one could lose the reply to a start.
            self._leave_parts()
            await asyncio.wait(runs.values())
        finally:
            for run in runs.values():
                run.cancel()
        exits = {key: run.exception() or run.result() for key, run in runs.items()}
        for key in runs:
            self.goal.keep_part(key, ending if isinstance(ending := exits[key], Done | Fail) else None)
        for error in (each for each in exits.values() if isinstance(each, BaseException)):
            await self._store()
            raise error
        if NeedsWorker() in exits.values():
            return NeedsWorker()
        return Wait(self.goal.notes.status) if all(isinstance(each, Wait) for each in exits.values()) else None

    def _leave_parts(self) -> None:
        for loop in self._parts.values():
            loop._leaves_to_wait = True
            loop._leave_parts()
            if loop._sleeping:
                loop._sleeping.cancel()

    def _loop_of(self, key: int, part: Part) -> Loop:
        async def publish(status: str) -> None:
            self.goal.notes.status = part.prefix + status
            await self._publish(self.goal.notes.status)

        async def save() -> None:
            self.goal.keep_part(key)
            await self._store()

        return Loop(part.goal, publish=publish, save=self._save and save)

    async def _run_as_part(self) -> Exit:
        """An error that would end a task's try ends only the part, once its work is withdrawn."""
        try:
            return await self.run(leave_to_wait=self._leaves_to_wait)
        except FleetError as error:
            if isinstance(error, CannotSee | TryAgain) or not await self.cancel(str(error), patience=0):
                raise
            # Work that has outlasted its deadline and its stop may still be running, so nothing may replace it.
            error.retryable &= not isinstance(error, TimedOut)
            return Fail(error)

    async def _act(self, step: Act) -> Exit | None:
        if step == self._last_act:
            # The same action has just run, and its effect does not show yet. Repeat it only after a wait.
            return Wait(step.reason)
        if step.intent is not None:
            if self._save is None:
                return NeedsWorker()
            self.goal.memory = step.intent
            await self._store()
        if self.goal.notes.acted != step.reason:
            self.goal.notes.acted = step.reason
            task_log.info("%s", step.reason)
        self._acting = asyncio.ensure_future(step.action(*step.arguments))
        with self._waiting_out_refusals(acting=True):
            acted = await asyncio.shield(self._acting)
        self._acting, self._last_act = None, step
        return acted

    @contextmanager
    def _waiting_out_refusals(self, *, acting: bool) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if not withdrawal.is_waited_out(error, self.goal, acting=acting):
                raise
            notes, now = self.goal.notes, utcnow()
            expected = isinstance(error, FleetError)
            if notes.refused_since is None and not expected:
                task_log.exception("A look at the work broke")
            cause = str(error) if expected else repr(error)
            notes.refused_since = notes.refused_since or now
            if now - notes.refused_since >= withdrawal.PATIENCE and not self.goal.terms.overdue(now):
                minutes = (now - notes.refused_since) // timedelta(minutes=1)
                notes.refused_since = None  # A last try waits on.
                raise CannotSee(f"The task has not been able to see its work for {minutes} minutes: {cause}") from None
            raise _Refused(cause) from None

    async def _store(self) -> bool:
        memory = self.goal.memory
        if memory is not self._saved and memory != self._saved:
            if self._save is None:
                return not self.goal.must_store(self._saved)
            await self._save()
            self._saved = memory
        return True

    async def _announce(self, status: str) -> None:
        if self.goal.notes.status != (status := hide(status)):
            self.goal.notes.status = status
            task_log.info("%s", status)
            await self._publish(status)

    def _back_off(self, error: TryAgain) -> Wait:
        self._failures += 1
        if self.goal.terms.overdue(utcnow()):
            self._late_failures += 1
            if self._late_failures >= _FAILURES_AFTER_DEADLINE:
                raise TimedOut(f"The deadline passed and the service is still not answering: {error}")
        if self._last_failure != str(error) and not isinstance(error, _Refused):
            self._last_failure = str(error)
            task_log.warning("Will try again: %s", error)
        if isinstance(error, ListingFailed):
            return Wait(str(error))  # With no backoff of their own, the waiters retry together, in one listing.
        ceiling = min(0.5 * 2 ** min(self._failures, 10), _MAX_BACKOFF_SECONDS)
        return Wait(str(error), random.uniform(ceiling / 2, ceiling))

    def _check_grace(self, step: Wait) -> None:
        if self.goal.terms.overdue(utcnow() - self.goal.stop_grace):
            raise TimedOut(f"The deadline passed and the work has still not ended: {step.reason}")

    async def _sleep(self, step: Wait) -> None:
        terms = self.goal.terms
        at_most = step.seconds
        if terms.deadline is not None:
            left = (terms.deadline - utcnow()).total_seconds()
            left = left if left > 0 else _OVERDUE_POLL_SECONDS
            at_most = left if at_most is None else min(at_most, left)
        poll = next_poll(terms.poll_interval, at_most=at_most)
        if step.news is None:
            return await poll
        either: list[asyncio.Task[Any]] = [asyncio.create_task(poll), asyncio.create_task(step.news.wait())]
        try:
            await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
        finally:
            for task in either:
                task.cancel()

    async def _accompany(self) -> None:
        try:
            await self.goal.accompany()
        except Exception as error:
            task_log.warning("Side work ended early; the task goes on without it: %r", error)

    async def _wrap_up(self, side_work: asyncio.Task[None] | None) -> None:
        if side_work:
            await asyncio.wait([side_work])
        try:
            await asyncio.wait_for(self.goal.wrap_up(), _WRAP_UP_SECONDS)
        except Exception as error:
            task_log.warning("Side work could not be finished: %r", error)


def _worth_repeating(call: RetryCallState) -> bool:
    error = call.outcome and call.outcome.exception()
    return isinstance(error, TryAgain) or (isinstance(error, WrongRequest) and call.attempt_number < _REFUSED_CANCELS)
