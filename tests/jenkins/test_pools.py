import pytest
from airflow.sdk import Connection

from mlfleet.core.errors import WrongRequest
from mlfleet.core.inputs.config import load
from mlfleet.jenkins.controller import Controller, base_url
from mlfleet.jenkins.pools import Pools
from tests.jenkins.world import gpu_pool


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"labels": []}, r"pools\.gpu\.labels"),
        ({"labels": ["gpu&&linux"]}, "labels.*is an expression"),
        ({"labels": "gpu && linux"}, "labels.*is an expression"),
        ({"labels": ["a\nb"]}, "labels.*one line"),
        ({"launch_template": None}, "launch_template: this is required"),
        ({"max_agents": -1}, "max_agents"),
        ({"max_agents": True}, "max_agents: give a number"),
        ({"executors": 0}, "executors"),
        ({"idle_timeout": "10m"}, "idle_timeout"),
        ({"idle_timout": 5}, "did you mean 'idle_timeout'"),
        ({"warm_agents": 101}, "warm_agents is above max_agents"),
        ({"launch_template_version": "newest"}, "launch_template_version"),
        ({"setup": "x" * 10_001}, "setup.*10,000 bytes"),
    ],
)
def test_a_wrong_pool_is_refused_by_field(changes, message):
    with pytest.raises(WrongRequest, match=message):
        load(Pools, {"pools": {"gpu": gpu_pool(**changes)}}, "pools")


@pytest.mark.parametrize(
    ("document", "message"),
    [
        ({"pools": {}}, "pools"),
        ({"pools": {"a/b": gpu_pool()}}, "'a/b' cannot start a node's name"),
        ({"pools": {"a": gpu_pool()}, "agent_url": "https://me:pw@ci"}, "agent_url.*without credentials"),
    ],
)
def test_a_wrong_file_is_refused(document, message):
    with pytest.raises(WrongRequest, match=message):
        load(Pools, document, "pools")


def test_lists_may_be_typed_as_words_and_the_file_survives_a_deferral():
    pools = load(Pools, {"pools": {"gpu": gpu_pool(labels="gpu, linux", subnets="a b", os="Windows")}}, "pools")
    assert (pools.pool("gpu").labels, pools.pool("gpu").subnets) == (("gpu", "linux"), ("a", "b"))
    assert Pools.model_validate_json(pools.model_dump_json()) == pools


@pytest.mark.parametrize(
    ("fields", "url"),
    [
        ({"host": "ci.example"}, "http://ci.example/"),
        ({"host": "ci.example", "port": 8080, "schema": "jenkins"}, "http://ci.example:8080/jenkins/"),
        ({"host": "CI.example", "port": 443, "extra": '{"use_https": true}'}, "https://ci.example/"),
        ({"host": "ci.example", "extra": '{"use_https": "false"}'}, "http://ci.example/"),
        ({"host": "ci.example", "schema": "https"}, "https://ci.example/"),
        ({"host": "ci.example:81"}, "http://ci.example:81/"),
        ({"host": "https://me:pw@ci.example:8443/ci/"}, "https://ci.example:8443/ci/"),
    ],
)
def test_the_controllers_address(fields, url):
    assert str(base_url(Connection(conn_id="jenkins", conn_type="jenkins", **fields))) == url


def test_a_connection_needs_a_host():
    with pytest.raises(WrongRequest, match="host"):
        base_url(Connection(conn_id="jenkins", conn_type="jenkins"))


async def test_a_port_that_cannot_exist_is_named(connect):
    connect({"jenkins": {"conn_type": "jenkins", "host": "127.0.0.1:80800"}})
    with pytest.raises(WrongRequest, match=r"'jenkins'.*the port 80800 does not exist"):
        await Controller("jenkins").queue()
