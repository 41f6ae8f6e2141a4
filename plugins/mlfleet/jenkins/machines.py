"""All calls to EC2."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from mlfleet.core.aws import Aws, AwsOutage, AwsRefusal
from mlfleet.core.errors import NoCapacity
from mlfleet.jenkins.model import AGENT_TAG, FLEET_TAG, KEEP_TAG, POOL_TAG, Fleet, Instance
from mlfleet.jenkins.pools import LaunchOption, Pool

#: Stockouts and quotas. Another type, subnet or market may still work.
_NO_CAPACITY = {
    "InsufficientInstanceCapacity",
    "InsufficientCapacity",
    "InsufficientHostCapacity",
    "InsufficientReservedInstanceCapacity",
    "InsufficientFreeAddressesInSubnet",
    "InstanceLimitExceeded",
    "VcpuLimitExceeded",
    "MaxSpotInstanceCountExceeded",
    "SpotMaxPriceTooLow",
    "UnfulfillableCapacity",
    "Unsupported",
}
_SPOT = {"MarketType": "spot", "SpotOptions": {"SpotInstanceType": "one-time"}}


class Machines:
    def __init__(self, aws: Aws) -> None:
        self._aws = aws

    async def instances(self, fleet: Fleet) -> list[Instance]:
        params: dict[str, Any] = {"Filters": [{"Name": f"tag:{FLEET_TAG}", "Values": [fleet.id]}], "MaxResults": 1000}
        found = []
        while True:
            page = await self._aws.call("ec2", "DescribeInstances", params)
            for instance in (each for reservation in page["Reservations"] for each in reservation["Instances"]):
                tags = {tag["Key"]: tag["Value"] for tag in instance.get("Tags", ())}
                if tags.get(FLEET_TAG) == fleet.id and AGENT_TAG in tags:
                    kept = tags.get(KEEP_TAG, "false").lower() != "false"
                    state = instance["State"]["Name"]
                    found.append(Instance(instance["InstanceId"], tags[AGENT_TAG], tags.get(POOL_TAG, ""), state, kept))
            if not page.get("NextToken"):
                return found
            params["NextToken"] = page["NextToken"]

    async def launch(self, pool: Pool, option: LaunchOption, token: str, script: str, tags: Mapping[str, str]) -> None:
        """Start one instance, unless ``token`` has already started one."""
        template = "LaunchTemplateId" if pool.launch_template.startswith("lt-") else "LaunchTemplateName"
        choices = {
            "InstanceType": option.instance_type,
            "SubnetId": option.subnet,
            "InstanceMarketOptions": _SPOT if option.spot else None,
        }
        params = {
            "LaunchTemplate": {template: pool.launch_template, "Version": pool.launch_template_version},
            "MinCount": 1,
            "MaxCount": 1,
            "ClientToken": token,
            "UserData": script,
            "TagSpecifications": [
                {"ResourceType": "instance", "Tags": [{"Key": key, "Value": value} for key, value in tags.items()]}
            ],
            **{name: value for name, value in choices.items() if value},
        }
        try:
            await self._aws.call("ec2", "RunInstances", params)
        except (AwsRefusal, AwsOutage) as error:
            if error.code.removeprefix("Server.") in _NO_CAPACITY:
                raise NoCapacity(error.code) from None
            # A mismatch means that the launch went through, and that the pool has been edited since.
            if error.code != "IdempotentParameterMismatch":
                raise

    async def terminate(self, instance_id: str) -> None:
        """Terminate one instance: in a batch, one bad id would fail the rest."""
        try:
            await self._aws.call("ec2", "TerminateInstances", {"InstanceIds": [instance_id]})
        except AwsRefusal as error:
            # It may only be late to show. If so, a later round finds an instance with no node.
            if error.code != "InvalidInstanceID.NotFound":
                raise
