"""Store the connections on standard input in Airflow's database. Only the sandbox's own are ever replaced.

They stay when the sandbox stops: with no ``aws_default``, a DAG would fall back on the machine's real credentials.
"""

from __future__ import annotations

import json
import sys
from collections.abc import Mapping
from typing import Any

from airflow.models.connection import Connection
from airflow.utils.session import create_session
from sqlalchemy import inspect, select

DESCRIPTION = "Leads to the mlfleet sandbox"


def register(connections: Mapping[str, Mapping[str, Any]]) -> None:
    with create_session() as session:
        if not inspect(session.get_bind()).has_table("connection"):
            sys.exit("Airflow's database is empty; run 'airflow db migrate' first")
        existing = session.scalars(select(Connection).where(Connection.conn_id.in_(connections))).all()
        if real := [each.conn_id for each in existing if each.description != DESCRIPTION]:
            sys.exit(f"This Airflow has its own {', '.join(real)}, so nothing was changed; use one that has not")
        for each in existing:
            session.delete(each)
        session.flush()
        for conn_id, fields in connections.items():
            session.add(Connection.from_json(json.dumps({**fields, "description": DESCRIPTION}), conn_id))


if __name__ == "__main__":
    register(json.load(sys.stdin))
