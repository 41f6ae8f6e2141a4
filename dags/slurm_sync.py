"""### Keep Slurm and Compute Engine in agreement

Every minute, compares Slurm's nodes with their machines. Restarts preempted VMs; deletes orphans, twins and leftover
groups and placement policies; brings back nodes that are stuck, static, repaired or rested; tells the jobs of nodes
that never join. The log of `sync_nodes` gives each change with its reason. Tick **dry_run** to see the plan and
change nothing.

If Slurm is waiting for nodes whose resume never arrived, `slurm_resume` is triggered for them.
"""

from datetime import UTC, datetime, timedelta
from typing import Any

from airflow.providers.standard.operators.empty import EmptyOperator
from airflow.sdk import DAG, TriggerRule, get_current_context, task
from airflow.sdk.exceptions import AirflowSkipException

from mlfleet.runs import param
from mlfleet.slurm import SyncNodesOperator


@task(trigger_rule=TriggerRule.ALL_DONE)
def start_lost_resume(ti: Any = None, params: Any = None) -> None:
    """Resume in a run of its own, since flex nodes can wait for days. A sync that failed may still have found some."""
    found = ti.xcom_pull("sync_nodes") or (ti.xcom_pull("sync_nodes", key="outcome") or {}).get("details", {})
    if not found.get("resume") or found["dry_run"]:
        raise AirflowSkipException("No resume is missing")
    # Late: it loads Airflow's database models, which take several times as long as the rest of this file.
    # The price is a harmless warning in the log, about an operator that runs within a task.
    from airflow.providers.standard.operators.trigger_dagrun import TriggerDagRunOperator

    conf = {"nodes": found["resume"], "resume_data": found["resume_data"], "cluster": params["cluster"]}
    TriggerDagRunOperator(task_id=ti.task_id, trigger_dag_id="slurm_resume", conf=conf).execute(get_current_context())


with DAG(
    "slurm_sync",
    schedule=timedelta(minutes=1),
    start_date=datetime(2025, 1, 1, tzinfo=UTC),
    catchup=False,
    max_active_runs=1,
    doc_md=__doc__,
    tags=["mlfleet", "slurm"],
    params={
        "dry_run": param(False, "Dry run", "Show the plan and change nothing."),
        "cluster": param(
            "slurm/config.yaml",
            "Cluster file",
            "A file or folder under include/, or Cluster Toolkit's gs:// bucket path.",
        ),
        "grace": param(60, "Grace", "Seconds to wait for a late resume.", minimum=0, maximum=500),
        "cool_down": param(
            600,
            "Cool-down",
            "Seconds that a nodeset first rests if its nodes keep failing to join.",
            type="number",
            minimum=0,
        ),
    },
):
    sync_nodes = SyncNodesOperator(
        task_id="sync_nodes",
        cluster="{{ params.cluster }}",
        grace="{{ params.grace }}",
        cool_down="{{ params.cool_down }}",
        dry_run="{{ params.dry_run }}",
        deferrable=True,
    )
    # A run takes its state from its last tasks, so this one makes a failed sync a failed run.
    sync_nodes >> [start_lost_resume(), EmptyOperator(task_id="synced")]
