"""What the autoscaler needs of EC2."""

from __future__ import annotations

from collections.abc import Iterator

from mlfleet.core.registry.permissions import Grant
from mlfleet.core.registry.systems import LoadedFiles
from mlfleet.jenkins.model import FLEET_TAG
from mlfleet.jenkins.pools import Pools

#: What a launch template can name or create, beside the instance. RunInstances is checked against each.
_PARTS = (
    "capacity-reservation",
    "key-pair",
    "launch-template",
    "network-interface",
    "placement-group",
    "security-group",
    "spot-instances-request",
    "subnet",
    "volume",
)
_INSTANCES = ("arn:aws:ec2:*:*:instance/*",)


def grants(loaded: LoadedFiles) -> Iterator[Grant]:
    if not any(isinstance(each, Pools) for each in loaded.values()):
        return
    launch = "Launch Jenkins agents"
    parts = (*(f"arn:aws:ec2:*:*:{part}/*" for part in _PARTS), "arn:aws:ec2:*::image/*", "arn:aws:ec2:*::snapshot/*")
    yield Grant(launch, ("ec2:DescribeInstances",))
    yield Grant(launch, ("ec2:RunInstances",), parts)
    yield Grant(launch, ("ec2:RunInstances",), _INSTANCES, {"Null": {f"aws:RequestTag/{FLEET_TAG}": "false"}})
    yield Grant(launch, ("ec2:CreateTags",), condition={"StringEquals": {"ec2:CreateAction": "RunInstances"}})
    # Only the launch template knows which role.
    to_ec2 = {"StringEquals": {"iam:PassedToService": "ec2.amazonaws.com"}}
    yield Grant("Give Jenkins agents their role", ("iam:PassRole",), ("arn:aws:iam::*:role/*",), to_ec2)
    ours = {"Null": {f"aws:ResourceTag/{FLEET_TAG}": "false"}}
    yield Grant("Retire Jenkins agents", ("ec2:TerminateInstances",), _INSTANCES, ours)
