"""Every stand-in, started and seeded so that the shipped DAGs run as they are."""

from __future__ import annotations

import os
from collections.abc import Coroutine
from contextlib import ExitStack
from pathlib import Path
from typing import Any, Self, TypeVar
from unittest.mock import patch

from mlfleet.core.aws.account import Aws
from mlfleet.core.clients.shared import run_sync
from mlfleet.core.errors import Unavailable
from mlfleet.pool.model import PoolRef
from mlfleet.pool.upkeep import set_limit
from mlfleet.project import MATRIX_FILE
from mlfleet.sandbox import example, history, images
from mlfleet.sandbox.aws import AwsStandIn
from mlfleet.sandbox.dsort import DsortStandIn
from mlfleet.sandbox.environment import offline
from mlfleet.sandbox.sagemaker import SageMakerStandIn
from mlfleet.sandbox.server import StandIn
from mlfleet.testjobs.matrix.catalogue import matrices
from mlfleet.testjobs.matrix.model import Matrix, load_matrix
from mlfleet.testjobs.s3 import address

StandInT = TypeVar("StandInT", bound=StandIn)

DATA_BUCKET = "mlfleet-data"
ARTIFACTS_BUCKET = "mlfleet-artifacts"
POOL_BUCKET = "mlfleet-pool"
INSTANCE_TYPE = "ml.m5.large"
#: Too few for the example's tests all at once, so that one has to queue.
POOL_LIMIT = 2


