"""
### Reshard once

Run one dSort job on an AIStore cluster, and wait until every shard is written.

A retry adopts the job. Marking the task, or passing the timeout, aborts it. The task's result holds the
job's id, the shard and record counts, and where the output is.

From a shell, where Ctrl-C aborts the job: `airflow tasks test reshard_once reshard`
"""

from datetime import timedelta

from airflow.sdk import DAG

from mlfleet.dsort import DsortOperator
from mlfleet.runs import param

with DAG(
    "reshard_once",
    schedule=None,
    doc_md=__doc__,
    tags=["mlfleet", "dsort"],
    params={
        "spec": param(
            "dsort/shuffle.yaml", "Spec", "A YAML or JSON file under include/, or the spec itself as JSON.", minLength=1
        ),
        "output_to": param(None, "Output", "Write here instead of where the spec says, such as s3://bucket/folder/."),
        "prefetch": param(False, "Prefetch", "First copy the input from its cloud bucket into the cluster."),
        "timeout": param(300, "Timeout", "Seconds after which the job is aborted.", type="number", exclusiveMinimum=0),
        "aistore_conn_id": param("aistore_default", "Connection", "The AIStore cluster's connection.", minLength=1),
    },
):
    DsortOperator(
        task_id="reshard",
        spec="{{ params.spec }}",
        output_to="{{ params.output_to }}",
        prefetch="{{ params.prefetch }}",
        timeout="{{ params.timeout }}",
        aistore_conn_id="{{ params.aistore_conn_id }}",
        deferrable=True,
        retries=1,
        retry_delay=timedelta(seconds=30),
    )
