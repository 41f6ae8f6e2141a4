import json
import re
import shutil
import threading
from urllib.parse import urlencode, urlsplit

import httpx
import pytest
from playwright.sync_api import expect

from mlfleet.core.identity import Owner, OwnerTags
from mlfleet.sandbox.faults import Rule
from mlfleet.sandbox.processes import wait_until
from mlfleet.sandbox.sagemaker import Phase
from mlfleet.sandbox.world import Sandbox
from tests.programs import ROOT, program
from tests.ui.browser import browser_page, log_in, open_fleet, submit_login, unreadable
from tests.ui.routes import addresses

SETTINGS = {
    "AIRFLOW__MLFLEET__INCLUDE_FOLDER": str(ROOT / "include"),
    "AIRFLOW__CORE__TEST_CONNECTION": "Enabled",
    "AIRFLOW__SCHEDULER__USE_JOB_SCHEDULE": "false",
    "AIRFLOW__DAG_PROCESSOR__MIN_FILE_PROCESS_INTERVAL": "3600",
}


@pytest.mark.live
@pytest.mark.long
@pytest.mark.timeout(1800)
def test_a_user_triggers_the_tests_sees_a_ticket_queue_and_opens_the_report(live_airflow, tmp_path):
    chromium = program("chromium")
    for dag_id in ("training_tests", "slurm_resume", "train_and_evaluate"):
        shutil.copy(ROOT / "dags" / f"{dag_id}.py", tmp_path)
    with (
        Sandbox(ROOT / "include") as sandbox,
        live_airflow(sandbox.connections(), tmp_path, SETTINGS) as live,
        browser_page(chromium) as page,
    ):
        # The example trains in seconds, so its jobs are held back until the queue has been seen.
        seen = threading.Event()
        sandbox.aws.faults.add(Rule("sagemaker.CreateTrainingJob", times=float("inf"), before=lambda _: seen.wait(600)))
        # To show a live task's log the API server would call a log port, which this Airflow does not open.
        page.route("**/api/v2/**/logs/**", lambda route: route.abort())
        asked, errors = [], []
        page.on("request", lambda request: "/mlfleet/" in request.frame.url and asked.append(request.url))
        page.on(
            "console",
            lambda line: line.type == "error" and "/mlfleet/" in line.location["url"] and errors.append(line.text),
        )
        try:
            log_in(page, live.home)
            check_a_number_out_of_range_is_refused(page, live, tmp_path)
            run = trigger_from_the_form(page, live, tmp_path)
            fleet = open_fleet(page)
            queued = fleet.locator("#pools tr", has_text="queued #1")
            expect(queued).to_contain_text("training_tests")
            expect(fleet.locator("#pools")).to_contain_text("2 of 2 in use")
            expect(fleet.locator("#slurm")).to_contain_text("of 20 up")
            expect(fleet.locator("#jenkins")).to_contain_text("waiting")
            expect(fleet.get_by_role("alert")).to_have_count(0)
        finally:
            seen.set()

        queued.get_by_role("link").click()
        expect(page).to_have_url(re.compile(r"/dags/training_tests/runs/manual.*/tasks/test\.train/mapped/\d"))
        expect(page.get_by_role("link", name="Rendered Templates")).to_be_visible()
        expect(page.locator("iframe[title=Fleet]")).to_have_count(0)

        check_connection_forms(page, live, sandbox.connections())
        assert run.wait() == "success"

        page.goto(live.home.url)
        fleet = open_fleet(page)
        fleet.get_by_role("link", name=run.xcom("report")["summary"]).click()
        report = fleet.frame_locator("dialog iframe")
        expect(report.locator("body")).to_contain_text("hidden-layer")
        expect(report.locator("body")).to_contain_text(run.run_id)
        report.get_by_role("link", name="Task log").first.click()
        expect(page).to_have_url(re.compile(r"/dags/training_tests/runs/manual.*/tasks/test\.train/mapped/\d"))
        expect(page.locator("iframe[title=Fleet]")).to_have_count(0)
        fleet = open_fleet(page)
        expect(fleet.locator("#reports")).to_contain_text("training_tests.yaml")

        expect(fleet.locator("html")).not_to_contain_class("dark")
        page.get_by_role("button", name="User").click()
        page.get_by_role("menuitem", name="Appearance").click()
        page.get_by_role("menuitemradio", name="Dark").click()
        expect(fleet.locator("html")).to_contain_class("dark")
        check_a_failed_resume_on_a_phone(page, fleet, live, sandbox, run)
        page.screenshot(path=tmp_path / "phone.png")

        assert {urlsplit(url).hostname for url in asked if not url.startswith("data:")} == {"127.0.0.1"}
        assert errors == []
        for address in addresses(dag_id=run.dag_id, run_id=run.run_id, task_id="report"):
            assert live.http.get(f"/mlfleet{address}").status_code == 200
            assert httpx.get(f"{live.home.url}/mlfleet{address}", trust_env=False, timeout=60).status_code == 401

        check_the_form_keeps_a_version(page, live)
        page.set_viewport_size({"width": 1440, "height": 900})
        live.api("DELETE", run.path)
        page.goto(live.home.url)
        fleet = open_fleet(page)
        fleet.get_by_role("link", name="Tests", exact=True).click()
        (link := fleet.locator(".tile a[data-report]")).click()
        expect(report.locator("body")).to_contain_text(run.run_id)
        page.screenshot(path=tmp_path / "deleted-run.png")
        fleet.get_by_role("button", name="Close").click()

        # Airflow's own polling would take the whole page to the login first.
        page.route("**/ui/**", lambda route: None)
        page.context.clear_cookies()
        link.click()
        expect(report.locator("body")).to_contain_text("You are logged out")
        page.screenshot(path=tmp_path / "logged-out.png")
        page.unroute_all(behavior="ignoreErrors")
        page.goto(
            f"{live.home.url}/mlfleet/report?{urlencode({'dag_id': run.dag_id, 'run_id': run.run_id})}&task_id=report"
        )
        submit_login(page, live.home)
        expect(page.locator("body")).to_contain_text("hidden-layer")


