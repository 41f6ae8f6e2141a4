"""The record that each run leaves. It is stored in users' buckets: add fields with defaults, and change none."""

from __future__ import annotations

from collections.abc import Sequence
from datetime import UTC
from typing import Annotated, Any, Literal, NamedTuple, Self

from pydantic import AfterValidator, AwareDatetime, BaseModel

from mlfleet.core import secrets
from mlfleet.core.identity import Owner, fingerprint, home_of
from mlfleet.testjobs.cause.model import Diagnosis, Found
from mlfleet.testjobs.history.rule import Finding
from mlfleet.testjobs.judge.metrics.sketch import Sketch
from mlfleet.testjobs.model import Expectation, Result, RunSettings, Verdict

_REASON_LENGTH = 300
#: In the year 2286. S3 lists keys upwards, so counting down to it puts the newest record first.
_END_OF_TIME = 10**13 - 1


class SeriesKey(NamedTuple):
    """Values are compared only within one series."""

    name: str
    runs_on: str
    instance_type: str
    instances: int
    #: The test's ``definition``, in order. Empty for a record of the first release, which kept none.
    definition: tuple[tuple[str, str], ...] = ()

    @classmethod
    def of(cls, result: Result) -> Self:
        return cls.planned(result.test)._replace(instance_type=result.instance_type)

    @classmethod
    def planned(cls, test: Expectation) -> Self:
        return cls(test.name, test.runs_on, test.instance_type, test.instances, tuple(sorted(test.definition.items())))

    @property
    def machines(self) -> str:
        return f"{self.instances} \N{MULTIPLICATION SIGN} {self.instance_type or self.runs_on}"


class MetricRecord(Finding):
    name: str
    #: These two are None in a record of the first release.
    how_read: dict[str, Any] | None = None
    unit: str | None = None
    sketch: Sketch | None = None


class ResultRecord(BaseModel):
    """One test in one run."""

    name: str
    #: The name that the cells of a test with axes share.
    family: str = ""
    definition: dict[str, str] = {}
    owner: str = ""
    runs_on: str = "sagemaker"
    instance_type: str = ""
    instances: int = 1
    #: None in the record of an acceptance.
    verdict: Verdict | None = None
    reason: str = ""
    quarantine: bool = False
    passed_on_retry: bool = False
    image: str = ""
    digest: str = ""
    script: str = ""
    code_uri: str = ""
    #: A key of the run's ``packages``.
    packages: str = ""
    driver: str = ""
    hosts: list[str] = []
    diagnosis: Diagnosis | None = None
    #: Earlier releases stored secret variables as they were, and a note on what has changed would quote them.
    variables: Annotated[dict[str, str], AfterValidator(secrets.shown)] = {}
    metrics: list[MetricRecord] = []
    instance_hours: float | None = None
    cost: float | None = None

    @classmethod
    def about(cls, test: Expectation, **more: Any) -> Self:
        return cls(**test.model_dump(include=set(cls.model_fields)) | more)

    @classmethod
    def of(cls, result: Result) -> Self:
        metrics = [
            MetricRecord(
                name=reading.name,
                how_read=result.test.thresholds[reading.name].how_read,
                unit=reading.unit,
                sketch=reading.sketch,
                **reading.comparison.model_dump() if reading.comparison else {"value": reading.value},
            )
            for reading in result.readings
            if reading.value is not None
        ]
        return cls.about(
            result.test,
            instance_type=result.instance_type,
            verdict=result.verdict,
            reason=result.reason[:_REASON_LENGTH],
            passed_on_retry=result.passed_on_retry,
            metrics=metrics,
            packages=fingerprint(result.packages) if result.packages else "",
            driver=result.driver,
            hosts=result.hosts,
            diagnosis=result.diagnosis,
            instance_hours=result.instance_hours,
            cost=result.cost,
        )

    @property
    def series(self) -> SeriesKey:
        definition = tuple(sorted(self.definition.items()))
        return SeriesKey(self.name, self.runs_on, self.instance_type, self.instances, definition)


class RunRecord(BaseModel):
    format: Literal[1] = 1
    kind: Literal["run", "acceptance"] = "run"
    deployment: str = ""
    installation: str = ""
    dag_id: str = ""
    run_id: str
    started_at: AwareDatetime
    matrix: str = ""
    #: Whether it feeds the baselines.
    recorded: bool = True
    #: Made up, for the sandbox.
    simulated: bool = False
    report_uri: str | None = None
    tests: list[ResultRecord]
    #: Each list of installed packages once, since many tests share an image.
    packages: dict[str, dict[str, str]] = {}

    @classmethod
    def of(cls, run: Owner, settings: RunSettings, results: Sequence[Result], report_uri: str) -> Self:
        return cls(
            **run.model_dump(include={"deployment", "installation", "dag_id", "run_id"}),
            started_at=settings.started_at,
            matrix=settings.matrix,
            recorded=settings.record,
            report_uri=report_uri,
            tests=[ResultRecord.of(result) for result in results],
            packages={fingerprint(each.packages): each.packages for each in results if each.packages},
        )

    @property
    def file_name(self) -> str:
        """The same for every try of one run's report, and different for every other run."""
        countdown = _END_OF_TIME - round(self.started_at.timestamp() * 1000)
        run = fingerprint([home_of(self.deployment, self.installation), self.dag_id, self.run_id], 12)
        return f"{countdown:013}-{self.started_at.astimezone(UTC):%Y%m%dT%H%M%SZ}-{run}.json"


class Culprit(BaseModel):
    """What a search between a last good and a first bad image found."""

    format: Literal[1] = 1
    #: The test that was searched with, and the search's run.
    test: str
    dag_id: str
    run_id: str
    found: Found

    @property
    def sentence(self) -> str:
        return f"Search with {self.test}: {self.found.sentence}"
