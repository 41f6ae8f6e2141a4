"""What the job rules assume of SageMaker, checked with one small training job."""

from __future__ import annotations

import json
import re
import tempfile
from datetime import timedelta
from pathlib import Path
from typing import Any, ClassVar

from mlfleet.core.aws.account import DEFAULT_CONN_ID, Aws
from mlfleet.core.aws.cloudwatch import LogGroup
from mlfleet.core.aws.s3 import S3Address
from mlfleet.core.errors import WorkFailed, WrongRequest
from mlfleet.core.inputs.archive import pack_source
from mlfleet.core.registry.conformance import ConformanceSuite, Verification, refusal_of
from mlfleet.core.registry.systems import LoadedFiles
from mlfleet.sagemaker import hook
from mlfleet.sagemaker.api import TRAINING
from mlfleet.sagemaker.hook import NameTaken, StopReply
from mlfleet.sagemaker.inventory import TRAINING_JOBS
from mlfleet.sagemaker.model import ENDED_STATUSES, SageMakerJob
from mlfleet.sagemaker.permissions import job_files
from mlfleet.sagemaker.request import S3Operations
from mlfleet.sagemaker.staging import stage
from mlfleet.sagemaker.system import Region

_INSTANCE_TYPE = "ml.m5.large"
_SCRIPT = 'import time\nprint("mlfleet\\tverify\\rline", flush=True)\ntime.sleep(1800)\n'


class SageMakerSuite(ConformanceSuite):
    conn_id: ClassVar = DEFAULT_CONN_ID
    _aws = Aws()

    async def prepare(self, loaded: LoadedFiles) -> str:
        requests = [job.request for api, job in job_files(loaded) if api is TRAINING]
        scripted = [each for each in requests if "sagemaker_program" in each.get("HyperParameters", {})]
        if not scripted:
            raise WrongRequest(
                "It takes a role, an image and an output path from a file under training/ whose hyperparameters "
                "have a sagemaker_program; write one"
            )
        self._sample = scripted[0]
        await Region().check()
        await hook.describe(self._aws, "mlfleet-verify")
        return (
            f"one training job on one {_INSTANCE_TYPE} for about five minutes, and its script in "
            f"{self._sample['OutputDataConfig']['S3OutputPath']}, for a few cents. The job's record and log stay"
        )

    async def run(self, run: Verification) -> None:
        aws, name = self._aws, f"mlfleet-verify-{run.token}"
        self._name = name
        run.expect("A job that does not exist reads as absent", await hook.describe(aws, name) is None)
        request, tags = await self._request(run), run.owner_tags.to_tags()
        run.undo(f"the training job {name}", lambda: hook.stop(aws, name))
        await hook.create(aws, TRAINING.kind, request, tags)
        job = await run.until("the job to show", lambda: hook.describe(aws, name))
        taken = await refusal_of(hook.create(aws, TRAINING.kind, request, tags), NameTaken)
        run.expect("A second job of the same name is refused", taken)
        owner_tags = await hook.owner_tags(aws, job)
        run.expect(
            "A job's owner tags are read back, so it can be adopted",
            owner_tags and owner_tags.owner == run.owner_tags.owner,
        )
        await self._check_finding(run, job)
        await self._check_log(run)
        run.expect("A stop is accepted", await hook.stop(aws, name) is StopReply.ACCEPTED)
        job = await run.until("the job to stop", self._ended)
        run.expect("A stopped job ends as Stopped", job.status == "Stopped", job.status)
        run.expect(
            "A second stop is told that the job has ended", await hook.stop(aws, name) is StopReply.ALREADY_ENDING
        )
        await run.expect_soon("Search's status filter drops a job that has ended", lambda: self._is_searched(False))

    async def _check_finding(self, run: Verification, job: SageMakerJob) -> None:
        async def is_listed() -> bool:
            margin = timedelta(seconds=2)
            times = {"CreationTimeAfter": job.created_at - margin, "CreationTimeBefore": job.created_at + margin}
            return job.name in [
                each.name async for page in hook.pages(self._aws, TRAINING.kind, **times) for each in page
            ]

        await run.expect_soon("A listing by creation time has the job", is_listed)
        await run.expect_soon("Search finds the job by its tags", lambda: self._is_searched(True))

    async def _check_log(self, run: Verification) -> None:
        async def printed() -> tuple[str, str] | None:
            if job := await self._ended():
                raise WorkFailed(
                    f"The job ended as {job.status} before it printed: {job.description.get('FailureReason')}"
                )
            group = LogGroup(self._aws, TRAINING.log_group)
            for stream in await group.streams(f"{self._name}/"):
                if line := re.search(r"^mlfleet.{1,4}verify.*", await group.tail(stream), re.MULTILINE):
                    return stream, line[0]
            return None

        stream, line = await run.until("the job's first line", printed)
        run.expect("A log stream is named <job>/algo-1-<time>", re.fullmatch(rf"{self._name}/algo-1-\d+", stream))
        run.expect("The log has a tab as #011 and a return as #015", line == "mlfleet#011verify#015line", line)

    async def _request(self, run: Verification) -> dict[str, Any]:
        sample = self._sample
        code = S3Address.parse(f"{sample['OutputDataConfig']['S3OutputPath'].rstrip('/')}/{self._name}.tar.gz")
        where = {"Bucket": code.bucket, "Key": code.key}
        role = await stage(self._aws, sample, TRAINING.role, (), S3Operations(), "training", run.owner_tags.owner)
        run.undo(str(code), lambda: self._aws.call("s3", "DeleteObject", where))
        await self._aws.call("s3", "PutObject", where | {"Body": _archive()})
        script = {"sagemaker_program": "verify.py", "sagemaker_submit_directory": str(code)}
        return {key: sample[key] for key in ("OutputDataConfig", "VpcConfig") if key in sample} | {
            "TrainingJobName": self._name,
            "RoleArn": role,
            "AlgorithmSpecification": {
                "TrainingImage": sample["AlgorithmSpecification"].get("TrainingImage"),
                "TrainingInputMode": "File",
            },
            "HyperParameters": {key: json.dumps(value) for key, value in script.items()},
            "ResourceConfig": {"InstanceType": _INSTANCE_TYPE, "InstanceCount": 1, "VolumeSizeInGB": 1},
            "StoppingCondition": {"MaxRuntimeInSeconds": 1800},
        }

    async def _ended(self) -> SageMakerJob | None:
        job = await hook.describe(self._aws, self._name)
        return job if job and job.status in ENDED_STATUSES else None

    async def _is_searched(self, wanted: bool) -> bool:
        return (self._name in [each.ref.name for each in await TRAINING_JOBS.live_jobs(Region())]) is wanted


def _archive() -> bytes:
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "verify.py").write_text(_SCRIPT)
        return pack_source(Path(folder))
