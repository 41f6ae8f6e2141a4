"""sbatch's options as the fields of slurmrestd's job description."""

from __future__ import annotations

import math
import re
from collections.abc import Callable
from typing import Any

from mlfleet.core.errors import WrongRequest
from mlfleet.core.inputs.config import unknown_keys
from mlfleet.slurm.jobs.request import Options

_MEBIBYTES = {"K": 1 / 1024, "": 1, "M": 1, "G": 1024, "T": 1024**2}
_NO_LIMIT = {"set": False, "infinite": True}


def _limit(number: int) -> dict[str, Any]:
    return {"set": True, "number": number}


def _mebibytes(text: str) -> int:
    if not (found := re.fullmatch(r"([0-9]+)([KMGT]?)B?", text.upper())):
        raise ValueError(text)
    return math.ceil(int(found[1]) * _MEBIBYTES[found[2]])


def _time_limit(text: str) -> dict[str, Any]:
    if text.upper() in ("0", "-1", "INFINITE", "UNLIMITED"):
        return _NO_LIMIT
    if not re.fullmatch(r"([0-9]+-)?[0-9]+(:[0-9]+){0,2}", text):
        raise ValueError(text)
    days, _, clock = text.rpartition("-")
    parts = [int(part) for part in clock.split(":")]
    # With no days, one or two numbers start from the minutes.
    hours, minutes, seconds, *_ = (*([] if days or len(parts) == 3 else [0]), *parts, 0, 0)
    return _limit((int(days or 0) * 24 + hours) * 60 + minutes + math.ceil(seconds / 60))


def _gres(text: str) -> str:
    return ",".join(f"gres/{part.removeprefix('gres/')}" for part in text.split(","))


def _gpus(text: str) -> str:
    return ",".join(f"gres/gpu:{part}" for part in text.split(","))


def _words(text: str) -> list[str]:
    return text.upper().split(",")


_FIELDS: dict[str, tuple[str, Callable[[str], Any]]] = {
    **{name: (name, str) for name in ("account", "array", "comment", "container", "dependency", "distribution")},
    **{name: (name, str) for name in ("licenses", "network", "nodes", "partition", "prefer", "qos", "reservation")},
    **{f"ntasks-per-{unit}": (f"tasks_per_{unit}", int) for unit in ("node", "socket", "core")},
    "chdir": ("current_working_directory", str),
    "constraint": ("constraints", str),
    "cpus-per-gpu": ("cpus_per_tres", _gpus),
    "cpus-per-task": ("cpus_per_task", int),
    "error": ("standard_error", str),
    "exclude": ("excluded_nodes", lambda text: [text]),
    "exclusive": ("shared", lambda text: [text]),
    "gpus": ("tres_per_job", _gpus),
    "gpus-per-node": ("tres_per_node", _gpus),
    "gpus-per-task": ("tres_per_task", _gpus),
    "gres": ("tres_per_node", _gres),
    "input": ("standard_input", str),
    "job-name": ("name", str),
    "mail-type": ("mail_type", _words),
    "mail-user": ("mail_user", str),
    "mem": ("memory_per_node", lambda text: _limit(_mebibytes(text))),
    "mem-per-cpu": ("memory_per_cpu", lambda text: _limit(_mebibytes(text))),
    "mem-per-gpu": ("memory_per_tres", lambda text: f"gres/gpu:{_mebibytes(text)}"),
    "mincpus": ("minimum_cpus_per_node", int),
    "nice": ("nice", int),
    "nodelist": ("required_nodes", lambda text: [text]),
    "ntasks": ("tasks", int),
    "open-mode": ("open_mode", _words),
    "output": ("standard_output", str),
    "threads-per-core": ("threads_per_core", int),
    "time": ("time_limit", _time_limit),
    "time-min": ("time_minimum", _time_limit),
    "tmp": ("temporary_disk_per_node", _mebibytes),
    "wckey": ("wckey", str),
}
_FLAGS: dict[str, tuple[str, Any]] = {
    "contiguous": ("contiguous", True),
    "exclusive": ("shared", ["none"]),
    "no-kill": ("kill_on_node_fail", False),
    "no-requeue": ("requeue", False),
    "overcommit": ("overcommit", True),
    "oversubscribe": ("shared", ["oversubscribe"]),
    "requeue": ("requeue", True),
}


def job_description(options: Options) -> dict[str, Any]:
    """slurmrestd only warns of a field that it does not know, so an option with no field is refused here."""
    job: dict[str, Any] = {}
    for name, value in options.items():
        field, converted = _convert(name, value)
        job[field] = f"{job[field]},{converted}" if field == "tres_per_node" and field in job else converted
    return job


def _convert(name: str, value: str | bool) -> tuple[str, Any]:
    if name not in _FIELDS and name not in _FLAGS:
        hint = unknown_keys([name], sorted({*_FIELDS, *_FLAGS}))
        raise WrongRequest(f"options: over REST, {hint} The transports local and ssh take all of sbatch's options")
    if name not in (_FLAGS if value is True else _FIELDS):
        raise WrongRequest(f"options: {name}: {'give it a value' if value is True else 'it is a flag; give true'}")
    if value is True:
        return _FLAGS[name]
    field, convert = _FIELDS[name]
    try:
        return field, convert(str(value))
    except ValueError:
        raise WrongRequest(f"options: {name}: cannot read {value!r:.80}; write it as sbatch takes it") from None
