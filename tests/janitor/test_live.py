"""What the janitor asks of Airflow, put to a real one."""

import json
import time
from pathlib import Path

import pytest

from mlfleet.core.identity import OwnerTags
from mlfleet.sandbox.sagemaker import SageMakerStandIn
from tests.sagemaker.samples import config


@pytest.mark.live
@pytest.mark.long
def test_it_spares_healthy_work_and_ends_a_deleted_runs_job(aws, live_airflow, tmp_path):
    env = {"WORK_MAY_END": str(flag := tmp_path / "flag"), "JOB_CONFIG": json.dumps(config())}
    aws.client("s3").create_bucket(Bucket="tickets")
    dags = Path(__file__).with_name("dags")
    with SageMakerStandIn(aws) as sagemaker, live_airflow(aws.connections(), dags, env) as live:
        run = live.trigger("busy")
        run.wait_for("train", "deferred", map_index=0)
        run.wait_for("train_0", "success")
        run.wait_for("work", "running")
        (healthy,) = sagemaker.jobs
        owner = OwnerTags.from_tags(sagemaker.jobs[healthy].tags).owner
        sagemaker.add_job("of-a-deleted-run", tags=OwnerTags(owner=owner).to_tags(), created_at=time.time() - 3600)

        sweep = live.trigger("busy_janitor")
        assert sweep.wait() == "success", sweep.log("sweep")
        report = sweep.xcom("sweep")
        assert [(each["name"], each["outcome"]) for each in report["findings"]] == [("of-a-deleted-run", "ended")]
        assert (report["checked"], report["upkeep"], sagemaker.states()) == (3, [], ["InProgress", "Stopped"])

        flag.touch()
        sagemaker.move(healthy, "Completed")
        assert (run.wait(), run.xcom("release")["status"]) == ("success", "completed")
