"""The calls that a request comes down to, and their bodies. Pure."""

from __future__ import annotations

import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from mlfleet.core.identity import fingerprint
from mlfleet.slurm.cluster import WEEK_SECONDS, Cluster, Nodeset, TpuNodeset
from mlfleet.slurm.google import Reservation, request_id
from mlfleet.slurm.google.api import Json, template_path
from mlfleet.slurm.google.model import CLUSTER_LABEL, JOB_LABEL, RESUME_LABEL, STAMP_LABEL
from mlfleet.slurm.resume.plan import Kind, NodesetFacts, Request

_TOPOLOGY_DISTANCES: dict[int | None, str] = {1: "SUBBLOCK", 2: "BLOCK"}
_SHORTEST_RUN_SECONDS = {Kind.BULK: 30, Kind.FLEX: 600}


@dataclass(frozen=True)
class Call:
    """One insert. ``scope`` is ``zones/Z`` or ``regions/R``."""

    operation: str
    scope: str
    collection: str
    body: Json
    request_id: str


@dataclass(frozen=True)
class Bodies:
    """:param salt: tells this run of the task from an earlier one under the same ids."""

    cluster: Cluster
    resume: str
    salt: str
    tpu_startup_script: str = ""
    stamp: str = ""

    def calls(self, request: Request, facts: NodesetFacts) -> list[Call]:
        """Return the Compute Engine calls in order. Each must have finished before the next is sent."""
        nodeset = self.cluster.nodesets[request.nodeset]
        assert isinstance(nodeset, Nodeset)
        region = f"regions/{nodeset.region}"
        calls = []
        if request.placement and not (facts.reservation and facts.reservation.policies):
            policy = _policy(request, nodeset) | _filled(description=self.stamp and json.dumps(self._whose))
            calls.append(("resourcePolicies.insert", region, "resourcePolicies", policy))
        if request.kind is Kind.FLEX:
            resizes = f"instanceGroupManagers/{self.group_name(request)}/resizeRequests"
            calls.append(
                ("instanceGroupManagers.insert", region, "instanceGroupManagers", self._group(request, nodeset))
            )
            calls.append(("resizeRequests.insert", region, resizes, _resize_request(request, nodeset)))
        else:
            zones = zones_of(request, nodeset)
            scope = f"zones/{zones[0]}" if len(zones) == 1 else region
            calls.append(("instances.bulkInsert", scope, "instances/bulkInsert", self._bulk(request, nodeset, facts)))
        return [Call(*call, request_id(self.resume, self.salt, request.key, call)) for call in calls]

    def group_name(self, request: Request) -> str:
        prefix = f"{self.cluster.name}-{request.nodeset}"[:45]
        return f"{prefix}-{fingerprint([self.resume, self.salt, request.key], 12)}"

    def tpu(self, request: Request, nodeset: TpuNodeset) -> Json:
        metadata = {
            CLUSTER_LABEL: self.cluster.name,
            "slurm_instance_role": "compute",
            "slurm_names": ";".join(f"WORKER_{worker}:{node}" for worker, node in enumerate(request.nodes)),
            "slurm_docker_image": nodeset.docker_image,
            "slurm_bucket_path": self.cluster.bucket_path,
            "universe_domain": self.cluster.universe_domain,
            "startup-script": self.tpu_startup_script,
        }
        accelerator, account = nodeset.accelerator_config, nodeset.service_account
        config = {"type": accelerator.version, "topology": accelerator.topology}
        return _filled(
            acceleratorConfig=nodeset.has_topology and config,
            acceleratorType=not nodeset.has_topology and nodeset.node_type,
            runtimeVersion=nodeset.runtime_version,
            labels=self._labels(request),
            metadata=_filled(**metadata),
            tags=[self.cluster.name],
            serviceAccount=_filled(email=account.email, scope=list(account.scopes)),
            schedulingConfig=_filled(preemptible=nodeset.preemptible, reserved=nodeset.reserved),
            networkConfig=_filled(subnetwork=nodeset.subnetwork, enableExternalIps=nodeset.enable_public_ip),
            dataDisks=[{"sourceDisk": disk} for disk in nodeset.data_disks],
        )

    @property
    def _whose(self) -> dict[str, str]:
        return {CLUSTER_LABEL: self.cluster.name, RESUME_LABEL: self.resume, **_filled(**{STAMP_LABEL: self.stamp})}

    def _labels(self, request: Request) -> dict[str, str]:
        job = {JOB_LABEL: str(request.job.job_id)} if request.job else {}
        return self._whose | job

    def _bulk(self, request: Request, nodeset: Nodeset, facts: NodesetFacts) -> Json:
        labels = facts.template.labels | self._labels(request)
        reserved = facts.reservation.policies if facts.reservation else ()
        universe = facts.template.universe_domain or self.cluster.universe_domain
        properties = _filled(
            labels=labels,
            disks=request.job and [_labelled(disk, labels) for disk in facts.template.disks],
            resourcePolicies=request.placement and list(reserved or [request.placement]),
            reservationAffinity=_affinity(nodeset, facts.reservation, universe),
            scheduling=_scheduling(request, nodeset, facts.reservation),
        )
        # Our labels go on last: without them nothing would ever find or delete the VM.
        properties = _merged(_merged(properties, nodeset.instance_properties), {"labels": self._labels(request)})
        return _filled(
            count=str(len(request.nodes)),
            minCount=str(len(request.nodes) if request.job else 1),
            sourceInstanceTemplate=template_path(nodeset.instance_template, self.cluster.project),
            perInstanceProperties={node: {} for node in request.nodes},
            instanceProperties=properties,
            locationPolicy=_location_policy(request, nodeset),
        )

    def _group(self, request: Request, nodeset: Nodeset) -> Json:
        policy = f"projects/{self.cluster.project}/regions/{nodeset.region}/resourcePolicies/{request.placement}"
        zones = [{"zone": f"zones/{zone}"} for zone in zones_of(request, nodeset)]
        return {"targetSize": 0} | _filled(
            name=self.group_name(request),
            baseInstanceName=self.group_name(request),
            description=json.dumps(self._whose),  # A group takes no labels.
            versions=[{"instanceTemplate": template_path(nodeset.instance_template, self.cluster.project)}],
            distributionPolicy=_filled(zones=zones, targetShape="ANY_SINGLE_ZONE"),
            updatePolicy={"instanceRedistributionType": "NONE"},
            instanceLifecyclePolicy={"defaultActionOnFailure": "DO_NOTHING"},
            resourcePolicies=request.placement and {"workloadPolicy": policy},
        )


