import io
import math
import threading
from datetime import timedelta
from unittest.mock import Mock

import pytest
from airflow.providers.amazon.aws.hooks.base_aws import BaseSessionFactory
from airflow.sdk.exceptions import AirflowRuntimeError
from airflow.sdk.execution_time.comms import ErrorResponse

from mlfleet.core.aws.account import Aws, AwsRefusal
from mlfleet.core.clients.shared import run_sync
from mlfleet.core.errors import Throttled, TryAgain, WrongRequest
from mlfleet.sandbox.faults import Fault

OBJECT = {"Bucket": "bucket", "Key": "a/b #1 é+%20.json"}


@pytest.fixture(autouse=True)
def bucket(aws):
    aws.client("s3").create_bucket(Bucket="bucket")


def test_an_object_makes_the_round_trip(aws):
    run_sync(Aws().call("s3", "PutObject", {**OBJECT, "Body": b"x" * 5000, "IfNoneMatch": "*"}))
    assert run_sync(Aws().call("s3", "GetObject", OBJECT))["Body"] == b"x" * 5000
    listed = run_sync(Aws().call("s3", "ListObjectsV2", {"Bucket": "bucket"}))
    assert [each["Key"] for each in listed["Contents"]] == [OBJECT["Key"]]
    with pytest.raises(AwsRefusal) as refusal:
        run_sync(Aws().call("s3", "PutObject", {**OBJECT, "Body": b"y", "IfNoneMatch": "*"}))
    assert refusal.value.status == 412


@pytest.mark.parametrize(
    ("service", "operation"),
    [("s3", "ListBuckets"), ("logs", "DescribeLogGroups"), ("ec2", "DescribeKeyPairs")],
)
@pytest.mark.parametrize(("fault", "error"), [(Fault.THROTTLE, Throttled), (Fault.ERROR, TryAgain)])
def test_passing_errors_are_sorted_and_never_resent(aws, service, operation, fault, error):
    aws.faults.inject(fault)
    with pytest.raises(error):
        run_sync(Aws().call(service, operation, {}))
    assert aws.faults.count() == 1
    assert run_sync(Aws().call(service, operation, {}))["ResponseMetadata"]["HTTPStatusCode"] == 200


def test_a_lost_reply_is_not_resent(aws):
    aws.faults.inject(Fault.LOSE_REPLY)
    with pytest.raises(TryAgain):
        run_sync(Aws().call("logs", "CreateLogGroup", {"logGroupName": "g"}))
    assert aws.faults.count() == 1


def test_the_sdks_debug_log_shows_neither_request_nor_reply(aws, caplog):
    for sdk in ("botocore", "aiobotocore"):
        caplog.set_level("DEBUG", sdk)
    run_sync(Aws().call("logs", "CreateLogGroup", {"logGroupName": "hunter2"}))
    assert "hunter2" in str(run_sync(Aws().call("logs", "DescribeLogGroups", {})))
    assert "botocore" in caplog.text
    assert "hunter2" not in caplog.text


def test_rotated_credentials_are_picked_up(aws, connect):
    async def rotate_between_calls():
        await Aws().call("s3", "ListBuckets", {})
        aws.access_key = "ROTATED"
        connect(aws.connections())
        return await Aws().call("s3", "ListBuckets", {})

    assert run_sync(rotate_between_calls())["Buckets"]


def test_a_file_is_sent_whole_after_credentials_were_renewed(aws):
    aws.refuse("ExpiredToken", "s3.PutObject")
    run_sync(Aws().call("s3", "PutObject", {**OBJECT, "Body": io.BytesIO(b"whole")}))
    assert run_sync(Aws().call("s3", "GetObject", OBJECT))["Body"] == b"whole"


@pytest.mark.parametrize("outage", [ConnectionError(), AirflowRuntimeError(ErrorResponse(error="API_SERVER_ERROR"))])
@pytest.mark.parametrize("conn_id", ["aws_default", "another"])
def test_airflow_being_away_is_not_an_absent_connection(aws, airflow, monkeypatch, conn_id, outage):
    for name, value in aws.environment().items():
        monkeypatch.setenv(name, value)
    monkeypatch.delenv("AIRFLOW_CONN_AWS_DEFAULT")
    monkeypatch.setattr(airflow, "send", Mock(side_effect=outage))
    with pytest.raises(TryAgain, match="Airflow did not answer"):
        run_sync(Aws(conn_id=conn_id).call("s3", "ListBuckets", {}))
    assert aws.faults.count() == 0


def test_a_mistyped_connection_does_not_fall_back_to_ambient_credentials(aws, airflow):
    with pytest.raises(WrongRequest, match="no connection 'aws_defualt'"):
        run_sync(Aws(conn_id="aws_defualt").call("s3", "ListBuckets", {}))


def test_no_connection_means_the_sdks_own_settings(aws, monkeypatch):
    for name, value in aws.environment().items():
        monkeypatch.setenv(name, value)
    assert run_sync(Aws(conn_id=None).call("s3", "ListBuckets", {}))["Buckets"]


def keyless(aws):
    return {"aws_default": {"conn_type": "aws", "extra": aws.connections()["aws_default"]["extra"]}}


def test_a_client_that_found_no_credentials_looks_again(aws, connect, monkeypatch):
    connect(keyless(aws))
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")

    async def before_and_after_they_appear():
        with pytest.raises(WrongRequest, match="credentials"):
            await Aws().call("s3", "ListBuckets", {})
        for name, value in aws.environment().items():
            monkeypatch.setenv(name, value)
        return await Aws().call("s3", "ListBuckets", {})

    assert run_sync(before_and_after_they_appear())["Buckets"]


def test_credentials_that_stay_refused_do_not_make_a_client_for_each_call(aws):
    async def clients_after_refusals():
        aws.refuse("ExpiredToken", times=math.inf)
        clients = []
        for _ in range(4):
            with pytest.raises(AwsRefusal, match="ExpiredToken"):
                await Aws().call("s3", "ListBuckets", {})
            clients.append(await Aws().client("s3"))
        return set(clients)

    assert len(run_sync(clients_after_refusals())) == 1


def test_a_short_assumed_role_is_renewed_seldom_and_off_the_event_loop(aws, connect, monkeypatch):
    connection = aws.connections()["aws_default"]
    role = {"role_arn": "arn:aws:iam::123456789012:role/short", "assume_role_kwargs": {"DurationSeconds": 900}}
    sts = {"service_config": {"sts": {"endpoint_url": aws.url}}}
    connect({"aws_default": connection | {"extra": connection["extra"] | role | sts}})
    threads, assume = [], BaseSessionFactory._assume_role

    def noted(*args, **kwargs):
        threads.append(threading.current_thread())
        return assume(*args, **kwargs)

    async def polls():
        for _ in range(11):
            await Aws().call("s3", "ListBuckets", {})
        assert aws.faults.count("sts.AssumeRole") == 1
        credentials = (await Aws().client("s3"))._request_signer._credentials
        credentials._expiry_time -= timedelta(seconds=800)
        await Aws().call("s3", "ListBuckets", {})

    monkeypatch.setattr(BaseSessionFactory, "_assume_role", noted)
    run_sync(polls())
    assert aws.faults.count("sts.AssumeRole") == 2
    assert threading.current_thread() not in threads
