"""A real controller, set up as sites do: a submit plugin, closed partitions, and a login shell that talks."""

import logging
import os
import re
from contextlib import ExitStack
from functools import cache
from pathlib import Path

import pytest

from mlfleet.core.clients.shared import run_sync
from mlfleet.sandbox.processes import wait_until
from mlfleet.slurm import CancelSlurmJobOperator, SlurmJobSensor
from mlfleet.slurm.controller import connect as connect_controller
from mlfleet.slurm.system import SYSTEM, JobQueuePlace
from tests.slurm.controller.conftest import ROOT_VARIABLE
from tests.slurm.controller.lab import Lab, require_slurm
from tests.slurm.controller.ssh_server import SshServer
from tests.slurm.jobs.test_contract import says
from tests.slurm.jobs.test_real_slurm import NODES, SETTINGS, Site, cause_of

pytestmark = [pytest.mark.long, pytest.mark.xdist_group("slurm-site")]

REASON = "Enrol in two-factor authentication first"
PLUGIN = f"""
function slurm_job_submit(job, partitions, uid)
  if job.name == "unwelcome" then
    slurm.log_user("{REASON}")
    return slurm.ERROR
  end
  if job.comment then job.comment = job.comment .. ' {{"billed": "lab"}}' end
  return slurm.SUCCESS
end
function slurm_job_modify(job, record, partitions, uid)
  return record.name == "frozen" and slurm.ERROR or slurm.SUCCESS
end
"""
PROFILE = """umask 027
printf 'Quota: 80 GB\\n12 jobs'; echo 'Two-factor authentication is coming' >&2
trap 'echo 7; echo connection reset >&2' EXIT"""
SCHEDULING = {"SchedulerParameters": "sched_interval=1,batch_sched_delay=0,bf_interval=1"}
each_site = pytest.mark.parametrize("site", ["real-ssh", "real-24.11-local", "real-24.11-rest"], indirect=True)
over_ssh = pytest.mark.parametrize("site", ["real-ssh"], indirect=True)


@pytest.fixture(scope="module")
def clusters(tmp_path_factory):
    with ExitStack() as stack:

        @cache
        def cluster(newer):
            if not newer:
                require_slurm()
            root, settings = os.environ[ROOT_VARIABLE] if newer else None, SETTINGS | SCHEDULING
            lab = Lab(
                tmp_path_factory.mktemp("site"), NODES, root=root, settings=settings | {"JobSubmitPlugins": "lua"}
            )
            (lab.folder / "job_submit.lua").write_text(PLUGIN)
            stack.enter_context(lab).power_up(NODES)
            return lab, stack.enter_context(SshServer(lab.folder)), lab.start_rest() if newer else None

        yield cluster


@pytest.fixture
def site(request, clusters, connect, airflow):
    lab, ssh, rest = clusters("24.11" in request.param)
    ssh.profile = PROFILE
    by_ssh = lab.connection(transport="ssh", ssh_conn_id="login", jobs_dir=None)
    connection = {"local": lab.connection(), "ssh": by_ssh, "rest": rest}[request.param.rpartition("-")[2]]
    connect({"slurm_default": connection, "login": ssh.connection()})
    (folder := lab.folder / re.sub(r"\W", "-", request.node.name)).mkdir()
    yield Site(lab, airflow, folder, connection is rest)
    lab.run("scontrol", "update", "partitionname=batch", "state=up", f"nodes={NODES}")


def mode(path):
    return os.stat(path).st_mode & 0o777


@each_site
def test_a_submit_plugins_refusal_fails_at_once_in_the_sites_words(site):
    task = site.job("true", options={"job-name": "unwelcome"}, retries=3).start().wait("failed")
    assert (cause_of(task), site.jobs()) == ("request", [])
    assert ("submit plugin" if site.rest else REASON) in str(task.error)  # slurmrestd drops the words.


@over_ssh
def test_a_job_that_the_plugin_will_not_release_is_cancelled(site):
    task = site.job("true", options={"job-name": "frozen"}, retries=3).start().wait("failed", timeout=20)
    assert (cause_of(task), site.jobs(), site.runs()) == ("request", ["CANCELLED"], [])


@over_ssh
@pytest.mark.parametrize(
    ("options", "ending"),
    [({"mem": 1, "mem-per-cpu": 1}, "are mutually exclusive."), ({"nod1": 1}, "more information")],
)
def test_options_that_sbatch_itself_turns_down_are_the_requests_fault(site, options, ending):
    task = site.job("true", options=options, retries=3).start().wait("failed", timeout=20)
    assert cause_of(task) == "request"
    assert str(task.error).endswith(ending)


@each_site
@pytest.mark.parametrize("state", ["inactive", "drain"])
def test_a_closed_partition_is_waited_for_deferred_until_the_queue_timeout(site, state):
    site.lab.run("scontrol", "update", "partitionname=batch", f"state={state}")
    task = site.job("true", queue_timeout=2, deferrable=True).start().wait("deferred").wait("failed")
    assert (task.xcom["outcome"]["kind"], cause_of(task)) == ("no_capacity", "capacity")
    assert "inactive or drain" in str(task.error)


