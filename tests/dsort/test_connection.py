"""The ``aistore`` connection: addresses, the token and TLS."""

import json
import ssl

import pytest
import trustme
from airflow.sdk import Connection

from mlfleet.core.clients.shared import run_sync
from mlfleet.core.errors import TryAgain, WrongRequest
from mlfleet.dsort.connection import build_client
from mlfleet.dsort.hook import AIStoreHook
from mlfleet.dsort.inventory import DSORT_JOBS
from mlfleet.dsort.system import Cluster
from mlfleet.sandbox.dsort import DsortStandIn
from mlfleet.sandbox.faults import Rule
from tests.dsort.shards import seed


@pytest.fixture
def check(connect):
    def check(cluster, **fields):
        connect({"aistore_default": cluster.connections()["aistore_default"] | fields})
        return AIStoreHook().test_connection()

    return check


@pytest.mark.parametrize(
    ("fields", "url"),
    [
        ({"host": "ais.test", "port": 8080}, "http://ais.test:8080"),
        ({"host": " ais.test:51080 ", "schema": "HTTPS"}, "https://ais.test:51080"),
        ({"host": "https://ais.test/ais", "port": 8443}, "https://ais.test:8443/ais/"),
        ({"host": "https://ais.test:1", "port": 2, "schema": "http"}, "https://ais.test:1"),
    ],
)
def test_the_host_is_a_name_or_a_whole_url(fields, url):
    assert build_client(Connection(conn_id="c", conn_type="aistore", **fields)).base_url == url


@pytest.mark.parametrize(
    ("fields", "problem"),
    [
        ({"host": None}, "set host"),
        ({"schema": "ftp"}, "set host"),
        ({"host": "http://user:secret@ais.test"}, "set host"),
        ({"port": 70000}, "set host"),
        ({"password": "sec\nret"}, "paste the token again"),
        ({"extra": json.dumps({"ca_cert": "/no/such.pem"})}, "cannot load ca_cert"),
        ({"extra": json.dumps({"client_cert": "/no/such.pem"})}, "cannot load client_cert"),
        ({"schema": "http", "extra": json.dumps({"ca_cert": "ca.pem"})}, "make it https"),
        ({"schema": "https", "extra": json.dumps({"skip_verify": "perhaps"})}, "skip_verify"),
    ],
)
def test_a_wrong_connection_names_the_field(fields, problem):
    with pytest.raises(WrongRequest, match=f"Connection 'c'.*{problem}") as raised:
        build_client(Connection(conn_id="c", conn_type="aistore", **{"host": "ais.test"} | fields))
    assert "secret" not in str(raised.value)


def test_airflow_knows_the_connection_type(cluster):
    hook = Connection.get("aistore_default").get_hook()
    assert isinstance(hook, AIStoreHook)
    assert hook.test_connection()[0]


def test_a_pasted_token_may_end_in_a_newline(cluster, check):
    assert check(cluster, password=f"{cluster.token}\n")[0]


@pytest.mark.parametrize(("token", "status"), [(None, 401), ("stale", 401), ("guest", 403)])
def test_a_refused_token_is_explained(cluster, check, token, status):
    passed, message = check(cluster, password=cluster.guest_token if token == "guest" else token)
    assert not passed
    assert f"HTTP {status}" in message
    assert "admin rights" in message


@pytest.mark.parametrize(
    ("switch", "value", "problem", "error"),
    [
        ("built_with_dsort", False, "built without dSort", WrongRequest),
        ("starting", True, "is starting", TryAgain),
        ("down", {"t1"}, "connection refused", TryAgain),
        ("targets", [], "no active targets", TryAgain),
    ],
)
def test_an_unwell_cluster_fails_the_test_and_is_never_an_empty_inventory(
    cluster, check, switch, value, problem, error
):
    assert run_sync(DSORT_JOBS.live_jobs(Cluster())) == []
    setattr(cluster, switch, value)
    passed, message = check(cluster)
    assert (passed, problem in message) == (False, True)
    with pytest.raises(error, match=problem):
        run_sync(DSORT_JOBS.live_jobs(Cluster()))


@pytest.mark.parametrize("deferrable", [True])
def test_a_rotated_token_is_picked_up_in_the_middle_of_a_wait(cluster, connect, running):
    task = running()

    def rotate(_):
        cluster.token = "rotated"
        connect(cluster.connections())
        cluster.hold = False

    cluster.faults.add(Rule("Get", before=rotate))
    task.wait("success")
    assert 401 in [each.status for each in cluster.faults.calls]


class TestTls:
    @pytest.fixture
    def authority(self):
        return trustme.CA()

    @pytest.fixture
    def server_context(self, authority):
        context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
        authority.issue_cert("127.0.0.1").configure_cert(context)
        return context

    def test_the_server_must_be_trusted(self, authority, server_context, check):
        with DsortStandIn(tls=server_context) as cluster:
            assert "not trusted" in check(cluster)[1]
            assert "not trusted" in check(cluster, extra={"ca_cert": trustme.CA().cert_pem.bytes().decode()})[1]
            assert "not trusted" in check(cluster, extra={"skip_verify": "False"})[1]
            assert cluster.faults.count() == 0
            assert check(cluster, extra={"ca_cert": authority.cert_pem.bytes().decode()})[0]
            assert check(cluster, extra={"skip_verify": True})[0]

    def test_a_job_runs_with_a_client_certificate(self, authority, server_context, check, tmp_path, airflow, make):
        authority.configure_trust(server_context)
        server_context.verify_mode = ssl.CERT_REQUIRED
        client = authority.issue_cert("airflow")
        blobs = {"ca_cert": authority.cert_pem, "client_cert": client.cert_chain_pems[0]}
        for name, blob in (blobs | {"client_key": client.private_key_pem}).items():
            blob.write_to_path(tmp_path / name)
        extra = {file.name: str(file) for file in tmp_path.iterdir()}
        with DsortStandIn(tls=server_context) as cluster:
            seed(cluster)
            assert not check(cluster, extra={"ca_cert": extra["ca_cert"]})[0]
            assert check(cluster, extra=extra)[0]
            assert airflow.task(make()).run()["output_shards"] == 3
