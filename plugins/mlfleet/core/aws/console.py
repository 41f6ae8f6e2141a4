"""Where the AWS console is. It imports no SDK, since a DAG file's links need it."""

from __future__ import annotations

from typing import Any
from urllib.parse import urlsplit

#: By the start of the region's name. The isolated regions have no public console.
_CONSOLES = {
    "cn-": "https://console.amazonaws.cn",
    "us-gov-": "https://console.amazonaws-us-gov.com",
    "us-iso": "",
    "eu-iso": "",
    "eusc-": "",
    "": "https://console.aws.amazon.com",
}


def console_in(region: str) -> str:
    return next(console for start, console in _CONSOLES.items() if region.startswith(start))


def console_of(client: Any) -> str:
    """Return the console that goes with a client, or "" if the client's endpoint is not AWS."""
    real = (urlsplit(client.meta.endpoint_url).hostname or "").endswith((".amazonaws.com", ".amazonaws.com.cn"))
    return console_in(client.meta.region_name or "") if real else ""
