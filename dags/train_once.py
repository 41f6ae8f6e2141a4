"""
### Run one SageMaker training job

Starts the job that a config file describes, copies its log into the task's, and returns the model's address,
the final metrics and the billable seconds. A retry adopts the running job. Marking the task failed stops it.

From a terminal, where Ctrl-C stops the job:

    airflow tasks test train_once train -t '{"config": "training/digits.yaml"}'
"""

from airflow.sdk import Param, dag

from mlfleet.sagemaker import TrainingJobOperator


@dag(
    schedule=None,
    doc_md=__doc__,
    tags=["mlfleet", "sagemaker"],
    # A number's limits are under allOf, since the trigger form would silently move a value to the nearest limit.
    params={
        "config": Param(
            "training/digits.yaml",
            type="string",
            format="multiline",
            title="Config",
            description="A CreateTrainingJob request: a YAML or JSON file in the include folder, or its text.",
        ),
        "fallback_instance_types": Param(
            None,
            type=["null", "array"],
            items={"type": "string"},
            title="Fallback instance types",
            description="Instance types to try in turn when there is no capacity, one to a line.",
        ),
        "timeout": Param(
            None,
            type=["null", "number"],
            exclusiveMinimum=0,
            title="Timeout",
            description="Seconds after which the job is stopped. Empty leaves that to its StoppingCondition.",
        ),
        "poll_interval": Param(
            5,
            type="number",
            allOf=[{"minimum": 1}],
            title="Poll interval",
            description="Seconds between looks at the job.",
        ),
        "aws_conn_id": Param(
            "aws_default", type="string", title="AWS connection", description="The id of the connection."
        ),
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
