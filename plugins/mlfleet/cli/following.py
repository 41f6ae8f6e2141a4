"""What the commands share that start a DAG run through Airflow's REST API, follow it, and stop it on Ctrl-C."""

from __future__ import annotations

import argparse
import base64
import gzip
import os
import secrets
import shutil
import signal
import sys
import tempfile
import time
import traceback
from collections.abc import Callable, Mapping
from enum import IntEnum
from functools import partial
from itertools import combinations, count, takewhile
from pathlib import Path
from types import FrameType
from typing import Any, Self
from xml.etree import ElementTree

from mlfleet.cli import markdown
from mlfleet.cli.airflow_api import URL_VARIABLE, AirflowApi, DagRun
from mlfleet.cli.progress import Progress, one_line
from mlfleet.core.clock import monotonic, utcnow
from mlfleet.core.errors import FleetError, TryAgain, WrongRequest
from mlfleet.core.inputs.arguments import seconds
from mlfleet.core.text import printable

DAG_ID = "training_tests"
POLL_SECONDS = 2.0

#: How long a stopped run is followed, and how long its stop waits for an Airflow that is away.
_WIND_DOWN_SECONDS = 600
_STOP_PATIENCE_SECONDS = 30


class Exit(IntEnum):
    PASSED = 0
    FAILED = 1
    WRONG_REQUEST = 2
    NO_VERDICT = 3


#: The files that a command is to write, by the name of their option: ``junit``, ``html`` or ``markdown``.
Files = Mapping[str, Path]
#: Prints a run's report and returns its page for ``--markdown``. It is also given why the run was stopped, if it was.
Show = Callable[[DagRun, Progress, Mapping[str, Any], str], str]
#: Starts a run with this conf.
Start = Callable[[DagRun, Mapping[str, Any], Progress], None]


def add_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--url", help=f"the address of Airflow's UI; by default {URL_VARIABLE}")
    add("--matrix", metavar="PATH", help="the matrix, from the include folder on Airflow's side")
    add("--html", type=Path, metavar="FILE", help="write the HTML report here")
    add("--markdown", type=Path, metavar="FILE", help="write a summary for a pull request here")
    add("--dag", default=DAG_ID, metavar="ID", help=f"another suite's DAG; by default {DAG_ID}")
    add("--timeout", metavar="SECONDS", help="end the run if it takes longer")
    add("--token-command", metavar="CMD", help="a shell command that prints a token; it runs again when that expires")
    add("--patience", default="300", metavar="SECONDS", help="how long Airflow may stay away; by default 300")


def exit_code(report: Mapping[str, Any]) -> Exit:
    """Go by a suite's ``status``, or by the ``answer`` of a comparison or a search."""
    word = report.get("status") or report.get("answer")
    if word in ("passed", "no worse", "culprit"):
        return Exit.PASSED
    return Exit.FAILED if word in ("failed", "worse", "not the image", "a slope") else Exit.NO_VERDICT


def guarded(args: argparse.Namespace, work: Callable[[Files, Interruption], tuple[Exit, str]]) -> int:
    """Do a command's work, and turn whatever ends it into an exit code.

    :param work: returns the exit code, and what went wrong that the report alone does not explain.
    """
    files: Files = {}
    with Interruption() as interruption:
        try:
            files = _emptied({kind: file for kind in ("junit", "html", "markdown") if (file := vars(args).get(kind))})
            code, why = work(files, interruption)
        except FleetError as error:
            code, why = Exit.WRONG_REQUEST if isinstance(error, WrongRequest) else Exit.NO_VERDICT, str(error)
        except Exception as error:  # Python's own exit code, 1, would read as a failed test.
            traceback.print_exc()
            code, why = Exit.NO_VERDICT, f"The command broke: {error!r}"
        if why:
            _leave_cause(files, why)
            for line in why.splitlines():
                print(f"mlfleet {args.command}: {one_line(line)}", file=sys.stderr)
    return 128 + interruption.number if interruption.number else code


