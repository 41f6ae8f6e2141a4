"""``mlfleet test``: its exit codes, and what it does when Airflow or the person running it does not cooperate."""

import base64
import gzip
import math
import os
import signal
import subprocess
import sys
from xml.etree import ElementTree

import pytest

from mlfleet import cli
from mlfleet.cli import following
from mlfleet.core import sealing
from mlfleet.sandbox.faults import Fault, Rule
from tests.cli.rest_api import RestApi


@pytest.fixture
def api(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(following, "POLL_SECONDS", 0.01)
    with RestApi() as api:
        for name, value in {"URL": api.url, "USER": "ci", "PASSWORD": "secret"}.items():
            monkeypatch.setenv(f"MLFLEET_AIRFLOW_{name}", value)
        yield api


@pytest.fixture
def mlfleet(capsys):
    def run(*arguments):
        return cli.main(["test", *arguments]), "".join(capsys.readouterr())

    return run


def report(api, status="passed", verdict="passed", reason=""):
    test = {"name": "resnet", "verdict": verdict, "reason": reason, "quarantine": False, "queue_seconds": 61}
    test |= {"fails_the_run": status != "passed", "metrics": {"loss": 0.25, "accuracy": None}}
    api.push("report", "return_value", {"status": status, "summary": "1 test", "tests": [test], "html_uri": "s3://a/b"})
    api.push("report", "junit", "<testsuites name='é'/>")
    api.push("report", "html", "<p>é</p>")


def test_it_starts_the_run_shows_it_and_saves_its_report(api, mlfleet, tmp_path):
    report(api)
    api.push("plan", "names", [f"cell-{number}" for number in range(150)])
    for index in range(150):
        api.push("test.train", "status", "Training", index)
    flags = "--matrix a.yaml --tag pr --set tag=a=b --supersede 7 --no-record --junit out/j.xml --html r.html"
    code, output = mlfleet("resnet", *flags.split())
    (run,) = api.runs.values()
    conf = {"matrix": "a.yaml", "tags": ["pr"], "variables": {"tag": "a=b"}, "supersede": "7", "record": False}
    assert (code, run["conf"]) == (0, conf | {"tests": ["resnet"]})
    assert [line.split()[2] for line in output.splitlines() if "Training" in line] == [f"cell-{n}" for n in range(150)]
    assert "resnet passed 0:01:01 loss 0.25, accuracy none" in " ".join(output.split())
    saved = [(tmp_path / name).read_text("utf-8") for name in ("out/j.xml", "r.html")]
    assert saved == ["<testsuites name='é'/>", "<p>é</p>"]


def test_a_secret_variable_is_sent_encrypted_or_not_at_all(api, mlfleet):
    report(api)
    flags = "--set", "hf_token=s3cr3t-v4lue", "--set", "tag=pr-17"
    api.dag["params"]["variables"] = {"schema": {}}
    code, output = mlfleet(*flags)
    assert (code, api.runs, "has no key by which to encrypt" in output) == (2, {}, True)
    api.dag["params"]["variables"] = {"schema": {sealing.KEY_IN_SCHEMA: sealing.public_key("key")}}
    assert mlfleet(*flags)[0] == 0
    (sent,) = (run["conf"]["variables"] for run in api.runs.values())
    assert (sent["tag"], "s3cr3t" in sent["hf_token"]) == ("pr-17", False)
    assert sealing.unseal(sent, "key", sealing.FOR_A_RUN)["hf_token"] == "s3cr3t-v4lue"


def test_a_junit_file_that_came_in_parts_is_saved_whole(api, mlfleet, tmp_path):
    report(api)
    packed = gzip.compress(whole := b"<testsuites>" + b"<testcase/>" * 1000 + b"</testsuites>")
    for number, part in enumerate((packed[:20], packed[20:])):
        api.push("report", f"junit_part_{number}", base64.b64encode(part).decode())
    assert (mlfleet("--junit", "j.xml")[0], (tmp_path / "j.xml").read_bytes()) == (0, whole)


def test_a_status_is_shown_under_its_tests_name(api, mlfleet):
    api.push("plan", "names", ["steady", "suspect"])
    api.push("test.train", "status", "Job 2 (confirmation): Training", 1)
    assert " s suspect Job 2 (confirmation): Training" in " ".join(mlfleet()[1].split())


@pytest.mark.parametrize(
    ("status", "verdict", "expected"),
    [("failed", "test failed", 1), ("failed", "regressed", 1), ("no verdict", "no capacity", 3)],
)
def test_the_exit_code_is_the_verdict(api, mlfleet, status, verdict, expected):
    report(api, status, verdict, "exit 1\n::set-output name=x::\x1b[2J")
    code, output = mlfleet()
    assert code == expected
    assert "\nresnet: exit 1 ::set-output name=x:: [2J\n" in output


def test_a_superseded_run_says_so_and_gives_no_verdict(api, mlfleet):
    report(api, "failed", "test failed")
    api.push("supersede", "superseded_by", "ci__later")
    code, output = mlfleet("--supersede", "7")
    assert (code, output.splitlines()[-1]) == (3, "mlfleet test: Superseded by the newer run ci__later")


@pytest.mark.parametrize(("kind", "expected"), [("wrong_request", 2), ("timed_out", 3)])
def test_a_failed_plan_replaces_an_earlier_runs_files_with_its_cause(api, mlfleet, tmp_path, kind, expected):
    api.ends = kind != "wrong_request"  # A refusal does not wait for the run's last tasks.
    api.push("plan", "outcome", {"kind": kind, "message": "there is no variable 'tga'"})
    for name in ("j.xml", "r.html"):
        (tmp_path / name).write_text("yesterday's")
    assert mlfleet("--junit", "j.xml", "--html", "r.html")[0] == expected
    assert "no variable 'tga'" in ElementTree.parse("j.xml").find(".//error").get("message")
    assert not (tmp_path / "r.html").exists()


@pytest.mark.parametrize(
    ("arguments", "dag", "environment", "cause"),
    [
        (["--set", "tag"], {}, {}, "--set: 'tag' is not NAME=VALUE"),
        (["--tag", ""], {}, {}, "--tag: it is empty"),
        (["--timeout", "soon"], {}, {}, "--timeout: 'soon' is not a duration"),
        (["--junit", "."], {}, {}, "--junit: cannot write"),
        (["--url", "airflow.example"], {}, {}, "--url: give the address"),
        (["--url", "http://ci:secret@127.0.0.1:9"], {}, {}, "with no login in it"),
        (["--dag", "other"], {}, {}, "has no DAG 'other'"),
        ([], {"is_paused": True}, {}, "is paused"),
        (["--set", "tag=x"], {"params": {"tests": {}}}, {}, "has no param 'variables'"),
        ([], {}, {"URL": ""}, "Give --url"),
        ([], {}, {"USER": ""}, "There is no login"),
        ([], {}, {"PASSWORD": "secret!"}, "Invalid credentials; check MLFLEET_AIRFLOW_USER"),
        ([], {}, {"USER": "", "TOKEN": "secret"}, "Invalid JWT token; check MLFLEET_AIRFLOW_TOKEN"),
        ([], {}, {"TOKEN": "secret\nmore"}, "holds a line break"),
    ],
)
def test_a_wrong_request_starts_nothing(api, mlfleet, monkeypatch, arguments, dag, environment, cause):
    api.dag |= dag
    for name, value in environment.items():
        monkeypatch.setenv(f"MLFLEET_AIRFLOW_{name}", value)
    code, output = mlfleet(*arguments)
    assert (code, api.runs) == (2, {})
    assert cause in output
    assert "secret" not in output


@pytest.mark.parametrize("fault", [Fault.LOSE_REPLY, Fault.ERROR_AFTER, Fault.DROP])
def test_a_lost_reply_starts_no_second_run(api, mlfleet, fault):
    report(api)
    api.faults.inject(fault, "POST dagRuns")
    assert (mlfleet()[0], len(api.runs), api.faults.count("POST dagRuns")) == (0, 1, 2)


def test_a_restart_that_voids_the_token_is_ridden_out(api, mlfleet):
    report(api)
    api.faults.add(Rule("GET dagRuns", Fault.ERROR, times=2, status=503, after=lambda _: setattr(api, "token", "new")))
    code, output = mlfleet()
    assert (code, output.count("answers HTTP 503; trying again")) == (0, 1)


def test_a_long_outage_gives_no_verdict_and_names_the_run(api, mlfleet):
    api.faults.inject(Fault.DROP, "GET dagRuns", times=math.inf)
    code, output = mlfleet("--patience", "0")
    assert code == 3
    assert f"The run may still be going: {api.url}/dags/training_tests/runs/ci__" in output


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
@pytest.mark.parametrize("during", ["POST dagRuns", "GET xcomEntries"])
def test_an_interruption_ends_the_run(api, mlfleet, number, during):
    api.ends = False
    api.faults.add(Rule(during, before=lambda _: os.kill(os.getpid(), number)))
    assert mlfleet()[0] == 128 + number
    (run,) = api.runs.values()
    assert (run["state"], run["note"]) == ("failed", f"mlfleet test stopped this run by {number.name}")


def test_a_timeout_ends_the_run(api, mlfleet):
    api.ends = False
    assert (mlfleet("--timeout", "0.05")[0], [run["state"] for run in api.runs.values()]) == (3, ["failed"])


def test_it_loads_neither_airflow_nor_an_aws_sdk():
    check = "import sys, mlfleet.cli.test; sys.exit(bool({'airflow', 'botocore'} & sys.modules.keys()))"
    assert subprocess.run([sys.executable, "-c", check]).returncode == 0
