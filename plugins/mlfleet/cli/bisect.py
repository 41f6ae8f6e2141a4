"""``mlfleet bisect``: find the first build with which a test regresses or fails."""

from __future__ import annotations

import argparse
from typing import Any

from mlfleet.cli.answers import LOGIN, add_answer_options, ask
from mlfleet.cli.selection import assignments
from mlfleet.core import secrets
from mlfleet.core.errors import WrongRequest


def configure(parser: argparse.ArgumentParser) -> None:
    parser.epilog = (
        "With no --over, the builds are the registry's images between the test's last good run and its first bad one. "
        "Exits with 0 if it names one build, 1 if no one build did it, 2 for a wrong request, and 3 if that is "
        f"undecided. {LOGIN}"
    )
    add = parser.add_argument
    add("test", metavar="TEST", help="the test to search with")
    add("--over", metavar="NAME=A,B,...", help="a variable of the matrix and its values, from good to bad")
    add("--metric", help="the metric to go by; by default the one that fell, or else pass and fail")
    add("--tags", metavar="PATTERN", help="which of the registry's tags are builds, such as 'nightly-*'")
    add_answer_options(parser)


def run(args: argparse.Namespace) -> int:
    return ask(args, _conf)


def _conf(args: argparse.Namespace) -> dict[str, Any]:
    conf = {"test": args.test, "metric": args.metric, "image_tags": args.tags}
    for name, listed in assignments("--over", [] if args.over is None else [args.over]).items():
        if len(values := [value.strip() for value in listed.split(",")]) < 2:
            raise WrongRequest("--over: give at least two values, from good to bad, as in tag=0410,0411,0412")
        if any(secrets.find({name: value}) for value in values):
            raise WrongRequest(f"--over: a value of {name} looks like a secret, and a search shows its values")
        conf |= {"over": name, "values": values}
    return conf
