import time
from functools import partial

import pytest
from airflow.sdk import BaseOperator

from mlfleet.testjobs import VerdictOperator, diverged
from mlfleet.testjobs.matrix import Threshold
from tests.testjobs.samples import DONE, expectation, training

GROUP = "/aws/sagemaker/TrainingJobs"


@pytest.mark.parametrize(
    ("log", "found"),
    [
        ("loss=0.1\nloss=nan\nsaving", {"loss"}),
        ("loss=0.1\nloss: -Infinity", {"loss"}),
        ("loss=0.1 step took 1.5 s\nloss=0.1 step took NaN s", {"step"}),
        ("loss=0.1\rloss=inf", {"loss"}),
        ("loss=nan\nloss=0.1", set()),
        ("loss=0.1 val_loss=nan norm=inf\nloss: info follows", set()),
    ],
)
def test_only_the_last_value_in_a_metrics_own_place_counts(log, found):
    thresholds = {"loss": Threshold(), "step": Threshold(regex=r"step took ([0-9]+\.[0-9]+) s")}
    assert diverged.in_log(log, thresholds) == found


@pytest.mark.parametrize(("last", "verdict"), [("loss=nan", "test failed"), ("loss=0.1", "passed"), (None, "passed")])
def test_a_good_number_from_before_a_nan_on_any_instance_does_not_pass(aws, airflow, last, verdict):
    if last:
        logs = aws.client("logs")
        logs.create_log_group(logGroupName=GROUP)
        for stream, lines in {"one-0/algo-1": ["loss=0.1"], "one-0/algo-2": ["loss=0.2", last]}.items():
            logs.create_log_stream(logGroupName=GROUP, logStreamName=stream)
            events = [{"timestamp": int(time.time() * 1000), "message": line} for line in lines]
            logs.put_log_events(logGroupName=GROUP, logStreamName=stream, logEvents=events)
    airflow.task(partial(BaseOperator, task_id="test.ticket"), run_id="run", map_index=0).state = "success"
    train = airflow.task(partial(BaseOperator, task_id="test.train"), run_id="run", map_index=0)
    train.state = "success"
    train.xcom.update(outcome=DONE, return_value=training(metrics={"loss": 0.1}))
    test = expectation(thresholds={"loss": {"max": 1}}).model_dump()
    task = airflow.task(partial(VerdictOperator, task_id="test.verdict", test=test), run_id="run", map_index=0)
    task.start().wait()
    assert (task.result or task.xcom["return_value"])["verdict"] == verdict
