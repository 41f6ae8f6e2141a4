"""Wait until nodes have registered with Slurm."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from datetime import datetime
from typing import Any

from airflow.sdk import Context

from mlfleet.core.errors import TimedOut, WorkFailed, WrongRequest
from mlfleet.core.grouping import grouped
from mlfleet.core.reconcile.goal import Goal, Terms
from mlfleet.core.reconcile.operator import ReconcileSensor
from mlfleet.core.reconcile.steps import Done, Fail, Step, Wait
from mlfleet.slurm import hostlist
from mlfleet.slurm.controller import DEFAULT_CONN_ID, Node, shared_nodes

Nodes = Mapping[str, Node]


class NodesReady(Goal[Nodes]):
    nodes: str = ""
    conn_id: str = DEFAULT_CONN_ID

    async def observe(self) -> Nodes:
        return await shared_nodes(self.conn_id)

    def decide(self, snapshot: Nodes, now: datetime) -> Step:
        names = set(hostlist.expand(self.nodes))
        if unknown := names - snapshot.keys():
            fix = "check the names, and on Slurm 22.05 set PrivateData=cloud"
            return Fail(WrongRequest(f"nodes: Slurm does not list {hostlist.compress(unknown)}; {fix}"))
        waiting = [snapshot[name] for name in names if not snapshot[name].ready]
        if not waiting:
            return Done(f"{len(names)} of {len(names)} nodes are ready", {"ready": self.nodes})
        if failed := _by_cause(node for node in waiting if self._given_up(node)):
            return Fail(WorkFailed(f"Nodes will not come up: {_listed(failed)}", details={"failed": failed}))
        if self.terms.overdue(now):
            return Fail(TimedOut(f"Nodes were not ready in time: {_listed(_by_cause(waiting))}"))
        return Wait(f"Waiting for {hostlist.compress({node.name for node in waiting})}")

    def _given_up(self, node: Node) -> bool:
        if node.has("DOWN", "DRAIN", "FAIL"):
            return True
        # A failed node is DOWN only for a moment, and keeps its reason. Slurm's times are whole seconds.
        since = self.terms.started_at.replace(microsecond=0)
        blamed = bool(node.reason and node.reason_changed_at and node.reason_changed_at >= since)
        return blamed and not node.wanted and node.has("POWER_DOWN", "POWERING_DOWN", "POWERED_DOWN")


def _by_cause(nodes: Iterable[Node]) -> dict[str, str]:
    names = grouped((": ".join(filter(None, (node.state_text, node.present_reason))), node.name) for node in nodes)
    return {cause: hostlist.compress(set(names[cause])) for cause in sorted(names)}


def _listed(by_cause: Mapping[str, str]) -> str:
    return "; ".join(f"{nodes} ({cause})" for cause, nodes in by_cause.items())


class NodesReadySensor(ReconcileSensor):
    """Wait until every node can run work. It only watches, and fails as soon as Slurm gives up on a node.

    Returns ``{"ready": hostlist}``.

    :param nodes: a hostlist or a list of names (templated). If it is empty, there is nothing to wait for.
    :param slurm_conn_id: the ``slurm`` connection (templated).
    """

    template_fields: Sequence[str] = ("nodes", "slurm_conn_id")

    def __init__(self, *, nodes: str | Sequence[str], slurm_conn_id: str = DEFAULT_CONN_ID, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.nodes = nodes
        self.slurm_conn_id = slurm_conn_id

    def goal(self, terms: Terms, context: Context) -> NodesReady:
        nodes = hostlist.compress(set(hostlist.expand(self.nodes)))
        return NodesReady(terms=terms, nodes=nodes, conn_id=self.slurm_conn_id)
