"""Move a job's files between S3 and its hosts' folders."""

from __future__ import annotations

import io
import tarfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from botocore.exceptions import ClientError

from mlfleet.core.aws.s3 import S3Address


class JobFailed(Exception):
    """Its text is the job's ``FailureReason``."""


def download(s3: Any, uri: str, folders: Sequence[Path], *, sharded: bool = False) -> None:
    """Copy what is under a prefix into each host's folder, or deal the objects out among them."""
    bucket, prefix = split(uri)
    try:
        pages = s3.get_paginator("list_objects_v2").paginate(Bucket=bucket, Prefix=prefix)
        keys = [each["Key"] for page in pages for each in page.get("Contents", []) if each["Key"][-1] != "/"]
    except ClientError as error:
        raise JobFailed(f"ClientError: Data download failed: {error}") from None
    if not keys:
        raise JobFailed(f"ClientError: Data download failed: No S3 objects found under {uri}")
    for folder in folders:
        folder.mkdir(parents=True, exist_ok=True)
    for number, key in enumerate(keys):
        inside = key.startswith(prefix.rstrip("/") + "/")
        name = key[len(prefix) if inside else prefix.rfind("/") + 1 :].lstrip("/")
        content = s3.get_object(Bucket=bucket, Key=key)["Body"].read()
        for folder in [folders[number % len(folders)]] if sharded else folders:
            if not (file := (folder / name).resolve()).is_relative_to(folder):
                raise JobFailed(f"ClientError: Data download failed: {key} is not a usable file name")
            file.parent.mkdir(parents=True, exist_ok=True)
            file.write_bytes(content)


def upload(s3: Any, folders: Sequence[Path], uri: str, *, packed: bool) -> None:
    """Merge the hosts' folders into ``<uri>.tar.gz``, or under ``<uri>/``. Of two files of one name, one is lost."""
    files = {
        file.relative_to(folder).as_posix(): file
        for folder in reversed(folders)
        for file in sorted(folder.rglob("*"))
        if file.is_file()
    }
    objects = {f"{uri}/{name}": file.read_bytes() for name, file in files.items() if not packed}
    if packed and files:
        with tarfile.open(fileobj=(archive := io.BytesIO()), mode="w:gz") as tar:
            for name, file in files.items():
                tar.add(file, arcname=name)
        objects = {f"{uri}.tar.gz": archive.getvalue()}
    for address, content in objects.items():
        bucket, key = split(address)
        try:
            s3.put_object(Bucket=bucket, Key=key, Body=content)
        except ClientError as error:
            raise JobFailed(f"ClientError: Artifact upload failed: {error}") from None


def split(uri: str) -> S3Address:
    if not uri.startswith("s3://"):
        raise JobFailed(f"ClientError: {uri} is not in S3")
    return S3Address.parse(uri)
