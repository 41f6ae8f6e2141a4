"""Run a training job's script as one local process for each instance. Only a simulated image has an effect."""

from __future__ import annotations

import io
import json
import os
import secrets
import shlex
import sys
import tarfile
from collections.abc import Mapping, Sequence
from pathlib import Path

from botocore.exceptions import ClientError

from mlfleet.sandbox import images
from mlfleet.sandbox.sagemaker import transfers
from mlfleet.sandbox.sagemaker.jobs import instances
from mlfleet.sandbox.sagemaker.run import Program, Run, within_limit
from mlfleet.sandbox.sagemaker.toolkit import Host, Launch, ScriptMode, check_requirements
from mlfleet.sandbox.sagemaker.transfers import JobFailed
from mlfleet.sandbox.server import HOST, free_port

_CONTAINER_ROOT = "/opt/ml/"


class TrainingRun(Run):
    cuts_lines = True

    @property
    def _isolated(self) -> bool:
        return bool(self._job.request.get("EnableNetworkIsolation"))

    def _work(self, folder: Path) -> str:
        hosts = _hosts(sum(instances(self._job.request).values()) or 1, folder)
        script = ScriptMode(self._job, hosts)
        self._advance("Downloading")
        self._download(hosts)
        self._install(script)
        image = images.pull(self._aws, self._job.request.get("AlgorithmSpecification", {}).get("TrainingImage", ""))
        for host in hosts:
            image.unpack(host.root / "site-packages")
        ending, failed = self._execute(
            [
                Program(
                    script.command(),
                    image.environment | self._environment(launch, hosts),
                    launch.host.root / "code",
                    launch.logs_as.name,
                    launch.prefix,
                )
                for launch in within_limit(script.launches(free_port()))
            ],
            folder,
        )
        self._advance("Uploading")
        self._upload(hosts, "output/data", "output")
        if failed and not script.swallows(failed.child.log):
            file = failed.program.folder.parent / "output/failure"
            message = file.read_text(errors="replace") if file.is_file() else failed.lines.last
            code = failed.child.process.returncode
            raise JobFailed(f'AlgorithmError: ExecuteUserScriptError: ExitCode {code} ErrorMessage "{message}"')
        self._upload(hosts, "model", "model")  # Also when stopped, so a model proves nothing.
        return ending

    def _download(self, hosts: Sequence[Host]) -> None:
        for channel in self._job.request.get("InputDataConfig", []):
            source = channel["DataSource"].get("S3DataSource", {})
            if source.get("S3DataType") != "S3Prefix":
                raise JobFailed("ClientError: The sandbox reads only S3Prefix channels")
            folders = [host.root / "input/data" / channel["ChannelName"] for host in hosts]
            sharded = source.get("S3DataDistributionType") == "ShardedByS3Key"
            transfers.download(self._aws.client("s3"), source["S3Uri"], folders, sharded=sharded)

    def _install(self, script: ScriptMode) -> None:
        program, archive = (script.settings.get(f"sagemaker_{name}") for name in ("program", "submit_directory"))
        if not program or not archive:
            raise JobFailed(
                "ClientError: The sandbox runs no images; set the hyperparameters sagemaker_program and "
                "sagemaker_submit_directory"
            )
        leader = script.hosts[0]
        try:
            data = self._read_code(str(archive), leader)
            for host in script.hosts:
                with tarfile.open(fileobj=io.BytesIO(data), mode="r:gz") as tar:
                    tar.extractall(host.root / "code", filter="data")
                script.write_config(host)
        except (ClientError, OSError, tarfile.TarError) as error:
            raise JobFailed(f"AlgorithmError: Framework Error: cannot unpack {archive}: {error}") from None
        code = leader.root / "code"
        if not (file := (code / str(program)).resolve()).is_relative_to(code) or not file.is_file():
            raise JobFailed(f"AlgorithmError: Framework Error: there is no {program} in {archive}")
        needs = code / "requirements.txt"
        missing, remarks = check_requirements(needs) if needs.is_file() and file.suffix == ".py" else ([], [])
        self._stream(leader.name).put(f"Sandbox: {remark}" for remark in (*remarks, *script.cautions()))
        if missing:
            raise JobFailed(
                f"AlgorithmError: InstallRequirementsError: requirements.txt asks for {', '.join(missing)}, and the "
                f"sandbox installs nothing. Run: {shlex.join([sys.executable, '-m', 'pip', 'install', *missing])}"
            )

    def _read_code(self, archive: str, host: Host) -> bytes:
        if archive.startswith(_CONTAINER_ROOT) and ".." not in archive:
            return (host.root / archive.removeprefix(_CONTAINER_ROOT)).read_bytes()
        # It is the container that fetches the code. Channels are fetched for it, from outside.
        if self._isolated:
            raise OSError("a container with EnableNetworkIsolation cannot reach S3; pass the code as a channel")
        bucket, key = transfers.split(archive)
        return bytes(self._aws.client("s3").get_object(Bucket=bucket, Key=key)["Body"].read())

    def _environment(self, launch: Launch, hosts: Sequence[Host]) -> dict[str, str]:
        addresses = {host.name: host.address for host in hosts}
        network = {"addresses": addresses, "current": launch.host.name, "isolated": self._isolated}
        given: Mapping[str, str] = self._job.request.get("Environment", {})
        path = (str(Path(__file__).with_name("container")), str(launch.host.root / "code"), given.get("PYTHONPATH"))
        packages = [str(folder) for folder in launch.host.root.glob("site-packages")]
        return {
            "TRAINING_JOB_NAME": self._job.name,
            "TRAINING_JOB_ARN": self._job.arn,
            **given,
            **({} if self._isolated else self._aws.environment()),
            **launch.variables,
            "PYTHONPATH": os.pathsep.join(filter(None, [*path, *packages])),
            "MLFLEET_SANDBOX_NETWORK": json.dumps(network),
        }

    def _upload(self, hosts: Sequence[Host], folder: str, name: str) -> None:
        folders, packed = [host.root / folder for host in hosts], self._job.compresses
        transfers.upload(self._aws.client("s3"), folders, f"{self._job.output_folder}/{name}", packed=packed)


def _hosts(count: int, folder: Path) -> list[Host]:
    # Linux answers on all of 127.0.0.0/8, so two hosts, or two jobs, can listen on the same port.
    # A lone host keeps 127.0.0.1, where it finds its own servers as localhost.
    subnet = f"127.{1 + secrets.randbelow(250)}.{secrets.randbelow(256)}" if sys.platform == "linux" else None
    hosts = [
        Host(f"algo-{number}", f"{subnet}.{number}" if subnet and count > 1 else HOST, folder / f"algo-{number}")
        for number in within_limit(range(1, count + 1))
    ]
    for host in hosts:
        for part in ("code", "model", "input/config", "input/data", "output/data", "output/intermediate"):
            (host.root / part).mkdir(parents=True)
    return hosts
