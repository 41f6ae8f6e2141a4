"""Cluster Toolkit's configuration as it stores it: in a bucket, one file for each nodeset and partition."""

import pytest
import yaml

from mlfleet.core.errors import Unavailable, WrongRequest
from mlfleet.core.inputs import documents
from mlfleet.sandbox.faults import Fault
from mlfleet.sandbox.world import Sandbox
from mlfleet.slurm import ResumeNodesOperator
from mlfleet.slurm.cluster import Cluster
from tests.slurm.sync_lab import GOING, ZONE, simulated_lab

BUCKET = "gs://slurm-lab1a2b3/lab-files"


def nodeset(name, **changes):
    """Every key that Terraform writes, with its default."""
    return {
        "nodeset_name": name,
        "instance_template": "https://www.googleapis.com/compute/beta/projects/lab-project/global/instanceTemplates/cpu",
        "subnetwork": "https://www.googleapis.com/compute/v1/projects/lab-project/regions/us-central1/subnetworks/a",
        "node_count_static": 0,
        "node_count_dynamic_max": 12,
        "zone_policy_allow": [ZONE],
        "zone_policy_deny": ["us-central1-b"],
        "zone_target_shape": "ANY_SINGLE_ZONE",
        "dws_flex": {"enabled": False, "max_run_duration": 604800, "use_bulk_insert": False, "use_job_duration": False},
        "instance_properties_json": "null",
        "node_conf": {"CoreSpecCount": 1},
        "network_storage": [],
        **dict.fromkeys(
            ("enable_placement", "enable_maintenance_reservation", "enable_opportunistic_maintenance"), False
        ),
        **dict.fromkeys(
            ("instance_properties", "placement_max_distance", "accelerator_topology", "maintenance_interval")
        ),
        **dict.fromkeys(("reservation_name", "future_reservation"), ""),
    } | changes


def layout(**core):
    files = {
        "config.yaml": {
            "slurm_cluster_name": "lab",
            "project": "lab-project",
            "bucket_path": BUCKET,
            "cloudsql_secret": "hunter2",
            "slurm_conf_tpl": "ClusterName={name}\ninclude cloud.conf\n",
            "endpoint_versions": {"compute": "beta"},
            "hybrid": False,
        }
        | core,
        "nodeset_configs/cpu.yaml": nodeset("cpu"),
        "nodeset_dyn_configs/dyn.yaml": {"nodeset_name": "dyn", "nodeset_feature": "dyn"},
        "nodeset_tpu_configs/kept.yaml": {
            "nodeset_name": "kept",
            "zone": ZONE,
            "tf_version": "2.14.0",
            "node_type": "v4-8",
        },
        "partition_configs/batch.yaml": {
            "partition_name": "batch",
            "partition_nodeset": ["cpu"],
            "partition_nodeset_dyn": ["dyn"],
            "partition_conf": {"Default": "YES"},
            "enable_job_exclusive": True,
        },
    }
    return {name: yaml.safe_dump(content).encode() for name, content in files.items()} | {
        "slurm-gcp-devel.zip": b"\xff"
    }


@pytest.fixture
def lab(connect):
    with simulated_lab(connect) as lab:
        lab.gce.objects |= {f"{BUCKET[5:]}/{name}": data for name, data in layout().items()}
        lab.gce.objects[f"{BUCKET[5:]}-2/nodeset_configs/other.yaml"] = b"{"
        yield lab


def copy(folder, files):
    for name, data in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(data)
    return folder


def test_every_way_of_naming_it_gives_the_same_cluster(lab, tmp_path):
    folder = copy(tmp_path / "copy", layout())
    pointer = copy(tmp_path, {"config.yaml": f"bucket_path: {BUCKET}".encode()}) / "config.yaml"
    stale = copy(tmp_path / "stale", {"config.yaml": layout(project="former")["config.yaml"]})
    sources = [BUCKET, f" {BUCKET}/", f"{BUCKET}/config.yaml", folder, str(folder / "config.yaml"), pointer, stale]
    first, *others = map(Cluster.load, sources)
    assert others == [first] * 6
    assert (list(first.nodesets), list(first.partitions), first.warnings) == (["cpu", "kept"], ["batch"], ())
    assert "hunter2" not in first.model_dump_json()


def test_after_a_terraform_apply_the_next_task_uses_the_new_nodeset_and_template(lab):
    link = lab.gce.add_template("newer", "c3-standard-4")
    lab.gce.objects[f"{BUCKET[5:]}/nodeset_configs/8gpu.yaml"] = yaml.safe_dump(
        nodeset("8gpu", instance_template=link)
    ).encode()
    lab.slurm.add_nodes("lab-8gpu-[0-11]")
    lab.slurm.power_up("lab-8gpu-0")
    lab.gce.faults.inject(Fault.ERROR, "storage.objects.get", status=503)
    arguments = {"nodes": "lab-8gpu-0", "cluster": BUCKET, "poll_interval": 0.05}
    lab.airflow.task(lambda: ResumeNodesOperator(task_id="resume", **arguments)).run()
    assert lab.gce.vms()["lab-8gpu-0"]["machineType"].endswith("/c3-standard-4")
    assert lab.sync(cluster=BUCKET).run()["changes"] == []
    lab.slurm.set_state("lab-8gpu-0", GOING)
    assert lab.suspend("lab-8gpu-0", cluster=BUCKET).run()["deleted"] == "lab-8gpu-0"


