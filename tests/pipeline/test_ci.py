"""``mlfleet test`` against one live Airflow that has no AIStore connection. The stories run side by side."""

import json
import os
import re
import shutil
import signal
import sys
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from urllib.parse import unquote
from xml.etree import ElementTree

import pytest

from mlfleet.cli.up import login_variables
from mlfleet.core.aws.account import Aws
from mlfleet.core.clients.shared import run_sync
from mlfleet.core.clock import utcnow
from mlfleet.pool.inventory import list_pools
from mlfleet.sandbox.processes import Child, end, wait_until
from mlfleet.sandbox.world import Sandbox
from mlfleet.testjobs.history.records import RunRecord
from mlfleet.testjobs.history.store import History
from tests.programs import ROOT
from tests.slurm.controller.lab import Lab, require_slurm
from tests.testjobs.inboxes import inboxes

PATIENCE = 900
#: Each job takes the next value from a file.
MEASURES = """
import json, os, pathlib
file = pathlib.Path(os.environ["VALUES"])
first, *rest = json.loads(file.read_text())
file.write_text(json.dumps(rest))
print(f"throughput={first}")
"""


class Site:
    """An include folder with the shipped example and more matrices, and the commands that are run on it."""

    def __init__(self, folder):
        self.folder, self.commands, self.values = folder, [], folder / "values.json"
        self.include = shutil.copytree(ROOT / "include", folder / "include")
        sleeper = {"instance_type": "ml.c5.large", "instances": 2}
        self._write("sleeps", "import time; time.sleep(3600)", {"name": "nap-a"} | sleeper, {"name": "nap-b"} | sleeper)
        bench = {"name": "bench", "instance_type": "ml.r5.large", "environment": {"VALUES": str(self.values)}}
        on_slurm = {"name": "branch-slurm", "runs_on": "slurm", "slurm": {"pyxis": False}}
        tests = ({"name": "branch-aws", "instance_type": "ml.t3.large"}, on_slurm)
        scored = [test | {"metrics": {"score": {"min": 5}}} for test in tests]
        self._write(
            "branches",
            "print('score=7')",
            *scored,
            on_slurm | {"name": "branch-same", "script": "same/main.py"},
            uploads=True,
        )
        (self.include / "same").mkdir()
        (self.include / "same" / "main.py").write_text("print('fine')")
        self._write("naps", "import time; time.sleep(3600)", {"name": "doze", "instance_type": "ml.c4.xlarge"})
        self._write("nights", MEASURES, bench | {"metrics": {"throughput": {"better": "higher", "tolerance": "5%"}}})

    def _write(self, name, script, *tests, **settings):
        (self.include / name).mkdir()
        (self.include / name / "main.py").write_text(script)
        matrix = {
            "role": "arn:aws:iam::123456789012:role/training",
            "pool_bucket": "mlfleet-pool",
            "artifacts": f"s3://mlfleet-artifacts/{name}",
            "poll_interval": 1,
            "owners": {"vision": {"notify": "vision"}},
            "defaults": {"owner": "vision", "image": "image", "script": f"{name}/main.py"},
            "tests": tests,
        }
        (self.include / f"{name}.json").write_text(json.dumps(matrix | settings))

    def start(self, name, arguments, checkout=None):
        # No AWS credentials, and nothing of Airflow's but its address and a login.
        env = {"PATH": os.defpath} | login_variables(self.live)
        command = [sys.executable, "-m", "mlfleet", "test", *arguments.split()]
        self.commands.append(
            child := Child(command, env=env, log=self.folder / f"{name}.log", cwd=checkout or self.folder)
        )
        return child

    def jobs(self, prefix):
        return [job for name, job in list(self.sandbox.sagemaker.jobs.items()) if name.startswith(prefix)]


def ends_with(code, command):
    assert command.process.wait(PATIENCE) == code, command.tail(60)
    return command.tail(1000)


