"""What a matrix's runs need of Airflow's AWS identity, on each backend."""

from __future__ import annotations

from collections.abc import Iterator

from mlfleet.core.aws.account import Aws
from mlfleet.core.registry.permissions import Grant, bucket_arn, objects_arn, use_key
from mlfleet.core.registry.systems import LoadedFiles
from mlfleet.sagemaker.api import TRAINING, find
from mlfleet.sagemaker.permissions import endpoint_grants, job_grants
from mlfleet.sagemaker.request import load_config
from mlfleet.testjobs import s3
from mlfleet.testjobs.backends import SECRETS_FOLDER, JobFiles, backend_for
from mlfleet.testjobs.images import ecr
from mlfleet.testjobs.images.reference import Reference
from mlfleet.testjobs.matrix.model import Cell, Matrix

_ARTIFACTS = "Keep code, reports and history"
_OLD_DATA = "Delete old runs' resharded data"
#: A run's folder ends in one, and its shards' folder is one.
_DIGEST = "?" * 8


def grants(loaded: LoadedFiles) -> Iterator[Grant]:
    for matrix in (model for model in loaded.values() if isinstance(model, Matrix)):
        yield Grant(_ARTIFACTS, ("s3:GetObject", "s3:PutObject"), (objects_arn(matrix.artifacts),))
        yield Grant(_ARTIFACTS, ("s3:ListBucket",), (bucket_arn(matrix.artifacts),))
        yield from _on_images(matrix)
        yield from _on_scratch(matrix)
        for test in matrix.tests:
            given = test.inputs(matrix.reshard.output if matrix.reshard else None)
            channels = {name: uri for name, uri in given.items() if uri.startswith("s3://")}
            yield from (_on_sagemaker if test.runs_on == "sagemaker" else _on_slurm)(test, matrix, channels)


def _on_scratch(matrix: Matrix) -> Iterator[Grant]:
    carries = any(test.secrets and test.runs_on == "sagemaker" for test in matrix.tests)
    if carries:
        folders = (f"{objects_arn(matrix.artifacts)}-{_DIGEST}/{SECRETS_FOLDER}/*",)
        yield Grant("Delete a job's secrets", ("s3:DeleteObject", "s3:DeleteObjectVersion"), folders)
    if matrix.reshard:
        yield Grant(_OLD_DATA, ("s3:ListBucket",), (bucket_arn(matrix.reshard.output),))
        yield Grant(_OLD_DATA, ("s3:DeleteObject",), (f"{objects_arn(matrix.reshard.output)}-{_DIGEST}/{_DIGEST}/*",))
    if carries or matrix.reshard:
        yield Grant(_OLD_DATA, ("s3:DeleteObject",), (objects_arn(s3.join(matrix.artifacts, "scratch")),))


def _on_images(matrix: Matrix) -> Iterator[Grant]:
    images = {each.image for test in matrix.tests for each in (test, test.endpoint) if each}
    for reference in filter(None, map(Reference.parse, images)):
        if host := ecr.HOST.fullmatch(reference.registry):
            arn = f"arn:aws:ecr:{host['region']}:{host['account']}:repository/{reference.repository}"
            yield Grant("Look up images' digests, and list builds", ("ecr:BatchGetImage", "ecr:DescribeImages"), (arn,))


def _on_sagemaker(test: Cell, matrix: Matrix, channels: dict[str, str]) -> Iterator[Grant]:
    planned = backend_for(test.runs_on, Aws()).request(test, matrix, JobFiles(None, channels, matrix.artifacts))
    yield from job_grants(TRAINING, request := load_config(planned.config).request)
    if planned.endpoint:
        yield from endpoint_grants(planned.endpoint)
    for key in find(request, "OutputDataConfig.KmsKeyId").values():
        yield use_key("Read a test's encrypted output", ("kms:Decrypt",), key)


def _on_slurm(test: Cell, matrix: Matrix, channels: dict[str, str]) -> Iterator[Grant]:
    for uri in channels.values():
        # A channel is a prefix, which need not end at a slash.
        yield Grant("Copy a test's input to Slurm", ("s3:GetObject",), (f"{objects_arn(uri, exact=True)}*",))
        yield Grant("Copy a test's input to Slurm", ("s3:ListBucket",), (bucket_arn(uri),))
