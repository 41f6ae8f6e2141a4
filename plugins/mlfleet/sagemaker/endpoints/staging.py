"""What comes before an endpoint's Create. A model and a config cost nothing, so they are made before it queues."""

from __future__ import annotations

from mlfleet.core.aws.account import Aws
from mlfleet.core.errors import TryAgain
from mlfleet.core.identity import OwnerTags, fingerprint
from mlfleet.sagemaker import hook, staging
from mlfleet.sagemaker.endpoints.request import MODEL_DATA, ROLE, EndpointRequest
from mlfleet.sagemaker.resource import Kind


async def stage(aws: Aws, request: EndpointRequest, name: str, owner_tags: OwnerTags) -> None:
    """Make the model and the config, or find them made. Raises ``NameTaken`` if others have the name."""
    role_arn = await staging.stage(
        aws, request.parts, ROLE, MODEL_DATA, request.s3_operations, request.origin, owner_tags.owner
    )
    parts = request.named(name, role_arn)
    for kind in (each for each in (Kind.MODEL, Kind.CONFIG) if each in parts):
        wanted, taken = owner_tags.but(request_hash=fingerprint(parts[kind])), False
        try:
            await hook.create(aws, kind, parts[kind], wanted.to_tags())
        except hook.NameTaken:
            taken = True
        # The next Create may not see this one until Describe does.
        if (found := await hook.read(aws, kind, name)) is None:
            raise TryAgain(f"{kind} {name} is not visible yet")
        tags = await hook.owner_tags(aws, found, hook.SETTLE_TIME) if taken else wanted
        if tags is None or (tags.owner, tags.request_hash) != (wanted.owner, wanted.request_hash):
            raise hook.NameTaken(f"its name belongs to another {kind}")
