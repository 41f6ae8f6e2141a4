"""What the ticket pool needs of S3."""

from __future__ import annotations

from collections.abc import Iterator

from mlfleet.core.registry.permissions import Grant, bucket_arn, objects_arn
from mlfleet.core.registry.systems import LoadedFiles
from mlfleet.pool.dlc.requests import REQUESTS
from mlfleet.pool.store.mirror import DEAD_LETTERS, DUPLICATES, POOLS
from mlfleet.pool.system import named_buckets

PREFIXES = ("mlfleet/", REQUESTS, POOLS, DEAD_LETTERS, DUPLICATES)


def grants(loaded: LoadedFiles) -> Iterator[Grant]:
    for place in named_buckets(loaded):
        objects = tuple(objects_arn(f"{place.label}/{prefix}") for prefix in PREFIXES)
        # With no condition on the prefix: S3 reports a missing key as such only to those who may list the bucket.
        yield Grant("Keep a pool", ("s3:ListBucket",), (bucket_arn(place.label),))
        yield Grant("Keep a pool", ("s3:GetObject", "s3:PutObject", "s3:DeleteObject"), objects)
