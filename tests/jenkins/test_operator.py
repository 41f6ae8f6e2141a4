"""The operator and the sensor, over HTTP."""

import base64
import json
import logging
import math
import re
import threading

import httpx
import pytest
from airflow.sdk import Variable
from airflow.sdk.exceptions import AirflowFailException, AirflowSensorTimeout

from mlfleet.core.clients.shared import close_shared, run_sync
from mlfleet.core.clock import utcnow
from mlfleet.core.errors import NoCapacity, TimedOut
from mlfleet.jenkins import QueueDemandSensor, ScaleAgentsOperator, inventory
from mlfleet.jenkins.controller import _is_login
from mlfleet.sandbox.faults import Fault, Rule
from mlfleet.sandbox.jenkins import JenkinsStandIn
from mlfleet.sandbox.jenkins.model import Computer
from mlfleet.sandbox.processes import wait_until
from mlfleet.ui import page
from mlfleet.ui.cache import CachedRead
from tests.jenkins.world import gpu_pool
from tests.ui.samples import viewer
from tests.ui.test_page import words


def pools(**changes):
    return {"pools": {"gpu": gpu_pool(**{"min_queue_age": 0} | changes)}}


@pytest.fixture
def scale(jenkins, airflow):
    def task(config=None, **options):
        options = {"pools": config or pools(), "poll_interval": 0.05} | options
        return airflow.task(lambda: ScaleAgentsOperator(task_id="scale", **options))

    return task


@pytest.fixture
def sense(jenkins, airflow):
    def task(config=None, **options):
        options = {"pools": config or pools(), "poke_interval": 0.1} | options
        return airflow.task(lambda: QueueDemandSensor(task_id="sense", **options))

    return task


def submit(jenkins, count, label="gpu", **options):
    with jenkins.model() as model:
        return [model.submit(f"job-{number}", label, 600, **options) for number in range(count)]


def skip_ahead(jenkins, seconds):
    with jenkins.model() as model:
        present = model.now
        model.advance(present + seconds)
        model.now = present


def agents(jenkins):
    with jenkins.model() as model:
        return sorted(name for name, each in model.computers.items() if "[mlfleet agent" in each.description)


def writes(jenkins, ec2):
    changes = [call for call in ec2.aws.faults.calls if call.operation != "ec2.DescribeInstances"]
    return changes + [call for call in jenkins.faults.calls if call.method == "POST"]


def test_from_no_agents_to_finished_builds_and_back(jenkins, ec2, airflow, scale, caplog):
    caplog.set_level(logging.INFO)
    caplog.set_level(logging.DEBUG, "botocore.endpoint")
    odd = 'a&b <c> "d"'
    config = pools(labels=["gpu", odd], idle_timeout=0, executors=2)
    builds = submit(jenkins, 2) + submit(jenkins, 1, odd)
    first = scale(config, deferrable=True)
    assert first.run() == {"launch": {"gpu": 2}, "retire": [], "reasons": ["gpu: launch 2: 3 waiting"]}
    assert "pool waiting starting idle busy draining other max launch retire" in " ".join(caplog.text.split())

    view = run_sync(inventory.fleet(config))
    assert [agent.state for agent in view.plan.pools[0].agents] == ["busy", "busy"]
    assert view.plan.logbook.last_round.launch == {"gpu": 2}
    with jenkins.model() as model:
        hidden = [jenkins.token, *map(model.secret, names := agents(jenkins))]
    hidden += [base64.b64encode(each.user_data.encode()).decode() for each in ec2.running]
    assert "botocore.endpoint" in {record.name for record in caplog.records}
    kept = json.dumps([first.xcom, first.store, first.result, airflow.variables]) + caplog.text
    assert not [secret for secret in hidden if secret in kept]

    skip_ahead(jenkins, 600)
    assert sorted(scale(config).run()["retire"]) == names
    assert ([build.ending for build in builds], agents(jenkins), ec2.running) == (["finished"] * 3, [], [])


