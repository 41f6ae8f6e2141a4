"""What can befall a call, and how each is played."""

import os
import re
import threading
from dataclasses import dataclass, field
from enum import StrEnum, auto
from unittest.mock import patch

import attrs

from mlfleet.core.airflow import runtime
from mlfleet.core.errors import Unavailable
from mlfleet.sandbox.faults import Fault, Rule
from mlfleet.sandbox.processes import wait_until

_READ = re.compile(r"(^|\.)(describe|list|aggregatedlist|search|get|head|read|token|wait|ping)[^.]*$", re.IGNORECASE)
RETRIES = 3
#: Within the five minutes that AWS allows a signature.
_SKEW_SECONDS = 240


class Mishap(StrEnum):
    DIE_BEFORE = auto()
    DIE_AFTER = auto()
    LOSE_REPLY = auto()
    THROTTLE = auto()
    ANSWER_500 = auto()
    #: The task is marked failed while the call's reply is on its way.
    MARK_FAILED = auto()
    REFUSE_PERMISSION = auto()
    #: Twice, since a client fetches new credentials once by itself.
    EXPIRE_CREDENTIALS = auto()
    #: The worker dies. At the next try the request's file is away. Then the request and ``retries`` have been edited,
    #: the first look-up of credentials finds none, and the new worker's clock is minutes ahead or behind.
    DIE_AND_ALL_CHANGES = auto()
    #: The worker dies, and the task is cleared with another request, and with ``retries`` lowered so that
    #: ``max_tries`` stays the same.
    DIE_AND_EDITED_CLEAR = auto()


@dataclass(frozen=True)
class Point:
    """The nth call of an operation to one stand-in. Unlike a place in the log, concurrent calls do not move it."""

    stand_in: int
    operation: str
    nth: int
    #: What the call was for, in a clean run.
    target: str = field(default="", compare=False)

    @property
    def writes(self):
        return not _READ.search(self.operation)

    @property
    def is_repeated_read(self):
        """How often a task polls depends on timing, so a run may need fewer of these than the recorded one."""
        return self.nth > 0 and not self.writes

    def __str__(self):
        return f"{self.operation} #{self.nth + 1}"


def can_befall(scenario, point, mishap):
    if mishap is Mishap.DIE_BEFORE:
        return point.writes  # A read changes nothing, so dying before it is dying after it.
    return scenario.withdraws or mishap not in (Mishap.MARK_FAILED, Mishap.DIE_AND_EDITED_CLEAR)


class Trial:
    """One run of a scenario's task, with or without a mishap."""

    def __init__(self, scenario, stand_ins, request):
        self.scenario, self.stand_ins, self.request = scenario, stand_ins, request
        self.task, self.clock = scenario.task, scenario.clock
        #: The parts of the mishap that were planned and did not happen.
        self.missed = []
        #: What was seen to go wrong between tries, when the audit could no longer tell.
        self.breaches = {}
        #: A clear has asked for other work, so one more job and one stop are in order.
        self.replaced = False

    def run(self):
        self._await_end(self.task.start())

    def play(self, point, mishap, *, clock_ahead):
        """Run the task into the mishap. Return whether the call came."""
        rule = Rule(point.operation, skip=point.nth, **self._effect(self.stand_ins[point.stand_in], mishap))
        planned, self.scenario.refused = rule.times, rule.reply is not None
        self.stand_ins[point.stand_in].faults.add(rule)
        self._marker = threading.Thread(target=self.task.mark, args=("failed",))
        self.run()
        # Only a death earns another try, and a refusal a clear. A passing fault has to be outlasted within the first.
        if self.scenario.marked:
            self._marker.join()
        elif self.task.state == "crashed":
            wait_until(lambda: not self.task._life.thread.is_alive(), "the dead worker to stop", interval=0.002)
            if mishap is Mishap.DIE_AND_ALL_CHANGES:
                self._retry_after_changes(clock_ahead)
            elif mishap is Mishap.DIE_AND_EDITED_CLEAR:
                self.replaced = self.request.edit(retries=RETRIES - 1)
                self._await_end(self.task.clear())
            else:
                self.run()
        elif self.scenario.refused and rule.times < planned and self.task.state != "success":
            self._clear_after_refusal(rule)
        return rule.times < planned

    def _effect(self, stand_in, mishap):
        def refusal(status):
            return {"fault": Fault.ERROR, "reply": lambda request: self.scenario.refusal(stand_in, request, status)}

        return {
            Mishap.DIE_BEFORE: {"fault": Fault.DROP, "before": self._die},
            Mishap.LOSE_REPLY: {"fault": Fault.LOSE_REPLY},
            Mishap.THROTTLE: {"fault": Fault.THROTTLE},
            Mishap.ANSWER_500: {"fault": Fault.ERROR},
            Mishap.MARK_FAILED: {"after": self._mark},
            Mishap.REFUSE_PERMISSION: refusal(403),
            Mishap.EXPIRE_CREDENTIALS: refusal(401) | {"times": 2},
        }.get(mishap, {"fault": Fault.LOSE_REPLY, "after": self._die})

    def _die(self, call):
        (killer := threading.Thread(target=self.task.crash)).start()
        # A call made from a thread, such as for a token, cannot be cancelled and has to get its reply.
        wait_until(lambda: self.task._life.crashed, "the death", interval=0.002)
        killer.join(1)

    def _mark(self, call):
        self.scenario.marked = True
        self._marker.start()
        wait_until(lambda: _kill_has_arrived(self.task) or not self._marker.is_alive(), "the kill", interval=0.002)

    def _clear_after_refusal(self, rule):
        """Before anything exists a refusal may fail the task. The user then mends the cause and clears it."""
        rule.times = 0
        if self.task.state == "failed" and self.scenario.withdraws:
            self.breaches["orphans of the refused task"] = self.scenario.orphans()
        self._await_end(self.task.clear())

    def _retry_after_changes(self, clock_ahead):
        if self.request.file:
            self.request.file.unlink()
            self.run()
            if self.request.file.name not in str(self.task.error):
                self.missed.append("the file being away")
            self.breaches["retries forbidden"] = self.task.state != "up_for_retry"
        self.request.edit(retries=RETRIES - 1)
        self.clock.advance(_SKEW_SECONDS if clock_ahead else -_SKEW_SECONDS)
        look_up, found_nothing = runtime.connection, []

        async def connection(conn_id):
            found = await look_up(conn_id)
            if found_nothing:
                return found
            found_nothing.append(conn_id)
            if found.conn_type == "aws":
                return attrs.evolve(found, login=None, password=None)
            raise Unavailable(f"There is no connection {conn_id!r}")

        with patch.object(runtime, "connection", connection), patch.dict(os.environ):
            del os.environ["AWS_ACCESS_KEY_ID"], os.environ["AWS_SECRET_ACCESS_KEY"]
            self.run()
        if self.task.state == "up_for_retry" and self.scenario.reports_blindness:
            self.run()
        if not found_nothing:
            self.missed.append("the missing credentials")

    def _await_end(self, task):
        def ended():
            # A clock that is behind only prolongs each pause, so let it catch up.
            self.clock.advance(min(1, max(-self.clock.ahead, 0)))
            return task.state not in (None, "running", "deferred")

        try:
            wait_until(ended, "the try to end", 120, 0.005)
        except TimeoutError:
            self.breaches["hangs"] = 1


def _kill_has_arrived(task):
    life = task._life
    return life.over and (life.operator._try.worker._killed.done() or (life.waiting and life.waiting.cancelled()))