def until_it_trains_and_queues(command):
    def seen():
        return not command.running or all(
            words in command.tail(99) for words in ("InProgress: Training", "in the queue")
        )

    wait_until(seen, "a job and a queued ticket", PATIENCE, 0.5)
    assert command.running, command.tail()


def the_example_passes(site):
    wrong = site.start("wrong", "--matrix frameworks.yaml --set tga=X")
    output = ends_with(0, site.start("example", "--matrix frameworks.yaml --set tag=X --junit out.xml --html out.html"))
    assert "12 passed" in output
    jobs = [job for prefix in ("allreduce", "matmul", "checks") for job in site.jobs(prefix)]
    images = {job.request["AlgorithmSpecification"]["TrainingImage"].rpartition(":")[2] for job in jobs}
    assert (len(jobs), images) == (12, {"X-py311", "X-py312"})
    cases = ElementTree.parse(site.folder / "out.xml").findall(".//testcase")
    assert sum(case.get("name").startswith("test_a_linear_system") for case in cases) == 8
    assert "pytorch-training:X-py312" in (site.folder / "out.html").read_text()
    assert "did you mean 'tag'" in ends_with(2, wrong)


def a_newer_run_ends_the_older_and_ctrl_c_ends_that(site):
    until_it_trains_and_queues(older := site.start("older", "--matrix sleeps.json --supersede pr-7"))
    newer = site.start("newer", "--matrix sleeps.json --supersede pr-7")
    output = ends_with(3, older)
    run_id = re.search(r"Superseded by the newer run (\S+)", output)[1]
    assert f"nap-a: the newer run {run_id} superseded this one" in output
    until_it_trains_and_queues(newer)
    assert [job.tags["mlfleet:run_id"] for job in site.jobs("nap") if job.live] == [run_id]
    newer.process.send_signal(signal.SIGINT)
    assert "2 stopped" in ends_with(130, newer)
    wait_until(lambda: [job.status for job in site.jobs("nap")] == ["Stopped"] * 2, "both jobs to stop")


def only_a_real_drop_reaches_its_owner(site):
    def night(name, values, code):
        site.values.write_text(json.dumps(values))
        output = ends_with(code, site.start(name, "--matrix nights.json"))
        assert site.values.read_text() == "[]", output
        return output

    for back, value in enumerate((1004, 991, 1010, 997, 1002), 1):
        test = {"name": "bench", "instance_type": "ml.r5.large", "verdict": "passed"}
        tests = [test | {"metrics": [{"name": "throughput", "value": value}]}]
        record = RunRecord(run_id=f"earlier {back}", started_at=utcnow() - timedelta(days=back), tests=tests)
        run_sync(History(Aws(), "s3://mlfleet-artifacts/nights").write(record))
    night("steady", [995], 0)
    assert "was a one-off" in night("slow", [800, 1001], 0)
    assert (site.inbox.mails, site.inbox.webhook.posts) == ([], [])
    night("drop", [850, 846, 853], 1)
    (mail,), (post,) = site.inbox.mails, site.inbox.webhook.posts
    assert mail["Subject"] == post["title"] == "Training tests of vision: bench regressed"
    assert "below its baseline" in post["message"]
    link = mail.get_content().split()[-1]
    assert "3 jobs gave 850, 846, 853" in site.live.http.get(link).text
    (run,) = (run for run in site.live.runs("training_tests") if run.run_id in post["message"])
    run.clear("report", "notify")
    run.wait_for("notify", "success", timeout=PATIENCE)
    assert (run.wait(), run.task("notify")["try_number"]) == ("failed", 2)
    assert (len(site.inbox.mails), len(site.inbox.webhook.posts)) == (1, 1)


