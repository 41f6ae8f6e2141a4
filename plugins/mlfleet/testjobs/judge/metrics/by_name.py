"""Find a metric that has no regex, as PyTorch, Lightning, Keras, tqdm and Hugging Face's Trainer print it."""

from __future__ import annotations

import re
from collections.abc import Collection
from dataclasses import dataclass, field

from mlfleet.testjobs.judge.metrics import labels, units
from mlfleet.testjobs.judge.metrics.printed import INSIDE_AN_OBJECT, VALUE, Page, Quote, is_plain, lead, lower
from mlfleet.testjobs.judge.metrics.series import Measurement, Printed, Series
from mlfleet.testjobs.judge.metrics.tasks import LeadingNumbers
from mlfleet.testjobs.matrix.fields import Threshold

_MAX_SPELLINGS = 50
#: A line is kept for each, and the numbers may as well count a million steps.
_COMPARED_TASKS = 4096
#: How far into a line a name with no value is looked at.
_REACH = 4000
#: Not the end of ``val_loss``, ``val/loss`` or ``--loss``.
_START_OF_NAME = r"(?<!\w)(?<!\w[/.@-])(?<!--)"
#: ``=``, ``:`` or the rule of a table, perhaps after a key's closing quote; MLPerf's ``"value":``; or only a space.
_SEPARATOR = r"(?:(?P<quote>[\"'])?\s*+(?P<sign>[=:\u2502\u2503]|,\s*+\"value\":)\s*+|(?:\s++(?:is|of)\b)?[\s|]++)"
#: A warning or a traceback may quote the script's own ``{loss:.4f}``.
_FORMAT_SPEC = r"(?<=:)[0-9,]*\.?[0-9]*[defg%]\}"
#: Also ``tensor(0.2)``, ``np.float32(0.2)``, ``'0.2'`` and ``[0.2]``. ``more`` tells a longer list.
_WRAPPED_VALUE = (
    rf"(?:[A-Za-z][\w.]{{0,20}}\()?(?P<list>\[++\s*+)?[\"']?(?=(?P<spec>{_FORMAT_SPEC})|)(?P<value>{VALUE})"
    rf"(?=(?P<more>[,\s]++[-+.0-9ni])|)(?=(?P<ending>{units.ENDING})|)"
)
#: A meter prints this batch's value and then the average so far, as in ``87.500 (61.200)``. Also ``0.9 -> 0.3``.
_SECOND_NUMBER = re.compile(
    r"(?P<unit>%| ?m?s)? *(?:(?P<bracket>[(\[]) *(?:(?:avg|mean)[:=]? *)?|-+> *|\u2192 *)"
    r"(?P<value>-?[0-9]+\.[0-9]+(?:e[-+][0-9]+)?)(?(unit)(?P=unit))(?(bracket)[)\]])"
)
#: ``45 / 100`` may be a count or a share.
_TOTAL = re.compile(r"(?: ?/ +| /| out of )([0-9]+)(?![.,]?[0-9])")
#: ``12 500``, ``2^10`` or ``1.5D+03``, whose start must not be taken for the number.
_LONGER_NUMBER = re.compile(
    r"[-+]?[1-9][0-9]{0,2}(?: [0-9]{3})++(?![\w%/:-])"
    r"|[-+]?[0-9.]++(?:(?:\^|\*\*|(?:D| [eE])(?=[-+]))[-+]?[0-9]+|\u207b?[⁰¹²³⁴-⁹]+)"
)
#: Nothing, or an object with a number in it. Other words after a name may be a setting or a line of source code.
_IN_PLACE_OF_A_VALUE = re.compile(rf"\W*+\Z|{INSIDE_AN_OBJECT}(?:[0-9]+\.[0-9]|(?i:nan|inf)\b)")
_GROUP = "([-0-9.]+)"
_DIGIT = re.compile(r"[0-9]")
_NOT_A_COUNT = re.compile(r"(?i)nan|inf|\.|[0-9]e")


@dataclass(eq=False)
class _Spelling:
    """One way in which a log prints the name. Each may be a metric of its own."""

    series: Series
    label: str
    phase: str
    #: In another case, or with neither ``=`` nor ``:``.
    loose: bool
    metered: bool
    #: Another number that its last line offers for the name.
    beside: Printed | None = None
    #: Its last value after each number that starts a line.
    by_task: dict[int, Printed] = field(default_factory=dict)

    @property
    def place(self) -> int:
        return self.series.last.place

    def add(self, printed: Printed, beside: Printed | None, task: int | None) -> None:
        last = self.series.last
        self.beside = last if last.place == printed.place and self.series.count else beside
        self.series.add(printed)
        if task is not None and task < _COMPARED_TASKS:
            self.by_task[task] = printed


