"""What a check found."""

from __future__ import annotations

from dataclasses import dataclass
from enum import StrEnum, auto

from mlfleet.core.errors import FleetError, TryAgain
from mlfleet.core.registry.systems import Extra


class Level(StrEnum):
    OK = auto()
    SKIPPED = auto()
    WARNING = auto()
    #: Only this one fails the command.
    PROBLEM = auto()


@dataclass(frozen=True)
class Finding:
    level: Level
    subject: str
    message: str


def lacks(extra: Extra) -> str:
    return f"The {extra.name} extra is not installed; to use it, install 'airflow-provider-mlfleet[{extra.name}]'"


def describe(error: Exception) -> str:
    if isinstance(error, TryAgain):
        return f"{error}. Check the connection's address, and that the service is up and reachable from here"
    # The text of an error that no hook has vetted can quote a secret.
    return str(error) if isinstance(error, FleetError) else f"Unexpected {type(error).__name__}"
