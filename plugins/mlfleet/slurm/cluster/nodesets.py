"""The two kinds of nodeset, VMs and TPUs, and the mixes of settings that Google would refuse."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, ConfigDict, Field, field_validator, model_validator

from mlfleet.core.inputs.config import UserModel
from mlfleet.core.inputs.fields import listed, shaped
from mlfleet.slurm.spot import is_spot

MAX_NODES_PER_NODESET = 262_144
WEEK_SECONDS = 7 * 86400

_NAME = r"[a-z](?:[-a-z0-9]*[a-z0-9])?"
#: Cluster Toolkit lets a nodeset begin with a digit, and a cluster end in a hyphen.
_PART = r"[-a-z0-9]+"
PROJECT = r"[a-z0-9][-a-z0-9.:]*"
_ZONE = r"[a-z]+(?:-[a-z0-9]+)+-[a-z0-9]+"
_LINK = r"(?:https?://[^/\s]+/compute/[a-z0-9]+/)?"
_TPU_TYPE = re.compile(r"(v2|v3|v4|v5p|v5litepod|v6e)-([1-9][0-9]{0,5})")
_TPU_VERSIONS = {"V5LITEPOD": "V5LITE_POD", "V5E": "V5LITE_POD"}


def like(pattern: str, example: str) -> AfterValidator:
    # These values become parts of URLs and filters, so nothing else may pass.
    return shaped(f"(?:{pattern})?", f"write it like {example}")


def _not_blank(text: str) -> str:
    if not text:
        raise ValueError("it is only spaces; give it a value")
    return text


#: For a value that is never optional. A section strips its text, and ``like`` lets empty text pass as unset.
NOT_BLANK = AfterValidator(_not_blank)
NodesetName = Annotated[str, NOT_BLANK, like(_PART, "gpu or a3-large: lower-case letters, digits and hyphens")]
Zone = Annotated[str, Field(min_length=1), like(_ZONE, "us-central1-a")]
Zones = Annotated[tuple[Zone, ...], BeforeValidator(listed)]
Words = Annotated[tuple[str, ...], BeforeValidator(listed)]
Count = Annotated[int, Field(ge=0, le=MAX_NODES_PER_NODESET)]
Topology = Annotated[str, like(r"[1-9][0-9]{0,3}(?:x[1-9][0-9]{0,3}){1,2}", "2x2 or 2x2x4")]
TemplateLink = Annotated[
    str,
    like(
        rf"{_LINK}(?:(?:projects/{PROJECT}/)?(?:global|regions/{_NAME})/instanceTemplates/)?{_NAME}",
        "projects/my-project/global/instanceTemplates/my-template",
    ),
]
ReservationName = Annotated[
    str,
    like(
        rf"(?:projects/{PROJECT}/reservations/)?{_PART}"
        rf"(?:/reservationBlocks/{_PART}(?:/reservationSubBlocks/{_PART})?)?",
        "my-reservation or projects/my-project/reservations/my-reservation",
    ),
]
FutureReservationName = Annotated[
    str,
    like(
        rf"{_LINK}(?:projects/{PROJECT}/zones/{_ZONE}/futureReservations/)?{_PART}",
        "projects/my-project/zones/us-central1-a/futureReservations/my-reservation",
    ),
]


class Section(UserModel):
    model_config = ConfigDict(extra="ignore", str_strip_whitespace=True)


class _Nodes(Section):
    nodeset_name: NodesetName
    node_count_static: Count = 0
    node_count_dynamic_max: Count = 0

    @property
    def size(self) -> int:
        return self.node_count_static + self.node_count_dynamic_max


class Flex(Section):
    enabled: bool = False
    max_run_duration: int = Field(default=WEEK_SECONDS, ge=30, le=WEEK_SECONDS)
    use_job_duration: bool = False
    use_bulk_insert: bool = False


class Nodeset(_Nodes):
    """Nodes that are Compute Engine VMs."""

    instance_template: Annotated[TemplateLink, NOT_BLANK]
    subnetwork: str = ""
    zone_policy_allow: Zones = ()
    zone_policy_deny: Zones = ()
    zone_target_shape: Literal["ANY", "ANY_SINGLE_ZONE", "BALANCED"] = "ANY_SINGLE_ZONE"
    enable_placement: bool = False
    placement_max_distance: int | None = Field(default=None, ge=1, le=3)
    accelerator_topology: Topology = ""
    reservation_name: ReservationName = ""
    future_reservation: FutureReservationName = ""
    maintenance_interval: str = ""
    instance_properties: dict[str, Any] = Field(default_factory=dict)
    dws_flex: Flex = Flex()
    provisioning_engine: str = ""
    #: The instance template has the last word on these three. They are read so as to refuse a mix early.
    machine_type: str = ""
    spot: bool = False
    preemptible: bool = False

    @property
    def zones(self) -> tuple[str, ...]:
        """The zones that may be used; empty for any zone of the region that is not denied."""
        if match := re.search(r"/zones/([^/]+)/", self.future_reservation):
            return (match[1],)
        return tuple(zone for zone in dict.fromkeys(self.zone_policy_allow) if zone not in self.zone_policy_deny)

    @property
    def region(self) -> str:
        if match := re.search(rf"(?:^|/)regions/({_NAME})/", self.subnetwork):
            return match[1]
        return self.zones[0].rpartition("-")[0] if self.zones else ""

    @property
    def uses_groups(self) -> bool:
        """Its VMs queue in managed instance groups."""
        return self.dws_flex.enabled and not self.dws_flex.use_bulk_insert

    @property
    def unsupported(self) -> str | None:
        """Say why mlfleet must not create or delete this nodeset's VMs."""
        if self.dws_flex.enabled or self.provisioning_engine.upper() in ("", "AUTO", "BULK_INSERT"):
            return None
        return f"provisioning_engine {self.provisioning_engine[:40]} is not supported; use BULK_INSERT"

    def forbidden_mix(self, machine_type: str, *, spot: bool) -> str | None:
        """Say what Compute Engine would refuse, given what is known of the instance template."""
        flex, reserved = self.dws_flex.enabled, self.reservation_name or self.future_reservation
        mixes = {
            "dws_flex cannot use spot or preemptible VMs; turn one of them off": flex and spot,
            "dws_flex cannot use reservation_name or future_reservation; remove one": flex and reserved,
            "reservation_name and future_reservation exclude each other; remove one": (
                self.reservation_name and self.future_reservation
            ),
            "future_reservation cannot be used with placement; set enable_placement to false": (
                self.future_reservation and self.enable_placement
            ),
            "placement_max_distance and accelerator_topology need placement; set enable_placement to true": (
                (self.placement_max_distance or self.accelerator_topology) and not self.enable_placement
            ),
            "a3 machines cannot have placement_max_distance 1; use 2 or 3": (
                machine_type.startswith("a3-") and self.placement_max_distance == 1
            ),
        }
        return next((problem for problem, found in mixes.items() if found), None)

    @model_validator(mode="after")
    def _check(self) -> Self:
        scheduling = self.instance_properties.get("scheduling")
        spot = self.spot or self.preemptible or (isinstance(scheduling, Mapping) and is_spot(scheduling))
        if problem := self.forbidden_mix(self.machine_type, spot=spot):
            raise ValueError(problem)
        if self.zone_policy_allow and not self.zones:
            raise ValueError("zone_policy_deny holds every zone of zone_policy_allow; leave at least one")
        if self.uses_groups and self.zone_policy_deny and not self.zones:
            raise ValueError("dws_flex cannot deny zones; list the ones to use in zone_policy_allow")
        if not self.region:
            raise ValueError("subnetwork: give its self link, which names the region, or else give zone_policy_allow")
        if outside := [zone for zone in self.zones if zone.rpartition("-")[0] != self.region]:
            raise ValueError(f"zone_policy_allow: {outside[0]} is outside {self.region}; keep to one region")
        if (self.reservation_name or self.future_reservation) and len(self.zones) != 1:
            raise ValueError("a reservation is in one zone; name exactly that zone in zone_policy_allow")
        return self


