"""What we read of Google's resources, and the labels that say which cluster, Airflow and resume made them."""

from __future__ import annotations

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any, Self

from pydantic import BaseModel, Field

from mlfleet.slurm.google.api import Json, path_of
from mlfleet.slurm.google.errors import GoogleCause, causes_in
from mlfleet.slurm.spot import is_spot

CLUSTER_LABEL = "slurm_cluster_name"
JOB_LABEL = "slurm_job_id"
#: Holds ``Owner.key`` of the task that asked for the machine.
RESUME_LABEL = "mlfleet_resume"
#: Says which Airflow made it; see ``slurm/ownership.py``.
STAMP_LABEL = "mlfleet_installation"


def last_part(link: str) -> str:
    return link.rpartition("/")[2]


def time_of(text: str | None) -> datetime | None:
    return datetime.fromisoformat(text) if text else None


def _described(resource: Json) -> dict[str, str]:
    try:
        return dict(json.loads(resource.get("description", "")))
    except (ValueError, TypeError):
        return {}


def _metadata(resource: Json) -> dict[str, str]:
    return {each["key"]: each.get("value", "") for each in resource.get("metadata", {}).get("items", ())}


@dataclass(frozen=True, slots=True, kw_only=True)
class Labelled:
    """A resource that may say whose it is. One that takes no labels has them as JSON in its description."""

    labels: Mapping[str, str] = field(default_factory=dict)
    created_at: datetime | None = None

    @property
    def cluster(self) -> str:
        return self.labels.get(CLUSTER_LABEL, "")

    @property
    def resume(self) -> str:
        return self.labels.get(RESUME_LABEL, "")

    @property
    def stamp(self) -> str:
        return self.labels.get(STAMP_LABEL, "")


@dataclass(frozen=True, slots=True)
class Vm(Labelled):
    name: str
    zone: str
    status: str
    id: str = ""
    spot: bool = False
    #: When it last began to run. A flex VM can be created hours before that.
    started_at: datetime | None = None
    addresses: tuple[str, ...] = ()
    policies: tuple[str, ...] = ()
    #: A managed instance group may hold it. Only the group can say.
    from_group: bool = False

    @property
    def leaving(self) -> bool:
        return self.status in ("PENDING_STOP", "STOPPING", "SUSPENDING", "DEPROVISIONING")

    @property
    def stopped(self) -> bool:
        return self.status in ("STOPPED", "SUSPENDED", "TERMINATED")

    @classmethod
    def parse(cls, vm: Json) -> Self:
        return cls(
            name=vm["name"],
            zone=last_part(vm["zone"]),
            status=vm["status"],
            id=str(vm.get("id", "")),
            created_at=time_of(vm.get("creationTimestamp")),
            labels=vm.get("labels", {}),
            spot=is_spot(vm.get("scheduling", {})),
            started_at=time_of(vm.get("lastStartTimestamp") or vm.get("creationTimestamp")),
            addresses=tuple(each["networkIP"] for each in vm.get("networkInterfaces", ()) if "networkIP" in each),
            policies=tuple(map(last_part, vm.get("resourcePolicies", ()))),
            from_group="created-by" in _metadata(vm) and RESUME_LABEL not in vm.get("labels", {}),
        )


@dataclass(frozen=True, slots=True)
class Operation:
    """A Compute Engine or TPU operation. One that failed is ``done`` and has ``causes``."""

    path: str
    done: bool
    causes: tuple[GoogleCause, ...] = ()
    #: The name of what it acts on.
    target: str = ""
    group_id: str = ""
    #: Zones in which a bulkInsert made fewer VMs than it tried to.
    short_zones: tuple[str, ...] = ()
    #: VMs that a bulkInsert made and did not roll back.
    kept: int = 0

    @classmethod
    def parse(cls, operation: Json) -> Self:
        zones = operation.get("instancesBulkInsertOperationMetadata", {}).get("perLocationStatus", {})
        return cls(
            path=path_of(operation.get("selfLink") or operation["name"]),
            done=operation.get("status") == "DONE" or bool(operation.get("done")),
            causes=causes_in(operation.get("error")),
            target=last_part(operation.get("targetLink", "")),
            group_id=operation.get("operationGroupId", ""),
            short_zones=tuple(last_part(zone) for zone, status in zones.items() if _fell_short(status)),
            kept=sum(map(_kept, zones.values())),
        )


def _kept(status: Json) -> int:
    return max(int(status.get("createdVmCount", 0)) - int(status.get("deletedVmCount", 0)), 0)


def _fell_short(status: Json) -> bool:
    return bool(status.get("failedToCreateVmCount") or _kept(status) < status.get("targetVmCount", 0))


@dataclass(frozen=True, slots=True)
class Policy(Labelled):
    name: str
    path: str

    @classmethod
    def parse(cls, policy: Json) -> Self:
        created_at = time_of(policy.get("creationTimestamp"))
        return cls(policy["name"], path_of(policy["selfLink"]), labels=_described(policy), created_at=created_at)


