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


def processing(**changes):
    output = {"S3Uri": "s3://artifacts/prepared", "LocalPath": "/opt/ml/processing/out", "S3UploadMode": "EndOfJob"}
    return {
        "ProcessingJobName": "prepare",
        "RoleArn": ROLE,
        "AppSpecification": {"ImageUri": "image"},
        "ProcessingOutputConfig": {"Outputs": [{"OutputName": "data", "S3Output": output}]},
        "ProcessingResources": {
            "ClusterConfig": {"InstanceType": "ml.m5.large", "InstanceCount": 2, "VolumeSizeInGB": 1}
        },
    } | changes


def transform(model=None, **changes):
    job = {
        "TransformJobName": "predict",
        "ModelName": "resnet",
        "TransformInput": {"DataSource": {"S3DataSource": {"S3DataType": "S3Prefix", "S3Uri": "https://data/images"}}},
        "TransformOutput": {"S3OutputPath": "s3://artifacts/guesses"},
        "TransformResources": {"InstanceType": "ml.m5.large", "InstanceCount": 2},
    }
    made = {"ModelName": "resnet", "ExecutionRoleArn": ROLE, "PrimaryContainer": {"Image": "image"}}
    return {"Model": made | (model or {}), "Transform": job | changes}


def endpoint(variant=None, **container):
    model = {"ModelName": "net", "ExecutionRoleArn": ROLE, "PrimaryContainer": {"Image": "image", **container}}
    usual = {"VariantName": "all", "ModelName": "net", "InstanceType": "ml.m5.large", "InitialInstanceCount": "2"}
    return {
        "Model": model,
        "EndpointConfig": {"EndpointConfigName": "net-config", "ProductionVariants": [usual | (variant or {})]},
        "Endpoint": {"EndpointName": "Resnet", "EndpointConfigName": "net-config"},
    }


def host(aws, name="e", instances=1, **container):
    """Make a model, a config and an endpoint as anyone might, with no tags."""
    client = aws.client("sagemaker")
    client.create_model(ModelName=name, ExecutionRoleArn=ROLE, PrimaryContainer={"Image": "image", **container})
    variant = {"VariantName": "all", "ModelName": name, "InstanceType": "ml.m5.large"}
    client.create_endpoint_config(
        EndpointConfigName=name, ProductionVariants=[variant | {"InitialInstanceCount": instances}]
    )
    client.create_endpoint(EndpointName=name, EndpointConfigName=name)
    return client
