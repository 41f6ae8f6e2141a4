"""The keys of Cluster Toolkit's configuration that mlfleet does not read, and which of them to warn of."""

from __future__ import annotations

import difflib
from collections.abc import Collection, Iterator, Mapping
from typing import Any

#: By section, the keys that only set up the controller or the nodes' own software. "" is the top level.
_HARMLESS = {
    "": """
        accounting_storage_backup_host backup_controller_key_timeout cgroup_conf_tpl cloud_parameters cloudsql_secret
        cluster_id controller_network_attachment controller_startup_scripts_timeout controller_state_disk
        disable_default_mounts enable_bigquery_load enable_debug_logging enable_slurm_auth epilog_scripts
        extra_logging_flags google_app_cred_path hybrid install_dir login_groups login_startup_scripts_timeout
        munge_mount network_storage nodeset_dyn ompi_version output_dir prolog_scripts slurm_backup_controller_ip
        slurm_backup_controller_name slurm_bin_dir slurm_conf_tpl slurm_control_addr slurm_control_host
        slurm_control_host_port slurm_key_mount slurm_log_dir slurm_scripts_dir slurmdbd_conf_tpl task_epilog_scripts
        task_prolog_scripts
        """,
    "nodeset": "instance_properties_json network_storage node_conf",
    "nodeset_tpu": "network_storage node_conf",
    "partitions": "partition_conf partition_feature partition_nodeset_dyn",
}
_TOOLKITS_SYNC = "mlfleet does not do this; it works only while Cluster Toolkit's own sync runs on the controller"
_ADVICE = {
    "enable_maintenance_reservation": _TOOLKITS_SYNC,
    "enable_opportunistic_maintenance": _TOOLKITS_SYNC,
    "endpoint_versions": "mlfleet takes the version from the Google connection's compute_api_version",
}
_MAX_WARNINGS = 50


def unread_keys(document: Mapping[str, Any], read: Mapping[str, Collection[str]]) -> list[str]:
    """Name each key that is set, is not among those ``read`` in its section, and may change how nodes are powered."""
    warnings: list[str] = []
    for section, path, entry in _entries(document):
        for key in map(str, entry):
            if entry.get(key) and key not in read[section] and key not in _HARMLESS.get(section, "").split():
                if len(warnings) == _MAX_WARNINGS:
                    return warnings
                # This is the default of both Cluster Toolkit and mlfleet.
                if (key, entry[key]) != ("endpoint_versions", {"compute": "beta"}):
                    warnings.append(f"{path}{key[:100]}: {_ADVICE.get(key) or _unknown(key, read[section])}")
    if (universe := document.get("universe_domain")) not in (None, "", "googleapis.com"):
        warnings.append(f"universe_domain: calls go to {universe} only if the Google connection's endpoints name it")
    return warnings


def _unknown(key: str, known: Collection[str]) -> str:
    nearest = difflib.get_close_matches(key[:100], known, n=1, cutoff=0.8)
    return "mlfleet does not know this key, and ignores it" + (f"; did you mean {nearest[0]}?" if nearest else "")


def _entries(document: Mapping[str, Any]) -> Iterator[tuple[str, str, Mapping[str, Any]]]:
    yield "", "", document
    for section in ("nodeset", "nodeset_tpu", "partitions"):
        for name, entry in (document.get(section) or {}).items():
            if isinstance(entry, Mapping) and not entry.get("gke_nodepool"):
                yield section, f"{section}.{name}.", entry
                if isinstance(flex := entry.get("dws_flex"), Mapping):
                    yield "dws_flex", f"{section}.{name}.dws_flex.", flex
