"""
### Run one SageMaker training job

Starts the job that a config file describes, copies its log into the task's, and returns the model's address,
the final metrics and the billable seconds. A retry adopts the running job. Marking the task failed stops it.

From a terminal, where Ctrl-C stops the job:

    airflow tasks test train_once train -t '{"config": "training/digits.yaml"}'
"""

from airflow.sdk import dag

from mlfleet.runs import param
from mlfleet.sagemaker import TrainingJobOperator


@dag(
    schedule=None,
    doc_md=__doc__,
    tags=["mlfleet", "sagemaker"],
    params={
        "config": param(
            "training/digits.yaml",
            "Config",
            "A CreateTrainingJob request: a YAML or JSON file in the include folder, or its text.",
            format="multiline",
        ),
        "fallback_instance_types": param(
            None,
            "Fallback instance types",
            "Instance types to try in turn when there is no capacity, one to a line.",
            type="array",
        ),
        "timeout": param(
            None,
            "Timeout",
            "Seconds after which the job is stopped. Empty leaves that to its StoppingCondition.",
            type="number",
            exclusiveMinimum=0,
        ),
        "poll_interval": param(5, "Poll interval", "Seconds between looks at the job.", type="number", minimum=1),
        "aws_conn_id": param("aws_default", "AWS connection", "The id of the connection."),
    },
)
def train_once() -> None:
    TrainingJobOperator(
        task_id="train",
        config="{{ params.config }}",
        fallback_instance_types="{{ params.fallback_instance_types }}",
        timeout="{{ params.timeout }}",
        poll_interval="{{ params.poll_interval }}",
        aws_conn_id="{{ params.aws_conn_id }}",
        retries=1,
        retry_failed_workload=False,
        deferrable=True,
    )


train_once()
