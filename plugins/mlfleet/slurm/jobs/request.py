"""Check what a user asks to run: the script, sbatch's options and the variables."""

from __future__ import annotations

import math
import os
import re
import shlex
import textwrap
from collections.abc import Mapping
from datetime import timedelta
from typing import Any

from pydantic import BaseModel

from mlfleet.core.errors import WrongRequest
from mlfleet.core.inputs import config, documents
from mlfleet.core.inputs.arguments import is_unset
from mlfleet.slurm.jobs.model import MAX_ARRAY_INDEX, index_ranges

#: A flag's value is True.
Options = dict[str, str | bool]

_OPTION_NAME = re.compile(r"[a-z][a-z0-9-]*")
_VARIABLE_NAME = re.compile(r"[A-Za-z_][A-Za-z0-9_]*")
_MAX_OPTION_LENGTH = 8192
_MAX_ARRAY_SIZE = 100_000
_NOT_ALLOWED = {
    "hold": "the task holds and releases the job itself",
    "wait": "the task does the waiting",
    "wrap": "put the command in the script",
    "clusters": "give the other cluster a connection of its own",
    "uid": "set the connection's sudo_user or login",
    **dict.fromkeys(("help", "usage", "version", "test-only", "quiet", "parsable"), "the task needs a job and its id"),
}
#: The options that the task reads. sbatch would also take them abbreviated, unseen by us.
_READ = ("array", "chdir", "comment", "error", "job-name", "open-mode", "output")
_SHORT = dict(
    re.findall(
        r"(\w)=(\S+)",
        "a=array A=account b=begin B=extra-node-info c=cpus-per-task C=constraint d=dependency D=chdir e=error "
        "F=nodefile G=gpus H=hold i=input J=job-name k=no-kill L=licenses m=distribution M=clusters n=ntasks N=nodes "
        "o=output O=overcommit p=partition q=qos Q=quiet s=oversubscribe S=core-spec t=time v=verbose w=nodelist "
        "W=wait x=exclude",
    )
)
_OPPOSITES = {"requeue": "no-requeue", "no-requeue": "requeue"}


class JobRequest(BaseModel):
    script: str = ""
    #: The script's ``#SBATCH`` lines, with the task's options over them.
    options: Options = {}
    environment: dict[str, str] = {}

    @property
    def array_size(self) -> int:
        """0 if the job is no array."""
        if "array" not in self.options:
            return 0
        ranges = index_ranges(str(self.options["array"]))
        if not ranges or not all(ranges) or max(each[-1] for each in ranges) > MAX_ARRAY_INDEX:
            raise WrongRequest(f"options: array: cannot read {self.options['array']!r:.80}; write it like 0-15,20%4")
        if sum(map(len, ranges)) > _MAX_ARRAY_SIZE:
            raise WrongRequest(f"options: array: it has more than the limit of {_MAX_ARRAY_SIZE:,} elements")
        return len(set().union(*ranges))


def load_request(script: object, options: config.Source | None, environment: config.Source | None) -> JobRequest:
    text, origin = _read_script(script)
    merged = _directives(text, origin)
    for name, value in _mapping(options, "options").items():
        name = str(name).strip().removeprefix("--")
        merged.pop(_OPPOSITES.get(name, name), None)
        merged[name] = value
    request = JobRequest(script=text, options=check_options(merged), environment=_variables(environment))
    _ = request.array_size
    return request


def check_options(given: Mapping[str, Any]) -> Options:
    """Return options as text. Whether Slurm knows them is for Slurm to say, since a site's plugins add their own."""
    options: Options = {}
    for name, value in given.items():
        if not _OPTION_NAME.fullmatch(name) or len(name) == 1:
            fix = f"write {_SHORT[name.strip('-')]!r}" if name.strip("-") in _SHORT else "write it like gpus-per-node"
            raise WrongRequest(f"options: {name!r:.80} is not one of sbatch's long options; {fix}")
        if value is False or is_unset(value):
            continue
        if name in _NOT_ALLOWED:
            raise WrongRequest(f"options: {name} cannot be used here: {_NOT_ALLOWED[name]}")
        if name not in _READ and (full := next((n for n in (*_READ, *_NOT_ALLOWED) if n.startswith(name)), None)):
            raise WrongRequest(f"options: {name!r} may be short for {full!r}; write the option in full")
        options[name] = _option_value(name, value)
    return options


