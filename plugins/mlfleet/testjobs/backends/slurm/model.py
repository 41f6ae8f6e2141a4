"""A test's request on Slurm, and what lies where in its job's folder."""

from __future__ import annotations

from typing import Literal

from pydantic import BaseModel

from mlfleet.slurm.jobs.request import Options

CODE = "code"
DATA = "input/data"
#: Has a folder for each node, by its number, with ``model`` and ``output/data``. A requeue empties it.
HOSTS = "hosts"
#: Has a log and a record for each process, by its rank.
LOGS = "logs"
#: The nodes' models together, once another test needs them.
MODEL = "model"
HOST_SCRIPT = "host.sh"
RUNNER_SETTINGS = "runner.json"
#: The values of the test's ``secrets``, for as long as the job has not ended.
SECRETS = "secrets.json"


class SlurmTest(BaseModel):
    conn_id: str = "slurm_default"
    name: str = ""
    #: The address of the script's packed folder, and the script's name in it.
    code: str = ""
    program: str = ""
    #: The test's own folder in S3. It tells the requests of two runs apart.
    folder: str = ""
    options: Options = {}
    #: Empty to run on the nodes themselves.
    image: str = ""
    distribution: Literal["torchrun", "mpi"] | None = None
    silence_timeout: int | None = None
    #: As SageMaker takes them: text, which is JSON for anything but a string.
    hyperparameters: dict[str, str] = {}
    environment: dict[str, str] = {}
    #: Each is an s3:// address, or a path on the cluster.
    channels: dict[str, str] = {}
    unpacks_model: bool = False

    @property
    def nodes(self) -> int:
        return int(self.options.get("nodes", 1))
