"""What each transport does when its connection is wrong, old or interrupted."""

import ssl

import asyncssh
import pytest
import trustme

from mlfleet.core.errors import TryAgain, WrongRequest
from mlfleet.sandbox.faults import Fault
from mlfleet.sandbox.slurmrestd import Slurmrestd
from mlfleet.slurm.controller import NodeChange, Refused, SlurmHook, Unsupported, commands
from mlfleet.slurm.controller import connect as connect_to_slurm
from mlfleet.slurm.hostlist import expand
from tests.slurm.controller.ssh_server import SshServer

pytestmark = pytest.mark.usefixtures("closing_clients")


def edited(stand_in, **fields):
    return {"slurm_default": stand_in.connections()["slurm_default"] | fields}


@pytest.fixture
def scontrol(tmp_path, connect):
    """Write a script in place of scontrol, and return the extras that lead to it."""

    def write(script="echo slurm 24.11.5", **extra):
        (tmp_path / "scontrol").write_text(f"#!/bin/sh\n{script}\n")
        (tmp_path / "scontrol").chmod(0o755)
        connect({"slurm_default": {"conn_type": "slurm", "extra": {"bin_dir": str(tmp_path), **extra}}})

    return write


@pytest.fixture
def ssh(tmp_path, connect, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.delenv("SSH_AUTH_SOCK", raising=False)
    with SshServer(tmp_path) as server:
        connect({"controller": server.connection()})
        yield server


def test_airflow_knows_the_connection_type(slurmrestd):
    hook = SlurmHook.get_connection("slurm_default").get_hook()
    assert hook.test_connection() == (True, "Slurm 24.11.5 with 4 nodes")


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"password": "an-expired-token"}, "refused the token (HTTP 511)"),
        ({"password": "two\nlines"}, "check its host, port and credentials"),
        ({"host": "127.0.0.1", "port": 68200}, "the port 68200 does not exist"),
        ({"password": None}, "a token from 'scontrol token'"),
        ({"extra": {"transport": "http"}}, "transport: must be 'local', 'ssh' or 'rest'"),
        ({"extra": {"transprot": "rest"}}, "did you mean 'transport'?"),
        ({"extra": {"transport": "ssh"}}, "ssh_conn_id"),
        ({"extra": {"ssh_conn_id": "nowhere"}}, "There is no connection 'nowhere'"),
        ({"extra": {"api_version": "v0.0.39"}}, "serves none of the API versions v0.0.39"),
        ({"extra": {"ca_file": "/no/such.pem"}}, "ca_file: cannot load /no/such.pem"),
        ({"extra": {"transport": "local", "bin_dir": "/no/such"}}, "check the connection's bin_dir"),
    ],
)
def test_a_wrong_connection_names_the_fix_and_no_secret(slurmrestd, connect, fields, message):
    connect(edited(slurmrestd, **fields))
    works, said = SlurmHook().test_connection()
    assert not works
    assert message in said
    assert (fields.get("password") or slurmrestd.token) not in said


def test_a_whole_url_a_pasted_token_and_a_forms_empty_fields_work(slurmrestd, connect):
    empty = {"transport": None, "ssh_conn_id": "", "api_version": None}
    token = f"SLURM_JWT={slurmrestd.token}\n"
    connect(edited(slurmrestd, host=f"{slurmrestd.url}/", port=None, schema=None, password=token, extra=empty))
    assert SlurmHook().test_connection()[0]