def a_branch_fails_where_main_passes(site):
    branch = site.folder / "branch"
    include = shutil.copytree(site.include, branch / "include")
    # Either change alone would pass.
    (include / "branches" / "main.py").write_text("print('score=6')")
    matrix = include / "branches.json"
    matrix.write_text(matrix.read_text().replace('"min": 5', '"min": 6.5'))
    main = site.start("main", "--matrix branches.json", branch)
    upload = site.start("upload", "--matrix branches.json --upload --markdown summary.md", branch)
    output = ends_with(0, main)
    assert "3 passed" in output
    assert "This checkout was not tested" in output
    assert "it differs from them in branches.json, branches/." in output
    output = ends_with(1, upload)
    for name in ("branch-aws", "branch-slurm"):
        assert f"{name}: score is 6, below 6.5" in output
        assert f"**Test failed**: `{name}`" in (branch / "summary.md").read_text()
    link = re.search(r"http\S+/runs/\S+", output)[0]
    (run,) = (run for run in site.live.runs("training_tests") if run.run_id == unquote(link.rpartition("/")[2]))
    assert (run.xcom("report", "plain_return_value")["recorded"], run.xcom("notify", "upload_0")) == (False, None)

    (include / "branches" / "main.py").write_text("print('score=8')")
    output = ends_with(0, site.start("again", f"--again {link} --upload", branch))
    assert "3 passed" in output
    assert f"branch-same: It passed in the run {run.run_id}" in output


def a_killed_command_leaves_its_time_limit_behind(site):
    command = site.start("killed", "--matrix naps.json --timeout 60")
    wait_until(lambda: "/runs/" in command.tail() or not command.running, "the run", PATIENCE, 0.2)
    command.process.kill()
    run_id = unquote(re.search(r"/runs/(\S+)", command.tail())[1])
    (run,) = (run for run in site.live.runs("training_tests") if run.run_id == run_id)
    assert (run.wait(PATIENCE), run.xcom("supersede", "plain_overdue_after")) == ("failed", 60)
    wait_until(lambda: not any(job.live for job in site.jobs("doze")), "its job to stop")


@pytest.mark.live
@pytest.mark.long
def test_a_team_runs_its_suite_from_ci(live_airflow, dags, connect, tmp_path, tmp_path_factory, subtests):
    require_slurm()
    site = Site(tmp_path)
    stories = (
        the_example_passes,
        a_newer_run_ends_the_older_and_ctrl_c_ends_that,
        only_a_real_drop_reaches_its_owner,
        a_branch_fails_where_main_passes,
        a_killed_command_leaves_its_time_limit_behind,
    )
    settings = {
        # The backend takes every XCom, and the REST API gives only its address.
        "AIRFLOW__CORE__XCOM_BACKEND": "airflow.providers.common.io.xcom.backend.XComObjectStorageBackend",
        "AIRFLOW__COMMON_IO__XCOM_OBJECTSTORAGE_PATH": (tmp_path / "xcom").as_uri(),
        "AIRFLOW__COMMON_IO__XCOM_OBJECTSTORAGE_THRESHOLD": "0",
        "AIRFLOW__MLFLEET__INCLUDE_FOLDER": str(site.include),
        "AIRFLOW__SCHEDULER__USE_JOB_SCHEDULE": "false",
        "AIRFLOW__DAG_PROCESSOR__MIN_FILE_PROCESS_INTERVAL": "3600",
    }
    slurm = Lab(tmp_path_factory.mktemp("slurm"), "lab-cpu-0", cpus=4)
    with Sandbox(site.include, fleets=False) as site.sandbox, inboxes() as site.inbox, slurm:
        connect(site.sandbox.aws.connections())
        slurm.power_up("lab-cpu-0")
        others = {"vision": site.inbox.connection, "slurm_default": slurm.connection(transport="local")}
        connections = site.sandbox.aws.connections() | others
        with live_airflow(connections, dags, settings) as site.live, ThreadPoolExecutor() as threads:
            site.live.unpause("training_tests")
            try:
                for story, told in [(story, threads.submit(story, site)) for story in stories]:
                    with subtests.test(story.__name__):
                        told.result()
            finally:
                end(site.commands, grace=0)
            assert site.live.api("GET", "/variables", variable_key_pattern="supersede")["variables"] == []
        pools = run_sync(list_pools(Aws(), site.sandbox.pool_bucket))
        assert [ticket for pool in pools for ticket in pool.holders + pool.waiting] == []
