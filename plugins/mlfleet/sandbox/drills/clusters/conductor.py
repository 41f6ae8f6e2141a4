"""Play the cluster drills side by side on one live Airflow, and score them."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path

from mlfleet.sandbox.airflow_home import AirflowHome
from mlfleet.sandbox.aws import AwsStandIn
from mlfleet.sandbox.drills.clusters.catalogue import LAUNCH_TEMPLATE, WORK, Mishap, Scaling, cases
from mlfleet.sandbox.drills.clusters.scenes import Scene, open_scene
from mlfleet.sandbox.drills.conductor import SETTINGS
from mlfleet.sandbox.ec2 import Ec2Layer
from mlfleet.sandbox.live import LiveAirflow, Run

_PATIENCE_SECONDS = 400
_SETTLE_SECONDS = 60
_DAG_FILE = """\
# Airflow DAGs of the cluster drills.
from mlfleet.sandbox.drills.clusters.catalogue import build

globals().update({{dag.dag_id: dag for dag in build({mishaps!r})}})
"""


@dataclass
class ClusterTrial:
    scene: Scene
    airflow: LiveAirflow
    runs: list[Run] = field(default_factory=list)
    ended: str = "-"
    #: Twins, orphans, excess machines, harm to what was in use, and false successes.
    counts: tuple[int, ...] = ()
    #: Why the drill proved nothing, if it did not get as far as it should.
    problem: str = ""
    _killed: threading.Lock = field(default_factory=threading.Lock)

    @property
    def mishap(self) -> Mishap:
        return self.scene.case.mishap

    @property
    def passed(self) -> bool:
        expected = "failed" if self.mishap is Mishap.MARK_FAILED else "success"
        return not any(self.counts) and not self.problem and self.ended == expected

    def begin(self) -> None:
        """Start the runs, and wait until a triggerer has each of them."""
        killing = self.mishap is Mishap.WORKER_KILLED_AFTER_CREATE
        if killing:
            self.scene.on_change = self._kill_worker_once
        with self._spoiling():
            for _ in range(2 if self.mishap is Mishap.TWO_RUNS_AT_ONCE else 1):
                self.runs.append(self.airflow.trigger(self.scene.case.dag_id))
            self._until(lambda: self.scene.is_under_way() and all(map(self._waits, self.runs)), "the task to wait")
            if killing and self.runs[0].task(WORK)["try_number"] < 2:
                raise RuntimeError("the worker was not killed")

    def finish(self) -> None:
        marked = self.mishap is Mishap.MARK_FAILED
        with self._spoiling():
            if marked and not self.problem:
                self.runs[0].mark("failed", WORK)
                self._until(self._has_noticed_the_mark, "the mark to be noticed")
            self.scene.let_go(marked=marked)
            if not self.problem:
                self._until(lambda: all(run.state() in ("success", "failed") for run in self.runs), "the runs to end")
                self.ended = "/".join(sorted({run.task(WORK)["state"] for run in self.runs}))
        if marked or self._may_end_early:
            with suppress(TimeoutError):
                self._until(lambda: not self.scene.damage().orphans, "what was asked for to happen", _SETTLE_SECONDS)
        false_success = "success" in self.ended and not self.scene.achieved()
        self.counts = (*self.scene.damage(), int(false_success))

    @property
    def _may_end_early(self) -> bool:
        """A sync waits only for its own changes, so one that finds them all under way is done."""
        repeated = self.mishap in (Mishap.WORKER_KILLED_AFTER_CREATE, Mishap.TWO_RUNS_AT_ONCE)
        return repeated and self.scene.case.scaling is Scaling.SYNC

    def _waits(self, run: Run) -> bool:
        task = run.task(WORK)
        if task["state"] == "success" and self._may_end_early:
            return True
        if task["state"] in ("success", "failed"):
            raise RuntimeError(f"the task ended as {task['state']} before the drill let it")
        return task["state"] == "deferred" and f"/{WORK}/-1/{task['try_number']} (ID" in run.log(WORK)

    def _has_noticed_the_mark(self) -> bool:
        # Airflow closes a killed trigger's log after about two seconds. Later lines go to the triggerer's own.
        late = self.airflow.children["triggerer"].log.read_text(errors="replace").splitlines()
        lines = [self.runs[0].log(WORK), *(line for line in late if self.scene.case.dag_id in line)]
        return any("the task is marked failed" in line for line in lines)

    def _kill_worker_once(self) -> None:
        if self._killed.acquire(blocking=False):
            self.airflow.kill_worker(self.runs[0], WORK)

    def _until(self, check: Callable[[], object], what: str, seconds: float = _PATIENCE_SECONDS) -> None:
        self.airflow.wait_until(check, what, seconds, interval=2)

    @contextmanager
    def _spoiling(self) -> Iterator[None]:
        try:
            yield
        except (TimeoutError, RuntimeError) as error:
            self.problem = str(error)


def conduct(folder: Path, mishaps: list[str], say: Callable[[str], object]) -> list[ClusterTrial]:
    """Play each mishap on each operator. ``folder`` gets Airflow's database and logs."""
    with ExitStack() as stack:
        aws = stack.enter_context(AwsStandIn())
        (ec2 := Ec2Layer(aws)).add_template(LAUNCH_TEMPLATE)
        scenes = [open_scene(case, stack, ec2) for case in cases(mishaps)]
        connections = aws.connections() | {key: each for scene in scenes for key, each in scene.connections().items()}
        (dags := folder / "dags").mkdir(parents=True)
        (dags / "drills.py").write_text(_DAG_FILE.format(mishaps=mishaps))
        airflow = LiveAirflow(AirflowHome(folder / "airflow", dags, connections, env=SETTINGS))
        players = ThreadPoolExecutor(len(scenes))
        stack.callback(players.shutdown, cancel_futures=True)
        stack.callback(airflow.stop, grace=0)
        say("Starting a scheduler, a triggerer and an API server")
        airflow.home.migrate()
        airflow.start()
        trials = [ClusterTrial(scene, airflow) for scene in scenes]

        def play(trial: ClusterTrial) -> None:
            trial.begin()
            if trial.mishap is not Mishap.TRIGGERER_RESTARTED:
                trial.finish()

        say(f"Playing {', '.join(mishaps)}")
        list(players.map(play, trials))
        if waiting := [trial for trial in trials if trial.mishap is Mishap.TRIGGERER_RESTARTED]:
            say("Restarting the triggerer")
            airflow.stop("triggerer", grace=20)
            airflow.start()
            list(players.map(ClusterTrial.finish, waiting))
        return trials
