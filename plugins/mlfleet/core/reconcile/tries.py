"""One try of a task, from its start or a deferral to its verdict or the next deferral."""

from __future__ import annotations

import asyncio
import atexit
import json
import os
import signal
import sys
from contextlib import suppress
from datetime import datetime, timedelta
from typing import Any, NoReturn, Protocol

from airflow.sdk import NEVER_EXPIRE, Context, RetryAction  # type: ignore[attr-defined]  # Not all are in the stub.

from mlfleet.core.airflow import installation, internals, runtime, settings
from mlfleet.core.clients.shared import run_sync
from mlfleet.core.clock import utcnow
from mlfleet.core.errors import CannotSee, FleetError, TimedOut, WrongRequest
from mlfleet.core.identity import Holding, Owner, fingerprint
from mlfleet.core.reconcile import withdrawal
from mlfleet.core.reconcile.goal import Goal, Restart, Terms, task_log
from mlfleet.core.reconcile.loop import Exit
from mlfleet.core.reconcile.packing import unpack_goal
from mlfleet.core.reconcile.record import RECORD_KEY, Record
from mlfleet.core.reconcile.steps import Done, Fail
from mlfleet.core.reconcile.withdrawal import Refusal
from mlfleet.core.reconcile.worker import WorkerLoop


class GoalMaker(Protocol):
    """The operator, as a try sees it."""

    def goal(self, terms: Terms, context: Context) -> Goal[Any]: ...

    def leftover(self, terms: Terms) -> Goal[Any] | None: ...


def _new_owner(context: Context, deadline: datetime | None, poll_interval: float) -> Owner:
    task = task_of(context)
    return task.but(installation=run_sync(installation.wait_for(task, deadline, poll_interval)).id)


def task_of(context: Context) -> Owner:
    ti = context["ti"]
    return Owner(
        deployment=settings.deployment(),
        dag_id=ti.dag_id,
        task_id=ti.task_id,
        run_id=ti.run_id,
        map_index=-1 if ti.map_index is None else ti.map_index,
    )


