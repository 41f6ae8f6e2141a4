"""The DAGs that both Airflows of the drill have."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from mlfleet.sandbox.drills.catalogue import INSTANCE_TYPE, POOL_BUCKET
from mlfleet.sandbox.drills.clusters.catalogue import LAUNCH_TEMPLATE

if TYPE_CHECKING:
    from airflow.sdk import DAG

WORK, TIDY = "work", "tidy"
CLUSTER = {
    "slurm_cluster_name": "twin",
    "project": "drill",
    "nodeset": {
        "cpu": {
            "instance_template": "projects/drill/global/instanceTemplates/node",
            "node_count_dynamic_max": 4,
            "zone_policy_allow": ["us-central1-a"],
        }
    },
}


def build() -> tuple[DAG, DAG]:
    from airflow.sdk import DAG

    from mlfleet.janitor import JanitorOperator
    from mlfleet.jenkins import ScaleAgentsOperator
    from mlfleet.pool import AcquireTicketOperator, SetPoolLimitOperator
    from mlfleet.sagemaker import TrainingJobOperator
    from mlfleet.sandbox.drills.dags import training_config
    from mlfleet.slurm import ResumeNodesOperator, SyncNodesOperator

    options: dict[str, Any] = {"is_paused_upon_creation": False, "default_args": {"poll_interval": 1}}
    pool: dict[str, Any] = {"bucket": POOL_BUCKET, "instance_type": INSTANCE_TYPE}

    def scale(max_agents: int | str) -> None:
        gpu = {"labels": ["gpu"], "launch_template": LAUNCH_TEMPLATE, "max_agents": max_agents, "min_queue_age": 0}
        ScaleAgentsOperator(task_id="scale", pools={"pools": {"gpu": gpu}})

    with DAG(WORK, params={"nodes": ""}, **options) as work:
        ticket = AcquireTicketOperator(task_id="ticket", **pool)
        SetPoolLimitOperator(task_id="limit", limit=2, **pool) >> ticket
        held: Any = ticket.output
        config = training_config("nightly")
        TrainingJobOperator(task_id="train", config=config, ticket=held, print_log=False, deferrable=True)
        ResumeNodesOperator(task_id="resume", cluster=CLUSTER, nodes="{{ params.nodes }}")
        scale(1)
    with DAG(TIDY, params={"max_agents": 1}, **options) as tidy:
        JanitorOperator(task_id="sweep", places={"sagemaker": [{}], "pools": [{"bucket": POOL_BUCKET}]}, grace=0)
        SyncNodesOperator(task_id="sync", cluster=CLUSTER)
        scale("{{ params.max_agents }}")
    return work, tidy
