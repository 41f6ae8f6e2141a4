"""Readers for the arguments that resume and suspend have in common."""

from __future__ import annotations

from collections.abc import Iterable
from datetime import UTC, datetime

from mlfleet.core.arguments import is_unset
from mlfleet.core.errors import WrongRequest
from mlfleet.slurm import hostlist


def node_names(value: str | Iterable[str]) -> set[str]:
    try:
        nodes = set() if is_unset(value) else set(hostlist.expand(value))
    except WrongRequest as error:
        raise WrongRequest(f"nodes: {error}") from None
    if not nodes:
        raise WrongRequest("nodes: give a hostlist, such as demo-cpu-[0-3]")
    return nodes


def optional_time(name: str, value: datetime | str | None) -> datetime | None:
    if is_unset(value):
        return None
    try:
        time = value if isinstance(value, datetime) else datetime.fromisoformat(str(value).strip())
    except ValueError:
        raise WrongRequest(f"{name}: {value!r} is not a time; write it like 2026-01-31T12:00:00Z") from None
    return time if time.tzinfo else time.replace(tzinfo=UTC)
