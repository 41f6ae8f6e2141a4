"""The secrets that a test names. Each is read from its Airflow Variable when it is needed, and is never planned."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from mlfleet.core import secrets
from mlfleet.core.errors import WrongRequest
from mlfleet.core.text import first_few
from mlfleet.testjobs.model import PlannedTest

#: Linux refuses to start a program that has a longer variable.
_MAX_BYTES = 100_000
_NAMED_PROBLEMS = 10


async def check(tests: Sequence[PlannedTest]) -> None:
    """Name every secret that a job could not be given, before any has started."""
    wanted = {key: (each.test.name, name) for each in reversed(tests) for name, key in each.secrets.items()}
    problems = [
        f"tests: {test!r}: secrets.{name}: {problem}"
        for key, (test, name) in wanted.items()
        if (problem := _problem(key, await _read(key)))
    ]
    if problems:
        raise WrongRequest(first_few(problems, _NAMED_PROBLEMS))


async def values(named: Mapping[str, str]) -> dict[str, str]:
    """Return each value by its name in the script's environment."""
    found = {name: await _read(key) for name, key in named.items()}
    for name, value in found.items():
        if problem := _problem(named[name], value):
            raise WrongRequest(f"secrets.{name}: {problem}")
    return found


async def learn(named: Mapping[str, str]) -> None:
    """Hide the values from now on. One that has been deleted since its job started is no obstacle."""
    for key in named.values():
        await _read(key)


async def _read(key: str) -> str:
    from mlfleet.core.airflow import variables  # Late: a matrix is checked without Airflow.

    secrets.learn([value := await variables.read(key) or ""])
    return value


def _problem(key: str, value: str) -> str:
    if not value:
        return f"the Airflow Variable {key!r} is missing or empty; set it under Admin > Variables"
    if "\0" in value or len(value.encode(errors="replace")) > _MAX_BYTES:
        return f"the Airflow Variable {key!r} has a NUL or is over {_MAX_BYTES:,} bytes, so no environment can hold it"
    return ""