class Accelerator(Section):
    topology: Topology = ""
    version: Literal["", "V2", "V3", "V4", "V5LITE_POD", "V5P", "V6E"] = ""

    @field_validator("version", mode="before")
    @classmethod
    def _as_the_api_spells_it(cls, version: Any) -> Any:
        return _TPU_VERSIONS.get(version.upper(), version.upper()) if isinstance(version, str) else version


class ServiceAccount(Section):
    email: str = ""
    scopes: Words = ()


class TpuNodeset(_Nodes):
    """Nodes that are the workers of TPUs."""

    zone: Zone
    tf_version: Annotated[str, NOT_BLANK]
    node_type: Annotated[str, like(_TPU_TYPE.pattern, "v4-8 or v5litepod-16")] = ""
    accelerator_config: Accelerator = Accelerator()
    preemptible: bool = False
    preserve_tpu: bool = False
    reserved: bool = False
    subnetwork: str = ""
    service_account: ServiceAccount = ServiceAccount()
    enable_public_ip: bool = False
    data_disks: Words = ()
    docker_image: str = ""

    @property
    def runtime_version(self) -> str:
        """Cluster Toolkit's files hold either TensorFlow's version alone or a runtime's whole name."""
        return f"tpu-vm-tf-{self.tf_version}" if self.tf_version[:1].isdigit() else self.tf_version

    @property
    def has_topology(self) -> bool:
        return bool(self.accelerator_config.topology and self.accelerator_config.version)

    @property
    def vm_count(self) -> int:
        """How many Slurm nodes one TPU backs."""
        if self.has_topology:
            chips = math.prod(int(side) for side in self.accelerator_config.topology.split("x"))
            lite = self.accelerator_config.version in ("V5LITE_POD", "V6E")
        else:
            family, _, number = self.node_type.partition("-")
            lite = family in ("v5litepod", "v6e")
            # The other families' names count cores, two to a chip.
            chips = int(number) if lite else int(number) // 2
        # Up to eight lite chips share one host. Everywhere else a host has four.
        return 1 if lite and chips <= 8 else max(chips // 4, 1)

    @model_validator(mode="after")
    def _check(self) -> Self:
        if not self.node_type and not self.has_topology:
            raise ValueError("give node_type, or accelerator_config with both topology and version")
        if self.preemptible and self.reserved:
            raise ValueError("a TPU cannot be both preemptible and reserved; turn one of them off")
        return self


def is_flex(nodeset: Nodeset | TpuNodeset | None) -> bool:
    return isinstance(nodeset, Nodeset) and nodeset.dws_flex.enabled
