"""How long Slurm waits, from starting the power program to the bulkInsert, on a live Airflow."""

import json
import os
import shutil
import statistics
import subprocess
import time
from itertools import islice

from tests.bench._setup import ROOT, go_offline, table

#: Each row's name, its nodes, and how often it is measured. Airflow's first task is slow to start.
CASES = (("the first after a start", 1, 1), ("1 node", 1, 5), ("5,000 nodes", 5000, 1))
NODES = sum(size * repeats for _, size, repeats in CASES)
TARGET_SECONDS = 5

CLUSTER = {
    "slurm_cluster_name": "lab",
    "project": "lab-project",
    "nodeset": {
        "cpu": {
            "instance_template": "projects/lab-project/global/instanceTemplates/cpu",
            "subnetwork": "projects/lab-project/regions/us-central1/subnetworks/default",
            "node_count_dynamic_max": NODES,
            "zone_policy_allow": ["us-central1-a"],
        }
    },
    "partitions": {"batch": {"partition_nodeset": ["cpu"]}},
}


def measure(folder, airflow, slurm, compute, nodes):
    """Resume the nodes for a job. Returns the seconds to the program's exit and to the bulkInsert."""
    job_id = slurm.cluster.submit(nodes)
    (folder / "resume.json").write_text(json.dumps(slurm.cluster.resume_data(job_id)))
    env = {"SLURM_CONF": str(folder / "slurm.conf"), "SLURM_RESUME_FILE": str(folder / "resume.json")}
    began = time.monotonic()
    subprocess.run([folder / "mlfleet-resume", nodes], env=env, cwd=folder, check=True, capture_output=True)
    exited = time.monotonic()
    assert airflow.runs("slurm_resume")[-1].wait() == "success"
    [insert] = [call for call in compute.faults.calls if call.at > began and call.operation.endswith("bulkInsert")]
    return exited - began, insert.at - began


def main():
    folder = go_offline()
    from mlfleet.sandbox.airflow_home import USER, AirflowHome
    from mlfleet.sandbox.compute import ComputeStandIn
    from mlfleet.sandbox.live import LiveAirflow
    from mlfleet.sandbox.slurmrestd import Slurmrestd
    from mlfleet.slurm.hostlist import compress
    from tests.slurm.controller import power

    (folder / "dags").mkdir()
    shutil.copy(ROOT / "dags/slurm_resume.py", folder / "dags")
    (folder / "cluster.json").write_text(json.dumps(CLUSTER))
    power.install(folder)
    rows = []
    with Slurmrestd(f"lab-cpu-[0-{NODES - 1}]") as slurm, ComputeStandIn() as compute:
        compute.seed(CLUSTER)
        home = AirflowHome(folder / "airflow", folder / "dags", slurm.connections() | compute.connections())
        params = f"[resume]\ncluster = {folder / 'cluster.json'}\n"
        power.configure(folder, params, url=home.url, username=USER, password=home.password)
        with LiveAirflow(home) as airflow:
            airflow.unpause("slurm_resume")
            unused = iter(slurm.cluster.nodes)
            for name, size, repeats in CASES:
                hostlists = [compress(islice(unused, size)) for _ in range(repeats)]
                samples = [measure(folder, airflow, slurm, compute, nodes) for nodes in hostlists]
                exits, inserts = zip(*samples, strict=True)
                figures = (statistics.median(exits), min(inserts), statistics.median(inserts), max(inserts))
                verdict = "met" if statistics.median(inserts) < TARGET_SECONDS else "missed"
                rows.append((name, repeats, *(f"{seconds:.2f}" for seconds in figures), verdict))
    print(f"Seconds from the power program's start, on {os.cpu_count()} cores at load {os.getloadavg()[0]:.1f}")
    header = ("resume", "runs", "program exits", "bulkInsert: least", "median", "most", f"under {TARGET_SECONDS} s")
    table(header, rows)


if __name__ == "__main__":
    main()
