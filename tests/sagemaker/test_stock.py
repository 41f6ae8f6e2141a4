"""Moving over from the Amazon provider: its arguments work, and its wrong behaviours are gone.

Its second job on a retry or clear, and its job that outlives a mark or a timeout, are in ``test_contract``.
"""

import copy
import inspect
import math
from types import SimpleNamespace
from urllib.parse import urlsplit

import pytest
from airflow.providers.amazon.aws.operators.sagemaker import SageMakerTrainingOperator
from airflow.providers.amazon.aws.sensors.sagemaker import SageMakerTrainingSensor
from airflow.sdk import DAG

from mlfleet.sagemaker import TrainingJobOperator, TrainingJobSensor, TransformJobOperator
from mlfleet.sagemaker.api import TRAINING
from mlfleet.sandbox.faults import Fault
from mlfleet.sandbox.processes import wait_until
from mlfleet.sandbox.sagemaker import Phase
from tests.sagemaker.samples import CREATE, DESCRIBE, channel, config, details, shows


@pytest.fixture
def deferrable():
    return True


def arguments(task_class):
    return {name for base in task_class.__mro__ for name in inspect.signature(base.__init__).parameters}


def test_every_stock_argument_is_accepted():
    assert arguments(SageMakerTrainingOperator) <= arguments(TrainingJobOperator)
    assert arguments(SageMakerTrainingSensor) - {"resource_type"} <= arguments(TrainingJobSensor)
    assert set(SageMakerTrainingOperator.template_fields) <= set(TrainingJobOperator.template_fields)


def test_stock_names_set_the_timeout_and_the_interval():
    operator = TrainingJobOperator(task_id="t", config={}, check_interval=7, max_ingestion_time=90)
    assert (operator.poll_interval, operator.timeout) == (7, 90)


def test_a_wait_is_not_counted_in_polls_and_what_cannot_apply_is_said(sagemaker, running, capfd, caplog):
    task, name = running(max_attempts=2, action_if_job_exists="fail", poll_interval=0.001)
    wait_until(lambda: sagemaker.faults.count(DESCRIBE) > 65, "more polls than the stock default allows")
    sagemaker.move(name, "Completed")
    task.wait("success")
    said = caplog.text + "".join(capfd.readouterr())
    assert "max_attempts is ignored" in said
    assert "action_if_job_exists are ignored" in said


@pytest.mark.parametrize(
    ("ending", "print_log", "cause"),
    [
        (Phase("Stopped"), False, "stopped"),
        (Phase("MaxRuntimeExceeded"), False, "max_runtime"),
        (Phase("Completed", status="Deleting"), False, "lost"),
        (Phase("Training", status="Failed"), True, "infrastructure"),
    ],
)
@pytest.mark.parametrize("deferrable", [False])
def test_no_other_ending_passes_for_success(sagemaker, running, ending, print_log, cause):
    task, name = running(print_log=print_log)
    sagemaker.move(name, ending.secondary, status=ending.status)
    assert details(task.wait("failed"))["cause"] == cause


@pytest.mark.parametrize("deferrable", [False])
def test_lasting_throttling_does_not_fail_a_worker(sagemaker, running):
    task, name = running()
    before = sagemaker.faults.count(DESCRIBE)
    sagemaker.faults.inject(Fault.THROTTLE, DESCRIBE, times=math.inf)
    wait_until(lambda: sagemaker.faults.count(DESCRIBE) > before + 12, "more refusals than an SDK sits out")
    sagemaker.faults.clear()
    sagemaker.move(name, "Completed")
    task.wait("success")


def test_lineage_is_the_stock_operators(aws, sagemaker, airflow, make):
    aws.client("s3").create_bucket(Bucket="data")
    aws.client("s3").put_object(Bucket="data", Key="train/a", Body=b"a")
    sagemaker.script = [Phase("Completed")]
    task = airflow.task(make(config=config(InputDataConfig=[channel("s3://data/train/")])))
    stock = SageMakerTrainingOperator(task_id="stock", config={})
    stock.serialized_training_data = task.run()["Training"]
    lineage = task.operator.get_openlineage_facets_on_complete(None)
    assert lineage == stock.get_openlineage_facets_on_complete(None)
    assert len(lineage.inputs) == len(lineage.outputs) == 1


def test_links_lead_to_the_job_while_the_task_is_deferred(running):
    task, name = running()
    console, logs = (link.get_link(task.operator, ti_key=None) for link in task.operator.operator_extra_links)
    assert console == f"https://console.aws.amazon.com/sagemaker/home?region=us-east-1#/jobs/{name}"
    assert logs == (
        "https://console.aws.amazon.com/cloudwatch/home?region=us-east-1#logsV2:log-groups/log-group/"
        f"$252Faws$252Fsagemaker$252FTrainingJobs$3FlogStreamNameFilter$3D{name}$252F"
    )
    assert task.operator.operator_extra_links[0].get_link(SimpleNamespace(), ti_key=None) == ""


def test_links_keep_the_keys_that_they_were_stored_under_also_in_a_copy():
    links = [*TrainingJobOperator.operator_extra_links, *TransformJobOperator.operator_extra_links]
    assert {link.xcom_key: link.name for link in copy.deepcopy(links)} == {
        "_link_TrainingJobLink": "SageMaker training job",
        "_link_TrainingLogsLink": "CloudWatch logs",
        "_link_TransformJobLink": "SageMaker transform job",
        "_link_TransformLogsLink": "CloudWatch logs",
    }


@pytest.mark.parametrize(
    ("region", "host"),
    [("cn-north-1", "console.amazonaws.cn"), ("us-gov-west-1", "console.amazonaws-us-gov.com"), ("us-iso-east-1", "")],
)
def test_links_lead_to_the_console_of_the_regions_partition(region, host):
    assert urlsplit(TRAINING.job_page(region, "job")).netloc == host


def test_mapped_and_templated_tasks_get_jobs_of_their_own(sagemaker, airflow):
    with DAG("mapped"):
        mapped = TrainingJobOperator.partial(task_id="t", print_log=False, deferrable=True).expand(config=[{}, {}])
    resources = {"InstanceType": "ml.m5.large", "InstanceCount": "{{ count }}", "VolumeSizeInGB": "5"}

    def make():
        operator = mapped.unmap({"config": config(ResourceConfig=resources)})
        operator.render_template_fields({"count": 3})
        return operator

    for index in range(2):
        shows(airflow.task(make, run_id="same", map_index=index).start(), "Training")
    assert [job.request["ResourceConfig"]["InstanceCount"] for job in sagemaker.jobs.values()] == [3, 3]
    assert sagemaker.faults.count(CREATE) == 2
