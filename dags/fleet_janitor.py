"""### End what no hook could reach

Every five minutes, stops this Airflow's jobs whose task has ended or vanished. Then
frees the tickets whose run has ended or whose lease has lapsed, and deletes old records of finished tickets.
The log of `sweep` and the Fleet page give each finding with its reason.

Tick **dry_run** to see what it would end. The places to sweep are in `include/janitor.yaml`.
"""

from datetime import UTC, datetime, timedelta

from airflow.sdk import DAG

from mlfleet.janitor import JanitorOperator
from mlfleet.runs import param

with DAG(
    "fleet_janitor",
    schedule=timedelta(minutes=5),
    start_date=datetime(2025, 1, 1, tzinfo=UTC),
    catchup=False,
    max_active_runs=1,
    doc_md=__doc__,
    tags=["mlfleet", "janitor"],
    params={
        "dry_run": param(False, "Dry run", "Show what would be ended, and end nothing."),
        "grace": param(600, "Grace", "Seconds to leave an orphan after a sweep first saw it.", minimum=0),
        "cap": param(50, "Most to end", "The most jobs and tickets to end in one sweep.", minimum=0),
        "places": param("janitor.yaml", "Places", "The file of places, relative to include/.", minLength=1),
    },
):
    JanitorOperator(
        task_id="sweep",
        places="{{ params.places }}",
        grace="{{ params.grace }}",
        cap="{{ params.cap }}",
        dry_run="{{ params.dry_run }}",
        deferrable=True,
    )