def test_a_quiet_round_reads_three_times_and_notices_a_blind_user(jenkins, ec2, scale):
    jenkins.denied = {"Job/Read"}
    assert "Job/Read" in scale().run()["reasons"][-1]
    assert (jenkins.faults.count(), writes(jenkins, ec2)) == (3, [])


def test_a_dry_run_returns_the_plan_and_changes_nothing(jenkins, ec2, airflow, scale, caplog):
    caplog.set_level(logging.INFO)
    submit(jenkins, 3, freestyle=True)
    result = scale(dry_run="True").run()
    assert (list(result), result["launch"], result["retire"]) == (["launch", "retire", "reasons"], {"gpu": 3}, [])
    assert (writes(jenkins, ec2), airflow.variables) == ([], {})
    table = caplog.messages.index("Dry run: a round would:")
    assert caplog.messages[table + 2].split() == ["gpu", "launch", "3", "3", "waiting"]


def test_the_template_version_a_token_and_fallbacks_reach_ec2(jenkins, ec2, scale, connect):
    client = ec2.aws.client("ec2")
    template = ec2.add_template("versioned")
    data = {"ImageId": "ami-12c6146b", "KeyName": "second"}
    client.create_launch_template_version(LaunchTemplateId=template, LaunchTemplateData=data)
    subnets = [subnet["SubnetId"] for subnet in client.describe_subnets()["Subnets"][:2]]
    full = "InsufficientInstanceCapacity"
    ec2.refuse = lambda it: "MaxSpotInstanceCountExceeded" if it.spot else full if it.subnet == subnets[0] else None
    connect(
        {
            "jenkins_default": {
                "conn_type": "jenkins",
                "host": jenkins.url,
                "login": "autoscaler",
                "password": jenkins.password,
            }
        }
    )
    submit(jenkins, 1)
    launch = {"subnets": subnets, "instance_types": ["g5.xlarge"], "market": "spot-then-on-demand", "os": "windows"}
    scale(pools(launch_template=template, launch_template_version=2, **launch)).run()
    [made] = ec2.running
    [instance] = client.describe_instances(InstanceIds=[made.id])["Reservations"][0]["Instances"]
    assert (instance["KeyName"], instance["InstanceType"], instance["SubnetId"]) == ("second", "g5.xlarge", subnets[1])
    assert instance["ClientToken"] == f"{agents(jenkins)[0]}-3"
    assert made.user_data.startswith("<powershell>")


def test_a_stockout_fails_the_task_and_leaves_no_node(jenkins, ec2, scale):
    ec2.refuse = lambda _: "InsufficientInstanceCapacity"
    submit(jenkins, 2)
    with pytest.raises(NoCapacity, match=r"gpu: .*InsufficientInstanceCapacity"):
        scale().run()
    assert agents(jenkins) == []


def test_a_missing_template_fails_the_task_after_the_other_pools_are_served(jenkins, ec2, scale):
    config = pools()
    config["pools"]["cpu"] = gpu_pool(labels=["cpu"], launch_template="typo", min_queue_age=0)
    submit(jenkins, 1, "cpu"), submit(jenkins, 1)
    with pytest.raises(AirflowFailException, match="cpu: cannot launch from launch_template 'typo'"):
        (task := scale(config)).run()
    assert (task.xcom["outcome"]["details"]["launch"], len(agents(jenkins))) == ({"gpu": 1}, 1)
    assert task.xcom["outcome"]["details"]["reasons"][0].startswith("cpu: cannot launch")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"token": "rotated"}, "401: the login or API token is wrong"),
        ({"behind_login": True}, "a login page"),
        ({"denied": {"Overall/Read"}}, "403: .* Overall/Read permission"),
        ({"denied": {"Agent/Create"}}, "403: .* Agent/Create permission"),
        ({"denied": {"Agent/Connect"}}, "403: .* Agent/Connect permission"),
        ({"denied": {"Agent/Disconnect"}}, "403: .* Agent/Disconnect permission"),
    ],
)
def test_a_refusal_says_which_it_is_and_leaves_nothing(jenkins, ec2, scale, change, message):
    submit(jenkins, 1)
    vars(jenkins).update(change)
    with pytest.raises(AirflowFailException, match=message):
        scale().run()
    with jenkins.model() as model:
        assert (list(model.computers), ec2.launched) == (["Built-In Node"], {})