def zones_of(request: Request, nodeset: Nodeset) -> tuple[str, ...]:
    return (request.wave.zone,) if request.wave.zone else nodeset.zones


def _location_policy(request: Request, nodeset: Nodeset) -> Json:
    if len(zones := zones_of(request, nodeset)) == 1:
        return {}
    denied = () if zones else (*nodeset.zone_policy_deny, *request.wave.avoid)
    return _filled(
        zones=[{"zone": f"zones/{zone}"} for zone in zones],
        locations={f"zones/{zone}": {"preference": "DENY"} for zone in denied},
        # The VMs of one placement policy cannot span zones.
        targetShape="ANY_SINGLE_ZONE" if request.placement else nodeset.zone_target_shape,
    )


def _policy(request: Request, nodeset: Nodeset) -> Json:
    distance, topology = nodeset.placement_max_distance, nodeset.accelerator_topology
    if request.kind is Kind.FLEX:
        # A workload policy takes a topology or a distance, never both.
        reach = not topology and _TOPOLOGY_DISTANCES.get(distance, "CLUSTER")
        workload = _filled(type="HIGH_THROUGHPUT", acceleratorTopology=topology, maxTopologyDistance=reach)
        return {"name": request.placement, "workloadPolicy": workload}
    placement = _filled(collocation="COLLOCATED", maxDistance=distance, gpuTopology=topology)
    return {"name": request.placement, "groupPlacementPolicy": placement}


def _resize_request(request: Request, nodeset: Nodeset) -> Json:
    instances = [{"name": node} for node in request.nodes]
    return {"name": "resume", "instances": instances, "requestedRunDuration": _run_duration(request, nodeset)}


def _run_duration(request: Request, nodeset: Nodeset) -> Json:
    limit = request.job.time_limit if request.job and nodeset.dws_flex.use_job_duration else None
    usable = limit is not None and _SHORTEST_RUN_SECONDS[request.kind] <= limit <= WEEK_SECONDS
    return {"seconds": str(int(limit) if limit and usable else nodeset.dws_flex.max_run_duration)}


def _scheduling(request: Request, nodeset: Nodeset, reservation: Reservation | None) -> Json:
    flex = nodeset.dws_flex.enabled
    bound = reservation and reservation.affinity and (reservation.dense or reservation.calendar)
    return _filled(
        onHostMaintenance=(request.placement or flex) and "TERMINATE",
        provisioningModel=bound and "RESERVATION_BOUND",
        maintenanceInterval=nodeset.maintenance_interval,
        instanceTerminationAction=flex and "DELETE",
        maxRunDuration=flex and _run_duration(request, nodeset),
    )


def _affinity(nodeset: Nodeset, reservation: Reservation | None, universe: str) -> Json:
    if reservation and reservation.affinity:
        key = f"compute.{universe}/reservation-name"
        return {"consumeReservationType": "SPECIFIC_RESERVATION", "key": key, "values": [reservation.affinity]}
    return {"consumeReservationType": "NO_RESERVATION"} if nodeset.dws_flex.enabled else {}


def _labelled(disk: Json, labels: Mapping[str, str]) -> Json:
    created = disk.get("initializeParams")
    if created is None or disk.get("type") == "SCRATCH" or created.get("diskType", "").endswith("local-ssd"):
        return disk  # An existing disk is not ours to label, and a local SSD takes none.
    return _merged(disk, {"initializeParams": {"labels": {**labels, **created.get("labels", {})}}})


def _merged(base: Mapping[str, Any], patch: Mapping[str, Any]) -> Json:
    merged = dict(base)
    for key, value in patch.items():
        deeper = isinstance(value, Mapping) and isinstance(merged.get(key), Mapping)
        merged[key] = _merged(merged[key], value) if deeper else value
    return merged


def _filled(**fields: Any) -> Json:
    return {name: value for name, value in fields.items() if value}
