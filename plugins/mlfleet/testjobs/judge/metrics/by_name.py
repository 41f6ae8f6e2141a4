"""Find a metric that has no regex, as PyTorch, Lightning, Keras, tqdm and Hugging Face's Trainer print it."""

from __future__ import annotations

import re
from collections.abc import Collection, Sequence
from dataclasses import replace

from mlfleet.testjobs.judge.metrics.printed import VALUE, LastValue, LogEntry, lines_backwards

#: Before a metric's name, one of these makes it another metric: "val loss" is not "loss".
_QUALIFIER = re.compile(
    r"(?<![A-Za-z])(train(?:ing)?|val(?:id(?:ation)?)?|test(?:ing)?|eval(?:uation)?|dev|best|min|max|avg|average"
    r"|mean|running|ema|aux|top-?[0-9]+|previous|target|baseline|expected)[ .:\]-]{1,3}\Z",
    re.IGNORECASE,
)
#: Not the end of ``val_loss``, ``val/loss`` or ``--loss``.
_START_OF_NAME = r"(?<!\w)(?<!\w[/.@-])(?<!--)"
#: ``=``, ``:`` or the rule of a table, perhaps after a key's closing quote; or only a space.
_SEPARATOR = r"(?:(?P<quote>[\"'])?\s*+(?P<sign>[=:\u2502\u2503])\s*+|(?:\s++(?:is|of)\b)?[\s|]++)"
#: Also ``tensor(0.2)``, ``np.float32(0.2)``, ``'0.2'`` and ``[0.2]``. ``more`` tells a longer list.
_WRAPPED_VALUE = (
    rf"(?:[A-Za-z][\w.]{{0,20}}\()?(?P<list>\[++\s*+)?[\"']?(?P<value>{VALUE})(?=(?P<more>[,\s]++[-+.0-9ni])?)"
)


class NameSearch:
    """Searches one instance's log. A looser spelling of the name counts only if the log has no closer one.

    :param others: the test's other metrics, whose values must not be taken for this one's.
    """

    def __init__(self, metric: str, others: Collection[str]) -> None:
        self._metric = metric
        self._longer = tuple(name for name in others if name != metric and name.endswith(metric))
        self._pattern = re.compile(rf"{_START_OF_NAME}(?P<name>(?i:{re.escape(metric)})){_SEPARATOR}{_WRAPPED_VALUE}")
        #: The last value under each rank and qualifier.
        self._last: dict[tuple[int, str], LastValue] = {}

    @property
    def done(self) -> bool:
        return (0, "") in self._last

    def read(self, page: Sequence[LogEntry]) -> None:
        # The first word only: colour codes may lie between the words.
        word = self._metric.lower().split()[0]
        for entry in reversed(page):
            for line in lines_backwards(entry.text) if word in entry.text.lower() else ():
                for match in reversed(list(self._pattern.finditer(line))):
                    self._note(match, entry.time)
                    if self.done:
                        return

    def result(self) -> LastValue | None:
        if not self._last:
            return None
        closest = min(self._last)
        qualifiers = sorted({word for _, word in self._last})
        if closest[1] and len(qualifiers) > 1:
            both = " and ".join(f"'{word} {self._metric}'" for word in qualifiers[:2])
            problem = f"the log has both {both}; name the metric as one of them, or give it a regex"
            return replace(self._last[closest], value=None, problem=problem)
        return self._last[closest]

    def _note(self, match: re.Match[str], time: float) -> None:
        line, start, text = match.string, match.start(), match["value"]
        inside_a_longer_key = match["quote"] and line[start - 1 : start] != match["quote"]
        if inside_a_longer_key or line.endswith(self._longer, 0, match.end("name")):
            return
        # Without rich, Lightning prints its test results with a name, spaces and a value to each row.
        signed = match["sign"] or (len(line) < 300 and line.replace("|", " ").split() == [*self._metric.split(), text])
        diverged = re.search("(?i)nan|inf", text)
        if not (signed or diverged or re.search(r"\.|[0-9][eE]", text) or line.startswith("%", match.end())):
            return  # Prose, such as "computed the loss 3 times".
        qualifier = _QUALIFIER.search(line, max(start - 20, 0), start)
        loose = not diverged and (not signed or match["name"] != self._metric)
        rank = 2 * bool(qualifier) + loose
        found = LastValue.of(self._metric, f"[{text}, ...]" if match["list"] and match["more"] else text, time, rank)
        self._last.setdefault((rank, qualifier[1].lower() if qualifier else ""), found)
