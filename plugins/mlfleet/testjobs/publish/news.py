"""Decide what an owner has yet to hear about a run, and put it into words. Everything here is pure."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from enum import StrEnum
from typing import Literal

from pydantic import AwareDatetime, BaseModel

from mlfleet.core.text import first_few
from mlfleet.testjobs.cause.model import Blame, packages_sentence
from mlfleet.testjobs.history.records import Culprit

_LISTED_TESTS = 15
_LONGEST_REASON = 400
#: A reason quotes the job's output, and chat services take these for a mention or a disguised link.
_MARKUP = re.compile(r"<(?=[!@#]|\w+:)|(?<!\w)@(?=\w)|@(?=everyone|here|channel)|\](?=\()")


class Condition(StrEnum):
    """A test's new condition, in the order of a message."""

    REGRESSED = "regressed"
    #: Told, and never stored: the test is still regressed.
    WORSE = "regressed further"
    FAILING = "newly failing"
    NO_VERDICT = "without a verdict"
    RECOVERED = "recovered"


_BY_VERDICT = {
    "passed": Condition.RECOVERED,
    "test failed": Condition.FAILING,
    "regressed": Condition.REGRESSED,
    "infrastructure failed": Condition.NO_VERDICT,
    "no capacity": Condition.NO_VERDICT,
    "blocked": Condition.NO_VERDICT,
}


class Judged(BaseModel):
    """One test of the report's result."""

    name: str
    owner: str
    quarantine: bool
    verdict: str
    reason: str
    #: How far from its baseline each regressed metric was last confirmed to be.
    regressions: dict[str, float] = {}
    #: The next are the fields of its ``Diagnosis``.
    cause: str | None = None
    evidence: str = ""
    packages: list[str] = []
    culprit: str = ""
    since: str = ""
    fall: str = ""
    instance_hours: float | None = None

    @property
    def explanation(self) -> str:
        cause = [f"Cause: {self.cause}.", self.evidence[:_LONGEST_REASON], packages_sentence(self.packages)]
        parts = [self.reason[:_LONGEST_REASON].rstrip(".") + ".", *cause, self.culprit]
        return " ".join(parts) if self.evidence else self.reason[:_LONGEST_REASON]


class Heard(BaseModel):
    condition: Condition
    #: When the run that last showed it was triggered.
    at: AwareDatetime
    #: The largest loss of each metric that a message has named. None in a file of the first release.
    regressions: dict[str, float] | None = None
    matrix: str = ""


class Told(BaseModel):
    """What one destination believes of each test. One that it has not heard of is taken to be passing."""

    format: Literal[1] = 1
    tests: dict[str, Heard] = {}
    #: The answers of searches, by their digests.
    culprits: list[str] = []


@dataclass(frozen=True)
class Message:
    title: str
    body: str
    #: Apprise's word, which picks a colour or a pager's severity.
    severity: str


def compare(
    told: Told, tests: Iterable[Judged], at: AwareDatetime, matrix: str = ""
) -> tuple[list[tuple[Condition, Judged]], Told]:
    """Return the changes in a run that was triggered ``at``, and what will have been told once they are sent."""
    changes, heard = [], dict(told.tests)
    for test in tests:
        # Matrices that share their artifacts may each have a test of this name.
        taken = test.name in heard and heard[test.name].matrix not in ("", matrix)
        key = f"{test.name} of {matrix}" if taken else test.name
        now, last = _BY_VERDICT.get(test.verdict), heard.get(key)
        # An old run that is cleared has nothing to say about the present.
        if now is None or test.quarantine or (last and last.at > at):
            continue
        before = last.condition if last else Condition.RECOVERED
        if now is Condition.NO_VERDICT and before is not Condition.RECOVERED:
            now = before  # A night with no machine neither mends a failing test nor makes its next failure new.
        known = last.regressions if last and last.regressions is not None and now is before else test.regressions
        worse = {name: loss for name, loss in test.regressions.items() if loss > known.get(name, 0)}
        heard[key] = Heard(condition=now, at=at, regressions=known | worse, matrix=matrix)
        if now is not before or worse:
            changes.append((Condition.WORSE if worse else now, test))
    return sorted(changes, key=lambda each: list(Condition).index(each[0])), Told(tests=heard)


def compose(owner: str, changes: Sequence[tuple[Condition, Judged]], run: str, link: str, room: int) -> Message:
    """List as many of the changes as leave the link within ``room`` characters."""
    counts = Counter(change for change, _ in changes)
    what = ", ".join(f"{count} {change}" for change, count in counts.items())
    if len(changes) == 1:
        what = f"{changes[0][1].name} {changes[0][0]}"
    lines = [
        _inert(f"{test.name}: {change}" + f": {test.explanation}" * (change is not Condition.RECOVERED))
        for change, test in changes[:_LISTED_TESTS]
    ]
    while True:
        more = [f"and {len(changes) - len(lines)} more"] * (len(changes) > len(lines) > 0)
        body = "\n".join([*lines, *more, "", _inert(f"Run: {run}"), f"Report: {link}"]).strip()
        if len(body) <= room or not lines:
            break
        lines.pop()
    red = counts.keys() & {Condition.REGRESSED, Condition.WORSE, Condition.FAILING}
    return Message(
        title=_inert(f"Training tests of {owner}: {what}"),
        body=body,
        severity="failure" if red else "warning" if Condition.NO_VERDICT in counts else "success",
    )


def compose_culprit(owner: str, tests: Sequence[str], culprit: Culprit, link: str, room: int) -> Message:
    found, end = culprit.found, f"\n\nRun: {_inert(f'{culprit.dag_id} {culprit.run_id}')}\nReport: {link}"
    what = f"{found.first_bad} did it" if found.answer is Blame.CULPRIT else f"the search's answer is: {found.answer}"
    said = _inert(f"{first_few(tests, _LISTED_TESTS)}: {culprit.sentence}")
    return Message(_inert(f"Training tests of {owner}: {what}"), said[: max(room - len(end), 0)] + end, "info")


def _inert(text: str) -> str:
    return _MARKUP.sub("\\g<0>\N{ZERO WIDTH SPACE}", " ".join(text.split()))
