"""Let a run keep the passes of an earlier one. A pass counts only for the very test that earned it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Literal

from pydantic import BaseModel

from mlfleet.core.airflow import runtime
from mlfleet.core.aws.account import Aws
from mlfleet.core.errors import WrongRequest
from mlfleet.core.identity import Owner, fingerprint
from mlfleet.testjobs import s3
from mlfleet.testjobs.model import PlannedTest, Result, Verdict
from mlfleet.testjobs.run.results import PLAN, REPORT, sibling

#: The plan's XCom with ``likenesses``.
LIKENESSES_KEY = "likenesses"
_FILE = "passes.json"


class Passes(BaseModel):
    """The tests that passed in one run, by their likenesses. It is stored in users' buckets: add only defaults."""

    format: Literal[1] = 1
    results: dict[str, Result] = {}


def kept_key(index: int) -> str:
    """Return the plan's XCom with the result of a test that need not run."""
    return f"kept_{index}"


def likenesses(tests: Sequence[PlannedTest], folder: str) -> list[str]:
    """Return a digest of all that decides each test's verdict. It is the same in every run of the same test."""
    run, found = folder.rstrip("/").rpartition("/")[2], list[str]()
    for each in tests:
        test = each.test.model_dump_json(exclude={"request", "owner", "tags", "quarantine", "retries"})
        job = each.model_dump_json(include={"config", "endpoint", "fallbacks", "secrets"})
        needed = None if each.needs is None else found[each.needs]
        found.append(fingerprint([test.replace(run, ""), job.replace(run, ""), needed]))
    return found


async def store_passes(aws: Aws, run: Owner, folder: str, results: Sequence[Result]) -> None:
    if alike := await runtime.published(sibling(run, PLAN), LIKENESSES_KEY):
        passed = {key: each for key, each in zip(alike, results, strict=True) if each.verdict is Verdict.PASSED}
        body = Passes(results=passed).model_dump_json(exclude_defaults=True).encode()
        await s3.put(aws, s3.join(folder, _FILE), body, "application/json")


async def _read_passes(aws: Aws, earlier: Owner) -> Passes:
    folder = await runtime.published(sibling(earlier, PLAN), "folder")
    reported = await runtime.task_state(sibling(earlier, REPORT)) in ("success", "failed")
    if not (folder and reported):
        raise WrongRequest(f"again: {earlier.dag_id} has no run {earlier.run_id[:250]!r} that has written its report")
    stored = await aws.call("s3", "GetObject", s3.address(uri := s3.join(folder, _FILE)), excused="NoSuchKey")
    try:
        return Passes.model_validate_json(stored["Body"] if stored else "")
    except ValueError:
        raise WrongRequest(f"again: {uri} is missing or damaged, so no pass can be kept; run all the tests") from None


async def kept_passes(aws: Aws, tests: Sequence[PlannedTest], alike: Sequence[str], run: Owner) -> dict[int, Result]:
    """Return an earlier run's results that stand, by map index. Their jobs were billed there, so they have none."""
    passes, kept = await _read_passes(aws, run), dict[int, Result]()
    for index, planned in enumerate(tests):
        # A test whose model is made anew has not been tried on that model.
        if (earlier := passes.results.get(alike[index])) and (planned.needs is None or planned.needs in kept):
            passed_in = earlier.passed_in or run.run_id
            kept[index] = earlier.but(
                test=planned.test,
                passed_in=passed_in,
                notes=[f"It passed in the run {passed_in} and has not changed, so it was not run again."],
                jobs=[],
                steps=[],
                queued_at=None,
                queue_seconds=None,
            )
    return kept
