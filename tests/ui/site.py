"""The plugin's app under Airflow's own login, with one user who may not see some DAGs."""

from contextlib import contextmanager
from unittest.mock import patch

from airflow.api_fastapi.auth.managers.simple.simple_auth_manager import SimpleAuthManager
from airflow.api_fastapi.auth.managers.simple.user import SimpleAuthManagerUser
from airflow.api_fastapi.core_api import security
from fastapi import FastAPI
from fastapi.testclient import TestClient


class Rights(SimpleAuthManager):
    """``denied`` holds DAG ids, and pairs of a DAG id and a part of it."""

    denied = frozenset()

    def is_authorized_dag(self, *, details=None, access_entity=None, **rest):
        dag_id = details and details.id
        return not self.denied & {dag_id, (dag_id, access_entity)} and super().is_authorized_dag(
            details=details, **rest
        )

    def token(self, role="viewer"):
        return self.generate_jwt(SimpleAuthManagerUser(username="someone", role=role))


@contextmanager
def served(app):
    """Yield a client that is logged in as a viewer, and that viewer's rights."""
    server, rights = FastAPI(), Rights()
    server.mount("/mlfleet", app)
    with (
        patch.dict("os.environ", AIRFLOW__API_AUTH__JWT_SECRET="s" * 64),
        patch.object(security, "get_auth_manager", lambda: rights),
        TestClient(server, base_url="http://127.0.0.1/mlfleet") as client,
    ):
        client.cookies["_token"] = rights.token()
        yield client, rights