class Try:
    """Keep the stored record in step with the goal, whichever way the worker was entered."""

    def __init__(self, context: Context, maker: GoalMaker) -> None:
        self._context = context
        self._maker = maker
        self._max_tries = int(context["ti"].max_tries)
        stamp = internals.clear_stamp(context["ti"])
        self._clear_stamp = stamp and fingerprint(stamp)
        self._published_name = ""
        self.goal: Goal[Any] | None = None
        self.record: Record | None = None
        self.worker: WorkerLoop | None = None

    def start(
        self, *, started_at: datetime, timeout: float | None, poll_interval: float, same_try: bool = False
    ) -> None:
        """Fix the try's terms. ``same_try`` is a sensor in reschedule mode coming back for another look."""
        stored = self._stored()
        deadline = None if timeout is None else started_at + timedelta(seconds=timeout)
        terms = Terms(
            # Work made under an earlier deployment name, or before there was an identity, is still this task's.
            owner=stored.terms.owner if stored else _new_owner(self._context, deadline, poll_interval),
            started_at=started_at,
            first_started_at=stored.terms.first_started_at if stored else started_at,
            deadline=deadline,
            poll_interval=poll_interval,
            try_number=self._context["ti"].try_number,
            throwaway=runtime.is_tasks_test(),
            resumes_safely=internals.resumes_safely(),
        )
        goal = self._take(self._build(terms, stored), self._new_record(terms, stored.memory if stored else {}))
        if not (same_try and stored):
            goal.memory = goal.begin(self._restart(stored) if stored else None)
        goal.notes.under_way = same_try or bool(stored and not stored.settled)
        self._save()

    def resume(self, payload: str, packed: str) -> Exit | None:
        """Take in the trigger's event. Return its verdict, or None if the loop must go on here."""
        event = json.loads(payload)
        packed = event.get("packed") or packed
        if event["exit"] == "unreadable":
            return self._take_over(FleetError.from_json(event["error"]), _unpack(packed))
        record, stored = self._new_record(event["terms"], event["memory"]), self._stored()
        if stored and stored.terms != record.terms:
            # SQLite reuses a deleted trigger's id. The old trigger then runs on, and its event goes to the new task.
            return self._take_over(FleetError("Airflow delivered the event of another task's or try's trigger"), None)
        self.record = record
        self._save()
        if event["exit"] == "done":
            return Done(event["notes"].get("status", ""), event["result"])
        if event["exit"] == "failed":
            return Fail(FleetError.from_json(event["error"]))
        goal = self._take(_unpack(packed) or self._build(record.terms, record), record)
        goal.notes = type(goal.notes).model_validate(event["notes"])
        if event["exit"] == "raised":
            worker, error = self._new_worker(), FleetError.from_json(event["error"])
            if not worker.waits_on(error):
                worker.give_up(error)
        return None

    def recover(self, error: FleetError, *, timed_out: bool) -> Exit:
        """Pick up after Airflow itself ended the deferral. It then runs no hook and drops the trigger with its goal."""
        if not timed_out and self._retry_follows(error):
            raise error
        return self._take_over(error, None, timed_out=timed_out)

    def _take_over(self, error: FleetError, goal: Goal[Any] | None, *, timed_out: bool = False) -> Exit:
        """Wait on this worker, since the triggerer cannot. With no ``goal``, the arguments are read again."""
        if (stored := self._stored()) is None:
            raise error
        try:
            goal = self._take(goal or self._maker.goal(stored.terms, self._context), stored)
        except WrongRequest as refusal:
            if timed_out or not (rebuilt := self._wait_for_request(refusal, stored.terms, stored)):
                self._give_up(TimedOut(str(error)) if timed_out else error, stored.terms, stored)
            goal = self._take(rebuilt, stored)
        task_log.warning("%s\nThis worker takes over the wait", error)
        goal.notes.under_way = True
        return self.run(leave_to_wait=False)

    def run(self, *, leave_to_wait: bool) -> Exit:
        assert self.goal
        _extend_alarm(self.goal.stop_grace)
        self._publish_holding()
        return self._new_worker().run(leave_to_wait=leave_to_wait)

    def refuse(self, error: WrongRequest) -> NoReturn:
        """Fail for arguments that are refused, and deal with the work of the task's earlier tries."""
        if stored := self._stored():
            self._refuse(error, stored.terms, stored)
        raise error

    def succeed(self) -> None:
        assert self.record
        self.record.succeeded = True
        self._save()
        self._publish_outcome({"kind": "done"})

    def fail(self, error: Exception, *, verdict: bool) -> None:
        """Publish the failure. A ``verdict`` is the goal's own word that nothing of it is still running."""
        if self.record and (verdict or (self.worker and self.worker.withdrew)):
            self.record.ended = True
            with suppress(Exception):  # Storing this only spares the next try a wait, so it must not hide ``error``.
                self._save()
        known = error if isinstance(error, FleetError) else FleetError(repr(error))
        self._publish_outcome(known.to_json())

    def _build(self, terms: Terms, stored: Record | None) -> Goal[Any]:
        try:
            return self._maker.goal(terms, self._context)
        except WrongRequest as error:
            if stored is None:
                raise
            refusal = withdrawal.after_refusal(error, self._restart(stored), settled=stored.settled)
            if refusal is Refusal.LEAVE and (goal := self._wait_for_request(error, terms, stored)):
                return goal
            self._refuse(error, terms, stored)

    def _wait_for_request(self, error: WrongRequest, terms: Terms, stored: Record) -> Goal[Any] | None:
        """On a last try, whose failure would stop the work, wait until the request can be read again."""
        if stored.settled or self._retry_follows(_unseen(error)) or not self._take_leftover(terms, stored):
            return None
        status = f"Waiting to read the request again, since its work may be running: {error}"
        task_log.warning("%s", status)
        run_sync(runtime.publish(terms.owner, runtime.STATUS_KEY, status))
        self._publish_holding()
        return self._new_worker().attempt(lambda: self._build_patiently(terms))

    async def _build_patiently(self, terms: Terms) -> Goal[Any]:
        while True:
            await asyncio.sleep(min(terms.poll_interval, 10))
            try:
                return await asyncio.to_thread(self._maker.goal, terms, self._context)
            except WrongRequest as error:
                if terms.overdue(utcnow()):
                    raise TimedOut(f"The deadline passed. {_unseen(error)}") from None

    def _refuse(self, error: WrongRequest, terms: Terms, stored: Record) -> NoReturn:
        refusal = withdrawal.after_refusal(error, self._restart(stored), settled=stored.settled)
        if refusal is Refusal.FAIL:
            raise error
        self._give_up(_unseen(error) if refusal is Refusal.LEAVE else error, terms, stored)

    def _give_up(self, error: FleetError, terms: Terms, stored: Record) -> NoReturn:
        """Fail with no goal but the stored memory, withdrawing the work if the error calls for it."""
        if self._take_leftover(terms, stored):
            self._new_worker().give_up(error)
        raise error

    def _take_leftover(self, terms: Terms, stored: Record) -> Goal[Any] | None:
        leftover = self._maker.leftover(terms) if stored.memory else None
        return leftover and self._take(leftover, stored)

    def _take(self, goal: Goal[Any], record: Record) -> Goal[Any]:
        if record.memory:
            goal.memory = type(goal.memory).model_validate(record.memory)
        self.goal, self.record = goal, record
        return goal

    def _new_record(self, terms: Terms, memory: dict[str, Any]) -> Record:
        return Record(terms=terms, max_tries=self._max_tries, clear_stamp=self._clear_stamp, memory=memory)

    def _restart(self, stored: Record) -> Restart:
        retries = self._context["task"].retries or 0
        return stored.restart(max_tries=self._max_tries, retries=retries, clear_stamp=self._clear_stamp)

    def _retry_follows(self, error: Exception) -> bool:
        """Work out what Airflow will decide once the error has left the operator."""
        try_number = self._context["ti"].try_number
        if try_number > self._max_tries or runtime.is_tasks_test() or not getattr(error, "retryable", True):
            return False
        if policy := getattr(self._context["task"], "retry_policy", None):
            with suppress(Exception):  # Airflow too passes over a policy that raises.
                decision = policy.evaluate(
                    exception=error, try_number=try_number, max_tries=self._max_tries, context=self._context
                )
                return bool(decision.action != RetryAction.FAIL)
        return True

    def _new_worker(self) -> WorkerLoop:
        assert self.goal
        self.worker = WorkerLoop(self.goal, lambda: runtime.ask_airflow(self._save), self._retry_follows)
        return self.worker

    def _stored(self) -> Record | None:
        return Record.parse(self._context["task_state_store"].get(RECORD_KEY))

    def _save(self) -> None:
        assert self.record
        if self.goal:
            self.record.memory = self.goal.memory.model_dump(mode="json")
        # Work can outlive the store's default retention: flex capacity queues for days, training runs for 28.
        retention = None if self.record.settled else NEVER_EXPIRE
        self._context["task_state_store"].set(RECORD_KEY, self.record.model_dump(mode="json"), retention=retention)
        if self.goal and self.goal.publishes_memory:
            self._context["ti"].xcom_push(runtime.MEMORY_KEY, self.record.memory)
        self._publish_holding()

    def _publish_holding(self) -> None:
        # Unlike a status this must not be lost, or the janitor could take adopted work for another run's.
        goal = self.goal
        if goal and goal.terms.first_started_at and goal.work_name not in ("", self._published_name):
            holding = Holding(name=goal.work_name, since=goal.terms.first_started_at)
            self._context["ti"].xcom_push(runtime.WORK_KEY, holding.model_dump(mode="json"))
            self._published_name = holding.name

    def _publish_outcome(self, outcome: dict[str, Any]) -> None:
        run_sync(runtime.publish(task_of(self._context), runtime.OUTCOME_KEY, outcome))


def fail_the_test_command() -> None:
    """Make ``airflow tasks test`` exit with 1. By itself it exits with 0 whatever the task did."""

    def leave() -> NoReturn:
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(1)

    if runtime.is_tasks_test():
        atexit.register(leave)


def _unpack(packed: str) -> Goal[Any] | None:
    """Return None if the deferral did not keep the whole goal, or if this worker cannot open it."""
    try:
        return run_sync(unpack_goal(packed)) if packed else None
    except Exception as error:
        task_log.warning("Reading the arguments again, as the deferred request cannot be opened: %s", type(error))
        return None


def _unseen(error: WrongRequest) -> CannotSee:
    return CannotSee(f"This task has run before, but its request cannot be read just now: {error}")


def _extend_alarm(grace: timedelta) -> None:
    # ``execution_timeout`` is part of our deadline. Its alarm would cut short the wait for the stopped work.
    if left := signal.getitimer(signal.ITIMER_REAL)[0]:
        signal.setitimer(signal.ITIMER_REAL, left + grace.total_seconds())
