"""What the benchmarks of waiting share: a request, and a SageMaker that notes when it last told of each job."""

import itertools
import json
import time
from collections import defaultdict

from mlfleet.sandbox.aws import ACCOUNT
from mlfleet.sandbox.sagemaker import SageMakerStandIn

STATUS_CALLS = ("sagemaker.DescribeTrainingJob", "sagemaker.ListTrainingJobs")
CONFIG = {
    "TrainingJobName": "bench",
    "AlgorithmSpecification": {"TrainingImage": "example.invalid/trainer:1", "TrainingInputMode": "File"},
    "RoleArn": f"arn:aws:iam::{ACCOUNT}:role/training",
    "HyperParameters": {f"parameter_{number}": str(number) for number in range(10)},
    "OutputDataConfig": {"S3OutputPath": "s3://models/"},
    "ResourceConfig": {"InstanceType": "ml.m5.large", "InstanceCount": 1, "VolumeSizeInGB": 10},
    "StoppingCondition": {"MaxRuntimeInSeconds": 86400},
}


class WatchedSageMaker(SageMakerStandIn):
    def __init__(self, aws):
        super().__init__(aws)
        self.told_at = defaultdict(list)

    def handle(self, request):
        response = super().handle(request)
        reply = json.loads(response.body)
        for job in reply.get("TrainingJobSummaries", [reply]):
            if "TrainingJobStatus" in job:
                self.told_at[job["TrainingJobName"]].append(time.monotonic())
        return response

    def status_calls(self, since, until):
        return [call for call in self.faults.calls if call.operation in STATUS_CALLS and since <= call.at < until]

    def longest_silence(self, name, since, until):
        times = [since, *(at for at in self.told_at[name] if since < at < until), until]
        return max(later - earlier for earlier, later in itertools.pairwise(times))
