"""Set the stage, play the drills, and score them."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from unittest.mock import patch

from mlfleet.core.aws.account import Aws
from mlfleet.core.clients.shared import run_sync
from mlfleet.pool.inventory import read_pool
from mlfleet.pool.model import PoolRef
from mlfleet.pool.upkeep import set_limit
from mlfleet.sandbox.airflow_home import AirflowHome
from mlfleet.sandbox.aws import AwsStandIn
from mlfleet.sandbox.drills.catalogue import INSTANCE_TYPE, JANITOR_DAG, POOL_BUCKET, SLURM_DRILLS, Case, Drill, Subject
from mlfleet.sandbox.drills.plays import Plays
from mlfleet.sandbox.drills.services import HeldDsort, Services
from mlfleet.sandbox.drills.slurm_plays import SlurmPlays
from mlfleet.sandbox.drills.slurm_site import slurm_site
from mlfleet.sandbox.drills.trial import Score, Trial
from mlfleet.sandbox.live import LiveAirflow

_AT_ONCE = 3
_RIVAL_SECONDS = 120
SETTINGS = {
    "AIRFLOW__CORE__PARALLELISM": "8",
    "AIRFLOW__DAG_PROCESSOR__MIN_FILE_PROCESS_INTERVAL": "3600",
    "AIRFLOW__DAG_PROCESSOR__DAG_FILE_PROCESSOR_TIMEOUT": "300",
}
_DAG_FILE = """\
# Airflow DAGs of the drills.
from mlfleet.sandbox.drills.dags import build

globals().update({{dag.dag_id: dag for dag in build({cases!r})}})
"""


def conduct(
    folder: Path, drills: Sequence[Drill], subjects: Sequence[Subject], say: Callable[[str], object]
) -> list[Score]:
    """Play each drill on each subject. ``folder`` gets Airflow's database and logs."""
    cases = [Case(drill, subject) for drill in drills for subject in subjects]
    cases = [case for case in cases if case.subject is Subject.SLURM or case.drill not in SLURM_DRILLS]
    with ExitStack() as stack:
        slurm = stack.enter_context(slurm_site()) if Subject.SLURM in subjects else None
        services = Services(stack.enter_context(AwsStandIn()), stack.enter_context(HeldDsort()), slurm)
        stack.enter_context(patch.dict(os.environ, services.aws.environment()))
        say("Starting a scheduler, a triggerer and an API server")
        airflow = _airflow(folder, cases, services)
        players = ThreadPoolExecutor(_AT_ONCE)
        stack.callback(players.shutdown, cancel_futures=True)
        stack.callback(airflow.stop, grace=0)
        airflow.home.migrate()
        airflow.start()
        _make_pools(cases, airflow, services)
        trials = [Trial(case, airflow, services) for case in cases]

        def play(drill: Drill) -> None:
            say(f"Playing {drill.name}")
            _play(drill, [trial for trial in trials if trial.case.drill is drill], airflow)

        list(players.map(play, [drill for drill in drills if not drill.alone]))
        for drill in (drill for drill in drills if drill.alone):
            play(drill)
        say("Running the janitor, then counting")
        _sweep(airflow)
        return [_final_score(trial) for trial in trials]


def _airflow(folder: Path, cases: list[Case], services: Services) -> LiveAirflow:
    (dags := folder / "dags").mkdir(parents=True)
    (dags / "drills.py").write_text(_DAG_FILE.format(cases=[(case.drill.name, case.subject.value) for case in cases]))
    connections = services.aws.connections() | services.dsort.connections()
    connections |= services.slurm.connections() if services.slurm else {}
    return LiveAirflow(AirflowHome(folder / "airflow", dags, connections, env=SETTINGS))


def _make_pools(cases: list[Case], airflow: LiveAirflow, services: Services) -> None:
    async def set_limits() -> None:
        for case in cases:
            if case.subject is Subject.SAGEMAKER:
                await set_limit(_pool(case), 1)

    services.aws.client("s3").create_bucket(Bucket=POOL_BUCKET)
    run_sync(set_limits())
    for case in cases:
        if case.subject is Subject.STOCK:
            airflow.api("POST", "/pools", {"name": case.code, "slots": 1, "include_deferred": True})


def _play(drill: Drill, trials: list[Trial], airflow: LiveAirflow) -> None:
    with _spoiling(*trials):
        getattr((SlurmPlays if drill in SLURM_DRILLS else Plays)(airflow, trials), drill.play)()
        if drill.ends is None:
            return
        for trial in trials:
            with _spoiling(trial):
                trial.await_end()
                trial.judge_task()
        # Counted now: the janitor must get no chance to cover for a hook.
        for trial in trials:
            trial.count_orphans()


@contextmanager
def _spoiling(*trials: Trial) -> Iterator[None]:
    """Record that these trials proved nothing, if the block does not get to its end."""
    try:
        yield
    except (TimeoutError, RuntimeError) as error:
        for trial in trials:
            trial.score.problem = str(error)


def _sweep(airflow: LiveAirflow) -> None:
    airflow.start()
    if airflow.trigger(JANITOR_DAG).wait() != "success":
        raise RuntimeError(f"The janitor failed. Its log is under {airflow.home.folder / 'logs'}")


def _final_score(trial: Trial) -> Score:
    case, score = trial.case, trial.score
    if case.drill.ends is None:
        trial.count_orphans()
    rival_ended = trial.rival is None
    with suppress(TimeoutError):
        rival_ended = trial.rival is None or trial.rival.wait(_RIVAL_SECONDS) == "success"
    if not rival_ended:
        score.problem = score.problem or "the rival never got its turn"
    if case.subject is Subject.SAGEMAKER:
        score.orphans += len(run_sync(read_pool(_pool(case), owners=False)).holders)
    if len(trial.work()) < case.drill.jobs:
        score.problem = score.problem or f"it made {len(trial.work())} of its {case.drill.jobs} jobs"
    score.duplicates = max(len(trial.work()) - case.drill.jobs, 0)
    score.healthy_stopped = max(sum(job.stopped for job in trial.work()) - case.stops, 0)
    score.over_admissions = trial.services.over_admissions(case)
    return score


def _pool(case: Case) -> PoolRef:
    return PoolRef.at(Aws(conn_id=None), POOL_BUCKET, INSTANCE_TYPE, case.code)
