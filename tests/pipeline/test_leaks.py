"""A token in every field that can hold one, and a failing suite on both backends, from CI to an owner's inbox."""

import json
import os
import shutil
import sys
from pathlib import Path

import pytest

from mlfleet.cli.up import login_variables
from mlfleet.sandbox.processes import Child, end
from mlfleet.sandbox.world import Sandbox
from tests.programs import ROOT
from tests.slurm.controller.lab import Lab, require_slurm
from tests.testjobs.inboxes import inboxes

PLACES = ["named", "set", "declared", "environment", "argument", "nested", "address", "config", "export"]
TOKENS = {place: f"planted{number}{place}" for number, place in enumerate(PLACES)}
#: It quotes all that it was given, wherever a script can say something.
SCRIPT = """
import os, pathlib, re, sys
said = " ".join(sorted(set(re.findall(r"planted[0-9]\\w+", repr([os.environ, sys.argv])))))
print("tokens:", len(said.split()), said)
print("loss:", said)
case = f'<testcase name="{said}"><failure message="{said}">{said}</failure><system-out>{said}</system-out></testcase>'
out = pathlib.Path(os.environ["SM_OUTPUT_DATA_DIR"])
(out / "junit.xml").write_text(f"<testsuite><!-- {said} -->{case}</testsuite>")
(out / "results.json").write_text('{"score": "%s"}' % said)
if os.environ["CRASH"] == "yes":
    raise ValueError(said)
"""
MATRIX = {
    "role": "arn:aws:iam::123456789012:role/training",
    "pool_bucket": "mlfleet-pool",
    "artifacts": "s3://mlfleet-artifacts/leaks",
    "poll_interval": 1,
    "owners": {"vision": {"notify": "vision"}},
    "variables": {"hf_token": "", "db_password": TOKENS["declared"]},
    "defaults": {
        "owner": "vision",
        "script": "leaks/main.py",
        "axes": {"crash": ["yes", "no"]},
        "junit": "junit.xml",
        "metrics": {"loss": {"max": 1}, "score": {"file": "results.json"}},
        "secrets": {"HUB": "hub"},
        "environment": {
            "CRASH": "${crash}",
            "WANDB_KEY": TOKENS["environment"],
            "INDEX": f"https://me:{TOKENS['address']}@example.invalid",
            "DATABASE": "${db_password}",
            "PATH": f"{Path(sys.executable).parent}:{os.defpath}",
        },
        "hyperparameters": {
            "api_key": TOKENS["argument"],
            "login": "${hf_token}",
            "tracker": {"password": TOKENS["nested"]},
        },
    },
    "tests": [
        {
            "name": "cloud",
            "image": "image",
            "instance_type": "ml.m5.large",
            "config": {"Environment": {"API_TOKEN": TOKENS["config"]}},
        },
        {"name": "cluster", "runs_on": "slurm", "slurm": {"options": {"export": f"ALL,API_TOKEN={TOKENS['export']}"}}},
    ],
}


def leaks(places):
    return sorted(
        f"{token} in {name}" for name, data in places.items() for token in TOKENS if TOKENS[token].encode() in data
    )


@pytest.mark.live
def test_a_planted_token_is_nowhere_that_we_store_or_show(live_airflow, dags, tmp_path):
    require_slurm()
    include = shutil.copytree(ROOT / "include", tmp_path / "include")
    (include / "leaks").mkdir()
    (include / "leaks" / "main.py").write_text(SCRIPT)
    (include / "leaks.json").write_text(json.dumps(MATRIX))
    (ci := tmp_path / "ci").mkdir()
    (tmp_path / "slurm").mkdir()
    settings = {
        "AIRFLOW__MLFLEET__INCLUDE_FOLDER": str(include),
        "AIRFLOW__SCHEDULER__USE_JOB_SCHEDULE": "false",
        "AIRFLOW_VAR_HUB": TOKENS["named"],
    }
    with Sandbox(include, fleets=False) as sandbox, inboxes() as inbox, Lab(tmp_path / "slurm", "lab-cpu-0") as lab:
        lab.power_up("lab-cpu-0")
        connections = sandbox.aws.connections() | {"vision": inbox.connection, "slurm_default": lab.connection()}
        with live_airflow(connections, dags, settings) as live:
            live.unpause("training_tests")
            flags = f"--matrix leaks.json --set hf_token={TOKENS['set']} --record --junit out.xml --html out.html"
            command = [sys.executable, "-m", "mlfleet", "test", *flags.split()]
            child = Child(command, env={"PATH": os.defpath} | login_variables(live), log=ci / "console", cwd=ci)
            try:
                assert child.process.wait(600) == 1, child.tail(60)
            finally:
                end([child], grace=0)
            (run,) = live.runs("training_tests")
            assert run.wait() == "failed"
            assert [test["verdict"] for test in run.xcom("report")["tests"]] == ["test failed"] * 4
            link = live.api("GET", f"{run.path}/taskInstances/report/links")["extra_links"]["Report"]
            places = {"the linked page": live.http.get(link).content}
            # The database with its write-ahead log, where deleted rows linger, and every component's and task's log.
            home = [path for path in live.home.folder.rglob("*") if path.is_file()]
            places |= {str(path): path.read_bytes() for path in (*home, *ci.iterdir())}
        s3 = sandbox.aws.client("s3")
        for bucket in ("mlfleet-pool", "mlfleet-artifacts"):
            for each in s3.list_objects_v2(Bucket=bucket)["Contents"]:
                places[each["Key"]] = s3.get_object(Bucket=bucket, Key=each["Key"])["Body"].read()
        (mail,), (post,) = inbox.mails, inbox.webhook.posts
        places |= {"the mail": mail.get_content().encode(), "the webhook": json.dumps(post).encode()}

    assert leaks(places) == []
    # Each script got all eight of its tokens, and each kind of place did quote it.
    assert places["the linked page"].count(b"tokens: 8 *** ***") == 4
    for kind in ("airflow.db", "attempt=1.log", "console", "out.xml", "/jobs/", "resource_pool/", "the mail"):
        assert any(b"*** ***" in data for name, data in places.items() if kind in name), kind
    assert any(b'"hf_token":"***"' in data for name, data in places.items() if "/history/" in name)
