"""Counters and timers, sent through Airflow's metrics under ``mlfleet.``."""

from __future__ import annotations

import sys
from datetime import timedelta
from typing import Any


def count(name: str, **tags: str) -> None:
    if stats := _stats():
        stats.incr(f"mlfleet.{name}", tags=tags)


def gauge(name: str, value: float, **tags: str) -> None:
    if stats := _stats():
        stats.gauge(f"mlfleet.{name}", value, tags=tags)


def timing(name: str, seconds: float, **tags: str) -> None:
    if stats := _stats():
        stats.timing(f"mlfleet.{name}", timedelta(seconds=seconds), tags=tags)


def _stats() -> Any:
    if "airflow.sdk" not in sys.modules:
        return None  # Outside Airflow there is nowhere to send them.
    from airflow.sdk.observability import stats

    return stats
