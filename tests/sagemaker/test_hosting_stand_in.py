"""The sandbox's endpoints, through a plain boto3 client."""

import json
import math

import psutil
import pytest
from botocore.exceptions import ClientError, EventStreamError

from mlfleet.core.inputs.archive import pack_source
from mlfleet.sandbox.processes import wait_until
from mlfleet.sandbox.sagemaker import SageMakerStandIn, runtime
from tests.sagemaker.samples import host

SCRIPT = """
import os, time

def model_fn(folder):
    print("loading")
    if os.environ.get("BROKEN"):
        raise MemoryError("the weights do not fit")
    return os.getpid()

def words(text):
    for word in text.split():
        if word == "crash":
            raise RuntimeError(word)
        yield word * 20 + "\\n"

def transform_fn(pid, body, content_type, accept):
    if body == "sleep":
        time.sleep(30)
    return words(body) if " " in body else str({"pid": pid}[body])
"""


def refusal(call, **arguments):
    with pytest.raises(ClientError) as raised:
        call(**arguments)
    return "{Code}: {Message}".format(**raised.value.response["Error"])


@pytest.fixture
def serve(aws, tmp_path):
    """Start a real server, and return the stand-in once the creation has ended."""
    (tmp_path / "code").mkdir()
    (tmp_path / "code/inference.py").write_text(SCRIPT)
    aws.client("s3").create_bucket(Bucket="models")
    aws.client("s3").put_object(Bucket="models", Key="model.tar.gz", Body=pack_source(tmp_path))
    with SageMakerStandIn(aws, run_scripts=True) as sagemaker:

        def serve(**container):
            host(aws, **{"ModelDataUrl": "s3://models/model.tar.gz"} | container)
            wait_until(lambda: sagemaker.hosting.endpoints["e"].status != "Creating", "the creation to end")
            return sagemaker.hosting

        yield serve


def test_a_creation_cannot_be_repeated_cancelled_or_invoked(aws, sagemaker):
    sagemaker.hosting.creating_seconds = math.inf
    client = host(aws)
    repeat = refusal(client.create_endpoint, EndpointName="e", EndpointConfigName="e")
    assert repeat.startswith('ValidationException: Cannot create already existing endpoint "')
    assert "Cannot update in-progress endpoint" in refusal(client.delete_endpoint, EndpointName="e")
    invoked = refusal(aws.client("sagemaker-runtime").invoke_endpoint, EndpointName="e", Body=b"")
    assert invoked == "ValidationError: Endpoint e of account 123456789012 not found."


def test_a_failed_endpoint_holds_its_quota_until_it_is_gone_and_leaves_its_config_and_model(aws, sagemaker):
    sagemaker.quotas["ml.m5.large"], sagemaker.no_capacity = 2, {"ml.m5.large"}
    client = host(aws, instances=2)
    reason = wait_until(lambda: client.describe_endpoint(EndpointName="e").get("FailureReason"), "the failure")
    assert "InsufficientInstanceCapacity" in reason
    full = refusal(client.create_endpoint, EndpointName="f", EndpointConfigName="e")
    assert "'ml.m5.large for endpoint usage' is 2 Instances, with current utilization of 2" in full
    client.delete_endpoint(EndpointName="e")
    wait_until(lambda: not sagemaker.hosting.endpoints, "the deletion")
    assert 'Could not find endpoint "' in refusal(client.describe_endpoint, EndpointName="e")
    assert [arn.rpartition(":")[2] for arn in sagemaker.hosting.leftovers()] == ["model/e", "endpoint-config/e"]


def test_a_new_config_is_not_visible_at_once(aws, sagemaker):
    aws.faults.visibility_lag = 60
    assert "Could not find endpoint configuration" in refusal(host, aws=aws)


def test_a_real_process_answers_streams_fails_and_ends_with_its_endpoint(aws, serve, monkeypatch):
    hosting, client = serve(), aws.client("sagemaker-runtime")
    call = {"EndpointName": "e", "ContentType": "text/csv"}
    process = psutil.Process(json.load(client.invoke_endpoint(**call, Body="pid")["Body"]))

    stream = client.invoke_endpoint_with_response_stream(**call, Body="a b")["Body"]
    parts = [event["PayloadPart"]["Bytes"] for event in stream]
    assert (b"".join(parts).split(), parts[0].endswith(b"\n")) == ([b"a" * 20, b"b" * 20], False)
    stream = iter(client.invoke_endpoint_with_response_stream(**call, Body="a crash")["Body"])
    assert next(stream)["PayloadPart"]["Bytes"].startswith(b"a")
    with pytest.raises(EventStreamError, match=r"ModelStreamError.*StreamBroken"):
        list(stream)

    with pytest.raises(client.exceptions.ModelError) as raised:
        client.invoke_endpoint(**call, Body="unknown")
    assert (raised.value.response["OriginalStatusCode"], raised.value.response["OriginalMessage"]) == (500, "'unknown'")
    assert "ValidationError" in refusal(client.invoke_endpoint, **call, Body=bytes(runtime.MAX_PAYLOAD + 1))
    monkeypatch.setattr(runtime, "ANSWER_SECONDS", 0.05)
    assert "invocation timed out" in refusal(client.invoke_endpoint, **call, Body="sleep")

    aws.client("sagemaker").delete_endpoint(EndpointName="e")
    wait_until(lambda: not hosting.endpoints, "the deletion")
    assert not process.is_running()


def test_the_cause_of_a_failed_health_check_is_only_in_the_log(aws, serve):
    hosting = serve(Environment={"BROKEN": "1"})
    assert "did not pass the ping health check" in hosting.endpoints["e"].reason
    events = aws.client("logs").filter_log_events(logGroupName="/aws/sagemaker/Endpoints/e")["events"]
    assert events[-1]["message"] == "MemoryError: the weights do not fit"
    aws.client("sagemaker").delete_endpoint(EndpointName="e")
    wait_until(lambda: not hosting.endpoints, "the deletion")


def test_a_model_that_is_not_there_fails_the_creation(serve):
    assert "Failed to download model data" in serve(ModelDataUrl="s3://models/no").endpoints["e"].reason
