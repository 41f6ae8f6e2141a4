"""From a moved tag to the culprit in the owner's message, with a real registry and a live Airflow."""

import json
import os
import subprocess
import sys

import pytest

from mlfleet.cli.up import login_variables
from mlfleet.core.aws.account import Aws
from mlfleet.core.clients.shared import run_sync
from mlfleet.core.clock import utcnow
from mlfleet.sandbox.images import Contents
from mlfleet.sandbox.processes import wait_until
from mlfleet.sandbox.world import Sandbox
from mlfleet.testjobs.cause.operators import AnswerOperator, PlanQuestionOperator
from mlfleet.testjobs.cause.questions import plan_search
from mlfleet.testjobs.history.records import RunRecord
from mlfleet.testjobs.history.store import History
from mlfleet.testjobs.run.operators import RunTestOperator
from tests.janitor.yard import hurry
from tests.testjobs.inboxes import inboxes
from tests.testjobs.registries import real_registry

ARTIFACTS = "s3://mlfleet-artifacts/nights"


def contents(build):
    """The fourth build is slower, and has another nccl. Each has another tqdm than the first."""
    packages = {"nccl": "2.23" if build >= 3 else "2.21", "tqdm": "4.1" if build else "4.0"}
    return Contents(environment={"SPEED": "89" if build >= 3 else "100"}, packages=packages)


@pytest.mark.live
def test_the_owner_is_told_the_build_and_its_package(live_airflow, dags, settings, tmp_path, connect):
    (include := tmp_path / "include").mkdir()
    (include / "bench").mkdir()
    (include / "bench/main.py").write_text("import os\nprint('speed=' + os.environ['SPEED'])")
    with real_registry(tmp_path) as registry, inboxes() as inbox:
        test = {"name": "bench", "owner": "vision", "script": "bench/main.py", "instance_type": "ml.m5.large"}
        test |= {"image": f"{registry.host}/train:${{tag}}", "metrics": {"speed": {"better": "higher"}}}
        matrix = {"role": "arn:aws:iam::123456789012:role/training", "pool_bucket": "mlfleet-pool", "schedule": None}
        matrix |= {"artifacts": ARTIFACTS, "poll_interval": 0.5, "variables": {"tag": "nightly"}, "tests": [test]}
        matrix |= {"bisect": {"tags": "build-*"}, "owners": {"vision": {"notify": "vision"}}}
        (include / "training_tests.yaml").write_text(json.dumps(matrix))
        with Sandbox(include, fleets=False) as sandbox:
            connect(sandbox.connections())
            for night in range(5):
                earlier = {"name": "bench", "instance_type": "ml.m5.large", "verdict": "passed"}
                tests = [earlier | {"metrics": [{"name": "speed", "value": 100}]}]
                run_sync(
                    History(Aws(), ARTIFACTS).write(RunRecord(run_id=str(night), started_at=utcnow(), tests=tests))
                )
            environment = settings | {"AIRFLOW__MLFLEET__INCLUDE_FOLDER": str(include)}
            with live_airflow(sandbox.connections() | {"vision": inbox.connection}, dags, environment) as live:
                live.unpause("training_tests")
                registry.push("train", 0, "build-0", "nightly", contents=contents(0))
                assert live.trigger("training_tests").wait() == "success"
                for build in range(1, 6):
                    registry.push("train", build, f"build-{build}", "nightly", contents=contents(build))
                night = live.trigger("training_tests")
                assert night.wait() == "failed"
                wait_until(lambda: inbox.webhook.posts[1:], "the culprit's message", 600, 0.5)
                (search,) = live.runs("training_tests_bisect")
                assert search.wait() == "success"
                jobs = len(sandbox.sagemaker.jobs)

                command = [
                    sys.executable,
                    "-m",
                    "mlfleet",
                    "bisect",
                    "bench",
                    "--over",
                    "tag=build-0,build-9",
                    "--json",
                ]
                env = {"PATH": os.defpath} | login_variables(live)
                refused = subprocess.run(command, env=env, capture_output=True, text=True, timeout=300, check=False)
            assert (refused.returncode, len(sandbox.sagemaker.jobs)) == (2, jobs), refused.stderr
            images = [job.request["AlgorithmSpecification"]["TrainingImage"] for job in sandbox.sagemaker.jobs.values()]

    assert all("@sha256:" in image for image in images)
    fell, found = (post["message"] for post in inbox.webhook.posts)
    assert all(words in fell for words in ("bench: regressed", "Cause: image.", "nccl 2.21 → 2.23, tqdm 4.0 → 4.1"))
    assert "build-3 did it: speed is 11.0% lower than with build-2 (99" in found
    assert "Packages that differ: nccl 2.21 → 2.23." in found


@pytest.mark.long
def test_the_sandboxs_planted_culprit_is_found(sandbox, airflow, monkeypatch):
    def run(operator, task_id, index=-1, **arguments):
        task = airflow.task(lambda: operator(task_id=task_id, **arguments), run_id="run", map_index=index).start()
        assert task.wait(timeout=240).state == "success", task.error
        task.xcom["return_value"] = task.result
        return task

    hurry(monkeypatch)
    sandbox.simulate_history()
    asked = {"test": "matmul-py311-ml.g5.xlarge"}
    run(PlanQuestionOperator, "plan", planner=plan_search, matrix="frameworks.yaml", asked=asked)
    run(RunTestOperator, "test.train", 0)
    report = run(AnswerOperator, "report")
    assert (report.result["first_bad"], report.result["packages"]) == (
        "simulated-08-py311",
        ["simulated-kernels 2.21 → 2.23"],
    )
