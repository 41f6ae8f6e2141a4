"""Readings of a made-up fleet, of any size."""

import asyncio
from datetime import UTC, datetime, timedelta
from functools import partial

from mlfleet.core.identity import Installation, Owner, OwnerTags
from mlfleet.core.jobs.lease import JobRef
from mlfleet.core.registry.systems import LiveJob
from mlfleet.janitor.report import SweepFinding, SweepReport
from mlfleet.jenkins.agents import Agent
from mlfleet.jenkins.inventory import FleetView, PauseView
from mlfleet.jenkins.logbook import AgentEntry, LastRound, Logbook
from mlfleet.jenkins.plan import PoolPlan, RoundPlan
from mlfleet.jenkins.pools import Pool
from mlfleet.pool.inventory import LiveTicket, PoolState
from mlfleet.pool.model import PoolRef
from mlfleet.slurm.cooldown import FailedStart
from mlfleet.slurm.inventory import NodeRow, RestRow
from mlfleet.slurm.panel import Nodes
from mlfleet.ui.cache import CachedRead, Feed
from mlfleet.ui.records import RunReport
from mlfleet.ui.viewer import Viewer

NOW = datetime(2026, 3, 2, 12, tzinfo=UTC)
_PHASES = ("busy", "busy", "off", "idle", "busy", "off", "powering up", "down", "off", "resting")


def viewer(denied=(), unfolded=()):
    return Viewer(
        Installation(deployment="tests"),
        lambda dag: dag not in denied,
        lambda dag: dag not in denied,
        frozenset(unfolded),
    )


def ago(minutes):
    return NOW - timedelta(minutes=minutes)


def owner(
    dag_id="nightly", task_id="test.train", index=-1, deployment="tests", run_id="manual__2026-03-02T02:00+00:00"
):
    return Owner(deployment=deployment, dag_id=dag_id, task_id=task_id, run_id=run_id, map_index=index)


def ticket(number, whose, held, **fields):
    given = {"name": f"ticket-{number}", "instances": 1 + number % 2, "priority": 0, "foreign": False, "owner": whose}
    if held:
        status = ("running", "running", "preparing")[number % 3]
        given |= {"status": status, "requested_at": ago(90 - number % 9 * 9), "granted_at": ago(60 - number % 9 * 7)}
    else:
        given |= {"status": "queued", "place": number + 1, "requested_at": ago(40 / (number + 1))}
    return LiveTicket(**given | fields)


def pool(holders, waiting, instance_type="ml.g5.xlarge", free=0, **fields):
    ref = PoolRef(bucket="pools", instance_type=instance_type, job_type="training")
    used = sum(each.instances for each in holders)
    return PoolState(ref=ref, name=ref.pool, limit=used + free, in_use=used, holders=holders, waiting=waiting, **fields)


