"""What the ranks' records and last lines say of a job: whether it ran as asked, and who failed first. It is pure."""

from __future__ import annotations

import re
import signal
from collections import defaultdict, deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from enum import IntEnum

from mlfleet.core.grouping import grouped
from mlfleet.core.text import first_few
from mlfleet.testjobs.model import Expectation, JobEnding, Verdict
from mlfleet.testjobs.runner.records import Lines, RankRecord, Recorded

_KEPT_LINES = 150
_LINE_LENGTH = 300
_SHOWN_LINES = 20
#: A traceback with more lines than this after it is not what ended the script.
_LINES_AFTER_AN_ERROR = 60
_STACKS_SHOWN, _FRAMES_SHOWN = 8, 12

#: Colours and cursor movements, and the tag that PyTorch puts before each line of a traceback.
_DECORATION = re.compile(r"\x1b\[[0-?]*[ -/]*[@-~]|^\[rank[0-9]+\]: ?")
#: How CUDA, NCCL, ROCm and the driver report a broken device. A count, such as "ECC errors: 0", is not one.
_HARDWARE = re.compile(
    r"uncorrectable (ECC|NVLink) error(?!s)|ECC_?Uncorrectable|NVLink_?Uncorrectable|ECCNotCorrectable"
    r"|fallen off the bus|GPU is lost|NVRM: Xid \([^)]*\): (48|63|64|74|79|94|95)\b",
    re.IGNORECASE,
)
#: What a healthy rank raises when another has gone.
_LOST_A_PEER = re.compile(
    r"Connection (closed|reset) by (remote )?peer|Connection was likely closed|remote process exited|ncclRemoteError"
    r"|collective operation timeout|Timed out waiting .* for (recv|send)|Broken pipe|DistNetworkError",
    re.IGNORECASE,
)
_FRAME = re.compile(r'\s+File "(.*)", line ([0-9]+) in (.*)')
_LIBRARY = re.compile(r"[/\\](site|dist)-packages[/\\]|[/\\]lib[/\\]python[0-9]|^<")


class Blame(IntEnum):
    """The lowest is most likely the cause of the others."""

    FAILED = 0
    #: It had raised, and was still on its way out when the launcher ended it.
    RAISED = 1
    LOST_A_PEER = 2
    NONE = 3


@dataclass(frozen=True)
class Trouble:
    verdict: Verdict
    reason: str
    #: The lines that show it.
    lines: Sequence[str]
    host_broke: bool = False


@dataclass
class _Rank:
    record: RankRecord | None = None
    whole: bool = False
    tail: deque[str] = field(default_factory=lambda: deque(maxlen=_KEPT_LINES))

    @property
    def exception(self) -> list[str]:
        """The lines from the exception that ended the script on, if one did."""
        lines = [_DECORATION.sub("", line) for line in self.tail]
        starts = [place for place, line in enumerate(lines) if line.endswith("Traceback (most recent call last):")]
        after = lines[starts[-1] + 1 :] if starts else []
        found = next((after[place:] for place, line in enumerate(after) if not line.startswith(" ")), [])
        return found if len(found) <= _LINES_AFTER_AN_ERROR else []

    @property
    def last_words(self) -> list[str]:
        return self.exception or list(self.tail)[-_LINES_AFTER_AN_ERROR:]

    @property
    def blame(self) -> Blame:
        if not (record := self.record) or record.status == 0:
            return Blame.NONE
        by_itself = record.status not in (None, -signal.SIGTERM) and not record.stopped
        if record.ranks > 1 and any(map(_LOST_A_PEER.search, self.last_words)):
            return Blame.LOST_A_PEER if by_itself else Blame.NONE
        return Blame.FAILED if by_itself else Blame.RAISED if self.exception and record.ranks > 1 else Blame.NONE

    @property
    def stack(self) -> tuple[str, ...]:
        """The main thread's frames, innermost first. Python prints that thread last, and the runner its process."""
        lines = list(self.tail)
        starts = [place for place, line in enumerate(lines) if line.endswith("(most recent call first):")]
        return tuple(filter(_FRAME.fullmatch, lines[starts[-1] :])) if starts else ()


