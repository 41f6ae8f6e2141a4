"""The base of every value that is stored or sent to a triggerer."""

from __future__ import annotations

from typing import Any, Self

from pydantic import BaseModel, ConfigDict


class Frozen(BaseModel):
    model_config = ConfigDict(frozen=True)

    def but(self, **changes: Any) -> Self:
        """Return a copy with these fields changed. They are not validated."""
        return self.model_copy(update=changes)
