"""Read Slurm's JSON, which slurmrestd and ``--json`` share, in the shapes of 22.05 and of later releases."""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from datetime import UTC, datetime, timedelta
from typing import Any

from mlfleet.core.errors import FleetError, TryAgain, WrongRequest
from mlfleet.slurm import hostlist
from mlfleet.slurm.controller.model import Node, SlurmJob
from mlfleet.slurm.controller.protocol import Refused

#: Slurm's NO_VAL and INFINITE, which some releases print as they are.
_NO_VALUE = (0xFFFFFFFE, 0xFFFFFFFF)
_MAX_TEXT = 1000

# Slurm's error texts have stayed the same across releases, and are all that scontrol gives.
_AWAY = (
    "unable to contact slurm controller",
    "socket timed out",
    "zero bytes were transmitted",
    "connection refused",
    "connection reset",
    "communication",
    "standby mode",
    "temporarily unavailable",
    "rate limit",
    "unexpected message",  # What a job update says when the controller is away.
    "unspecified error",
)
_DENIED = ("invalid user id", "access/permission denied", "authentication", "invalid credential", "munge")
_JOB_GONE = ("invalid job id", "already completing or completed", "already finished", "job is pending")


def error_for(message: str, where: str) -> FleetError:
    """Sort one of Slurm's error messages by the reaction it needs."""
    message = one_line(message)
    if any(text in message.lower() for text in _DENIED):
        return WrongRequest(
            f"{where}: {message}; the user must be SlurmUser or a Slurm administrator, with a valid token or munge key"
        )
    if any(text in message.lower() for text in _AWAY):
        return TryAgain(f"{where}: {message}")
    return Refused(f"{where}: {message}")


def job_is_gone(error: Refused) -> bool:
    return any(text in str(error).lower() for text in _JOB_GONE)


@contextmanager
def excusing_a_gone_job() -> Iterator[None]:
    try:
        yield
    except Refused as error:
        if not job_is_gone(error):
            raise


@contextmanager
def reading() -> Iterator[None]:
    """Slurm has no reason to refuse a read, so a refusal is a passing fault."""
    try:
        yield
    except Refused as error:
        raise TryAgain(str(error)) from None


def one_line(text: str) -> str:
    """Make text fit for a reason or a comment, which end up in Slurm's tables and on users' terminals."""
    printable = "".join(letter if letter.isprintable() else " " for letter in text[: 4 * _MAX_TEXT])
    line = " ".join(printable.split())
    return line if len(line) <= _MAX_TEXT else f"{line[: _MAX_TEXT - 3]}..."


def document(body: bytes, where: str) -> dict[str, Any]:
    """Return a reply, or raise its errors. Slurm sends an empty list beside an error, which is not "no nodes"."""
    try:
        reply = json.loads(body.decode(errors="replace"), strict=False)
    except ValueError:
        reply = None
    if not isinstance(reply, dict):
        raise TryAgain(f"{where}: the reply is not Slurm's JSON, or was cut short")
    if errors := reply.get("errors"):
        texts = (str(error.get(key) or "") for error in errors for key in ("error", "description"))
        raise error_for("; ".join(dict.fromkeys(filter(None, texts))), where)
    return reply


def release(reply: Mapping[str, Any]) -> str:
    meta = reply.get("meta", {})
    return str((meta.get("slurm") or meta.get("Slurm") or {}).get("release", ""))


def nodes(body: bytes, where: str) -> dict[str, Node]:
    states: dict[frozenset[str], frozenset[str]] = {}
    found = {}
    for entry in listing(body, "nodes", where):
        state = frozenset(words(entry["state"]) + words(entry.get("state_flags")))
        # A deleted dynamic node leaves a record without a name.
        if name := entry.get("name"):
            found[name] = Node(
                name=name,
                state=states.setdefault(state, state),
                reason=entry.get("reason") or "",
                reason_changed_at=moment(entry.get("reason_changed_at")),
                boot_time=moment(entry.get("boot_time")),
                address=entry.get("address") or "",
                hostname=entry.get("hostname") or "",
            )
    return found


def jobs(body: bytes, where: str) -> dict[int, SlurmJob]:
    found = {}
    for entry in listing(body, "jobs", where):
        minutes = number(entry.get("time_limit"))
        found[entry["job_id"]] = SlurmJob(
            job_id=entry["job_id"],
            state=job_state(words(entry["job_state"])),
            nodes=tuple(hostlist.expand(entry.get("nodes") or "")),
            partition=entry.get("partition") or "",
            time_limit=timedelta(minutes=minutes) if minutes else None,
            restarts=number(entry.get("restart_cnt")),
            admin_comment=entry.get("admin_comment") or "",
            queued_at=moment(entry.get("submit_time")),
        )
    return found


def listing(body: bytes, key: str, where: str) -> list[dict[str, Any]]:
    with reading():
        entries = document(body, where).get(key)
    if not isinstance(entries, list):
        raise TryAgain(f"{where}: the reply holds no list of {key}")
    return entries


def words(state: str | list[str] | None) -> list[str]:
    return state.upper().split("+") if isinstance(state, str) else [word.upper() for word in state or ()]


def job_state(words: list[str]) -> str:
    # 22.05 names a flag in place of the base state. All of these belong to a job that is waiting again.
    if words[0] in ("REQUEUED", "REQUEUE_FED", "REQUEUE_HOLD", "SPECIAL_EXIT", "RESV_DEL_HOLD"):
        return "PENDING"
    if words[0] in ("RESIZING", "SIGNALING"):
        return "RUNNING"
    if "REVOKED" in words and words[0] in ("PENDING", "RUNNING"):
        return "REVOKED"
    if "COMPLETING" in words or "STAGE_OUT" in words:
        return "COMPLETING"
    return "CONFIGURING" if words[0] == "RUNNING" and "CONFIGURING" in words else words[0]


def number(value: Any) -> int:
    if isinstance(value, Mapping):
        value = value.get("number") if value.get("set") and not value.get("infinite") else None
    return int(value) if value and value > 0 and value not in _NO_VALUE else 0


def moment(value: Any) -> datetime | None:
    return datetime.fromtimestamp(seconds, UTC) if (seconds := number(value)) else None
