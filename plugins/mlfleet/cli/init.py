"""``mlfleet init``: start a project from the shipped DAGs and example files."""

from __future__ import annotations

import argparse
from pathlib import Path

from mlfleet import project


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", type=Path, metavar="DIR", help="gets dags/ and include/; no file is overwritten")


def run(args: argparse.Namespace) -> int:
    for name, written in project.copy_into(args.folder):
        print(f"{'wrote' if written else 'kept '} {args.folder / name}")
    return 0
