import pytest

from mlfleet.sandbox.aws import AwsStandIn
from mlfleet.sandbox.ec2 import Ec2Layer
from mlfleet.sandbox.jenkins import JenkinsStandIn


@pytest.fixture(scope="module")
def account():
    """One account for a module, since moto's EC2 is slow to set up."""
    with AwsStandIn() as aws:
        Ec2Layer(aws).add_template("gpu-agent")
        yield aws


@pytest.fixture
def ec2(account, connect):
    account.faults.calls.clear()
    connect(account.connections())
    yield (layer := Ec2Layer(account))
    account.faults.clear()
    account.faults.visibility_lag = 0
    for instance in layer.launched:
        account.client("ec2").terminate_instances(InstanceIds=[instance])
        account.client("ec2").delete_tags(Resources=[instance], Tags=[{"Key": "mlfleet:fleet"}])


@pytest.fixture
def jenkins(ec2, connect):
    with JenkinsStandIn(ec2, boot_seconds=0) as stand_in:
        connect(stand_in.connections())
        yield stand_in
