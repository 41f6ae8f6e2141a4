import copy
import json
import re

import pytest
import yaml
from airflow.sdk.exceptions import AirflowFailException
from hypothesis import given
from hypothesis import strategies as st

from mlfleet.core.errors import WrongRequest
from mlfleet.core.identity import Owner
from mlfleet.sagemaker import TrainingJobOperator
from mlfleet.sagemaker.request import job_name, load_config
from tests.sagemaker.samples import channel, config

RESOURCES = config()["ResourceConfig"]
MIXED = {
    "VolumeSizeInGB": 1,
    "InstanceGroups": [
        {"InstanceGroupName": kind[3:5], "InstanceType": kind, "InstanceCount": 1}
        for kind in ("ml.m5.large", "ml.g5.xlarge")
    ],
}


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"ResourceConfg": {}}, "unknown key 'ResourceConfg'; did you mean 'ResourceConfig'?"),
        ({"RoleArn": ""}, "RoleArn: this is required"),
        ({"ResourceConfig": RESOURCES | {"InstanceCount": "two"}}, "ResourceConfig.InstanceCount: give a whole"),
        ({"ResourceConfig": RESOURCES | {"InstanceCount": True}}, "ResourceConfig.InstanceCount: give a whole"),
        ({"ResourceConfig": RESOURCES | {"InstanceCount": 1.5}}, "ResourceConfig.InstanceCount: give a whole"),
        ({"ResourceConfig": RESOURCES | {"InstanceCount": 0}}, "ResourceConfig.InstanceCount: must be at least 1"),
        ({"ResourceConfig": RESOURCES | {"InstanceType": "m5.large"}}, "write it like ml.m5.large"),
        ({"StoppingCondition": {"MaxRuntimeInSeconds": 0}}, "MaxRuntimeInSeconds: must be at least 1"),
        ({"AlgorithmSpecification": {"TrainingInputMode": "file"}}, "did you mean 'File'?"),
        ({"InputDataConfig": [channel("ais://shards/")]}, "InputDataConfig[0].DataSource.S3DataSource.S3Uri: "),
        ({"InputDataConfig": channel("s3://a/b")}, "InputDataConfig: give a list"),
        ({"InputDataConfig": [channel("s3://a/b")] * 2}, "the channel 'train' appears twice"),
        ({"HyperParameters": {"layers": [1, 2]}}, "HyperParameters.layers: give a single value"),
        ({"HyperParameters": {f"p{n}": n for n in range(101)}}, "HyperParameters: must hold at most 100"),
        ({"Environment": {"TOKEN": "s3cret" * 100}}, "Environment.TOKEN: must be at most 512 characters"),
        ({"Environment": {"MY-NAME": "x"}}, "the key 'MY-NAME': use letters"),
        ({"EnableManagedSpotTraining": "maybe"}, "EnableManagedSpotTraining: give true or false"),
        ({"EnableManagedSpotTraining": True}, "MaxWaitTimeInSeconds: a spot job needs it; give at least 3600"),
        ({"Tags": [{"Key": "mlfleet:deployment", "Value": "x"}]}, "is mlfleet's own"),
        ({"S3Operations": {"S3Uplod": []}}, "did you mean 'S3Upload'?"),
    ],
)
def test_a_wrong_config_names_the_file_the_field_and_the_fix(tmp_path, changes, message):
    (file := tmp_path / "job.json").write_text(json.dumps(config(**changes)))
    with pytest.raises(WrongRequest) as refusal:
        load_config(file)
    assert str(refusal.value).startswith(f"{file}: ")
    assert message in str(refusal.value)
    assert "s3cret" not in str(refusal.value)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_as_people_save_it_loads_like_a_clean_one(tmp_path, encoding):
    untidy = config(ResourceConfig=RESOURCES | {"InstanceCount": " 2", "VolumeKmsKeyId": ""}, VpcConfig=None)
    (file := tmp_path / "tâche.yaml").write_text(yaml.safe_dump(untidy), encoding=encoding, newline="\r\n")
    assert load_config(file).request == load_config(config()).request


def test_values_take_the_types_that_the_api_needs_and_the_users_mapping_is_untouched():
    mine = config(
        HyperParameters={"epochs": 3, "rate": 0.1, "shuffle": True, "suffix": "", "unset": None},
        EnableNetworkIsolation="False",
        Tags=[{"Key": "note", "Value": ""}],
        S3Operations={"S3CreateBucket": [{"Bucket": "b"}]},
    )
    before = copy.deepcopy(mine)
    request = load_config(mine).request
    assert request["HyperParameters"] == {"epochs": "3", "rate": "0.1", "shuffle": "true", "suffix": ""}
    assert (request["EnableNetworkIsolation"], request["Tags"]) == (False, mine["Tags"])
    assert mine == before


@given(st.text(max_size=100), st.text(max_size=20), st.integers(0, 10_000))
def test_any_prefix_gives_a_legal_name_that_is_the_tasks_own(prefix, task_id, generation):
    owner = Owner(deployment="d", dag_id="dag", task_id=task_id, run_id="run")
    name = job_name(prefix, owner, generation)
    assert re.fullmatch(r"[a-zA-Z0-9](-*[a-zA-Z0-9]){0,62}", name)
    assert len(name) <= 63
    assert name.endswith(f"-{owner.key}-{generation}")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"config": "absent.yaml"}, "absent.yaml: cannot read it"),
        ({"fallback_instance_types": ["g5.xlarge"]}, "fallback_instance_types: give a list"),
        ({"fallback_instance_types": "ml.g5.xlarge", "config": config(ResourceConfig=MIXED)}, "InstanceType, so set"),
        ({"ticket": {"id": 1}}, "ticket: this is not a ticket"),
        ({"ticket": "None"}, "ticket: this is not a ticket"),
        ({"print_log": "loud"}, "print_log: 'loud'"),
        ({"wait_for_completion": False, "fail_on_rules": True}, "wait_for_completion: rules"),
        ({"config": config(Tags=[{"Key": f"k{n}", "Value": "v"} for n in range(45)])}, "Tags: give at most 42"),
    ],
)
def test_a_wrong_argument_is_final_and_reaches_no_service(sagemaker, airflow, options, message):
    task = airflow.task(lambda: TrainingJobOperator(task_id="t", retries=2, **{"config": config()} | options))
    with pytest.raises(AirflowFailException, match=re.escape(message)):
        task.run()
    assert sagemaker.faults.count() == 0
