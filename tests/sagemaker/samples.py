from mlfleet.sandbox.processes import wait_until

ROLE = "arn:aws:iam::123456789012:role/training"
CREATE, DESCRIBE, STOP, LIST = (
    f"sagemaker.{name}" for name in ("CreateTrainingJob", "DescribeTrainingJob", "StopTrainingJob", "ListTrainingJobs")
)
TAGS = "sagemaker.ListTags"


def config(**changes):
    return {
        "TrainingJobName": "resnet",
        "AlgorithmSpecification": {"TrainingImage": "image", "TrainingInputMode": "File"},
        "RoleArn": ROLE,
        "OutputDataConfig": {"S3OutputPath": "s3://artifacts/models"},
        "ResourceConfig": {"InstanceType": "ml.m5.large", "InstanceCount": 2, "VolumeSizeInGB": 1},
        "StoppingCondition": {"MaxRuntimeInSeconds": 3600},
    } | changes


def channel(uri, name="train"):
    return {"ChannelName": name, "DataSource": {"S3DataSource": {"S3DataType": "S3Prefix", "S3Uri": uri}}}


def shows(task, text):
    """Wait until the task's status holds the text."""
    seen = wait_until(lambda: text in task.xcom.get("status", "") or task.error, f"the status {text!r}")
    assert seen is True, seen


def details(task):
    return task.xcom["outcome"]["details"]


def writes(sagemaker):
    return [call.operation for call in sagemaker.faults.calls if call.operation in (CREATE, STOP)]
