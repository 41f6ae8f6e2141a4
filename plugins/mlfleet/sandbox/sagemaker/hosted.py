"""The records of models, endpoint configs and endpoints, and how the API shows them."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from mlfleet.sandbox.aws import ACCOUNT, REGION

#: An endpoint's status once it has been deleted. The API never shows it.
GONE = "Gone"
NO_CAPACITY = (
    "Unable to provision requested ML compute capacity due to InsufficientInstanceCapacity error. Please retry using "
    "a different ML instance type or after some time."
)
NO_PING = (
    "The primary container for production variant {} did not pass the ping health check. Please check CloudWatch "
    "logs for this endpoint."
)


def arn_of(kind: str, name: str) -> str:
    return f"arn:aws:sagemaker:{REGION}:{ACCOUNT}:{kind.replace('Config', '-config')}/{name}".lower()


def instances_in(config: Mapping[str, Any]) -> Counter[str]:
    counts = Counter[str]()
    for variant in (*config["ProductionVariants"], *config.get("ShadowProductionVariants", ())):
        if "InstanceType" in variant:
            counts[variant["InstanceType"]] += variant.get("InitialInstanceCount", 1)
    return counts


@dataclass
class Hosted:
    """A ``Model``, an ``EndpointConfig`` or an ``Endpoint``. ``request`` is the body of the Create call."""

    kind: str
    name: str
    request: Mapping[str, Any]
    tags: dict[str, str]
    created_at: float
    status: str = ""

    @property
    def arn(self) -> str:
        return arn_of(self.kind, self.name)

    def summary(self) -> dict[str, Any]:
        return {f"{self.kind}Name": self.name, f"{self.kind}Arn": self.arn, "CreationTime": self.created_at}

    def description(self) -> dict[str, Any]:
        return {key: value for key, value in self.request.items() if key != "Tags"} | self.summary()

    def tag_list(self) -> list[dict[str, str]]:
        return [{"Key": key, "Value": value} for key, value in self.tags.items()]


@dataclass
class Endpoint(Hosted):
    #: Its config, as it was when the endpoint was made from it.
    config: Mapping[str, Any] = field(default_factory=dict)
    reason: str | None = None
    #: Each status that it has had, and since when.
    history: list[tuple[str, float]] = field(default_factory=list)
    #: It is InService, and has no instance.
    starved: bool = False
    _next: tuple[float, str, str | None] = (math.inf, "", None)

    @property
    def ended_at(self) -> float | None:
        return self.history[-1][1] if self.status == GONE else None

    def enter(self, status: str, now: float, reason: str | None = None) -> None:
        self.status, self.reason, self._next = status, reason and reason[:1024], (math.inf, "", None)
        self.history.append((status, now))

    def plan(self, at: float, status: str, reason: str | None = None) -> None:
        self._next = at, status, reason

    def catch_up(self, now: float) -> None:
        at, status, reason = self._next
        if at <= now:
            self.enter(status, at, reason)

    def summary(self) -> dict[str, Any]:
        return super().summary() | {"EndpointStatus": self.status, "LastModifiedTime": self.history[-1][1]}

    def description(self) -> dict[str, Any]:
        shown = self.summary() | {"EndpointConfigName": self.config["EndpointConfigName"]}
        if self.status not in ("Creating", "Failed"):
            shown["ProductionVariants"] = [self._variant(each) for each in self.config["ProductionVariants"]]
        return shown | ({"FailureReason": self.reason} if self.reason else {})

    def _variant(self, variant: Mapping[str, Any]) -> dict[str, Any]:
        wanted = variant.get("InitialInstanceCount", 0)
        counts = {"CurrentInstanceCount": 0 if self.starved else wanted, "DesiredInstanceCount": wanted}
        return {"VariantName": variant["VariantName"], "CurrentWeight": 1.0, "DesiredWeight": 1.0, **counts}
