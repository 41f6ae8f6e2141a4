"""The drills, and what each must end in."""

from __future__ import annotations

from dataclasses import dataclass
from enum import StrEnum, auto

POOL_BUCKET = "drill-pool"
INSTANCE_TYPE = "ml.m5.large"
WORK = "work"
JANITOR_DAG = "janitor"


class Subject(StrEnum):
    #: A ticket from a pool of one, a training job, and the release.
    SAGEMAKER = auto()
    DSORT = auto()
    #: The Amazon provider's operator, in an Airflow pool of one that counts deferred tasks.
    STOCK = auto()


@dataclass(frozen=True)
class Drill:
    """
    :param play: the method of ``Plays`` that disrupts the task.
    :param ends: the state that the task must end in; None if its run is deleted.
    :param jobs: how many jobs the drill calls for.
    :param alone: it stops components of Airflow, so no other drill can run meanwhile.
    """

    name: str
    play: str
    ends: str | None
    jobs: int = 1
    alone: bool = False
    deferrable: bool = True
    timeout: int | None = None
    execution_timeout: int | None = None
    dagrun_timeout: int | None = None


DRILLS = (
    Drill("dagrun_timeout", "let_be", "skipped", dagrun_timeout=90),
    Drill("timeout", "let_be", "failed", timeout=25),
    Drill("execution_timeout", "let_be", "failed", execution_timeout=25),
    Drill("execution_timeout_on_worker", "let_be", "failed", execution_timeout=25, deferrable=False),
    Drill("mark_failed", "mark_failed", "failed"),
    Drill("mark_failed_on_worker", "mark_failed", "failed", deferrable=False),
    Drill("mark_success", "mark_success", "success"),
    Drill("clear_while_running", "clear", "success"),
    Drill("clear_on_worker", "clear", "success", deferrable=False),
    Drill("clear_with_changed_request", "clear_with_changed_request", "success", jobs=2),
    Drill("clear_after_success", "clear_after_success", "success", jobs=2),
    Drill("stopped_by_someone_else", "stop_from_outside", "failed", deferrable=False),
    Drill("worker_killed_after_create", "kill_worker", "success"),
    Drill("triggerer_restarted", "restart_triggerer", "success", alone=True),
    Drill("triggerer_frozen", "freeze_triggerer", "success", alone=True),
    Drill("clear_with_no_triggerer", "clear_with_no_triggerer", "success", alone=True),
    Drill("everything_killed", "kill_everything", None, alone=True),
)


@dataclass(frozen=True)
class Case:
    """One drill played on one subject."""

    drill: Drill
    subject: Subject

    @property
    def dag_id(self) -> str:
        return f"{self.subject}.{self.drill.name}"

    @property
    def rival_dag_id(self) -> str | None:
        """The DAG that queues for the same instance, and would get it if it were freed too early."""
        return None if self.subject is Subject.DSORT else f"{self.dag_id}.rival"

    @property
    def code(self) -> str:
        """A short name for its jobs and its pool."""
        return f"{self.subject}{DRILLS.index(self.drill):02}"
