"""Run one test as a Slurm job, once its code and data have been copied to the cluster."""

from __future__ import annotations

import asyncio
import json
import posixpath
from collections.abc import Sequence

from pydantic import Field, PrivateAttr

from mlfleet.core.aws.account import Aws
from mlfleet.core.aws.s3 import S3Address
from mlfleet.core.errors import TryAgain, WrongRequest
from mlfleet.core.reconcile.goal import task_log
from mlfleet.slurm import hostlist
from mlfleet.slurm.jobs.files import ClusterFiles
from mlfleet.slurm.jobs.goal import SlurmJobGoal, SlurmJobNotes
from mlfleet.slurm.jobs.hook import connect_queue
from mlfleet.slurm.jobs.queue import JobQueue
from mlfleet.slurm.jobs.request import JobRequest, Options
from mlfleet.testjobs import named_secrets, runner, s3
from mlfleet.testjobs.backends.slurm import scripts
from mlfleet.testjobs.backends.slurm.model import CODE, DATA, HOST_SCRIPT, RUNNER_SETTINGS, SECRETS, SlurmTest

#: A channel passes through the worker. One that is larger belongs on the cluster.
MAX_CHANNEL_BYTES = 10 << 30
MAX_CHANNEL_OBJECTS = 10_000
_PIECE_BYTES = 16 << 20


async def cluster_files(conn_id: str) -> ClusterFiles:
    if files := (await connect_queue(conn_id)).files:
        return files
    raise WrongRequest(
        f"slurm.conn_id: {conn_id!r} goes through slurmrestd, which can neither carry a script's folder to the "
        "cluster nor bring results back; give a connection with the transport ssh or local"
    )


async def avoiding(earlier: Sequence[Sequence[str]], options: Options, files: ClusterFiles) -> Options:
    """Exclude the nodes of all the earlier jobs, or else of the first, if the job can run without them."""
    choices = (
        hostlist.compress({node for nodes in jobs for node in nodes}, sort=True) for jobs in (earlier, earlier[:1])
    )
    for nodes in dict.fromkeys(filter(None, choices)):
        narrowed = options | {"exclude": f"{options['exclude']},{nodes}" if "exclude" in options else nodes}
        if await files.could_run(narrowed):
            task_log.info("This job stays off %s, where the test has already run", nodes)
            return narrowed
    return options


class SlurmTestNotes(SlurmJobNotes):
    #: The folder that this try is filling, and how many of the channels' objects are in it.
    staging: str = ""
    staged: int = 0


class SlurmTestGoal(SlurmJobGoal):
    notes: SlurmTestNotes = Field(default_factory=SlurmTestNotes)
    test: SlurmTest = SlurmTest()
    #: The nodes of each of the test's earlier jobs.
    avoid: tuple[tuple[str, ...], ...] = ()
    aws: Aws = Aws()
    #: The key of each secret's Airflow Variable, by its name in the script's environment.
    secrets: dict[str, str] = Field(default_factory=dict)

    #: Held for each write of data or secrets, so that none lands after their removal.
    _writing: asyncio.Lock = PrivateAttr(default_factory=asyncio.Lock)

    async def stage(self, queue: JobQueue, jobs_dir: str) -> JobRequest:
        files, test, notes = await cluster_files(self.place_conn_id), self.test, self.notes
        folder = posixpath.join(jobs_dir, self.memory.name)
        objects = [each for name, uri in test.channels.items() for each in await self._objects(name, uri)]
        if notes.staging != folder:
            task_log.info("Copying the script's folder and %d objects of data to %s", len(objects), folder)
            script = 'rm -rf -- "$1" && mkdir -m 700 -- "$1" && mkdir -- "$1/$2" && tar -xzf - -C "$1/$2"'
            await files.shell(f"unpack into {folder}", script, folder, CODE, stdin=await s3.get(self.aws, test.code))
            await files.write(f"{folder}/{HOST_SCRIPT}", scripts.host_script(test, folder).encode())
            # The code's archive has the runner too, unless an earlier release planned the run.
            for file in (runner.PROGRAM, runner.STARTER):
                await files.write(f"{folder}/{file.name}", file.read_bytes())
            notes.staging, notes.staged = folder, 0
        for path, source, size in objects[notes.staged :]:
            for offset in range(0, size or 1, _PIECE_BYTES):
                piece = source | {"Range": f"bytes={offset}-{offset + _PIECE_BYTES - 1}"}
                body = (await self.aws.call("s3", "GetObject", piece))["Body"] if size else b""
                await self._write(files, f"{folder}/{DATA}/{path}", body, offset)
            notes.staged += 1
        settings = scripts.runner_settings(test, folder)
        if self.secrets:
            settings.secrets = f"{folder}/{SECRETS}"
            await self._write(files, settings.secrets, json.dumps(await named_secrets.values(self.secrets)).encode())
        await self._write(files, f"{folder}/{RUNNER_SETTINGS}", settings.document().encode())
        options = await avoiding(self.avoid, test.options, files) | {"chdir": folder}
        return JobRequest(script=scripts.batch_script(test, folder), options=options, environment=test.environment)

    async def clean_up(self) -> None:
        """Delete the copied data and the secrets, with the runner's settings, whose hyperparameters may hold more."""
        if not (self.memory.submissions or self.memory.job):  # It is counted before anything is copied.
            return
        files, job = await cluster_files(self.place_conn_id), self.memory.job
        folder = job.work_dir if job else posixpath.join(await files.jobs_dir(), self.memory.name)
        async with self._writing:
            self.notes.staging = ""
            paths = (f"{folder}/{name}" for name in (SECRETS, RUNNER_SETTINGS, DATA))
            await files.shell("delete the copied data", 'rm -rf -- "$@"', *paths)

    async def _write(self, files: ClusterFiles, path: str, data: bytes, offset: int = 0) -> None:
        async with self._writing:
            if self._withdrawn:
                raise TryAgain(f"{self.label} has been withdrawn, so its copy ends here")
            await files.write(path, data, offset)

    async def _objects(self, channel: str, uri: str) -> list[tuple[str, dict[str, str], int]]:
        """Return each object's path among the channels' folders, the request that reads it, and its size."""
        if uri.startswith("/"):
            return []
        bucket, prefix = S3Address.parse(uri)
        if not (listed := await s3.listing(self.aws, uri, MAX_CHANNEL_OBJECTS + 1)):
            raise WrongRequest(f"channels.{channel}: there is nothing at {uri}; correct the address")
        if len(listed) > MAX_CHANNEL_OBJECTS or sum(each["Size"] for each in listed) > MAX_CHANNEL_BYTES:
            raise WrongRequest(
                f"channels.{channel}: {uri} is over the limit of {MAX_CHANNEL_OBJECTS:,} objects or "
                f"{MAX_CHANNEL_BYTES >> 30} GiB; put the data on the cluster, and give its path"
            )
        return [
            (
                f"{channel}/{_relative(each['Key'], prefix)}",
                {"Bucket": bucket, "Key": each["Key"], "IfMatch": each["ETag"]},
                each["Size"],
            )
            for each in listed
        ]


def _relative(key: str, prefix: str) -> str:
    folder = f"{prefix}/" if key.startswith(f"{prefix}/") else prefix[: prefix.rfind("/") + 1]
    if ".." in (path := key.removeprefix(folder)).split("/"):
        raise WrongRequest(f"channels: the key {key!r} would lead out of its channel's folder; rename it")
    return path
