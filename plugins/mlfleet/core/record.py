"""What a task keeps in Airflow's task state store between tries."""

from __future__ import annotations

from typing import Any, Literal

from pydantic import BaseModel, Field, ValidationError

from mlfleet.core.errors import WrongRequest
from mlfleet.core.goal import Restart, Terms

RECORD_KEY = "mlfleet"


class Record(BaseModel):
    """One value under one key, so that a crash cannot leave half of it written."""

    format: Literal[1] = 1
    terms: Terms
    max_tries: int
    succeeded: bool = False
    memory: dict[str, Any] = Field(default_factory=dict)

    @classmethod
    def parse(cls, stored: Any) -> Record | None:
        if stored is None:
            return None
        try:
            return cls.model_validate(stored)
        except ValidationError:
            found = stored.get("format") if isinstance(stored, dict) else None
            raise WrongRequest(
                f"This task's stored state {RECORD_KEY!r} (format {found}) is damaged or from a newer "
                "mlfleet, so its work cannot be adopted. Upgrade, or end that work and delete the state."
            ) from None

    def restart(self, max_tries: int) -> Restart:
        """Tell a retry from a clear. Only a clear changes ``max_tries``; ``clear_number`` is run-wide."""
        if max_tries == self.max_tries:
            return Restart.RETRY
        return Restart.CLEAR_AFTER_SUCCESS if self.succeeded else Restart.CLEAR
