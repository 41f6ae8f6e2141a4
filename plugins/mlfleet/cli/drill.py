"""``mlfleet drill``: disrupt tasks on a live Airflow, and count what the services were left with."""

from __future__ import annotations

import argparse
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

from rich.console import Console
from rich.table import Table

from mlfleet.cli import slurm_demo
from mlfleet.core.clock import monotonic
from mlfleet.core.errors import WrongRequest
from mlfleet.core.grouping import grouped
from mlfleet.core.text import suggestion
from mlfleet.sandbox.drills.catalogue import ALL_DRILLS, DRILLS, Subject
from mlfleet.sandbox.drills.clusters.catalogue import Mishap
from mlfleet.sandbox.drills.endpoints.catalogue import EndpointCase, EndpointMishap
from mlfleet.sandbox.workspace import Workspace

_NAMES = [drill.name for drill in ALL_DRILLS]
_CLUSTER_NAMES = [mishap.value for mishap in Mishap]
_ENDPOINT_NAMES = [mishap.value for mishap in EndpointMishap]


class _Row(NamedTuple):
    cells: Sequence[object]
    #: Empty for a total.
    case: str = ""
    passed: bool = True
    problem: str = ""
    #: The stock operator's failures are shown, and do not count.
    stock: bool = False


_Sheet = tuple[Sequence[str], list[_Row]]


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("drills", nargs="*", metavar="DRILL", help=f"all by default: {', '.join(_NAMES)}")
    parser.add_argument("--slurm", action="store_true", help="also play them, and four more, on a private Slurm's jobs")
    kind = parser.add_mutually_exclusive_group()
    about = f"play the drills of Slurm and Jenkins scaling instead: {', '.join(_CLUSTER_NAMES)}"
    kind.add_argument("--clusters", action="store_true", help=about)
    about = "instead, run two Airflows with the same settings side by side"
    kind.add_argument("--two-airflows", action="store_true", help=about)
    about = f"play the drills of endpoints instead, beside the stock operator: {', '.join(_ENDPOINT_NAMES)}"
    kind.add_argument("--endpoints", action="store_true", help=about)
    kind.add_argument(
        "--compare-stock", action="store_true", help="also play them on the Amazon provider's SageMaker operator"
    )


def run(args: argparse.Namespace) -> int:
    if args.two_airflows and (args.drills or args.slurm):
        raise WrongRequest("--two-airflows is one drill, so give no drill's name and no --slurm with it")
    known = _CLUSTER_NAMES if args.clusters else _ENDPOINT_NAMES if args.endpoints else _NAMES
    for name in args.drills:
        if name not in known:
            raise WrongRequest(f"unknown drill {name!r}; {suggestion(name, known)}")
    console, began = Console(markup=False, highlight=False), monotonic()
    console.width = max(console.width, 130)
    kinds = {"two_airflows": _drill_two_airflows, "clusters": _drill_clusters, "endpoints": _drill_endpoints}
    drill = next((each for option, each in kinds.items() if getattr(args, option)), _drill_jobs)
    with Workspace(Path.cwd(), "drill") as workspace:
        folder = workspace.folder
        headings, rows = drill(args, folder, lambda what: console.print(f"{monotonic() - began:4.0f} s  {what}"))
    table = Table(*headings, box=None, pad_edge=False)
    for row in rows:
        table.add_row(*map(str, row.cells), style="red" if not row.passed else "" if row.case else "bold")
    console.print("", table, "", sep="\n")
    for row in (row for row in rows if row.problem):
        console.print(f"{row.case} proved nothing: {row.problem}", soft_wrap=True)
    failed = [row.case for row in rows if not (row.passed or row.stock)]
    console.print(f"Failed: {', '.join(failed)}" if failed else "mlfleet passed every drill.", soft_wrap=True)
    console.print(f"Logs: {folder / 'airflow' / ('' if args.two_airflows else 'logs')}", soft_wrap=True)
    return 1 if failed else 0


def _drill_jobs(args: argparse.Namespace, folder: Path, say: Callable[[str], None]) -> _Sheet:
    from mlfleet.sandbox.drills.conductor import conduct

    drills = [drill for drill in ALL_DRILLS if drill.name in args.drills] or (ALL_DRILLS if args.slurm else DRILLS)
    on_slurm = args.slurm or not set(drills) <= set(DRILLS)
    if on_slurm:
        slurm_demo.check_installed()
    wanted = {Subject.STOCK: args.compare_stock, Subject.SLURM: on_slurm}
    scores, rows = conduct(folder, drills, [subject for subject in Subject if wanted.get(subject, True)], say), []
    for score in scores:
        cells = (score.case.drill.name, score.case.subject, score.ended or "-", *score.counts)
        rows.append(_Row(cells, score.case.dag_id, score.passed, score.problem, score.case.subject is Subject.STOCK))
    for subject, counts in grouped((score.case.subject, score.counts) for score in scores).items():
        rows.append(_Row(("total", subject, "", *map(sum, zip(*counts, strict=True)))))
    counted = ("Duplicates", "Orphans", "Over-admissions", "False successes", "Healthy stopped")
    return ("Drill", "Operator", "Task ended", *counted), rows


def _drill_clusters(args: argparse.Namespace, folder: Path, say: Callable[[str], None]) -> _Sheet:
    from mlfleet.sandbox.drills.clusters.conductor import conduct

    rows = []
    for trial in conduct(folder, [name for name in _CLUSTER_NAMES if name in (args.drills or _CLUSTER_NAMES)], say):
        cells = (trial.mishap, trial.scene.case.scaling, trial.ended, *trial.counts)
        rows.append(_Row(cells, trial.scene.case.dag_id, trial.passed, trial.problem))
    return ("Drill", "Operator", "Task ended", "Twins", "Orphans", "Excess", "Harmed", "False successes"), rows


def _drill_two_airflows(_: argparse.Namespace, folder: Path, say: Callable[[str], None]) -> _Sheet:
    from mlfleet.sandbox.drills.two_airflows import KINDS, conduct

    rows = []
    for side in conduct(folder, say):
        made = [sum(kind == each for kind, _ in side.made) for each in KINDS]
        cells = (side.name, *made, len(side.harmed), len(side.left), side.failed_runs)
        rows.append(_Row(cells, side.name, side.passed))
    return ("Airflow", *(f"{kind.title()}s" for kind in KINDS), "Harmed", "Left behind", "Failed sweeps"), rows


def _drill_endpoints(args: argparse.Namespace, folder: Path, say: Callable[[str], None]) -> _Sheet:
    from mlfleet.sandbox.drills.endpoints.conductor import conduct

    mishaps, rows = [mishap for mishap in EndpointMishap if mishap in (args.drills or _ENDPOINT_NAMES)], []
    for trial in conduct(folder, [EndpointCase(mishap, stock) for mishap in mishaps for stock in (False, True)], say):
        cells = (trial.case.mishap, trial.case.operator, trial.after_the_run, *trial.at_the_end)
        rows.append(_Row(cells, trial.case.dag_id, trial.passed, trial.problem, trial.case.stock))
    counted = ("Left before the janitor", "Endpoints left", "Configs left", "Models left", "Tickets left")
    return ("Drill", "Operator", *counted), rows
