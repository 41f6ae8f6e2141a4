"""``mlfleet doctor``: check the settings, the files and the connections, and say what to fix."""

from __future__ import annotations

import argparse
from collections import Counter
from collections.abc import Iterable

from rich.console import Console
from rich.text import Text

from mlfleet.cli import site
from mlfleet.core.airflow import settings
from mlfleet.core.clients.shared import run_sync
from mlfleet.core.inputs.arguments import seconds
from mlfleet.core.text import printable
from mlfleet.doctor.findings import Finding, Level

_STYLES = {Level.OK: "green", Level.SKIPPED: "dim", Level.WARNING: "yellow", Level.PROBLEM: "bold red"}
_INDENT = " " * 11


def configure(parser: argparse.ArgumentParser) -> None:
    site.add_include(parser)
    parser.add_argument("--files-only", action="store_true", help="check ./include, and reach no database or service")
    parser.add_argument("--timeout", type=float, default=60, metavar="SECONDS", help="for each service; 60 by default")


def run(args: argparse.Namespace) -> int:
    timeout = seconds("--timeout", args.timeout)
    site.enter(args, prefers_own_folder=args.files_only)
    from mlfleet.doctor import airflow_setup, connections, files

    console, counts = Console(highlight=False, soft_wrap=True), Counter[Level]()

    def show(title: str, findings: Iterable[Finding]) -> None:
        console.print(Text(title, "bold"))
        for finding in findings:
            counts[finding.level] += 1
            console.print(_line(finding))
        console.print()

    records, found = airflow_setup.Records(), list(airflow_setup.check_settings())
    if not args.files_only:
        records, database = airflow_setup.open_database()
        found.append(database)
    show("Settings", found)
    checked = files.check_files(settings.include_folder(), records)
    show(f"Files in {settings.include_folder()}", checked.findings)
    if not args.files_only:
        show("Connections", run_sync(connections.Examination(records, timeout).run(checked.loaded)))
    console.print(f"Problems: {counts[Level.PROBLEM]}. Warnings: {counts[Level.WARNING]}.")
    return 1 if counts[Level.PROBLEM] else 0


def _line(finding: Finding) -> Text:
    lines = map(printable, f"{finding.subject}: {finding.message}".splitlines())
    return Text.assemble((f"  {finding.level:<8} ", _STYLES[finding.level]), f"\n{_INDENT}".join(lines))
