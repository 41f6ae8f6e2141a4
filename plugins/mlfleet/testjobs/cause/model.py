"""What the plan asks of a test beyond its verdict, and the answers. Some are stored: add fields with defaults."""

from __future__ import annotations

from enum import StrEnum
from typing import Annotated, Literal

from pydantic import BaseModel, Field

from mlfleet.core.text import first_few
from mlfleet.testjobs.cause.difference import Difference, Standing

#: The names of a test's variants. One that puts back a single part of the last good run is named for that part,
#: such as "image". A search names each variant by its build's number.
LAST_GOOD, MAIN, BASE, NEW = "last good", "main", "base", "new"
_NAMED_PACKAGES = 8


class Cause(StrEnum):
    IMAGE = "image"
    SCRIPT = "script"
    VARIABLES = "variables"
    MACHINES = "machines"
    UNKNOWN = "unknown"


class Controls(BaseModel):
    """How tonight's test differs from its last good run."""

    kind: Literal["controls"] = "controls"
    #: A digest of that run's image, script and variables.
    build: str = ""
    differing: list[Cause] = []
    #: Why that run cannot be repeated.
    obstacle: str = ""
    #: Why the control may not be the very same as that run.
    doubt: str = ""
    #: Whether there is a variant ``MAIN``: the matrix without this run's overrides.
    has_main: bool = False
    #: Where the test's own part of a large history is, or "" if it is to read the whole summary.
    extract: str = ""


class Sides(BaseModel):
    """Compare the variants ``BASE`` and ``NEW``."""

    kind: Literal["sides"] = "sides"
    base: str
    new: str
    max_jobs: int


class Search(BaseModel):
    """Find the first bad one of these builds."""

    kind: Literal["search"] = "search"
    #: A variable's values or the images' tags, from good to bad.
    builds: list[str]
    #: The variable, or "" for a registry's images.
    over: str = ""
    max_jobs: int
    #: The builds whose image is not in its registry.
    missing: list[int] = []
    #: "" for pass and fail, and None to let the first jobs decide.
    metric: str | None = None
    #: The one type that all its jobs get, unless the variable chooses that.
    instance_type: str = ""
    # Only a search that starts from the history has the rest.
    #: What earlier jobs gave on either side of the fall. For pass and fail, 1 is a failure.
    good: list[float] = []
    bad: list[float] = []
    #: The pattern that the builds' tags fit.
    tags: str = ""
    fall: str = ""
    #: The owner of each test that fell between the same two images.
    fallen: dict[str, str] = {}


Inquiry = Annotated[Controls | Sides | Search, Field(discriminator="kind")]


class Diagnosis(BaseModel):
    """Why a test regressed or failed, or which nodes slowed a job of one that passed."""

    cause: Cause = Cause.UNKNOWN
    evidence: str = ""
    #: Those that differ from the last good run's, such as ``nccl 2.21 → 2.23``.
    packages: list[str] = []
    nodes: list[str] = []
    #: The run feeds no baseline, and the main branch or the machines give as bad a result without its changes.
    excused: bool = False
    #: The earlier run that found this, if the regression or the failure is a standing one.
    since: str = ""
    #: A digest of the last good and the first bad image, if they are of one repository. It keys a search's answer.
    fall: str = ""
    #: What that search found.
    culprit: str = ""

    @property
    def sentence(self) -> str:
        found = f", as found in {self.since}" * bool(self.since)
        parts = [
            "This run is not to blame." * self.excused,
            f"Cause: {self.cause}{found}.",
            self.evidence,
            packages_sentence(self.packages),
        ]
        return " ".join(filter(None, parts))


class Compared(BaseModel):
    """The answer to ``Sides``."""

    standing: Standing
    sentence: str
    differences: list[Difference]
    packages: list[str] = []

    @property
    def is_success(self) -> bool:
        return self.standing not in (Standing.WORSE, Standing.UNDECIDED)


class Blame(StrEnum):
    CULPRIT = "culprit"
    #: The builds just before the first bad one are broken, so it may be any of them.
    RANGE = "one of several"
    NOT_THE_IMAGE = "not the image"
    SLOPE = "a slope"
    UNDECIDED = "undecided"


class Found(BaseModel):
    """The answer to ``Search``."""

    answer: Blame
    sentence: str
    #: Set only for a culprit or a range.
    first_bad: str | None = None
    last_good: str | None = None
    #: The first bad build's image, by its digest where that is known.
    image: str | None = None
    #: How likely the answer is. If it is undecided, how likely the likeliest one is.
    confidence: float | None = None
    jobs: int
    metric: str = ""
    #: Each job's build, by its number, and its value.
    values: list[tuple[int, float]] = []
    broken: list[int] = []
    packages: list[str] = []

    @property
    def is_success(self) -> bool:
        return self.answer is not Blame.UNDECIDED


def packages_sentence(packages: list[str]) -> str:
    return f"Packages that differ: {first_few(packages, _NAMED_PACKAGES)}." if packages else ""
