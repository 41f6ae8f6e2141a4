"""How sagemaker-training-toolkit, inside an image, turns a request into processes with arguments and variables."""

from __future__ import annotations

import json
import re
import shlex
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from importlib import metadata
from pathlib import Path
from typing import Any

from packaging.requirements import InvalidRequirement, Requirement

from mlfleet.sandbox.sagemaker.jobs import Job, instances

_GROUP = "homogeneousCluster"


@dataclass(frozen=True)
class Host:
    """One instance. ``root`` stands for its /opt/ml."""

    name: str
    address: str
    root: Path


@dataclass(frozen=True)
class Launch:
    """One process of the script. Its output goes to the log stream of ``logs_as``, each line after ``prefix``."""

    host: Host
    variables: dict[str, str]
    logs_as: Host
    prefix: str = ""


@dataclass
class ScriptMode:
    job: Job
    hosts: Sequence[Host]

    @cached_property
    def settings(self) -> dict[str, Any]:
        """Every hyperparameter, decoded if it is JSON."""
        return {name: _decode(text) for name, text in sorted(self.job.request.get("HyperParameters", {}).items())}

    @cached_property
    def hyperparameters(self) -> dict[str, Any]:
        return {name: value for name, value in self.settings.items() if not name.startswith("sagemaker_")}

    @cached_property
    def arguments(self) -> list[str]:
        pairs = (("-" * min(len(name), 2) + name, _argument(value)) for name, value in self.hyperparameters.items())
        return [part for pair in pairs for part in pair]

    def command(self) -> list[str]:
        program = str(self.settings["sagemaker_program"])
        return [sys.executable if program.endswith(".py") else "/bin/sh", program, *self.arguments]

    def cautions(self) -> list[str]:
        """Return what would go differently on AWS, for the job's log."""
        said = [
            f"PyTorch's images start the script through a shell without quoting, which would change {argument!r}"
            for argument in self.arguments
            if shlex.quote(argument) != argument
        ]
        if self.settings.get("sagemaker_mpi_enabled"):
            said.append("The ranks get Open MPI's variables but no mpirun, so an MPI library sees each one alone")
        return said

    def swallows(self, output: Path) -> bool:
        """PyTorch's toolkit reports success for a script that failed with this in its output."""
        if "pytorch" not in self.job.request["AlgorithmSpecification"].get("TrainingImage", ""):
            return False
        return b"terminate called after throwing an instance of 'gloo::EnforceNotMet'" in output.read_bytes()

    def launches(self, port: int) -> list[Launch]:
        """Return the processes. ``port`` is where they meet: 7777 on AWS, where jobs do not share a machine."""
        mpi = self.settings.get("sagemaker_mpi_enabled")
        each = int(self.settings.get("sagemaker_mpi_num_of_processes_per_host") or 1) if mpi else 1
        leader, size, launches = self.hosts[0], each * len(self.hosts), []
        meeting = {"MASTER_ADDR": leader.address, "MASTER_PORT": port}
        for rank in range(size):
            host = self.hosts[rank // each]
            launcher: dict[str, Any] = {}
            if mpi:
                ranks = {"RANK": rank, "SIZE": size, "LOCAL_RANK": rank % each, "LOCAL_SIZE": each}
                launcher = {f"OMPI_COMM_WORLD_{name}": value for name, value in ranks.items()} | meeting
            elif self.settings.get("sagemaker_torch_distributed_enabled"):
                launcher = dict.fromkeys(("RANK", "GROUP_RANK", "ROLE_RANK"), rank) | meeting
                launcher |= dict.fromkeys(("WORLD_SIZE", "GROUP_WORLD_SIZE", "ROLE_WORLD_SIZE"), size)
                launcher |= {"LOCAL_RANK": 0, "LOCAL_WORLD_SIZE": 1, "TORCHELASTIC_RUN_ID": "none"}
            elif "pytorch" in self.job.request["AlgorithmSpecification"].get("TrainingImage", ""):
                launcher = meeting
            variables = self._variables(host) | {name: str(value) for name, value in launcher.items()}
            # mpirun runs on the leader, and tags the output of every rank.
            tag = f"[1,mpirank:{rank},{host.name}]<stdout>:"
            launches.append(Launch(host, variables, leader, tag) if mpi else Launch(host, variables, host))
        return launches

    def write_config(self, host: Host) -> None:
        files = {
            "hyperparameters": self.job.request.get("HyperParameters", {}),
            "resourceconfig": self._resources(host),
            "inputdataconfig": self._inputs(),
        }
        for name, content in files.items():
            (host.root / f"input/config/{name}.json").write_text(json.dumps(content))

    def _resources(self, host: Host) -> dict[str, Any]:
        names = sorted(each.name for each in self.hosts)
        instance_type = next(iter(instances(self.job.request)), "local")
        return {
            "current_host": host.name,
            "current_instance_type": instance_type,
            "current_group_name": _GROUP,
            "hosts": names,
            "instance_groups": [{"instance_group_name": _GROUP, "instance_type": instance_type, "hosts": names}],
            "network_interface_name": "lo",
        }

    def _inputs(self) -> dict[str, Any]:
        return {
            channel["ChannelName"]: {
                "TrainingInputMode": "File",
                "S3DistributionType": channel["DataSource"]["S3DataSource"].get(
                    "S3DataDistributionType", "FullyReplicated"
                ),
                "RecordWrapperType": "None",
            }
            for channel in self.job.request.get("InputDataConfig", [])
        }

    def _variables(self, host: Host) -> dict[str, str]:
        resources, root = self._resources(host), host.root
        folders = {name: str(root / "input/data" / name) for name in self._inputs()}
        facts = {
            "hosts": resources["hosts"],
            "current_host": host.name,
            "current_instance_type": resources["current_instance_type"],
            "current_instance_group": _GROUP,
            "network_interface_name": resources["network_interface_name"],
            "resource_config": resources,
            "input_data_config": self._inputs(),
            "user_entry_point": self.settings["sagemaker_program"],
            "module_name": str(self.settings["sagemaker_program"]).removesuffix(".py"),
            "module_dir": self.settings["sagemaker_submit_directory"],
            "model_dir": str(root / "model"),
            "input_dir": str(root / "input"),
            "input_config_dir": str(root / "input/config"),
            "output_dir": str(root / "output"),
            "output_data_dir": str(root / "output/data"),
            "output_intermediate_dir": str(root / "output/intermediate"),
            "log_level": 20,
            "num_cpus": 1,
            "num_gpus": 0,
            "num_neurons": 0,
        }
        framework = {
            name: value
            for name, value in self.settings.items()
            if name not in (*self.hyperparameters, "sagemaker_program", "sagemaker_submit_directory")
        }
        only_in_summary = {
            "job_name": self.job.name,
            "hyperparameters": self.hyperparameters,
            "additional_framework_parameters": framework,
            "channel_input_dirs": folders,
            "master_hostname": self.hosts[0].name,
            "is_master": host == self.hosts[0],
        }
        named = {
            **facts,
            "hps": self.hyperparameters,
            "framework_params": framework,
            "channels": sorted(folders),
            "user_args": self.arguments,
            "training_env": facts | only_in_summary,
            **{f"channel_{name}": folder for name, folder in folders.items()},
            **{f"hp_{name}": value for name, value in self.hyperparameters.items()},
        }
        return {f"SM_{name.upper()}": _variable(value) for name, value in named.items()}


def check_requirements(file: Path) -> tuple[list[str], list[str]]:
    """Return the requirements that this Python lacks, and remarks on those that it has otherwise or cannot check."""
    missing, remarks = [], []
    for line in file.read_text(encoding="utf-8-sig", errors="replace").replace("\\\n", " ").splitlines():
        if not (text := re.split(r"(?:^|\s)#|\s--hash", line)[0].strip()):
            continue
        try:
            wanted = Requirement(text)
            if wanted.marker and not wanted.marker.evaluate():
                continue
            if not wanted.specifier.contains(found := metadata.version(wanted.name), prereleases=True):
                remarks.append(f"requirements.txt asks for {text}, and the script runs with {wanted.name} {found}")
        except InvalidRequirement:
            remarks.append(f"This line of requirements.txt is not followed: {text}")
        except metadata.PackageNotFoundError:
            missing.append(text)
    return missing, remarks


def _decode(text: str) -> Any:
    try:
        return json.loads(text)
    except ValueError:
        return text


def _argument(value: object) -> str:
    if isinstance(value, Mapping):
        return ",".join(f"{name}={inner}" for name, inner in sorted(value.items()))
    return "" if value is None else str(value)


def _variable(value: object) -> str:
    if value is None or isinstance(value, str):
        return value or ""
    return json.dumps(value, sort_keys=True, separators=(",", ":"))
