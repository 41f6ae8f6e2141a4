"""Run an operator once for every outside call that it makes and every mishap that can befall that call.

To add an operator, subclass ``Scenario`` and list it in ``test_sweep.py``.
"""

import re
import threading
from collections import Counter
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from enum import StrEnum, auto
from itertools import product

from airflow.sdk._shared.secrets_masker import reset_secrets_masker

from mlfleet.sandbox.faults import Fault, Faults, Rule
from mlfleet.sandbox.processes import wait_until
from mlfleet.sandbox.simulator import Simulator

_READ = re.compile(r"(^|\.)(describe|list|aggregatedlist|search|get|head|read|token|wait|ping)[^.]*$", re.IGNORECASE)


class Mishap(StrEnum):
    DIE_BEFORE = auto()
    DIE_AFTER = auto()
    LOSE_REPLY = auto()
    THROTTLE = auto()
    ANSWER_500 = auto()
    #: The task is marked failed while the call's reply is on its way.
    MARK_FAILED = auto()


@dataclass(frozen=True)
class Point:
    """The nth call of an operation to one stand-in. Unlike a place in the log, concurrent calls do not move it."""

    stand_in: int
    operation: str
    nth: int

    @property
    def writes(self):
        return not _READ.search(self.operation)

    def __str__(self):
        return f"{self.operation} #{self.nth + 1}"


def leaves_doubt(point, mishap):
    """Pick the trials in which something changed and the task cannot know it."""
    return point.writes and mishap in (Mishap.DIE_AFTER, Mishap.LOSE_REPLY, Mishap.MARK_FAILED)


class Scenario:
    """One request, and what the stand-ins must show once its task has ended.

    The outside world moves on in ``before`` and ``after`` rather than by the clock, so that a loaded machine
    makes the same calls as an idle one.
    """

    operator: type
    ending = "success"
    #: Whether a mark has anything to withdraw.
    withdraws = False

    def __init__(self, connect, monkeypatch):
        self.connect, self.monkeypatch = connect, monkeypatch
        self.marked = False

    def prepare(self, stack):
        """Start what all the trials share."""

    def arrange(self, stack):
        """Put the world in its first state, and return the stand-ins and the operator's arguments."""
        raise NotImplementedError

    def rehearse(self, airflow):
        """Run any tasks that come before the one on trial."""

    def before(self, call):
        """A call of the task's is about to be served."""

    def after(self, call):
        """A call of the task's has been served."""

    def achieved(self, result):
        """Say whether the stand-ins bear out a success with this result."""
        raise NotImplementedError

    def duplicates(self):
        return 0

    def orphans(self):
        return 0

    def over_admissions(self):
        return 0

    def bystanders_harmed(self):
        return 0


class Sweep:
    def __init__(self, scenario, *, deferrable=False):
        self.scenario, self.deferrable = scenario, deferrable
        self.trials = 0
        self.unreached = []

    def breaches(self, chosen):
        """Record a clean run's calls and try the chosen ones. Yield a line for each run that broke the contract."""
        with self._staged() as (task, stand_ins):
            self._run(task)
            counts = Counter((at, call.operation) for at, each in enumerate(stand_ins) for call in each.faults.calls)
            clean = self._audit(task, "a clean run")
        yield from clean
        points = [Point(*kind, nth) for kind, count in counts.items() for nth in range(count)]
        mishaps = [each for each in Mishap if each is not Mishap.MARK_FAILED or self.scenario.withdraws]
        for point, mishap in product(points, mishaps):
            if chosen(point, mishap):
                yield from self._trial(point, mishap)

    def _trial(self, point, mishap):
        with self._staged() as (task, stand_ins):
            killer = threading.Thread(target=task.crash)
            marker = threading.Thread(target=task.mark, args=("failed",))

            def die(_):
                killer.start()
                # A call made from a thread, such as for a token, cannot be cancelled and has to get its reply.
                wait_until(lambda: task._life.crashed, "the death", interval=0.002)
                killer.join(1)

            def mark(_):
                self.scenario.marked = True
                marker.start()
                wait_until(lambda: _kill_has_arrived(task) or not marker.is_alive(), "the kill", interval=0.002)

            effects = {
                Mishap.DIE_BEFORE: {"fault": Fault.DROP, "before": die},
                Mishap.DIE_AFTER: {"fault": Fault.LOSE_REPLY, "after": die},
                Mishap.LOSE_REPLY: {"fault": Fault.LOSE_REPLY},
                Mishap.THROTTLE: {"fault": Fault.THROTTLE},
                Mishap.ANSWER_500: {"fault": Fault.ERROR},
                Mishap.MARK_FAILED: {"after": mark},
            }
            stand_ins[point.stand_in].faults.add(rule := Rule(point.operation, skip=point.nth, **effects[mishap]))
            self._run(task)
            if self.scenario.marked:
                marker.join()
            self.trials += 1
            if rule.times:
                self.unreached.append(point)
            return self._audit(task, f"{mishap} at {point}")

    @contextmanager
    def _staged(self):
        scenario = self.scenario
        scenario.marked = False
        reset_secrets_masker()  # Each trial brings new credentials, and would be slower than the last.
        with ExitStack() as stack:
            stand_ins, arguments = scenario.arrange(stack)
            airflow = stack.enter_context(Simulator())
            scenario.rehearse(airflow)
            for stand_in in stand_ins:
                stack.enter_context(_observed(stand_in.faults, scenario))
            usual = {"task_id": "task", "poll_interval": 0.02, "deferrable": self.deferrable}
            yield airflow.task(lambda: scenario.operator(**usual | arguments), run_id="run"), stand_ins

    def _run(self, task):
        # Only a death earns another try. A passing fault has to be outlasted within the first.
        task.ti.max_tries = 1
        if _ended(task.start()) == "crashed":
            wait_until(lambda: not task._life.thread.is_alive(), "the dead worker to stop", interval=0.002)
            _ended(task.start())

    def _audit(self, task, trial):
        scenario = self.scenario
        state = "failed" if task.state == "up_for_retry" else task.state
        counts = {
            "duplicates": scenario.duplicates(),
            "orphans": scenario.orphans(),
            "over-admissions": scenario.over_admissions(),
            "false successes": state == "success" and not scenario.achieved(task.result),
            "bystanders harmed": scenario.bystanders_harmed(),
            "wrong endings": not scenario.marked and state != scenario.ending,
        }
        if breaches := {name: int(count) for name, count in counts.items() if count}:
            return [f"{trial}: {breaches}; the task is {task.state}: {task.error or task.xcom}"]
        return []


def _ended(task):
    try:
        return task.wait(timeout=120).state
    except TimeoutError:
        return task.state


def _kill_has_arrived(task):
    life = task._life
    return life.over and (life.operator._try.worker._killed.done() or (life.waiting and life.waiting.cancelled()))


@contextmanager
def _observed(faults, scenario):
    """Show each call to the scenario, around whatever rule applies to it."""

    def admit(call):
        rule = Faults.admit(faults, call)

        def before(call):
            scenario.before(call)
            return rule.before and rule.before(call)

        def after(call):
            scenario.after(call)
            return rule.after and rule.after(call)

        return replace(rule, before=before, after=after)

    faults.calls.clear()
    faults.admit = admit
    try:
        yield
    finally:
        del faults.admit
        faults.clear()
