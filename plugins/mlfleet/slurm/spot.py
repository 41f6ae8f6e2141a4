"""Compute Engine's two ways to say "spot", which a cluster's file and Google's replies both use."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any


def is_spot(scheduling: Mapping[str, Any]) -> bool:
    return bool(scheduling.get("preemptible")) or scheduling.get("provisioningModel") == "SPOT"