class NameSearch:
    """Searches one rank's lines.

    :param others: the test's other metrics, whose values must not be taken for this one's.
    :param leading: the numbers that start this rank's lines.
    """

    def __init__(self, metric: str, limits: Threshold, others: Collection[str], leading: LeadingNumbers) -> None:
        self._metric = metric
        self._lowered = lower(metric)
        self._limits = limits
        self._longer = tuple(name for name in others if name != metric and name.endswith(metric))
        name = rf"{_START_OF_NAME}(?P<name>(?i:{re.escape(metric)}))"
        self._pattern = re.compile(rf"{name}{_SEPARATOR}{_WRAPPED_VALUE}")
        self._without_value = re.compile(rf"{name}[\"']?\s*+[=:]\s*+")
        self._spellings: dict[tuple[str, str, bool, bool], _Spelling] = {}
        self._leading = leading
        #: For a line's shape and the name's place in it: the spelling, and where the value starts and ends.
        self._known: dict[tuple[str, int], tuple[_Spelling, int, int]] = {}

    @property
    def series(self) -> Collection[Series]:
        return [spelling.series for spelling in self._spellings.values()]

    def read(self, page: Page) -> None:
        name, known = self._lowered, self._known
        for index, lowered in enumerate(page.lowered):
            start = lowered.find(name)
            while start >= 0:
                line, place = page.lines[index], page.start + index
                if same := known.get((page.shapes[index], start)):
                    spelling, column, end = same
                    spelling.add(Printed(line[column:end], "", line, place, column), None, page.leading_numbers[index])
                elif match := self._pattern.match(line, start):
                    self._note(match, page, index)
                elif start < _REACH and (match := self._without_value.match(line, start)):
                    self._note_no_value(match, place)
                start = lowered.find(name, start + 1)
        known.clear()

    def _note(self, match: re.Match[str], page: Page, index: int) -> None:
        line, (start, end), column = match.string, match.span(), match.start("value")
        name, quote, signed, listed, spec, text, more, ending = match.groups()
        is_anothers = self._longer and line.endswith(self._longer, 0, start + len(name))
        if is_anothers or (quote and line[start - 1 : start] != quote) or (spec and signed == ":"):
            return
        if listed and more:
            text = f"[{text}, ...]"
        unit, second, total = "", None, None
        if ending is None:
            longer = _LONGER_NUMBER.match(line, column)
            text, unit = (longer[0], "") if longer else units.with_unit(text, line, end)
            second, total = _SECOND_NUMBER.match(line, end), text.isdecimal() and _TOTAL.match(line, end)
        # Without rich, Lightning prints its test results with a name, spaces and a value to each row.
        signed = signed or (len(line) < 300 and line.replace("|", " ").split() == [*self._metric.split(), text])
        if not (signed or unit or second or _NOT_A_COUNT.search(text)):
            return  # Prose, such as "computed the loss 3 times".
        label = labels.label(line, start)
        phase = labels.phase(page.lowered[index], start) if page.has_a_phase[index] else ""
        key = label, phase, not signed or name != self._metric, bool(second)
        if not (spelling := self._spellings.get(key)):
            if label and len(self._spellings) >= _MAX_SPELLINGS:
                return
            spelling = self._spellings[key] = _Spelling(Series(self._metric, self._limits), *key)
        printed = Printed(text, unit, line, page.start + index, column)
        beside = printed._replace(text=second["value"]) if second else None
        if total:
            beside = printed._replace(text=f"{text}/{total[1]}", column=end)
        spelling.add(printed, beside, page.leading_numbers[index])
        # Other lines of this shape differ only in digits. Those could matter in a word, or in what follows the value.
        if ending is not None and is_plain(text) and not _DIGIT.search("".join((label, phase, *self._longer))):
            self._known[page.shapes[index], start] = spelling, column, end

    def _note_no_value(self, match: re.Match[str], place: int) -> None:
        """Keep an earlier number from standing in for a value that cannot be read."""
        line, (start, end) = match.string, match.span()
        if not self._spellings or line.endswith(self._longer, 0, match.end("name")):
            return
        label, its_lead = labels.label(line, start), lead(line, end)
        is_a_value = match["name"] == self._metric and _IN_PLACE_OF_A_VALUE.match(line, end)
        for spelling in self._spellings.values():
            last = spelling.series.last
            if spelling.label != label or last.place == place:
                continue
            if is_a_value or lead(last.line, min(last.column, 2 * _REACH)).startswith(its_lead):
                spelling.series.add(Printed(line[end:], "", line, place, end))

    def result(self, quote: Quote) -> tuple[Measurement, Series, str] | None:
        """Return the metric, the series that it is taken from, and its label if that is one such as "val"."""
        if not self._spellings:
            return None
        chosen, conflicts, rivals = self._choose()
        series = chosen.series
        measured = series.measure(quote)
        label = chosen.label.lower() if labels.is_known(chosen.label) else ""
        conflicts += [rival for rival in rivals if not self._agree(measured.value, rival.series.measure(quote).value)]
        beside = chosen.beside if self._limits.take == "last" else None
        if conflicts and not (measured.problem and not chosen.label):
            measured = Measurement(problem=self._ambiguity(chosen, conflicts[0], quote))
        elif beside and not measured.problem and not self._agree(measured.value, series.value_of(beside)):
            measured = Measurement(problem=self._two_numbers(series.last, beside, quote))
        elif not measured.problem and (problem := self._tasks_differ(chosen, measured.value, quote)):
            measured = Measurement(problem=problem)
        return measured, series, label

    def _tasks_differ(self, chosen: _Spelling, value: float | None, quote: Quote) -> str | None:
        series = chosen.series
        if len(chosen.by_task) < 2 or not self._leading.may_be_tasks:
            return None
        for other in chosen.by_task.values():
            if other is not series.last and not self._agree(value, series.value_of(other)):
                return (
                    f"{self._metric} is ambiguous, as the log has {other.quoted(quote)} and "
                    f"{series.last.quoted(quote)}; if those are tasks of 'srun --label', start each line with 'rank ', "
                    f"as sed 's/^ */rank /' does, or else write regex: '\\b{self._name_as_regex(series.last)}{_GROUP}'"
                )
        return None

    def _choose(self) -> tuple[_Spelling, list[_Spelling], list[_Spelling]]:
        """Return the closest spelling, those that are surely as close, and those that may be what was meant."""
        latest_first = sorted(self._spellings.values(), key=lambda each: each.place, reverse=True)
        pool = [each for each in latest_first if not each.label] or latest_first
        if not pool[0].metered and self._limits.take == "last":
            # The summary after a meter's last line settles the matter.
            pool = [each for each in pool if not each.metered or each.label != pool[0].label]
        chosen = min(pool, key=lambda each: each.loose)
        conflicts = [
            each
            for each in pool
            if each.label.lower() != chosen.label.lower()
            or (each.phase and chosen.phase and each.phase != chosen.phase)
        ]
        rivals = [each for each in pool if each != chosen and (each.loose == chosen.loose or each.place > chosen.place)]
        if not chosen.label:
            # On one line with the plain name, a labelled one is plainly something else.
            unknown = (each for each in latest_first if each.label and not labels.is_known(each.label))
            rivals += [each for each in unknown if each.place != chosen.place]
        return chosen, conflicts, [each for each in rivals if not _is_a_preamble(each.series, chosen.series)]

    def _agree(self, value: float | None, other: float | None) -> bool:
        """Whether the test passes whichever of two numbers was meant."""
        limits = self._limits
        if value is None or other is None:
            return False
        only_limited = not limits.better and (limits.min, limits.max) != (None, None)
        return value == other or (only_limited and limits.allows(value) and limits.allows(other))

    def _ambiguity(self, one: _Spelling, other: _Spelling, quote: Quote) -> str:
        first, second = sorted((one, other), key=lambda each: (each.place, each.series.last.column))
        lines = " and ".join(dict.fromkeys(each.series.last.quoted(quote) for each in (first, second)))
        return (
            f"{self._metric} is ambiguous, as the log has {lines}; "
            f"write {self._fix(first, second)} or {self._fix(second, first)}"
        )

    def _two_numbers(self, last: Printed, beside: Printed, quote: Quote) -> str:
        fix = "give it a regex that picks one"
        if beside.column == last.column:
            name = self._name_as_regex(last)
            fix = rf"write regex: '{name}{_GROUP}' for the first, or regex: '{name}\S+ +\D*([0-9.]+)' for the second"
        return f"{self._metric} is ambiguous, as its last line has two numbers for it ({last.quoted(quote)}); {fix}"

    def _fix(self, wanted: _Spelling, other: _Spelling) -> str:
        """Return what to write in the matrix to get one spelling and not the other."""
        last = wanted.series.last
        start, name = self._start_of_name(last), self._name_as_regex(last)
        if wanted.label and wanted.label != other.label:
            return f"the name '{wanted.label}{last.line[start : start + len(self._metric)]}'"
        if wanted.phase != other.phase:
            condition = rf"=.*\b{wanted.phase}\b" if wanted.phase else rf"!.*\b{other.phase}\b"
            return rf"regex: '(?i)^(?{condition}).*?\b{name}{_GROUP}'"
        if other.label != wanted.label:
            return rf"regex: '(?<!{_escaped(other.label)})\b{name}{_GROUP}'"
        word = re.search(r"[^\W\d]{2,20}", last.line[:start])
        lead = rf"{word[0]}\b.*?\b" if word else ""
        return rf"regex: '^[\W\d]*{lead}{name}{_GROUP}'"

    def _start_of_name(self, printed: Printed) -> int:
        return lower(printed.line).rfind(self._lowered, 0, printed.column)

    def _name_as_regex(self, printed: Printed) -> str:
        """Return a regex for the name, and what lies between it and its value."""
        words = printed.line[self._start_of_name(printed) : printed.column].split()
        return "".join(_escaped(word) + r"\s*" for word in words)


def _is_a_preamble(series: Series, steps: Series) -> bool:
    """Whether a name was printed once before the steps began, as in "Training with lr=0.1"."""
    return series.count == 1 < steps.count and series.last.place < steps.first.place


def _escaped(text: str) -> str:
    """Return a regex for the text that can stand in YAML's single quotes."""
    return re.escape(text).replace("'", ".").replace("\\ ", " ")
