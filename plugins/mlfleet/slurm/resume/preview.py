"""A dry run: the plan, from the cluster file and whatever Google can add to it. Slurm is not asked."""

from __future__ import annotations

import asyncio
from datetime import datetime
from typing import Any

from pydantic import PrivateAttr

from mlfleet.core.errors import FleetError, WrongRequest
from mlfleet.core.reconcile.goal import task_log
from mlfleet.core.reconcile.steps import Act, Done, Fail, Step
from mlfleet.core.text import log_table
from mlfleet.slurm import hostlist
from mlfleet.slurm.arguments import unknown_nodes
from mlfleet.slurm.cluster import TpuNodeset
from mlfleet.slurm.controller import Node
from mlfleet.slurm.google import GoogleCause
from mlfleet.slurm.resume.bodies import Bodies
from mlfleet.slurm.resume.goal import ResumeRequest
from mlfleet.slurm.resume.plan import RESTING, NodesetFacts, Planner, Wave, exclusive_jobs, result
from mlfleet.slurm.resume.reader import read_facts
from mlfleet.slurm.resume.standing import Inspection, Standing
from mlfleet.slurm.resume.state import ResumeSnapshot
from mlfleet.slurm.resume.verdicts import Failed, Judge

_PATIENCE_SECONDS = 30


class PreviewGoal(ResumeRequest):
    _shown: dict[str, Any] | None = PrivateAttr(default=None)
    #: Google could not be read in full, so the plan rests on assumptions.
    _partial: bool = PrivateAttr(default=False)

    async def observe(self) -> ResumeSnapshot | None:
        """Return what a real run would first see, if Slurm wanted every node."""
        if self._shown is not None:
            return None
        cluster, nodes = self.cluster, hostlist.expand(self.nodes)
        facts = dict.fromkeys(cluster.nodesets, NodesetFacts())
        planner = Planner(cluster, exclusive_jobs(cluster, self.resume_data, {}), facts)
        snapshot = ResumeSnapshot(planner, nodes, slurm=dict.fromkeys(nodes, Node("", frozenset({"POWERING_UP"}))))
        await asyncio.gather(*(self._read(snapshot, facts, *each) for each in cluster.by_nodeset(nodes).items()))
        return snapshot

    def decide(self, snapshot: ResumeSnapshot | None, now: datetime) -> Step:
        if snapshot:
            basis = ", assuming what could not be read" if self._partial else ""
            return Act(f"Dry run: nothing will be changed{basis}", self._plan(snapshot, now))
        plan = self._shown or {}
        if problem := unknown_nodes(self.cluster, hostlist.expand(self.nodes)):
            return Fail(WrongRequest(problem, details=plan))
        asked = len(hostlist.expand(request["nodes"] for request in plan["requests"]))
        failed = len(hostlist.expand(plan["failed"].values()))
        counts = f"ask for {asked}, adopt {len(hostlist.expand(plan['started']))} and fail {failed} of the nodes"
        return Done(f"Dry run: would {counts}", plan)

    async def act(self, action: dict[str, Any]) -> None:
        rows = [("ask for", request["nodes"], _described(request)) for request in action["requests"]]
        rows += [("adopt", action["started"], "the machine is there already")] * bool(action["started"])
        rows += [("fail", nodes, cause) for cause, nodes in action["failed"].items()]
        log_table("A real run would", ("do", "nodes", "details"), rows)
        if not (self.power_up or self.requested_at):
            task_log.info("It would start only nodes that Slurm is powering up; for the others, tick power_up")
        self._shown = action

    def _plan(self, snapshot: ResumeSnapshot, now: datetime) -> dict[str, Any]:
        bodies, terms = Bodies(self.cluster, self.terms.owner.key, ""), self.terms.but(deadline=None)
        inspection = Inspection(self.cluster, bodies.resume, now, self.requested_at)
        machines = inspection.machines(snapshot.vms, snapshot.tpus, snapshot.groups)
        started, missing, failed = [], [], dict[str, list[str]]()
        for node, verdict in Judge(snapshot, machines, bodies, terms, now, by_hand=False).verdicts().items():
            if isinstance(verdict, Failed):
                failed.setdefault(str(verdict.cause), []).append(node)
            elif node in machines and machines[node].standing in (Standing.UP, Standing.COMING, Standing.QUEUED):
                started.append(node)
            else:
                missing.append(node)
        return result(snapshot.planner.plan(missing, Wave()), started, failed)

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


def _described(request: dict[str, Any]) -> str:
    parts = {"job": request["job_id"], "placement policy": request["placement"]}
    return ", ".join([f"one {request['kind']} request", *(f"{name} {value}" for name, value in parts.items() if value)])