def check_a_failed_resume_on_a_phone(page, fleet, live, sandbox, run):
    sandbox.compute.quota = 0
    owner = Owner(
        deployment=fleet.locator("header .chip").inner_text(), dag_id=run.dag_id, task_id="plan", run_id=run.run_id
    )
    sandbox.sagemaker.add_job("still-training", script=[Phase("Training")], tags=OwnerTags(owner=owner).to_tags())
    live.trigger("slurm_resume")
    page.set_viewport_size({"width": 420, "height": 2600})
    expect(fleet.locator("#slurm")).to_contain_text("QUOTA_EXCEEDED")
    expect(fleet.locator("#slurm")).to_contain_text("demo-cpu-[0-1]")
    expect(fleet.locator("#jobs tr", has_text="still-training").get_by_role("link")).to_be_visible()
    expect(fleet.get_by_role("link", name=run.xcom("report")["summary"])).to_be_visible()
    assert unreadable(fleet.locator("html")) == []


def open_the_form(page, live, dag_id):
    live.unpause(dag_id)
    page.goto(f"{live.home.url}/dags/{dag_id}/runs")
    page.get_by_test_id("trigger-dag-button").click()
    return page.get_by_role("dialog")


def check_a_number_out_of_range_is_refused(page, live, tmp_path):
    for name, typed in (("epochs", "0"), ("least_accuracy", "95")):
        form = open_the_form(page, live, "train_and_evaluate")
        (field := form.locator(f"input[name=element_{name}]")).fill(typed)
        field.blur()
        with page.expect_response(lambda reply: reply.request.method == "POST") as sent:
            form.get_by_test_id("trigger-dag-submit").click()
        assert (sent.value.status, name in sent.value.text()) == (400, True)
        expect(field).to_have_value(typed)
        page.screenshot(path=tmp_path / f"{name}.png")
    assert live.runs("train_and_evaluate") == []


def check_the_form_keeps_a_version(page, live):
    page.set_viewport_size({"width": 1440, "height": 1200})
    form = open_the_form(page, live, "training_tests")
    form.locator("#element_variables").fill('{"tag": 1.10}')
    form.locator("#element_matrix").fill("frameworks.yaml")
    form.locator("#element_tests").fill("matmul")
    form.locator("#element_tests").blur()
    with page.expect_response(lambda reply: reply.request.method == "POST") as sent:
        form.get_by_test_id("trigger-dag-submit").click()
    (run,) = (run for run in live.runs("training_tests") if run.run_id == sent.value.json()["dag_run_id"])
    run.wait_for("plan", "success")
    assert (run.xcom("plan", "run")["variables"]["tag"], run.xcom("plan", "run")["record"]) == ("1.10", False)
    run.mark("failed")


def trigger_from_the_form(page, live, tmp_path):
    form = open_the_form(page, live, "training_tests")
    expect(form).to_contain_text("The names of the tests to run")
    expect(form).to_contain_text("Yes, unless the run has a supersede key")
    form.get_by_text("Feed the baselines").scroll_into_view_if_needed()
    page.screenshot(path=tmp_path / "form.png")
    form.get_by_test_id("trigger-dag-submit").click()
    wait_until(lambda: live.runs("training_tests"), "the form's run", 120, interval=0.5)
    expect(form).to_have_count(0)
    return live.runs("training_tests")[0]


def check_connection_forms(page, live, connections):
    """Store each connection and one with a wrong token, open its form, and press Test on both."""
    labels = {
        "aistore": ("Proxy (name or URL)", "CA certificate (path)"),
        "slurm": ("slurmrestd host or URL", "Transport"),
    }
    for kind, (standard, extra) in labels.items():
        fields = dict(connections[f"{kind}_default"])
        fields["extra"] = json.dumps(fields.get("extra", {}))
        for name, changes, works in ((f"{kind}_right", {}, True), (f"{kind}_wrong", {"password": "expired"}, False)):
            live.api("POST", "/connections", fields | changes | {"connection_id": name})
            page.goto(f"{live.home.url}/connections")
            row = page.get_by_role("row").filter(has_text=name)
            with page.expect_response("**/connections/test") as tested:
                row.get_by_role("button", name="Test Connection").click()
            assert tested.value.json()["status"] is works, tested.value.json()
        row.get_by_role("button", name="Edit Connection").click()
        expect(page.get_by_role("dialog")).to_contain_text(standard)
        expect(page.get_by_role("dialog")).to_contain_text(extra)
