"""The options by which ``test``, ``plan``, ``run`` and ``demo`` choose a matrix's tests."""

from __future__ import annotations

import argparse
from collections.abc import Sequence

from mlfleet.core.errors import WrongRequest
from mlfleet.project import MATRIX_FILE


def add_options(parser: argparse.ArgumentParser, *, local: bool = True) -> None:
    """:param local: the matrix is in the working folder, and not on Airflow's side."""
    add = parser.add_argument
    add("tests", nargs="*", metavar="TEST", help="the tests to choose; all by default")
    if local:
        add("--matrix", default=MATRIX_FILE, metavar="PATH", help="the matrix, from ./include; by default %(default)s")
    add("--tag", action="append", default=[], help="choose the tests that have this tag; may be repeated")
    add("--set", action="append", default=[], metavar="NAME=VALUE", help="override one of the matrix's variables")


def variables(args: argparse.Namespace) -> dict[str, str]:
    """Check the options, and return the values of ``--set``."""
    # What a shell variable that is not set expands to.
    for flag, values in (("--matrix", [args.matrix]), ("--tag", args.tag), ("TEST", args.tests)):
        if any(value is not None and not value.strip() for value in values):
            raise WrongRequest(f"{flag}: it is empty; give it a value or leave it out")
    return assignments("--set", args.set)


def assignments(option: str, texts: Sequence[str]) -> dict[str, str]:
    pairs = [text.partition("=") for text in texts]
    if wrong := [name for name, sign, _ in pairs if not (name and sign)]:
        raise WrongRequest(f"{option}: {wrong[0]!r} is not NAME=VALUE")
    return {name: value for name, _, value in pairs}
