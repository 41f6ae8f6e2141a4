"""### Resume Slurm nodes

Slurm's ResumeProgram triggers this DAG. It asks Compute Engine or Cloud TPU for a machine for each node, tries
the nodeset's other zones after a stockout, and waits in the triggerer for as long as flex capacity queues.

Nodes that cannot be had go back to Slurm with the cause, which their jobs get as an admin comment. The run
fails if any node did. Tick **dry_run** to see the plan and change nothing.
"""

from datetime import timedelta
from typing import Any

from airflow.sdk import DAG, task
from airflow.sdk.exceptions import AirflowFailException

from mlfleet.runs import param
from mlfleet.slurm import ResumeNodesOperator


@task
def check_all_started(result: Any) -> None:
    """Fail the run if only some of the nodes started."""
    if result["failed"]:
        raise AirflowFailException("\n".join(f"{nodes}: {reason}" for reason, nodes in result["failed"].items()))


with DAG(
    "slurm_resume",
    schedule=None,
    # A run that waits days for flex capacity counts as active, and Slurm does not ask twice. Each run has at
    # least one node to itself, so no cluster reaches this limit.
    max_active_runs=1_000_000,
    is_paused_upon_creation=False,
    doc_md=__doc__,
    tags=["mlfleet", "slurm"],
    params={
        "nodes": param("demo-cpu-[0-1]", "Nodes", "A hostlist.", minLength=1),
        "dry_run": param(False, "Dry run", "Show the plan and change nothing."),
        "power_up": param(
            False,
            "Power up",
            "Ask Slurm to power the nodes up first. Otherwise only nodes that it is waiting for start.",
        ),
        "cluster": param(
            "slurm/config.yaml",
            "Cluster file",
            "A file or folder under include/, or Cluster Toolkit's gs:// bucket path.",
            type=["string", "object"],
        ),
        "cool_down": param(
            600, "Cool-down", "Seconds that a nodeset first rests if its nodes cannot start.", type="number", minimum=0
        ),
        "resume_data": param(
            None,
            "Resume data",
            "Slurm's resume file, which says what job each node is for. Leave it empty.",
            type="object",
            section="Set by Slurm",
        ),
        "requested_at": param(
            None,
            "Requested at",
            "When Slurm asked. Older machines are replaced. Leave it empty.",
            section="Set by Slurm",
        ),
    },
):
    resume = ResumeNodesOperator(
        task_id="resume_nodes",
        nodes="{{ params.nodes }}",
        cluster="{{ params.cluster if params.cluster is string else params.cluster | tojson }}",
        resume_data="{{ params.resume_data | tojson if params.resume_data else '' }}",
        requested_at="{{ params.requested_at }}",
        cool_down="{{ params.cool_down }}",
        power_up="{{ params.power_up }}",
        dry_run="{{ params.dry_run }}",
        retries=3,
        retry_delay=timedelta(seconds=5),
        priority_weight=100,
        deferrable=True,
    )
    check_all_started(resume.output)
