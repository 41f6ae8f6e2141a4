"""The changes that suspend and sync can decide on, and how each is sent."""

from __future__ import annotations

import asyncio
from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from enum import StrEnum
from typing import Any

from mlfleet.core.errors import FleetError, TryAgain, Unavailable
from mlfleet.core.grouping import grouped
from mlfleet.core.text import log_table
from mlfleet.slurm import hostlist
from mlfleet.slurm.controller import Controller, Node, NodeChange, Refused, SlurmJob
from mlfleet.slurm.google import GoogleCause, GoogleHook, Group, InUse, Operation, Policy, Tpu, Vm
from mlfleet.slurm.google.errors import real_cause

#: The drain reasons that ask for a host to be reported, and what Google calls that fault.
HOST_FAULTS = {
    "PERFORMANCE": "PERFORMANCE",
    "SDC": "SILENT_DATA_CORRUPTION",
    "XID": "UNRECOVERABLE_GPU_ERROR",
    "unspecified": "BEHAVIOR_UNSPECIFIED",
}
DRY_RUN = "Dry run: nothing will be changed"
_CALLS_AT_ONCE = 16
_ENTRY_KEYS = ("action", "kind", "names", "reason")


class Verb(StrEnum):
    DELETE = "delete"
    START = "start"
    STOP = "stop"
    CANCEL = "cancel"
    REPORT = "report_host"


@dataclass(frozen=True, slots=True)
class Change:
    """One call to Google. Deleting a group with ``members`` deletes only those."""

    verb: Verb
    target: Vm | Tpu | Group | Policy
    nodes: tuple[str, ...]
    reason: str
    members: tuple[Vm, ...] = ()

    @property
    def kind(self) -> str:
        return "vm" if self.members else type(self.target).__name__.lower()

    @property
    def names(self) -> list[str]:
        return [vm.name for vm in self.members] or [self.target.name]


@dataclass(frozen=True, slots=True)
class Update:
    """One call to Slurm."""

    change: NodeChange
    nodes: tuple[str, ...]
    reason: str

    @property
    def slurm_reason(self) -> str:
        # The other changes keep the reason that is there, which says why the node failed.
        explained = self.change in (NodeChange.DOWN, NodeChange.DRAIN, NodeChange.POWER_DOWN_FORCE)
        return f"mlfleet: {self.reason}" if explained else ""


@dataclass(frozen=True, slots=True)
class Sent:
    """With neither an operation nor a cause, the target is gone already or is busy until a later look."""

    change: Change
    operation: Operation | None = None
    cause: GoogleCause | None = None
    #: Our credentials or permissions were refused, which says nothing about the machine.
    shut_out: bool = False


async def send_changes(google: GoogleHook, changes: Sequence[Change], attempt: str, sent: list[Sent]) -> None:
    """Send every change, whatever becomes of the others, and add each to ``sent``. A passing error is raised last."""
    waiting = iter(changes)
    passing: list[TryAgain] = []

    async def work() -> None:
        for change in waiting:
            try:
                sent.append(await _send(google, change, attempt))
            except TryAgain as error:
                passing.append(error)
                if len(passing) > _CALLS_AT_ONCE:
                    return  # The service is away, or its minute's quota is spent.

    await asyncio.gather(*(work() for _ in range(_CALLS_AT_ONCE)))
    if passing:
        raise passing[0]


async def send_update(
    slurm: Controller, update: Update, seen: Mapping[str, Node], jobs: Iterable[SlurmJob] = ()
) -> None:
    """Change nodes, and first tell the jobs that will lose them. ``seen`` is what the decision went by."""
    if update.change in (NodeChange.DOWN, NodeChange.POWER_DOWN_FORCE):
        nodes = set(update.nodes)
        for job in jobs:
            if job.live and (lost := nodes.intersection(job.nodes)):
                await tell_job(slurm, job.job_id, job_message(lost, update.reason))
    try:
        await slurm.update_nodes(update.nodes, update.change, update.slurm_reason)
    except Refused:
        # Slurm refuses to resume a node that its own timer has just brought back. That is no failure.
        now = await slurm.nodes()
        if any(now.get(name) == seen[name] for name in update.nodes):
            raise


