"""A cluster: its nodesets and partitions, and how its nodes are named."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from typing import Annotated, Any, Self

from pydantic import Field, ValidationInfo, field_validator, model_validator

from mlfleet.core.grouping import grouped
from mlfleet.core.inputs import config
from mlfleet.core.inputs.config import Source
from mlfleet.slurm.cluster.keys import unread_keys
from mlfleet.slurm.cluster.nodesets import NOT_BLANK, PROJECT, Flex, Nodeset, Section, TpuNodeset, Words, like
from mlfleet.slurm.cluster.source import read_cluster

DEFAULT_CLUSTER_FILE = "slurm/config.yaml"

_MAX_VM_NAME = 63

ClusterName = Annotated[str, like("[a-z][-a-z0-9]*", "hpc: lower-case letters, digits and hyphens, a letter first")]


class Partition(Section):
    partition_name: str
    partition_nodeset: Words = ()
    partition_nodeset_tpu: Words = ()
    enable_job_exclusive: bool = False

    def holds(self, nodeset: str) -> bool:
        return nodeset in self.partition_nodeset or nodeset in self.partition_nodeset_tpu


class Cluster(Section):
    """A node is named ``<cluster>-<nodeset>-<index>``, from 0 with the static ones first, and so is its VM."""

    slurm_cluster_name: Annotated[ClusterName, NOT_BLANK]
    project: Annotated[str, NOT_BLANK, like(PROJECT, "my-project")]
    nodeset: dict[str, Nodeset] = Field(default_factory=dict)
    nodeset_tpu: dict[str, TpuNodeset] = Field(default_factory=dict)
    partitions: dict[str, Partition] = Field(default_factory=dict)
    #: Where a TPU's startup script finds the cluster's files.
    bucket_path: str = ""
    #: Seconds that a VM's startup script may take.
    compute_startup_scripts_timeout: int = Field(default=300, ge=0)
    universe_domain: Annotated[str, NOT_BLANK, like(r"[-a-z0-9.]+", "googleapis.com")] = "googleapis.com"
    #: What the source asks for that mlfleet does not do.
    warnings: tuple[str, ...] = ()

    @classmethod
    def load(cls, source: Source, gcp_conn_id: str | None = "google_cloud_default") -> Self:
        """Read any form of the configuration. It may wait for a bucket, so call it outside any event loop."""
        document, origin = read_cluster(source, gcp_conn_id)
        cluster = config.validate(cls, {**document, "warnings": ()}, origin)
        read = {"nodeset": Nodeset.model_fields, "nodeset_tpu": TpuNodeset.model_fields, "": cls.model_fields}
        read |= {"partitions": Partition.model_fields, "dws_flex": Flex.model_fields}
        warnings = [f"nodeset.{name}: {each.unsupported}" for name, each in cluster.nodeset.items() if each.unsupported]
        return cluster.but(warnings=(*warnings, *unread_keys(document, read)))

    @property
    def name(self) -> str:
        return self.slurm_cluster_name

    @cached_property
    def nodesets(self) -> dict[str, Nodeset | TpuNodeset]:
        """Both kinds, by ``nodeset_name``."""
        return {each.nodeset_name: each for each in self._all_nodesets()}

    def nodeset_of(self, node: str) -> Nodeset | TpuNodeset | None:
        """Return None for a name that is not a configured node, and so not ours to power."""
        prefix, _, index = node.rpartition("-")
        nodeset = self._by_prefix.get(prefix)
        plain_number = index.isascii() and index.isdigit() and (index == "0" or index[0] != "0")
        return nodeset if nodeset and plain_number and int(index) < nodeset.size else None

    def nodes(self, nodeset: Nodeset | TpuNodeset) -> list[str]:
        return [f"{self.name}-{nodeset.nodeset_name}-{index}" for index in range(nodeset.size)]

    def is_static(self, node: str) -> bool:
        nodeset = self.nodeset_of(node)
        return nodeset is not None and index_of(node) < nodeset.node_count_static

    def preserves(self, workers: Sequence[str]) -> bool:
        """Say whether the TPU behind these nodes is stopped rather than deleted. Only one of a single VM can stop."""
        nodeset = self.nodeset_of(workers[0])
        return isinstance(nodeset, TpuNodeset) and nodeset.preserve_tpu and nodeset.vm_count == len(workers) == 1

    def by_nodeset(self, nodes: Iterable[str]) -> dict[str, list[str]]:
        """Return the configured ones among ``nodes`` by nodeset name, each list in index order."""
        found = grouped((nodeset.nodeset_name, node) for node in nodes if (nodeset := self.nodeset_of(node)))
        # Not through a set: the names mostly come in order, and then sorting takes one pass.
        return {name: sorted(dict.fromkeys(found[name]), key=index_of) for name in sorted(found)}

    def policy_name(self, nodeset: str, job_id: int, number: int) -> str:
        """Name a placement policy as Cluster Toolkit does. Job 0 stands for the nodes that jobs share."""
        return f"{self._policy_prefix(nodeset)}-{job_id}-{number}"

    def job_of_policy(self, name: str) -> int | None:
        """Return the job that a placement policy was made for, or None if it is not this cluster's."""
        match = re.fullmatch(r"(.+)-([0-9]+)-[0-9]+", name)
        return int(match[2]) if match and match[1] in map(self._policy_prefix, self.nodesets) else None

    def _policy_prefix(self, nodeset: str) -> str:
        return f"{self.name}-slurmgcp-managed-{nodeset}"

    @cached_property
    def _by_prefix(self) -> dict[str, Nodeset | TpuNodeset]:
        return {f"{self.name}-{name}": nodeset for name, nodeset in self.nodesets.items()}

    def _all_nodesets(self) -> list[Nodeset | TpuNodeset]:
        return [*self.nodeset.values(), *self.nodeset_tpu.values()]

    @field_validator("nodeset", "nodeset_tpu", "partitions", mode="before")
    @classmethod
    def _name_by_key(cls, entries: Any, info: ValidationInfo) -> Any:
        key = "partition_name" if info.field_name == "partitions" else "nodeset_name"
        if not isinstance(entries, Mapping):
            return {} if entries == [] else entries
        return {
            name: {**entry, key: entry.get(key) or name} if isinstance(entry, Mapping) else entry
            for name, entry in entries.items()
            # GKE starts and stops a node pool's machines.
            if not (isinstance(entry, Mapping) and entry.get("gke_nodepool"))
        }

    @model_validator(mode="after")
    def _check(self) -> Self:
        names = [each.nodeset_name for each in self._all_nodesets()]
        if not names:
            raise ValueError("nodeset: there is none; give at least one under nodeset or nodeset_tpu")
        for each in self._all_nodesets():
            if names.count(each.nodeset_name) > 1:
                raise ValueError(f"nodeset_name: two nodesets are named {each.nodeset_name}; rename one")
            if len(f"{self.name}-{each.nodeset_name}-{max(each.size - 1, 0)}") > _MAX_VM_NAME:
                raise ValueError(f"nodeset_name: {each.nodeset_name} makes names over 63 characters; shorten it")
        return self


def index_of(node: str) -> int:
    return int(node.rpartition("-")[2])
