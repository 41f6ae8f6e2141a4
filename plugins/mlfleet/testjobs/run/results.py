"""Gather each test's result for the report, whatever became of its task."""

from __future__ import annotations

import asyncio
from collections.abc import Mapping, Sequence
from typing import Any

from mlfleet.core.airflow import runtime
from mlfleet.core.aws.account import Aws
from mlfleet.core.clock import utcnow
from mlfleet.core.errors import FleetError
from mlfleet.core.identity import Owner
from mlfleet.core.reconcile.goal import Terms, task_log
from mlfleet.core.reconcile.loop import Loop
from mlfleet.core.reconcile.steps import Done, Fail
from mlfleet.testjobs.backends import backend_for
from mlfleet.testjobs.history.store import Past
from mlfleet.testjobs.judge.verdicts import judge, without_verdict
from mlfleet.testjobs.model import Expectation, Outcome, PlannedTest, Result, RunSettings, Verdict
from mlfleet.testjobs.run.experiment import ExperimentMemory, RunningJob
from mlfleet.testjobs.run.journal import Journal
from mlfleet.testjobs.run.policy import next_step

#: The tasks find each other by these ids.
PLAN, RESHARD, TRAIN, REPORT, SUPERSEDE = "plan", "reshard", "test.train", "report", "supersede"
RESULT_KEY = "return_value"
#: The plan's ``RunSettings``.
SETTINGS_KEY = "run"
#: How long the report waits for a marked task's job to stop. SageMaker allows a job 120 s, and then uploads.
_STOP_SECONDS = 300


def sibling(owner: Owner, task_id: str, map_index: int = -1) -> Owner:
    """Return another task of the same run."""
    return owner.but(task_id=task_id, map_index=map_index)


async def planned_tests(run: Owner) -> list[PlannedTest]:
    """Return the run's tests by map index. There are none unless the plan has succeeded."""
    plan = sibling(run, PLAN)
    planned = await runtime.published(plan, RESULT_KEY) if await runtime.task_state(plan) == "success" else None
    return [PlannedTest.model_validate(each) for each in planned or ()]


async def gather_results(
    aws: Aws, run: Owner, tests: Sequence[Expectation], settings: RunSettings, past: Past
) -> list[Result]:
    states = await runtime.task_states(run.dag_id, run.run_id, [TRAIN])
    reshard = sibling(run, RESHARD)
    failure = await _failure(reshard, await runtime.task_state(reshard))

    async def result(index: int, test: Expectation) -> Result:
        task = sibling(run, TRAIN, index)
        # A task that was never expanded has one instance, with no index.
        state = states.get(runtime.state_key(task), states.get(TRAIN))
        if given := await _given(test, task, state):
            regressed = given.verdict is Verdict.REGRESSED and not past.unreadable
            return await _compared_again(aws, given, task, settings, past) if regressed else given
        missing = without_verdict(test, state, reshard=failure, own=await _failure(task, state))
        return missing if state in (None, "upstream_failed") else await _with_its_jobs(aws, missing, task, state)

    return list(await asyncio.gather(*(result(index, test) for index, test in enumerate(tests))))


async def _failure(task: Owner, state: str | None) -> Mapping[str, Any] | None:
    outcome = await runtime.published(task, runtime.OUTCOME_KEY) if state == "failed" else None
    return outcome if outcome and "message" in outcome else None


async def _given(test: Expectation, task: Owner, state: str | None) -> Result | None:
    """Return the task's own verdict, if that still stands."""
    # A cleared task keeps its old XComs until it starts again, and it may never do so.
    given = await runtime.published(task, RESULT_KEY) if state in ("success", "failed") else None
    if not given or "verdict" not in given:
        return None
    result = Result.model_validate(given)
    if result.test.model_copy(update={"round": test.round}) != test:
        reason = "it was judged under an earlier plan; clear the plan with all downstream"
        return Result(test=test, verdict=Verdict.INFRASTRUCTURE_FAILED, reason=reason, interrupted=True)
    # A task that passed and is failed now was marked by a user afterwards.
    return None if result.verdict is Verdict.PASSED and state == "failed" else result


async def _memory(task: Owner) -> ExperimentMemory:
    return ExperimentMemory.model_validate(await runtime.published(task, runtime.MEMORY_KEY) or {})


async def _compared_again(aws: Aws, given: Result, task: Owner, settings: RunSettings, past: Past) -> Result:
    """Once a regression has been accepted, clearing the report turns its run green with no new job."""
    journal = await Journal.read(aws, Journal.uri(given.test, task.map_index))
    experiment = (await _memory(task)).experiment
    step = next_step(given.test, journal.counted(experiment), past, settings)
    if not isinstance(step, Result):
        return given
    return journal.billed(step.but(diagnosis=given.diagnosis if step.verdict is given.verdict else None), experiment)


async def _with_its_jobs(aws: Aws, result: Result, task: Owner, state: str | None) -> Result:
    """Bill the jobs of a task that gave no verdict, once those that it left under way have ended."""
    test, memory = result.test, await _memory(task)
    if memory.experiment is None and state != "skipped":
        return result.but(jobs_known=False)
    try:
        left = [await _wind_down(aws, test, memory.owner or task, job) for job in memory.running]
        journal = await Journal.read(aws, Journal.uri(test, task.map_index))
    except (FleetError, TimeoutError) as error:
        task_log.warning("The jobs of %s cannot be looked up: %r", test.name, error)
        return result.but(jobs_known=False)
    journal = journal.with_outcomes([each.model_copy(update={"experiment": memory.experiment}) for each in left])
    first = next((each.result for each in journal.counted(memory.experiment)), result)
    return journal.billed(result.but(queued_at=first.queued_at, queue_seconds=first.queue_seconds), memory.experiment)


async def _wind_down(aws: Aws, test: Expectation, task: Owner, job: RunningJob) -> Outcome:
    """Stop a job and give its ticket back. No hook runs for a task that is marked on its way to a worker."""

    async def nothing(*_: object) -> None:
        pass

    backend, ending = backend_for(job.runs_on, aws), job.ending
    if ending is None:
        terms = Terms(owner=task, started_at=utcnow(), deadline=utcnow(), poll_interval=1)
        goal = backend.leftover(terms, job.memory)
        goal.memory = type(goal.memory).model_validate(job.memory)
        step: object = Done("It was never started", {})
        if job.memory:
            step = await asyncio.wait_for(Loop(goal, publish=nothing, save=nothing).run(), _STOP_SECONDS)
        assert isinstance(step, Done | Fail)
        ending = backend.ending(goal, step)
    stopped = ending.model_copy(update={"failure": Verdict.STOPPED, "message": ""})
    return Outcome(number=job.number, order=job.order, result=judge(test, stopped, {}, []))
