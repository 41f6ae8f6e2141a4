"""The history in S3.

The records are the truth, and each run writes only its own. Beside them lies a summary of every series, so that a
reader fetches only the records that the summary has not taken in. Runs may overwrite each other's summary: the next
reader finds what is missing from it in the listing.
"""

from __future__ import annotations

import json
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import datetime
from typing import Literal

from pydantic import BaseModel, ValidationError

from mlfleet.core.aws.account import Aws
from mlfleet.core.aws.s3 import S3Address
from mlfleet.core.clients.pacing import in_batches
from mlfleet.core.errors import WrongRequest
from mlfleet.core.grouping import grouped
from mlfleet.testjobs import s3
from mlfleet.testjobs.history.noise import FEWEST_VALUES
from mlfleet.testjobs.history.records import Culprit, MetricRecord, ResultRecord, RunRecord, SeriesKey
from mlfleet.testjobs.history.rule import MetricStatus
from mlfleet.testjobs.history.series import Series, points_of

#: With no summary, the series are rebuilt from this many of the newest records.
MAX_LISTED = 500
#: Above what the largest matrix writes: 500 tests, each with 40 metrics and 100 long variables.
_MAX_RECORD_BYTES = 256 << 20
CALLS_AT_ONCE = 10
_MAX_CULPRITS = 10_000


@dataclass(frozen=True)
class ListedRecord:
    uri: str
    #: It changes when a cleared report writes the record again.
    etag: str
    size: int = 0

    @property
    def file_name(self) -> str:
        return self.uri.rpartition("/")[2]


class Summary(BaseModel):
    format: Literal[1] = 1
    #: The ETag of each listed record that has been taken in, by its file name.
    taken_in: dict[str, str]
    #: Why each of those that were skipped was skipped.
    skipped: dict[str, str] = {}
    series: list[Series] = []
    packages: dict[str, dict[str, str]] = {}


@dataclass
class Past:
    """Every series, as of one reading."""

    series: dict[SeriesKey, Series] = field(default_factory=dict)
    #: A line for each file that was skipped.
    skipped: list[str] = field(default_factory=list)
    #: Why the history could not be read at all. Then there are no series, and that says nothing.
    unreadable: str | None = None
    #: The package lists of each series' last good runs, by their points' ``packages``.
    packages: dict[str, dict[str, str]] = field(default_factory=dict)

    def series_of(self, key: SeriesKey) -> Series:
        """Return the series of a test's definition. History that has none belongs to the first definition to run."""
        return self.series.get(key) or self.series.get(key._replace(definition=())) or Series()

    def of_test(self, name: str) -> list[Series]:
        """Return the test's series, the one that ran last at the end."""
        found = [series for key, series in self.series.items() if key.name == name and series.runs]
        return sorted(found, key=lambda series: series.runs[-1].started_at)


