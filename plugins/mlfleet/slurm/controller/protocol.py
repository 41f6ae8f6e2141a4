"""What we ask of a Slurm controller, whichever way it is reached."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from datetime import datetime, timedelta
from typing import Protocol

from mlfleet.core.errors import WorkFailed, WrongRequest
from mlfleet.slurm.controller.model import Node, NodeChange, SlurmJob


class Refused(WorkFailed):
    """Slurm would not make a change: a node is unknown, or is not in a state that allows it.

    The other nodes of the same call may have been changed, so read the nodes again.
    """


class Unsupported(WrongRequest):
    """This version of slurmrestd has no such call."""


class Controller(Protocol):
    """Every call raises ``TryAgain`` while the controller is away, and ``WrongRequest`` if it shuts us out."""

    async def version(self) -> str:
        """Return Slurm's release, such as ``24.11.5``."""

    async def configuration(self) -> dict[str, str] | None:
        """Return the settings that the controller runs with, by their names in ``slurm.conf``. None over REST."""

    async def nodes(self) -> dict[str, Node]:
        """Return every node by name. A partial answer raises."""

    async def jobs(self) -> dict[int, SlurmJob]:
        """Return every job that the controller remembers, by id. A partial answer raises."""

    async def update_nodes(self, names: Iterable[str], change: NodeChange, reason: str = "") -> None:
        """Change any number of nodes in one call. DOWN and DRAIN need a reason. Raises ``Refused``."""

    async def set_addresses(self, addresses: Mapping[str, str]) -> None:
        """Tell Slurm each node's IP address. The node's name becomes its host name. Raises ``Refused``."""

    async def comment(self, job_id: int, text: str) -> bool:
        """Set a job's admin comment, which survives a requeue. False if the job is gone or has ended."""

    async def notify(self, job_id: int, text: str) -> bool:
        """Print on a job's ``srun`` terminal, before its nodes go down. False if it is gone, or over REST."""

    async def reservations(self) -> set[str] | None:
        """Return the names of Slurm's own reservations. None over REST, which cannot make any."""

    async def reserve(self, name: str, nodes: Iterable[str], start: datetime, duration: timedelta) -> None:
        """Make or move a maintenance reservation, so that no job runs into it. ``Unsupported`` over REST."""

    async def unreserve(self, name: str) -> None:
        """Delete a reservation, if it is there. ``Unsupported`` over REST."""


def checked_reason(change: NodeChange, reason: str) -> str:
    if change in (NodeChange.DOWN, NodeChange.DRAIN) and not reason.strip():
        raise WrongRequest(f"Slurm needs a reason to set a node {change}")
    return reason
