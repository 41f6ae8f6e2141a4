"""What the runner says of each rank, and a job's output as every backend hands it to the judge."""

from __future__ import annotations

from collections.abc import AsyncIterator, Sequence
from dataclasses import dataclass
from typing import Literal

from pydantic import BaseModel


class RankRecord(BaseModel):
    """The runner leaves one before it starts the script, and the full one when the script has ended."""

    rank: int
    #: How many ranks the job has.
    ranks: int
    host: str
    launcher: Literal["torchrun", "mpi"] | None = None
    #: The exit status, or minus the signal that killed the script. None if the runner did not live to say.
    status: int | None = None
    #: Seconds since 1970, on its host's clock.
    ended_at: float = 0
    #: It was told to end: by its launcher after another rank had failed, by a time limit, or by a person.
    stopped: bool = False
    #: The ``silence_timeout`` that ended it.
    silent_for: float | None = None
    #: The test's ``distribution`` is not what started the runner, so the script never ran.
    not_launched: bool = False
    #: How much it printed: in bytes for a file, and by ``mlfleet_runner.ink`` for a log.
    size: int = 0
    ink: int = 0
    #: Versions by name, ``python`` among them. Only the first rank of each host lists them, and the driver.
    packages: dict[str, str] = {}
    #: Such as ``nvidia 550.54.15``. Empty on a host with no GPU.
    driver: str = ""

    @property
    def failed(self) -> bool:
        return bool(self.status or self.silent_for)


@dataclass(frozen=True)
class Lines:
    """Some whole lines of one rank, in the order printed. Those of a launcher or a toolkit have no rank."""

    rank: int | None
    lines: Sequence[str]


@dataclass(frozen=True)
class Recorded:
    """Follows the lines that it speaks of. ``whole`` says that the rank has ended, and that none of them is missing."""

    record: RankRecord
    whole: bool = False


JobOutput = AsyncIterator[Lines | Recorded]
