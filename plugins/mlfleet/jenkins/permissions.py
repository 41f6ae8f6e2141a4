"""What the autoscaler needs of EC2."""

from __future__ import annotations

from collections.abc import Iterator

from mlfleet.core.registry.permissions import Grant, role_arns
from mlfleet.core.registry.systems import LoadedFiles
from mlfleet.jenkins.model import FLEET_TAG
from mlfleet.jenkins.pools import DEFAULT_FILE, Pools

#: What a launch template can name or create, beside the instance. RunInstances is checked against each.
_PARTS = (
    "capacity-reservation",
    "key-pair",
    "launch-template",
    "network-interface",
    "placement-group",
    "secondary-interface",
    "secondary-subnet",
    "security-group",
    "spot-instances-request",
    "subnet",
    "volume",
)
_OTHER_PARTS = (
    "arn:aws:ec2:*::image/*",
    "arn:aws:ec2:*::snapshot/*",
    "arn:aws:license-manager:*:*:license-configuration:*",
    "arn:aws:resource-groups:*:*:group/*",
)
_INSTANCES = ("arn:aws:ec2:*:*:instance/*",)


def grants(loaded: LoadedFiles) -> Iterator[Grant]:
    if not (pools := [pool for each in loaded.values() if isinstance(each, Pools) for pool in each.pools.items()]):
        return
    launch = "Launch Jenkins agents"
    parts = (*(f"arn:aws:ec2:*:*:{part}/*" for part in _PARTS), *_OTHER_PARTS)
    yield Grant(launch, ("ec2:DescribeInstances",))
    yield Grant(launch, ("ec2:RunInstances",), parts)
    yield Grant(launch, ("ec2:RunInstances",), _INSTANCES, {"Null": {f"aws:RequestTag/{FLEET_TAG}": "false"}})
    yield Grant(launch, ("ec2:CreateTags",), condition={"StringEquals": {"ec2:CreateAction": "RunInstances"}})
    to_ec2 = {"StringEquals": {"iam:PassedToService": "ec2.amazonaws.com"}}
    for name, pool in pools:
        missing = (
            f"{DEFAULT_FILE}: pools.{name} has no role, so this policy lets it pass none to EC2. "
            f"If the launch template {pool.launch_template} has an instance profile, give that profile's role"
        )
        arns = role_arns(pool.role) if pool.role else ()
        yield Grant("Give Jenkins agents their role", ("iam:PassRole",), arns, to_ec2, missing="" if arns else missing)
    ours = {"Null": {f"aws:ResourceTag/{FLEET_TAG}": "false"}}
    yield Grant("Retire Jenkins agents", ("ec2:TerminateInstances",), _INSTANCES, ours)
