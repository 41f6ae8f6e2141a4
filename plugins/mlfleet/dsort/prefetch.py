"""The prefetch that copies cloud input into the cluster before a dSort job starts.

A prefetch carries no description, so one whose id was lost cannot be told from anyone else's. It is waited out and
never aborted. The prefetch that follows it skips what has been copied, and so shows that the input is whole.
"""

from __future__ import annotations

from datetime import datetime
from typing import Any

from pydantic import AliasPath, BaseModel, Field

from mlfleet.core.frozen import Frozen


class PrefetchShare(BaseModel):
    """One target's part of a prefetch."""

    ended_at: datetime = Field(alias="end-time")
    aborted: bool
    abort_error: str = Field("", alias="abort-err")
    error: str = Field("", alias="err")
    objects: int = Field(0, validation_alias=AliasPath("stats", "loc-objs"))

    @property
    def running(self) -> bool:
        return self.ended_at.year == 1

    @property
    def failure(self) -> str:
        return self.error or self.abort_error or ("it was aborted" if self.aborted else "")


class Prefetch(Frozen):
    """What a task remembers of its prefetch. It is stored before the start is sent."""

    bucket: dict[str, Any]
    request_hash: str
    requested_at: datetime
    #: The try that started or adopted it, and so has to report its failure.
    try_number: int
    id: str = ""
    done: bool = False
