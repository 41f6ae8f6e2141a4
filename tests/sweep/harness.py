"""Run an operator once for every outside call that it makes and every mishap that can befall that call.

To add an operator, subclass ``Scenario`` and list it in ``test_sweep.py``.
"""

import json
from collections import Counter
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import reduce
from itertools import product
from operator import and_
from pathlib import Path
from tempfile import TemporaryDirectory

from airflow.sdk._shared.secrets_masker import reset_secrets_masker

from mlfleet.core.grouping import grouped
from mlfleet.sandbox.aws import AwsStandIn, error
from mlfleet.sandbox.faults import Faults
from mlfleet.sandbox.simulator import Simulator
from tests.sweep.mishaps import RETRIES, Mishap, Point, Trial, can_befall

#: A write such as a lease's renewal may come in one run and not in the next. So mishaps are planned at the calls that
#: several clean runs share, and one that did not fire is played again.
_RECORDINGS = 3
_TRIES_TO_FIRE = 6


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
    #: Whether the task does what it can and fails retryably, rather than wait for a place that it cannot read.
    reports_blindness = False
    #: The argument that may be a file. The task is given it as one: text as it is, anything else as JSON.
    file_argument = None

    def __init__(self, connect, monkeypatch):
        self.connect, self.monkeypatch = connect, monkeypatch
        self.marked = self.refused = False

    def prepare(self, stack):
        """Start what all the trials share."""

    def arrange(self, stack):
        """Put the world in its first state, and return the stand-ins and the operator's arguments."""
        raise NotImplementedError

    def rehearse(self, airflow):
        """Run any tasks that come before the one on trial."""

    def is_swept_elsewhere(self, point):
        """Say whether another scenario has the same code meet refusals and errors at this call."""
        return False

    def is_swept(self, point):
        """Say whether mishaps are played at a call. Leave out only calls that another scenario makes too."""
        return True

    def edited(self):
        """Return the arguments that make it a request for other work, if the task owns a job."""
        return {}

    def ran_edit(self, result):
        """Say whether the result is from the edited request."""
        raise NotImplementedError

    def refusal(self, stand_in, request, status):
        """Return the service's reply to expired credentials (401) or to a missing permission (403)."""
        if isinstance(stand_in, AwsStandIn):
            return error(request, {401: "ExpiredToken", 403: "AccessDenied"}[status], "Refused.", 400)
        return stand_in.broken(request, status)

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

    def stopped(self):
        """Count the task's own work that was stopped or withdrawn. The sweep knows when there was a reason."""
        return 0

    def bystanders_harmed(self):
        """Count what was not the task's to stop or change, and was."""
        return 0


class Request:
    """The operator's arguments, as the DAG and its file give them now."""

    def __init__(self, scenario, arguments, folder):
        self._scenario, self._arguments = scenario, arguments
        self.file = Path(folder, "request.json") if scenario.file_argument else None
        self._write()

    def make_operator(self):
        file = {self._scenario.file_argument: str(self.file)} if self.file else {}
        return self._scenario.operator(**self._arguments | file)

    def edit(self, **arguments):
        """Apply the scenario's edit, and say whether it has one."""
        self._arguments |= (edited := self._scenario.edited()) | arguments
        self._write()
        return bool(edited)

    def _write(self):
        if self.file:
            content = self._arguments[self._scenario.file_argument]
            self.file.write_text(content if isinstance(content, str) else json.dumps(content))


class Sweep:
    def __init__(self, scenario, clock, *, deferrable=False):
        self.scenario, self.clock, self.deferrable = scenario, clock, deferrable
        self.fired = Counter()

    def breaches(self, chosen):
        """Record a clean run's calls and try the chosen ones. Yield a line for each run that broke the contract."""
        runs = [self._record() for _ in range(_RECORDINGS)]
        yield from dict.fromkeys(line for _, clean in runs for line in clean)
        calls = reduce(and_, (calls for calls, _ in runs))
        points = [Point(*kind, nth, self._targets[kind][nth]) for kind, count in calls.items() for nth in range(count)]
        for point, mishap in product(points, Mishap):
            if self.scenario.is_swept(point) and can_befall(self.scenario, point, mishap) and chosen(point, mishap):
                yield from self._try(point, mishap)

    def _record(self):
        with self._staged() as trial:
            trial.run()
            calls = [(at, call) for at, each in enumerate(trial.stand_ins) for call in each.faults.calls]
            self._targets = grouped(((at, call.operation), call.target) for at, call in calls)
            return Counter((at, call.operation) for at, call in calls), self._audit(trial, "a clean run")

    def _try(self, point, mishap):
        for _ in range(_TRIES_TO_FIRE):
            missed, breaches = self._play(point, mishap)
            if breaches or not missed:
                break
        return missed + breaches

    def _play(self, point, mishap):
        with self._staged() as trial:
            fired = trial.play(point, mishap, clock_ahead=self.fired[mishap] % 2 == 0)
            self.fired[mishap] += fired
            if not fired and not point.is_repeated_read:
                trial.missed.append("the call")
            missed = [f"{mishap} at {point}: never fired, for want of {part}" for part in trial.missed]
            return missed, self._audit(trial, f"{mishap} at {point}")

    @contextmanager
    def _staged(self):
        scenario = self.scenario
        scenario.marked, scenario.refused, self.clock.ahead = False, False, 0
        reset_secrets_masker()  # Each trial brings new credentials, and would be slower than the last.
        with ExitStack() as stack:
            stand_ins, arguments = scenario.arrange(stack)
            airflow = stack.enter_context(Simulator())
            scenario.rehearse(airflow)
            for stand_in in stand_ins:
                stack.enter_context(_observed(stand_in.faults, scenario))
            usual = {"task_id": "task", "poll_interval": 0.02, "deferrable": self.deferrable, "retries": RETRIES}
            request = Request(scenario, usual | arguments, stack.enter_context(TemporaryDirectory()))
            scenario.task, scenario.clock = airflow.task(request.make_operator, run_id="run"), self.clock
            yield Trial(scenario, stand_ins, request)

    def _audit(self, trial, name):
        scenario, task = self.scenario, trial.task
        state = "failed" if task.state == "up_for_retry" else task.state
        had_reason = scenario.marked or scenario.ending != "success"

        def earned():
            return scenario.achieved(task.result) and (not trial.replaced or scenario.ran_edit(task.result))

        counts = {
            "duplicates": scenario.duplicates() - trial.replaced,
            "orphans": scenario.orphans(),
            "over-admissions": scenario.over_admissions(),
            "false successes": state == "success" and not earned(),
            "healthy work stopped": 0 if had_reason else scenario.stopped() - trial.replaced,
            "bystanders harmed": scenario.bystanders_harmed(),
            "wrong endings": not scenario.marked and state != scenario.ending,
        } | trial.breaches
        if breaches := {what: int(count) for what, count in counts.items() if count > 0}:
            return [f"{name}: {breaches}; the task is {task.state}: {task.error or task.xcom}"]
        return []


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
