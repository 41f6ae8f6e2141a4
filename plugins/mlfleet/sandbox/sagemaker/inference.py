"""Lay a model out as its container finds it, for a transform job or an endpoint."""

from __future__ import annotations

import io
import sys
import tarfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from botocore.exceptions import ClientError

from mlfleet.sandbox.sagemaker import transfers
from mlfleet.sandbox.sagemaker.transfers import JobFailed

MODEL_SERVER = (sys.executable, str(Path(__file__).with_name("container") / "model_server.py"))

_DEFAULT_PROGRAM = "inference.py"


def install(s3: Any, model: Mapping[str, Any], root: Path, overrides: Mapping[str, str]) -> dict[str, str]:
    """Put the model in ``root``/model and its script in ``root``/model/code. Return the container's variables."""
    container = model.get("PrimaryContainer") or model.get("Containers", [{}])[0]
    variables = {**container.get("Environment", {}), **overrides}
    source = container.get("ModelDataSource", {}).get("S3DataSource", {})
    if source.get("CompressionType") == "None":
        transfers.download(s3, source["S3Uri"], [root / "model"])
    else:
        _unpack(s3, container.get("ModelDataUrl") or source.get("S3Uri"), root / "model")
    code = variables.get("SAGEMAKER_SUBMIT_DIRECTORY", "")
    _unpack(s3, code if code.startswith("s3://") else None, root / "model/code")
    if "SAGEMAKER_PROGRAM" not in variables and not (root / "model/code" / _DEFAULT_PROGRAM).is_file():
        raise JobFailed("ClientError: The sandbox runs no images; set SAGEMAKER_PROGRAM in the model's Environment")
    return {"SAGEMAKER_PROGRAM": _DEFAULT_PROGRAM} | variables


def _unpack(s3: Any, uri: str | None, folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    if uri:
        bucket, key = transfers.split(uri)
        try:
            data = s3.get_object(Bucket=bucket, Key=key)["Body"].read()
            with tarfile.open(fileobj=io.BytesIO(data), mode="r:gz") as tar:
                tar.extractall(folder, filter="data")
        except (ClientError, tarfile.TarError) as error:
            raise JobFailed(f"ClientError: Failed to download model data from {uri}: {error}") from None
