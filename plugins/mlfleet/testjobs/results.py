"""Gather what a run's tasks left in XCom and S3 into results."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from mlfleet.core import runtime
from mlfleet.core.aws import Aws
from mlfleet.core.identity import Owner
from mlfleet.testjobs import diverged, junit, s3
from mlfleet.testjobs.verdicts import Case, Expectation, Result, Verdict, derive, judge

RESULT_KEY = "return_value"
#: The task ids that the verdict and the report look for. The last three are inside each test's group.
PLAN, RESHARD, GROUP = "plan", "reshard", "test"
TICKET, TRAIN, VERDICT = (f"{GROUP}.{name}" for name in ("ticket", "train", "verdict"))


def sibling(owner: Owner, task_id: str, map_index: int = -1) -> Owner:
    """Return another task of the same run."""
    return owner.model_copy(update={"task_id": task_id, "map_index": map_index})


async def judge_test(aws: Aws, test: Expectation, owner: Owner) -> Result:
    """Judge the test of the group that ``owner`` is in, and keep its JUnit report beside its model."""
    train = sibling(owner, TRAIN, owner.map_index)
    states = await runtime.task_states(owner.dag_id, owner.run_id, [RESHARD, TICKET, TRAIN])
    state = states.get(runtime.state_key(train))
    if state not in ("success", "failed"):  # It never ran, and any XCom of its own is from before a clear.
        return await _result(test, owner.map_index, owner, states)
    outcome = await runtime.published(train, runtime.OUTCOME_KEY)
    training = (outcome or {}).get("details") or {}
    if outcome and outcome["kind"] == "done":
        training = await runtime.published(train, RESULT_KEY) or {}
        outcome = outcome if state == "success" else None  # Marked failed after the event.
    if test.thresholds and training.get("status") == "Completed":
        spoiled = await diverged.of_job(aws, training["job_name"], test.thresholds)
        training["metrics"] = (training.get("metrics") or {}) | dict.fromkeys(spoiled)
    cases: list[Case] | str = []
    junit_uri = None
    if test.junit and test.junit_uri and training.get("output_uri"):
        try:
            xml = await _fetch_junit(aws, training["output_uri"], test.junit)
            cases, junit_uri = junit.read_cases(xml), test.junit_uri
            await s3.put(aws, test.junit_uri, xml, "application/xml")
        except junit.Unusable as why:
            cases = str(why)
    elif test.junit:
        cases = f"the job left no output, so there is no {test.junit}"
    result = judge(test, outcome, training, cases)
    ticket = await runtime.published(sibling(owner, TICKET, owner.map_index), RESULT_KEY)
    return _with(result, junit_uri=junit_uri, **_queue_times(ticket or {}))


async def run_results(tests: list[Expectation], owner: Owner) -> list[Result]:
    """Return a result for every test of the plan, whatever became of its tasks."""
    states = await runtime.task_states(owner.dag_id, owner.run_id, [RESHARD, TICKET, TRAIN, VERDICT])
    return [await _result(test, index, owner, states) for index, test in enumerate(tests)]


async def _result(test: Expectation, index: int, owner: Owner, run_states: Mapping[str, str | None]) -> Result:
    tasks = {"reshard": sibling(owner, RESHARD)}
    tasks |= {task_id.partition(".")[2]: sibling(owner, task_id, index) for task_id in (TICKET, TRAIN, VERDICT)}
    # A group that never expanded has one instance of each task, with no index.
    states = {
        stage: run_states.get(runtime.state_key(task), run_states.get(task.task_id)) for stage, task in tasks.items()
    }
    # A cleared task keeps its old XComs until it starts again, and it may never do so.
    if states["verdict"] in ("success", "failed") and (given := await runtime.published(tasks["verdict"], RESULT_KEY)):
        result = Result.model_validate(given)
        if result.test == test and not (result.verdict is Verdict.PASSED and states["verdict"] == "failed"):
            return result
    outcomes = {
        stage: await runtime.published(task, runtime.OUTCOME_KEY)
        for stage, task in tasks.items()
        if states[stage] == "failed"
    }
    ticket = None
    if states["ticket"] in ("success", "failed"):
        ticket = await runtime.published(tasks["ticket"], RESULT_KEY) or (outcomes.get("ticket") or {}).get("details")
    return _with(derive(test, states, outcomes), **_queue_times(ticket or {}))


async def _fetch_junit(aws: Aws, output_uri: str, name: str) -> bytes:
    size = await s3.size(aws, output_uri)
    if size is None:
        raise junit.Unusable(f"the script wrote no {name} in SM_OUTPUT_DATA_DIR")
    if size > junit.MAX_OUTPUT_BYTES:
        raise junit.Unusable(
            f"{output_uri} is over the limit of {junit.MAX_OUTPUT_BYTES >> 20} MiB, so {name} is unread"
        )
    return junit.extract(await s3.get(aws, output_uri), name)


def _queue_times(ticket: Mapping[str, Any]) -> dict[str, Any]:
    return {"queued_at": ticket.get("requested_at"), "queue_seconds": ticket.get("queue_seconds")}


def _with(result: Result, **fields: Any) -> Result:
    return Result.model_validate(dict(result) | fields)