class Sandbox:
    """``with`` starts the stand-ins on loopback, and ends them and their processes. One per process.

    :param include: the folder whose files say which buckets, pools, nodes and agents to make.
    :param fleets: also start Slurm, Compute Engine and Jenkins, where ``include`` has their files.
    :param run_scripts: let SageMaker really run each job's script.
    """

    def __init__(self, include: Path, *, fleets: bool = True, run_scripts: bool = True) -> None:
        self.include = include.absolute()
        self._fleets = fleets
        self._run_scripts = run_scripts
        self._stand_ins: list[StandIn] = []
        self._stack = ExitStack()
        matrix_file = self.include / MATRIX_FILE
        self.matrix: Matrix | None = load_matrix(matrix_file)[0] if matrix_file.exists() else None
        self.pool_bucket = (self.matrix and self.matrix.pool_bucket) or POOL_BUCKET
        #: Another matrix that is wrong is left to the run that names it.
        self.matrices = {name: each for name, each in matrices(self.include).items() if isinstance(each, Matrix)}
        self._pool_buckets = {self.pool_bucket} | {each.pool_bucket or POOL_BUCKET for each in self.matrices.values()}
        #: Each instance type's limit in the ticket pool, which is also its SageMaker quota.
        self.limits = {INSTANCE_TYPE: POOL_LIMIT}
        for matrix in self.matrices.values():
            for instance_type, instances in (*matrix.largest_jobs.items(), *matrix.largest_endpoints.items()):
                self.limits[instance_type] = max(self.limits.get(instance_type, POOL_LIMIT), instances)

    def __enter__(self) -> Self:
        try:
            self._start_training()
            if self._fleets:
                self._start_slurm()
                self._start_jenkins()
        except BaseException:
            self._stack.close()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()

    def connections(self) -> dict[str, dict[str, Any]]:
        """Return the Airflow connections that lead to the stand-ins, under the ids that the DAGs use."""
        return {conn_id: fields for each in self._stand_ins for conn_id, fields in each.connections().items()}

    def environment(self) -> dict[str, str]:
        """Return the variables that lead programs outside Airflow here."""
        return self.aws.environment() | {"MLFLEET_POOL_BUCKET": self.pool_bucket}

    def read(self, uri: str) -> bytes:
        """Return an object of the sandbox's S3."""
        return bytes(self.aws.client("s3").get_object(**address(uri))["Body"].read())

    def simulate_history(self) -> None:
        """Give the shipped examples a few weeks of earlier runs, which say that they are made up."""
        for name, matrix in self.matrices.items():
            builds = history.push_builds(self.aws, matrix)
            self._run(history.simulate(Aws(conn_id=None), self.include / name, matrix, self.digests, builds))

    def _start(self, stand_in: StandInT) -> StandInT:
        self._stand_ins.append(self._stack.enter_context(stand_in))
        return stand_in

    def _start_training(self) -> None:
        self.aws = self._start(AwsStandIn())
        sagemaker = SageMakerStandIn(self.aws, run_scripts=self._run_scripts, quotas=self.limits)
        self.sagemaker = self._stack.enter_context(sagemaker)
        self.dsort = self._start(DsortStandIn(self.aws))
        buckets = {DATA_BUCKET, ARTIFACTS_BUCKET, POOL_BUCKET, *self._pool_buckets}
        buckets |= {address(uri)["Bucket"] for matrix in self.matrices.values() for uri in matrix.outputs.values()}
        for bucket in buckets:
            self.aws.client("s3").create_bucket(Bucket=bucket)
        for bucket, name, content in example.shards(self.include):
            self.dsort.store.put(f"ais://{bucket}/{name}", content)
            self.dsort.store.put(f"s3://{DATA_BUCKET}/{bucket}/{name}", content)
        named = {test.image for matrix in self.matrices.values() for test in matrix.tests}
        self.digests = {image: images.push(self.aws, image) for image in sorted(named)}
        self._run(self._set_limits())

    def _run(self, work: Coroutine[Any, Any, None]) -> None:
        # With no connection the SDK reads the environment, and Airflow need not be loaded.
        own = self.aws.environment() | {"AIRFLOW__MLFLEET__INCLUDE_FOLDER": str(self.include)}
        with patch.dict(os.environ, offline(os.environ) | own, clear=True):
            run_sync(work)

    async def _set_limits(self) -> None:
        for bucket in self._pool_buckets:
            for instance_type, limit in self.limits.items():
                await set_limit(PoolRef.at(Aws(conn_id=None), bucket, instance_type, "training"), limit)
        served = {(POOL_BUCKET, INSTANCE_TYPE)}
        served |= {
            (each.pool_bucket, name)
            for each in self.matrices.values()
            for name in each.largest_endpoints
            if each.pool_bucket
        }
        for bucket, name in served:
            await set_limit(PoolRef.at(Aws(conn_id=None), bucket, name, "inference"), self.limits[name])

    def _start_slurm(self) -> None:
        cluster_file = self.include / "slurm" / "config.yaml"
        if not cluster_file.exists():
            return
        from mlfleet.sandbox.compute import ComputeStandIn
        from mlfleet.sandbox.slurmrestd import Slurmrestd
        from mlfleet.slurm.cluster import Cluster

        try:
            cluster = Cluster.load(cluster_file, gcp_conn_id=None)
        except Unavailable:  # The file points to a real bucket, and the sandbox reaches no cloud.
            return
        nodes = [node for nodeset in cluster.nodesets.values() for node in cluster.nodes(nodeset)]
        self.compute = self._start(ComputeStandIn(delay=2))
        self.compute.seed(cluster.model_dump())
        # A cluster file does not say which templates make Spot VMs, so here their names do.
        for template in {nodeset["instance_template"] for nodeset in cluster.model_dump()["nodeset"].values()}:
            if "spot" in template.rpartition("/")[2]:
                self.compute.add_template(template, spot=True)
        # Slurm wants the first two nodes whenever they have no machine, so there is always something to resume.
        slurm = Slurmrestd(",".join(nodes), demand=",".join(nodes[:2]), realtime=True, run_scripts=self._run_scripts)
        slurm.batch.partitions += list(cluster.partitions)
        self.slurm = self._start(slurm)
        self.compute.on_start.append(self.slurm.cluster.register)
        self.compute.on_stop.append(self.slurm.cluster.halt)

    def _start_jenkins(self) -> None:
        if not (self.include / "jenkins" / "pools.yaml").exists():
            return
        from mlfleet.sandbox.ec2 import Ec2Layer
        from mlfleet.sandbox.jenkins import JenkinsStandIn, traffic

        self.ec2 = Ec2Layer(self.aws)
        self.jenkins = self._start(JenkinsStandIn(self.ec2))
        traffic.seed(self.jenkins, self.ec2)
