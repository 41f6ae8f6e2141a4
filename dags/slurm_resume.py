"""### Resume Slurm nodes

Slurm's ResumeProgram triggers this DAG. It asks Compute Engine or Cloud TPU for a machine for each node, tries
the nodeset's other zones after a stockout, and waits in the triggerer for as long as flex capacity queues.

Nodes that cannot be had go back to Slurm with the cause, which their jobs get as an admin comment. The run
fails if any node did. Tick **dry_run** to see the plan and change nothing.
"""

from datetime import timedelta
from typing import Any

from airflow.sdk import DAG, Param, task
from airflow.sdk.exceptions import AirflowFailException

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
    # A number's limits are under allOf, since the trigger form would silently move a value to the nearest limit.
    params={
        "nodes": Param("demo-cpu-[0-1]", type="string", minLength=1, title="Nodes", description="A hostlist."),
        "dry_run": Param(False, type="boolean", title="Dry run", description="Show the plan and change nothing."),
        "power_up": Param(
            False,
            type="boolean",
            title="Power up",
            description="Ask Slurm to power the nodes up first. Otherwise only nodes that it is waiting for start.",
        ),
        "cluster": Param(
            "slurm/config.yaml",
            type=["string", "object"],
            title="Cluster file",
            description="A file or folder under include/, or Cluster Toolkit's gs:// bucket path.",
        ),
        "cool_down": Param(
            600,
            type="number",
            allOf=[{"minimum": 0}],
            title="Cool-down",
            description="Seconds that a nodeset first rests if its nodes cannot start.",
        ),
        "resume_data": Param(
            None,
            type=["null", "object"],
            section="Set by Slurm",
            title="Resume data",
            description="Slurm's resume file, which says what job each node is for. Leave it empty.",
        ),
        "requested_at": Param(
            None,
            type=["null", "string"],
            section="Set by Slurm",
            title="Requested at",
            description="When Slurm asked. Older machines are replaced. Leave it empty.",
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
