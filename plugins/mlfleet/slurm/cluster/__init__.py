"""Cluster Toolkit's configuration, of which only the keys that power management needs are read."""

from mlfleet.slurm.cluster.model import DEFAULT_CLUSTER_FILE, Cluster, index_of
from mlfleet.slurm.cluster.nodesets import WEEK_SECONDS, Nodeset, TpuNodeset, is_flex
