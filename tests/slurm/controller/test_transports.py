"""One set of promises, kept by every transport against a real Slurm, and by the stand-in."""

import asyncio
import os
from contextlib import ExitStack
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta
from itertools import count

import pytest

from mlfleet.core.errors import TryAgain, WrongRequest
from mlfleet.sandbox.slurmrestd import Slurmrestd
from mlfleet.slurm.controller import NodeChange, Refused, SlurmHook, Unsupported
from mlfleet.slurm.controller import connect as connect_to_slurm
from mlfleet.slurm.hostlist import compress, expand
from tests.slurm.controller.conftest import ROOT_VARIABLE
from tests.slurm.controller.lab import Lab, require_slurm
from tests.slurm.controller.ssh_server import SshServer

NODES = "lab-cpu-[0-29]"
REAL_SITES = ["real-local", "real-ssh", "real-24.11-local", "real-24.11-rest"]
AWKWARD = [
    "ZONE_RESOURCE_POOL_EXHAUSTED: try [us-central1-b] State=IDLE Reason=none",
    "it's $(touch ran) `touch ran`; touch ran & echo $HOME > ran | cat \\ * #",
    '"quoted" at both "ends"',
    "--help",
    "Zürich ✓ 100%s",
]

pytestmark = [pytest.mark.usefixtures("closing_clients"), pytest.mark.xdist_group("slurm-transports")]


@dataclass
class Site:
    """A cluster that this module's tests share. Each takes nodes of its own."""

    connections: dict
    lab: Lab | None = None
    stand_in: Slurmrestd | None = None
    rest: bool = False
    numbers: count = field(default_factory=count)

    def take(self, how_many):
        return [f"lab-cpu-{next(self.numbers)}" for _ in range(how_many)]

    def submit(self, names):
        if self.lab:
            return self.lab.submit(f"--nodelist={compress(names)}", f"--nodes={len(names)}", "--time=30")
        return self.stand_in.cluster.submit(compress(names), time_limit=30)

    def cancel(self, job_id):
        return self.lab.run("scancel", str(job_id)) if self.lab else self.stand_in.cluster.cancel(job_id)

    async def until(self, read, check):
        async with asyncio.timeout(120):
            while not check(found := await read()):
                if self.stand_in:
                    self.stand_in.cluster.advance(1)
                else:
                    await asyncio.sleep(0.25)
        return found


@pytest.fixture(
    scope="module",
    params=["stand-in", *(pytest.param(name, marks=pytest.mark.long) for name in REAL_SITES)],
)
def site(request, tmp_path_factory):
    if request.param == "stand-in":
        with Slurmrestd(NODES) as stand_in:
            stand_in.cluster.suspend_timeout = 5
            yield Site(stand_in.connections(), stand_in=stand_in, rest=True)
        return
    root = os.environ[ROOT_VARIABLE] if "24.11" in request.param else None
    if not root:
        require_slurm()
    with ExitStack() as stack:
        quick = {
            "MessageTimeout": 5,
            "SuspendTimeout": 1,
            "SlurmctldParameters": "idle_on_node_suspend,power_save_interval=1",
        }
        lab = stack.enter_context(Lab(tmp_path_factory.mktemp("slurm"), NODES, root=root, settings=quick))
        connections = {"slurm_default": lab.start_rest() if request.param.endswith("rest") else lab.connection()}
        if request.param.endswith("ssh"):
            connections["controller"] = stack.enter_context(SshServer(lab.folder)).connection()
            connections["slurm_default"] = lab.connection(transport="ssh", ssh_conn_id="controller")
        yield Site(connections, lab, rest=request.param.endswith("rest"))


@pytest.fixture
async def slurm(site, connect):
    connect(site.connections)
    return await connect_to_slurm("slurm_default")


def test_the_test_button_names_the_version_and_counts_nodes(site, connect):
    connect(site.connections)
    works, message = SlurmHook().test_connection()
    assert works, message
    assert message.startswith("Slurm 2")
    assert message.endswith(" with 30 nodes")


async def test_a_failed_boot_requeues_the_job_with_its_cause_and_the_nodes_return(site, slurm):
    names = site.take(2)
    assert (await slurm.nodes())[names[0]].state == {"IDLE", "CLOUD", "POWERED_DOWN"}
    job_id = site.submit(names)
    nodes = await site.until(slurm.nodes, lambda nodes: nodes[names[1]].has("POWERING_UP"))
    assert all(nodes[name].wanted and nodes[name].busy and not nodes[name].ready for name in names)
    job = (await slurm.jobs())[job_id]
    assert (job.state, job.nodes, job.partition) == ("CONFIGURING", tuple(names), "batch")
    assert (job.time_limit, job.restarts) == (timedelta(minutes=30), 0)

    assert await slurm.comment(job_id, "no capacity")
    assert await slurm.notify(job_id, "--no capacity") is not site.rest
    await slurm.update_nodes(names, NodeChange.DOWN, "no capacity")
    node = (await slurm.nodes())[names[0]]
    assert node.state >= {"DOWN", "POWERING_UP"}
    assert not node.wanted
    assert abs(node.reason_changed_at - datetime.now(UTC)) < timedelta(minutes=5)
    job = (await slurm.jobs())[job_id]
    assert (job.state, job.restarts, job.admin_comment, job.live) == ("PENDING", 1, "no capacity", True)
    site.cancel(job_id)

    await slurm.update_nodes(names, NodeChange.POWER_DOWN)
    nodes = await site.until(slurm.nodes, lambda nodes: nodes[names[1]].state >= {"IDLE", "POWERED_DOWN"})
    assert nodes[names[1]].reason == "no capacity"
    assert not (await slurm.jobs())[job_id].live
    assert not await slurm.comment(job_id, "too late")


