"""What the tasks of a run tell each other through XCom. A run may span an upgrade, so new fields have defaults."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from datetime import datetime
from enum import StrEnum
from typing import Any, Self

from pydantic import BaseModel

from mlfleet.core.frozen import Frozen
from mlfleet.core.identity import fingerprint
from mlfleet.testjobs.cause import patches
from mlfleet.testjobs.cause.model import Compared, Diagnosis, Found, Inquiry, Search, Sides
from mlfleet.testjobs.history.rule import Comparison, MetricStatus
from mlfleet.testjobs.judge.metrics.sketch import Sketch
from mlfleet.testjobs.matrix.fields import Threshold


class Verdict(StrEnum):
    PASSED = "passed"
    TEST_FAILED = "test failed"
    REGRESSED = "regressed"
    INFRASTRUCTURE_FAILED = "infrastructure failed"
    NO_CAPACITY = "no capacity"
    STOPPED = "stopped"
    #: The test that it needs did not pass or left no model, so it ran no job.
    BLOCKED = "blocked"

    @property
    def is_about_the_test(self) -> bool:
        return self in (Verdict.PASSED, Verdict.TEST_FAILED, Verdict.REGRESSED)


class Expectation(BaseModel):
    """What the verdict and the report need to know of one test."""

    name: str
    #: The name that the cells of a test with axes share.
    family: str = ""
    #: A digest of each part that decides what the test measures. Its history is kept apart from other definitions'.
    definition: dict[str, str] = {}
    owner: str = ""
    tags: list[str] = []
    quarantine: bool = False
    retries: int = 0
    #: The job's place among those of its task, from 1.
    round: int = 1
    runs_on: str = "sagemaker"
    #: The name of the test whose model it gets.
    needs: str = ""
    #: On Slurm, the partition. For a test with an endpoint, this and ``image`` are the endpoint's.
    instance_type: str = ""
    instances: int = 1
    image: str = ""
    #: The image's digest, by which every job of the run names it. Empty if it could not be read.
    digest: str = ""
    #: The script's path, and a digest of its folder.
    script: str = ""
    #: Where that folder is kept, so that a later run's control can use it.
    code_uri: str = ""
    #: Its script is started by the runner. One that an earlier release planned is not, and has only its log.
    runner: bool = False
    #: The matrix's variables, and the values of the test's axes. One that holds a secret is all stars.
    variables: dict[str, str] = {}
    #: A digest of the job's request, by which a verdict tells this test's job from another's.
    request: str = ""
    thresholds: dict[str, Threshold] = {}
    junit: str | None = None
    #: The test's own folder in S3.
    folder: str = ""

    @property
    def junit_uri(self) -> str | None:
        """Where the script's report is kept."""
        return f"{self.folder}junit{f'-{self.round}' if self.round > 1 else ''}.xml" if self.junit else None

    @property
    def is_compared(self) -> bool:
        return any(threshold.better for threshold in self.thresholds.values())


class PlannedTest(BaseModel):
    """One test, as the plan hands it to its task."""

    test: Expectation
    #: The job's request, in its backend's own form.
    config: dict[str, Any]
    #: The bucket of the ticket pools, or None for a test that takes no ticket.
    bucket: str | None
    fallbacks: list[str]
    priority: int
    queue_timeout: int
    #: For each job, from when it is asked for.
    train_timeout: int
    #: The map index of the test that it needs.
    needs: int | None = None
    #: The request for its endpoint, whose fallback types are then in ``fallbacks``.
    endpoint: dict[str, Any] | None = None
    poll_interval: float = 30
    #: The key of each secret's Airflow Variable, by its name in the script's environment.
    secrets: dict[str, str] = {}
    #: What its task is to find out besides, or instead of, its verdict.
    inquiry: Inquiry | None = None
    #: Other builds of the test that an order may name, each as its changes to this one.
    variants: dict[str, dict[str, Any]] = {}

    @property
    def identity(self) -> str:
        """Changes when an edit makes the jobs so far worthless. A control does not matter to the verdict."""
        test = self.test.model_dump(mode="json", exclude_defaults=True)
        return fingerprint([test, self.variants] if isinstance(self.inquiry, Sides | Search) else test)

    def variant(self, name: str) -> PlannedTest:
        plain = self.model_dump(mode="json", exclude={"inquiry", "variants"})
        return PlannedTest.model_validate(patches.apply(plain, self.variants[name])) if name else self

    def asking(self, inquiry: Inquiry, variants: Mapping[str, PlannedTest]) -> PlannedTest:
        plain = self.model_dump(mode="json")
        changes = {name: patches.between(plain, each.model_dump(mode="json")) for name, each in variants.items()}
        return self.model_copy(update={"inquiry": inquiry, "variants": changes})


