"""``mlfleet verify``: run each system's smallest life cycle for real, and check what the guarantees assume."""

from __future__ import annotations

import argparse
import asyncio
import platform
import signal
import sys
from contextlib import suppress
from functools import partial
from importlib.metadata import version
from pathlib import Path

from mlfleet import __version__
from mlfleet.cli import site
from mlfleet.core.clients.shared import run_sync
from mlfleet.core.errors import WrongRequest
from mlfleet.core.inputs.arguments import seconds
from mlfleet.core.registry.conformance import Check, ConformanceSuite, Verification
from mlfleet.core.text import printable


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("systems", nargs="*", metavar="SYSTEM", help="by default, each that has a connection")
    site.add_include(parser)
    parser.add_argument("--yes", action="store_true", help="do not ask before creating anything")
    parser.add_argument(
        "--report", type=Path, default=Path("mlfleet-verify.md"), metavar="FILE", help="%(default)s by default"
    )
    parser.add_argument("--timeout", type=float, default=1200, metavar="SECONDS", help="for each wait; 1200 by default")


def run(args: argparse.Namespace) -> int:
    timeout = seconds("--timeout", args.timeout)
    if args.report.is_dir() or not args.report.parent.is_dir():
        raise WrongRequest(f"--report: {args.report} cannot be written; name a file in a folder that exists")
    site.enter(args)
    from mlfleet.doctor import airflow_setup, verification

    records, _ = airflow_setup.open_database()
    ready, left_out = run_sync(verification.prepare(args.systems, site.load_files()))
    print(*(f"Left out: {each}" for each in left_out), "This will create, and then remove:", sep="\n")
    print(*(f"  {name}: {creates}" for name, (_, creates) in ready.items()), sep="\n")
    if not (args.yes or _agreed()):
        raise WrongRequest("Nothing was created. Answer yes, or pass --yes")
    runs = {name: Verification(partial(_show, name), timeout, installation=records.installation) for name in ready}
    finished = run_sync(_run_all([(ready[name][0], each) for name, each in runs.items()]))

    results = {name: each.checks for name, each in runs.items()}
    versions = {"mlfleet": __version__, "Airflow": version("apache-airflow"), "Python": platform.python_version()}
    hidden = run_sync(verification.site_words({suite.conn_id for suite, _ in ready.values()}))
    args.report.write_text(verification.report(results, versions, hidden), encoding="utf-8")
    checks = [check for each in results.values() for check in each]
    failed = sum(not check.holds for check in checks)
    print(f"Checks: {len(checks)}. Failed: {failed}. {'' if finished else 'Interrupted. '}The report is {args.report}")
    return int(bool(failed)) if finished else 130


def _agreed() -> bool:
    with suppress(EOFError):
        return input("Go on? [y/N] ").strip().lower() in ("y", "yes")
    return False


async def _run_all(runs: list[tuple[ConformanceSuite, Verification]]) -> bool:
    """Run the suites side by side, and say whether they were left to finish."""
    from mlfleet.doctor import verification

    def interrupt() -> None:
        print("Removing what was made; this is not cut short by another Ctrl-C", file=sys.stderr, flush=True)
        for _, each in runs:
            each.interrupted = True

    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, interrupt)
    await asyncio.gather(*(verification.run(*each) for each in runs))
    return not runs[0][1].interrupted


def _show(name: str, check: Check) -> None:
    seen = f" ({printable(' '.join(check.seen.split()))})" if check.seen else ""
    print(f"  {'ok' if check.holds else 'FAILED':<6} {name}: {check.statement}{seen}", flush=True)
