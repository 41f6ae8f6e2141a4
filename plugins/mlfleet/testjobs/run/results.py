"""Gather what a run's tasks and jobs left into results."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from typing import Any

from mlfleet.core.airflow import runtime
from mlfleet.core.aws.account import Aws
from mlfleet.core.errors import WrongRequest
from mlfleet.core.identity import Owner
from mlfleet.core.reconcile.goal import Terms
from mlfleet.testjobs.backends import Backend, backend_for
from mlfleet.testjobs.judge.evidence import judge_job
from mlfleet.testjobs.judge.verdicts import derive, judge
from mlfleet.testjobs.model import Expectation, JobEnding, PlannedTest, Result, Verdict

RESULT_KEY = "return_value"
#: The plan's ``RunSettings``; and a train task's digest of its request, and its latest ticket.
SETTINGS_KEY, REQUEST_KEY, TICKET_KEY = "run", "request", "ticket"
PLAN, RESHARD = "plan", "reshard"
#: Only a copy of the released DAG has the first.
_STAGES = ("ticket", "train", "verdict")
_RAN = ("success", "failed")


@dataclass(frozen=True)
class Round:
    """The ids of the task that plans one round of jobs, and of the group that runs them."""

    planner: str
    group: str

    def task(self, run: Owner, stage: str, index: int) -> Owner:
        return sibling(run, f"{self.group}.{stage}", index)

    @property
    def task_ids(self) -> list[str]:
        return [self.planner, *(f"{self.group}.{stage}" for stage in _STAGES)]


ROUNDS = (Round(PLAN, "test"), Round("plan_rerun", "rerun"), Round("plan_rerun_2", "rerun_2"))


def sibling(owner: Owner, task_id: str, map_index: int = -1) -> Owner:
    """Return another task of the same run."""
    return owner.but(task_id=task_id, map_index=map_index)


async def judge_test(aws: Aws, test: Expectation, terms: Terms) -> Result:
    """Judge the test of the group that the task is in, and keep its JUnit report beside its model."""
    owner, its_round = terms.owner, ROUNDS[test.round - 1]
    train = its_round.task(owner, "train", owner.map_index)
    state = await runtime.task_state(train)
    if state not in _RAN:  # It never ran, and any XCom of its own is from before a clear.
        tasks = _tasks(its_round, owner, owner.map_index)
        states = {stage: await runtime.task_state(task) for stage, task in tasks.items()}
        return await _derived(aws, test, tasks, states)
    backend = backend_for(test.runs_on, aws)
    ending = await _ending(backend, test, train, state)
    if ending is None:
        reason = "its train task was marked, or lost its worker, before the job had ended"
        result = await _with_jobs(aws, Result(test=test, verdict=Verdict.INFRASTRUCTURE_FAILED, reason=reason), train)
    elif not await _is_its_own(test, ending, train):
        reason = "its train task ran another request than the plan now gives it; clear the plan with all downstream"
        result = Result(test=test, verdict=Verdict.INFRASTRUCTURE_FAILED, reason=reason, interrupted=True)
    elif ending.jobs and ending.failure is not Verdict.NO_CAPACITY:
        result = await judge_job(backend, test, ending, terms)
    else:
        result = judge(test, ending, {}, [])
    ticket = its_round.task(owner, "ticket", owner.map_index)
    if result.queue_seconds is None and await runtime.task_state(ticket) == "success":
        return result.but(**_queue_times(await runtime.published(ticket, RESULT_KEY)))
    return result


async def planned_tests(run: Owner, its_round: Round) -> list[PlannedTest] | None:
    """Return the tests of a round, or None if its planner has not succeeded."""
    planner = sibling(run, its_round.planner)
    if await runtime.task_state(planner) != "success":
        return None
    return [PlannedTest.model_validate(each) for each in await runtime.published(planner, RESULT_KEY) or ()]


async def results_by_test(aws: Aws, run: Owner, first: list[PlannedTest], rounds: int) -> dict[str, list[Result]]:
    """Return each test's result in each round that it was in, whatever became of its tasks."""
    results: dict[str, list[Result]] = {planned.test.name: [] for planned in first}
    for its_round in ROUNDS[:rounds]:
        if not (tests := first if its_round is ROUNDS[0] else await planned_tests(run, its_round)):
            break
        states: dict[str, str | None] = {}
        for task_id in (RESHARD, *its_round.task_ids[1:]):
            states |= await runtime.task_states(run.dag_id, run.run_id, [task_id])
        for index, planned in enumerate(tests):
            earlier = results.get(planned.test.name)
            if earlier is not None and len(earlier) == planned.test.round - 1:
                result = await _result(aws, planned.test, _tasks(its_round, run, index), states)
                title = f"Task log of job {planned.test.round}" if earlier else "Task log"
                earlier.append(result.but(links={title: f"tasks/{its_round.group}.train/mapped/{index}"}))
    return results


