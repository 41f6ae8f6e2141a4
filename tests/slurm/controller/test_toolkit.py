"""The steps of docs/slurm-toolkit.md, on a controller that is laid out as Cluster Toolkit's."""

import re
import subprocess
import sys
from importlib.resources import files
from pathlib import Path

import pytest

from mlfleet.core.clients.shared import run_sync
from mlfleet.core.errors import WrongRequest
from mlfleet.sandbox.processes import wait_until
from mlfleet.slurm.cluster import Cluster
from mlfleet.slurm.system import CLUSTER_FILE, SYSTEM
from tests.slurm.controller import power
from tests.slurm.controller.lab import Lab, require_slurm
from tests.slurm.controller.test_power_program import AirflowApi
from tests.slurm.sync_lab import nodeset

MANUAL = (Path(__file__).parents[3] / "docs/slurm-toolkit.md").read_text()
CLOUD_CONF = """SlurmctldParameters=cloud_dns,enable_configless,idle_on_node_suspend
ResumeProgram=/bin/true
ResumeFailProgram=/bin/true
SuspendProgram=/bin/true
"""
SLURMSYNC = """
def reconfigure_slurm(): print("reconfigure")
def sync_instances(): print("power")
def sync_flex_migs(lookup): print("power")
def sync_placement_groups(): print("power")
def update_topology(lookup): print("topology")
def main(): reconfigure_slurm(), sync_instances(), sync_flex_migs(1), sync_placement_groups(), update_topology(1)
"""


@pytest.mark.parametrize(
    ("script", "status", "output"),
    [(SLURMSYNC, 0, "reconfigure\ntopology\n"), (SLURMSYNC.replace("sync_instances", "sync_nodes"), 1, "")],
    ids=["known", "renamed"],
)
def test_the_toolkits_sync_keeps_every_duty_but_power(tmp_path, script, status, output):
    (tmp_path / "slurmsync.py").write_text(script)
    (tmp_path / "util.py").write_text("def init_log_and_parse(parser): parser.parse_args()")
    command = [sys.executable, "-IS", str(files("mlfleet.slurm") / "toolkit_sync.py")]
    done = subprocess.run(command, env={"MLFLEET_TOOLKIT_SCRIPTS": str(tmp_path)}, capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (status, output)


@pytest.mark.long
def test_the_manuals_lines_work_below_the_include_and_each_mistake_is_named(tmp_path, connect):
    require_slurm()
    programs = power.install(tmp_path / "programs")
    ours = re.search(r"```ini\n *(ResumeProgram.*?)```", MANUAL, re.DOTALL)[1]
    ours = re.sub(r" */usr/local/bin", str(tmp_path / "programs"), ours).replace("   ", "")
    lab, include = Lab(tmp_path, "lab-cpu-0"), "include cloud.conf\n"
    lines = lab.conf.read_text().splitlines(keepends=True)
    generated = [line for line in lines if line.startswith(("NodeName", "PartitionName"))]
    template = "".join(
        line for line in lines if line not in generated and not re.match(r"\w+Program|SlurmctldPar", line)
    )
    (tmp_path / "cloud.conf").write_text(CLOUD_CONF + "".join(generated))
    lab.conf.write_text(template + include)
    document = {"slurm_cluster_name": "lab", "project": "p", "bucket_path": "gs://bucket/lab-files"}
    cluster = Cluster.load(document | {"nodeset": {"cpu": nodeset("cpu", node_count_dynamic_max=1)}})
    connect({"slurm_default": lab.connection()})

    def reconfigured(ending):
        """Write slurm.conf anew and restart, as the Toolkit does. Return what --check and the doctor say."""
        lab.halt("slurmctld", grace=10)
        lab.conf.write_text(template + ending)
        lab.start_controller()
        check = subprocess.run([programs["ResumeProgram"], "--check"], env=lab.env, capture_output=True, text=True)
        try:
            return check.returncode, check.stderr, run_sync(next(SYSTEM.probes({CLUSTER_FILE: cluster})).check())
        except WrongRequest as error:
            return check.returncode, check.stderr, str(error)

    with AirflowApi() as api, lab:
        power.configure(tmp_path, url=api.url, username="slurm", password=api.password, bin_dir=lab.bin)
        status, *said = reconfigured(ours + include)
        assert (status, ["ResumeProgram is /bin/true" in text for text in said]) == (1, [True, True]), said
        status, check, doctor = reconfigured(include + ours + "SlurmctldParameters=idle_on_node_suspend\n")
        assert (status, "lacks enable_configless and cloud_dns" in check) == (1, True), check
        assert "lacks enable_configless" in doctor
        status, check, doctor = reconfigured(include + ours)
        assert (status, doctor.endswith("Nodes: 1")) == (0, True), (check, doctor)
        assert "cloud_dns,enable_configless,idle_on_node_suspend" in lab.run("scontrol", "show", "config")
        lab.submit()
        wait_until(lambda: api.runs, "Slurm to call the power program", 120)
    assert [(dag_id, conf["nodes"]) for (dag_id, _), conf in api.runs.items()] == [("slurm_resume", "lab-cpu-0")]
