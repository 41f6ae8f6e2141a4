"""A DAG for each case, one for its rival, and the janitor's."""

from __future__ import annotations

import os
import time
from collections.abc import Iterator
from datetime import timedelta
from pathlib import Path
from typing import Any

from airflow.listeners import hookimpl
from airflow.sdk import DAG, Context, get_parsing_context
from airflow.sdk.listener import get_listener_manager

from mlfleet.sandbox.drills.catalogue import (
    ALL_DRILLS,
    INSTANCE_TYPE,
    JANITOR_DAG,
    POOL_BUCKET,
    WORK,
    Case,
    Drill,
    Subject,
)
from mlfleet.sandbox.processes import wait_until

#: A supervisor can take 5 s to notice its worker's exit, and then the scheduler has to come round.
_REPORT_SECONDS = 12
_POLL_SECONDS = 2
#: A Variable named after the DAG changes its request.
_SEED = "{{ var.value.get(dag.dag_id, '1') }}"


def build(cases: list[tuple[str, str]]) -> Iterator[DAG]:
    """Yield the DAGs of these drills and subjects or, in a task's process, only that task's."""
    wanted = get_parsing_context().dag_id
    for name, subject in cases:
        case = Case(next(drill for drill in ALL_DRILLS if drill.name == name), Subject(subject))
        if wanted in (None, case.dag_id):
            yield _dag(case.dag_id, case, case.drill, case.code)
        if case.rival_dag_id and wanted in (None, case.rival_dag_id):
            yield _dag(case.rival_dag_id, case, Drill("rival", "", "success"), f"{case.code}-rival")
    if wanted in (None, JANITOR_DAG):
        yield _janitor()


def _dag(dag_id: str, case: Case, drill: Drill, job_name: str) -> DAG:
    options = {
        "task_id": WORK,
        "deferrable": drill.deferrable,
        "retries": _retries(case, drill),
        "pre_execute": SlowExit(dag_id).visit if drill.slow_exit else None,
        "retry_delay": timedelta(seconds=1),
        "execution_timeout": _span(drill.execution_timeout),
    }
    with DAG(dag_id, dagrun_timeout=_span(drill.dagrun_timeout), is_paused_upon_creation=False) as dag:
        _TASKS[case.subject](case, job_name, drill.timeout, options)
    return dag


def _retries(case: Case, drill: Drill) -> int:
    if drill.retries is None:
        return 3 if case.subject is Subject.STOCK and drill.ends == "success" else 0
    return 0 if Path(os.environ["AIRFLOW_HOME"], case.edit_marker).exists() else drill.retries


class SlowExit:
    """Hold a task's first worker until its second runs, and the second until the scheduler has heard of that exit."""

    def __init__(self, dag_id: str) -> None:
        self._deferred, self._resumed = (Path(os.environ["AIRFLOW_HOME"], f"{dag_id}.{visit}") for visit in (1, 2))

    def visit(self, context: Context) -> None:
        if not self._deferred.exists():
            self._deferred.touch()
            get_listener_manager().add_listener(self)
        elif not self._resumed.exists():
            self._resumed.touch()
            time.sleep(_REPORT_SECONDS)

    @hookimpl
    def before_stopping(self, component: object) -> None:
        wait_until(self._resumed.exists, "the task to resume", 300, interval=0.2)


def _training(case: Case, job_name: str, timeout: int | None, options: dict[str, Any]) -> None:
    from mlfleet.pool import AcquireTicketOperator, ReleaseTicketOperator
    from mlfleet.sagemaker import TrainingJobOperator

    waiting: dict[str, Any] = {"deferrable": True, "poll_interval": _POLL_SECONDS}
    pool: dict[str, Any] = {"bucket": POOL_BUCKET, "instance_type": INSTANCE_TYPE, "job_type": case.code}
    ticket = AcquireTicketOperator(task_id="ticket", **pool, **waiting)
    held: Any = ticket.output
    work = TrainingJobOperator(
        config=training_config(job_name),
        ticket=held,
        timeout=timeout,
        poll_interval=_POLL_SECONDS,
        print_log=False,
        **options,
    )
    release = ReleaseTicketOperator(task_id="release", ticket=held, **waiting)
    work >> release.as_teardown(setups=ticket, on_failure_fail_dagrun=False)


def _stock(case: Case, job_name: str, timeout: int | None, options: dict[str, Any]) -> None:
    from airflow.providers.amazon.aws.operators.sagemaker import SageMakerTrainingOperator

    SageMakerTrainingOperator(
        config=training_config(job_name),
        check_interval=_POLL_SECONDS,
        max_attempts=(timeout or 3600) // _POLL_SECONDS,
        print_log=False,
        pool=case.code,
        **options,
    )


def _dsort(case: Case, job_name: str, timeout: int | None, options: dict[str, Any]) -> None:
    from mlfleet.dsort import DsortOperator

    spec = {
        "description": f"{job_name}-",
        "input_bck": {"name": "shards"},
        "input_format": {"template": "shard-{0..1}.tar"},
        "output_bck": {"name": job_name},
        "output_format": "shuffled-{0..1}.tar",
        "algorithm": {"kind": "shuffle", "seed": _SEED},
    }
    DsortOperator(spec=spec, timeout=timeout, poll_interval=_POLL_SECONDS, **options)


def _slurm(case: Case, job_name: str, timeout: int | None, options: dict[str, Any]) -> None:
    from mlfleet.slurm import SlurmJobOperator

    SlurmJobOperator(
        script="#!/bin/sh\necho $SLURM_JOB_ID >>$SLURM_JOB_NAME.runs\n"
        "until [ -e $SLURM_JOB_ID.finish ]; do sleep 1; done",
        options={"job-name": job_name},
        environment={"SEED": _SEED},
        timeout=timeout,
        poll_interval=_POLL_SECONDS,
        **options,
    )


def _janitor() -> DAG:
    from mlfleet.janitor import JanitorOperator

    with DAG(JANITOR_DAG, is_paused_upon_creation=False) as dag:
        places = {"sagemaker": [{}], "dsort": [{}], "slurm": [{}], "pools": [{"bucket": POOL_BUCKET}]}
        JanitorOperator(task_id=WORK, places=places, grace=0, poll_interval=_POLL_SECONDS)
    return dag


def training_config(job_name: str) -> dict[str, Any]:
    return {
        "TrainingJobName": job_name,
        "AlgorithmSpecification": {"TrainingImage": "example.invalid/trainer:1", "TrainingInputMode": "File"},
        "RoleArn": "arn:aws:iam::123456789012:role/training",
        "HyperParameters": {"seed": _SEED},
        "OutputDataConfig": {"S3OutputPath": "s3://drill-models/"},
        "ResourceConfig": {"InstanceType": INSTANCE_TYPE, "InstanceCount": 1, "VolumeSizeInGB": 10},
        "StoppingCondition": {"MaxRuntimeInSeconds": 86400},
    }


def _span(seconds: int | None) -> timedelta | None:
    return timedelta(seconds=seconds) if seconds else None


_TASKS = {Subject.SAGEMAKER: _training, Subject.DSORT: _dsort, Subject.SLURM: _slurm, Subject.STOCK: _stock}
