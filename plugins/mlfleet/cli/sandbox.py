"""``mlfleet sandbox``: the stand-ins alone, for an Airflow that is already set up."""

from __future__ import annotations

import argparse
import os
import signal
import socket
from ipaddress import ip_address
from pathlib import Path

from mlfleet.core.errors import WrongRequest
from mlfleet.sandbox.airflow_home import store_connections
from mlfleet.sandbox.server import HOST, StandIn
from mlfleet.sandbox.workspace import Workspace


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--host", default=HOST, help="listen on this name, such as a container's on its private network"
    )


def run(args: argparse.Namespace) -> int:
    StandIn.host = _checked(args.host)
    airflow_environment = dict(os.environ)
    with Workspace(Path.cwd(), "services") as workspace:
        connections = workspace.start_sandbox(fleets=True).connections()
        try:
            store_connections(connections, airflow_environment)
            (workspace.folder / "ready").touch()
            print(f"These connections now lead to the sandbox: {', '.join(connections)}. Ctrl-C ends it.", flush=True)
            while True:
                signal.pause()
        finally:
            (workspace.folder / "ready").unlink(missing_ok=True)


def _checked(host: str) -> str:
    try:
        address = ip_address(socket.gethostbyname(host))
    except OSError as error:
        raise WrongRequest(f"--host: cannot resolve {host!r}: {error}") from None
    if address.is_unspecified or not address.is_private:
        raise WrongRequest(f"--host: the sandbox runs the scripts that it is sent, so {address} is too open for it")
    return host
