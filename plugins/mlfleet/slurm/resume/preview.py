"""A dry run: the real run's plan and refusals, from the cluster file and whatever Slurm and Google can add to it."""

from __future__ import annotations

import asyncio
from dataclasses import replace
from datetime import datetime
from typing import Any

from pydantic import PrivateAttr

from mlfleet.core.errors import FleetError
from mlfleet.core.grouping import grouped
from mlfleet.core.reconcile.goal import task_log
from mlfleet.core.reconcile.steps import Act, Done, Fail, Step
from mlfleet.core.text import log_table
from mlfleet.slurm import hostlist
from mlfleet.slurm.changes import DRY_RUN
from mlfleet.slurm.cluster import TpuNodeset
from mlfleet.slurm.controller import Node, SlurmJob, connect
from mlfleet.slurm.controller.model import POWER_FLAGS
from mlfleet.slurm.google import GoogleCause
from mlfleet.slurm.resume.bodies import Bodies
from mlfleet.slurm.resume.decide import error_of, failures_of
from mlfleet.slurm.resume.goal import ResumeRequest
from mlfleet.slurm.resume.plan import RESTING, NodesetFacts, Planner, Wave, exclusive_jobs, result
from mlfleet.slurm.resume.reader import needs_slurms_jobs, read_facts, read_stamps
from mlfleet.slurm.resume.standing import Inspection, Standing
from mlfleet.slurm.resume.state import ResumeMemory, ResumeSnapshot
from mlfleet.slurm.resume.verdicts import Failed, Judge, Up

_PATIENCE_SECONDS = 30
_THERE = (Standing.UP, Standing.COMING, Standing.QUEUED)


class PreviewGoal(ResumeRequest[ResumeSnapshot]):
    #: Slurm or Google could not be read in full, so the plan rests on assumptions.
    _partial: bool = PrivateAttr(default=False)

    async def observe(self) -> ResumeSnapshot:
        """Return what a real run would see, once it had asked Slurm to power the nodes up."""
        cluster, nodes = self.cluster, hostlist.expand(self.nodes)
        facts = dict.fromkeys(cluster.nodesets, NodesetFacts())
        states, jobs = await self._read_slurm(nodes)
        planner = Planner(cluster, exclusive_jobs(cluster, self.resume_data, jobs), facts)
        snapshot = ResumeSnapshot(planner, nodes, slurm=states)
        await asyncio.gather(*(self._read(snapshot, facts, *each) for each in cluster.by_nodeset(nodes).items()))
        await read_stamps(snapshot, cluster.name, self.terms, dry_run=True)
        return snapshot

    def decide(self, snapshot: ResumeSnapshot, now: datetime) -> Step:
        return Act.calling(DRY_RUN, self._show, self._foresee(snapshot, now))

    async def _show(self, ending: Done | Fail) -> Done | Fail:
        plan: dict[str, Any] = ending.result if isinstance(ending, Done) else ending.error.details
        rows = [("ask for", request["nodes"], _described(request)) for request in plan["requests"]]
        rows += [("adopt", plan["started"], "the machine is there already")] * bool(plan["started"])
        rows += [("fail", nodes, cause) for cause, nodes in plan["failed"].items()]
        log_table("A real run would", ("do", "nodes", "details"), rows)
        return ending

    def _foresee(self, snapshot: ResumeSnapshot, now: datetime) -> Done | Fail:
        """End as a real run would, if Google gave it all that it asked for."""
        bodies, terms = Bodies(self.cluster, self.terms.owner.key, ""), self.terms.but(deadline=None)
        inspection = Inspection(self.cluster, snapshot.stamps, bodies.resume, now, self.requested_at)
        machines = inspection.machines(snapshot.vms, snapshot.tpus, snapshot.groups)
        judge = Judge(snapshot, machines, bodies, terms, now, by_hand=not (self.requested_at or self.power_up))
        started, missing, lost = [], [], dict[str, Failed]()
        for node, verdict in judge.verdicts().items():
            if isinstance(verdict, Failed):
                lost[node] = verdict
            elif isinstance(verdict, Up) or (node in machines and machines[node].standing in _THERE):
                started.append(node)
            else:
                missing.append(node)
        failed = grouped((str(verdict.cause), node) for node, verdict in lost.items())
        plan = result(snapshot.planner.plan(missing, Wave()), started, failed)
        ending = ResumeMemory(started=hostlist.compress([*started, *missing]), failures=tuple(failures_of(lost)))
        if error := error_of(ending, failed, plan):
            return Fail(type(error)(f"Dry run: a real run would fail. {error}", retryable=False, details=plan))
        counts = f"ask for {len(missing)}, adopt {len(started)} and fail {len(lost)} of the nodes"
        return Done(f"Dry run: would {counts}{', assuming what could not be read' * self._partial}", plan)

    async def _read_slurm(self, nodes: list[str]) -> tuple[dict[str, Node], dict[int, SlurmJob]]:
        try:
            async with asyncio.timeout(_PATIENCE_SECONDS):
                slurm = await connect(self.slurm_conn_id)
                jobs = await slurm.jobs() if needs_slurms_jobs(self.cluster, nodes, self.resume_data) else {}
                states = await slurm.nodes()
        except (FleetError, TimeoutError) as error:
            self._partial = True
            task_log.warning("Planning as if Slurm were powering up every node: %s", str(error) or "no reply")
            return dict.fromkeys(nodes, Node("", frozenset({"POWERING_UP"}))), {}
        return {name: _powered_up(node) if self.power_up else node for name, node in states.items()}, jobs

    async def _read(
        self, snapshot: ResumeSnapshot, facts: dict[str, NodesetFacts], name: str, nodes: list[str]
    ) -> None:
        google, nodeset = self._google, self.cluster.nodesets[name]
        try:
            async with asyncio.timeout(_PATIENCE_SECONDS):
                facts[name] = await read_facts(google, nodeset)
                if isinstance(nodeset, TpuNodeset):
                    snapshot.tpus.extend(await google.tpus(nodeset.zone))
                    return
                snapshot.groups.extend(await google.groups() if nodeset.uses_groups else ())
                snapshot.vms.extend(await google.vms_named(nodes))
        except (FleetError, TimeoutError) as error:
            if isinstance(error, FleetError) and GoogleCause.of(error).code in (RESTING, "NOT_FOUND"):
                snapshot.unreadable[name] = error
                return
            self._partial = True
            task_log.warning(
                "Planning %s from the cluster file, as if it had no machines yet: %s", name, str(error) or "no reply"
            )


def _powered_up(node: Node) -> Node:
    off = node.going_down or node.has("POWERED_DOWN")
    return replace(node, state=node.state - POWER_FLAGS | {"POWERING_UP"}) if off else node


def _described(request: dict[str, Any]) -> str:
    parts = {"job": request["job_id"], "placement policy": request["placement"]}
    return ", ".join([f"one {request['kind']} request", *(f"{name} {value}" for name, value in parts.items() if value)])
