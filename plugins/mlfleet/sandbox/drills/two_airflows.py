"""Two live Airflows with the same settings and DAGs share the stand-ins.

Each has its own database and Slurm controller. Both start a job, a ticket, nodes and an agent under one run id.
Then each in turn abandons its work and clears up.
"""

from __future__ import annotations

import shutil
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from mlfleet.sandbox.airflow_home import AirflowHome
from mlfleet.sandbox.aws import AwsStandIn
from mlfleet.sandbox.compute import ComputeStandIn
from mlfleet.sandbox.compute.cloud import timestamp
from mlfleet.sandbox.drills.catalogue import INSTANCE_TYPE, POOL_BUCKET
from mlfleet.sandbox.drills.clusters.catalogue import LAUNCH_TEMPLATE
from mlfleet.sandbox.drills.conductor import SETTINGS
from mlfleet.sandbox.drills.two_airflows_dags import CLUSTER, TIDY, WORK
from mlfleet.sandbox.ec2 import Ec2Layer
from mlfleet.sandbox.jenkins import JenkinsStandIn
from mlfleet.sandbox.jenkins.model import Build
from mlfleet.sandbox.live import LiveAirflow, Run
from mlfleet.sandbox.processes import wait_until
from mlfleet.sandbox.sagemaker import SageMakerStandIn
from mlfleet.sandbox.slurmrestd import Slurmrestd

#: Each live thing, as its kind and its name.
Things = set[tuple[str, str]]

KINDS = ("job", "ticket", "node", "agent", "instance")
_HOUR = 3600
_DAG_FILE = """\
# Airflow DAGs of the drill.
from mlfleet.sandbox.drills.two_airflows_dags import build

work, tidy = build()
"""


@dataclass
class Side:
    """One of the two Airflows, and how it fared."""

    name: str
    airflow: LiveAirflow
    slurm: Slurmrestd
    nodes: str
    build_seconds: int
    made: Things = field(default_factory=set)
    #: What was ended, or taken offline, before this Airflow abandoned it.
    harmed: Things = field(default_factory=set)
    #: What was still there after it had cleared up.
    left: Things = field(default_factory=set)
    failed_runs: int = 0

    @property
    def passed(self) -> bool:
        return {kind for kind, _ in self.made} == set(KINDS) and not (self.harmed or self.left or self.failed_runs)


class _World:
    def __init__(self, stack: ExitStack) -> None:
        self.aws = stack.enter_context(AwsStandIn())
        self.sagemaker = stack.enter_context(SageMakerStandIn(self.aws))
        self.ec2 = Ec2Layer(self.aws)
        self.ec2.add_template(LAUNCH_TEMPLATE)
        self.jenkins = stack.enter_context(JenkinsStandIn(self.ec2, boot_seconds=0))
        self.google = stack.enter_context(ComputeStandIn())
        self.google.seed(CLUSTER)
        self.s3 = self.aws.client("s3")
        self.s3.create_bucket(Bucket=POOL_BUCKET)

    def connections(self) -> dict[str, Any]:
        return self.aws.connections() | self.jenkins.connections() | self.google.connections()

    def things(self, *, in_service: bool = False) -> Things:
        """Return what exists, as the services see it. An agent that is marked offline is not ``in_service``."""
        with self.sagemaker.lock:
            jobs = zip(self.sagemaker.jobs, self.sagemaker.states(), strict=True)
            found = {("job", name) for name, state in jobs if state == "InProgress"}
        queue = self.s3.list_objects_v2(Bucket=POOL_BUCKET, Prefix=f"mlfleet/queue/{INSTANCE_TYPE}").get("Contents", ())
        with self.jenkins.model() as model:
            agents = [each for each in model.computers.values() if "[mlfleet agent" in each.description]
            found |= {("agent", each.name) for each in agents if each.online or not in_service}
        found |= {("instance", each.id) for each in self.ec2.running}
        return found | {("ticket", each["Key"]) for each in queue} | {("node", name) for name in self.google.vms()}

    def start(self, side: Side) -> Run:
        """Have one side start its work. Whatever appears meanwhile is that side's, whatever its tags say."""
        before = self.things()
        with self.jenkins.model() as model:
            build = model.submit(side.name, "gpu", side.build_seconds)
        side.slurm.cluster.submit(side.nodes)
        run = side.airflow.trigger(WORK, {"nodes": side.nodes}, run_id="nightly")
        for task_id, state in (("train", "deferred"), ("resume", "success"), ("scale", "success")):
            run.wait_for(task_id, state, "failed", "upstream_failed")
        wait_until(lambda: self._has_started(build), f"{side.name}'s build to start")
        side.slurm.cluster.register(side.nodes)
        for vm in self.google.vms().values():  # Sync leaves a young VM alone, whoever made it.
            vm["creationTimestamp"] = timestamp(time.time() - _HOUR)
        side.made = self.things() - before
        return run

    def _has_started(self, build: Build) -> bool:
        with self.jenkins.model():  # Its clock moves when it is looked at.
            return build.node is not None

    def abandon(self, side: Side, run: Run) -> None:
        side.airflow.stop("triggerer", grace=0)  # So that no hook stops the job.
        run.mark("failed")
        side.slurm.cluster.finish(1)
        side.slurm.cluster.set_state(side.nodes, "IDLE+CLOUD+POWERED_DOWN")
        with self.jenkins.model() as model:
            now = model.now
            model.advance(now + side.build_seconds)
            model.now = now


def conduct(folder: Path, say: Callable[[str], object]) -> list[Side]:
    """Play the drill. ``folder`` gets each Airflow's database and logs."""
    with ExitStack() as stack:
        world = _World(stack)
        (dags := folder / "dags").mkdir(parents=True)
        (dags / "drill.py").write_text(_DAG_FILE)
        sides = []
        for name, nodes, hours in (("staging", "twin-cpu-[0-1]", 2), ("production", "twin-cpu-[2-3]", 20)):
            slurm = stack.enter_context(Slurmrestd("twin-cpu-[0-3]"))
            settings = SETTINGS | {"AIRFLOW__MLFLEET__DEPLOYMENT": "", "AIRFLOW__CORE__PARALLELISM": "3"}
            home = AirflowHome(folder / "airflow" / name, dags, world.connections() | slurm.connections(), env=settings)
            sides.append(Side(name, LiveAirflow(home), slurm, nodes, hours * _HOUR))
            stack.callback(sides[-1].airflow.stop, grace=0)
        say("Starting two Airflows")
        sides[0].airflow.home.migrate()
        for file in sides[0].airflow.home.folder.glob("airflow.db*"):  # No task has run, so it holds no identity.
            shutil.copy(file, sides[1].airflow.home.folder)
        with ThreadPoolExecutor() as starters:
            list(starters.map(lambda side: side.airflow.start(), sides))
        say("Each starts a job, a ticket, two nodes and an agent")
        runs = [world.start(side) for side in sides]

        def tidy(side: Side, most_agents: int, healthy: list[Side]) -> None:
            side.failed_runs += side.airflow.trigger(TIDY, {"max_agents": most_agents}).wait() != "success"
            for each in healthy:
                each.harmed |= each.made - world.things(in_service=True)

        say("production sweeps while all is well")
        tidy(sides[1], 1, sides)
        for number, (side, run) in enumerate(zip(sides, runs, strict=True)):
            say(f"{side.name} abandons its work, and sweeps")
            world.abandon(side, run)
            tidy(side, 0, sides[number + 1 :])
            side.left = side.made & world.things()
        return sides
