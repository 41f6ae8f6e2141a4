"""``mlfleet compare``: say whether the tests do worse with some values of the matrix's variables than with others."""

from __future__ import annotations

import argparse
from typing import Any

from mlfleet.cli.answers import LOGIN, add_answer_options, ask
from mlfleet.cli.selection import assignments


def configure(parser: argparse.ArgumentParser) -> None:
    parser.epilog = (
        "Exits with 0 if the new side is no worse, 1 if it is worse, 2 for a wrong request, and 3 if that is undecided "
        f"within the budget. {LOGIN}"
    )
    add = parser.add_argument
    add("tests", nargs="*", metavar="TEST", help="the tests; by default all that have a metric with 'better'")
    for side in ("base", "new"):
        add(f"--{side}", action="append", default=[], metavar="NAME=VALUE", help=f"a variable of the {side} side")
    add("--tag", action="append", default=[], help="compare the tests that have this tag; may be repeated")
    add_answer_options(parser)


def run(args: argparse.Namespace) -> int:
    return ask(args, _conf)


def _conf(args: argparse.Namespace) -> dict[str, Any]:
    sides = {"base": assignments("--base", args.base), "new": assignments("--new", args.new)}
    return sides | {"tests": args.tests, "tags": args.tag}