class RunSettings(BaseModel):
    """What the plan says of the run as a whole."""

    #: The run's own folder in S3.
    folder: str
    artifacts: str
    matrix: str = ""
    #: Its place in the history. A clear does not change it.
    started_at: datetime
    variables: dict[str, str] = {}
    prices: dict[str, float] = {}
    supersede: str | None = None
    #: Whether it feeds the baselines.
    record: bool = False
    #: It tests the files that ``mlfleet test --upload`` sent.
    uploaded: bool = False
    #: The plan has run before, so its tasks may have had other tests.
    planned_again: bool = False
    #: Whether a regression that an image caused starts a search for the build.
    bisects: bool = False


class Purpose(StrEnum):
    FIRST = "first run"
    RETRY = "retry"
    CONFIRM = "confirmation"
    CONTROL = "control"
    COMPARE = "comparison"
    SEARCH = "search"


class Order(Frozen):
    """One job that a test needs."""

    purpose: Purpose = Purpose.FIRST
    why: str = ""
    #: One of the planned test's variants, or "" for the test itself.
    variant: str = ""
    #: The Slurm nodes that it must have.
    nodes: tuple[str, ...] = ()
    #: The type that an earlier job had, so that their values compare. None leaves the choice to the test.
    instance_type: str | None = None
    #: The hosts of each earlier job, which this one stays off if it can: one of them may be slow.
    avoid: tuple[tuple[str, ...], ...] = ()
    #: How many jobs for the same order have been lost to infrastructure or capacity.
    relaunches: int = 0

    @property
    def is_for_the_verdict(self) -> bool:
        return self.purpose in (Purpose.FIRST, Purpose.RETRY, Purpose.CONFIRM)

    @property
    def title(self) -> str:
        return f"{self.purpose}, relaunched" if self.relaunches else str(self.purpose)


class JobSummary(BaseModel):
    """One job as its backend knows it. A fallback to another instance type adds another."""

    job_name: str
    status: str
    failure_reason: str | None = None
    instance_type: str | None = None
    instances: int | None = None
    #: The machines' names, where they mean something after the job.
    hosts: list[str] = []
    #: Of all its instances together. None while it is not known.
    billable_seconds: float | None = 0
    created_at: datetime | None = None
    started_at: datetime | None = None
    ended_at: datetime | None = None
    #: Where its backend finds what it wrote.
    output_uri: str | None = None
    #: Where its model is, if it saved one.
    model_uri: str | None = None
    #: It is the endpoint that was up for the job after it.
    is_endpoint: bool = False
    #: Addresses for a browser, by their titles.
    links: dict[str, str] = {}


class JobEnding(BaseModel):
    """How one order ended, as its backend reads that."""

    #: In the order that they ran. Only the last is judged.
    jobs: list[JobSummary] = []
    #: None if the last job ran to its end.
    failure: Verdict | None = None
    message: str = ""
    #: The failure is of a kind that passes, such as a stockout or a lost host.
    may_relaunch: bool = False
    #: Metrics that the backend measured itself, in seconds.
    measured: dict[str, float] = {}
    #: Of an endpoint that never served.
    log_tail: list[str] = []
    queued_at: datetime | None = None
    queue_seconds: float | None = None


class JUnitCase(BaseModel):
    """One case of a script's JUnit report."""

    name: str
    classname: str = ""
    #: passed, failure, error or skipped.
    status: str = "passed"
    message: str = ""
    seconds: float = 0

    @property
    def failed(self) -> bool:
        return self.status in ("failure", "error")


