"""``mlfleet run``: run a matrix's tests on this machine, with no Airflow and no cloud."""

from __future__ import annotations

import argparse
import fcntl
import os
import shutil
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path

from mlfleet import project
from mlfleet.cli import selection
from mlfleet.cli.following import Exit, Files, Interruption, exit_code, guarded
from mlfleet.cli.progress import Progress
from mlfleet.core import secrets
from mlfleet.core.clock import utcnow
from mlfleet.core.errors import WrongRequest, prefixed
from mlfleet.core.identity import Owner
from mlfleet.testjobs.judge.junit import read_cases
from mlfleet.testjobs.local.job import LocalTest
from mlfleet.testjobs.local.plan import check_folders, local_tests
from mlfleet.testjobs.local.suite import LocalRun
from mlfleet.testjobs.matrix.model import load_matrix
from mlfleet.testjobs.matrix.source import Sources
from mlfleet.testjobs.model import Result, RunSettings
from mlfleet.testjobs.publish import junit, report
from mlfleet.testjobs.publish.document import Report


def configure(parser: argparse.ArgumentParser) -> None:
    parser.epilog = (
        "Exits with 0 if the run passed, 1 if a test failed, 2 for a wrong request, and 3 if there is no verdict. "
        "Ctrl-C or SIGTERM ends every process that it started."
    )
    selection.add_options(parser)
    add = parser.add_argument
    add("--channel", action="append", default=[], metavar="NAME=FOLDER", help="read a channel from this folder")
    add("--python", default=sys.executable, metavar="PATH", help="the scripts' Python; by default this command's")
    add("--junit", type=Path, metavar="FILE", help="also write the JUnit report here")
    add("--html", type=Path, metavar="FILE", help="also write the HTML report here")


def run(args: argparse.Namespace) -> int:
    return guarded(args, partial(_run, args))


def _run(args: argparse.Namespace, files: Files, interruption: Interruption) -> tuple[Exit, str]:
    matrix, origin = load_matrix(args.matrix, selection.variables(args), local=True)
    secrets.learn(matrix.hidden)
    picked, sources, progress = matrix.pick(args.tests, args.tag), Sources(), Progress()
    if not (python := shutil.which(args.python)):
        raise WrongRequest(f"--python: there is no program {args.python}")
    python = os.path.abspath(python)
    given = selection.assignments("--channel", args.channel)
    folders = {name: _channel_folder(name, text) for name, text in given.items()}
    check_folders(matrix, folders)
    with prefixed(f"{origin}: "):
        tests = local_tests(matrix, picked, sources, folders, python)
    secrets.learn(value for test in tests.values() for value in test.secrets.values())
    for warning in sources.warnings:
        progress.say("source", warning, "yellow")
    progress.say("run", _difference(python, list(tests.values())))
    with _own_folder() as folder:
        owner = Owner(deployment="local", dag_id="mlfleet run", task_id="run", run_id=folder.name)
        settings = RunSettings(
            folder=str(folder), artifacts="", matrix=args.matrix, started_at=utcnow(), variables=matrix.shown_variables
        )
        local = LocalRun(owner, settings, tests, progress.say, _show, lambda: bool(interruption.number))
        written = _write_report(owner, settings, list(local.results(picked)))
        for kind, file in files.items():
            shutil.copyfile(written.html_uri if kind == "html" else written.junit_uri, file)
    progress.conclude(result := written.as_json())
    progress.console.print(f"Report: {files.get('html', written.html_uri)}", soft_wrap=True)
    return exit_code(result), ""


def _show(text: str) -> None:
    """Print the scripts' output. Rich is too slow for that, and would hold up a script that prints many lines."""
    try:
        sys.stdout.buffer.write(secrets.hide(text).encode())
        sys.stdout.buffer.flush()
    except BrokenPipeError:  # As after "| head". The exit code is still wanted.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def _channel_folder(name: str, text: str) -> Path:
    if not text.strip():
        raise WrongRequest(f"--channel {name}: it is empty; give a folder")
    return Path(os.path.abspath(os.path.expanduser(text)))


def _difference(python: str, tests: Sequence[LocalTest]) -> str:
    has_requirements = any((test.source.folder / "requirements.txt").is_file() for test in tests)
    unused = "The image is not used" + ", and requirements.txt is not installed" * has_requirements
    return f"{unused}: scripts run on this machine, with {python}"


@contextmanager
def _own_folder() -> Iterator[Path]:
    """Make this run's folder, and delete those of the runs that have ended. A run holds a lock on its own."""
    (runs := project.state_folder(Path.cwd()) / "run").mkdir(exist_ok=True)
    with _locked(runs, fcntl.LOCK_EX) as choosing:
        for earlier in runs.iterdir():
            with suppress(OSError), _locked(earlier, fcntl.LOCK_EX | fcntl.LOCK_NB):
                shutil.rmtree(earlier)
        folder = Path(tempfile.mkdtemp(prefix=f"{utcnow():%Y-%m-%d-%H%M%S}-", dir=runs))
        with _locked(folder, fcntl.LOCK_EX):
            fcntl.flock(choosing, fcntl.LOCK_UN)
            yield folder


@contextmanager
def _locked(folder: Path, how: int) -> Iterator[int]:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, how)
        yield descriptor
    finally:
        os.close(descriptor)


def _write_report(owner: Owner, settings: RunSettings, results: list[Result]) -> Report:
    page, xml = Path(settings.folder, "report.html"), Path(settings.folder, "junit.xml")
    page.write_text(report.render(owner, settings, results, {}, [], utcnow()), encoding="utf-8", errors="replace")
    with tempfile.TemporaryFile() as scratch, xml.open("wb") as file:
        whole = junit.RunFile(owner.dag_id, scratch)
        for each in results:
            whole.add(each, read_cases(Path(each.junit_uri).read_bytes()) if each.junit_uri else [])
        whole.write(file)
    return Report(settings, results, str(page), str(xml))
