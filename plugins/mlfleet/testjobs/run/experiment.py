"""One test's experiment: the jobs that ``next_step`` asks for, each judged as it ends, until there is a verdict.

The task's state holds only the jobs that are under way. A job leaves it once its outcome is in the journal, so a
death between the two repeats a judgement and never a job.
"""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable
from datetime import datetime, timedelta
from typing import Any, ClassVar, TypeVar

from pydantic import Field, PrivateAttr, model_validator

from mlfleet.core import migrations
from mlfleet.core.airflow import runtime
from mlfleet.core.aws.account import Aws
from mlfleet.core.clients.retry import patiently
from mlfleet.core.clock import utcnow
from mlfleet.core.errors import CannotSee, FleetError, TryAgain, WrongRequest
from mlfleet.core.frozen import Frozen
from mlfleet.core.identity import Owner
from mlfleet.core.reconcile.goal import Goal, Restart, Terms, task_log
from mlfleet.core.reconcile.steps import Act, Done, Fail, Memory, Notes, Part, Remember, RunParts, Step, Wait
from mlfleet.testjobs import named_secrets
from mlfleet.testjobs.backends import backend_for
from mlfleet.testjobs.cause.model import Search, Sides
from mlfleet.testjobs.history.store import History, Past
from mlfleet.testjobs.judge.evidence import judge_job
from mlfleet.testjobs.judge.verdicts import judge
from mlfleet.testjobs.model import (
    Expectation,
    JobEnding,
    Order,
    Outcome,
    PlannedTest,
    Purpose,
    Result,
    RunSettings,
    Verdict,
)
from mlfleet.testjobs.run import needs
from mlfleet.testjobs.run.journal import Journal
from mlfleet.testjobs.run.policy import next_step

T = TypeVar("T")

#: A job's fallbacks each take a generation, and with it a name. Every job has this many to itself.
_GENERATIONS_PER_JOB = 100
#: How long S3 or a log may stay away between two jobs before the try fails.
_PATIENCE_SECONDS = 600


class RunningJob(Frozen):
    """A job that has been asked for, and whose outcome is not in the journal yet."""

    number: int = 0
    order: Order = Order()
    #: Where its own deadline counts from.
    asked_at: datetime
    runs_on: str
    #: The name of its test. A plan that is made again can give the task another.
    test: str = ""
    #: The memory of its backend's goal.
    memory: dict[str, Any] = Field(default_factory=dict)
    #: The task has been cleared since the job was asked for. Unless it says something of the test, it runs again.
    cleared: bool = False
    #: The test is no longer the one that it was started for, so it is stopped.
    unwanted: bool = False
    ending: JobEnding | None = None


class ExperimentMemory(Memory):
    #: When the present experiment began. A clear after its verdict begins another, and so does an edited test.
    experiment: datetime | None = None
    #: Whose its jobs are, for the report.
    owner: Owner | None = None
    #: A fingerprint of the planned test.
    planned: str = ""
    running: tuple[RunningJob, ...] = ()
    #: Of the test that it needs. All the jobs of one experiment get the same.
    model: str = ""
    concluded: bool = False
    #: The name and the ARN of the last job that ended, for the task's links.
    last_job: dict[str, Any] = Field(default_factory=dict)

    @model_validator(mode="before")
    @classmethod
    def _migrate(cls, stored: Any) -> Any:
        return migrations.experiment_memory(stored)


class ExperimentNotes(Notes):
    #: The notes of each running job's goal, by the job's number.
    of_jobs: dict[int, dict[str, Any]] = Field(default_factory=dict)


#: The answer of ``next_step``, what to do about the test that it needs, or None while jobs are under way.
Snapshot = list[Order] | Result | Wait | Remember | None


