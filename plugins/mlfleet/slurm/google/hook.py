"""The calls that resume, suspend and sync make for one cluster.

A listing is whole or raises ``TryAgain``. A change returns its operation without waiting for it, and is safe to
send twice.
"""

from __future__ import annotations

import asyncio
import re
import uuid
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import timedelta
from functools import partial
from typing import Any

from mlfleet.core.clients.watch import shared_listing, shared_read
from mlfleet.core.errors import WrongRequest
from mlfleet.core.identity import fingerprint
from mlfleet.slurm.google.api import GoogleApi, Json, path_of, template_path, unless_gone
from mlfleet.slurm.google.errors import Forbidden, GoogleCause, NotFound, real_cause
from mlfleet.slurm.google.model import (
    Group,
    InstanceTemplate,
    Operation,
    Policy,
    Reservation,
    ResizeRequest,
    Tpu,
    Vm,
    last_part,
    time_of,
)
from mlfleet.slurm.google.watch import VM_FIELDS, OperationReader, VmReader, aggregated

_MAX_DELETIONS = 1000
_REPORT = "instances.reportHostAsFaulty"


def request_id(*parts: Any) -> str:
    """Derive a ``requestId``. Compute Engine answers a repeat with the first operation, even one that failed."""
    return str(uuid.UUID(fingerprint(parts, 32), version=4))