def test_without_the_permission_to_delete_no_agent_is_launched_or_retired(jenkins, ec2, scale):
    config = pools(idle_timeout=0)
    config["pools"]["cpu"] = gpu_pool(labels=["cpu"], min_queue_age=0)
    submit(jenkins, 1)
    scale(config).run()
    skip_ahead(jenkins, 600)
    [idle], _ = agents(jenkins), submit(jenkins, 1, "cpu")
    jenkins.denied = {"Agent/Delete"}
    with pytest.raises(AirflowFailException, match="Agent/Delete permission"):
        scale(config).run()
    with jenkins.model() as model:
        assert (model.computers[idle].online, len(ec2.launched), len(ec2.running)) == (True, 1, 1)
    jenkins.denied = set()
    result = scale(config).run()
    assert (result["launch"], result["retire"]) == ({"cpu": 1}, [idle])
    with jenkins.model() as model:
        assert not [name for name in model.computers if "permission-check" in name]


@pytest.mark.parametrize("options", [{"config": pools(max_agents="many")}, {"dry_run": "maybe"}])
def test_wrong_arguments_are_refused_before_any_call(jenkins, scale, options):
    with pytest.raises(AirflowFailException, match=r"max_agents|dry_run"):
        scale(**options).run()
    assert jenkins.faults.count() == 0


def test_lost_replies_and_a_lagging_listing_start_nothing_twice(jenkins, ec2, scale):
    jenkins.boot_seconds, ec2.aws.faults.visibility_lag = 3600, 3600
    with jenkins.model() as model:
        model.add(Computer("unrelated"))
    submit(jenkins, 3)
    jenkins.faults.inject(Fault.ERROR, "ListQueue")
    jenkins.faults.inject(Fault.LOSE_REPLY, "CreateNode", skip=1)
    ec2.aws.faults.inject(Fault.LOSE_REPLY, "ec2.RunInstances", skip=1)
    assert scale(deferrable=True).run()["launch"] == {"gpu": 3}
    assert (len(agents(jenkins)), len(ec2.launched)) == (3, 3)


def test_a_retry_finishes_what_a_dead_worker_began(jenkins, ec2, scale):
    jenkins.boot_seconds, ec2.aws.faults.visibility_lag = 3600, 3600
    submit(jenkins, 2)
    task = scale(retries=1)
    ec2.aws.faults.add(Rule("ec2.RunInstances", after=lambda _: task.crash()))
    task.start().wait("crashed").run()
    assert (len(agents(jenkins)), len(ec2.launched)) == (2, 2)


def test_marking_the_task_failed_withdraws_only_what_has_no_machine(jenkins, ec2, scale):
    builds, stuck = submit(jenkins, 2), threading.Event()
    ec2.aws.faults.add(Rule("ec2.RunInstances", Fault.THROTTLE, skip=1, times=math.inf, before=lambda _: stuck.set()))
    task = scale().start()
    assert stuck.wait(60)
    task.mark("failed")
    assert (agents(jenkins), len(ec2.running), builds[0].ending) == ([builds[0].node], 1, None)


def test_a_failed_read_fails_the_round_and_is_never_an_empty_fleet(jenkins, ec2, scale):
    jenkins.faults.inject(Fault.ERROR, "ListNodes", times=math.inf, status=503)
    with pytest.raises(TimedOut, match="503"):
        scale(pools(warm_agents=1), timeout=0.01).run()
    assert writes(jenkins, ec2) == []


def test_the_sensor_waits_deferred_for_demand_and_then_for_an_idle_agent(jenkins, ec2, scale, sense):
    config = pools(idle_timeout=0.5)
    task = sense(config, deferrable=True).start().wait("deferred")
    submit(jenkins, 1)
    assert task.wait("success").result["work"]
    assert writes(jenkins, ec2) == []
    scale(config).run()
    task = sense(config, deferrable=True).start().wait("deferred")
    skip_ahead(jenkins, 600)
    assert "it has been idle" in task.wait("success").result["work"][0]
    assert (task.deferrals, scale(config).run()["retire"] != []) == (1, True)


