"""What neither Jenkins nor EC2 remembers, kept between rounds in one Airflow Variable.

If it is lost, every clock starts again, so agents are only removed later than they would have been.
"""

from __future__ import annotations

from enum import StrEnum

from pydantic import BaseModel, Field

from mlfleet.core.airflow import variables
from mlfleet.core.reconcile.breaker import Breaker


class State(StrEnum):
    #: The node exists, and no launch is known to have gone through.
    UNLAUNCHED = "unlaunched"
    STARTING = "starting"
    IDLE = "idle"
    BUSY = "busy"
    DISCONNECTED = "disconnected"
    DRAINING = "draining"
    #: Taken offline by a program, such as the node monitor for disk space.
    FAULTY = "faulty"
    #: Taken offline by a person.
    HELD = "held"
    NO_INSTANCE = "no_instance"
    NO_NODE = "no_node"


class AgentEntry(BaseModel):
    """One agent's state, and since when we have seen it so."""

    state: State = State.UNLAUNCHED
    since: float = 0
    launched: bool = False
    connected: bool = False
    #: Already counted against its pool's health, or removed.
    failed: bool = False
    #: The launch option that was sent last, and so the only one that may have taken effect.
    option: int = 0
    #: When it was first seen online.
    online_at: float | None = None
    #: It has worked, so whatever befalls it now says nothing about its pool.
    proved: bool = False
    #: It may be another controller's agent.
    stranger: bool = False
    #: It was draining, and we put it back online for a Pipeline that had to resume there.
    drain: bool = False


class Health(BaseModel):
    #: Agents that never connected, or went bad soon after.
    starts: Breaker = Breaker()
    #: Rounds in which EC2 refused every way to launch.
    refusals: Breaker = Breaker()
    #: What earlier releases stored in place of ``starts``. ``health.py`` carries it over.
    failed_starts: int = 0
    failed_at: float = 0


class RoundResult(BaseModel):
    launch: dict[str, int] = Field(default_factory=dict)
    retire: list[str] = Field(default_factory=list)
    reasons: list[str] = Field(default_factory=list)


class LastRound(RoundResult):
    at: float = 0


class Logbook(BaseModel):
    session: str = ""
    address: str = ""
    restarted_at: float | None = None
    agents: dict[str, AgentEntry] = Field(default_factory=dict)
    health: dict[str, Health] = Field(default_factory=dict)
    #: By queue id, the builds that an idle agent refused until it was retired.
    turned_down: dict[int, Breaker] = Field(default_factory=dict)
    last_round: LastRound | None = None
    #: The latest round that launched or retired something.
    last_change: LastRound | None = None

    @property
    def blank(self) -> bool:
        """It was never saved, or has been lost."""
        return not self.health


def variable_of(fleet_id: str) -> str:
    return f"mlfleet_jenkins_{fleet_id}"


class LogbookStore:
    """:param earlier: the ids of fleets that this one has taken over. It goes on from their clocks."""

    def __init__(self, fleet_id: str, *earlier: str) -> None:
        self.key = variable_of(fleet_id)
        self._earlier = [variable_of(each) for each in earlier]

    async def load(self) -> Logbook:
        for key in (self.key, *self._earlier):
            logbook = await variables.load(key, Logbook, "every agent's clock starts again")
            if not logbook.blank:
                break
        return logbook

    async def save(self, logbook: Logbook) -> None:
        about = "The Jenkins autoscaler's clocks and last round. Deleting it ends every pool's pause."
        await variables.write(self.key, logbook.model_dump_json(exclude_defaults=True), about)
        for key in self._earlier:
            if await variables.read(key) not in (None, "{}"):
                await variables.write(key, "{}", "It makes the agents with the fleet tag in its key this Airflow's.")
