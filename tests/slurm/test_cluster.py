import copy
import json

import pytest
import yaml

from mlfleet.core.errors import WrongRequest
from mlfleet.slurm.cluster import DEFAULT_CLUSTER_FILE, Cluster

NODESET = {
    "instance_template": "https://www.googleapis.com/compute/beta/projects/p/global/instanceTemplates/t",
    "subnetwork": "https://www.googleapis.com/compute/v1/projects/p/regions/us-east4/subnetworks/s",
    "node_count_static": 2,
    "node_count_dynamic_max": 10,
    "zone_policy_allow": ["us-east4-a"],
}
FLEX = {"dws_flex": {"enabled": True}}
PLACED = {"enable_placement": True}


def file(**changes):
    return {"slurm_cluster_name": "lab", "project": "p", "nodeset": {"a3-big": copy.deepcopy(NODESET) | changes}}


def with_tpu(**fields):
    return Cluster.load(file() | {"nodeset_tpu": {"t": {"zone": "us-east5-a", "tf_version": "v", **fields}}})


def test_the_example_loads_and_survives_the_trip_to_a_triggerer():
    cluster = Cluster.load(DEFAULT_CLUSTER_FILE)
    assert Cluster.model_validate_json(cluster.model_dump_json()) == cluster
    assert cluster.nodeset["flex"].uses_groups


def test_a_controllers_own_file_loads_and_its_secrets_stay_behind(tmp_path):
    unset = dict.fromkeys(("reservation_name", "future_reservation", "maintenance_interval"), "")
    unset |= dict.fromkeys(("placement_max_distance", "accelerator_topology", "instance_properties"))
    document = file(nodeset_name="a3-big", node_conf={}, zone_policy_deny=[], **unset)
    document |= {"cloudsql_secret": "hunter2", "nodeset_tpu": None, "nodeset_dyn": {"dyn": {"nodeset_feature": "x"}}}
    document["nodeset"]["pods"] = {"gke_nodepool": "pool", "node_count_static": 1}
    (tmp_path / "config.yaml").write_text(yaml.safe_dump(document))
    cluster = Cluster.load(tmp_path / "config.yaml")
    assert (list(cluster.nodesets), cluster.nodeset["a3-big"].region) == (["a3-big"], "us-east4")
    assert "hunter2" not in json.dumps(cluster.model_dump())


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        (FLEX | {"spot": True}, "spot"),
        (FLEX | {"instance_properties": {"scheduling": {"provisioningModel": "SPOT"}}}, "spot"),
        (FLEX | {"reservation_name": "r"}, "dws_flex cannot use reservation_name"),
        ({"reservation_name": "r", "future_reservation": "f"}, "exclude each other"),
        (PLACED | {"future_reservation": "f"}, "cannot be used with placement"),
        (PLACED | {"machine_type": "a3-highgpu-8g", "placement_max_distance": 1}, "a3 machines"),
        ({"placement_max_distance": 2}, "need placement"),
        ({"accelerator_topology": "1x72"}, "need placement"),
        ({"reservation_name": "r", "zone_policy_allow": []}, "one zone"),
        ({"zone_policy_deny": ["us-east4-a"]}, "every zone"),
        ({"zone_policy_allow": ["us-west1-a"]}, "outside us-east4"),
        ({"zone_policy_allow": [], "subnetwork": "default"}, "subnetwork"),
        ({"instance_template": "../../other"}, "instance_template: write it like"),
        ({"nodeset_name": 'x" OR "'}, "nodeset_name: write it like"),
        ({"node_count_static": -1}, "node_count_static"),
    ],
)
def test_a_wrong_nodeset_is_refused_with_its_cause(changes, cause):
    with pytest.raises(WrongRequest, match=f"^cluster: nodeset.a3-big.*{cause}"):
        Cluster.load(file(**changes))


@pytest.mark.parametrize(
    ("node", "ours"),
    [
        ("lab-a3-big-0", True),
        ("lab-a3-big-11", True),
        ("lab-a3-big-12", False),
        ("lab-a3-big-01", False),
        ("lab-a3-big-", False),
        ("lab-a3-0", False),
        ("lab2-a3-big-0", False),
    ],
)
def test_only_configured_names_are_nodes(node, ours):
    assert (Cluster.load(file()).nodeset_of(node) is not None) is ours


def test_a_policy_is_recognised_although_its_nodeset_has_a_hyphen():
    cluster = Cluster.load(file())
    assert cluster.job_of_policy(cluster.policy_name("a3-big", 42, 1)) == 42
    assert cluster.job_of_policy("lab-slurmgcp-managed-other-42-1") is None


@pytest.mark.parametrize(
    ("node_type", "vms"),
    [("v2-8", 1), ("v3-32", 4), ("v4-8", 1), ("v5p-128", 16), ("v5litepod-1", 1), ("v6e-8", 1), ("v6e-16", 4)],
)
def test_a_tpus_workers_follow_from_its_type(node_type, vms):
    assert with_tpu(node_type=node_type).nodeset_tpu["t"].vm_count == vms


@pytest.mark.parametrize(("version", "topology", "vms"), [("V4", "2x2x4", 4), ("V6E", "2x4", 1), ("V5P", "2x2x2", 2)])
def test_or_from_its_topology(version, topology, vms):
    assert with_tpu(accelerator_config={"version": version, "topology": topology}).nodeset_tpu["t"].vm_count == vms


@pytest.mark.parametrize(
    "key", ["slurm_cluster_name", "project", "universe_domain", "nodeset_name", "instance_template"]
)
@pytest.mark.parametrize("blank", ["  ", "\t", "\u00a0"])
def test_a_name_that_is_only_spaces_is_refused(key, blank):
    with pytest.raises(WrongRequest, match=f"{key}: it is only spaces"):
        Cluster.load(file(**{key: blank}) if key in ("nodeset_name", "instance_template") else file() | {key: blank})