@dataclass(frozen=True)
class GoogleHook:
    """It holds nothing, so make one wherever it is needed.

    Deleting, starting and stopping return None if the resource is gone. Give another ``attempt`` to try again
    after an operation that failed.

    :param regions: if given, ``vms_named`` and ``groups`` need be whole only in these. A listing covers the world,
        and an outage on another continent should not keep nodes from starting.
    """

    conn_id: str
    project: str
    cluster: str
    regions: tuple[str, ...] = ()

    @property
    def compute(self) -> GoogleApi:
        return GoogleApi("compute", self.conn_id)

    @property
    def tpu(self) -> GoogleApi:
        return GoogleApi("tpu", self.conn_id)

    async def vms(self) -> list[Vm]:
        """Return the VMs that have the cluster's label or may be in one of its groups. Two zones can share a name."""
        found = await aggregated(self.compute, self.project, "instances", f"{self.cluster}-.*", VM_FIELDS)
        return [vm for vm in map(Vm.parse, found) if vm.cluster == self.cluster or (vm.from_group and not vm.cluster)]

    async def vms_named(self, names: Collection[str]) -> list[Vm]:
        """Return the VMs of these nodes, whoever owns them. Waiters share one listing."""
        if not names:
            return []
        reader = VmReader(self.compute, self.project, self.cluster, self.regions)
        return await shared_read("compute.instances", reader, lambda: reader, frozenset(names))

    async def delete_vm(self, vm: Vm, attempt: str = "") -> Operation | None:
        # By id rather than name, so that a late call cannot hit a newer VM.
        path = f"projects/{self.project}/zones/{vm.zone}/instances/{vm.id}"
        return await self._change("instances.delete", "DELETE", path, None, attempt)

    async def report_faulty_host(self, vm: Vm, body: Json) -> Operation | None:
        return await self._change(_REPORT, "POST", self._report_path(vm), body, vm.id)

    async def repair(self, vm: Vm) -> Operation | None:
        """Find the operation of ``report_faulty_host``, which lasts as long as the repair."""
        return await self.find_operation(f"zones/{vm.zone}", request_id(_REPORT, self._report_path(vm), vm.id))

    async def start_vm(self, vm: Vm, attempt: str) -> Operation | None:
        return await self._change("instances.start", "POST", f"{self._vm_path(vm)}/start", None, vm.id, attempt)

    async def insert(self, operation: str, path: str, body: Json, request: str) -> Operation:
        """Create a Compute Engine resource. ``path`` starts below the project."""
        url = f"projects/{self.project}/{path}"
        return Operation.parse(await self.compute.call(operation, "POST", url, body, requestId=request))

    async def operation(self, path: str) -> Operation:
        """Read an operation of either API. One that Google has forgotten is done, with no cause."""
        if "/locations/" in path:
            return await OperationReader(self.tpu).read(path)
        return await shared_read("compute.operations", self.conn_id, lambda: OperationReader(self.compute), path)

    async def find_operation(self, scope: str, request: str) -> Operation | None:
        """Find out whether a request arrived, without sending it. ``scope`` is ``zones/Z`` or ``regions/R``."""
        return next(iter(await self._operations(scope, f'clientOperationId = "{request}"')), None)

    async def vm_causes(self, bulk: Operation) -> dict[str, GoogleCause]:
        """Return why each VM of a finished bulkInsert failed. One that was never attempted has no entry."""
        causes = {}
        for zone in bulk.short_zones if bulk.group_id else ():
            for each in await self._operations(f"zones/{zone}", f'operationGroupId = "{bulk.group_id}"'):
                if each.path != bulk.path and (cause := real_cause(each.causes)):
                    causes[each.target] = cause
        return causes

    async def template(self, link: str) -> InstanceTemplate:
        path = template_path(link, self.project)
        return InstanceTemplate.parse(await self.compute.call("instanceTemplates.get", "GET", path))

    async def reservation(self, name: str, zone: str) -> Reservation:
        affinity = name if name.startswith("projects/") else f"projects/{self.project}/reservations/{name}"
        _, project, _, name, *_ = affinity.split("/")
        return await self._reservation(f"projects/{project}/zones/{zone}/reservations/{name}", affinity)

    async def future_reservation(self, link: str, zone: str) -> Reservation:
        path = path_of(link)
        if "/" not in path:
            path = f"projects/{self.project}/zones/{zone}/futureReservations/{path}"
        found = await self.compute.call("futureReservations.get", "GET", path)
        window = found.get("timeWindow", {})
        starts_at, ends_at = time_of(window.get("startTime")), time_of(window.get("endTime"))
        if starts_at and not ends_at and "duration" in window:
            ends_at = starts_at + timedelta(seconds=int(window["duration"].get("seconds", 0)))
        reservation = Reservation(provisioned=False)
        if made := found.get("status", {}).get("autoCreatedReservations"):
            affinity = re.sub(r"/zones/[^/]+", "", path_of(made[0])) if found.get("specificReservationRequired") else ""
            with suppress(NotFound):  # Google deletes the reservation when its time window closes.
                reservation = await self._reservation(path_of(made[0]), affinity)
        calendar = reservation.calendar or found.get("reservationMode") == "CALENDAR"
        return reservation.model_copy(update={"starts_at": starts_at, "ends_at": ends_at, "calendar": calendar})

    async def policies(self) -> list[Policy]:
        pattern = f"{self.cluster}-slurmgcp-managed-.*"
        return [
            Policy.parse(each) for each in await aggregated(self.compute, self.project, "resourcePolicies", pattern)
        ]

    async def delete_policy(self, policy: Policy, attempt: str = "") -> Operation | None:
        """Raises ``InUse`` while a VM or a group still has the policy."""
        return await self._change("resourcePolicies.delete", "DELETE", policy.path, None, policy.created_at, attempt)

    async def groups(self, *, resume: str | None = None) -> list[Group]:
        """Return the groups with the cluster's name prefix, or only those of one resume, with what they hold."""
        listed = await shared_listing("compute.groups", self, self._list_groups)
        groups = [group for group in listed if resume in (None, group.resume)]
        return [group for group in await asyncio.gather(*map(self.refreshed, groups)) if group]

    async def cancel_queued(self, group: Group, attempt: str = "") -> Operation | None:
        """Cancel the group's queued requests. One that has left the queue since it was read is no error."""
        operation = None
        for request in (each for each in group.requests if each.state == "ACCEPTED"):
            path = f"{group.path}/resizeRequests/{request.name}"
            try:
                operation = await self._change(
                    "resizeRequests.cancel", "POST", f"{path}/cancel", None, group.id, attempt
                )
            except WrongRequest as error:
                read = partial(self.compute.call, "resizeRequests.get", "GET", path)
                if isinstance(error, Forbidden) or await unless_gone(ResizeRequest.parse, read()) == request:
                    raise
        return operation

    async def delete_group(self, group: Group, attempt: str = "") -> Operation | None:
        """Delete a group and all its VMs."""
        return await self._change("instanceGroupManagers.delete", "DELETE", group.path, None, group.id, attempt)

    async def delete_members(self, group: Group, vms: Sequence[Vm], attempt: str = "") -> list[Operation]:
        operations = []
        for start in range(0, len(vms), _MAX_DELETIONS):
            some = vms[start : start + _MAX_DELETIONS]
            body = {"instances": [self._vm_path(vm) for vm in some], "skipInstancesOnValidationError": True}
            call, path = "instanceGroupManagers.deleteInstances", f"{group.path}/deleteInstances"
            operations.append(await self._change(call, "POST", path, body, [vm.id for vm in some], attempt))
        return [operation for operation in operations if operation]

    async def tpus(self, zone: str) -> list[Tpu]:
        """Return every TPU of a zone, whoever owns it: check ``cluster``."""
        return list(await shared_listing("tpu.nodes", (self, zone), partial(self._list_tpus, zone)))

    async def create_tpu(self, zone: str, name: str, body: Json) -> Operation:
        """This call has no request id. A repeat raises ``AlreadyExists``."""
        return Operation.parse(await self.tpu.call("nodes.create", "POST", self._tpus_path(zone), body, nodeId=name))

    async def start_tpu(self, tpu: Tpu) -> Operation | None:
        return await self._change_tpu("nodes.start", "POST", tpu, ":start")

    async def stop_tpu(self, tpu: Tpu) -> Operation | None:
        return await self._change_tpu("nodes.stop", "POST", tpu, ":stop")

    async def delete_tpu(self, tpu: Tpu) -> Operation | None:
        return await self._change_tpu("nodes.delete", "DELETE", tpu, "")

    async def _list_groups(self) -> list[Group]:
        kind, pattern = "instanceGroupManagers", f"{self.cluster}-.*"
        found = await aggregated(self.compute, self.project, kind, pattern, regions=self.regions)
        return list(map(Group.parse, found))

    async def _list_tpus(self, zone: str) -> list[Tpu]:
        return list(map(Tpu.parse, await self.tpu.items("nodes.list", "GET", self._tpus_path(zone), "nodes")))

    def _vm_path(self, vm: Vm) -> str:
        return f"projects/{self.project}/zones/{vm.zone}/instances/{vm.name}"

    def _report_path(self, vm: Vm) -> str:
        return f"{self._vm_path(vm)}/reportHostAsFaulty"

    def _tpus_path(self, zone: str) -> str:
        return f"projects/{self.project}/locations/{zone}/nodes"

    async def _change(self, call: str, method: str, path: str, body: Json | None, *identity: Any) -> Operation | None:
        request = request_id(call, path, *identity)
        return await unless_gone(Operation.parse, self.compute.call(call, method, path, body, requestId=request))

    async def _change_tpu(self, call: str, method: str, tpu: Tpu, verb: str) -> Operation | None:
        path = f"{self._tpus_path(tpu.zone)}/{tpu.name}{verb}"
        return await unless_gone(Operation.parse, self.tpu.call(call, method, path, {} if verb else None))

    async def _operations(self, scope: str, wanted: str) -> list[Operation]:
        path = f"projects/{self.project}/{scope}/operations"
        return list(map(Operation.parse, await self.compute.items("operations.list", "GET", path, filter=wanted)))

    async def refreshed(self, group: Group) -> Group | None:
        """Read what a group holds now, or return None if it is gone."""
        # Requests first: a node that moves from the queue into the group between the two reads shows in both.
        try:
            requests = await self.compute.items("resizeRequests.list", "GET", f"{group.path}/resizeRequests")
            call = "instanceGroupManagers.listManagedInstances"
            members = await self.compute.items(call, "POST", f"{group.path}/listManagedInstances", "managedInstances")
        except NotFound:
            return None
        names = frozenset(each.get("name") or last_part(each.get("instance", "")) for each in members)
        links = (path_of(each.get("instance", "")).split("/") for each in members)
        zones = {parts[-1]: parts[-3] for parts in links if "zones" in parts}
        return replace(group, members=names, requests=tuple(map(ResizeRequest.parse, requests)), zones=zones)

    async def _reservation(self, path: str, affinity: str) -> Reservation:
        try:
            found = await self.compute.call("reservations.get", "GET", path)
        except Forbidden:
            return Reservation(affinity=affinity)  # A reservation shared by another project can be used but not read.
        calendar = found.get("reservationMode") == "CALENDAR"
        expires = calendar and "deleteAtTime" in found
        return Reservation(
            affinity=affinity,
            policies=tuple(map(last_part, found.get("resourcePolicies", {}).values())),
            dense=found.get("deploymentType") == "DENSE",
            calendar=calendar,
            provisioned=not expires or int(found.get("specificReservation", {}).get("assuredCount", 0)) > 0,
            ends_at=time_of(found["deleteAtTime"]) if expires else None,
        )
