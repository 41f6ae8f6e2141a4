"""A script in the SageMaker stand-in, from the matrix to the verdict."""

from datetime import timedelta

import pytest

from mlfleet.core import secrets
from mlfleet.core.aws.account import Aws
from mlfleet.core.clients.shared import run_sync
from mlfleet.core.reconcile.goal import Terms
from mlfleet.sandbox.processes import wait_until
from mlfleet.sandbox.sagemaker import SageMakerStandIn
from mlfleet.testjobs.backends import backend_for
from mlfleet.testjobs.judge import evidence
from mlfleet.testjobs.model import JobEnding, JobSummary, Verdict
from mlfleet.testjobs.run.plan import make_plan
from tests.testjobs.samples import OWNER, matrix

LOSS = {"loss": {"max": 0.4}}


@pytest.fixture
def sagemaker(aws):
    with SageMakerStandIn(aws, run_scripts=True) as sagemaker:
        yield sagemaker


@pytest.fixture
def judged(aws, airflow, sagemaker, tmp_path):
    def judged(text, *, runner=True, **fields):
        """Judge the job the moment that it has ended. With no ``runner``, it is as an image's own program."""
        (tmp_path / "train.py").write_text(text)
        test = {"name": "one", "script": str(tmp_path / "train.py")} | fields
        plan = make_plan(matrix(test, reshard=None), None, OWNER)
        (planned,), s3, client = plan.tests, aws.client("s3"), aws.client("sagemaker")
        s3.create_bucket(Bucket="artifacts")
        for uri, body in plan.uploads.items():
            s3.put_object(Bucket="artifacts", Key=uri.removeprefix("s3://artifacts/"), Body=body)
        if not runner:
            planned.config["HyperParameters"]["sagemaker_program"], planned.test.runner = "train.py", False
        client.create_training_job(**planned.config)
        wait_until(lambda: "TrainingEndTime" in client.describe_training_job(TrainingJobName="one"), "the job's end")
        job = client.describe_training_job(TrainingJobName="one")
        times = {"started_at": job["TrainingStartTime"], "ended_at": job["TrainingEndTime"]}
        output = f"{planned.test.folder}one/output/output.tar.gz"
        summary = JobSummary(job_name="one", status=job["TrainingJobStatus"], output_uri=output, **times)
        failure = Verdict.TEST_FAILED if "FailureReason" in job else None
        ending = JobEnding(jobs=[summary], failure=failure, message=job.get("FailureReason", ""))
        terms = Terms(owner=OWNER, started_at=summary.started_at)
        with secrets.scope(set(secrets.find(planned.config))):  # As in the test's task.
            return run_sync(evidence.judge_job(backend_for("sagemaker", Aws()), planned.test, ending, terms))

    return judged


SLOW_NAN = "import time\nprint('loss: 0.1')\nprint('loss:', end=' ')\ntime.sleep(0.5)\nprint('nan')"


def test_a_last_line_that_is_cut_and_late_still_decides(judged, sagemaker):
    sagemaker.log_delay = 1
    result = judged(SLOW_NAN, metrics=LOSS)
    assert (result.verdict, result.log_tail, result.hosts) == ("test failed", ["loss: 0.1", "loss: nan"], ["algo-1"])


@pytest.mark.long
def test_with_no_runner_a_late_log_is_read_until_it_has_settled(judged, sagemaker, monkeypatch):
    sagemaker.log_delay = 1
    monkeypatch.setattr(evidence, "SETTLING", timedelta(seconds=3))
    result = judged("print('loss=0.1\\nloss=0.9')", runner=False, metrics=LOSS)
    assert result.reason == "loss is 0.9, above 0.4"


def test_a_crash_that_pytorchs_toolkit_swallows_fails(judged):
    result = judged("exit(\"terminate called after throwing an instance of 'gloo::EnforceNotMet'\")", image="pytorch")
    assert (result.jobs[0].status, result.verdict, result.completed) == ("Completed", "test failed", False)


def test_each_rank_under_mpi_is_read_and_a_results_file_too(judged):
    text = """
import os
rank = int(os.environ["OMPI_COMM_WORLD_RANK"])
print(f"loss={rank}")
open(os.environ["SM_OUTPUT_DATA_DIR"] + "/r.json", "w").write('{"f1": 0.5}')
"""
    result = judged(text, instances=2, distribution="mpi", metrics=LOSS | {"f1": {"file": "r.json"}})
    assert [(each.value, each.rank) for each in result.readings] == [(1, "rank 1"), (0.5, "")]
    assert (result.verdict, result.hosts) == ("test failed", ["algo-1", "algo-2"])


def test_a_script_in_a_subfolder_imports_from_its_source(judged, tmp_path, monkeypatch):
    monkeypatch.setenv("AIRFLOW__MLFLEET__INCLUDE_FOLDER", str(tmp_path / "include"))
    (tmp_path / "src/net").mkdir(parents=True)
    (tmp_path / "src/shared.py").write_text("LOSS = 0.25")
    (tmp_path / "src/net/fit.py").write_text("import shared; print(f'loss={shared.LOSS}')")
    result = judged("", script="src/net/fit.py", source="src", metrics=LOSS)
    assert (result.verdict, result.readings[0].value) == (Verdict.PASSED, 0.25), result.reason
    assert result.test.script.startswith("net/fit.py@")


def test_a_secret_in_an_exception_is_hidden(judged):
    result = judged("import os\nraise KeyError(os.environ['HF_TOKEN'])", environment={"HF_TOKEN": "hunter22"})
    assert result.reason == "the script exited with 1: KeyError: '***'"
    assert "hunter22" not in result.model_dump_json()


@pytest.mark.long
def test_a_hang_on_two_instances_gives_both_stacks(judged):
    text = """import os, time
def reduce(): time.sleep(600)
def load(): time.sleep(600)
reduce() if os.environ["SM_CURRENT_HOST"] == "algo-1" else load()
"""
    result = judged(text, instances=2, silence_timeout=3)
    assert result.reason.endswith("3 s: rank 0 at train.py:2 in reduce; rank 1 at train.py:3 in load")
