"""Receive what ``mlfleet test --upload`` sends, and load its matrix within what Airflow's own matrix allows."""

from __future__ import annotations

import base64
import tempfile
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from mlfleet.core import sealing
from mlfleet.core.airflow import runtime, settings
from mlfleet.core.clients.retry import patiently
from mlfleet.core.errors import TryAgain, WrongRequest
from mlfleet.core.identity import Owner
from mlfleet.core.inputs.arguments import whole_number
from mlfleet.testjobs.matrix import checkout
from mlfleet.testjobs.matrix.model import Matrix, load_matrix
from mlfleet.testjobs.matrix.uploaded import confined

_MAX_PARTS = checkout.MAX_UPLOAD_BYTES // checkout.PART_BYTES
#: The parts are posted once the run exists, so the plan may start before they have come.
_PART_SECONDS = 120


@dataclass(frozen=True)
class Upload:
    """An unpacked upload."""

    include: Path
    #: The matrix's path from either include folder.
    name: str

    def load(self, variables: Mapping[str, Any] | None) -> tuple[Matrix, str]:
        """Stands in for ``load_matrix``. Variables can change any field, so each set of them is checked."""
        uploaded, origin = load_matrix(checkout.matrix_in(self.include, self.name), variables)
        declared = _own_matrix(self.name, None).variables
        own = _own_matrix(self.name, {name: each for name, each in (variables or {}).items() if name in declared})
        return confined(uploaded, own, origin), origin


@asynccontextmanager
async def received(run: Owner, name: object, parts: object) -> AsyncIterator[Upload]:
    """Unpack a run's upload into a folder that lasts for the block. Refusals name files as the checkout does."""
    _own_matrix(str(name), None)
    count = whole_number("upload", parts, 1, _MAX_PARTS)
    archive = b"".join([await _part(run, number) for number in range(count)])
    with tempfile.TemporaryDirectory(prefix="mlfleet-upload-") as folder:
        project = Path(folder)
        try:
            yield Upload(checkout.unpack(archive, project), str(name))
        except WrongRequest as error:
            said = str(error).replace(f"{project}/", "the uploaded ").replace(str(project), "the upload")
            raise WrongRequest(said) from None


def _own_matrix(name: str, variables: Mapping[str, Any] | None) -> Matrix:
    # A file, since a matrix that is given as text in a run's conf could allow itself anything.
    matrix, origin = load_matrix(checkout.matrix_in(settings.include_folder(), name), variables)
    if not matrix.uploads:
        raise WrongRequest(
            f"{origin}: uploads: this matrix takes none; to allow them, say uploads: true on Airflow's side"
        )
    return matrix


async def _part(run: Owner, number: int) -> bytes:
    async def read() -> Any:
        if part := await runtime.posted(
            run.but(task_id=checkout.HOLDING_TASK, map_index=-1), checkout.part_key(number)
        ):
            return part
        raise TryAgain(f"Part {number + 1} of the upload has not come")

    try:
        sealed = await patiently(read, _PART_SECONDS)
        part = base64.b64decode(sealing.unseal(sealed, settings.fernet_key(), checkout.SEALED_FOR), validate=True)
    except TryAgain as error:
        raise WrongRequest(f"upload: {error}, or went when the run ended; run mlfleet test --upload again") from None
    except (TypeError, ValueError):
        raise WrongRequest(f"upload: part {number + 1} is damaged; run mlfleet test --upload again") from None
    if len(part) > checkout.PART_BYTES:
        raise WrongRequest(f"upload: part {number + 1} is over the limit of {checkout.PART_BYTES >> 10} KiB")
    return part
