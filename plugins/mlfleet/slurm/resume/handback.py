"""Give failed nodes back to Slurm in a way that lets it use them again."""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial
from operator import attrgetter

from mlfleet.core.clock import utcnow
from mlfleet.core.errors import TryAgain, WrongRequest
from mlfleet.core.grouping import grouped
from mlfleet.core.reconcile.goal import task_log
from mlfleet.slurm import hostlist
from mlfleet.slurm.changes import tell_job
from mlfleet.slurm.cluster import Cluster
from mlfleet.slurm.controller import Controller, Node, NodeChange, Refused
from mlfleet.slurm.cooldown import CoolDown, FailedStart, change_cool_down
from mlfleet.slurm.resume.plan import RESTING
from mlfleet.slurm.resume.state import Failure
from mlfleet.slurm.resume.verdicts import RELEASED

_PREFIX = "mlfleet: "
#: The endings of the codes that blame the nodeset's settings, and so would come again for any of its nodes.
_LASTING = ("NOT_FOUND", "INVALID_ARGUMENT", "INVALID_FIELD_VALUE", "INVALID_NODESET", "RESERVATION_DORMANT")
_POWER_DOWN_LOOKS = (0.0, 0.5, 1.0, 1.5, 2.0)


async def fail_nodes(slurm: Controller, cluster: Cluster, failures: Mapping[str, Failure], cool_down: float) -> None:
    """Count the failures against their nodesets, and hand the nodes back. Each key names its event for good."""
    nodesets = {event: cluster.nodeset_of(hostlist.expand(each.nodes)[0]) for event, each in failures.items()}
    for event, failure in failures.items():
        cause, nodeset = failure.cause, nodesets[event]
        if nodeset and cause.code not in (RESTING, RELEASED):
            failed = FailedStart(at=utcnow(), nodes=failure.nodes, cause=str(cause), event=event)
            lasting = cause.is_exhaustion or cause.code.endswith(_LASTING)
            count = partial(CoolDown.after, failure=failed, nodeset=nodeset, pause=cool_down, lasting=lasting)
            await change_cool_down(cluster.name, nodeset.nodeset_name, count)
    await hand_back(slurm, list(failures.values()))
    for event, failure in failures.items():
        if failure.cause.code == RESTING and (nodeset := nodesets[event]):
            # Slurm has come back for a nodeset that is still resting, and would keep doing so.
            reason, refused = f"{_PREFIX}{failure.cause.message}", hostlist.expand(failure.nodes)
            await _drain_spare(slurm, cluster.nodes(nodeset), reason, after=refused)


async def hand_back(slurm: Controller, failures: Sequence[Failure]) -> None:
    """Tell the nodes' jobs why, take the nodes down, then power them down. It is safe to repeat.

    Down alone requeues the job but strands the node: it stays DOWN until someone resumes it. A node that has
    booted, and is only being released, needs no taking down.
    """
    reasons = grouped((f"{_PREFIX}{each.cause}", node) for each in failures for node in hostlist.expand(each.nodes))
    await _tell_jobs(slurm, reasons)
    for change, needs_it in ((NodeChange.DOWN, attrgetter("wanted")), (NodeChange.POWER_DOWN, _is_still_on)):
        states = await slurm.nodes()
        for reason, nodes in reasons.items():
            await _change(slurm, states, nodes, needs_it, change, reason)


async def _drain_spare(slurm: Controller, nodes: Collection[str], reason: str, *, after: Collection[str]) -> None:
    """Keep jobs off the nodes that have no machine and no job, once those in ``after`` are powering down.

    Slurm clears DRAIN when it begins to power a node down, which is about a second after it is asked to.
    """
    for pause in _POWER_DOWN_LOOKS:
        await asyncio.sleep(pause)
        states = await slurm.nodes()
        if not any(states[node].has("POWER_DOWN") for node in after if node in states):
            break
    await _change(slurm, states, nodes, _is_spare, NodeChange.DRAIN, reason)


async def _tell_jobs(slurm: Controller, reasons: Mapping[str, list[str]]) -> None:
    rank = {node: number for number, nodes in enumerate(reasons.values()) for node in nodes}
    texts = list(reasons)
    try:
        for job in (await slurm.jobs()).values():
            if job.live and (hit := [rank[node] for node in job.nodes if node in rank]):
                await tell_job(slurm, job.job_id, texts[min(hit)])
    except (Refused, WrongRequest) as error:
        task_log.warning("The jobs could not be told the cause; it is in the nodes' reason: %s", error)


async def _change(
    slurm: Controller,
    states: Mapping[str, Node],
    nodes: Collection[str],
    needs_it: Callable[[Node], bool],
    change: NodeChange,
    reason: str,
) -> None:
    def due(states: Mapping[str, Node]) -> list[str]:
        return [node for node in nodes if node in states and needs_it(states[node])]

    if not (chosen := due(states)):
        return
    try:
        await slurm.update_nodes(chosen, change, reason)
    except Refused as error:
        if (left := due(await slurm.nodes())) == chosen:
            raise
        if left:  # Some had changed state since they were read.
            raise TryAgain(str(error)) from None


def _is_still_on(node: Node) -> bool:
    if node.has("POWER_DOWN", "POWERING_DOWN"):
        return False
    return node.has("DOWN") or not node.has("POWERED_DOWN")


def _is_spare(node: Node) -> bool:
    return node.has("POWERED_DOWN", "POWERING_DOWN") and not (node.busy or node.wanted or node.has("DOWN", "DRAIN"))