class Interruption:
    """Notes Ctrl-C, SIGTERM or a closed terminal. Raising instead could cut off the request that starts the run."""

    def __init__(self) -> None:
        self.number = 0
        self.insists = False
        self.api: AirflowApi | None = None

    def __enter__(self) -> Self:
        hang_up = [signal.SIGHUP] if hasattr(signal, "SIGHUP") and not signal.getsignal(signal.SIGHUP) else []  # nohup
        self._before = {each: signal.signal(each, self._note) for each in (signal.SIGINT, signal.SIGTERM, *hang_up)}
        return self

    def __exit__(self, *_: object) -> None:
        for number, handler in self._before.items():
            signal.signal(number, handler)

    def _note(self, number: int, _: FrameType | None) -> None:
        self.number, self.insists = self.number or number, bool(self.number)
        if self.api:
            self.api.patience = 0 if self.insists else min(self.api.patience, _STOP_PATIENCE_SECONDS)


def follow_run(
    args: argparse.Namespace,
    dag_id: str,
    conf_of: Callable[[argparse.Namespace], dict[str, Any]],
    show: Show,
    files: Files,
    interruption: Interruption,
    start: Start = lambda run, conf, progress: run.start(conf),
) -> tuple[Exit, str]:
    """Start a run, show it until it ends, and save its report. This is ``guarded``'s work."""
    conf = conf_of(args)
    progress = Progress(to_stderr=getattr(args, "json", False))
    timeout = float("inf") if args.timeout is None else seconds("--timeout", args.timeout)
    if not (url := args.url or os.environ.get(URL_VARIABLE)):
        raise WrongRequest(f"Give --url or set {URL_VARIABLE}. Beside 'mlfleet up', run: source .sandbox/env")
    patience = seconds("--patience", args.patience, allow_zero=True)
    warn = partial(progress.say, "airflow", style="yellow")
    api = AirflowApi(url, os.environ, patience=patience, warn=warn, token_command=args.token_command)
    interruption.api = api
    dag_run = DagRun(api, dag_id, f"ci__{utcnow():%Y-%m-%dT%H:%M:%S}_{secrets.token_hex(4)}")
    # Airflow accepts any conf. An older copy of the DAG would test the wrong image, and pass.
    if unknown := sorted(conf.keys() - dag_run.params.keys()):
        raise WrongRequest(f"The DAG {dag_id} has no param {unknown[0]!r}; update it from the one in 'mlfleet init'")
    # With its own time limit the run also ends if this command is killed. An older copy of the DAG has none.
    if "time_limit" in dag_run.params and args.timeout is not None:
        conf["time_limit"] = timeout
    if interruption.number:
        return Exit.NO_VERDICT, "Interrupted before anything was started"
    accepted = False
    try:
        start(dag_run, conf, progress)
        accepted = True
        progress.say("run", dag_run.link)
        stopped = _follow(dag_run, progress, interruption, timeout, args.command)
        if progress.refusal and not stopped:
            return Exit.WRONG_REQUEST, progress.refusal
        return _conclude(dag_run, progress, show, files, stopped)
    except FleetError as error:
        if isinstance(error, WrongRequest) and not accepted:
            raise
        raise TryAgain(f"{error}. The run may still be going: {dag_run.link}") from None


def _emptied(files: dict[str, Path]) -> dict[str, Path]:
    """Check that the files can be written, and remove an earlier run's, which CI would publish as this one's."""
    for first, second in combinations(files, 2):
        if files[first].resolve() == files[second].resolve():
            raise WrongRequest(f"--{first} and --{second} name the same file")
    for kind, file in files.items():
        try:
            file.parent.mkdir(parents=True, exist_ok=True)
            file.write_bytes(b"")
            if file.is_file() and not file.is_symlink():
                file.unlink()
        except OSError as error:
            raise WrongRequest(f"--{kind}: cannot write {file}: {error.strerror}") from None
    return files


