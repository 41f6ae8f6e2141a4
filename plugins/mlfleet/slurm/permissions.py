"""What resume, suspend and sync need of Google Cloud, by what the cluster file uses."""

from __future__ import annotations

from collections.abc import Iterator

from mlfleet.core.registry.permissions import Grant
from mlfleet.core.registry.systems import LoadedFiles
from mlfleet.slurm.cluster import Cluster


def grants(loaded: LoadedFiles) -> Iterator[Grant]:
    for cluster in (each for each in loaded.values() if isinstance(each, Cluster)):
        for why, needed, permissions in _needs(cluster):
            if needed:
                yield Grant(why, tuple(permissions.split()), cloud="gcp")


def _needs(cluster: Cluster) -> list[tuple[str, object, str]]:
    vms, tpus = cluster.nodeset.values(), cluster.nodeset_tpu.values()
    placed, grouped = any(each.enable_placement for each in vms), any(each.uses_groups for each in vms)
    return [
        ("Read the cluster's bucket", cluster.bucket_path, "storage.objects.list storage.objects.get"),
        ("Look for leftover placement policies", True, "compute.resourcePolicies.list"),
        (
            "Create VMs",
            vms,
            "compute.instances.create compute.instances.setLabels compute.instanceTemplates.get "
            "compute.instanceTemplates.useReadOnly compute.disks.create compute.subnetworks.use",
        ),
        (
            "Give VMs what their template holds",
            vms,
            "compute.instances.setMetadata compute.instances.setServiceAccount compute.instances.setTags "
            "compute.disks.setLabels compute.images.useReadOnly compute.subnetworks.useExternalIp",
        ),
        ("Give machines their service account", True, "iam.serviceAccounts.actAs"),
        (
            "Find, restart and delete VMs",
            vms,
            "compute.instances.list compute.instances.start compute.instances.delete",
        ),
        ("Report a faulty host", vms, "compute.instances.update"),
        ("Follow operations", vms, "compute.zoneOperations.get compute.zoneOperations.list"),
        (
            "Follow operations",
            placed or grouped or any(len(each.zones) != 1 for each in vms),
            "compute.regionOperations.get compute.regionOperations.list",
        ),
        (
            "Place VMs close together",
            placed,
            "compute.resourcePolicies.create compute.resourcePolicies.use compute.resourcePolicies.delete",
        ),
        (
            "Use reservations, with their placement policies",
            any(each.reservation_name or each.future_reservation for each in vms),
            "compute.reservations.get compute.resourcePolicies.use",
        ),
        ("Use future reservations", any(each.future_reservation for each in vms), "compute.futureReservations.get"),
        (
            "Queue for flex capacity",
            grouped,
            "compute.instanceGroupManagers.create compute.instanceGroupManagers.list compute.instanceGroupManagers.get "
            "compute.instanceGroupManagers.update compute.instanceGroupManagers.delete compute.instanceGroups.delete",
        ),
        ("Run TPUs", tpus, "tpu.nodes.create tpu.nodes.list tpu.nodes.delete tpu.operations.get"),
        ("Preserve TPUs", any(each.preserve_tpu for each in tpus), "tpu.nodes.start tpu.nodes.stop"),
    ]
