"""What ``mlfleet test`` does for a pull request: uploads, repeats, summaries, logins that expire, and time limits."""

import base64
import json
import os

import pytest

from mlfleet.cli import markdown
from mlfleet.core import sealing
from mlfleet.sandbox.faults import Fault, Rule
from mlfleet.testjobs.matrix import checkout
from tests.cli.rest_api import FERNET_KEY
from tests.cli.test_test import api, mlfleet, report  # noqa: F401
from tests.testjobs.samples import matrix

# ruff: noqa: F811


@pytest.fixture
def code(tmp_path):
    (folder := tmp_path / "include" / "code").mkdir(parents=True)
    (folder / "main.py").write_text("print(1)")
    (folder.parent / "suite.json").write_text(json.dumps(matrix({"name": "one", "script": "code/main.py"})))
    return folder


def last_conf(api):
    return list(api.runs.values())[-1]["conf"]


def test_an_upload_goes_sealed_and_in_parts_through_a_lost_reply(api, mlfleet, code, tmp_path):
    report(api)
    (code / "data").write_bytes(data := os.urandom(700_000))
    (code / "deploy.pem").write_text("private")
    api.faults.inject(Fault.LOSE_REPLY, "POST xcomEntries")
    status, output = mlfleet("--upload")
    assert (status, last_conf(api)) == (0, {"upload": 2})
    assert output.index("deploy.pem") < output.index("Sending 3 files")
    parts = [api.xcom["notify", f"upload_{number}", -1][0] for number in range(2)]
    assert all(sealing.is_sealed(part) and len(part) < 1_000_000 for part in parts)
    archive = b"".join(map(base64.b64decode, sealing.unseal(parts, FERNET_KEY, checkout.SEALED_FOR)))
    assert (checkout.unpack(archive, tmp_path / "sent") / "code" / "data").read_bytes() == data


def test_an_upload_that_may_not_be_posted_ends_its_run(api, mlfleet, code):
    api.ends = False
    api.faults.add(Rule("POST xcomEntries", Fault.ERROR, times=2, status=403))
    assert (mlfleet("--upload")[0], [run["state"] for run in api.runs.values()]) == (2, ["failed"])


def test_a_checkout_that_was_not_tested_is_named(api, mlfleet, code, tmp_path):
    report(api)
    api.push("plan", "digests", {"matrix": "suite.json", "digest": "", "code": [["code/main.py", None, ""]]})
    status, output = mlfleet("--markdown", "pr.md")
    said = (
        "This checkout was not tested: the files on Airflow's side ran, and it differs from them in suite.json, code/."
    )
    assert (status, said in output, said in (tmp_path / "pr.md").read_text()) == (0, True, True)


def test_again_repeats_the_earlier_request_without_its_key(api, mlfleet):
    report(api)
    conf = {"matrix": "a.yaml", "tags": ["pr"], "variables": '{"tag": 1.10, "b": 1}', "supersede": "7", "tests": None}
    api.runs["ci__1:2"] = {"state": "failed", "conf": conf}
    assert mlfleet("--again", f"{api.url}/dags/training_tests/runs/ci__1%3A2", "--set", "b=2")[0] == 0
    assert last_conf(api) == {
        "matrix": "a.yaml",
        "tags": ["pr"],
        "variables": {"tag": "1.10", "b": "2"},
        "again": "ci__1:2",
    }


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["--again", "none"], "has no run 'none'"),
        (["--again", "going"], "has not ended"),
        (["--again", "branch"], "tested an upload; add --upload"),
        (["--again", ""], "--again: it is empty"),
        (["--upload"], "has no file 'suite.json'"),
        (["--upload", "--record"], "never feeds the baselines"),
        (["--token-command", "echo hunter2; echo no login >&2; exit 7"], "--token-command: it exited with 7: no login"),
        (["--token-command", "echo Your token; echo hunter2"], "must print just the token"),
    ],
)
def test_a_wrong_request_starts_nothing(api, mlfleet, tmp_path, arguments, cause):
    api.ends, api.runs = False, {"going": {"state": "running"}, "branch": {"state": "failed", "conf": {"upload": 1}}}
    status, output = mlfleet(*arguments, "--markdown", "pr.md")
    assert (status, len(api.runs), cause in output, "hunter2" in output) == (2, 2, True, False)
    assert cause in (tmp_path / "pr.md").read_text()


