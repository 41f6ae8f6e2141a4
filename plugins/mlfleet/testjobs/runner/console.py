"""Take a log that runners wrote to apart again, into each rank's whole lines and its records.

[rank0]= {"rank":0,"ranks":2,"host":"algo-1"}
[rank0]> a line of the script's, which was long or slow
[rank0]+  and goes on here
"""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field

from pydantic import ValidationError

from mlfleet.testjobs.runner.mlfleet_runner import LINE, MORE, MPI_END, RECORD, ink
from mlfleet.testjobs.runner.records import Lines, RankRecord, Recorded

#: A line that never ends, such as a progress bar of many hours, is handed on in parts of about this length.
LONGEST_LINE = 1 << 20

_FRAME = re.compile(rf"\[rank([0-9]{{1,7}})\]([{LINE}{MORE}{RECORD}]) ?")
#: The toolkit rewrites mpirun's ``[1,3]`` as ``[1,mpirank:3,algo-1]``.
_MPI_TAG = re.compile(r"\[[0-9]+,(?:mpirank:)?([0-9]{1,7})(?:,[\w-]+)?\]<stdout>:")
_CUT_MPI_TAG = re.compile(r"\[[0-9]*(,[0-9]*(\](<[stdou>]*)?)?)?$")


@dataclass
class _Rank:
    #: The last line so far. Only the next frame shows whether it goes on.
    kind: str = LINE
    pieces: list[str] = field(default_factory=list)
    length: int = 0
    ink: int = 0
    #: What mpirun has passed on of a frame that has not ended yet.
    relayed: str = ""


class Console:
    """Reads one job's log, forward. Each rank's entries must come in their order; ranks may mix."""

    def __init__(self) -> None:
        self._ranks = defaultdict[int, _Rank](_Rank)
        #: For each stream of mpirun's: the rank of its last block, and the start of a tag that was cut.
        self._speaking: dict[str, int] = {}
        self._cut: dict[str, str] = {}
        self._found: list[Lines | Recorded] = []
        self._lines = defaultdict[int | None, list[str]](list)

    def read(self, stream: str, entries: Iterable[str]) -> list[Lines | Recorded]:
        for entry in entries:
            # CloudWatch's agent joins an indented line to the one before.
            for line in entry.split("\n"):
                if stream not in self._speaking and (tag := _FRAME.match(line)):
                    self._take(tag, line)
                else:
                    self._from_mpirun(stream, line)
        return self._hand_over()

    def finish(self) -> list[Lines | Recorded]:
        """Return the last lines of the ranks that left no last record."""
        for number in self._ranks:
            self._end_line(number)
        return self._hand_over()

    def _from_mpirun(self, stream: str, line: str) -> None:
        """mpirun passes output on in tagged blocks that end anywhere, and the toolkit may cut those again."""
        line = self._cut.pop(stream, "") + line
        if cut := _CUT_MPI_TAG.search(line):
            line, self._cut[stream] = line[: cut.start()], cut[0]
        before, *blocks = _MPI_TAG.split(line)
        if (last := self._speaking.get(stream)) is not None and (self._ranks[last].relayed or before.startswith("[")):
            self._relay(last, before)
        elif before:
            self._lines[None].append(before)
        for number, block in zip(blocks[::2], blocks[1::2], strict=True):
            self._speaking[stream] = int(number)
            self._relay(int(number), block)

    def _relay(self, number: int, block: str) -> None:
        rank = self._ranks[number]
        rank.relayed = (rank.relayed + block)[-LONGEST_LINE:]
        if rank.relayed.endswith(MPI_END):
            frame, rank.relayed = rank.relayed.removesuffix(MPI_END), ""
            if tag := _FRAME.search(frame):
                self._take(tag, frame)

    def _take(self, tag: re.Match[str], frame: str) -> None:
        rank, text = self._ranks[number := int(tag[1])], frame[tag.end() :]
        if tag[2] != MORE:
            self._end_line(number)
            rank.kind = tag[2]
        rank.pieces.append(text)
        if rank.kind == LINE:
            rank.ink += ink(frame[tag.start() :].encode(errors="replace"))
            rank.length += len(text)
            if rank.length > LONGEST_LINE:
                done, rest = part_line("".join(rank.pieces))
                self._lines[number].append(done)
                rank.pieces, rank.length = [rest], len(rest)
        elif text.endswith("}") and (record := _record("".join(rank.pieces))):
            if number in self._lines:
                self._found.append(Lines(number, self._lines.pop(number)))
            self._found.append(Recorded(record, whole=record.status is not None and record.ink == rank.ink))
            # A spot job starts again after an interruption, and its new runner counts from nothing.
            rank.pieces, rank.ink = [], 0

    def _end_line(self, number: int) -> None:
        rank = self._ranks[number]
        if rank.pieces and rank.kind == LINE:
            self._lines[number].append("".join(rank.pieces))
        rank.pieces, rank.length = [], 0

    def _hand_over(self) -> list[Lines | Recorded]:
        found = [*self._found, *(Lines(rank, lines) for rank, lines in self._lines.items())]
        self._found.clear()
        self._lines.clear()
        return found


def part_line(text: str) -> tuple[str, str]:
    """Cut a line that is too long to hold: before a progress bar's last state, if it has one."""
    cut = text.rfind("\r", len(text) // 2)
    return (text, "") if cut < 0 else (text[:cut], text[cut:])


def _record(text: str) -> RankRecord | None:
    try:
        return RankRecord.model_validate_json(text)
    except ValidationError:
        return None
