"""### Suspend Slurm nodes

Slurm's SuspendProgram and ResumeFailProgram trigger this DAG. It deletes the nodes' VMs, takes flex nodes out
of their queue, stops or deletes their TPUs, and waits until the machines are gone.

A machine that Slurm is using or waiting for always stays, so a run that comes late does no harm. In a run that
you trigger, idle nodes are powered down in Slurm first. Tick **dry_run** to see the plan and change nothing.
"""

from datetime import timedelta

from airflow.sdk import DAG

from mlfleet.runs import param
from mlfleet.slurm import SuspendNodesOperator

with DAG(
    "slurm_suspend",
    schedule=None,
    # Slurm does not ask twice, and a machine costs money for as long as its run is queued.
    max_active_runs=1000,
    is_paused_upon_creation=False,
    doc_md=__doc__,
    tags=["mlfleet", "slurm"],
    params={
        "nodes": param("demo-cpu-[0-1]", "Nodes", "A hostlist.", minLength=1),
        "dry_run": param(False, "Dry run", "Show the plan and change nothing."),
        "cluster": param(
            "slurm/config.yaml",
            "Cluster file",
            "A file or folder under include/, or Cluster Toolkit's gs:// bucket path.",
            type=["string", "object"],
        ),
        "requested_at": param(
            None,
            "Requested at",
            "When Slurm asked. Machines made since then stay. Leave it empty.",
            section="Set by Slurm",
        ),
    },
):
    SuspendNodesOperator(
        task_id="suspend_nodes",
        nodes="{{ params.nodes }}",
        cluster="{{ params.cluster if params.cluster is string else params.cluster | tojson }}",
        requested_at="{{ params.requested_at }}",
        dry_run="{{ params.dry_run }}",
        retries=2,
        retry_delay=timedelta(seconds=30),
        deferrable=True,
    )
