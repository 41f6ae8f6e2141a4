"""``mlfleet drill``: disrupt tasks on a live Airflow, and count what the services were left with."""

from __future__ import annotations

import argparse
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

from rich.console import Console
from rich.table import Table

from mlfleet.cli import slurm_demo
from mlfleet.core.clock import monotonic
from mlfleet.core.errors import WrongRequest
from mlfleet.core.text import suggestion
from mlfleet.sandbox.drills.catalogue import ALL_DRILLS, DRILLS, Subject
from mlfleet.sandbox.drills.clusters.catalogue import Mishap
from mlfleet.sandbox.drills.endpoints.catalogue import EndpointCase, EndpointMishap
from mlfleet.sandbox.workspace import Workspace

if TYPE_CHECKING:
    from mlfleet.sandbox.drills.trial import Score

_NAMES = [drill.name for drill in ALL_DRILLS]
_CLUSTER_NAMES = [mishap.value for mishap in Mishap]
_ENDPOINT_NAMES = [mishap.value for mishap in EndpointMishap]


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
    console = Console(markup=False, highlight=False)
    console.width = max(console.width, 130)
    with Workspace(Path.cwd(), "drill") as workspace:
        kinds = {"two_airflows": _drill_two_airflows, "clusters": _drill_clusters, "endpoints": _drill_endpoints}
        drill = next((each for option, each in kinds.items() if getattr(args, option)), _drill_jobs)
        problems, failed = drill(args, workspace.folder, console)
    for dag_id, problem in problems.items():
        if problem:
            console.print(f"{dag_id} proved nothing: {problem}", soft_wrap=True)
    console.print(f"Failed: {', '.join(failed)}" if failed else "mlfleet passed every drill.", soft_wrap=True)
    console.print(f"Logs: {workspace.folder / 'airflow' / ('' if args.two_airflows else 'logs')}", soft_wrap=True)
    return 1 if failed else 0


def _drill_jobs(args: argparse.Namespace, folder: Path, console: Console) -> tuple[dict[str, str], list[str]]:
    """Print the table. Return each case's problem, if it had one, and the cases that failed."""
    from mlfleet.sandbox.drills.conductor import conduct

    drills = [drill for drill in ALL_DRILLS if drill.name in args.drills] or (ALL_DRILLS if args.slurm else DRILLS)
    on_slurm = args.slurm or not set(drills) <= set(DRILLS)
    if on_slurm:
        slurm_demo.check_installed()
    wanted = {Subject.STOCK: args.compare_stock, Subject.SLURM: on_slurm}
    subjects = [subject for subject in Subject if wanted.get(subject, True)]
    scores = conduct(folder, drills, subjects, _timed(console))
    console.print("", _table(scores, subjects), "", sep="\n")
    failed = [score.case.dag_id for score in scores if score.case.subject is not Subject.STOCK and not score.passed]
    return {score.case.dag_id: score.problem for score in scores}, failed


def _drill_clusters(args: argparse.Namespace, folder: Path, console: Console) -> tuple[dict[str, str], list[str]]:
    from mlfleet.sandbox.drills.clusters.conductor import conduct

    names = [name for name in _CLUSTER_NAMES if name in (args.drills or _CLUSTER_NAMES)]
    trials = conduct(folder, names, _timed(console))
    counted = ("Twins", "Orphans", "Excess", "Harmed", "False successes")
    table = Table("Drill", "Operator", "Task ended", *counted, box=None, pad_edge=False)
    for trial in trials:
        row = (trial.mishap, trial.scene.case.scaling, trial.ended, *map(str, trial.counts))
        table.add_row(*row, style="" if trial.passed else "red")
    console.print("", table, "", sep="\n")
    failed = [trial.scene.case.dag_id for trial in trials if not trial.passed]
    return {trial.scene.case.dag_id: trial.problem for trial in trials}, failed


def _drill_two_airflows(_: argparse.Namespace, folder: Path, console: Console) -> tuple[dict[str, str], list[str]]:
    from mlfleet.sandbox.drills.two_airflows import KINDS, conduct

    sides = conduct(folder, _timed(console))
    made = (f"{kind.title()}s" for kind in KINDS)
    table = Table("Airflow", *made, "Harmed", "Left behind", "Failed sweeps", box=None, pad_edge=False)
    for side in sides:
        counts = [sum(kind == each for kind, _ in side.made) for each in KINDS]
        counts += [len(side.harmed), len(side.left), side.failed_runs]
        table.add_row(side.name, *map(str, counts), style="" if side.passed else "red")
    console.print("", table, "", sep="\n")
    return {}, [side.name for side in sides if not side.passed]


def _drill_endpoints(args: argparse.Namespace, folder: Path, console: Console) -> tuple[dict[str, str], list[str]]:
    from mlfleet.sandbox.drills.endpoints.conductor import conduct

    mishaps = [mishap for mishap in EndpointMishap if mishap in (args.drills or _ENDPOINT_NAMES)]
    cases = [EndpointCase(mishap, stock) for mishap in mishaps for stock in (False, True)]
    trials = conduct(folder, cases, _timed(console))
    counted = ("Left before the janitor", "Endpoints left", "Configs left", "Models left", "Tickets left")
    table = Table("Drill", "Operator", *counted, box=None, pad_edge=False)
    for trial in trials:
        row = (trial.case.mishap, trial.case.operator, *map(str, (trial.after_the_run, *trial.at_the_end)))
        table.add_row(*row, style="" if trial.passed else "red")
    console.print("", table, "", sep="\n")
    failed = [trial.case.dag_id for trial in trials if not (trial.passed or trial.case.stock)]
    return {trial.case.dag_id: trial.problem for trial in trials}, failed


def _timed(console: Console) -> Callable[[str], None]:
    """Return a function that prints a step with its time."""
    began = monotonic()
    return lambda what: console.print(f"{monotonic() - began:4.0f} s  {what}")


def _table(scores: list[Score], subjects: list[Subject]) -> Table:
    counted = ("Duplicates", "Orphans", "Over-admissions", "False successes", "Healthy stopped")
    table = Table("Drill", "Operator", "Task ended", *counted, box=None, pad_edge=False)
    for score in scores:
        row = (score.case.drill.name, score.case.subject, score.ended or "-", *map(str, score.counts))
        table.add_row(*row, style="" if score.passed else "red")
    for subject in (each for each in subjects if any(score.case.subject is each for score in scores)):
        totals = zip(*(score.counts for score in scores if score.case.subject is subject), strict=True)
        table.add_row("total", subject, "", *(str(sum(counts)) for counts in totals), style="bold")
    return table