class History:
    """The history under one matrix's ``artifacts``. A failed read raises.

    :param extract: read from this file of ``write_extracts`` in place of the summary. Only its test's series are
        then whole.
    """

    def __init__(self, aws: Aws, artifacts: str, extract: str = "") -> None:
        self._aws = aws
        self._folder = s3.join(artifacts, "history")
        self._summary_uri = extract or s3.join(self._folder, "summary-1.json")
        self._summary: Summary | None = None
        self._summary_problem: str | None = None

    async def read(self) -> Past:
        """Return every series. With a summary that is up to date, this is two requests."""
        summary = self._summary or await self._read_summary()
        listed = await self.list_records(MAX_LISTED)
        etags = {each.file_name: each.etag for each in listed}
        # A full listing ends before the oldest records, and says nothing of those.
        oldest = max(etags) if len(listed) == MAX_LISTED else None
        known = {*summary.taken_in, *(point.file_name for each in summary.series for point in each.points)}
        deleted = {name for name in known if name not in etags and (oldest is None or name < oldest)}
        # Runs that were pruned from the summary may be needed in place of the deleted ones.
        new = [each for each in listed if deleted or summary.taken_in.get(each.file_name) != each.etag]
        dropped = deleted | {each.file_name for each in new}
        skipped = {name: why for name, why in summary.skipped.items() if name in etags and name not in dropped}
        series = {
            each.key: Series.model_construct(points=[point for point in each.points if point.file_name not in dropped])
            for each in summary.series
        }
        packages = dict(summary.packages)
        async for each, record in in_batches(self.read_record, new, CALLS_AT_ONCE):
            if isinstance(record, str):
                skipped[each.file_name] = f"{record}, and was skipped"
                continue
            packages |= record.packages
            for point in points_of(record, each.file_name):
                series.setdefault(point.series, Series()).points.append(point)
        series = {key: one for key, one in series.items() if one.points}
        _inherit(series)
        for one in series.values() if new else ():
            one.points.sort(key=lambda point: (point.started_at, point.file_name))
            one.prune()
        packages = _needed(packages, series.values())
        self._summary = Summary(taken_in=etags, skipped=skipped, series=list(series.values()), packages=packages)
        return Past(series, [*filter(None, [self._summary_problem]), *skipped.values()], packages=packages)

    async def write(self, record: RunRecord) -> None:
        """Store a run's record, in place of the one that an earlier try of its report left, unless that is unusable."""
        uri = s3.join(self._runs_folder(record.recorded), record.file_name)
        size = await s3.size(self._aws, uri)
        if size is not None and isinstance(unusable := await self.read_record(ListedRecord(uri, "", size)), str):
            raise WrongRequest(unusable)
        # One line, which is what Athena's JSON reader needs.
        await s3.put(self._aws, uri, record.model_dump_json().encode() + b"\n", "application/json")

    async def summarise(self) -> None:
        """Store the summary, for the next reader."""
        await self.read()
        if self._summary and not self._summary_problem:
            await self._store(self._summary_uri, self._summary)

    async def write_extracts(self, uris: Mapping[str, str]) -> None:
        """After ``read``, store a summary of one test's series at each of these addresses, by the test's name."""
        assert self._summary
        whole, by_test = self._summary, grouped((each.key.name, each) for each in self._summary.series)

        async def write(name: str) -> None:
            own = by_test[name]
            extract = whole.model_copy(update={"series": own, "packages": _needed(whole.packages, own)})
            await self._store(uris[name], extract)

        async for _ in in_batches(write, list(uris), CALLS_AT_ONCE):
            pass

    async def accept(self, name: str, series: list[Series], now: datetime) -> RunRecord:
        """Make the present level of each metric of these series its baseline."""
        if not (tests := [test for test in map(_acceptance, series) if test.metrics]):
            raise WrongRequest(f"{name} has no baseline to move: no metric has {FEWEST_VALUES} values yet")
        record = RunRecord(kind="acceptance", run_id=f"accept {name}", started_at=now, tests=tests)
        await self.write(record)
        await self.summarise()
        return record

    async def write_culprit(self, fall: str, culprit: Culprit) -> None:
        await s3.put(self._aws, self._culprit_uri(fall), culprit.model_dump_json().encode(), "application/json")

    async def culprit(self, fall: str) -> Culprit | None:
        """Return what a search between two images found, if one has. A file that cannot be read counts as none."""
        stored = await self._aws.call("s3", "GetObject", s3.address(self._culprit_uri(fall)), excused="NoSuchKey")
        with suppress(ValidationError):
            return Culprit.model_validate_json(stored["Body"]) if stored else None
        return None

    async def list_culprits(self) -> dict[str, str]:
        """Return the ETag of each search's answer, by its fall."""
        listed = await s3.listing(self._aws, s3.join(self._folder, "culprits", ""), _MAX_CULPRITS)
        return {each["Key"].rpartition("/")[2].removesuffix(".json"): each["ETag"] for each in listed}

    async def list_records(self, limit: int, *, recorded: bool = True) -> list[ListedRecord]:
        """Return the newest records, the newest first. ``recorded=False`` is for the runs that feed no baseline."""
        bucket = S3Address.parse(self._folder).bucket
        listed = await s3.listing(self._aws, self._runs_folder(recorded), limit)
        return [ListedRecord(f"s3://{bucket}/{each['Key']}", each["ETag"], each["Size"]) for each in listed]

    async def read_record(self, listed: ListedRecord) -> RunRecord | str:
        """Return the record, or else a sentence that names the file and says why it is unusable."""
        if listed.size > _MAX_RECORD_BYTES:
            return f"{listed.uri} is larger than the limit of {_MAX_RECORD_BYTES >> 20} MiB"
        content = await s3.get(self._aws, listed.uri)
        try:
            return RunRecord.model_validate_json(content)
        except ValidationError:
            with suppress(ValueError, TypeError, KeyError, RecursionError):
                if (version := json.loads(content)["format"]) > 1:
                    return f"{listed.uri} has format {version}, from a newer mlfleet"
            return f"{listed.uri} is damaged"

    def _culprit_uri(self, fall: str) -> str:
        return s3.join(self._folder, "culprits", f"{fall}.json")

    def _runs_folder(self, recorded: bool) -> str:
        # Apart, so that a busy day of pull requests cannot push the nightly runs out of the listing.
        return s3.join(self._folder, "runs" if recorded else "unrecorded", "")

    async def _store(self, uri: str, summary: Summary) -> None:
        await s3.put(self._aws, uri, summary.model_dump_json(exclude_defaults=True).encode(), "application/json")

    async def _read_summary(self) -> Summary:
        if stored := await self._aws.call("s3", "GetObject", s3.address(self._summary_uri), excused="NoSuchKey"):
            with suppress(ValidationError):
                summary = Summary.model_validate_json(stored["Body"])
                if all(series.points for series in summary.series):
                    return summary
            self._summary_problem = f"{self._summary_uri} is damaged, and was skipped; delete it, and it is made again"
        return Summary(taken_in={})


def _needed(packages: Mapping[str, dict[str, str]], series: Iterable[Series]) -> dict[str, dict[str, str]]:
    """Keep the package lists of each series' last good runs."""
    keys = (point.packages for one in series for point in one.last_passes)
    return {key: packages[key] for key in keys if key in packages}


def _inherit(series: dict[SeriesKey, Series]) -> None:
    """Move the runs that were recorded with no definition into the first series of their test that has one."""
    for old in [key for key in series if not key.definition]:
        if heirs := [one for key, one in series.items() if key.definition and key._replace(definition=()) == old]:
            heir = min(heirs, key=lambda one: min(point.started_at for point in one.points))
            named = {"definition": heir.points[0].definition}
            heir.points += [point.model_copy(update=named) for point in series.pop(old).points]


def _acceptance(series: Series) -> ResultRecord:
    test = ResultRecord(**series.points[-1].model_dump(include={"family", *SeriesKey._fields}))
    for name in series.metric_names:
        trend = series.trend(name, series.how_read(name))
        if len(trend.good) >= FEWEST_VALUES and (level := trend.level) is not None:
            how_read = series.measured(name, series.how_read(name))[-1][1].how_read
            moved = {"value": level, "values": trend.moved_to(level), "status": MetricStatus.ACCEPTED}
            test.metrics.append(MetricRecord.model_validate({"name": name, "how_read": how_read} | moved))
    return test
