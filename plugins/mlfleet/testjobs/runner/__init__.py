"""The runner: one file that goes with a test's code, starts each rank's script, and leaves a record of it.

On SageMaker the toolkit starts it, and its settings are a hyperparameter. Elsewhere, in the script's folder:

    sh mlfleet_runner.sh --mlfleet-settings settings.json

It learns its rank from torchrun or MPI, or else from the variables ``SM_HOSTS`` and ``SM_CURRENT_HOST``.
"""

from __future__ import annotations

import gzip
import json
import shlex
import tarfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel

from mlfleet.testjobs.runner.mlfleet_runner import SETTINGS, SHIELDED, arguments

PROGRAM = Path(__file__).with_name("mlfleet_runner.py")
#: Finds a Python for the program, or says that there is none.
STARTER = PROGRAM.with_suffix(".sh")
SETTINGS_OPTION = "--mlfleet-settings"


class Settings(BaseModel):
    #: From the folder in which the runner is started.
    script: str
    #: The runner refuses to start the script unless this launcher started the runner.
    distribution: Literal["torchrun", "mpi"] | None = None
    silence_timeout: float | None = None
    #: A model.tar.gz in the channel ``model`` is unpacked there first.
    unpacks_model: bool = False
    #: Decoded. They become arguments and ``SM_HP_*``. On SageMaker the runner takes them from the toolkit.
    hyperparameters: dict[str, Any] = {}
    #: More variables for the script.
    variables: dict[str, str] = {}
    #: The path of a JSON file of yet more, whose values are starred out of the script's output.
    secrets: str | None = None
    #: An empty folder that all ranks share, for ``<rank>.log`` and ``<rank>.json``. With none, records go to the log.
    folder: str | None = None

    def document(self) -> str:
        return json.dumps(self.model_dump(exclude_defaults=True))


def decoded(hyperparameters: Mapping[str, str]) -> dict[str, Any]:
    """Return hyperparameters as the toolkit reads them: as JSON if they are, and else as text."""

    def decode(text: str) -> Any:
        try:
            return json.loads(text)
        except ValueError:
            return text

    return {name: decode(text) for name, text in hyperparameters.items()}


def toolkit_hyperparameters(settings: Settings, given: Mapping[str, str]) -> dict[str, str]:
    """Return the hyperparameters that make SageMaker's toolkit start the runner, with those that the test gave."""

    def name_for(name: str, value: Any) -> str:
        # Before 5.1.4 the toolkit joins arguments into a shell line, where an & hides the exit status.
        plain = name.startswith("sagemaker_") or all(shlex.quote(part) == part for part in arguments({name: value}))
        return name if plain else SHIELDED + name

    # The toolkit installs requirements.txt only for a program that ends in .py.
    program = PROGRAM if settings.script.endswith(".py") else STARTER
    own = {"sagemaker_program": json.dumps(program.name), SETTINGS: settings.document()}
    return {name_for(name, value): given[name] for name, value in decoded(given).items()} | own


def with_runner(archive: bytes) -> bytes:
    """Return a ``.tar.gz`` with the runner's two files added at its top."""
    entries = b""
    for path in (PROGRAM, STARTER):
        content, header = path.read_bytes(), tarfile.TarInfo(path.name)
        header.size, header.mode = len(content), 0o755
        entries += header.tobuf() + content + bytes(-len(content) % tarfile.BLOCKSIZE)
    # A gzip file may have several parts, and a tar file is its entries in a row. So nothing is packed twice.
    return gzip.compress(entries, mtime=0) + archive
