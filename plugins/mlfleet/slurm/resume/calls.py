"""Send a request's calls, follow their operations, and withdraw what is still queued."""

from __future__ import annotations

import asyncio
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field

from mlfleet.core.clock import utcnow
from mlfleet.core.errors import FleetError, TryAgain, Unavailable
from mlfleet.core.grouping import grouped
from mlfleet.core.reconcile.goal import task_log
from mlfleet.slurm import hostlist
from mlfleet.slurm.cluster import TpuNodeset
from mlfleet.slurm.google import GoogleCause, GoogleHook, Group, InUse, Operation
from mlfleet.slurm.google.errors import SHORTFALL, Forbidden, real_cause
from mlfleet.slurm.resume.bodies import Bodies
from mlfleet.slurm.resume.decide import Send
from mlfleet.slurm.resume.plan import Kind, NodesetFacts, Request
from mlfleet.slurm.resume.state import Failure, RequestProgress, ResumeScope

_CANCEL_LOOKS = (0.0, 0.3, 1.0, 2.0)


@dataclass(frozen=True)
class Sender:
    google: GoogleHook
    bodies: Bodies
    _unreadable: set[str] = field(default_factory=set, init=False)

    async def send(self, send: Send, facts: NodesetFacts) -> RequestProgress:
        """Make the request's next call. A refusal ends the request; an outage or a lost credential is raised."""
        request, final = send.request, True
        try:
            if send.look_only:
                operation = await self._find(request, facts)
                return (
                    RequestProgress(operation=operation.path, final=True) if operation else RequestProgress(void=True)
                )
            if request.kind is Kind.TPU:
                operation = await self._send_tpu(send)
            else:
                calls = self.bodies.calls(request, facts)
                call, final = calls[min(send.step, len(calls) - 1)], send.step >= len(calls) - 1
                path = f"{call.scope}/{call.collection}"
                operation = await self.google.insert(call.operation, path, call.body, call.request_id)
        except InUse as error:  # Another resume is still making the policy that both share.
            raise TryAgain(str(error)) from None
        except FleetError as error:
            if _says_nothing(error) or (send.look_only and isinstance(error, Forbidden)):
                raise
            operation = Operation("", done=True, causes=(GoogleCause.of(error),))
        if operation is None:
            return RequestProgress(void=True)
        progress = RequestProgress(sent=send.step + 1, operation=operation.path, final=final)
        return await self._finished(request, progress, operation) if operation.done else progress

    async def follow(self, request: Request, progress: RequestProgress) -> RequestProgress:
        """Read the running operation again. One that cannot be read for now is still running."""
        try:
            operation = await self.google.operation(progress.operation)
            return await self._finished(request, progress, operation) if operation.done else progress
        except FleetError as error:
            if isinstance(error, TryAgain | Unavailable):
                if progress.operation not in self._unreadable:
                    self._unreadable.add(progress.operation)
                    task_log.warning("Cannot read %s for now: %s", progress.operation, error)
                return progress
            return RequestProgress(ended_at=utcnow(), expected=len(request.nodes), cause=GoogleCause.of(error))

    async def _finished(self, request: Request, progress: RequestProgress, operation: Operation) -> RequestProgress:
        cause = real_cause(operation.causes)
        if not progress.final and (cause is None or cause.is_name_taken):
            return RequestProgress(sent=progress.sent)
        vm_failures = await self._vm_failures(operation)
        # A VM that was rolled back or never tried has no error of its own, and shares that of the others.
        cause = real_cause([*operation.causes, *(failure.cause for failure in vm_failures)])
        if operation.short_zones and not cause:
            cause = GoogleCause(
                code=SHORTFALL, message=f"Google made only {operation.kept} of {len(request.nodes)} VMs"
            )
        expected = operation.kept if cause else len(request.nodes)
        return RequestProgress(
            ended_at=utcnow(),
            expected=max(expected, 1) if cause and cause.is_name_taken else expected,
            cause=cause,
            vm_failures=vm_failures,
            short_zones=operation.short_zones,
        )

    async def _vm_failures(self, operation: Operation) -> list[Failure]:
        try:
            causes = await self.google.vm_causes(operation)
        except FleetError as error:  # This listing has a small quota, and the nodes should not wait for it.
            task_log.warning("The cause for each VM could not be read: %s", error)
            return []
        by_code = grouped((cause.code, node) for node, cause in causes.items())
        return [
            Failure(cause=causes[nodes[0]], nodes=hostlist.compress(nodes, sort=True)) for nodes in by_code.values()
        ]

    async def _find(self, request: Request, facts: NodesetFacts) -> Operation | None:
        if request.kind is not Kind.BULK:
            return None  # Had a TPU or a resize request arrived, this pass's listing would have shown it.
        call = self.bodies.calls(request, facts)[-1]
        return await self.google.find_operation(call.scope, call.request_id)

    async def _send_tpu(self, send: Send) -> Operation | None:
        if send.parked:
            return await self.google.start_tpu(send.parked)
        nodeset = self.bodies.cluster.nodesets[send.request.nodeset]
        assert isinstance(nodeset, TpuNodeset)
        return await self.google.create_tpu(nodeset.zone, send.request.nodes[0], self.bodies.tpu(send.request, nodeset))


def _says_nothing(error: FleetError) -> bool:
    """Say whether a call never got Google's answer, so that an earlier one may still be at work."""
    return isinstance(error, TryAgain | Unavailable) and not isinstance(error, Forbidden)


async def withdraw_group(google: GoogleHook, group: Group) -> set[str]:
    """Take a group out of the queue, and delete it if it has no VM. Return the nodes that will now get none."""
    if (latest := await _leave_queue(google, group)) is None:
        return set(group.queued)
    # It may have been filled at the last moment, and deleting a group deletes its VMs.
    if latest.members or any(request.state == "SUCCEEDED" for request in latest.requests):
        return set(group.queued - latest.members)
    with suppress(InUse):  # Sync deletes an empty group later.
        await google.delete_group(latest)
    return set(group.queued)


async def _leave_queue(google: GoogleHook, group: Group) -> Group | None:
    await google.cancel_queued(group)
    for pause in _CANCEL_LOOKS:
        await asyncio.sleep(pause)
        if (latest := await google.refreshed(group)) is None or not latest.queued:
            return latest
    raise TryAgain(f"The resize request of {group.name} has not been cancelled yet")


async def withdraw_all(scope: ResumeScope, resume: str) -> set[str]:
    """Withdraw everything that a resume has queued. Return the nodes that will now get no machine."""
    google = scope.google
    groups = await google.groups(resume=resume) if scope.group_nodes else []
    vms = await google.vms_named(hostlist.expand(scope.pending_nodes))
    queued = [vm for vm in vms if vm.status == "PENDING" and vm.resume == resume]
    outcomes = await asyncio.gather(
        *(withdraw_group(google, group) for group in groups), *map(google.delete_vm, queued), return_exceptions=True
    )
    raise_first(outcomes)
    return {vm.name for vm in queued}.union(*(each for each in outcomes if isinstance(each, set)))


def raise_first(outcomes: Iterable[object]) -> None:
    """Raise the first error of calls that ran side by side, now that all have had their turn."""
    for outcome in outcomes:
        if isinstance(outcome, BaseException):
            raise outcome
