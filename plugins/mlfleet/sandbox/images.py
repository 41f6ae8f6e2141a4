"""Simulated images. The sandbox runs no container, so what an image changes for a job is written in its manifest."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import httpx
from botocore.exceptions import ClientError
from pydantic import BaseModel

from mlfleet.sandbox.aws import REGION, AwsStandIn
from mlfleet.sandbox.server import HOST
from mlfleet.testjobs.images import ecr
from mlfleet.testjobs.images.reference import Reference

MANIFEST_TYPE = "application/vnd.oci.image.manifest.v1+json"
_ANNOTATION = "mlfleet.sandbox.simulated"


class Contents(BaseModel):
    environment: dict[str, str] = {}
    #: Versions by name. The runner finds them installed, although they hold no code.
    packages: dict[str, str] = {}

    def unpack(self, folder: Path) -> None:
        for name, version in self.packages.items():
            (folder / f"{name.replace('-', '_')}-{version}.dist-info").mkdir(parents=True)


def manifest(config: bytes, contents: Contents) -> dict[str, Any]:
    """Return the manifest of an image whose one blob, ``config``, also stands for its layer."""
    blob = {"digest": f"sha256:{hashlib.sha256(config).hexdigest()}", "size": len(config)}
    return {
        "schemaVersion": 2,
        "mediaType": MANIFEST_TYPE,
        "config": {"mediaType": "application/vnd.oci.image.config.v1+json", **blob},
        "layers": [{"mediaType": "application/vnd.oci.image.layer.v1.tar", **blob}],
        "annotations": {_ANNOTATION: contents.model_dump_json()},
    }


def push(aws: AwsStandIn, image: str, contents: Contents | None = None, build: str = "") -> str:
    """Put an image into the sandbox's ECR, and return its digest, or "" if its name is of another registry.

    :param build: tells it from other images. By default its name does.
    """
    if not (reference := Reference.parse(image)) or reference.digest or not (where := _in_ecr(reference)):
        return ""
    client, text = aws.client("ecr"), json.dumps(manifest((build or image).encode(), contents or Contents()))
    with suppress(ClientError):  # The repository is there already.
        client.create_repository(**where)
    return str(client.put_image(**where, imageManifest=text, imageTag=reference.tag)["image"]["imageId"]["imageDigest"])


def pull(aws: AwsStandIn, image: str) -> Contents:
    """Read the sandbox's ECR or a registry on loopback. Any other image changes nothing."""
    document: Mapping[str, Any] = {}
    with suppress(ClientError, httpx.HTTPError, ValueError, LookupError):
        if (reference := Reference.parse(image)) and (where := _in_ecr(reference)):
            asked = [{"imageDigest" if reference.digest else "imageTag": reference.version}]
            reply = aws.client("ecr").batch_get_image(**where, imageIds=asked)
            document = json.loads(reply["images"][0]["imageManifest"])
        elif reference and reference.registry.partition(":")[0] == HOST:
            address = f"http://{reference.registry}/v2/{reference.repository}/manifests/{reference.version}"
            document = httpx.get(address, headers={"Accept": MANIFEST_TYPE}, trust_env=False).json()
    return Contents.model_validate_json(document.get("annotations", {}).get(_ANNOTATION, "{}"))


def _in_ecr(reference: Reference) -> dict[str, str] | None:
    host = ecr.HOST.fullmatch(reference.registry)
    if host and host["region"] == REGION:
        return {"registryId": host["account"], "repositoryName": reference.repository}
    return None