class ExperimentGoal(Goal[Snapshot]):
    #: For the report, which ends and bills the jobs of a task that was marked.
    publishes_memory: ClassVar = True

    memory: ExperimentMemory = ExperimentMemory()
    notes: ExperimentNotes = Field(default_factory=ExperimentNotes)
    #: None only in a goal that can do no more than cancel.
    planned: PlannedTest | None = None
    settings: RunSettings | None = None
    aws: Aws = Aws()
    #: The pause before a job that was lost to infrastructure or capacity starts again.
    relaunch_pause: float = 0

    _goals: dict[int, Goal[Any]] = PrivateAttr(default_factory=dict)
    _journal: Journal | None = PrivateAttr(default=None)

    @property
    def has_work(self) -> bool:
        return bool(self.memory.running)

    @property
    def work_name(self) -> str:
        return next((str(job.memory.get("name", "")) for job in self.memory.running), "")

    @property
    def next_deadline(self) -> datetime | None:
        return min(filter(None, (self._terms(job).deadline for job in self.memory.running)), default=None)

    @property
    def work_deadline(self) -> datetime | None:
        """The task has no deadline, so this is what ends a last try that can neither read nor store its results."""
        asked_at = max((job.asked_at for job in self.memory.running), default=self.terms.started_at)
        return asked_at + timedelta(seconds=self.planned.train_timeout if self.planned else 0)

    def begin(self, restart: Restart | None) -> ExperimentMemory:
        assert self.planned
        memory, planned = self.memory, self.planned.identity
        cleared = restart in (Restart.CLEAR, Restart.CLEAR_AFTER_SUCCESS)
        edited = memory.planned not in ("", planned)
        # A task that succeeded has nothing under way, whatever an earlier release left in its memory.
        kept = () if restart is Restart.CLEAR_AFTER_SUCCESS else memory.running
        # A plan that was made again may no longer have a control's variant.
        known = {"", *self.planned.variants}
        running = tuple(
            job.but(cleared=job.cleared or cleared, unwanted=job.unwanted or edited or job.order.variant not in known)
            for job in kept
        )
        if memory.experiment is None or edited or (cleared and memory.concluded):
            memory = ExperimentMemory(experiment=self.terms.started_at, owner=self.terms.owner, planned=planned)
        return memory.but(running=running)

    def must_store(self, stored: Any) -> bool:
        """Each job's own goal says when it needs a worker."""
        return False

    async def observe(self) -> Snapshot:
        if self.memory.running:
            await self._open_goals()
            return None
        if self.planned and self.planned.needs is not None and (step := await self._mind_needs(self.planned)):
            return step
        return await self._insisting(self._next_step)

    def decide(self, snapshot: Snapshot, now: datetime) -> Step:
        memory = self.memory
        if snapshot is None:
            if job := next((job for job in memory.running if job.ending), None):
                # The intent keeps this on a worker: logs, regexes and archives would stall a triggerer.
                return Act.calling(f"Judging job {job.number + 1}", self._finish, job, intent=memory)
            return self._run_or_pause(now)
        if isinstance(snapshot, Wait | Remember):
            return snapshot
        if isinstance(snapshot, Result):
            return Act.calling("The test needs no more jobs", self._conclude, snapshot)
        assert self._journal
        test, pause = self._test, timedelta(seconds=self.relaunch_pause * any(order.relaunches for order in snapshot))
        running = tuple(
            RunningJob(number=number, order=order, asked_at=now + pause, runs_on=test.runs_on, test=test.name)
            for number, order in enumerate(snapshot, self._journal.next_number)
        )
        reasons = (f"{_title(job)}: {job.order.why}" if job.order.why else _title(job) for job in running)
        return Remember("; ".join(reasons), memory.but(running=running, concluded=False))

    async def _conclude(self, result: Result) -> Done:
        """Nothing is read after this: a death then would make a clear repeat a test whose verdict nobody has seen."""
        self.memory = self.memory.but(concluded=True)
        verdict = result.verdict.capitalize() + " on retry" * result.passed_on_retry
        return Done(result.answer.sentence if result.answer else verdict, result.model_dump(mode="json"))

    async def _finish(self, job: RunningJob) -> None:
        await self._insisting(lambda: self._record(job))
        running = tuple(each for each in self.memory.running if each is not job)
        self.memory = self.memory.but(running=running, last_job={key: job.memory.get(key) for key in ("name", "arn")})
        self._goals.pop(job.number, None)
        self.notes.of_jobs.pop(job.number, None)

    def keep_part(self, key: int, ending: Done | Fail | None = None) -> None:
        goal = self._goals[key]
        self.notes.of_jobs[key] = goal.notes.model_dump(mode="json")

        def kept(job: RunningJob) -> RunningJob:
            ended = ending and backend_for(job.runs_on, self.aws).ending(goal, ending)
            return job.but(memory=goal.memory.model_dump(mode="json"), ending=job.ending or ended)

        running = tuple(kept(job) if job.number == key else job for job in self.memory.running)
        self.memory = self.memory.but(running=running)

    async def cancel(self) -> None:
        await self._open_goals()
        stops = (self._goals[job.number].cancel() for job in self.memory.running if not job.ending)
        # One job's trouble must not keep the others from being stopped.
        for error in filter(None, await asyncio.gather(*stops, return_exceptions=True)):
            raise error

    def _outcome(self, job: RunningJob, result: Result) -> Outcome:
        assert job.ending
        about_the_test = result.verdict.is_about_the_test
        # The same request was accepted for an earlier job, so this refusal may pass.
        refused = job.order.purpose is not Purpose.FIRST and not job.ending.jobs
        refused &= result.verdict is Verdict.INFRASTRUCTURE_FAILED
        return Outcome(
            number=job.number,
            experiment=self.memory.experiment,
            order=job.order,
            result=result,
            may_relaunch=(job.ending.may_relaunch or result.host_broke or refused) and not about_the_test,
            void=job.unwanted or (job.cleared and not about_the_test),
        )

    @property
    def _test(self) -> Expectation:
        assert self.planned
        return self.planned.test

    @property
    def _journal_uri(self) -> str:
        return Journal.uri(self._test, self.terms.owner.map_index)

    def _run_or_pause(self, now: datetime) -> Step:
        running = self.memory.running
        if paused := next((job for job in running if job.asked_at > now and _is_paused(job)), None):
            seconds = (paused.asked_at - now).total_seconds()
            return Wait(f"{_title(paused)}: starts at {paused.asked_at:%H:%M:%S} UTC", seconds)
        # The first job needs no introduction.
        return RunParts(
            {job.number: Part(self._goals[job.number], f"{_title(job)}: " * bool(job.number)) for job in running}
        )

    def _terms(self, job: RunningJob) -> Terms:
        """Each job has its own deadline, which no retry of the task moves. An unwanted job's has passed."""
        if job.unwanted or not self.planned:
            return self.terms.but(deadline=self.terms.started_at)
        deadline = job.asked_at + timedelta(seconds=self.planned.train_timeout)
        return self.terms.but(started_at=job.asked_at, deadline=deadline, poll_interval=self.planned.poll_interval)

    async def _open_goals(self) -> None:
        for job in self.memory.running:
            if job.number not in self._goals:
                # In a thread, since the first one imports its backend's SDK.
                self._goals.setdefault(job.number, await asyncio.to_thread(self._goal, job))

    def _goal(self, job: RunningJob) -> Goal[Any]:
        backend, terms = backend_for(job.runs_on, self.aws), self._terms(job)
        if job.unwanted or not self.planned:
            goal = backend.leftover(terms, job.memory)
        else:
            planned = self.planned.variant(job.order.variant)
            planned = backend.with_model(planned, self.memory.model) if self.memory.model else planned
            goal = backend.goal(planned, job.order, terms)
        if job.memory:
            goal.memory = type(goal.memory).model_validate(job.memory)
        else:
            goal.memory = goal.fresh_memory(job.number * _GENERATIONS_PER_JOB)
        goal.notes = type(goal.notes).model_validate(self.notes.of_jobs.get(job.number, {}))
        goal.notes.under_way |= bool(job.memory or job.number)
        return goal

    async def _insisting(self, work: Callable[[], Awaitable[T]]) -> T:
        """Ride out an outage on this worker, since no job's deadline bounds the time between two jobs."""
        passing = (TryAgain, WrongRequest) if self.notes.under_way else (TryAgain,)
        try:
            return await patiently(work, _PATIENCE_SECONDS, on=passing)
        except passing as error:
            raise CannotSee(f"The test's results cannot be read or stored just now: {error}") from None

    async def _mind_needs(self, planned: PlannedTest) -> Snapshot:
        """It is asked again between jobs, since the needed test may have been cleared and have a new model."""
        memory, name = self.memory, planned.test.needs
        if (found := await needs.model_for(planned, self.terms.owner, self.aws)) is None:
            return Wait(f"Waiting for {name}, which it needs", planned.poll_interval)
        if isinstance(found, Result):
            return (await self._insisting(self._read_journal)).billed(found, memory.experiment)
        anew = memory.but(model=found, experiment=utcnow() if memory.model else memory.experiment)
        return None if found == memory.model else Remember(f"The model of {name} is at {found}", anew)

    async def _read_journal(self) -> Journal:
        self._journal = self._journal or await Journal.read(self.aws, self._journal_uri)
        return self._journal

    async def _next_step(self) -> list[Order] | Result:
        assert self.settings
        assert self.planned
        journal, test, past = await self._read_journal(), self._test, Past()
        inquiry, room = self.planned.inquiry, 1
        outcomes = journal.counted(self.memory.experiment)
        if isinstance(inquiry, Sides | Search):
            room = await backend_for(test.runs_on, self.aws).room(self.planned)
        elif outcomes and (test.thresholds or outcomes[0].result.verdict is not Verdict.PASSED):
            history = History(self.aws, self.settings.artifacts, inquiry.extract if inquiry else "")
            try:
                past = await patiently(history.read, tries=3, on=WrongRequest)
            except WrongRequest as refusal:
                past = Past(unreadable=str(refusal))
        step = next_step(test, outcomes, past, self.settings, inquiry, room)
        if isinstance(step, Result):
            return journal.billed(step, self.memory.experiment)
        # A mark reaches a worker only with its next heartbeat, by when another job would have been paid for.
        if outcomes and (reason := await runtime.marked_ended(self.terms.owner)):
            raise FleetError(f"Interrupted: {reason}", retryable=False)
        return step

    async def _record(self, job: RunningJob) -> None:
        journal = await self._read_journal()
        if all(outcome.number != job.number for outcome in journal.outcomes):
            journal = journal.with_outcomes([self._outcome(job, result := await self._judge(job))])
            await journal.write(self.aws, self._journal_uri)
            self._journal = journal
            task_log.info("%s: %s", _title(job), ": ".join(filter(None, [result.verdict, result.reason])))

    async def _judge(self, job: RunningJob) -> Result:
        ending = job.ending
        assert ending
        planned = self.planned and self.planned.variant("" if job.unwanted else job.order.variant)
        assert planned
        test = planned.test.model_copy(update={"round": job.number + 1, "name": job.test or planned.test.name})
        if job.unwanted:
            ending = ending.model_copy(update={"failure": Verdict.STOPPED, "message": "the test was edited"})
        ran = ending.jobs and ending.jobs[-1].created_at and not ending.jobs[-1].is_endpoint
        if not ran or ending.failure in (Verdict.NO_CAPACITY, Verdict.STOPPED):
            return judge(test, ending, {}, [])
        await named_secrets.learn(planned.secrets)
        backend = backend_for(job.runs_on, self.aws)
        terms = self.terms.but(deadline=utcnow() + timedelta(seconds=_PATIENCE_SECONDS))
        result = await judge_job(backend, test, ending, terms)
        if result.junit_uri:
            await backend.attach_junit(job.memory, result.junit_uri)
        return result


def _title(job: RunningJob) -> str:
    return f"Job {job.number + 1} ({job.order.title})"


def _is_paused(job: RunningJob) -> bool:
    """Only a relaunch that has not begun is. Otherwise a time ahead means that two workers' clocks differ."""
    return bool(job.order.relaunches) and not (job.memory or job.cleared or job.unwanted)
