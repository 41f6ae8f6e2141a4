"""Give failed nodes back to Slurm in a way that lets it use them again."""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Collection, Mapping, Sequence

from mlfleet.core.errors import TryAgain, WrongRequest
from mlfleet.core.goal import task_log
from mlfleet.slurm import hostlist
from mlfleet.slurm.controller import Controller, Node, NodeChange, Refused
from mlfleet.slurm.resume.state import Failure

_PREFIX = "mlfleet: "
_POWER_DOWN_LOOKS = (0.0, 0.5, 1.0, 1.5, 2.0)


async def hand_back(slurm: Controller, failures: Sequence[Failure]) -> None:
    """Tell the nodes' jobs why, take the nodes down, then power them down. It is safe to repeat.

    Down alone requeues the job but strands the node: it stays DOWN until someone resumes it. A node that has
    booted, and is only being released, needs no taking down.
    """
    reasons = {f"{_PREFIX}{failure.cause}": list[str]() for failure in failures}
    for failure in failures:
        reasons[f"{_PREFIX}{failure.cause}"] += hostlist.expand(failure.nodes)
    await _tell_jobs(slurm, reasons)
    for change, needs_it in ((NodeChange.DOWN, _is_wanted), (NodeChange.POWER_DOWN, _is_still_on)):
        states = await slurm.nodes()
        for reason, nodes in reasons.items():
            await _change(slurm, states, nodes, needs_it, change, reason)


async def drain_spare(slurm: Controller, nodes: Collection[str], reason: str, *, after: Collection[str]) -> None:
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
                await slurm.comment(job.job_id, texts[min(hit)])
                await slurm.notify(job.job_id, texts[min(hit)])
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


def _is_wanted(node: Node) -> bool:
    return node.wanted


def _is_still_on(node: Node) -> bool:
    if node.has("POWER_DOWN", "POWERING_DOWN"):
        return False
    return node.has("DOWN") or not node.has("POWERED_DOWN")


def _is_spare(node: Node) -> bool:
    return node.has("POWERED_DOWN", "POWERING_DOWN") and not (node.busy or node.wanted or node.has("DOWN", "DRAIN"))