def fleet(tickets=8, nodes=120, text="", dags=("nightly",)):
    """Return a reading of each kind. ``text`` is added to everything that comes from outside."""

    def whose(number, task_id):
        return owner(dags[number % len(dags)], task_id + text, number, run_id=f"run{text}")

    held = max(tickets // 10, 3)
    holders = [ticket(n, whose(n, "test.ticket"), True) for n in range(held)]
    waiting = [ticket(n, whose(held + n, "test.ticket"), False) for n in range(tickets - held - 2)]
    outside = [
        ticket(1, None, True, name=f"pytorch-2.9-smoke{text}", foreign=True),
        ticket(2, owner("theirs", deployment=f"research{text}"), True),
    ]
    training = [
        LiveJob(
            ref=JobRef(system="sagemaker", name=f"resnet-{n}-5f2a91c0{text}"),
            key="arn",
            phase=("training", "training", "downloading")[n % 3] + text,
            stage=("busy", "busy", "starting")[n % 3],
            detail=f"{each.instances} × ml.g5.xlarge{text}",
            instances=each.instances,
            started_at=each.granted_at,
            owner_tags=OwnerTags(owner=whose(n, "test.train")),
        )
        for n, each in enumerate(holders)
    ]
    reshard = LiveJob(
        ref=JobRef(system="dsort", name=f"srt-M8ld-VU5i{text}"),
        key="id",
        owner_tags=OwnerTags(owner=owner(dags[0], "reshard")),
        phase="writing",
        detail="dSort wrote 12 of 40 shards",
        started_at=ago(3),
    )
    finding = SweepFinding(
        kind="training_job",
        name=f"bert-77c1{text}",
        where=f"SageMaker{text}",
        owner=owner(dags[0], "finetune"),
        outcome="ended",
        reason=f"its task is marked failed{text}",
    )
    problems = [text] if text else []
    by = owner("fleet_janitor", "sweep")
    sweep = SweepReport(
        at=ago(2), deployment="tests", by=by, dry_run=False, checked=12, findings=[finding], problems=problems
    )
    values = {
        "mlfleet.pool": [pool(holders, waiting, problems=problems), pool(outside, [], "ml.p4d.24xlarge", free=5)],
        "jobs": [*training, reshard],
        "mlfleet.slurm": Nodes(f"hpc{text}", _node_rows(nodes, text), *_slurm_troubles(text)),
        "mlfleet.jenkins": _agents(text),
        "janitor": sweep,
        "reports": [_report(dag, n, text) for n in range(2) for dag in dags[:10]],
        "names": {(dags[0], f"run{text}", f"test.ticket{text}", 0): f"resnet50-amp{text}"},
    }
    return [CachedRead(kind, f"{kind.split('.')[-1].capitalize()}{text}", value, NOW) for kind, value in values.items()]


def _node_rows(nodes, text):
    # Beyond a small cluster each node has a row to itself, which is the most that the inventory can return.
    count = 4 if nodes <= 200 else 1
    rows = []
    for number in range(nodes // count):
        phase, nodeset = _PHASES[number % 10], ("cpu", "gpu", "spot")[number % 7 % 3] + text
        reason = f"ZONE_RESOURCE_POOL_EXHAUSTED: us-central1-a is out of a2-highgpu-1g{text}"
        rows.append(
            NodeRow(
                nodeset=nodeset,
                phase=phase,
                state=f"IDLE+CLOUD{text}",
                reason=reason if phase in ("down", "resting") else "",
                reason_changed_at=ago(7 + number),
                nodes=f"hpc-{nodeset}-[{number * count}-{number * count + count - 1}]",
                count=count,
            )
        )
    return rows


def _slurm_troubles(text):
    cause = f"QUOTA_EXCEEDED: Quota 'NVIDIA_A100_GPUS' exceeded. Limit: 8.0 in region us-central1.{text}"
    rest = RestRow(nodeset=f"gpu{text}", until=ago(-8), cause=cause, variable=f"mlfleet.slurm.rest.hpc.gpu{text}")
    return [rest], [FailedStart(nodes=f"hpc-gpu-[8-15]{text}", cause=cause, at=ago(2), event="")]


def _agents(text):
    def agent_pool(name, states, limit, waiting):
        agents = [Agent("a", name, None, (), AgentEntry(state=state)) for state in states]
        pool = Pool(labels=name, launch_template=name, max_agents=limit).but(labels=(name + text,))
        return PoolPlan(name + text, pool, agents, waiting=waiting)

    pools = [
        agent_pool("cpu", ["busy"] * 4 + ["idle", "starting"], 10, 0),
        agent_pool("gpu", ["busy", "busy", "starting", "no_node"], 4, 3),
    ]
    last = LastRound(at=ago(1).timestamp(), launch={"gpu": 1}, reasons=[f"gpu: 3 builds wait; launching 1{text}"])
    pause = PauseView(pool=f"gpu{text}", until=ago(-12), cause=f"3 agents in a row failed to connect{text}")
    warnings = [text] if text else []
    plan = RoundPlan(pools, Logbook(last_round=last), warnings=warnings)
    return FleetView(f"ci.example.com{text}", plan, [pause], "v")


def _report(dag_id, number, text):
    tests = [{"verdict": "passed", "fails_the_run": False}] * 5
    tests.append({"verdict": "test failed", "fails_the_run": bool(number)})
    return RunReport(
        owner=owner(dag_id, "report", run_id=f"scheduled__2026-03-0{2 - number}T02:00:00+00:00{text}"),
        at=ago(500 + 1440 * number),
        html_uri="s3://artifacts/report.html",
        passed=not number,
        summary=f"5 passed, 1 test failed{'' if number else ' (1 in quarantine)'}{text}",
        tests=tests,
    )


def as_feeds(readings):
    return [Feed(each.section, each.label, partial(asyncio.sleep, 0, each.value)) for each in readings]