async def test_a_node_powers_up_and_is_forced_down(site, slurm):
    [name] = site.take(1)
    await slurm.update_nodes([name], NodeChange.POWER_UP)
    await site.until(slurm.nodes, lambda nodes: nodes[name].has("POWERING_UP"))
    await slurm.update_nodes([name], NodeChange.POWER_DOWN_FORCE, "stuck")
    node = (await slurm.nodes())[name]
    assert node.has("POWER_DOWN", "POWERING_DOWN", "POWERED_DOWN")
    assert (node.wanted, node.reason) == (False, "stuck")


@pytest.mark.parametrize("text", AWKWARD)
async def test_text_stays_text(site, slurm, text):
    name, other = site.take(2)
    await slurm.update_nodes([name], NodeChange.DOWN, text)
    job_id = site.submit([other])
    await slurm.comment(job_id, text)
    node = (await slurm.nodes())[name]
    assert (node.reason, (await slurm.jobs())[job_id].admin_comment) == (text, text)
    assert node.state == {"DOWN", "CLOUD", "POWERED_DOWN"}
    assert not (site.lab and (site.lab.folder / "ran").exists())


async def test_a_reason_is_cut_to_one_printable_line(site, slurm):
    [name] = site.take(1)
    await slurm.update_nodes([name], NodeChange.DRAIN, "one\n\x1b[2Jtwo\0" + "x" * 5000)
    node = (await slurm.nodes())[name]
    assert (node.reason[:12], len(node.reason), node.has("DRAIN")) == ("one [2Jtwo x", 1000, True)


async def test_a_refusal_does_not_hold_up_the_other_nodes(site, slurm):
    idle, down = site.take(2)
    await slurm.update_nodes([down], NodeChange.DOWN, "broken")
    with pytest.raises(Refused, match="Invalid node state"):
        await slurm.update_nodes([idle, down], NodeChange.RESUME)
    assert (await slurm.nodes())[down].has("IDLE")
    with pytest.raises(Refused, match="Invalid node name"):
        await slurm.update_nodes(["lab-gpu-0"], NodeChange.DOWN, "broken")
    with pytest.raises(WrongRequest, match="needs a reason"):
        await slurm.update_nodes([idle], NodeChange.DOWN, " ")
    await slurm.update_nodes([], NodeChange.DOWN, "no nodes must not mean all nodes")
    assert (await slurm.nodes())[idle].has("IDLE")


async def test_an_unknown_job_is_not_an_error(slurm):
    assert not await slurm.comment(999, "gone")
    assert not await slurm.notify(999, "gone")


async def test_each_node_gets_its_own_address(site, slurm):
    first, second = site.take(2)
    await slurm.set_addresses({second: "127.0.0.3", first: "127.0.0.2"})
    nodes = await slurm.nodes()
    assert (nodes[first].address, nodes[first].hostname) == ("127.0.0.2", first)
    assert (nodes[second].address, nodes[second].hostname) == ("127.0.0.3", second)


async def test_a_reservation_is_made_moved_and_deleted(site, slurm):
    names, soon = site.take(1), datetime.now(UTC) + timedelta(hours=1)
    assert await slurm.reservations() == (None if site.rest else set())
    if site.rest:
        with pytest.raises(Unsupported, match="local or ssh"):
            await slurm.reserve("end-of-life", names, soon, timedelta(minutes=10))
        return
    await slurm.reserve("end-of-life", names, soon, timedelta(minutes=5))
    await slurm.reserve("end-of-life", names, soon, timedelta(minutes=10))
    assert await slurm.reservations() == {"end-of-life"}
    shown = dict(pair.partition("=")[::2] for pair in site.lab.run("scontrol", "show", "reservation").split())
    assert (shown["Duration"], shown["Nodes"], "MAINT" in shown["Flags"]) == ("00:10:00", names[0], True)
    assert abs(datetime.fromisoformat(shown["StartTime"]).astimezone(UTC) - soon) < timedelta(minutes=2)
    await slurm.unreserve("end-of-life")
    await slurm.unreserve("end-of-life")
    assert await slurm.reservations() == set()


async def test_a_controller_that_is_away_is_not_an_empty_cluster(site, slurm):
    if site.lab:
        site.lab.halt("slurmctld")
    else:
        site.stand_in.controller_up = False
    calls = [slurm.nodes(), slurm.jobs(), slurm.comment(1, "x"), slurm.update_nodes(["lab-cpu-0"], NodeChange.RESUME)]
    outcomes = await asyncio.gather(*calls, return_exceptions=True)
    if site.lab:
        site.lab.start_controller()
    else:
        site.stand_in.controller_up = True
    assert [type(outcome) for outcome in outcomes] == [TryAgain] * 4, outcomes
    assert len(await slurm.nodes()) == len(expand(NODES))
