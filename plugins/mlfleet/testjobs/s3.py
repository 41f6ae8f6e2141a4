"""The few things that the pipeline does with S3 itself."""

from __future__ import annotations

import re
import unicodedata
from typing import IO, Any, TypeVar
from urllib.parse import quote

from pydantic import BaseModel

from mlfleet.core.aws.account import Aws, AwsRefusal
from mlfleet.core.aws.console import console_of
from mlfleet.core.aws.s3 import S3Address
from mlfleet.core.errors import WrongRequest

#: The longest that S3 allows. Temporary credentials end a link sooner.
_LINK_SECONDS = 7 * 86400
_KEYS_PER_DELETE = 1000
ModelT = TypeVar("ModelT", bound=BaseModel)


def address(uri: str) -> dict[str, str]:
    bucket, key = S3Address.parse(uri)
    return {"Bucket": bucket, "Key": key}


def join(folder: str, *parts: str) -> str:
    return "/".join([folder.rstrip("/"), *parts])


def slug(text: str, limit: int) -> str:
    """Return a likeness of the text that a job's name, a key and a dSort template can all hold."""
    letters = "".join(char for char in unicodedata.normalize("NFKD", text) if not unicodedata.combining(char))
    return re.sub(r"[^A-Za-z0-9]+", "-", letters)[:limit].strip("-") or "test"


async def put(aws: Aws, uri: str, body: bytes | IO[bytes], content_type: str) -> None:
    try:
        await aws.call("s3", "PutObject", address(uri) | {"Body": body, "ContentType": content_type})
    except AwsRefusal as refusal:
        raise WrongRequest(f"Cannot write {uri}: {refusal.code}: {refusal.text}") from None


async def get(aws: Aws, uri: str) -> bytes:
    return bytes((await aws.call("s3", "GetObject", address(uri)))["Body"])


async def load(aws: Aws, uri: str, blank: ModelT, remedy: str) -> ModelT:
    """Return a model that was stored as JSON, or ``blank`` if there is no such object."""
    stored = await aws.call("s3", "GetObject", address(uri), excused="NoSuchKey")
    try:
        return blank.model_validate_json(stored["Body"]) if stored else blank
    except ValueError:
        raise WrongRequest(f"{uri} is damaged or from a newer mlfleet; {remedy}") from None


async def size(aws: Aws, uri: str) -> int | None:
    """Return an object's size, or None if there is no such object."""
    return (await aws.call("s3", "HeadObject", address(uri), excused="404")).get("ContentLength")


async def listing(aws: Aws, uri: str, limit: int) -> list[dict[str, Any]]:
    """Return the first objects under a prefix, without the keys that only stand for folders."""
    (bucket, prefix), found = S3Address.parse(uri), list[dict[str, Any]]()
    async for page in aws.pages("s3", "ListObjectsV2", {"Bucket": bucket, "Prefix": prefix, "MaxKeys": limit}):
        found += [each for each in page.get("Contents", ()) if not each["Key"].endswith("/")]
        if len(found) >= limit:
            break
    return found[:limit]


async def remove(aws: Aws, folder: str) -> None:
    """Delete all that is under a folder. A bucket with versioning keeps what its own rules say."""
    while listed := await listing(aws, folder, _KEYS_PER_DELETE):
        doomed = {"Objects": [{"Key": each["Key"]} for each in listed], "Quiet": True}
        reply = await aws.call("s3", "DeleteObjects", {"Bucket": address(folder)["Bucket"], "Delete": doomed})
        for refusal in reply.get("Errors", ()):
            raise WrongRequest(f"Cannot delete {refusal['Key']} in {folder}: {refusal['Code']}")


async def remove_for_good(aws: Aws, folder: str) -> None:
    """Delete a folder's few objects by their versions, so that a bucket with versioning keeps none."""
    while listed := await listing(aws, folder, _KEYS_PER_DELETE):
        for where in (address(folder) | {"Key": each["Key"]} for each in listed):
            version = (await aws.call("s3", "HeadObject", where, excused="404")).get("VersionId")
            await aws.call("s3", "DeleteObject", where | ({"VersionId": version} if version else {}))


async def signed_link(aws: Aws, uri: str) -> str:
    """Return an address that a browser can open with no login."""
    usual = await aws.client("s3")
    # Left to itself the SDK signs links the old way and for the global host, and newer regions refuse both.
    regional = {"addressing_style": "virtual"} if console_of(usual) else {}
    options = {"signature_version": "s3v4", "s3": regional | (usual.meta.config.s3 or {})}
    client = await aws.but(botocore_config=options).client("s3")
    return str(await client.generate_presigned_url("get_object", Params=address(uri), ExpiresIn=_LINK_SECONDS))


async def console_link(aws: Aws, uri: str) -> str:
    """Return the page of an object or a folder in the AWS console, or "" for a store that has none."""
    console, (bucket, key) = console_of(await aws.client("s3")), S3Address.parse(uri)
    return console and f"{console}/s3/{'buckets' if key.endswith('/') else 'object'}/{bucket}?prefix={quote(key)}"