def _tasks(its_round: Round, run: Owner, index: int) -> dict[str, Owner]:
    return {"reshard": sibling(run, RESHARD)} | {stage: its_round.task(run, stage, index) for stage in _STAGES}


async def _ending(backend: Backend, test: Expectation, train: Owner, state: str | None) -> JobEnding | None:
    outcome = await runtime.published(train, runtime.OUTCOME_KEY)
    if not outcome or (outcome["kind"] == "done" and state != "success"):  # The second is a mark after the event.
        return None
    result = await runtime.published(train, RESULT_KEY) if outcome["kind"] == "done" else outcome.get("details")
    return backend.ending(test, outcome, result or {})


async def _is_its_own(test: Expectation, ending: JobEnding, train: Owner) -> bool:
    """A plan that was cleared alone can give a group another test than its job ran."""
    if request := await runtime.published(train, REQUEST_KEY):
        return not test.request or bool(request == test.request)
    # A copy of the released DAG publishes no request, but each test's jobs write to its own folder.
    written_to = ending.jobs[-1].output_uri if ending.jobs else None
    return not written_to or written_to.startswith(test.folder)


async def _result(
    aws: Aws, test: Expectation, tasks: Mapping[str, Owner], run_states: Mapping[str, str | None]
) -> Result:
    # A group that never expanded has one instance of each task, with no index.
    states = {
        stage: run_states.get(runtime.state_key(task), run_states.get(task.task_id)) for stage, task in tasks.items()
    }
    # A cleared task keeps its old XComs until it starts again, and it may never do so.
    if states["verdict"] in _RAN and (given := await runtime.published(tasks["verdict"], RESULT_KEY)):
        result = Result.model_validate(given)
        if result.test != test:
            reason = "it was judged under an earlier plan; clear the plan with all downstream"
            return Result(test=test, verdict=Verdict.INFRASTRUCTURE_FAILED, reason=reason, interrupted=True)
        if not (result.verdict is Verdict.PASSED and states["verdict"] == "failed"):
            return result
    return await _derived(aws, test, tasks, states)


async def _derived(aws: Aws, test: Expectation, tasks: Mapping[str, Owner], states: Mapping[str, str | None]) -> Result:
    outcomes = {
        stage: await runtime.published(task, runtime.OUTCOME_KEY)
        for stage, task in tasks.items()
        if states[stage] == "failed"
    }
    result = derive(test, states, outcomes)
    if states["ticket"] in _RAN:
        ticket = await runtime.published(tasks["ticket"], RESULT_KEY) or (outcomes.get("ticket") or {}).get("details")
        result = result.but(**_queue_times(ticket))
    if states["train"] in (None, "upstream_failed"):  # It was not reached.
        return result
    if states["train"] in _RAN and (
        ending := await _ending(backend_for(test.runs_on, aws), test, tasks["train"], states["train"])
    ):
        times = {} if ending.queue_seconds is None else ending.model_dump(include={"queued_at", "queue_seconds"})
        return result.but(jobs=ending.jobs, **times)
    return await _with_jobs(aws, result, tasks["train"])


async def _with_jobs(aws: Aws, result: Result, train: Owner) -> Result:
    jobs = None
    with suppress(WrongRequest):
        jobs = await backend_for(result.test.runs_on, aws).find_jobs(result.test, train)
    result = result.but(jobs=jobs or [], jobs_known=jobs is not None)
    if jobs and jobs[-1].created_at and (ticket := await runtime.published(train, TICKET_KEY)):
        asked_at = datetime.fromisoformat(ticket["requested_at"])
        if asked_at <= jobs[-1].created_at:  # Otherwise it was stopped in the queue, at a time that nothing records.
            return result.but(queued_at=asked_at, queue_seconds=(jobs[-1].created_at - asked_at).total_seconds())
    return result


def _queue_times(ticket: Mapping[str, Any] | None) -> dict[str, Any]:
    return {"queued_at": (ticket or {}).get("requested_at"), "queue_seconds": (ticket or {}).get("queue_seconds")}
