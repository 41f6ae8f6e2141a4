"""The autoscaler's generated policy, and its conformance suite."""

import pytest

from mlfleet.core.aws.account import Aws
from mlfleet.core.clients.shared import run_sync
from mlfleet.core.errors import WrongRequest
from mlfleet.core.inputs.config import load
from mlfleet.core.registry.conformance import Verification
from mlfleet.doctor import policy, verification
from mlfleet.jenkins import ScaleAgentsOperator
from mlfleet.jenkins.conformance import JenkinsSuite
from mlfleet.jenkins.machines import Machines
from mlfleet.jenkins.permissions import grants
from mlfleet.jenkins.pools import Pools
from mlfleet.jenkins.system import POOLS_FILE
from tests.jenkins.test_operator import agents, pools, skip_ahead, submit

POOLS = pools(idle_timeout=0, market="spot-then-on-demand", role="jenkins-agent")
LOADED = {POOLS_FILE: load(Pools, POOLS, "pools")}


@pytest.fixture
def enforcer(ec2, monkeypatch):
    monkeypatch.setattr(ec2.aws, "enforcer", None)
    return ec2.aws.enforce(policy.iam_policy(grants(LOADED), "aws"))


def test_the_policy_allows_an_agents_whole_life_and_nothing_that_goes_unused(jenkins, ec2, airflow, enforcer):
    submit(jenkins, 1)
    for _ in range(2):
        airflow.task(lambda: ScaleAgentsOperator(task_id="scale", pools=POOLS)).run()
        skip_ahead(jenkins, 600)
    assert (len(ec2.launched), ec2.running, enforcer.refused, enforcer.unused) == (1, [], [], set())
    assert list(grants({})) == []


def test_the_policy_does_not_allow_terminating_another_instance(ec2, airflow, enforcer):
    launch = {"LaunchTemplate": {"LaunchTemplateName": "gpu-agent"}, "MinCount": 1, "MaxCount": 1}
    theirs = ec2.aws.client("ec2").run_instances(**launch)["Instances"][0]["InstanceId"]
    with pytest.raises(WrongRequest, match="TerminateInstances"):
        run_sync(Machines(Aws()).terminate(theirs))
    assert len(ec2.running) == 1


@pytest.mark.parametrize(
    ("wrong", "statement"),
    [
        ("nothing", None),
        ("tokens", "A launch that is sent twice with one token starts one instance"),
        ("language", "The reason of each waiting build can be read"),
        ("image", "The life cycle runs to its end"),
    ],
)
def test_the_suite_notices_what_is_wrong_and_leaves_nothing(jenkins, ec2, airflow, enforcer, wrong, statement):
    submit(jenkins, 1)
    ec2.refuse = lambda wanted: "MaxSpotInstanceCountExceeded" if wanted.spot else None
    if wrong == "tokens":
        ec2.on_launch.append(lambda _: ec2._replies.clear())
    elif wrong == "language":
        with jenkins.model() as model:
            model.why = lambda _: "En attente du prochain lanceur"
    elif wrong == "image":
        jenkins.boot_seconds = 3600
    suite, run = JenkinsSuite(), Verification(lambda _: None, patience=1 if wrong == "image" else 60)
    run_sync(suite.prepare(LOADED))
    run_sync(verification.run(suite, run))
    assert [check.statement for check in run.checks if not check.holds] == [statement] * bool(statement)
    assert (bool(ec2.launched), ec2.running, agents(jenkins), enforcer.refused) == (True, [], [], [])
