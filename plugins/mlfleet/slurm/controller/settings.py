"""What a ``slurm`` connection says."""

from __future__ import annotations

from typing import Literal, Self

from airflow.sdk import Connection
from pydantic import Field, model_validator

from mlfleet.core.inputs import config


class ConnectionSettings(config.UserModel):
    """The connection's extras."""

    transport: Literal["local", "ssh", "rest"] = "local"
    ssh_conn_id: str | None = None
    #: The folder that holds scontrol, sinfo and squeue, if it is not on PATH.
    bin_dir: str | None = None
    slurm_conf: str | None = None
    #: Run the commands as this user, through ``sudo``.
    sudo_user: str | None = None
    #: The default is the newest that both sides know.
    api_version: str | None = Field(None, pattern=r"^v0\.0\.[0-9]{2}$")
    ca_file: str | None = None
    #: Where jobs run and leave their output, on a file system that the nodes see. A relative one starts from home.
    jobs_dir: str | None = None

    @model_validator(mode="after")
    def _check_ssh(self) -> Self:
        if (self.transport == "ssh") != bool(self.ssh_conn_id):
            raise ValueError("give both transport: ssh and ssh_conn_id, the id of an SSH connection, or neither")
        return self

    @classmethod
    def of(cls, connection: Connection) -> Self:
        origin = f"Connection {connection.conn_id!r}"
        extra = dict(config.read((connection.extra or "").strip() or {}, f"{origin}: extra")[0])
        if not extra.get("transport"):
            extra["transport"] = "ssh" if extra.get("ssh_conn_id") else "rest" if connection.host else "local"
        return config.validate(cls, extra, origin)
