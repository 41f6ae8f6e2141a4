import subprocess
import sys

import pytest
from airflow.api_fastapi.auth.managers.models.resource_details import DagAccessEntity

from mlfleet.core.aws.account import Aws
from mlfleet.core.clients.shared import run_sync
from mlfleet.testjobs.history.store import History
from mlfleet.testjobs.run.plan import make_plan
from mlfleet.testjobs.s3 import address, join
from mlfleet.ui import app, records
from mlfleet.ui.cache import Feed
from mlfleet.ui.plugin import FleetPlugin
from mlfleet.ui.suites.reader import SuiteReader
from tests.ui.nights import record
from tests.ui.routes import addresses
from tests.ui.samples import as_feeds, fleet, owner
from tests.ui.site import served

PAGE = b"<h1>3 passed</h1>"


@pytest.fixture
def site(database, make_cache):
    sources = as_feeds(fleet(dags=("nightly", "secret_model")))
    with served(app.create_app(make_cache(lambda: sources), make_cache(list))) as site:
        yield site


@pytest.fixture
def publish(database, aws, request):
    """Store a report where the pipeline would, publish it, and return the query that opens it."""

    def publish(html_uri=None, stored=True, **options):
        task = owner(task_id="report", run_id=f"{request.node.name} +/&")
        uri = html_uri or join(make_plan("training_tests.yaml", None, task).folder, "report.html")
        aws.client("s3").create_bucket(Bucket=address(uri)["Bucket"])
        if stored:
            aws.client("s3").put_object(**address(uri), Body=PAGE)
        database.publish(task, {"html_uri": uri, "passed": True, "summary": "3 passed", "tests": []}, **options)
        return task.model_dump(include={"dag_id", "run_id", "task_id"})

    return publish


@pytest.mark.parametrize(("token", "status"), [(None, 401), ("made-up", 403), ("without a role", 403)])
def test_every_route_refuses_a_stranger(site, token, status):
    client, rights = site
    client.cookies.clear()
    if token:
        client.cookies["_token"] = rights.token(None) if token == "without a role" else token
    everywhere = addresses(dag_id="nightly", run_id="run", task_id="report")
    assert {client.get(each).status_code for each in everywhere} == {status}


@pytest.mark.parametrize(("token", "base"), [(None, ""), ("of an earlier sandbox", "/team")])
def test_a_browser_that_is_logged_out_is_sent_to_the_login_and_back(site, monkeypatch, token, base):
    monkeypatch.setenv("AIRFLOW__API__BASE_URL", f"http://127.0.0.1{base}/")
    client, _ = site
    client.cookies = {"_token": token} if token else {}
    reply = client.get("/report?dag_id=d&run_id=a%2Bb", headers={"Accept": "text/html"}, follow_redirects=False)
    login = reply.next_request.url
    assert (login.path, login.params["next"]) == (
        f"{base}/api/v2/auth/login",
        f"{base}/mlfleet/report?dag_id=d&run_id=a%2Bb",
    )


def test_a_browser_that_lacks_a_right_is_told_so_and_not_sent_round_the_login(site):
    site[1].denied = {"nightly"}
    reply = site[0].get("/report?dag_id=nightly&run_id=r&task_id=t", headers={"Accept": "text/html"})
    assert (reply.status_code, reply.text) == (403, "Airflow does not let your user see this: Forbidden")


def test_no_route_takes_a_write(site):
    methods = ("POST", "PUT", "PATCH", "DELETE")
    assert {site[0].request(method, each).status_code for each in addresses() for method in methods} == {405}


def test_only_the_pages_own_files_are_served(site):
    assert site[0].get("/static/fleet.js").headers["content-type"].startswith("text/javascript")
    assert [site[0].get(f"/static/{name}").status_code for name in ("app.py", "..%2Fapp.py")] == [404, 404]