@dataclass(frozen=True, slots=True)
class ResizeRequest:
    name: str
    state: str
    nodes: tuple[str, ...] = ()
    #: Final errors only. Those of the latest attempt are no reason to stop waiting.
    causes: tuple[GoogleCause, ...] = ()
    #: How long each VM runs once it has been created; 0 for no limit.
    run_seconds: int = 0

    @property
    def open(self) -> bool:
        """It may yet deliver VMs. Only in the state ACCEPTED can it be cancelled."""
        return self.state not in ("SUCCEEDED", "FAILED", "CANCELLED")

    @classmethod
    def parse(cls, request: Json) -> Self:
        nodes = tuple(each["name"] for each in request.get("instances", ()))
        causes = causes_in(request.get("status", {}).get("error"))
        run_seconds = int(request.get("requestedRunDuration", {}).get("seconds", 0))
        return cls(request["name"], request["state"], nodes, causes, run_seconds)


@dataclass(frozen=True, slots=True)
class Group(Labelled):
    """A managed instance group. ``cluster`` and ``resume`` are empty unless we made it."""

    name: str
    path: str
    template: str = ""
    #: Names of its managed instances, whether or not their VMs exist yet.
    members: frozenset[str] = frozenset()
    requests: tuple[ResizeRequest, ...] = ()
    id: str = ""
    #: The zone of each member that has one. A VM of the same name in another zone is not the group's.
    zones: Mapping[str, str] = field(default_factory=dict)

    def holds(self, vm: Vm) -> bool:
        return vm.name in self.members and self.zones.get(vm.name, vm.zone) == vm.zone

    @property
    def queued(self) -> frozenset[str]:
        return frozenset(node for request in self.requests if request.open for node in request.nodes)

    @property
    def nodes(self) -> frozenset[str]:
        """The nodes that it holds or has asked for."""
        return self.members | self.queued

    @classmethod
    def parse(cls, group: Json) -> Self:
        template = group.get("instanceTemplate") or (group.get("versions") or [{}])[0].get("instanceTemplate", "")
        return cls(
            name=group["name"],
            path=path_of(group["selfLink"]),
            template=path_of(template),
            created_at=time_of(group.get("creationTimestamp")),
            labels=_described(group),
            id=str(group.get("id", "")),
        )


@dataclass(frozen=True, slots=True)
class Tpu(Labelled):
    name: str
    zone: str
    state: str
    #: The Slurm nodes that it backs, and their addresses, both in worker order.
    nodes: tuple[str, ...] = ()
    addresses: tuple[str, ...] = ()

    @classmethod
    def parse(cls, node: Json) -> Self:
        *_, zone, _, name = node["name"].split("/")
        labels, metadata = node.get("labels", {}), node.get("metadata", {})
        workers = tuple(each.partition(":")[2] for each in metadata.get("slurm_names", "").split(";") if each)
        return cls(
            name=name,
            zone=zone,
            state=node.get("state", "UNKNOWN"),
            nodes=workers or (name,),
            addresses=tuple(each.get("ipAddress", "") for each in node.get("networkEndpoints", ())),
            created_at=time_of(node.get("createTime")),
            # Cluster Toolkit names the cluster in the metadata only.
            labels=labels | {CLUSTER_LABEL: labels.get(CLUSTER_LABEL) or metadata.get(CLUSTER_LABEL, "")},
        )


class InstanceTemplate(BaseModel):
    """An instance template, without its metadata, which may hold secrets."""

    machine_type: str = ""
    spot: bool = False
    gpus: int = 0
    labels: dict[str, str] = Field(default_factory=dict)
    disks: list[dict[str, Any]] = Field(default_factory=list)
    universe_domain: str = ""

    @classmethod
    def parse(cls, template: Json) -> Self:
        properties = template.get("properties", {})
        machine_type = last_part(properties.get("machineType", ""))
        attached = sum(each.get("acceleratorCount", 0) for each in properties.get("guestAccelerators", ()))
        # Accelerator machine types come with their GPUs, and say how many: a4x-highgpu-4g.
        built_in = next((int(p[:-1]) for p in machine_type.split("-") if p[:-1].isdigit() and p[-1] == "g"), 0)
        return cls(
            machine_type=machine_type,
            spot=is_spot(properties.get("scheduling", {})),
            gpus=attached or built_in,
            labels=properties.get("labels", {}),
            disks=properties.get("disks", []),
            universe_domain=_metadata(properties).get("universe_domain", ""),
        )


class Reservation(BaseModel):
    """A reservation, or what a future reservation amounts to now."""

    #: What a VM's reservation affinity names; empty if any matching VM may use it.
    affinity: str = ""
    policies: tuple[str, ...] = ()
    dense: bool = False
    calendar: bool = False
    #: It has machines to give, within its window.
    provisioned: bool = True
    starts_at: datetime | None = None
    ends_at: datetime | None = None

    def outside_window(self, now: datetime) -> bool:
        return bool((self.starts_at and now < self.starts_at) or (self.ends_at and now >= self.ends_at))

    def dormant(self, now: datetime) -> bool:
        return not self.provisioned or self.outside_window(now)
