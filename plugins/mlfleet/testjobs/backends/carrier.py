"""A training job that gets its secrets through an input channel, since Describe would show them in its request.

The object in S3 is encrypted, and its key is in the request. So neither a reader of the bucket, such as another
test's job, nor a caller of Describe has the values. Once the object has been deleted, nobody has.
"""

from __future__ import annotations

import json
import os
from typing import Any

from pydantic import Field, PrivateAttr

from mlfleet.core.identity import fingerprint
from mlfleet.core.reconcile.steps import Wait
from mlfleet.sagemaker.request import s3_channel
from mlfleet.sagemaker.state import SageMakerMemory
from mlfleet.sagemaker.training import TrainingGoal
from mlfleet.testjobs import named_secrets, s3
from mlfleet.testjobs.runner.mlfleet_runner import SETTINGS, scrambled

CHANNEL = "mlfleet_secrets"


class TrainingWithSecretsGoal(TrainingGoal):
    #: The key of each secret's Airflow Variable, by its name in the script's environment.
    secrets: dict[str, str] = Field(default_factory=dict)
    #: The run's folder for such objects.
    secrets_folder: str = ""

    #: The address and the key of the object that this process has written.
    _written: tuple[str, str] | None = PrivateAttr(default=None)

    def fresh_memory(self, generation: int) -> SageMakerMemory:
        memory = super().fresh_memory(generation)
        own = s3.join(self.secrets_folder, memory.name, "") if self.secrets else ""
        return memory.but(carrier=self.memory.carrier or own)  # A fallback keeps the folder.

    async def start(self) -> Wait | None:
        if self.secrets and not self._written:
            # Each key has an object of its own: another process's Create may have landed, with its reply lost.
            key, content = os.urandom(32).hex(), json.dumps(await named_secrets.values(self.secrets)).encode()
            uri = self.memory.carrier + fingerprint(key)
            await s3.put(self.place, uri, scrambled(content, key), "application/octet-stream")
            self._written = uri, key
        return await super().start()

    async def clean_up(self) -> None:
        if self.memory.carrier:
            self._written = None
            await s3.remove_for_good(self.place, self.memory.carrier)

    def _request(self) -> dict[str, Any]:
        request = super()._request()
        if self._written:
            (uri, key), arguments = self._written, request["HyperParameters"]
            path = f"$SM_CHANNEL_{CHANNEL.upper()}/{uri.rpartition('/')[2]}"
            arguments[SETTINGS] = json.dumps(json.loads(arguments[SETTINGS]) | {"secrets": path, "secrets_key": key})
            channel = s3_channel(CHANNEL, uri) | {"InputMode": "File"}
            request["InputDataConfig"] = [*request.get("InputDataConfig", ()), channel]
        return request