def test_the_sensor_reports_a_build_that_no_pool_serves_and_makes_way_for_a_queued_run(jenkins, airflow, sense):
    with jenkins.model() as model:
        model.add(Computer("unrelated"))
    submit(jenkins, 1, "tpu")
    task = sense(succeed_after="3600").start()
    wait_until(lambda: "no pool serves the label 'tpu'" in task.xcom.get("status", ""), "the warning")
    airflow.queued_runs = 1
    assert task.wait("success").result == {"work": []}


def test_the_sensor_keeps_what_a_round_recorded_while_it_looked(jenkins, airflow, scale, sense):
    scale().run()
    [key] = airflow.variables
    recorded = airflow.variables.pop(key)
    jenkins.faults.add(Rule("ListQueue", before=lambda _: airflow.variables.update({key: recorded})))
    sense(deferrable=True).start().wait("deferred")
    assert airflow.variables == {key: recorded}


def test_a_quiet_jenkins_times_the_sensor_out(sense):
    with pytest.raises(AirflowSensorTimeout):
        sense(timeout=0).run()


def test_a_logbook_that_airflow_fails_to_return_is_not_taken_for_an_empty_one(jenkins, airflow, scale, monkeypatch):
    scale().run()
    stored = dict(airflow.variables)
    monkeypatch.setattr(Variable, "get", lambda key, default: default)
    with pytest.raises(TimedOut, match="did not return it"):
        scale(timeout=0.01).run()
    assert airflow.variables == stored


@pytest.mark.parametrize("first_is_marked", [False, True])
def test_two_rounds_at_once_launch_no_more_than_the_maximum(jenkins, ec2, airflow, scale, deferrable, first_is_marked):
    jenkins.boot_seconds, ec2.aws.faults.visibility_lag = 3600, 3600
    submit(jenkins, 8)
    first, second = scale(pools(max_agents=4)), scale(pools(max_agents=4), deferrable=deferrable)

    def meanwhile(_):
        second.start()
        wait_until(lambda: "Waiting for the round of task scale" in second.xcom.get("status", ""), "the wait")
        if first_is_marked:
            # Airflow has the mark, and the worker will not hear of it until its next heartbeat.
            first.state = "failed"
            wait_until(lambda: sum(".round." in key for key in list(airflow.variables)) < 2, "the claim to be passed")

    jenkins.faults.add(Rule("ReadSecret", skip=2, before=meanwhile))
    first.start()
    wait_until(lambda: (first.state, second.state) == ("success", "success"), "both rounds")
    assert (len(agents(jenkins)), len(ec2.launched)) == (4, 4)
    assert not [key for key in airflow.variables if ".round." in key]


def test_a_test_controller_with_productions_key_stops_and_says_why(jenkins, ec2, airflow, scale, sense, connect):
    config = pools(startup_timeout=0.001) | {"controller": "production"}
    builds = submit(jenkins, 2)
    scale(config).run()
    airflow.variables.clear()
    with JenkinsStandIn() as test:
        connect(test.connections())
        airflow.in_triggerer(close_shared())
        run_sync(close_shared())
        for task in (scale(config), scale(config), scale(config, dry_run=True), sense(config)):
            with pytest.raises(AirflowFailException, match=f"None of the fleet's 2 instances has a node on {test.url}"):
                task.run()
        assert not [call for call in test.faults.calls if call.method == "POST"]
    assert ([build.ending for build in builds], len(ec2.running)) == ([None, None], 2)


@pytest.mark.parametrize("forces_language", [False, True])
def test_a_drain_a_restart_and_a_tunnel_in_any_language(jenkins, ec2, scale, sense, forces_language):
    [build] = submit(jenkins, 1)
    scale(pools() | {"tunnel": "agents.example:50000"}).run()
    jenkins.forces_language, jenkins.root_url = forces_language, "http://sso-ci.invalid/login-team/"
    config = pools(max_agents=0) | {"restart_grace": 0}
    jenkins.faults.inject(Fault.LOSE_REPLY, "CreateNode")
    scale(config).run()
    with jenkins.model() as model:
        assert model.computers[build.node].mark
        model.restart(0)
    assert "put back online" in sense(config).run()["work"][0]
    jenkins.faults.inject(Fault.LOSE_REPLY, "ToggleOffline")
    scale(config).run()
    skip_ahead(jenkins, 600)
    assert (scale(config).run()["retire"], build.ending, ec2.running) == ([build.node], "finished", [])