@each_site
def test_a_controller_that_cannot_write_the_script_is_asked_again(site):
    spools = [site.lab.folder / f"state/hash.{number}" for number in range(10)]
    for spool in spools:
        spool.mkdir(exist_ok=True)
        spool.rename(f"{spool}.away")
        spool.touch()
    try:
        task = says(site.job("true").start(), "I/O error writing script")
    finally:
        for spool in spools:
            spool.unlink()
            Path(f"{spool}.away").rename(spool)
    assert [str(task.wait("success", timeout=120).result["job_id"])] == site.runs()


@each_site
def test_a_job_waits_for_nodes_to_join_a_partition_that_is_too_small(site):
    site.lab.run("scontrol", "update", "partitionname=batch", "nodes=lab-cpu-0")
    task = says(site.job("true", options={"nodes": 2}).start(), "pending (Partition")
    site.lab.run("scontrol", "update", "partitionname=batch", f"nodes={NODES}")
    assert task.wait("success", timeout=120).result["nodes"] == NODES


@each_site
def test_a_sensor_fails_for_a_heterogeneous_job_whose_second_component_did(site):
    leader = site.lab.submit("-N1", ":", "-N1", script=f"until [ -e {site.folder}/go ]; do sleep 0.1; done")
    sensor = says(site.task(SlurmJobSensor, job_id=leader, poke_interval=0.2).start(), "2 running")
    site.lab.run("scancel", f"{leader}+1")
    says(sensor, "1 cancelled")
    (site.folder / "go").touch()
    assert sensor.wait("failed").xcom["outcome"]["details"]["failed_elements"] == ["+1"]


@each_site
def test_a_job_stays_ours_and_private_under_a_plugins_comment_and_a_banner(site, caplog):
    caplog.set_level(logging.INFO)
    task = site.job("echo loss 0.5; umask >mask; sleep 600", wait_for_completion=False)
    job_id, output = task.run()["job_id"], Path(task.result["output"])
    wait_until(lambda: (site.folder / "mask").exists() and (site.folder / "mask").read_text(), "the script")
    assert site.lab.job(job_id, "Comment").endswith('{"billed": "lab"}')
    [live] = run_sync(SYSTEM.live_jobs(JobQueuePlace()))
    assert (live.ref.name, live.owner_tags.owner.dag_id) == (str(job_id), site.folder.name)
    assert {mode(path) for path in output.parent.glob(f"{live.work_name}*")} == {0o600}
    by_ssh = output.parent.name == "mlfleet-jobs"
    assert (site.folder / "mask").read_text() == ("0027\n" if by_ssh else "0022\n")
    assert not by_ssh or mode(output.parent) == 0o700

    sensor = site.task(SlurmJobSensor, job_id=job_id, poke_interval=0.2).start()
    assert site.task(CancelSlurmJobOperator, job_id=job_id, poll_interval=0.2).run()["state"] == "CANCELLED"
    sensor.wait("failed")
    assert ("loss 0.5" in caplog.messages, "authentication" in caplog.text) == (not site.rest, False)


@over_ssh
def test_a_later_job_removes_the_files_of_an_old_one(site):
    output = Path(site.job("true").run(timeout=120)["output"])
    assert [each.name for each in output.parent.glob(f".mlfleet-*/{output.name.partition('.')[0]}")]
    old = "mlfleet-0123456789abcdef-0"
    for path in (stale := output.with_name(f"{old}.1.out"), next(output.parent.glob(".mlfleet-*")) / old):
        path.touch()
        os.utime(path, (0, 0))
    site.job("true").run(timeout=120)
    assert (stale.exists(), output.exists()) == (False, True)


@over_ssh
def test_a_login_shell_that_runs_nothing_is_not_taken_for_an_empty_queue(site, clusters):
    async def nodes():
        return await (await connect_controller()).nodes()

    assert len(run_sync(nodes())) == 2
    clusters(False)[1].profile = "echo Down for maintenance; exit 0"
    with pytest.raises(Exception, match="did not run the command: Down for maintenance"):
        run_sync(SYSTEM.live_jobs(JobQueuePlace()))


@pytest.mark.parametrize("release", ["real-24.11"])
def test_in_a_federation_a_job_can_go_to_no_sibling(release, tmp_path, connect, airflow):
    with Lab(tmp_path, NODES, root=os.environ[ROOT_VARIABLE], accounting=True, settings=SETTINGS) as lab:
        lab.run("sacctmgr", "-i", "add", "cluster", "other")
        lab.run("sacctmgr", "-i", "add", "federation", "both", "clusters=lab,other")
        wait_until(lambda: "other" in lab.run("scontrol", "show", "federation"), "the federation")
        assert lab.job(lab.submit(), "SiblingsViable") == "lab,other"
        connect({"local": lab.connection(), "rest": lab.start_rest()})
        site = Site(lab, airflow, tmp_path, rest=False)
        job_id = site.job("true", slurm_conn_id="local", wait_for_completion=False).run()["job_id"]
        assert lab.job(job_id, "SiblingsViable") == "lab"
        # This slurmrestd can read and cancel a federation's jobs, but cannot release one.
        ended = site.task(CancelSlurmJobOperator, job_id=job_id, slurm_conn_id="rest", poll_interval=0.2).run(
            timeout=20
        )
        assert ended["state"] == "CANCELLED"
        refused = site.job("true", slurm_conn_id="rest").start().wait("failed", timeout=20)
        assert ("use the transport local or ssh" in str(refused.error), site.jobs()) == (True, ["CANCELLED"] * 2)
