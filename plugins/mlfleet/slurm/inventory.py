"""What a cluster looks like now. Read-only."""

from __future__ import annotations

from collections.abc import Sequence
from datetime import UTC, datetime

from pydantic import BaseModel

from mlfleet.core.clock import utcnow
from mlfleet.slurm import controller, hostlist
from mlfleet.slurm.cluster import Cluster
from mlfleet.slurm.controller import Node
from mlfleet.slurm.cooldown import MEMORY, FailedStart, read_cool_downs, resting_until, variable_name
from mlfleet.slurm.sync.boots import last_joined

#: The phases of a node, those that need attention first.
PHASES = ("unlisted", "down", "resting", "drained", "silent", "powering up", "busy", "idle", "powering down", "off")


class NodeRow(BaseModel):
    """The nodes of one nodeset that have the same state and reason."""

    nodeset: str
    #: One of ``PHASES``.
    phase: str
    #: As Slurm writes it, such as ``IDLE+CLOUD+POWERED_DOWN``.
    state: str
    #: Anyone with a Slurm operator's rights can write this text.
    reason: str
    reason_changed_at: datetime | None
    nodes: str
    count: int
    #: When the latest of those that are in service booted.
    joined_at: datetime | None = None


class RestRow(BaseModel):
    """A nodeset for which no machine is asked just now."""

    nodeset: str
    until: datetime
    cause: str
    #: Deleting this Variable ends the rest.
    variable: str


async def troubles(cluster: Cluster, rows: Sequence[NodeRow] = ()) -> tuple[list[RestRow], list[FailedStart]]:
    """Return the rests, and the last day's failures by cause, the latest first. Slurm itself soon forgets them.

    ``rows`` show which nodesets have recovered since sync last looked.
    """
    now, rests, failures = utcnow(), [], dict[tuple[str, str, bool], FailedStart]()
    for nodeset, record in (await read_cool_downs(cluster)).items():
        if record.until and record.paused(now):
            variable = variable_name(cluster.name, nodeset)
            rests.append(
                RestRow(nodeset=nodeset, until=record.until.astimezone(UTC), cause=record.cause, variable=variable)
            )
        joined_at = max((row.joined_at for row in rows if row.nodeset == nodeset and row.joined_at), default=None)
        for each in (each.given(joined_at) for each in record.recent if now - each.at < MEMORY):
            earlier = failures.get(key := (nodeset, each.cause.partition(":")[0], each.recovered))
            nodes = hostlist.compress(set(hostlist.expand([each.nodes, earlier.nodes if earlier else ""])))
            failures[key] = each.model_copy(update={"nodes": nodes})
    return rests, sorted(failures.values(), key=lambda row: row.at, reverse=True)


async def nodes(cluster: Cluster) -> list[NodeRow]:
    """Return the configured nodes by nodeset, state and reason."""
    listed = await (await controller.connect()).nodes()
    alike: dict[tuple[str, frozenset[str], str], list[Node]] = {}
    for name, nodeset in cluster.nodesets.items():
        for node in (listed.get(each) or Node(each, frozenset()) for each in cluster.nodes(nodeset)):
            alike.setdefault((name, node.state, node.present_reason), []).append(node)
    rows = [
        NodeRow(
            nodeset=nodeset,
            phase=phase_of(found[0]),
            state=found[0].state_text,
            reason=reason,
            reason_changed_at=max((at for node in found if reason and (at := node.reason_changed_at)), default=None),
            nodes=hostlist.compress(node.name for node in found),
            count=len(found),
            joined_at=last_joined(found),
        )
        for (nodeset, _, reason), found in alike.items()
    ]
    return sorted(rows, key=lambda row: (row.nodeset, PHASES.index(row.phase), row.state, row.reason))


def phase_of(node: Node) -> str:
    tests = {
        "unlisted": not node.state,
        "down": node.has("DOWN", "FAIL", "ERROR", "INVALID_REG"),
        "resting": node.has("DRAIN") and resting_until(node.reason) is not None,
        "drained": node.has("DRAIN"),
        "powering up": node.wanted,
        "off": node.has("POWERED_DOWN", "FUTURE"),
        "powering down": node.has("POWERING_DOWN", "POWER_DOWN"),
        "silent": node.has("NOT_RESPONDING"),
        "busy": node.busy or node.has("COMPLETING"),
    }
    return next((phase for phase, holds in tests.items() if holds), "idle")
