"""The cluster's nodes on the Fleet page."""

from __future__ import annotations

import asyncio
from collections.abc import Iterable
from dataclasses import dataclass, field
from datetime import datetime, timedelta
from typing import TYPE_CHECKING

from mlfleet.core.clients.shared import import_aside
from mlfleet.core.registry.panels import Part, in_use, parts
from mlfleet.slurm.system import CLUSTER_FILE, CONN_ID

if TYPE_CHECKING:
    from mlfleet.slurm.cooldown import FailedStart
    from mlfleet.slurm.inventory import NodeRow, RestRow

NODE_TONES = {
    "busy": "busy",
    "idle": "good",
    "powering up": "starting",
    "powering down": "ending",
    "resting": "warn",
    "drained": "warn",
    "silent": "bad",
    "down": "bad",
    "unlisted": "bad",
    "off": "free",
}
#: How long the tile speaks of a failure. The section keeps it for a day.
_ON_THE_TILE = timedelta(hours=1)


@dataclass(frozen=True)
class Nodes:
    cluster: str
    rows: list[NodeRow]
    rests: list[RestRow] = field(default_factory=list)
    failures: list[FailedStart] = field(default_factory=list)


async def read() -> Nodes | None:
    if not await in_use(CLUSTER_FILE, CONN_ID):
        return None
    inventory = await import_aside("mlfleet.slurm.inventory")
    cluster = await asyncio.to_thread(inventory.Cluster.load, CLUSTER_FILE)
    rows = await inventory.nodes(cluster)
    return Nodes(cluster.name, rows, *await inventory.troubles(cluster, rows))


def node_bar(rows: Iterable[NodeRow]) -> list[Part]:
    return parts(((row.phase, row.count) for row in rows), NODE_TONES)


def headline(nodes: Nodes | None, now: datetime) -> tuple[str, str | None]:
    """Return the tile's line and its tone: the most pressing of what the section shows."""
    if nodes and nodes.rests:
        first, *others = nodes.rests
        return (f"{len(nodes.rests):,} nodesets are resting" if others else f"{first.nodeset} is resting"), "bad"
    if out := sum(row.count for row in (nodes.rows if nodes else ()) if NODE_TONES.get(row.phase) in ("bad", "warn")):
        return f"{out:,} out of service", "bad"
    if nodes and any(now - each.at < _ON_THE_TILE and not each.recovered for each in nodes.failures):
        return "Nodes failed to start", "warn"
    return "None out of service", None


def troubled_nodes(nodes: Nodes) -> list[NodeRow]:
    """Return the nodes that are out of service, then those that are back with a reason which no failure shows."""
    rank = {"bad": 0, "warn": 1}
    shown = tuple(f"mlfleet: {each.cause.partition(':')[0]}:" for each in nodes.failures)
    back = (row for row in nodes.rows if row.reason and row.phase in ("off", "powering down"))
    found = [row for row in nodes.rows if NODE_TONES.get(row.phase) in rank]
    found += [row for row in back if not row.reason.startswith(shown)]
    return sorted(found, key=lambda row: (rank.get(NODE_TONES[row.phase], 2), -row.count))
