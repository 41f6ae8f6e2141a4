"""
### Prepare, train and evaluate on SageMaker

A processing job splits the digits, a training job learns them, a transform job labels the test set, and a second
processing job scores it. The score is in the `evaluate` task's `OutputFiles`.

Training and inference each hold a ticket, so the bucket needs the pools `<instance type>-training` and
`<instance type>-inference`. Both are checked before anything is billed. Each task's config takes its addresses from
the results of the tasks before it.
"""

from typing import Any

from airflow.sdk import Asset, dag

from mlfleet.pool import AcquireTicketOperator, CheckPoolOperator, ReleaseTicketOperator, UpdateTicketOperator
from mlfleet.runs import CheckRunOperator, param
from mlfleet.sagemaker import ProcessingJobOperator, TrainingJobOperator, TransformJobOperator

BUCKET = "{{ params.bucket }}"
RUN_KEY = "train-and-evaluate/{{ run_id }}"
RUN = f"s3://{BUCKET}/{RUN_KEY}"
ROLE, IMAGE = "{{ params.role }}", "{{ params.image }}"
INSTANCE = {"InstanceType": "{{ params.instance_type }}", "InstanceCount": 1}
POOLS: dict[str, Any] = {"bucket": "{{ params.pool_bucket }}", "instance_type": "{{ params.instance_type }}"}
LOCAL = "/opt/ml/processing"


def processing(script: str, inputs: dict[str, Any], outputs: list[str], *arguments: str) -> dict[str, Any]:
    """Return the config that runs a script of include/digits, with a folder for each input and output."""
    return {
        "ProcessingJobName": f"digits-{script}",
        "RoleArn": ROLE,
        "AppSpecification": {
            "ImageUri": IMAGE,
            "ContainerEntrypoint": ["python3", f"{LOCAL}/code/{script}.py", *arguments],
        },
        "ProcessingInputs": [
            {
                "InputName": name,
                "S3Input": {
                    "S3Uri": uri,
                    "LocalPath": f"{LOCAL}/{name}",
                    "S3DataType": "S3Prefix",
                    "S3InputMode": "File",
                },
            }
            for name, uri in {"code": f"{RUN}/code/{script}.py", **inputs}.items()
        ],
        "ProcessingOutputConfig": {
            "Outputs": [
                {
                    "OutputName": name,
                    "S3Output": {"S3Uri": f"{RUN}/{name}/", "LocalPath": f"{LOCAL}/{name}", "S3UploadMode": "EndOfJob"},
                }
                for name in outputs
            ]
        },
        "ProcessingResources": {"ClusterConfig": {**INSTANCE, "VolumeSizeInGB": 5}},
        "StoppingCondition": {"MaxRuntimeInSeconds": 1800},
        "S3Operations": {
            "S3Upload": [{"Path": f"digits/{script}.py", "Bucket": BUCKET, "Key": f"{RUN_KEY}/code/{script}.py"}]
        },
    }


def training(shards: Any) -> dict[str, Any]:
    return {
        "TrainingJobName": "digits-train",
        "RoleArn": ROLE,
        "AlgorithmSpecification": {"TrainingImage": IMAGE, "TrainingInputMode": "File"},
        "HyperParameters": {
            "sagemaker_program": "train.py",
            "sagemaker_submit_directory": f"{RUN}/code/sourcedir.tar.gz",
            "epochs": "{{ params.epochs }}",
        },
        "InputDataConfig": [
            {"ChannelName": "train", "DataSource": {"S3DataSource": {"S3DataType": "S3Prefix", "S3Uri": shards}}}
        ],
        "OutputDataConfig": {"S3OutputPath": f"{RUN}/models/"},
        "ResourceConfig": {**INSTANCE, "VolumeSizeInGB": 5},
        "StoppingCondition": {"MaxRuntimeInSeconds": 1800},
        "S3Operations": {
            "S3Upload": [{"Path": "digits", "Tar": True, "Bucket": BUCKET, "Key": f"{RUN_KEY}/code/sourcedir.tar.gz"}]
        },
    }


