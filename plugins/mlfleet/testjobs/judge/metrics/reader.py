"""Read a job's metrics from what its ranks printed and wrote, in one pass."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

from mlfleet.core.grouping import grouped
from mlfleet.testjobs.judge.metrics import units
from mlfleet.testjobs.judge.metrics.by_name import NameSearch
from mlfleet.testjobs.judge.metrics.by_regex import BoundedRegex, RegexSearch
from mlfleet.testjobs.judge.metrics.from_file import measure_file
from mlfleet.testjobs.judge.metrics.nearest import SeenNames
from mlfleet.testjobs.judge.metrics.printed import MAX_RANKS, Page, visible_lines, without_codes
from mlfleet.testjobs.judge.metrics.series import Measurement
from mlfleet.testjobs.judge.metrics.stopped import RecentLines
from mlfleet.testjobs.judge.metrics.tasks import LeadingNumbers
from mlfleet.testjobs.matrix.fields import Threshold
from mlfleet.testjobs.matrix.units import same

REGEX_SECONDS = 10.0
_PAGE_LINES = 5000
_QUOTED_LENGTH = 140
#: How mpirun, PyTorch, torchrun's --tee and scripts themselves start the lines of processes that share one log.
_RANK_TAG = re.compile(r"\[(?:\d+,(?:mpirank:)?|(default))(\d+)[],]|(?:\[?(?i:rank)[ =]?|\[GPU ?)(\d+)\b")
#: After a logger's prefix, only where "rank" cannot be the name of a number.
_LATER_RANK_TAG = re.compile(r"(?i)[\[(]rank[ =:]{0,2}(\d+)[\])/]|\brank (\d+)[:/]|\bon rank (\d+)")
#: This is a process once one has been numbered 0. The rank of a matrix or of a search's result never is.
_RANK_FIELD = re.compile(r"(?i)(?<![\w/@.-])rank[\"']?(?: ?=|:) ?(\d+)\b(?!\.\d)")


@dataclass
class _Rank:
    searches: dict[str, NameSearch | RegexSearch]
    leading: LeadingNumbers
    recent: RecentLines


class MetricReader:
    """Give it each rank's lines and the results files, then ask for ``measurements``.

    :param seconds: about how long the users' regexes may take together.
    :param hide: returns a text without the job's secrets. Reasons quote the log.
    """

    def __init__(
        self, thresholds: Mapping[str, Threshold], seconds: float | None = None, hide: Callable[[str], str] = str
    ) -> None:
        self._thresholds = thresholds
        self._hide = hide
        self._in_log = {name: each for name, each in thresholds.items() if not each.file}
        patterns = {name: each.regex for name, each in thresholds.items() if each.regex}
        allowed = REGEX_SECONDS if seconds is None else min(REGEX_SECONDS, max(seconds, 0.1) / max(len(patterns), 1))
        self._regexes = {name: BoundedRegex(pattern, allowed) for name, pattern in patterns.items()}
        self._ranks: dict[tuple[str, str], _Rank] = {}
        self._missing = self._in_log.keys() - patterns.keys()
        self._names = SeenNames()
        self._has_rank_fields = False
        self._from_files: dict[str, list[tuple[str, Measurement]]] = {}

    @property
    def reads_log(self) -> bool:
        return bool(self._in_log)

    @property
    def files(self) -> list[str]:
        """The paths, from ``SM_OUTPUT_DATA_DIR``, that ``read_file`` needs."""
        return list(dict.fromkeys(each.file for each in self._thresholds.values() if each.file))

    def read(self, rank: str, lines: Sequence[str]) -> None:
        """Take the next whole lines of one log. ``rank`` is its name in a reason, such as "rank 1"."""
        for start in range(0, len(lines) if self._in_log else 0, _PAGE_LINES):
            page = lines[start : start + _PAGE_LINES]
            plain = [without_codes(line).lstrip("\r") for line in page]
            named = (_RANK_FIELD.search(line) for line in plain if "ank" in line or "ANK" in line)
            self._has_rank_fields = self._has_rank_fields or any(field and field[1] == "0" for field in named)
            writers = (self._writer(rank, line) for line in plain)
            for writer, its_lines in grouped(zip(writers, page, strict=True)).items():
                self._read_page((rank, writer), its_lines)

    def _writer(self, log: str, line: str) -> str:
        if len(self._ranks) >= MAX_RANKS:
            return log
        if tag := _RANK_TAG.match(line):
            return f"process {tag[2]} of {log}" if tag[1] else f"rank {tag[2] or tag[3]}"
        if "ank" not in line and "ANK" not in line:
            return log
        tag = _LATER_RANK_TAG.search(line, 0, 200) or (_RANK_FIELD.search(line) if self._has_rank_fields else None)
        return f"rank {next(filter(None, tag.groups()))}" if tag else log

    def _read_page(self, key: tuple[str, str], lines: Sequence[str]) -> None:
        if key not in self._ranks:
            self._ranks[key] = self._new_rank()
        rank = self._ranks[key]
        page = Page(visible_lines(lines), rank.recent.count, lines)
        rank.leading.read(page)
        for name, search in rank.searches.items():
            search.read(page)
            if search.series:
                self._missing.discard(name)
        rank.recent.add(page, (series for search in rank.searches.values() for series in search.series))
        if self._missing:
            self._names.read(page, self._missing)

    def _new_rank(self) -> _Rank:
        rank = _Rank({}, LeadingNumbers(), RecentLines())
        for name, limits in self._in_log.items():
            if name in self._regexes:
                rank.searches[name] = RegexSearch(name, limits, self._regexes[name], rank.recent)
            else:
                rank.searches[name] = NameSearch(name, limits, self._in_log, rank.leading)
        return rank

    def read_file(self, name: str, where: str, content: bytes, problem: str = "") -> None:
        """Take a results file, or the ``problem`` that kept it from being fetched. ``where`` names its host."""
        wanted = {metric: each for metric, each in self._thresholds.items() if each.file == name}
        for metric, rank, measured in measure_file(name, content, problem, wanted, self._quote):
            self._from_files.setdefault(metric, []).append((" of ".join(filter(None, (rank, where))), measured))

    def measurements(self) -> dict[str, Measurement]:
        """Return every metric of the test, whether or not it was found."""
        found = {}
        for name, limits in self._thresholds.items():
            absent = Measurement(
                problem=f"the script wrote no {limits.file} in SM_OUTPUT_DATA_DIR, so there is no {name}", found=False
            )
            by_rank = self._from_files.get(name, [("", absent)]) if limits.file else self._from_log(name)
            measured = _worst(name, limits, [each for each in by_rank if each[1].found] or by_rank)
            problem = measured.problem and self._hide(measured.problem)
            found[name] = replace(measured, problem=problem, rank=self._hide(measured.rank))
        return found

    def _from_log(self, name: str) -> list[tuple[str, Measurement]]:
        results = [
            (writer, self._ranks[log, writer].recent, *result)
            for log, writer in sorted(self._ranks, key=lambda key: (len(key[1]), key[1]))
            if (result := self._ranks[log, writer].searches[name].result(self._quote))
        ]
        if name in self._regexes and self._regexes[name].too_slow:
            problem = f"the regex of {name} is too slow for this log; avoid a repeat inside a repeat"
            return [("", Measurement(problem=problem))]
        if not results:
            hint = ": its regex matches no line" if name in self._regexes else self._names.hint(name, self._quote)
            return [("", Measurement(problem=f"the job reported no number for {name}{hint}", found=False))]
        labels = list(dict.fromkeys(label for *_, label in results))
        if len(labels) > 1 and "" not in labels:
            both = " or ".join(f"'{label}{name}'" for label in labels[:2])
            return [
                ("", Measurement(problem=f"{name} is ambiguous, as its ranks print several; write the name {both}"))
            ]
        by_rank = []
        for writer, recent, measured, series, label in results:
            if label and "" in labels:
                continue
            if not measured.problem and (
                line := recent.went_on_without(name, series, only_with_nan=name in self._regexes)
            ):
                problem = (
                    f"{name} stopped being printed: it was last in {series.last.quoted(self._quote)}, and the job went "
                    f"on to {self._quote(line, _nan_at(line))}"
                )
                fix = "" if name in self._regexes else "; if that is as it should be, give it a regex"
                measured = Measurement(problem=problem + fix, sketch=measured.sketch)
            by_rank.append((writer, measured))
        return by_rank

    def _quote(self, line: str, column: int) -> str:
        # Hidden before it is cut, or a part of a secret could show.
        shown = self._hide(line)
        start = max(min(column - _QUOTED_LENGTH // 2, len(shown) - _QUOTED_LENGTH), 0)
        end = start + _QUOTED_LENGTH
        return repr("..." * bool(start) + " ".join(shown[start:end].split()) + "..." * (end < len(shown)))


def _nan_at(line: str) -> int:
    nan = re.search(r"(?i)[:=]\s*-?(?:nan|inf)\b", line)
    return nan.start() if nan else 0


def _worst(name: str, limits: Threshold, by_rank: Sequence[tuple[str, Measurement]]) -> Measurement:
    """Return the rank that decides the metric. A limit holds on every rank, so that is the worst one."""
    several = len(by_rank) > 1
    for rank, measured in by_rank:
        if measured.problem:
            return replace(measured, problem=f"on {rank}, {measured.problem}") if several and rank else measured
    first_rank, first = by_rank[0]
    for rank, measured in by_rank:
        if not same(first.unit, measured.unit):
            return Measurement(
                problem=f"{name} is printed {units.described(first.unit)} on {first_rank} and "
                f"{units.described(measured.unit)} on {rank}; {units.advice(first.unit, measured.unit)}"
            )

    def badness(each: tuple[str, Measurement]) -> tuple[bool, float]:
        value = each[1].value or 0
        lower_is_worse = limits.better == "higher" if limits.better else limits.min is not None
        higher_is_worse = limits.better == "lower" if limits.better else limits.max is not None
        return not limits.allows(value), value * (higher_is_worse - lower_is_worse)

    rank, worst = max(by_rank, key=badness)
    return replace(worst, rank=rank if several else "")
