"""A repository of Amazon ECR, through its own API and the run's AWS connection."""

from __future__ import annotations

import re

from mlfleet.core.aws.account import Aws
from mlfleet.core.errors import WrongRequest
from mlfleet.testjobs.images.builds import Build
from mlfleet.testjobs.images.oci import MANIFEST_TYPES
from mlfleet.testjobs.images.reference import Reference

HOST = re.compile(
    r"(?P<account>[0-9]{12})\.dkr[.-]ecr(?:-fips)?\.(?P<region>[a-z0-9-]+)\.(?:amazonaws\.com(?:\.cn)?|on\.aws)"
)


class EcrRepository:
    """Answers as ``OciRepository`` does, except that ``builds`` returns every image."""

    def __init__(self, aws: Aws, reference: Reference) -> None:
        host = HOST.fullmatch(reference.registry)
        assert host
        self._aws = aws.but(region_name=host["region"])
        self._where = {"registryId": host["account"], "repositoryName": reference.repository}

    async def digest(self, version: str) -> str | None:
        # Unlike DescribeImages, this is allowed to whoever may pull the image, as with AWS's own.
        asked = {"imageIds": [{"imageDigest" if ":" in version else "imageTag": version}]}
        reply = await self._aws.call(
            "ecr", "BatchGetImage", self._where | asked | {"acceptedMediaTypes": MANIFEST_TYPES}
        )
        for failure in reply.get("failures", ()):
            if failure["failureCode"] != "ImageNotFound":
                raise WrongRequest(f"ECR refused the image: {failure['failureCode']}")
        return next((str(image["imageId"]["imageDigest"]) for image in reply["images"]), None)

    async def builds(self, pattern: str, digests: tuple[str, ...]) -> list[Build]:
        return [
            Build(image["imageDigest"], tuple(image.get("imageTags", ())), image["imagePushedAt"])
            async for page in self._aws.pages("ecr", "DescribeImages", self._where | {"maxResults": 1000})
            for image in page["imageDetails"]
        ]
