"""Play the endpoint drills side by side on one live Airflow, under the printed policy, and count what is left."""

from __future__ import annotations

import math
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path
from unittest.mock import patch

from mlfleet.core.aws.account import Aws
from mlfleet.core.clients.shared import run_sync
from mlfleet.doctor import policy
from mlfleet.janitor import places
from mlfleet.pool.inventory import read_pool
from mlfleet.pool.model import PoolRef
from mlfleet.pool.upkeep import set_limit
from mlfleet.sagemaker.endpoints.request import load_config
from mlfleet.sandbox.airflow_home import AirflowHome
from mlfleet.sandbox.aws import AwsStandIn
from mlfleet.sandbox.drills.catalogue import INSTANCE_TYPE, JANITOR_DAG, POOL_BUCKET
from mlfleet.sandbox.drills.conductor import SETTINGS
from mlfleet.sandbox.drills.endpoints.catalogue import PLACES, STOCK_CONN_ID, UP, USE, EndpointCase, EndpointMishap
from mlfleet.sandbox.live import LiveAirflow, Run
from mlfleet.sandbox.sagemaker import SageMakerStandIn
from mlfleet.sandbox.sagemaker.hosting import Hosting

_PATIENCE_SECONDS = 300
_SETTLE_SECONDS = 25
_DAG_FILE = """\
# Airflow DAGs of the endpoint drills.
from mlfleet.sandbox.drills.endpoints.catalogue import build

globals().update({{dag.dag_id: dag for dag in build({cases!r})}})
"""


@dataclass
class EndpointTrial:
    case: EndpointCase
    airflow: LiveAirflow
    hosting: Hosting
    #: Endpoints, configs, models and tickets, once the run has ended and after the janitor's sweep.
    after_the_run: int = 0
    at_the_end: tuple[int, ...] = ()
    #: Why the drill proved nothing, if it did not get as far as it should.
    problem: str = ""

    @property
    def passed(self) -> bool:
        return not (self.problem or any(self.at_the_end) or (self.after_the_run and not self.case.mishap.needs_janitor))

    def play(self) -> None:
        try:
            run = self.airflow.trigger(self.case.dag_id)
            (self._disturb_creation if self.case.mishap.while_creating else self._disturb_use)(run)
            self._until(lambda: run.state() in ("success", "failed"), "the run to end")
        except (TimeoutError, RuntimeError) as error:
            self.problem = str(error)
        with suppress(TimeoutError):
            self._until(lambda: not any(self.left()), "the deletions", _SETTLE_SECONDS)
        self.after_the_run = sum(self.left())

    def left(self) -> tuple[int, ...]:
        kinds = [arn.rpartition(":")[2].partition("/")[0] for arn in self.hosting.leftovers() if self.case.code in arn]
        tickets = 0 if self.case.stock else len(run_sync(read_pool(_pool(self.case), owners=False)).holders)
        return kinds.count("endpoint"), kinds.count("endpoint-config"), kinds.count("model"), tickets

    def _disturb_creation(self, run: Run) -> None:
        self._until(self._endpoint, "the creation to begin")
        if self.case.mishap is EndpointMishap.KILLED_WHILE_CREATING:
            self.airflow.kill_worker(run, UP)
        elif self.case.mishap is EndpointMishap.MARKED_WHILE_CREATING:
            self._until(lambda: f"/{UP}/-1/1 (ID" in run.log(UP), "a triggerer to take the task")
            run.mark("failed", UP)
            self._until(lambda: "trigger completed" in run.log(UP), "the mark to be noticed")
        # Our task outlasts its time-out in order to delete. The creation ends only once that has passed.
        self._until(lambda: run.task(UP)["state"] == "failed" or "refuses while" in run.log(UP), "the task to give up")
        self.hosting.move(self._endpoint(), "InService")

    def _disturb_use(self, run: Run) -> None:
        self._until(self._endpoint, "the creation to begin")
        self.hosting.move(self._endpoint(), "InService")
        self._until(lambda: run.task(USE)["state"] == "running", "the endpoint to be in use")
        if self.case.mishap is EndpointMishap.KILLED_WHILE_SERVING:
            self.airflow.kill_worker(run, USE)
        elif self.case.mishap is EndpointMishap.MARKED_WHILE_SERVING:
            run.mark("failed")

    def _endpoint(self) -> str:
        return next((name for name in self.hosting.endpoints if name.startswith(self.case.code)), "")

    def _until(self, check: Callable[[], object], what: str, seconds: float = _PATIENCE_SECONDS) -> None:
        self.airflow.wait_until(check, what, seconds, interval=2)


def conduct(folder: Path, cases: list[EndpointCase], say: Callable[[str], object]) -> list[EndpointTrial]:
    """``folder`` gets Airflow's database and logs."""
    with ExitStack() as stack:
        aws = stack.enter_context(AwsStandIn())
        stack.enter_context(patch.dict(os.environ, aws.environment()))
        (hosting := SageMakerStandIn(aws).hosting).creating_seconds = math.inf
        hosting.deleting_seconds = 3
        aws.client("s3").create_bucket(Bucket=POOL_BUCKET)
        for case in cases:
            run_sync(set_limit(_pool(case), 1))
        files = {"endpoint/drill.yaml": load_config(cases[0].config), "janitor.yaml": places.load(PLACES)}
        enforcer = aws.enforce(policy.iam_policy(policy.grants(files, "aws"), "aws"))
        (dags := folder / "dags").mkdir(parents=True)
        (dags / "drills.py").write_text(_DAG_FILE.format(cases=[(case.mishap.value, case.stock) for case in cases]))
        connections = aws.connections() | {STOCK_CONN_ID: aws.unrestricted_connection()}
        settings = SETTINGS | {"AIRFLOW__CORE__PARALLELISM": str(len(cases))}
        airflow = LiveAirflow(AirflowHome(folder / "airflow", dags, connections, env=settings))
        players = ThreadPoolExecutor(len(cases))
        stack.callback(players.shutdown, cancel_futures=True)
        stack.callback(airflow.stop, grace=0)
        say("Starting a scheduler, a triggerer and an API server")
        airflow.home.migrate()
        airflow.start()
        trials = [EndpointTrial(case, airflow, hosting) for case in cases]
        say(f"Playing {', '.join(dict.fromkeys(case.mishap for case in cases))}")
        list(players.map(EndpointTrial.play, trials))
        say("Running the janitor, then counting")
        if airflow.trigger(JANITOR_DAG).wait() != "success" or enforcer.refused:
            raise RuntimeError(f"The janitor failed, or the policy refused a call: {enforcer.refused}. See {folder}")
        for trial in trials:
            trial.at_the_end = trial.left()
        return trials


def _pool(case: EndpointCase) -> PoolRef:
    return PoolRef.at(Aws(conn_id=None), POOL_BUCKET, INSTANCE_TYPE, case.code)
