"""What a task keeps in Airflow's task state store between tries."""

from __future__ import annotations

from typing import Any, Literal

from pydantic import BaseModel, Field, ValidationError

from mlfleet.core.errors import WrongRequest
from mlfleet.core.reconcile.goal import Restart, Terms

RECORD_KEY = "mlfleet"


class Record(BaseModel):
    """One value under one key, so that a crash cannot leave half of it written."""

    format: Literal[1] = 1
    terms: Terms
    max_tries: int
    #: Changes at each clear of this task. Empty if the first release stored the record.
    clear_stamp: str = ""
    succeeded: bool = False
    #: The try failed, and its work had ended or was withdrawn.
    ended: bool = False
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

    @property
    def settled(self) -> bool:
        """Whether the try that stored this left nothing for another to adopt."""
        return self.succeeded or self.ended

    def restart(self, *, max_tries: int, retries: int, clear_stamp: str) -> Restart:
        """Tell a retry from a clear, given the task's present values."""
        stamped = bool(clear_stamp and self.clear_stamp)
        # A clear sets max_tries to the tries so far plus ``retries``. If the user also lowered ``retries``, max_tries
        # may not change, and a retry would look the same. The stamp then decides, but a clear over REST with
        # reset_dag_runs off keeps the stamp. When in doubt it counts as a retry, which stops nothing.
        sum_fits = max_tries - retries >= self.terms.try_number
        cleared = (
            max_tries != self.max_tries
            or (stamped and clear_stamp != self.clear_stamp)
            or (sum_fits and (self.succeeded or not stamped))
        )
        if not cleared:
            return Restart.RETRY
        return Restart.CLEAR_AFTER_SUCCESS if self.succeeded else Restart.CLEAR
