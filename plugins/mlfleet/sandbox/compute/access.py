"""The IAM permissions that each call needs, and a role to check them against."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from dataclasses import dataclass, field

from mlfleet.sandbox.compute.cloud import ApiCall, Cloud, merge_patch, path_of
from mlfleet.sandbox.compute.errors import Json, Refusal

_KINDS = {
    "regionInstances": "instances",
    "regionInstanceTemplates": "instanceTemplates",
    "regionInstanceGroupManagers": "instanceGroupManagers",
    "regionInstanceGroupManagerResizeRequests": "instanceGroupManagers",
}
_VERBS = {
    "aggregatedList": "list",
    "insert": "create",
    "bulkInsert": "create",
    "wait": "get",
    "listManagedInstances": "get",
    "deleteInstances": "update",
    "reportHostAsFaulty": "update",
}
_BY_PROPERTY = {
    "labels": ("compute.instances.setLabels",),
    "metadata": ("compute.instances.setMetadata",),
    "tags": ("compute.instances.setTags",),
    "serviceAccounts": ("compute.instances.setServiceAccount", "iam.serviceAccounts.actAs"),
    "resourcePolicies": ("compute.resourcePolicies.use",),
}


@dataclass
class Role:
    permissions: Collection[str]
    used: set[str] = field(default_factory=set)
    refused: set[str] = field(default_factory=set)

    def check(self, cloud: Cloud, call: ApiCall) -> None:
        needed = set(_needs(cloud, call))
        if missing := sorted(needed.difference(self.permissions)):
            self.refused.update(missing)
            raise Refusal(403, "forbidden", f"Required '{missing[0]}' permission for '{call.path}'")
        self.used |= needed


def _needs(cloud: Cloud, call: ApiCall) -> Iterator[str]:
    service, kind, verb = call.name.split(".")
    if kind.endswith("ResizeRequests"):  # They have no permissions of their own.
        verb = "get" if verb in ("get", "list") else "update"
    yield f"{service}.{_KINDS.get(kind, kind)}.{_VERBS.get(verb, verb)}"
    if kind == "regionInstanceGroupManagers" and verb == "delete":  # The group goes with its manager.
        yield "compute.instanceGroups.delete"
    if call.name == "tpu.nodes.create":
        yield "iam.serviceAccounts.actAs"
    link = call.body.get("sourceInstanceTemplate") or (call.body.get("versions") or [{}])[0].get("instanceTemplate")
    if link and (template := cloud.find(path_of(link, call.values["project"]))):
        yield from _to_create(merge_patch(template["properties"], call.body.get("instanceProperties", {})))


def _to_create(properties: Json) -> Iterator[str]:
    yield from ("compute.instanceTemplates.useReadOnly", "compute.instances.create", "compute.subnetworks.use")
    yield from (each for key, needed in _BY_PROPERTY.items() if properties.get(key) for each in needed)
    if any(each.get("accessConfigs") for each in properties.get("networkInterfaces", ())):
        yield "compute.subnetworks.useExternalIp"
    for disk in filter(None, (each.get("initializeParams") for each in properties.get("disks", ()))):
        yield "compute.disks.create"
        yield from ["compute.images.useReadOnly"] * ("sourceImage" in disk)
        yield from ["compute.disks.setLabels"] * ("labels" in disk)