def as_arguments(options: Options) -> list[str]:
    return [f"--{name}" if value is True else f"--{name}={value}" for name, value in options.items()]


def _option_value(name: str, value: object) -> str | bool:
    if value is True and name not in _READ:
        return True
    if isinstance(value, timedelta):
        value = math.ceil(value.total_seconds() / 60)
    elif isinstance(value, list | tuple):
        value = ",".join(map(str, value))
    if isinstance(value, bool) or not isinstance(value, str | int | float | os.PathLike):
        raise WrongRequest(f"options: {name}: give text or a number, not a {type(value).__name__}")
    text = str(value).strip()
    if len(text) > _MAX_OPTION_LENGTH or re.search(r"[\0\r\n]", text):
        raise WrongRequest(f"options: {name}: give one line of at most {_MAX_OPTION_LENGTH} characters")
    return text


def _mapping(source: config.Source | None, argument: str) -> Mapping[str, Any]:
    return {} if source is None or is_unset(source) else config.read(source, argument)[0]


def _variables(source: config.Source | None) -> dict[str, str]:
    variables = {}
    for name, value in _mapping(source, "environment").items():
        if not _VARIABLE_NAME.fullmatch(str(name)):
            raise WrongRequest(f"environment: {name!r:.80} cannot name a variable; use letters, digits and '_'")
        if not isinstance(value, str | int | float | os.PathLike) or "\0" in str(value):
            raise WrongRequest(f"environment: {name}: give text or a number")
        variables[name] = str(value).lower() if isinstance(value, bool) else str(value)
    return variables


def _read_script(script: object) -> tuple[str, str]:
    """Return the script's text, and the name that errors should give it."""
    if not isinstance(script, str | os.PathLike) or is_unset(script):
        raise WrongRequest("script: give a script that starts with #!, or the path of one")
    text, origin = os.fspath(script).lstrip("\ufeff"), "script"
    if len(text) > documents.MAX_BYTES:
        raise WrongRequest(f"script: it is larger than the limit of {documents.MAX_BYTES >> 20} MiB")
    if "\n" not in text.strip() and not text.lstrip().startswith("#!") and "\0" not in text:
        path = config.resolve(text.strip())
        origin = f"script: {path}"
        try:
            text = documents.read_text(path, "a script")
        except WrongRequest as error:
            raise type(error)(f"script: {error}. A script that is given as text starts with #!") from None
    text = textwrap.dedent(text.replace("\r\n", "\n")) if text[:1].isspace() else text.replace("\r\n", "\n")
    text = text.lstrip("\ufeff\n")
    if not re.match(r"#![ \t]*\S", text):
        raise WrongRequest(f"{origin}: it has no interpreter line; make its first line #!/bin/bash or the like")
    if "\0" in text or "\r" in text.partition("\n")[0]:
        raise WrongRequest(f"{origin}: it is not plain text; save it as UTF-8, with LF or CRLF line ends")
    return text, origin


def _directives(script: str, origin: str) -> dict[str, Any]:
    """Read the ``#SBATCH`` lines, which slurmrestd would ignore. As in sbatch, the first command ends them."""
    options: dict[str, Any] = {}
    for number, line in enumerate(script.split("\n"), 1):
        if line.strip() and not line.lstrip().startswith("#"):
            break
        if re.match(r"#SBATCH\s", line):
            try:
                options |= _directive(line[: 2 * _MAX_OPTION_LENGTH])
            except ValueError as error:
                raise WrongRequest(f"{origin}, line {number}: {error}") from None
    return options


def _directive(line: str) -> dict[str, Any]:
    options: dict[str, Any] = {}
    name = ""
    for word in shlex.split(line.removeprefix("#SBATCH"), comments=True):
        if word.startswith("--"):
            name, equals, value = word[2:].partition("=")
            options[name] = value if equals else True
        elif word[:1] == "-" and word[1:2] in _SHORT:
            name = _SHORT[word[1]]
            options[name] = word[2:] or True
        elif options.get(name) is True:
            options[name] = word
        elif word in ("hetjob", "packjob"):
            raise ValueError("heterogeneous jobs are not supported")
        else:
            raise ValueError(f"{word!r:.80} is not one of sbatch's options")
    return options
