"""The ``slurm`` connection type."""

from __future__ import annotations

from mlfleet.slurm.controller.protocol import Controller

DEFAULT_CONN_ID = "slurm_default"


async def connect(conn_id: str) -> Controller:
    raise NotImplementedError
