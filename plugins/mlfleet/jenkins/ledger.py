"""What neither Jenkins nor EC2 remembers, kept between rounds in one Airflow Variable.

If it is lost, every clock starts again, so agents are only removed later than they would have been.
"""

from __future__ import annotations

from collections.abc import Callable
from enum import StrEnum
from functools import partial
from typing import TypeVar

from airflow.sdk import Variable
from airflow.sdk.exceptions import AirflowRuntimeError
from pydantic import BaseModel, Field, ValidationError

from mlfleet.core.errors import TryAgain
from mlfleet.core.goal import task_log
from mlfleet.core.runtime import ask_airflow, in_task

T = TypeVar("T")


class State(StrEnum):
    #: The node exists, and no launch is known to have gone through.
    UNLAUNCHED = "unlaunched"
    STARTING = "starting"
    IDLE = "idle"
    BUSY = "busy"
    DISCONNECTED = "disconnected"
    DRAINING = "draining"
    #: Taken offline by a node monitor, such as the one for disk space.
    FAULTY = "faulty"
    #: Taken offline by a person.
    HELD = "held"
    NO_INSTANCE = "no_instance"
    NO_NODE = "no_node"


class Entry(BaseModel):
    """One agent's state, and since when we have seen it so."""

    state: State = State.UNLAUNCHED
    since: float = 0
    launched: bool = False
    connected: bool = False
    #: Already counted against its pool's health.
    failed: bool = False
    #: The launch option that was sent last, and so the only one that may have taken effect.
    option: int = 0


class Health(BaseModel):
    failed_starts: int = 0
    failed_at: float = 0
    #: When EC2 last refused every way to launch.
    refused_at: float = 0


class LastRound(BaseModel):
    at: float = 0
    launch: dict[str, int] = Field(default_factory=dict)
    retire: list[str] = Field(default_factory=list)
    reasons: list[str] = Field(default_factory=list)


class Ledger(BaseModel):
    session: str = ""
    restarted_at: float | None = None
    agents: dict[str, Entry] = Field(default_factory=dict)
    health: dict[str, Health] = Field(default_factory=dict)
    last_round: LastRound | None = None

    @property
    def blank(self) -> bool:
        """It was never saved, or has been lost."""
        return not self.health


class LedgerStore:
    def __init__(self, fleet_id: str) -> None:
        self.key = f"mlfleet_jenkins_{fleet_id}"

    async def load(self) -> Ledger:
        try:
            return Ledger.model_validate_json(await _ask(self._read))
        except ValidationError:
            task_log.warning("The Variable %s cannot be read, so every agent's clock starts again", self.key)
            return Ledger()

    async def save(self, ledger: Ledger) -> None:
        about = "The Jenkins autoscaler's clocks and last round. Deleting it ends every pool's pause."
        await _ask(partial(Variable.set, self.key, ledger.model_dump_json(exclude_defaults=True), about))

    def _read(self) -> str:
        stored = Variable.get(self.key, None)
        # Airflow reports its own outage as a missing Variable. Listing the keys does not.
        if stored is None and in_task() and self.key in Variable.keys(prefix=self.key):
            raise TryAgain(f"Airflow has the Variable {self.key} but did not return it")
        return stored or "{}"


async def _ask(call: Callable[[], T]) -> T:
    try:
        return await ask_airflow(call)
    except AirflowRuntimeError as error:
        raise TryAgain(f"Airflow could not serve the autoscaler's Variable: {error}") from None
