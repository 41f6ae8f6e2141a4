"""The ``mlfleet`` command. Each subcommand is a module here with ``configure(parser)`` and ``run(args)``."""

from __future__ import annotations

import argparse
import gc
import importlib
import sys
from collections.abc import Sequence

from mlfleet import __version__
from mlfleet.core import secrets
from mlfleet.core.errors import FleetError

# Only the chosen one is imported: each needs different extras, and some are slow to load.
COMMANDS = {
    "run": "run the tests of a matrix on this machine, with no Airflow and no cloud",
    "plan": "show what a run of a matrix would start, and the most that it could cost",
    "demo": "run the test-job pipeline once against the sandbox",
    "up": "start the sandbox and an Airflow with its UI",
    "sandbox": "start only the sandbox, and point an existing Airflow's connections at it",
    "test": "run the tests of a matrix through Airflow's REST API, for CI",
    "compare": "say whether the tests do worse with one value of a variable than with another",
    "bisect": "find the first build with which a test regresses or fails",
    "history": "show the tests' trends, or accept a metric's new level",
    "pool": "show or change a ticket pool",
    "doctor": "check the files in include/ and the connections",
    "policy": "print the least cloud permissions that the files in include/ need",
    "verify": "check the real services against what the guarantees assume",
    "drill": "crash and kill tasks in the sandbox, and count what leaks",
    "init": "write the DAGs and the example files into a folder",
}


def main(argv: Sequence[str] | None = None) -> int:
    gc.set_threshold(100_000)  # By default, collections take a tenth of a short command's time.
    argv = list(sys.argv[1:] if argv is None else argv)
    parser = argparse.ArgumentParser(prog="mlfleet")
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(dest="command", required=True)
    for name, summary in COMMANDS.items():
        command = commands.add_parser(name, help=summary, description=summary)
        if argv[:1] == [name]:
            try:
                module = importlib.import_module(f"mlfleet.cli.{name}")
            except ModuleNotFoundError as error:
                parser.exit(1, f"mlfleet {name} needs {error.name}; install this package with its [all] extra\n")
            module.configure(command)
            command.set_defaults(run=module.run)
    args = parser.parse_args(argv)
    try:
        with secrets.scope():
            return int(args.run(args))
    except FleetError as error:
        print(f"mlfleet {args.command}: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
