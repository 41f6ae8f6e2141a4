"""What is read from Jenkins and EC2, and how ours is told from the rest. Times are epoch seconds."""

from __future__ import annotations

import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

from mlfleet.core.identity import TAG_PREFIX, fingerprint, home_of
from mlfleet.jenkins.logbook import Logbook
from mlfleet.jenkins.pools import Pool

#: Jenkins escapes an offline reason and cuts it at " : ", so these keep to letters, "-" and brackets.
RETIRING = "[mlfleet-retiring]"
KEEP = "[keep]"
FLEET_TAG = f"{TAG_PREFIX}fleet"
AGENT_TAG = f"{TAG_PREFIX}agent"
POOL_TAG = f"{TAG_PREFIX}pool"
KEEP_TAG = f"{TAG_PREFIX}keep"
ADDRESS_TAG = f"{TAG_PREFIX}address"
SESSION_TAG = f"{TAG_PREFIX}session"

_RETIRE_PREFIXES = (RETIRING, "[retire]", "[downscale]")
#: The classes of the offline causes that a person gives, by the page, the command line or a script.
_BY_HAND = ("UserCause", "ByCLI", "LegacyOfflineCause")
_SIGNATURE = re.compile(r"\[mlfleet (agent|placeholder) (\S+) ([0-9a-f]{16})\]")
_SESSION = re.compile(r"\[session (\S+)\]")


@dataclass(frozen=True, slots=True)
class QueueItem:
    """A build that is ready to run and has no executor. ``since`` is on our clock."""

    name: str
    why: str | None
    since: float
    #: The job's own label expression, which only freestyle jobs have and a build can override.
    job_label: str | None = None
    id: int = field(default=0, compare=False)


@dataclass(frozen=True, slots=True)
class Node:
    name: str
    description: str = ""
    labels: frozenset[str] = frozenset()
    built_in: bool = False
    #: Marked offline, or not connected.
    offline: bool = False
    marked_offline: bool = False
    idle: bool = True
    free_executors: int = 0
    offline_reason: str = ""
    #: The class of the offline cause. There is none before the first connection, nor after a restart.
    offline_cause: str = ""
    offline_at: float = 0

    @property
    def in_use(self) -> bool:
        """Its agent has certainly connected to this run of the controller."""
        return not (self.offline and self.idle)

    @property
    def retiring(self) -> bool:
        # In some languages, Jenkins fails to cut its own "Disconnected by somebody : " off the reason.
        parts = self.offline_reason.lower().split(" : ")
        return self.marked_offline and any(part.lstrip().startswith(_RETIRE_PREFIXES) for part in parts)

    @property
    def marked_by_program(self) -> bool:
        """A node monitor, of Jenkins or of any plugin, has taken it offline."""
        return self.marked_offline and bool(self.offline_cause) and not self.offline_cause.endswith(_BY_HAND)

    @property
    def kept(self) -> bool:
        return KEEP in self.description.lower() or KEEP in self.offline_reason.lower()

    def predates(self, session: str) -> bool:
        """Say whether we made it before the controller last restarted."""
        found = _SESSION.search(self.description)
        return found is not None and found[1] != session


@dataclass(frozen=True, slots=True)
class Instance:
    id: str
    agent: str
    pool: str
    state: str = "running"
    kept: bool = False
    #: The address and the session of the controller that it was launched for, if they were recorded.
    address: str = ""
    session: str = ""

    @property
    def alive(self) -> bool:
        return self.state not in ("shutting-down", "terminated")

    @property
    def powered(self) -> bool:
        return self.state in ("pending", "running")


@dataclass(frozen=True)
class Fleet:
    """The agents that one Airflow runs for one controller."""

    deployment: str
    controller: str
    installation: str = ""
    #: The fleets that it has taken over: its own from before it had an identity, or a replaced Airflow's.
    earlier: tuple[Fleet, ...] = ()

    @cached_property
    def id(self) -> str:
        return fingerprint([home_of(self.deployment, self.installation), self.controller])

    @property
    def ids(self) -> list[str]:
        return [fleet.id for fleet in (self, *self.earlier)]

    @property
    def unmarked(self) -> Fleet:
        """This fleet as a release without identities knew it."""
        return Fleet(self.deployment, self.controller)

    def signature(self, kind: str, pool: str, name: str) -> str:
        """Return the text in a description that makes a node ours. It covers the name, so a copy is not ours."""
        digest = fingerprint([home_of(self.deployment, self.installation), self.controller, name])
        return f"[mlfleet {kind} {pool} {digest}]"

    def describe_agent(self, pool: str, name: str, session: str) -> str:
        return self.signature("agent", pool, name) + (f" [session {session}]" if session else "")

    def owns(self, node: Node) -> tuple[str, str] | None:
        """Return the kind and the pool of a node of ours."""
        found = _SIGNATURE.search(node.description)
        if found and any(found[0] == fleet.signature(found[1], found[2], node.name) for fleet in (self, *self.earlier)):
            return found[1], found[2]
        return None

    def is_anothers_agent(self, node: Node, pools: Collection[str]) -> bool:
        """Say whether another Airflow runs this node as an agent of a pool that has the name of one of ours."""
        found = _SIGNATURE.search(node.description)
        return found is not None and found[1] == "agent" and found[2] in pools and not self.owns(node)

    def placeholders(self, name: str, pool: Pool) -> list[str]:
        """Name a pool's two placeholders. New labels give new names, so none is ever edited."""
        stem = f"{name}-placeholder-{fingerprint([self.id, sorted(pool.labels)], 6)}"
        return [f"{stem}-1", f"{stem}-2"]

    @property
    def label_probe(self) -> str:
        """Name a placeholder that suits no build. It sorts first, so its refusal, with the label, is always shown."""
        return f"0--placeholder-{self.id[:6]}"

    @property
    def trial_node(self) -> str:
        return f"mlfleet-permission-check-{self.id}"

    def tags(self, pool: str, agent: str) -> Mapping[str, str]:
        return {
            "Name": agent,
            FLEET_TAG: self.id,
            AGENT_TAG: agent,
            POOL_TAG: pool,
            f"{TAG_PREFIX}deployment": self.deployment[:256],
            f"{TAG_PREFIX}installation": self.installation,
            f"{TAG_PREFIX}controller": self.controller[:256],
        }


@dataclass(frozen=True)
class FleetSnapshot:
    fleet: Fleet
    #: Changes when the controller restarts.
    session: str
    nodes: Sequence[Node]
    queue: Sequence[QueueItem]
    #: The fleet's own instances, recently terminated ones included.
    instances: Sequence[Instance]
    logbook: Logbook
    #: Where the controller was reached.
    address: str = ""