def test_https_needs_the_ca(connect, tmp_path):
    authority, tls = trustme.CA(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.issue_cert("127.0.0.1").configure_cert(tls)
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    with Slurmrestd("n1", tls=tls) as stand_in:
        connect(stand_in.connections())
        assert "not trusted" in SlurmHook().test_connection()[1]
        connect(edited(stand_in, extra={"ca_file": str(tmp_path / "ca.pem")}))
        assert SlurmHook().test_connection()[0]


async def test_five_thousand_nodes_are_one_update(slurmrestd):
    slurmrestd.cluster.add_nodes("lab-big-[0-4999]")
    slurm = await connect_to_slurm()
    await slurm.update_nodes(expand("lab-big-[0-4999]"), NodeChange.DOWN, "stockout")
    assert sum(node.has("DOWN") for node in (await slurm.nodes()).values()) == 5000
    assert slurmrestd.faults.count("UpdateNodes") == 1


async def test_before_24_11_rest_updates_node_by_node(connect):
    with Slurmrestd("n[1-3]", release="23.11.10") as stand_in:
        connect(stand_in.connections())
        slurm = await connect_to_slurm()
        with pytest.raises(Refused, match="Invalid node name"):
            await slurm.update_nodes(["n0", "n1", "n3"], NodeChange.DOWN, "stockout")
        assert [node.reason for node in (await slurm.nodes()).values()] == ["stockout", "", "stockout"]


async def test_on_22_05_rest_reads_and_says_that_it_cannot_update(connect):
    with Slurmrestd("n[1-2]", release="22.05.8") as stand_in:
        connect(stand_in.connections())
        stand_in.cluster.submit("n1")
        slurm = await connect_to_slurm()
        assert ((await slurm.nodes())["n1"].wanted, (await slurm.jobs())[1].state) == (True, "CONFIGURING")
        with pytest.raises(Unsupported, match="use local or ssh"):
            await slurm.update_nodes(["n1"], NodeChange.DOWN, "stockout")


async def test_an_upgrade_of_slurm_is_followed(slurmrestd):
    slurmrestd.release = "23.11.10"
    slurm = await connect_to_slurm()
    assert await slurm.version() == "23.11.10"
    slurmrestd.release = "25.11.0"
    with pytest.raises(TryAgain):
        await slurm.update_nodes(["lab-cpu-0"], NodeChange.DOWN, "broken")
    await slurm.update_nodes(["lab-cpu-0", "lab-cpu-1"], NodeChange.DOWN, "broken")
    assert slurmrestd.faults.count("UpdateNodes") == 1


@pytest.mark.parametrize("fault", list(Fault))
@pytest.mark.parametrize("operation", ["Ping", "UpdateNodes"])
async def test_a_passing_fault_is_worth_another_try(slurmrestd, fault, operation):
    slurm = await connect_to_slurm()
    slurmrestd.faults.inject(fault, operation)
    with pytest.raises(TryAgain):
        await slurm.update_nodes(["lab-cpu-0"], NodeChange.DOWN, "broken")
    await slurm.update_nodes(["lab-cpu-0"], NodeChange.DOWN, "broken")
    assert "DOWN" in slurmrestd.cluster.state("lab-cpu-0")


async def test_scattered_nodes_fit_in_a_few_commands(scontrol, ssh, tmp_path):
    scontrol('echo "${2#nodename=}" >> updated', ssh_conn_id="controller")
    names = [f"lab-cpu-{number}" for number in range(0, 100_000, 2)]
    await (await connect_to_slurm()).update_nodes(names, NodeChange.POWER_DOWN)
    commands_run = (tmp_path / "updated").read_text().split()
    assert expand(commands_run) == names
    assert len(commands_run) <= 4


async def test_a_user_who_may_not_update_is_told_so(scontrol):
    scontrol("echo 'slurm_update error: Invalid user id' >&2; exit 1")
    with pytest.raises(WrongRequest, match="must be SlurmUser"):
        await (await connect_to_slurm()).update_nodes(["n1"], NodeChange.RESUME)


async def test_sudo_wraps_the_command_and_keeps_its_configuration(scontrol, tmp_path, monkeypatch):
    (tmp_path / "sudo").write_text(f'#!/bin/sh\necho "$1 $2 $3" > {tmp_path}/asked; shift 4; exec env -i "$@"\n')
    (tmp_path / "sudo").chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}:/usr/bin:/bin")
    scontrol(
        '[ "$SLURM_CONF" = /lab/slurm.conf ] && echo slurm 23.02.7', sudo_user="slurm", slurm_conf="/lab/slurm.conf"
    )
    assert await (await connect_to_slurm()).version() == "23.02.7"
    assert (tmp_path / "asked").read_text() == "-n -u slurm\n"


async def test_a_command_that_hangs_is_ended(scontrol, monkeypatch):
    scontrol("exec sleep 600")
    monkeypatch.setattr(commands, "COMMAND_SECONDS", 0.2)
    with pytest.raises(TryAgain, match="no answer"):
        await (await connect_to_slurm()).version()


async def test_one_ssh_login_serves_many_calls_and_is_made_again_after_a_break(scontrol, ssh):
    scontrol(ssh_conn_id="controller")
    slurm = await connect_to_slurm()
    assert all([await slurm.comment(1, "text") for _ in range(3)])
    assert len(ssh.logins) == 1
    ssh.hang_up()
    try:
        await slurm.comment(1, "text")
    except TryAgain:
        await slurm.comment(1, "text")
    assert len(ssh.logins) == 2


async def test_a_remote_command_that_is_killed_is_worth_another_try(scontrol, ssh):
    scontrol("kill -9 $PPID $$", ssh_conn_id="controller")
    with pytest.raises(TryAgain):
        await (await connect_to_slurm()).update_nodes(["n1"], NodeChange.RESUME)


@pytest.mark.parametrize(
    ("wrong", "message"),
    [("host_key", "key is not trusted"), ("no host_key", "key is not trusted"), ("private_key", "cannot log in")],
)
async def test_a_wrong_ssh_key_is_not_tried_again(scontrol, ssh, connect, wrong, message):
    other = asyncssh.generate_private_key("ssh-ed25519")
    extra = {
        "host_key": {"host_key": other.export_public_key().decode()},
        "no host_key": {"host_key": None},
        "private_key": {"private_key": other.export_private_key().decode()},
    }
    connect({"controller": ssh.connection(**extra[wrong])})
    scontrol(ssh_conn_id="controller")
    with pytest.raises(WrongRequest, match=message):
        await (await connect_to_slurm()).version()


def test_a_dead_connection_is_named_by_its_address_and_not_by_airflows_random_id(connect, tmp_path):
    with SshServer(tmp_path) as server:
        login, port = server.connection(), server.port
    rest = {"conn_type": "slurm", "host": "127.0.0.1", "port": port, "password": "token"}
    connect({"x7k2": rest, "y7k2": {"conn_type": "slurm", "extra": {"ssh_conn_id": "login"}}, "login": login})
    for works, said in (SlurmHook(conn_id).test_connection() for conn_id in ("x7k2", "y7k2")):
        assert (works, f"127.0.0.1:{port}" in said, "7k2" in said) == (False, True, False), said
