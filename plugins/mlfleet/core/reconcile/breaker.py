"""Pause whatever keeps failing, for longer each time, so that nothing loops at the user's expense."""

from __future__ import annotations

from datetime import datetime, timedelta
from typing import Self

from pydantic import AwareDatetime

from mlfleet.core.frozen import Frozen

#: The pause doubles this many times, so the longest is eight times the first.
_DOUBLINGS = 3


class Breaker(Frozen):
    """The failures of one thing, such as a nodeset or a pool, since it last worked. Pure: the caller stores it.

    Replace it with ``Breaker()`` once the thing has proved that it works. Having started is no proof.
    """

    failures: int = 0
    pauses: int = 0
    #: The end of the latest pause, which may be over.
    until: AwareDatetime | None = None
    #: Why the latest failure happened.
    cause: str = ""

    def paused(self, now: datetime) -> bool:
        return self.until is not None and now < self.until

    def on_trial(self, now: datetime) -> bool:
        """Say whether a pause is over but nothing has worked since, so that one more failure starts the next."""
        return self.until is not None and now >= self.until

    def failed(self, now: datetime, cause: str, *, pause: float, limit: int = 1) -> Self:
        """Count a failure. The ``limit``-th starts a pause of ``pause`` seconds.

        What fails during a pause was started before it, so it does not lengthen the pause.
        """
        counted = self.but(failures=self.failures + 1, cause=cause)
        if self.paused(now) or (counted.failures < limit and not self.on_trial(now)):
            return counted
        length = timedelta(seconds=pause * 2 ** min(self.pauses, _DOUBLINGS))
        return counted.but(pauses=self.pauses + 1, until=now + length)
