"""How long Slurm waits, from starting the power program to the bulkInsert, on a live Airflow."""

import json
import os
import shutil
import statistics
import subprocess
import time

from tests.bench._setup import ROOT, go_offline, table

#: Nodes in a resume, and how often it is measured.
SIZES = ((1, 7), (5000, 3))
TARGET_SECONDS = 5

CLUSTER = {
    "slurm_cluster_name": "lab",
    "project": "lab-project",
    "nodeset": {
        "cpu": {
            "instance_template": "projects/lab-project/global/instanceTemplates/cpu",
            "subnetwork": "projects/lab-project/regions/us-central1/subnetworks/default",
            "node_count_dynamic_max": 5000,
            "zone_policy_allow": ["us-central1-a"],
        }
    },
    "partitions": {"batch": {"partition_nodeset": ["cpu"]}},
}


def measure(folder, airflow, slurm, compute, nodes):
    """Resume the nodes and suspend them again. Returns the seconds to the program's exit and to the bulkInsert."""

    def call(program, dag_id):
        env = {"SLURM_CONF": str(folder / "slurm.conf"), "SLURM_RESUME_FILE": str(folder / "resume.json")}
        subprocess.run([folder / program, nodes], env=env, cwd=folder, check=True, capture_output=True)
        exited = time.monotonic()
        assert airflow.runs(dag_id)[-1].wait() == "success"
        return exited

    job_id = slurm.cluster.submit(nodes)
    (folder / "resume.json").write_text(json.dumps(slurm.cluster.resume_data(job_id)))
    began = time.monotonic()
    exited = call("mlfleet-resume", "slurm_resume")
    [insert] = [each for each in compute.faults.calls if each.at > began and each.operation.endswith("bulkInsert")]
    slurm.cluster.finish(job_id)
    slurm.cluster.set_state(nodes, "IDLE+CLOUD+POWERED_DOWN")
    call("mlfleet-suspend", "slurm_suspend")
    return exited - began, insert.at - began


def main():
    folder = go_offline()
    from mlfleet.sandbox.airflow_home import USER, AirflowHome
    from mlfleet.sandbox.compute import ComputeStandIn
    from mlfleet.sandbox.live import LiveAirflow
    from mlfleet.sandbox.slurmrestd import Slurmrestd
    from tests.slurm.controller import power

    (folder / "dags").mkdir()
    for name in ("slurm_resume.py", "slurm_suspend.py"):
        shutil.copy(ROOT / "dags" / name, folder / "dags")
    (folder / "cluster.json").write_text(json.dumps(CLUSTER))
    power.install(folder)
    rows = []
    with Slurmrestd("lab-cpu-[0-4999]") as slurm, ComputeStandIn() as compute:
        compute.seed(CLUSTER)
        home = AirflowHome(folder / "airflow", folder / "dags", slurm.connections() | compute.connections())
        params = "".join(f"[{role}]\ncluster = {folder / 'cluster.json'}\n" for role in ("resume", "suspend"))
        power.configure(folder, params, url=home.url, username=USER, password=home.password)
        with LiveAirflow(home) as airflow:
            for dag_id in ("slurm_resume", "slurm_suspend"):
                airflow.unpause(dag_id)
            for size, repeats in SIZES:
                samples = [measure(folder, airflow, slurm, compute, f"lab-cpu-[0-{size - 1}]") for _ in range(repeats)]
                exits, inserts = zip(*samples, strict=True)
                figures = (statistics.median(exits), min(inserts), statistics.median(inserts), max(inserts))
                verdict = "met" if statistics.median(inserts) < TARGET_SECONDS else "missed"
                rows.append((size, repeats, *(f"{seconds:.2f}" for seconds in figures), verdict))
    print(f"Seconds from the power program's start, on {os.cpu_count()} cores at load {os.getloadavg()[0]:.1f}")
    header = ("nodes", "runs", "program exits", "bulkInsert: least", "median", "most", f"under {TARGET_SECONDS} s")
    table(header, rows)


if __name__ == "__main__":
    main()
