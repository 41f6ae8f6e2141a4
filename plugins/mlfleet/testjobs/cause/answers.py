"""The end of a comparison's or a search's run: its answers, its report, and what the history keeps of it."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from mlfleet.core.aws.account import Aws
from mlfleet.core.identity import Owner
from mlfleet.testjobs import s3
from mlfleet.testjobs.cause.difference import Standing
from mlfleet.testjobs.cause.model import Blame, Compared, Found, Search, Sides
from mlfleet.testjobs.history.records import Culprit, RunRecord
from mlfleet.testjobs.history.store import History, Past
from mlfleet.testjobs.model import Result
from mlfleet.testjobs.publish import answer_page, report
from mlfleet.testjobs.publish.answer_page import Answered
from mlfleet.testjobs.publish.document import Report
from mlfleet.testjobs.run.conclusion import plan_of, store_page, with_bill
from mlfleet.testjobs.run.results import TRAIN, gather_results, sibling


@dataclass(kw_only=True)
class Answers(Report):
    asked: list[Answered]

    @property
    def failure(self) -> str:
        return str(self.as_json()["summary"])

    def as_json(self) -> dict[str, Any]:
        tests = [_brief(result, answer) for _, result, answer in self.asked]
        said = [f"{test['name']}: {test['verdict']}" for test in tests]
        inquiry, first, found = self.asked[0]
        given = {
            "html_uri": self.html_uri,
            "passed": not any(test["fails_the_run"] for test in tests),
            "summary": ", ".join(said) if len(said) > 1 else f"{first.test.name}: {found.sentence}",
            "cost": report.Spending.of(self.results).cost,
            "jobs": sum(test["jobs"] for test in tests),
            "tests": tests,
        }
        if isinstance(inquiry, Sides):
            worse = any(test["verdict"] == Standing.WORSE for test in tests)
            return given | {"answer": "worse" if worse else "no worse" if given["passed"] else "undecided"}
        assert isinstance(found, Found)
        builds = {"builds": inquiry.builds, "broken": [inquiry.builds[build] for build in found.broken]}
        values = {"values": [[inquiry.builds[build], value] for build, value in found.values]}
        return (
            given | found.model_dump(mode="json") | builds | values | {"fall": inquiry.fall, "fallen": inquiry.fallen}
        )


async def write_answers(aws: Aws, run: Owner, base_url: str) -> Answers:
    planned, settings = await plan_of(run)
    # With no history to go by, no verdict is compared again.
    gathered = await gather_results(aws, run, [each.test for each in planned], settings, Past(unreadable="not read"))
    results = [
        await with_bill(aws, result, settings, sibling(run, TRAIN, index), base_url)
        for index, result in enumerate(gathered)
    ]
    asked = [
        (each.inquiry, result, result.answer or _unanswered(each.inquiry, result))
        for each, result in zip(planned, results, strict=True)
        if isinstance(each.inquiry, Sides | Search)
    ]
    answers = Answers(settings, results, s3.join(settings.folder, "report.html"), asked=asked)
    await store_page(aws, answers, answer_page.render(run, settings, asked, report.Spending.of(results)))
    history = History(aws, settings.artifacts)
    # Among the runs that feed no baseline, so that the Tests view counts what it cost.
    await history.write(RunRecord.of(run, settings, results, answers.html_uri))
    for inquiry, result, _ in asked:
        if isinstance(inquiry, Search) and inquiry.fall and isinstance(found := result.answer, Found):
            earlier = await history.culprit(inquiry.fall)
            if found.is_success or not (earlier and earlier.found.is_success):
                where = run.model_dump(include={"dag_id", "run_id"})
                await history.write_culprit(inquiry.fall, Culprit(test=result.test.name, found=found, **where))
    return answers


def _unanswered(inquiry: Sides | Search, result: Result) -> Compared | Found:
    """Stand in for the answer of a test that was stopped or blocked, or whose task broke."""
    said = f"{result.verdict.capitalize()}: {result.reason}"
    if isinstance(inquiry, Sides):
        return Compared(standing=Standing.UNDECIDED, sentence=said, differences=[])
    return Found(answer=Blame.UNDECIDED, sentence=said, jobs=len(result.steps))


def _brief(result: Result, answer: Compared | Found) -> dict[str, Any]:
    brief = {"name": result.test.name, "jobs": len(result.steps), "cost": result.cost}
    brief |= {"sentence": answer.sentence, "packages": answer.packages, "fails_the_run": not answer.is_success}
    if isinstance(answer, Compared):
        metrics = {each.name: each.model_dump(mode="json", exclude={"name"}) for each in answer.differences}
        return brief | {"verdict": str(answer.standing), "metrics": metrics}
    return brief | {"verdict": str(answer.answer)}