def job_message(nodes: Iterable[str], reason: str) -> str:
    return f"mlfleet: {hostlist.compress(nodes, sort=True)}: {reason}"


async def tell_job(slurm: Controller, job_id: int, text: str) -> None:
    await slurm.comment(job_id, text)
    with suppress(Refused):  # Slurm refuses to notify a pending job, which has no terminal.
        await slurm.notify(job_id, text)


def summary(changes: Iterable[Change], updates: Iterable[Update] = ()) -> list[dict[str, Any]]:
    """Describe a plan as plain JSON, with one entry for each action and reason."""
    names = grouped(((each.change.lower(), "node", each.reason), node) for each in updates for node in each.nodes)
    names |= grouped(((each.verb.value, each.kind, each.reason), name) for each in changes for name in each.names)
    return entries_of((action, kind, set(found), reason) for (action, kind, reason), found in names.items())


def entries_of(rows: Iterable[tuple[str, str, Collection[str], str]]) -> list[dict[str, Any]]:
    """Leave out the rows that name nothing."""
    entries = ((action, kind, hostlist.compress(names), reason) for action, kind, names, reason in rows if names)
    return [dict(zip(_ENTRY_KEYS, entry, strict=True)) for entry in entries]


def in_words(entries: Iterable[Mapping[str, Any]], prefix: str = "") -> str:
    return "; ".join(prefix + "{action} {kind} {names}: {reason}".format_map(entry) for entry in entries)


def log_plan(entries: Iterable[Mapping[str, Any]]) -> None:
    rows = ([entry[key] for key in _ENTRY_KEYS] for entry in entries)
    log_table("A real run would", ("do", "to", "names", "because"), rows)


def with_names(hosts: str, more: Iterable[str]) -> str:
    return hostlist.compress({*hostlist.expand(hosts), *more})


def blame(causes: dict[str, str], failures: Iterable[tuple[GoogleCause, Iterable[str]]]) -> None:
    """Add names to hostlists by cause. Messages name their resource, so the first stands for all of its code."""
    keys = {key.partition(":")[0]: key for key in causes}
    more = grouped((keys.setdefault(cause.code, str(cause)), name) for cause, names in failures for name in names)
    causes.update({key: with_names(causes.get(key, ""), names) for key, names in more.items()})


async def _send(google: GoogleHook, change: Change, attempt: str) -> Sent:
    try:
        operation = await _call(google, change, attempt)
    except TryAgain:
        raise
    except InUse:
        return Sent(change)
    except FleetError as error:
        return Sent(change, cause=GoogleCause.of(error), shut_out=isinstance(error, Unavailable))
    cause = real_cause(operation.causes) if operation else None
    return Sent(change) if cause and is_busy(cause) else Sent(change, operation, cause)


def is_busy(cause: GoogleCause) -> bool:
    """Say whether an operation failed only because its target was in use, changing or gone."""
    return cause.code.startswith(("RESOURCE_IN_USE", "RESOURCE_NOT_READY")) or cause.code.endswith("NOT_FOUND")


async def _call(google: GoogleHook, change: Change, attempt: str) -> Operation | None:
    verb, target = change.verb, change.target
    if isinstance(target, Policy):
        return await google.delete_policy(target, attempt)
    if isinstance(target, Tpu):
        calls = {Verb.DELETE: google.delete_tpu, Verb.START: google.start_tpu, Verb.STOP: google.stop_tpu}
        return await calls[verb](target)
    if isinstance(target, Vm) and verb is Verb.REPORT:
        fault = {"behavior": HOST_FAULTS[change.reason], "description": change.reason}
        return await google.report_faulty_host(target, {"disruptionSchedule": "IMMEDIATE", "faultReasons": [fault]})
    if isinstance(target, Vm):
        return await (google.start_vm if verb is Verb.START else google.delete_vm)(target, attempt)
    if verb is Verb.CANCEL:
        return await google.cancel_queued(target, attempt)
    if change.members:
        operations = await google.delete_members(target, change.members, attempt)
        return max(operations, key=lambda each: bool(each.causes), default=None)
    return await google.delete_group(target, attempt)