def test_a_token_that_expires_is_renewed_in_time_to_stop_the_run(api, mlfleet, monkeypatch, tmp_path):
    monkeypatch.delenv("MLFLEET_AIRFLOW_USER")
    (tmp_path / "token").write_text("first\n")

    def expire(_):
        api.token = "second"
        (tmp_path / "token").write_text("second\n")

    api.ends = False
    api.faults.add(Rule("POST dagRuns", after=expire))
    assert mlfleet("--token-command", "echo >> calls; cat token", "--timeout", "0.05")[0] == 3
    assert ([run["state"] for run in api.runs.values()], (tmp_path / "calls").read_text()) == (["failed"], "\n\n")


def test_the_time_limit_goes_with_the_run_if_its_dag_takes_one(api, mlfleet):
    report(api, "no verdict", "stopped")
    api.push("supersede", "overdue_after", 100)
    status, output = mlfleet("--timeout", "100")
    assert (status, last_conf(api), "stopped after 100 s" in output) == (3, {"time_limit": 100}, True)
    del api.dag["params"]["time_limit"]
    assert (mlfleet("--timeout", "100")[0], last_conf(api)) == (3, {})


def test_an_xcom_backends_address_is_never_saved_as_the_report(api, mlfleet, tmp_path):
    report(api)
    api.push("report", "junit", "s3://xcom/1")
    assert mlfleet("--junit", "j.xml")[0] == 3
    assert "upgrade mlfleet in Airflow</error>" in (tmp_path / "j.xml").read_text()
    api.push("report", "plain_junit", "<testsuites/>")
    assert (mlfleet("--junit", "j.xml")[0], (tmp_path / "j.xml").read_text()) == (0, "<testsuites/>")


@pytest.mark.parametrize("text", ["\n::error::x", "\r::error::x", "\x1b[2J", "\x9b2J", " ##[error]x", "##vso[task.x]"])
def test_a_refusal_stays_text(api, mlfleet, text):
    api.push("plan", "names", ["::error::named"])
    api.push("test.train", "status", "Training", 0)
    api.push("plan", "outcome", {"kind": "wrong_request", "message": f"no key a{text}"})
    status, output = mlfleet()
    assert (status, "no key a" in output) == (2, True)
    for line in output.splitlines():
        assert (line.isprintable(), line.lstrip().startswith("::"), "##" in line) == (True, False, False)


def summary_of(*tests):
    usual = {"verdict": "passed", "reason": "", "quarantine": False, "fails_the_run": False, "metrics": {"loss": 0.5}}
    result = {"status": "failed", "summary": "some", "tests": [usual | test for test in tests]}
    return markdown.summary(result, "https://airflow.example/runs/a(b)", [])


def test_a_summary_leads_with_the_failure_and_its_cause_and_renders_no_markup():
    from markdown_it import MarkdownIt

    hostile = "`a` | @all <img src=x> [b](https://c)\n# d ``"
    notes = ["The cause is the image.", "The first bad build is nightly-7."]
    failed = {"name": hostile, "verdict": "regressed", "reason": hostile, "fails_the_run": True, "notes": notes}
    page = MarkdownIt().enable("table").render(summary_of({"name": hostile}, failed))
    assert page.index("Regressed") < page.index(notes[0]) < page.index(notes[1]) < page.index("<table>")
    assert [page.count(tag) for tag in ("<a ", "<img", "<h1", "<td>")] == [1, 0, 0, 3]
    assert all("@all" not in part.partition("<code>")[0] for part in page.split("</code>"))


def test_the_summary_of_a_large_suite_fits_a_comment():
    failed = {"verdict": "test failed", "reason": "x" * 5000, "fails_the_run": True}
    page = summary_of(*({"name": f"test-{number}"} | failed for number in range(500)))
    assert (len(page) < 65_536, page.endswith("more tests.\n")) == (True, True)
