"""All calls to EC2."""

from __future__ import annotations

from collections.abc import Mapping

from mlfleet.core.aws.account import Aws, AwsOutage, AwsRefusal
from mlfleet.core.errors import NoCapacity, TryAgain
from mlfleet.jenkins.model import ADDRESS_TAG, AGENT_TAG, FLEET_TAG, KEEP_TAG, POOL_TAG, SESSION_TAG, Fleet, Instance
from mlfleet.jenkins.pools import LaunchOption, Pool

#: The codes in "Error codes for the Amazon EC2 API" after which another type, subnet or market may still work.
_NO_CAPACITY = {
    # Stockouts.
    "InsufficientAddressCapacity",
    "InsufficientCapacity",
    "InsufficientCapacityOnHost",
    "InsufficientFreeAddressesInSubnet",
    "InsufficientHostCapacity",
    "InsufficientInstanceCapacity",
    "InsufficientReservedInstanceCapacity",
    "InsufficientReservedInstancesCapacity",
    "InsufficientVolumeCapacity",
    "ReservationCapacityExceeded",
    "SpotMaxPriceTooLow",
    "UnavailableHostRequirements",
    "UnfulfillableCapacity",
    # Quotas, which also free up as other machines end.
    "AddressLimitExceeded",
    "HostLimitExceeded",
    "InstanceLimitExceeded",
    "MaxIOPSLimitExceeded",
    "MaxSpotInstanceCountExceeded",
    "NetworkInterfaceLimitExceeded",
    "PrivateIpAddressLimitExceeded",
    "ResourceCountExceeded",
    "ResourceLimitExceeded",
    "VcpuLimitExceeded",
    "VolumeLimitExceeded",
    # Not offered for this type or in this zone.
    "IncompatibleHostRequirements",
    "Unsupported",
    "UnsupportedHostConfiguration",
    "UnsupportedInstanceTypeOnHost",
    "VolumeTypeNotAvailableInZone",
}
#: The token has already started an instance: the pool has been edited since, or the instance has ended.
_ALREADY_LAUNCHED = {"IdempotentParameterMismatch", "IdempotentInstanceTerminated"}
#: Sent as a client's error, although the same request works a moment later.
_PASSING = {"ConcurrentTagAccess", "RequestResourceCountExceeded"}
_SPOT = {"MarketType": "spot", "SpotOptions": {"SpotInstanceType": "one-time"}}


class Machines:
    def __init__(self, aws: Aws) -> None:
        self._aws = aws

    async def instances(self, fleet: Fleet) -> list[Instance]:
        params = {"Filters": [{"Name": f"tag:{FLEET_TAG}", "Values": fleet.ids}], "MaxResults": 1000}
        found = []
        async for page in self._aws.pages("ec2", "DescribeInstances", params):
            for instance in (each for reservation in page["Reservations"] for each in reservation["Instances"]):
                tags = {tag["Key"]: tag["Value"] for tag in instance.get("Tags", ())}
                if tags.get(FLEET_TAG) in fleet.ids and AGENT_TAG in tags:
                    found.append(_instance(instance["InstanceId"], instance["State"]["Name"], tags))
        return found

    async def launch(
        self,
        pool: Pool,
        option: LaunchOption,
        token: str,
        script: str,
        tags: Mapping[str, str],
        *,
        ends_itself: bool = False,
    ) -> None:
        """Start one instance, unless ``token`` has already started one.

        :param ends_itself: its script will power it off, and EC2 must then terminate it rather than keep it stopped.
        """
        template = "LaunchTemplateId" if pool.launch_template.startswith("lt-") else "LaunchTemplateName"
        choices = {
            "InstanceType": option.instance_type,
            "SubnetId": option.subnet,
            "InstanceMarketOptions": _SPOT if option.spot else None,
            "InstanceInitiatedShutdownBehavior": "terminate" if ends_itself else None,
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
            code = error.code.removeprefix("Server.").removeprefix("Client.")
            if code in _NO_CAPACITY:
                raise NoCapacity(code) from None
            if code in _PASSING:
                raise TryAgain(str(error)) from None
            if code not in _ALREADY_LAUNCHED:
                raise

    async def terminate(self, instance_id: str) -> None:
        """Terminate one instance: in a batch, one bad id would fail the rest."""
        # It may only be late to show. If so, a later round finds an instance with no node.
        late = "InvalidInstanceID.NotFound"
        await self._aws.call("ec2", "TerminateInstances", {"InstanceIds": [instance_id]}, excused=late)


def _instance(instance_id: str, state: str, tags: Mapping[str, str]) -> Instance:
    return Instance(
        id=instance_id,
        agent=tags[AGENT_TAG],
        pool=tags.get(POOL_TAG, ""),
        state=state,
        kept=tags.get(KEEP_TAG, "false").lower() != "false",
        address=tags.get(ADDRESS_TAG, ""),
        session=tags.get(SESSION_TAG, ""),
    )