class MetricReading(BaseModel):
    """One metric against its threshold."""

    name: str
    value: float | None = None
    #: Whose value it is, if several ranks gave one.
    rank: str = ""
    #: For a value that breaks a limit, what its owner may have meant to write.
    advice: str = ""
    min: float | None = None
    max: float | None = None
    #: Why there is no value, although the log names the metric.
    unreadable: str | None = None
    #: Empty if none was printed, and None if that is not known.
    unit: str | None = None
    #: The step of the last printed digit, or 0 if that is not known.
    resolution: float = 0
    sketch: Sketch | None = None
    #: Against earlier runs.
    comparison: Comparison | None = None

    @property
    def is_bad(self) -> bool:
        return bool(self.problem or (self.comparison and self.comparison.status is MetricStatus.REGRESSED))

    @property
    def problem(self) -> str | None:
        if self.value is None:
            return self.unreadable or f"the job reported no number for {self.name}"
        said = f"{self.name} is {self.value:.15g}{self.rank and f' on {self.rank}'}"
        advice = self.advice and f"; {self.advice}"
        if self.min is not None and self.value < self.min:
            return f"{said}, below {self.min:.15g}{advice}"
        if self.max is not None and self.value > self.max:
            return f"{said}, above {self.max:.15g}{advice}"
        return None


class StepSummary(BaseModel):
    """One order and what came of it, for the report."""

    title: str
    why: str = ""
    verdict: Verdict
    job_names: list[str] = []
    before_a_clear: bool = False


class Result(BaseModel):
    """A verdict and what it rests on: of one job, or of a whole test, whose task returns it as JSON."""

    test: Expectation
    verdict: Verdict
    reason: str
    #: The run was marked or broke before the test could end. That fails the run even in quarantine: a run that
    #: is marked failed would otherwise end green.
    interrupted: bool = False
    #: Its last job ran to its end.
    completed: bool = False
    #: A device failed under it, so another job may well succeed.
    host_broke: bool = False
    #: From the runner's records: where it ran, the first host's Python packages by name, and the GPUs' driver.
    hosts: list[str] = []
    packages: dict[str, str] = {}
    driver: str = ""
    readings: list[MetricReading] = []
    jobs: list[JobSummary] = []
    #: False if it may have had jobs that could not be looked up.
    jobs_known: bool = True
    queued_at: datetime | None = None
    #: Of its last try for a ticket, whether or not it got one. None if it is not known.
    queue_seconds: float | None = None
    case_count: int = 0
    failed_case_count: int = 0
    skipped_case_count: int = 0
    failed_cases: list[JUnitCase] = []
    junit_uri: str | None = None
    #: Of the job that the verdict rests on.
    model_uri: str | None = None
    #: Of a test that did not pass.
    log_tail: list[str] = []
    #: Addresses for a browser, by their titles.
    links: dict[str, str] = {}
    # Only a whole test has the rest.
    steps: list[StepSummary] = []
    passed_on_retry: bool = False
    #: The earlier run whose pass this is, for a test that was not run again.
    passed_in: str = ""
    notes: list[str] = []
    #: How many of its recent runs passed at the first try, and how many were judged.
    pass_rate: tuple[int, int] | None = None
    cost: float | None = None
    diagnosis: Diagnosis | None = None
    #: Of a comparison or a search. Its verdict says only that it came to an end.
    answer: Compared | Found | None = None

    def but(self, **changes: Any) -> Self:
        return self.model_validate(dict(self) | changes)

    @property
    def fails_the_run(self) -> bool:
        return self.interrupted or (self.verdict is not Verdict.PASSED and not self.test.quarantine)

    @property
    def instance_hours(self) -> float | None:
        seconds = total(job.billable_seconds for job in self.jobs)
        return seconds / 3600 if seconds is not None and self.jobs_known else None

    @property
    def nodes(self) -> list[str]:
        """Where its last job ran, on a backend whose machines keep their names."""
        return self.jobs[-1].hosts if self.jobs else []

    @property
    def instance_type(self) -> str:
        """The type that it or its endpoint really ran on, which may be a fallback."""
        judged = [job for job in self.jobs if job.is_endpoint] or self.jobs
        return (judged and judged[-1].instance_type) or self.test.instance_type


class Outcome(BaseModel):
    """One order's job, judged. It is stored in users' buckets: add fields with defaults, and change none."""

    #: Its place among all the jobs of its task, from 0.
    number: int = 0
    #: When the experiment that asked for it began.
    experiment: datetime | None = None
    order: Order = Order()
    result: Result
    may_relaunch: bool = False
    #: It was cut short by a mark or an edit, so it is billed and has no say in the verdict.
    void: bool = False


def total(amounts: Iterable[float | None]) -> float | None:
    """Return the sum, or None if any part is not known."""
    parts = list(amounts)
    return None if None in parts else sum(filter(None, parts))
