"""The arguments that resume, suspend and sync have in common."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from datetime import UTC, datetime
from typing import Any

from mlfleet.core.errors import WrongRequest, prefixed
from mlfleet.core.inputs.arguments import flag, is_unset
from mlfleet.core.inputs.config import Source
from mlfleet.core.reconcile.goal import Goal, SnapshotT, task_log
from mlfleet.core.reconcile.operator import ReconcileOperator
from mlfleet.slurm import controller, google, hostlist
from mlfleet.slurm.cluster import DEFAULT_CLUSTER_FILE, Cluster

_MAX_SHOWN = 500


class ClusterGoal(Goal[SnapshotT]):
    cluster: Cluster
    slurm_conn_id: str = controller.DEFAULT_CONN_ID
    gcp_conn_id: str = google.DEFAULT_CONN_ID
    dry_run: bool = False

    @property
    def _google(self) -> google.GoogleHook:
        return google.GoogleHook(self.gcp_conn_id, self.cluster.project, self.cluster.name)


class ClusterOperator(ReconcileOperator):
    """An operator that powers a cluster's nodes.

    :param cluster: Cluster Toolkit's configuration: a ``gs://`` address, a folder, a file or a mapping. Templated.
    :param dry_run: return the plan and change nothing. Templated.
    """

    template_fields: Sequence[str] = ("cluster", "slurm_conn_id", "gcp_conn_id", "plan_only")
    usual_poll_interval = 10.0

    def __init__(
        self,
        *,
        cluster: Source = DEFAULT_CLUSTER_FILE,
        slurm_conn_id: str = controller.DEFAULT_CONN_ID,
        gcp_conn_id: str = google.DEFAULT_CONN_ID,
        dry_run: bool | str = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.cluster = cluster
        self.slurm_conn_id = slurm_conn_id
        self.gcp_conn_id = gcp_conn_id
        self.plan_only = dry_run  # BaseOperator has a method named dry_run.

    def _goal_fields(self) -> dict[str, Any]:
        cluster = Cluster.load(self.cluster, self.gcp_conn_id)
        for warning in cluster.warnings:
            task_log.warning("%s", warning)
        connections = {"slurm_conn_id": self.slurm_conn_id, "gcp_conn_id": self.gcp_conn_id}
        return {"cluster": cluster, "dry_run": flag("dry_run", self.plan_only), **connections}


class NodesOperator(ClusterOperator):
    """An operator to which Slurm's power programs, or a user, hand some nodes."""

    template_fields = (*ClusterOperator.template_fields, "nodes", "requested_at")

    def __init__(
        self, *, nodes: str | Iterable[str], requested_at: datetime | str | None = None, **kwargs: Any
    ) -> None:
        super().__init__(**kwargs)
        self.nodes = nodes
        self.requested_at = requested_at

    def _goal_fields(self) -> dict[str, Any]:
        nodes, requested_at = _node_names(self.nodes), _optional_time("requested_at", self.requested_at)
        fields = super()._goal_fields()
        # Slurm's own list may mix ours with others. Then ours are started or removed, and the task fails afterwards.
        if not requested_at and (problem := unknown_nodes(fields["cluster"], nodes)):
            raise WrongRequest(problem)
        return fields | {"nodes": hostlist.compress(nodes), "requested_at": requested_at}


def unknown_nodes(cluster: Cluster, nodes: Iterable[str]) -> str | None:
    """Name the nodes that are not the cluster's, and those that are."""
    if not (unknown := {node for node in nodes if not cluster.nodeset_of(node)}):
        return None
    known = (f"{cluster.name}-{name}-[0-{each.size - 1}]" for name, each in cluster.nodesets.items() if each.size)
    named = hostlist.compress(unknown, sort=True)[:_MAX_SHOWN]
    return f"nodes: the cluster has no {named}; its nodes are {','.join(known)[:_MAX_SHOWN]}"


def _node_names(value: str | Iterable[str]) -> set[str]:
    with prefixed("nodes: "):
        nodes = set() if is_unset(value) else set(hostlist.expand(value))
    if not nodes:
        raise WrongRequest("nodes: give a hostlist, such as demo-cpu-[0-3]")
    return nodes


def _optional_time(name: str, value: datetime | str | None) -> datetime | None:
    if is_unset(value):
        return None
    try:
        time = value if isinstance(value, datetime) else datetime.fromisoformat(str(value).strip())
    except ValueError:
        raise WrongRequest(f"{name}: {value!r} is not a time; write it like 2026-01-31T12:00:00Z") from None
    return time if time.tzinfo else time.replace(tzinfo=UTC)