def _leave_cause(files: Files, why: str) -> None:
    """Put the cause in each file that got no report, so that CI shows it where it would show the tests."""
    if (page := files.get("markdown")) and not page.exists():
        page.write_text(markdown.without_report(why), encoding="utf-8")
    if (file := files.get("junit")) and not file.exists():
        suites = ElementTree.Element("testsuites")
        suite = ElementTree.SubElement(suites, "testsuite", name="mlfleet test", tests="1", errors="1")
        case = ElementTree.SubElement(suite, "testcase", classname="mlfleet test", name="run")
        error = ElementTree.SubElement(case, "error", message=printable(" ".join(why.split())))
        error.text = "\n".join(map(printable, why.splitlines()))
        ElementTree.ElementTree(suites).write(file, encoding="utf-8", xml_declaration=True)


def _follow(run: DagRun, progress: Progress, interruption: Interruption, timeout: float, command: str) -> str:
    """Show the run until it has ended. Return why this command stopped it, if it did."""
    give_up_at = monotonic() + timeout
    while not interruption.number and monotonic() < give_up_at:
        if progress.look(run) or progress.refusal:
            return ""
        _pause(lambda: bool(interruption.number))
    why = f"by {signal.Signals(interruption.number).name}" if interruption.number else f"after {timeout:g} s"
    run.stop(f"mlfleet {command} stopped this run {why}")
    progress.say("run", f"Stopped {why}. Waiting for its jobs to end; Ctrl-C leaves that to Airflow", "yellow")
    give_up_at, first = monotonic() + _WIND_DOWN_SECONDS, interruption.number
    while not (interruption.insists or interruption.number != first or monotonic() > give_up_at or progress.look(run)):
        _pause(lambda: interruption.insists)
    return f"The run was stopped {why}"


def _pause(until: Callable[[], bool]) -> None:
    wake_at = monotonic() + POLL_SECONDS
    while not until() and monotonic() < wake_at:
        time.sleep(0.05)


def _conclude(run: DagRun, progress: Progress, show: Show, files: Files, stopped: str) -> tuple[Exit, str]:
    """Show and save the report of a run that has ended. ``stopped`` is why this command stopped it, if it did."""
    if newer := run.xcom("supersede", "superseded_by"):
        stopped = stopped or f"Superseded by the newer run {newer}"
    elif limit := run.xcom("supersede", "overdue_after"):
        stopped = stopped or f"The run was stopped after {limit:g} s"
    if not (result := run.xcom("report")):
        failures = (run.xcom(task_id, "outcome") or {} for task_id in ("plan", "supersede", "report"))
        failure = next((each["message"] for each in failures if "message" in each), "The run left no report")
        return Exit.NO_VERDICT, f"{stopped or failure}: {run.link}"
    if not isinstance(result, Mapping):
        return Exit.NO_VERDICT, "An XCom backend hides the report from the REST API; upgrade mlfleet in Airflow"
    why = "" if exit_code(result) is Exit.PASSED else stopped
    page = show(run, progress, result, why)
    for kind, file in files.items():
        text = page if kind == "markdown" else str(run.xcom("report", kind))
        # An earlier release gives an XCom backend's address in place of the file.
        if kind != "markdown" and not text.lstrip().startswith("<"):
            return Exit.NO_VERDICT, f"The report task published no {kind} that can be read; upgrade mlfleet in Airflow"
        if kind != "junit" or not _save_junit_from_parts(run, file):
            file.write_text(text, encoding="utf-8", errors="replace")
    progress.console.print(f"Report: {files.get('html', result['html_uri'])}", soft_wrap=True)
    return Exit.NO_VERDICT if why else exit_code(result), why


def _save_junit_from_parts(run: DagRun, file: Path) -> bool:
    """A file with too many cases for one XCom is also published whole: gzipped, cut, and in base64."""
    with tempfile.TemporaryFile() as packed:
        for part in takewhile(bool, (run.xcom("report", f"junit_part_{number}") for number in count())):
            packed.write(base64.b64decode(part))
        if not packed.tell():
            return False
        packed.seek(0)
        with gzip.GzipFile(fileobj=packed, mode="rb") as whole, file.open("wb") as saved:
            shutil.copyfileobj(whole, saved)
    return True
