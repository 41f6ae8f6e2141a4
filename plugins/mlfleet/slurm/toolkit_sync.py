"""Cluster Toolkit's periodic sync, without the duties that the DAG slurm_sync has taken over.

Copy this one file to the controller, and have slurmcmd.service run it with the Python that slurmsync.py names in its
first line. The controller then still follows a `terraform apply`, and keeps its topology and maintenance duties.
"""

import argparse
import importlib
import os
import sys

TAKEN_OVER = ("sync_instances", "sync_placement_groups")


def main() -> None:
    sys.path.insert(0, os.environ.get("MLFLEET_TOOLKIT_SCRIPTS", "/slurm/scripts"))
    slurmsync, util = map(importlib.import_module, ("slurmsync", "util"))
    for duty in TAKEN_OVER:
        if not hasattr(slurmsync, duty):
            # Going on would let two syncs power the same nodes.
            sys.exit(f"This release of slurmsync.py has no {duty}, so its power management cannot be turned off")
    for duty in (*TAKEN_OVER, "sync_flex_migs"):  # Older Cluster Toolkit releases have no sync_flex_migs.
        setattr(slurmsync, duty, lambda *_: None)
    util.init_log_and_parse(argparse.ArgumentParser())
    slurmsync.main()


if __name__ == "__main__":
    main()
