"""An address in S3."""

from __future__ import annotations

from typing import NamedTuple


class S3Address(NamedTuple):
    bucket: str
    key: str = ""

    @classmethod
    def parse(cls, uri: str) -> S3Address:
        # Not urlparse: "#" and "?" are ordinary characters in a key.
        bucket, _, key = uri.removeprefix("s3://").partition("/")
        return cls(bucket, key)

    def __str__(self) -> str:
        return f"s3://{self.bucket}/{self.key}"