class Ranks:
    """Gathers a job's output as it is read. ``hide`` takes secrets out of a line, before it is shortened."""

    def __init__(self, hide: Callable[[str], str] = str) -> None:
        self._hide = hide
        self._ranks = defaultdict[int, _Rank](_Rank)
        #: What the toolkit or the launcher printed.
        self._around = _Rank()

    def take(self, part: Lines | Recorded) -> None:
        if isinstance(part, Recorded):
            rank = self._ranks[part.record.rank]
            rank.record, rank.whole = part.record, part.whole
            if part.record.rank and part.record.status == 0 and not part.record.failed:
                rank.tail.clear()  # A job may have thousands.
            return
        # Of a progress bar, only its last state.
        states = (line.rstrip().rpartition("\r")[2] for line in part.lines[-_KEPT_LINES:])
        rank = self._around if part.rank is None else self._ranks[part.rank]
        rank.tail.extend(self._hide(line)[:_LINE_LENGTH] for line in states if line)

    @property
    def records(self) -> list[RankRecord]:
        return [rank.record for _, rank in sorted(self._ranks.items()) if rank.record]

    @property
    def unfinished(self) -> list[int]:
        """The ranks whose last record has not been seen."""
        records = self.records
        ended = {record.rank for record in records if record.status is not None}
        return [rank for rank in range(max((record.ranks for record in records), default=1)) if rank not in ended]

    @property
    def has_a_culprit(self) -> bool:
        return any(rank.blame is Blame.FAILED for rank in self._ranks.values())

    @property
    def tail(self) -> list[str]:
        """The last lines of the first rank that printed any."""
        tails = (rank.tail for rank in (*(self._ranks[number] for number in sorted(self._ranks)), self._around))
        return list(next(filter(None, tails), ()))[-_SHOWN_LINES:]

    def trouble(self, test: Expectation, ending: JobEnding) -> Trouble | None:
        """Return what the ranks add to the backend's account of the job. With None, that account stands."""
        if ending.failure not in (None, Verdict.TEST_FAILED):
            return None
        if not test.runner:
            suspects = [("a host", rank) for rank in (*self._ranks.values(), self._around) if ending.failure]
            return _hardware(suspects, ending.message)
        suspects = [
            (rank.record.host, rank) for rank in self._ranks.values() if rank.record and rank.record.status != 0
        ]
        found = _hardware(suspects) or self._not_launched() or self._hang() or self._crash(ending)
        return found or (self._never_began(ending) if ending.failure else self._doubt(test))

    def _not_launched(self) -> Trouble | None:
        if not any(record.not_launched for record in self.records):
            return None
        reason = (
            "it did not run as asked: the image's training toolkit ignored the test's distribution. "
            "torchrun needs sagemaker-pytorch-training 2.7 or later, as in AWS's PyTorch images"
        )
        return Trouble(Verdict.TEST_FAILED, reason, self.tail)

    def _hang(self) -> Trouble | None:
        hung = [(rank.record, rank.stack) for _, rank in sorted(self._ranks.items()) if rank.record]
        if not (hung := [(record, stack) for record, stack in hung if record.silent_for]):
            return None
        stacks = list(grouped((stack, record.rank) for record, stack in hung if stack).items())[:_STACKS_SHOWN]
        places = [f"{_named(ranks)} at {_own_frame(stack)}" for stack, ranks in stacks]
        lines = [line for stack, ranks in stacks for line in (f"The stack of {_named(ranks)}:", *stack[:_FRAMES_SHOWN])]
        reason = f"it hung, and printed nothing for its silence_timeout of {hung[0][0].silent_for:g} s"
        return Trouble(Verdict.TEST_FAILED, ": ".join(filter(None, [reason, "; ".join(places)])), lines or self.tail)

    def _crash(self, ending: JobEnding) -> Trouble | None:
        ranks = [(rank.blame, rank.record, rank) for rank in self._ranks.values() if rank.record]
        # A job can be called complete although a rank failed: PyTorch's toolkit swallows some crashes.
        suspects = [each for each in ranks if each[0] < Blame.NONE or (each[1].failed and not ending.failure)]
        if not suspects:
            return None
        blame, record, rank = min(suspects, key=lambda each: (each[0], each[1].ended_at or float("inf")))
        who = f"rank {record.rank} on {record.host}" if record.ranks > 1 else "the script"
        said = (rank.exception or [_DECORATION.sub("", line) for line in reversed(rank.tail)] or [""])[0].strip()
        reason = ": ".join(filter(None, [f"{who} {'raised' if blame is Blame.RAISED else _ended(record)}", said]))
        # The backend knows what kills a rank from outside, such as a memory limit.
        outside = ending.message if record.status == -signal.SIGKILL or blame is not Blame.FAILED else ""
        return Trouble(Verdict.TEST_FAILED, "; ".join(filter(None, [reason, outside])), list(rank.tail)[-_SHOWN_LINES:])

    def _never_began(self, ending: JobEnding) -> Trouble | None:
        ours = [line for line in self._around.tail if line.startswith("mlfleet: ")]
        if self.records or not ours:
            return None
        return Trouble(Verdict.TEST_FAILED, f"{ours[-1].removeprefix('mlfleet: ')}; {ending.message}", self.tail)

    def _doubt(self, test: Expectation) -> Trouble | None:
        """Say why a job that completed, and of which no rank failed, is still no evidence of a pass."""
        if not self.records:
            reason = (
                "the job completed, but its log has no sign that the script was started. On SageMaker the image "
                "needs the package sagemaker-training, and the job's role must be allowed to write to CloudWatch Logs"
            )
            return Trouble(Verdict.TEST_FAILED, reason, self.tail)
        cut = self.unfinished or [number for number, rank in sorted(self._ranks.items()) if not rank.whole]
        if cut:
            reason = f"the job completed, but not all the output of {_named(cut)} has arrived, so it cannot be judged"
            return Trouble(Verdict.INFRASTRUCTURE_FAILED, reason, self.tail)
        if len(self.records) < test.instances:
            reason = f"it did not run as asked: {len(self.records)} of its {test.instances} instances ran the script"
            return Trouble(Verdict.TEST_FAILED, reason, self.tail)
        return None


