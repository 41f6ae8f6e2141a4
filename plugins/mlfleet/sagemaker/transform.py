"""What only a transform job has: a model, which the config may ask to have made for as long as it runs."""

from __future__ import annotations

import json
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, ClassVar

from pydantic import PrivateAttr

from mlfleet.core.aws.account import AwsRefusal
from mlfleet.core.identity import fingerprint
from mlfleet.core.jobs.goal import JobState
from mlfleet.sagemaker import hook, transform_models
from mlfleet.sagemaker.api import TRANSFORM
from mlfleet.sagemaker.goal import SageMakerGoal, Seen
from mlfleet.sagemaker.model import SageMakerJob, redacted
from mlfleet.sagemaker.request import job_name
from mlfleet.sagemaker.resource import Kind


class TransformGoal(SageMakerGoal):
    api: ClassVar = TRANSFORM
    noun: ClassVar = TRANSFORM.noun

    _described_model: Mapping[str, Any] = PrivateAttr(default_factory=dict)

    async def observe(self) -> Seen:
        seen = await super().observe()
        if seen.job and (seen.state is JobState.SUCCEEDED or self.detached):
            name, model = seen.job.description["ModelName"], None
            with suppress(AwsRefusal):
                model = await hook.read(self.place, Kind.MODEL, name)
            self._described_model = model.description if model else {"ModelName": name}
        return seen

    async def _prepare(self) -> None:
        if model := self._model():
            role = {"ExecutionRoleArn": self.memory.role_arn} if self.memory.role_arn else {}
            await transform_models.create(self.place, model | role, self.terms.owner)

    async def clean_up(self) -> None:
        if (model := self._model()) and (self._withdrawn or not self.detached):
            await transform_models.delete(self.place, model["ModelName"], self.terms.owner)

    async def finish_side_work(self) -> None:
        await super().finish_side_work()
        if model := self._model():
            await transform_models.delete_old(self.place, model["ModelName"], self.terms.owner)

    def _request(self) -> dict[str, Any]:
        request = super()._request()
        return request | {"ModelName": self._model()["ModelName"]} if request.pop("Model", None) else request

    def _model(self) -> dict[str, Any]:
        """The name ends in a hash of the definition. A model cannot be changed, so one of that name can be reused."""
        if not (model := json.loads(self.request).get("Model")):
            return {}
        return dict(model, ModelName=job_name(model.get("ModelName", ""), self.terms.owner, fingerprint(model, 8)))

    def _result(self, job: SageMakerJob) -> dict[str, Any]:
        return super()._result(job) | {"Model": redacted(self._described_model)}