@pytest.mark.parametrize(
    ("base", "location", "is_login"),
    [
        ("https://sso-ci.example/", "https://sso-ci.example/computer/", False),
        ("http://sso-ci.example/", "https://sso-ci.example/", False),
        ("https://ci.example/sso/", "/sso/manage/computer/login-1/", False),
        ("https://ci.example/oauth/", "/oauth/", False),
        ("https://ci.example/", "/login?from=/computer/", True),
        ("https://ci.example/", "/securityRealm/commenceLogin", True),
        ("https://sso-ci.example/", "https://sso.example/?next=/computer/", True),
        ("https://ci.example/", "https://id.example/oauth2/start", True),
    ],
)
def test_a_redirect_to_a_login_is_told_from_one_within_the_controller(base, location, is_login):
    request = httpx.Request("POST", f"{base}computer/doCreateItem")
    assert _is_login(httpx.Response(302, headers={"Location": location}, request=request)) == is_login


@pytest.mark.parametrize(
    "code", ["ReservationCapacityExceeded", "InsufficientVolumeCapacity", "VolumeTypeNotAvailableInZone"]
)
def test_a_refusal_of_one_option_leads_to_the_next(jenkins, ec2, scale, code):
    ec2.refuse = lambda wanted: code if wanted.instance_type == "g5.xlarge" else None
    submit(jenkins, 1)
    assert code in scale(pools(instance_types=["g5.xlarge", "g4dn.xlarge"])).run()["reasons"][-1]
    assert [each.instance_type for each in ec2.running] == ["g4dn.xlarge"]


def test_a_refused_repeat_of_a_launch_leaves_the_node_to_the_machine_that_started(jenkins, ec2, scale):
    jenkins.boot_seconds, ec2.aws.faults.visibility_lag = 60, 3600
    [build] = submit(jenkins, 1)
    ec2.aws.faults.inject(Fault.LOSE_REPLY, "ec2.RunInstances")
    ec2.on_launch.append(lambda _: ec2.aws.refuse("UnauthorizedOperation", "ec2.RunInstances"))
    with pytest.raises(AirflowFailException, match="UnauthorizedOperation"):
        scale().run()
    skip_ahead(jenkins, 60)
    assert [build.node] == agents(jenkins)


def shown(config):
    reading = CachedRead("mlfleet.jenkins", "Jenkins", run_sync(inventory.fleet(config)), utcnow())
    return words(page.render([reading], viewer(), utcnow()))


def test_the_page_says_what_no_pool_serves_what_is_paused_and_what_changed_first(jenkins, ec2, scale):
    config = {
        "pools": {name: gpu_pool(labels=[name], min_queue_age=0, idle_timeout=0) for name in ("a", "b", "c", "gpu")}
    }
    submit(jenkins, 1, "tpu"), submit(jenkins, 4)
    scale(config).run()
    assert "Jenkins agents 4 of 400 1 build that no pool serves" in shown(config)
    skip_ahead(jenkins, 600)
    scale(config).run(), scale(config).run()
    assert re.search(
        r"Last change launched 0, retired 4 \d+ s ago (gpu: retire [^:]+: it has been idle for 0 s ){3}", shown(config)
    )
    ec2.refuse = lambda _: "VcpuLimitExceeded"
    submit(jenkins, 1, "a")
    scale(config).start().wait("failed")
    assert "1 pool refused by EC2, 1 build that no pool serves, 1 build waiting" in (text := shown(config))
    assert "Last change launched 0, retired 4" in text
    assert re.search(r"EC2 refused the last launch of a\. .*VcpuLimitExceeded.* Each round tries again", text)
    assert "paused" not in text