def _hardware(suspects: Sequence[tuple[str, _Rank]], message: str = "") -> Trouble | None:
    """Look for a broken device in the last words of these hosts' ranks, and in the backend's message."""
    for host, rank in suspects:
        if line := next(filter(_HARDWARE.search, [*rank.last_words, *message.splitlines()]), ""):
            reason = f"the hardware of {host} failed: {_DECORATION.sub('', line).strip()}"
            return Trouble(Verdict.INFRASTRUCTURE_FAILED, reason, list(rank.tail)[-_SHOWN_LINES:], host_broke=True)
    return None


def _ended(record: RankRecord) -> str:
    if (status := record.status or 0) >= 0:
        return f"exited with {status}"
    return f"was killed by signal {-status} ({signal.strsignal(-status)})"


def _named(ranks: Sequence[int]) -> str:
    return f"rank{'s' * (len(ranks) > 1)} {first_few([str(rank) for rank in ranks], 8)}"


def _own_frame(stack: Sequence[str]) -> str:
    """Return the innermost place in the user's own code."""
    frames = [frame for line in stack if (frame := _FRAME.fullmatch(line))]
    frame = next((each for each in frames if not _LIBRARY.search(each[1])), frames[0])
    return f"{frame[1].rpartition('/')[2]}:{frame[2]} in {frame[3]}"
