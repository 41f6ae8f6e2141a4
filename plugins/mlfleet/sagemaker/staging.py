"""What comes before a Create: the role's ARN, the config's uploads, and a check that the inputs exist."""

from __future__ import annotations

import asyncio
import hashlib
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import IO, Any

from mlfleet.core.aws.account import Aws, AwsRefusal
from mlfleet.core.aws.s3 import S3Address
from mlfleet.core.errors import TryAgain, WrongRequest, prefixed
from mlfleet.core.identity import Owner
from mlfleet.core.inputs.archive import pack
from mlfleet.core.reconcile.goal import task_log
from mlfleet.sagemaker.api import first, s3_addresses
from mlfleet.sagemaker.request import MAX_UPLOAD_BYTES, S3Operations, Upload

#: S3 refuses these as a location constraint.
_UNNAMED_REGIONS = ("us-east-1", "aws-global")
#: The metadata by which an uploaded object says which Airflow may replace it.
_UPLOADER = "mlfleet-uploader"


async def stage(
    aws: Aws,
    request: Mapping[str, Any],
    role_path: str,
    input_paths: Sequence[str],
    operations: S3Operations,
    origin: str,
    owner: Owner,
) -> str:
    """Check everything, then upload. Return the role's ARN. Safe to repeat. The paths are as in ``Api``."""
    with prefixed(f"{origin}: "):
        files = operations.sources()
    role = await _role_arn(aws, first(request, role_path, ""), f"{origin}: {role_path}")
    coming = [f"s3://{upload.bucket}/{upload.key}" for upload in operations.uploads]
    for field, uri in s3_addresses(request, *input_paths).items():
        if not any(target.startswith(uri) for target in coming):
            await _check_exists(aws, uri, f"{origin}: {field}")
    for new in operations.buckets:
        await _create_bucket(aws, new.bucket)
    for number, (upload, path) in enumerate(zip(operations.uploads, files, strict=True)):
        with prefixed(f"{origin}: S3Operations.S3Upload[{number}].Key: "):
            await _upload(aws, upload, path, owner.installation or owner.home)
    return role


async def _role_arn(aws: Aws, role: str, field: str) -> str:
    if not role or "/" in role:
        return role
    try:
        return str((await aws.call("iam", "GetRole", {"RoleName": role}))["Role"]["Arn"])
    except AwsRefusal as refusal:
        raise WrongRequest(f"{field}: cannot look up {role!r} ({refusal.code}); give its ARN") from None


async def _check_exists(aws: Aws, uri: str, field: str) -> None:
    bucket, prefix = S3Address.parse(uri)
    try:
        listed = await aws.call("s3", "ListObjectsV2", {"Bucket": bucket, "Prefix": prefix, "MaxKeys": 1})
    except AwsRefusal as refusal:
        if refusal.code == "NoSuchBucket":
            raise WrongRequest(f"{field}: there is no bucket {bucket!r}; correct the name") from None
        # The job reads with its own role, which may see what this connection cannot.
        task_log.warning("Cannot check that %s exists (%s); leaving that to SageMaker", uri, refusal.code)
        return
    if not listed.get("Contents"):
        raise WrongRequest(f"{field}: there is nothing at {uri}; correct the address, or put the data there first")


async def _create_bucket(aws: Aws, bucket: str) -> None:
    region = (await aws.client("s3")).meta.region_name
    where = {"CreateBucketConfiguration": {"LocationConstraint": region}}
    try:
        await aws.call("s3", "CreateBucket", {"Bucket": bucket} | ({} if region in _UNNAMED_REGIONS else where))
    except AwsRefusal as refusal:
        if refusal.code == "OperationAborted":
            raise TryAgain(f"Another task is creating the bucket {bucket!r}") from None
        if refusal.code != "BucketAlreadyOwnedByYou":
            raise


async def _upload(aws: Aws, upload: Upload, path: Path, uploader: str) -> None:
    """``Tar`` asks to replace what is there, as it does of the Amazon provider. A file replaces only our own upload."""
    task_log.info("Uploading %s to s3://%s/%s", path, upload.bucket, upload.key)
    with tempfile.TemporaryFile() if upload.tar else path.open("rb") as body:
        if upload.tar:
            await asyncio.to_thread(pack, path, body, limit=MAX_UPLOAD_BYTES)
            body.seek(0)
        where = {"Bucket": upload.bucket, "Key": upload.key}
        if (condition := {} if upload.tar else await _condition(aws, where, body, uploader)) is None:
            return
        try:
            await aws.call("s3", "PutObject", where | condition | {"Body": body, "Metadata": {_UPLOADER: uploader}})
        except AwsRefusal as refusal:
            if refusal.code in ("PreconditionFailed", "ConditionalRequestConflict", "NoSuchKey"):
                raise TryAgain(f"s3://{upload.bucket}/{upload.key} changed while it was being uploaded") from None
            raise


async def _condition(aws: Aws, where: dict[str, str], body: IO[bytes], uploader: str) -> dict[str, str] | None:
    """Return what makes a write spare another's object, or None if the very same bytes are there already."""
    uri = f"s3://{where['Bucket']}/{where['Key']}"
    try:
        found = await aws.call("s3", "HeadObject", where, excused="404")
    except AwsRefusal as refusal:
        fix = "allow s3:GetObject on it, and s3:ListBucket"
        raise WrongRequest(f"cannot tell whether {uri} is taken ({refusal.code}); {fix}") from None
    if not found:
        return {"IfNoneMatch": "*"}
    digest = await asyncio.to_thread(hashlib.file_digest, body, lambda: hashlib.md5(usedforsecurity=False))  # type: ignore[arg-type]
    body.seek(0)
    if found["ETag"].strip('"') == digest.hexdigest():
        return None
    if found.get("Metadata", {}).get(_UPLOADER) != uploader:
        raise WrongRequest(f"{uri} exists, and is not marked as this Airflow's upload; delete it, or name another key")
    return {"IfMatch": found["ETag"]}
