"""The ``slurm`` connection type."""

from __future__ import annotations

from collections.abc import AsyncIterator, Callable
from contextlib import aclosing, asynccontextmanager
from functools import partial
from typing import TypeVar

from airflow.sdk import BaseHook, Connection

from mlfleet.core.airflow import runtime
from mlfleet.core.clients.cache import ClientHolder
from mlfleet.core.clients.http import connection_test
from mlfleet.core.clients.shared import shared
from mlfleet.core.clients.watch import shared_listing
from mlfleet.slurm.controller.commands import Commands, Runner, run_here
from mlfleet.slurm.controller.model import Node
from mlfleet.slurm.controller.protocol import Controller
from mlfleet.slurm.controller.rest import RestController
from mlfleet.slurm.controller.rest_api import RestApi
from mlfleet.slurm.controller.scontrol import ScontrolController
from mlfleet.slurm.controller.settings import ConnectionSettings
from mlfleet.slurm.controller.ssh import SshRunner

R = TypeVar("R")
C = TypeVar("C")

DEFAULT_CONN_ID = "slurm_default"


async def connect(conn_id: str = DEFAULT_CONN_ID) -> Controller:
    return await shared_client(conn_id, RestController, ScontrolController)


async def shared_client(
    conn_id: str, by_rest: Callable[[RestApi], R], by_commands: Callable[[Commands], C], run_locally: Runner = run_here
) -> R | C:
    """Return the client for the connection's transport, which every task in this event loop shares."""

    @asynccontextmanager
    async def opened(connection: Connection) -> AsyncIterator[R | C]:
        settings = ConnectionSettings.of(connection)
        if settings.transport == "rest":
            yield by_rest(RestApi(conn_id, settings, (connection.login or "").strip()))
        elif settings.ssh_conn_id:
            async with aclosing(SshRunner(settings.ssh_conn_id)) as runner:
                yield by_commands(Commands(conn_id, settings, runner))
        else:
            yield by_commands(Commands(conn_id, settings, run_locally))

    look_up = partial(runtime.connection, conn_id)
    return await shared((by_commands, conn_id), lambda: ClientHolder(look_up, opened)).client()


async def shared_nodes(conn_id: str) -> dict[str, Node]:
    """Read the nodes for a task that polls. Slurm lists all or none, so one listing answers every waiter."""

    async def fetch() -> dict[str, Node]:
        return await (await connect(conn_id)).nodes()

    return await shared_listing("slurm.nodes", conn_id, fetch)


class SlurmHook(BaseHook):
    """A Slurm controller, reached by ``scontrol`` here or over SSH, or by slurmrestd."""

    conn_name_attr = "slurm_conn_id"
    default_conn_name = DEFAULT_CONN_ID
    conn_type = "slurm"
    hook_name = "Slurm"

    def __init__(self, slurm_conn_id: str = DEFAULT_CONN_ID) -> None:
        super().__init__()
        self.slurm_conn_id = slurm_conn_id

    def test_connection(self) -> tuple[bool, str]:
        """Read the nodes. It changes nothing, so it cannot show that the user may update them."""

        async def describe() -> str:
            controller = await connect(self.slurm_conn_id)
            return f"Slurm {await controller.version()} with {len(await controller.nodes())} nodes"

        return connection_test(self.slurm_conn_id, describe())