def test_airflows_permissions_decide_the_rows_though_the_cache_is_shared(site):
    client, rights = site
    assert "secret_model" in client.get("/").text
    rights.denied = {"secret_model"}
    text = client.get("/").text
    assert "secret_model" not in text
    assert "/dags/nightly/runs/" in text


def test_a_report_opens_with_no_script_and_no_origin(site, publish):
    reply = site[0].get("/report", params=publish())
    assert reply.content == PAGE
    assert reply.headers["content-security-policy"].startswith("sandbox; default-src 'none'")


@pytest.mark.parametrize(("name", "status"), [("report.html", 200), ("../other/report.html", 404)])
def test_the_report_of_a_deleted_run_opens_from_its_record(database, make_cache, aws, name, status):
    task = owner(task_id="report", run_id="deleted")
    uri = join(make_plan("training_tests.yaml", None, task).folder, name)
    aws.client("s3").create_bucket(Bucket=address(uri)["Bucket"])
    aws.client("s3").put_object(**address(uri), Body=PAGE)
    history = History(Aws(), "s3://mlfleet-artifacts/runs")
    run_sync(history.write(record(1, **task.model_dump(include={"dag_id", "run_id", "installation"}), report_uri=uri)))
    suites = make_cache(lambda: [Feed("suites", "suite", SuiteReader(history).read)])
    with served(app.create_app(make_cache(list), suites)) as (client, _):
        reply = client.get("/report", params=task.model_dump(include={"dag_id", "run_id", "task_id"}))
    assert (reply.status_code, reply.content == PAGE) == (status, status == 200)


def test_a_report_needs_the_right_to_read_its_dags_results(site, publish):
    site[1].denied = {("nightly", DagAccessEntity.XCOM)}
    assert site[0].get("/report", params=publish()).status_code == 403
    assert "report?dag_id=nightly" not in site[0].get("/").text


@pytest.mark.parametrize(
    "published",
    [
        {"html_uri": "s3://payroll/salaries.csv"},
        {"html_uri": "s3://mlfleet-artifacts/another-run-0123abcd/report.html"},
        {"operator": "PythonOperator"},
    ],
)
def test_an_xcom_cannot_name_any_other_object(site, publish, aws, published):
    query = publish(**published)
    aws.faults.calls.clear()
    assert site[0].get("/report", params=query).status_code == 404
    assert aws.faults.calls == []


@pytest.mark.parametrize(
    ("published", "status", "words"),
    [({"stored": False}, 404, "no longer at s3://"), ({"aws_conn_id": "aws_gone"}, 502, "no connection 'aws_gone'")],
)
def test_a_report_that_cannot_be_read_says_why(site, publish, published, status, words):
    reply = site[0].get("/report", params=publish(**published))
    assert (reply.status_code, words in reply.text) == (status, True)


def test_recent_reports_come_newest_first_and_without_what_is_no_report(database):
    result = {"html_uri": "s3://b/report.html", "passed": False, "summary": "", "tests": []}
    for run_id, value in (("old", result), ("new", result), ("elsewhere", "s3://xcom/1"), ("other", {"rows": 1})):
        database.publish(owner("listed", "report", run_id=run_id), value)
    assert [each.owner.run_id for each in records.recent_reports() if each.owner.dag_id == "listed"] == ["new", "old"]


@pytest.mark.long
def test_the_plugin_loads_its_app_only_when_asked(database, make_cache, monkeypatch):
    script = (
        "import sys, airflow.listeners, airflow.sdk.plugins_manager; before = set(sys.modules); "
        "from mlfleet.ui.plugin import FleetPlugin; FleetPlugin(); print(*sorted(set(sys.modules) - before))"
    )
    loaded = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout
    assert set(loaded.splitlines()[-1].split()) <= {"mlfleet", "mlfleet.ui", "mlfleet.ui.plugin"}
    monkeypatch.setattr(app, "Cache", lambda _: make_cache(list))
    with served(type(FleetPlugin.fastapi_apps[0]["app"])()) as (client, _):
        assert "<h1>Fleet</h1>" in client.get("/").text
