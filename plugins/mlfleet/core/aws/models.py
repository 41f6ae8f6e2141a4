"""The SDK's descriptions of services. They are megabytes of JSON, so a process reads each only once."""

from __future__ import annotations

import os
from functools import cache

from botocore.loaders import Loader, create_loader


def loader_with(*services: str) -> Loader:
    """Return the process's loader, once it holds what a client of each service needs."""
    loader = _loader()
    loader.load_data_with_path("endpoints")
    for service in services:
        for kind in ("service-2", "endpoint-rule-set-1"):
            loader.load_service_model(service, kind, api_version=None)
    return loader


@cache
def _loader() -> Loader:
    return create_loader(os.environ.get("AWS_DATA_PATH"))
