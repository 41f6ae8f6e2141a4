"""Run processing and transform jobs as one local process for each instance. Their images are not used."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from mlfleet.sandbox.sagemaker import inference, transfers
from mlfleet.sandbox.sagemaker.jobs import Job, instances
from mlfleet.sandbox.sagemaker.run import Program, Run, within_limit
from mlfleet.sandbox.sagemaker.transfers import JobFailed

_ROOT = "/opt/ml"
_SEE_LOGS = "AlgorithmError: See job logs for more information"


class ProcessingRun(Run):
    """A host's folder takes the place of /opt/ml in the command, the environment and downloaded scripts."""

    def _work(self, folder: Path) -> str:
        request, s3, roots = self._job.request, self._aws.client("s3"), _roots(self._job, folder)
        if not request["AppSpecification"].get("ContainerEntrypoint"):
            raise JobFailed("ClientError: The sandbox runs no images; set AppSpecification.ContainerEntrypoint")
        for each in request.get("ProcessingInputs", []):
            source = each.get("S3Input", {})
            if source.get("S3DataType") != "S3Prefix":
                raise JobFailed("ClientError: The sandbox reads only S3Prefix inputs")
            sharded = source.get("S3DataDistributionType") == "ShardedByS3Key"
            transfers.download(s3, source["S3Uri"], _folders(source, roots), sharded=sharded)
        outputs = request.get("ProcessingOutputConfig", {}).get("Outputs", [])
        targets = [(out["S3Uri"], _folders(out, roots)) for each in outputs if (out := each.get("S3Output"))]
        ending, failed = self._execute([self._program(root, roots) for root in roots], folder)
        if failed:
            raise JobFailed(_SEE_LOGS)
        for uri, folders in targets:
            transfers.upload(s3, folders, uri.rstrip("/"), packed=False)
        return ending

    def _program(self, root: Path, roots: Sequence[Path]) -> Program:
        request, app = self._job.request, self._job.request["AppSpecification"]
        for script in (*root.rglob("*.py"), *root.rglob("*.sh")):
            script.write_bytes(script.read_bytes().replace(_ROOT.encode(), bytes(root)))
        (root / "config").mkdir()
        hosts = {"current_host": root.name, "hosts": [each.name for each in roots]}
        (root / "config/resourceconfig.json").write_text(json.dumps(hosts))
        (root / "config/processingjobconfig.json").write_text(json.dumps(self._job.description()))
        command = [*app["ContainerEntrypoint"], *app.get("ContainerArguments", [])]
        variables = {name: text.replace(_ROOT, str(root)) for name, text in request.get("Environment", {}).items()}
        command = [word.replace(_ROOT, str(root)) for word in command]
        return Program(command, variables | self._aws.environment(), root, root.name)


class TransformRun(Run):
    """The model's ``SAGEMAKER_PROGRAM`` is called as the inference toolkit calls it, with no HTTP between."""

    def _work(self, folder: Path) -> str:
        request, s3, roots = self._job.request, self._aws.client("s3"), _roots(self._job, folder)
        source = request["TransformInput"]["DataSource"]["S3DataSource"]
        for root in roots:
            variables = inference.install(s3, self._model, root, request.get("Environment", {}))
        if source["S3DataType"] != "S3Prefix" or request.get("DataProcessing"):
            raise JobFailed("ClientError: The sandbox reads only S3Prefix inputs, and has no DataProcessing")
        transfers.download(s3, source["S3Uri"], [root / "input" for root in roots], sharded=True)
        command = [*inference.MODEL_SERVER, json.dumps(request)]
        variables |= self._aws.environment()
        ending, failed = self._execute([Program(command, variables, root, root.name) for root in roots], folder)
        # The inputs that were finished are uploaded even if another failed.
        uri = request["TransformOutput"]["S3OutputPath"].rstrip("/")
        transfers.upload(s3, [root / "output" for root in roots], uri, packed=False)
        if failed:
            raise JobFailed(_SEE_LOGS)
        return ending


def _roots(job: Job, folder: Path) -> list[Path]:
    roots = [folder / f"algo-{number}" for number in within_limit(range(1, sum(instances(job.request).values()) + 1))]
    for root in roots:
        root.mkdir()
    return roots


def _folders(channel: Mapping[str, Any], roots: Sequence[Path]) -> list[Path]:
    """Make an input's or output's folder on each host."""
    path = Path(channel.get("LocalPath", ""))
    if not path.is_relative_to(f"{_ROOT}/processing") or ".." in path.parts:
        raise JobFailed(f"ClientError: LocalPath must begin with {_ROOT}/processing/, and {path} does not")
    folders = [root / path.relative_to(_ROOT) for root in roots]
    for folder in folders:
        folder.mkdir(parents=True, exist_ok=True)
    return folders
