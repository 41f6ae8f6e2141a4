"""### End what no hook could reach

Every five minutes, stops this Airflow's jobs whose task has ended or vanished. Then
frees the tickets whose run has ended or whose lease has lapsed, and deletes old records of finished tickets.
The log of `sweep` and the Fleet page give each finding with its reason.

Tick **dry_run** to see what it would end. The places to sweep are in `include/janitor.yaml`.
"""

from datetime import UTC, datetime, timedelta

from airflow.sdk import DAG, Param

from mlfleet.janitor import JanitorOperator

with DAG(
    "fleet_janitor",
    schedule=timedelta(minutes=5),
    start_date=datetime(2025, 1, 1, tzinfo=UTC),
    catchup=False,
    max_active_runs=1,
    doc_md=__doc__,
    tags=["mlfleet", "janitor"],
    # A number's limits are under allOf, since the trigger form would silently move a value to the nearest limit.
    params={
        "dry_run": Param(
            False, type="boolean", title="Dry run", description="Show what would be ended, and end nothing."
        ),
        "grace": Param(
            600,
            type="integer",
            allOf=[{"minimum": 0}],
            title="Grace",
            description="Seconds to leave an orphan after a sweep first saw it.",
        ),
        "cap": Param(
            50,
            type="integer",
            allOf=[{"minimum": 0}],
            title="Most to end",
            description="The most jobs and tickets to end in one sweep.",
        ),
        "places": Param(
            "janitor.yaml",
            type="string",
            minLength=1,
            title="Places",
            description="The file of places, relative to include/.",
        ),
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
