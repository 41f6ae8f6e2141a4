"""One job on this machine: its folder, and the processes and variables that its instances would have had."""

from __future__ import annotations

import json
import os
import shutil
import socket
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from mlfleet.testjobs import runner
from mlfleet.testjobs.local.processes import Command
from mlfleet.testjobs.matrix.model import Cell
from mlfleet.testjobs.matrix.source import Source

CODE, LOGS, HOSTS, MODEL = "code", "logs", "hosts", "model"
#: With one of these from the user's shell, the runner or the script would take itself for another job's rank.
_OF_ANOTHER_JOB = ("SM_", "TORCHELASTIC_", "OMPI_COMM_WORLD_", "SLURM_")


@dataclass(frozen=True)
class LocalTest:
    """A test with all that it needs here."""

    cell: Cell
    source: Source
    channels: Mapping[str, Path]
    #: The values, by the names of their environment variables.
    secrets: Mapping[str, str]
    python: str

    @property
    def hyperparameters(self) -> dict[str, Any]:
        return runner.decoded(self.cell.hyperparameters)

    @property
    def ranks_per_host(self) -> int:
        """As on SageMaker's instances without GPUs."""
        given = str(self.hyperparameters.get("sagemaker_mpi_num_of_processes_per_host"))
        return max(int(given), 1) if self.cell.distribution == "mpi" and given.isdecimal() else 1


@dataclass(frozen=True)
class LocalJob:
    test: LocalTest
    folder: Path

    @property
    def secrets_file(self) -> Path:
        return self.folder / "secrets.json"

    def prepare(self) -> list[Command]:
        """Fill the job's folder, and return what starts its ranks."""
        test, cell = self.test, self.test.cell
        self.folder.mkdir(mode=0o700, parents=True)
        (self.folder / LOGS).mkdir()
        # A copy, so that the script finds only what a real job is sent, and writes nothing among the user's files.
        for member in test.source.listing.members:
            copy = self.folder / CODE / member.relative_to(test.source.folder)
            (copy if member.is_dir() else copy.parent).mkdir(parents=True, exist_ok=True)
            if member.is_file():
                shutil.copy(member, copy)
        self.secrets_file.touch(0o600)
        self.secrets_file.write_text(json.dumps(dict(test.secrets)))
        (settings := self.folder / "runner.json").write_text(self._settings().document())
        start = [test.python, str(runner.PROGRAM), runner.SETTINGS_OPTION, str(settings)]
        meeting = {"MASTER_ADDR": self._hosts[0], "MASTER_PORT": str(_free_port())}
        ranks = cell.instances * test.ranks_per_host
        if cell.distribution == "mpi" and (mpirun := shutil.which("mpirun")):
            return [Command([mpirun, "--oversubscribe", "-np", str(ranks), *start], self._environment(0) | meeting)]
        return [
            Command(start, self._environment(rank // test.ranks_per_host) | meeting | self._launcher(rank, ranks))
            for rank in range(ranks)
        ]

    def gather_model(self) -> Path | None:
        """Merge the instances' models, as SageMaker does. Return the folder, unless the script saved nothing."""
        model = self.folder / MODEL
        for own in sorted(self.folder.glob(f"{HOSTS}/*/{MODEL}")):
            for saved in [path for path in own.rglob("*") if not path.is_dir()]:
                (merged := model / saved.relative_to(own)).parent.mkdir(parents=True, exist_ok=True)
                saved.replace(merged)
        return model if model.is_dir() else None

    @property
    def _hosts(self) -> list[str]:
        # Addresses and not names such as algo-1, so that compiled code can reach the first host too.
        return [f"127.0.0.{number + 1}" for number in range(self.test.cell.instances)]

    def _settings(self) -> runner.Settings:
        cell, values = self.test.cell, self.test.hyperparameters
        if cell.runs_on == "sagemaker":  # Its toolkit keeps these for itself.
            values = {name: value for name, value in values.items() if not name.startswith("sagemaker_")}
        return runner.Settings(
            script=self.test.source.program,
            distribution=cell.distribution,
            silence_timeout=cell.silence_timeout,
            hyperparameters=values,
            folder=str(self.folder / LOGS),
            secrets=str(self.secrets_file),
        )

    def _environment(self, host: int) -> dict[str, str]:
        own, channels = self.folder / HOSTS / str(host), {name: str(at) for name, at in self.test.channels.items()}
        folders = {
            "model_dir": own / MODEL,
            "input_dir": own / "input",
            "output_dir": own / "output",
            "output_data_dir": own / "output/data",
            "output_intermediate_dir": own / "output/intermediate",
        }
        for folder in folders.values():
            folder.mkdir(parents=True, exist_ok=True)
        where = {"current_host": self._hosts[host], "hosts": self._hosts}
        facts = {
            **{name: str(folder) for name, folder in folders.items()},
            **where,
            "resource_config": where,
            "module_dir": str(self.folder / CODE),
            "num_cpus": os.cpu_count() or 1,
            "num_gpus": len(list(Path("/dev").glob("nvidia[0-9]*"))),
            "log_level": 20,
        }
        named = {
            **facts,
            **{f"channel_{name}": folder for name, folder in channels.items()},
            "channels": sorted(channels),
            "training_env": facts | {"job_name": self.test.cell.name, "channel_input_dirs": channels},
        }
        inherited = {name: value for name, value in os.environ.items() if not name.startswith(_OF_ANOTHER_JOB)}
        # So that a shell script's python is the one that a Python script would get.
        inherited["PATH"] = os.pathsep.join([os.path.dirname(self.test.python), *os.get_exec_path()])
        given = {name: text for name, text in self.test.cell.environment.items() if text is not None}
        toolkit = {
            f"SM_{name.upper()}": each if isinstance(each, str) else json.dumps(each) for name, each in named.items()
        }
        return inherited | {"PYTHONUNBUFFERED": "1"} | given | toolkit

    def _launcher(self, rank: int, ranks: int) -> dict[str, str]:
        """Return the variables that the test's launcher would give a rank."""
        each, found = self.test.ranks_per_host, dict[str, object]()
        if self.test.cell.distribution == "torchrun":
            found = {"RANK": rank, "GROUP_RANK": rank, "WORLD_SIZE": ranks, "LOCAL_RANK": 0, "LOCAL_WORLD_SIZE": 1}
            found["TORCHELASTIC_RUN_ID"] = "none"
        elif self.test.cell.distribution == "mpi":
            places = {"RANK": rank, "SIZE": ranks, "LOCAL_RANK": rank % each, "LOCAL_SIZE": each}
            found = {f"OMPI_COMM_WORLD_{name}": value for name, value in places.items()}
        return {name: str(value) for name, value in found.items()}


def _free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return int(probe.getsockname()[1])