def inference(model_uri: Any) -> dict[str, Any]:
    script = {"SAGEMAKER_PROGRAM": "serve.py", "SAGEMAKER_SUBMIT_DIRECTORY": f"{RUN}/code/sourcedir.tar.gz"}
    return {
        "Model": {
            "ModelName": "digits",
            "ExecutionRoleArn": ROLE,
            "PrimaryContainer": {"Image": IMAGE, "ModelDataUrl": model_uri, "Environment": script},
        },
        "Transform": {
            "TransformJobName": "digits-predict",
            "TransformInput": {
                "DataSource": {"S3DataSource": {"S3DataType": "S3Prefix", "S3Uri": f"{RUN}/images/"}},
                "ContentType": "text/csv",
                "SplitType": "Line",
            },
            "TransformOutput": {"S3OutputPath": f"{RUN}/guesses/", "Accept": "text/csv", "AssembleWith": "Line"},
            "TransformResources": INSTANCE,
        },
    }


@dag(
    schedule=None,
    doc_md=__doc__,
    tags=["mlfleet", "sagemaker"],
    default_args={
        "deferrable": True,
        "poll_interval": "{{ params.poll_interval }}",
        "retries": 1,
        "retry_failed_workload": False,
    },
    params={
        "shards": param("s3://mlfleet-data/digits/", "Shards", "The prefix of the digits' tar shards."),
        "epochs": param(20, "Epochs", "Passes over the training set.", minimum=1),
        "least_accuracy": param(0.9, "Least accuracy", "Below this the run fails.", minimum=0, maximum=1),
        "bucket": param("mlfleet-artifacts", "Bucket", "Takes the run's code, data, model and score."),
        "pool_bucket": param("mlfleet-pool", "Pool bucket", "Holds the ticket pools."),
        "instance_type": param("ml.m5.large", "Instance type", "For every job."),
        "role": param("arn:aws:iam::123456789012:role/mlfleet-training", "Role", "The jobs' IAM role, by ARN or name."),
        "image": param(
            "683313688378.dkr.ecr.us-east-1.amazonaws.com/sagemaker-scikit-learn:1.4-2-cpu-py3",
            "Image",
            "A framework image with NumPy.",
        ),
        "poll_interval": param(5, "Poll interval", "Seconds between looks at a job.", type="number", minimum=1),
    },
)
def train_and_evaluate() -> None:
    prepare = ProcessingJobOperator(
        task_id="prepare",
        config=processing("prepare", {"shards": "{{ params.shards }}"}, ["train", "images", "labels"]),
    )
    prepared: Any = prepare.output
    [CheckPoolOperator(task_id=f"{use}_pool", job_type=use, **POOLS) for use in ("training", "inference")] >> prepare

    training_ticket = AcquireTicketOperator(task_id="training_ticket", job_type="training", **POOLS)
    for_training: Any = training_ticket.output
    train = TrainingJobOperator(
        task_id="train",
        config=training(prepared["output_uri"]),
        ticket=for_training,
        outlets=[Asset("digits_model")],
    )
    trained: Any = train.output
    release_training = ReleaseTicketOperator(task_id="release_training", ticket=for_training)
    # With the second argument, a release adds no check of its own. The last task of this DAG checks both.
    release_training.as_teardown(setups=training_ticket, on_failure_fail_dagrun=False)
    prepare >> training_ticket >> train >> release_training

    # A job moves its ticket on by itself. The two updates are what any other kind of task needs around it.
    inference_ticket = AcquireTicketOperator(task_id="inference_ticket", job_type="inference", **POOLS)
    for_inference: Any = inference_ticket.output
    running = UpdateTicketOperator(task_id="mark_running", ticket=for_inference, status="running")
    predict = TransformJobOperator(task_id="predict", config=inference(trained["model_uri"]), ticket=for_inference)
    completed = UpdateTicketOperator(task_id="mark_completed", ticket=for_inference, status="completed")
    release_inference = ReleaseTicketOperator(task_id="release_inference", ticket=for_inference)
    release_inference.as_teardown(setups=inference_ticket, on_failure_fail_dagrun=False)
    train >> inference_ticket >> running >> predict >> completed >> release_inference

    predicted: Any = predict.output
    compared = {"guesses": predicted["output_uri"], "labels": f"{RUN}/labels/"}
    evaluate = ProcessingJobOperator(
        task_id="evaluate",
        config=processing("evaluate", compared, ["score"], "{{ params.least_accuracy }}"),
        output_files_to_xcom=[{"result_name": "score", "output_name": "score", "file_name": "score.json"}],
    )
    completed >> evaluate

    # Without this, a run that is marked failed would end green once its tickets have been released.
    [evaluate, release_training, release_inference] >> CheckRunOperator(task_id="check")


train_and_evaluate()
