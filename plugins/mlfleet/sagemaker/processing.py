"""What only a processing job has: output files that go into its result."""

from __future__ import annotations

import json
from typing import Any, ClassVar

from pydantic import PrivateAttr

from mlfleet.core.aws.account import AwsRefusal
from mlfleet.core.aws.s3 import S3Address
from mlfleet.core.inputs.config import UserModel
from mlfleet.core.jobs.goal import JobState
from mlfleet.sagemaker.api import PROCESSING
from mlfleet.sagemaker.goal import SageMakerGoal, Seen
from mlfleet.sagemaker.model import SageMakerJob, plain

_MAX_FILE_BYTES = 1 << 20


class OutputFile(UserModel):
    result_name: str
    output_name: str
    file_name: str


class ProcessingGoal(SageMakerGoal):
    api: ClassVar = PROCESSING
    noun: ClassVar = PROCESSING.noun

    output_files: tuple[OutputFile, ...] = ()

    _contents: dict[str, Any] = PrivateAttr(default_factory=dict)

    async def observe(self) -> Seen:
        seen = await super().observe()
        if seen.job and seen.state is JobState.SUCCEEDED and not self.memory.inherited:
            folders = seen.job.report()["outputs"]
            for file in self.output_files:
                uri = f"{folders.get(file.output_name, '').rstrip('/')}/{file.file_name}"
                self._contents[file.result_name] = await self._read(uri)
        return seen

    def _result(self, job: SageMakerJob) -> dict[str, Any]:
        return super()._result(job) | ({"OutputFiles": self._contents} if self.output_files else {})

    async def _read(self, uri: str) -> Any:
        """Return a JSON file's value or, as the Amazon provider does, why there is none under ``_error``."""
        bucket, key = S3Address.parse(uri)
        query = {"Bucket": bucket, "Key": key, "Range": f"bytes=0-{_MAX_FILE_BYTES}"}
        try:
            body = (await self.place.call("s3", "GetObject", query))["Body"]
            return plain(json.loads(body)) if len(body) <= _MAX_FILE_BYTES else {"_error": f"{uri} is over 1 MiB"}
        except AwsRefusal as refusal:
            return {"_error": f"File not found: {uri}" if refusal.code == "NoSuchKey" else f"Failed to read from {uri}"}
        except (ValueError, RecursionError):
            return {"_error": f"Invalid JSON at {uri}"}
