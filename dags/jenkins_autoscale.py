"""### Scale Jenkins agents on EC2

Waits, deferred, until there is something to do. Then runs one round: launches agents for waiting builds,
retires idle ones without killing a build, and clears up agents that are broken. The log of `scale_agents`
has the plan as a table, with a reason for each decision.

A quiet Jenkins makes one run an hour. A run that you trigger does not wait; tick **dry_run** to see its plan
and change nothing. The pools are in `include/jenkins/pools.yaml`.
"""

from datetime import UTC, datetime, timedelta

from airflow.sdk import DAG

from mlfleet.jenkins import QueueDemandSensor, ScaleAgentsOperator
from mlfleet.runs import param

POOLS = "jenkins/pools.yaml"

with DAG(
    "jenkins_autoscale",
    # The sensor sets the pace. The interval only keeps a failing run from repeating at full speed.
    schedule=timedelta(seconds=30),
    start_date=datetime(2025, 1, 1, tzinfo=UTC),
    catchup=False,
    max_active_runs=1,
    doc_md=__doc__,
    tags=["mlfleet", "jenkins"],
    params={"dry_run": param(False, "Dry run", "Show the plan and change nothing.")},
):
    wait_for_work = QueueDemandSensor(
        task_id="wait_for_work",
        pools=POOLS,
        succeed_after="{{ 3600 if dag_run.run_type == 'scheduled' and not params.dry_run else 0 }}",
        timeout=timedelta(minutes=65),
        deferrable=True,
    )
    scale_agents = ScaleAgentsOperator(
        task_id="scale_agents",
        pools=POOLS,
        dry_run="{{ params.dry_run }}",
        deferrable=True,
    )

    wait_for_work >> scale_agents
