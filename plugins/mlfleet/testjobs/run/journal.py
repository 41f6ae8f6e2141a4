"""The outcomes of one task's finished jobs, in S3. Only that task writes them, and no retry or clear drops one."""

from __future__ import annotations

from collections.abc import Sequence
from datetime import datetime
from typing import Literal

from pydantic import BaseModel

from mlfleet.core.aws.account import Aws
from mlfleet.core.grouping import grouped
from mlfleet.testjobs import s3
from mlfleet.testjobs.model import Expectation, Outcome, Result, StepSummary

_MOST_TASKS = 100_000


class Journal(BaseModel):
    """It is stored in users' buckets: add fields with defaults, and change none."""

    format: Literal[1] = 1
    #: In the order of their numbers.
    outcomes: list[Outcome] = []

    @staticmethod
    def uri(test: Expectation, map_index: int) -> str:
        # By task instance, since a plan that is cleared after an edit can give a task another test.
        return s3.join(test.folder.rpartition("/tests/")[0], "jobs", f"{map_index}.json")

    @classmethod
    async def strays(cls, aws: Aws, tests: Sequence[Expectation]) -> dict[str, list[Outcome]]:
        """Return, by test, the outcomes that are in the journal of a task which now has another test or none."""
        names = {cls.uri(test, index): test.name for index, test in enumerate(tests)}
        folder = cls.uri(tests[0], 0).removesuffix("0.json")
        uris = [folder + each["Key"].rpartition("/")[2] for each in await s3.listing(aws, folder, _MOST_TASKS)]
        return grouped(
            [
                (each.result.test.name, each)
                for uri in uris
                for each in (await cls.read(aws, uri)).outcomes
                if each.result.test.name != names.get(uri)
            ]
        )

    @classmethod
    async def read(cls, aws: Aws, uri: str) -> Journal:
        return await s3.load(aws, uri, cls(), "delete it and clear the task")

    async def write(self, aws: Aws, uri: str) -> None:
        await s3.put(aws, uri, self.model_dump_json(exclude_defaults=True).encode(), "application/json")

    @property
    def next_number(self) -> int:
        return self.outcomes[-1].number + 1 if self.outcomes else 0

    def with_outcomes(self, more: Sequence[Outcome]) -> Journal:
        """Return it with these too. A job that it has already keeps its first outcome."""
        by_number = {outcome.number: outcome for outcome in (*more, *self.outcomes)}
        return Journal(outcomes=[by_number[number] for number in sorted(by_number)])

    def counted(self, experiment: datetime | None) -> list[Outcome]:
        """Return the outcomes on which an experiment's verdict rests."""
        return [each for each in self.outcomes if each.experiment == experiment and not each.void]

    def billed(self, result: Result, experiment: datetime | None) -> Result:
        """Return the result with every job that has run for its test, those from before a clear included."""
        own = [each for each in self.outcomes if each.result.test.name == result.test.name]
        return with_earlier(result.but(steps=[], jobs=[], jobs_known=True), own, experiment)


def with_earlier(result: Result, outcomes: Sequence[Outcome], experiment: datetime | None = None) -> Result:
    """Return the result with these steps and their jobs before its own."""
    steps = [
        StepSummary(
            title=each.order.title,
            why=each.order.why,
            verdict=each.result.verdict,
            job_names=[job.job_name for job in each.result.jobs],
            before_a_clear=each.experiment != experiment,
        )
        for each in outcomes
    ]
    jobs = [job for each in outcomes for job in each.result.jobs]
    known = result.jobs_known and all(each.result.jobs_known for each in outcomes)
    return result.but(steps=steps + result.steps, jobs=jobs + result.jobs, jobs_known=known)
