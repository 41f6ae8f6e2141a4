"""``mlfleet init``: start a project from the shipped DAGs and example files."""

from __future__ import annotations

import argparse
from pathlib import Path

from mlfleet import project


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", type=Path, metavar="DIR", help="gets dags/ and include/; no file is overwritten")
    parser.add_argument("--suite", action="store_true", help="write only what a test suite needs, with one small test")


def run(args: argparse.Namespace) -> int:
    for name, written in project.copy_into(args.folder, suite_only=args.suite):
        print(f"{'wrote' if written else 'kept '} {args.folder / name}")
    print("In that folder, " + ("'mlfleet run' runs the test." if args.suite else "'mlfleet demo' runs the example."))
    return 0
