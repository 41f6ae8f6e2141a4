"""SageMaker, as the rest of mlfleet sees it."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

from mlfleet.core.registry.systems import AWS_MODULES, AwsPlace, Extra, LoadedFiles, Probe, System, UserFile
from mlfleet.sagemaker.api import APIS, Api


class Region(AwsPlace):
    @property
    def label(self) -> str:
        return f"SageMaker ({', '.join(filter(None, (self.aws_conn_id, self.region_name)))})"

    async def check(self) -> str:
        await self.aws.call("sagemaker", "ListTrainingJobs", {"MaxResults": 1})
        return f"Live jobs of mlfleet: {len(await SYSTEM.live_jobs(self))}"


def _load(api: Api, path: Path) -> tuple[Any, str]:
    from mlfleet.sagemaker.request import load_config

    (loaded := load_config(path, api)).s3_operations.sources()
    return loaded, f"A {api.noun}"


def _load_endpoint(path: Path) -> tuple[Any, str]:
    from mlfleet.sagemaker.endpoints.request import load_config

    (loaded := load_config(path)).s3_operations.sources()
    return loaded, "An endpoint"


def _probes(loaded: LoadedFiles) -> Iterator[Probe]:
    if any(name == "training_tests.yaml" or name.startswith("training/") for name in loaded):
        region = Region()
        yield Probe(region.label, region.conn_id, region.check, ("training_tests",))


SYSTEM = System(
    extra=Extra("sagemaker", AWS_MODULES),
    files=[
        *(UserFile(partial(_load, api), folder=api.name.lower()) for api in APIS),
        UserFile(_load_endpoint, folder="endpoint"),
    ],
    probes=_probes,
    places=("sagemaker", Region),
    permissions="mlfleet.sagemaker.permissions:grants",
    conformance={
        "sagemaker": "mlfleet.sagemaker.conformance:SageMakerSuite",
        "endpoints": "mlfleet.sagemaker.endpoints.conformance:EndpointSuite",
    },
    job_kinds={api.system: f"mlfleet.sagemaker.inventory:{api.name.upper()}_JOBS" for api in APIS}
    | {"sagemaker_endpoint": "mlfleet.sagemaker.endpoints.inventory:ENDPOINTS"},
    task_imports=["mlfleet.sagemaker.operators", "mlfleet.sagemaker.endpoints.operators"],
)