@pytest.mark.parametrize(
    ("name", "data", "kind", "cause"),
    [
        ("config.yaml", None, Unavailable, "it has no config.yaml"),
        ("nodeset_configs/cpu.yaml", None, Unavailable, "the partition batch needs nodeset_configs/cpu.yaml"),
        ("nodeset_configs/cpu.yaml", b"a: [", WrongRequest, "nodeset_configs/cpu.yaml, line"),
        ("nodeset_configs/cpu.yaml", b"", WrongRequest, "nodeset_configs/cpu.yaml: write 'key: value'"),
        ("nodeset_configs/cpu.yaml", b"node_count_static: 1", WrongRequest, "nodeset.cpu.instance_template"),
        ("nodeset_configs/copy.yaml", b"nodeset_name: cpu", WrongRequest, "another file also defines cpu"),
        ("nodeset_configs/big.yaml", b"#" * (documents.MAX_BYTES + 1), WrongRequest, "big.yaml: it is larger"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_defective_bucket_is_refused_with_the_file_and_the_cause(lab, name, data, kind, cause):
    lab.gce.objects[key := f"{BUCKET[5:]}/{name}"] = data
    if data is None:
        del lab.gce.objects[key]
    with pytest.raises(WrongRequest, match=f"^{BUCKET}.*{cause}") as refusal:
        Cluster.load(BUCKET)
    assert type(refusal.value) is kind


@pytest.mark.parametrize(
    ("address", "cause"), [("gs://", "write"), ("gs://A B/c", "write"), ("gs://none/a", "not exist")]
)
def test_a_wrong_address_is_refused(lab, address, cause):
    with pytest.raises(WrongRequest, match=cause):
        Cluster.load(address)


@pytest.mark.parametrize(
    ("core", "changes", "named"),
    [
        ({}, {"enable_maintenance_reservation": True}, "nodeset.cpu.enable_maintenance_reservation: mlfleet does not"),
        ({}, {"enable_opportunistic_maintenance": True}, "nodeset.cpu.enable_opportunistic_maintenance: mlfleet"),
        ({}, {"provisioning_engine": "MIG"}, "nodeset.cpu: provisioning_engine MIG is not supported"),
        ({}, {"enable_placment": True}, "nodeset.cpu.enable_placment: mlfleet does not know this key"),
        ({}, {"dws_flex": {"next_year": 1}}, "nodeset.cpu.dws_flex.next_year"),
        ({"universe_domain": "example.goog"}, {}, "universe_domain: calls go to example.goog only if"),
        ({"endpoint_versions": {"compute": "alpha"}}, {}, "endpoint_versions"),
    ],
)
def test_a_key_that_is_not_acted_on_is_named(core, changes, named):
    document = yaml.safe_load(layout(**core)["config.yaml"]) | {"nodeset": {"cpu": nodeset("cpu", **changes)}}
    [warning] = Cluster.load(document).warnings
    assert warning.startswith(named)


def test_each_task_logs_those_keys(lab, caplog):
    lab.cluster["nodeset"]["cpu"]["enable_maintenance_reservation"] = True
    lab.sync().run()
    assert "nodeset.cpu.enable_maintenance_reservation" in caplog.text


@pytest.mark.parametrize(("cluster", "name"), [("hpc-", "cpu"), ("a--b", "8gpu"), ("h", "100"), ("a" * 20, "z" * 14)])
def test_any_name_that_terraform_allows_starts_a_placed_node(lab, cluster, name):
    document = {
        "slurm_cluster_name": cluster,
        "project": "lab-project",
        "nodeset": {name: nodeset(name, enable_placement=True)},
    }
    lab.slurm.add_nodes(nodes := f"{cluster}-{name}-[9-10]")
    lab.slurm.power_up(nodes)
    arguments = {"nodes": nodes, "cluster": document, "poll_interval": 0.05}
    assert lab.airflow.task(lambda: ResumeNodesOperator(task_id="resume", **arguments)).run()["started"] == nodes


def test_the_sandbox_does_not_follow_a_file_to_a_real_bucket(lab, tmp_path):
    sandbox = Sandbox(copy(tmp_path, {"slurm/config.yaml": f"bucket_path: {BUCKET}".encode()}))
    sandbox._start_slurm()
    assert (hasattr(sandbox, "compute"), lab.gce.faults.count()) == (False, 0)
