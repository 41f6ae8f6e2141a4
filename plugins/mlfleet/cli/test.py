"""``mlfleet test``: run ``training_tests`` from CI through Airflow's REST API, and exit with its verdict."""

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
from itertools import count, takewhile
from pathlib import Path
from types import FrameType
from typing import Any, Self
from urllib.parse import quote
from xml.etree import ElementTree

from mlfleet.cli.airflow_api import URL_VARIABLE, AirflowApi, DagRun
from mlfleet.cli.progress import Progress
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


_BY_STATUS = {"passed": Exit.PASSED, "failed": Exit.FAILED}


def configure(parser: argparse.ArgumentParser) -> None:
    parser.epilog = (
        "The login is MLFLEET_AIRFLOW_TOKEN, or MLFLEET_AIRFLOW_USER and MLFLEET_AIRFLOW_PASSWORD. Exits with 0 if "
        "the run passed, 1 if a test failed or regressed, 2 for a wrong request, and 3 if there is no verdict. "
        "Ctrl-C or SIGTERM ends the run and its jobs."
    )
    add = parser.add_argument
    add("tests", nargs="*", metavar="TEST", help="the tests to run; all by default")
    add("--url", help=f"the address of Airflow's UI; by default {URL_VARIABLE}")
    add("--matrix", metavar="PATH", help="the matrix, from the include folder on Airflow's side")
    add("--tag", action="append", default=[], help="run the tests that have this tag; may be repeated")
    add("--set", action="append", default=[], metavar="NAME=VALUE", help="override one of the matrix's variables")
    add("--supersede", metavar="KEY", help="end any older run that has this key, such as a pull request's number")
    add("--junit", type=Path, metavar="FILE", help="write the JUnit report here")
    add("--html", type=Path, metavar="FILE", help="write the HTML report here")
    add("--record", action=argparse.BooleanOptionalAction, help="whether the run feeds the baselines")
    add("--dag", default=DAG_ID, metavar="ID", help=f"your copy of the DAG; by default {DAG_ID}")
    add("--timeout", metavar="SECONDS", help="end the run if it takes longer")
    add("--patience", default="300", metavar="SECONDS", help="how long Airflow may stay away; by default 300")


def run(args: argparse.Namespace) -> int:
    files: dict[str, Path] = {}
    with Interruption() as interruption:
        try:
            files = _emptied({kind: file for kind in ("junit", "html") if (file := getattr(args, kind))})
            code, why = _test(args, files, interruption)
        except FleetError as error:
            code, why = Exit.WRONG_REQUEST if isinstance(error, WrongRequest) else Exit.NO_VERDICT, str(error)
        except Exception as error:  # Python's own exit code, 1, would read as a failed test.
            traceback.print_exc()
            code, why = Exit.NO_VERDICT, f"The command broke: {error!r}"
        if why:
            if "junit" in files and not files["junit"].exists():
                _write_error(files["junit"], why)
            print(f"mlfleet test: {why}", file=sys.stderr)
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


def _test(args: argparse.Namespace, files: Mapping[str, Path], interruption: Interruption) -> tuple[Exit, str]:
    conf, progress = _conf(args), Progress()
    timeout = float("inf") if args.timeout is None else seconds("--timeout", args.timeout)
    if not (url := args.url or os.environ.get(URL_VARIABLE)):
        raise WrongRequest(f"Give --url or set {URL_VARIABLE}. Beside 'mlfleet up', run: source .sandbox/env")
    patience = seconds("--patience", args.patience, allow_zero=True)
    api = AirflowApi(url, os.environ, patience=patience, warn=lambda text: progress.say("airflow", text, "yellow"))
    interruption.api = api
    _check_dag(api, args.dag, conf)
    if interruption.number:
        return Exit.NO_VERDICT, "Interrupted before anything was started"
    dag_run = DagRun(api, args.dag, f"ci__{utcnow():%Y-%m-%dT%H:%M:%S}_{secrets.token_hex(4)}")
    accepted = False
    try:
        dag_run.start(conf)
        accepted = True
        progress.say("run", dag_run.link)
        stopped = _follow(dag_run, progress, interruption, timeout)
        if progress.refusal and not stopped:
            return Exit.WRONG_REQUEST, progress.refusal
        return _conclude(dag_run, progress, files, stopped)
    except FleetError as error:
        if isinstance(error, WrongRequest) and not accepted:
            raise
        raise TryAgain(f"{error}. The run may still be going: {dag_run.link}") from None


def _conf(args: argparse.Namespace) -> dict[str, Any]:
    pairs = [text.partition("=") for text in args.set]
    if wrong := [name for name, sign, _ in pairs if not (name and sign)]:
        raise WrongRequest(f"--set: {wrong[0]!r} is not NAME=VALUE")
    # What a CI variable that is not set expands to.
    for flag, values in (("--matrix", [args.matrix]), ("--tag", args.tag), ("TEST", args.tests)):
        if any(value is not None and not value.strip() for value in values):
            raise WrongRequest(f"{flag}: it is empty; give it a value or leave it out")
    conf = {
        "tests": args.tests,
        "matrix": args.matrix,
        "tags": args.tag,
        "variables": {name: value for name, _, value in pairs},
        "supersede": args.supersede,
    }
    return {name: value for name, value in conf.items() if value} | (
        {} if args.record is None else {"record": args.record}
    )


def _emptied(files: dict[str, Path]) -> dict[str, Path]:
    """Check that the files can be written, and remove an earlier run's, which CI would publish as this one's."""
    if len({file.resolve() for file in files.values()}) < len(files):
        raise WrongRequest("--junit and --html name the same file")
    for kind, file in files.items():
        try:
            file.parent.mkdir(parents=True, exist_ok=True)
            file.write_bytes(b"")
            if file.is_file() and not file.is_symlink():
                file.unlink()
        except OSError as error:
            raise WrongRequest(f"--{kind}: cannot write {file}: {error.strerror}") from None
    return files


def _check_dag(api: AirflowApi, dag_id: str, conf: Mapping[str, Any]) -> None:
    dag = api.call("GET", f"/dags/{quote(dag_id, safe='')}/details", excused=404)
    if dag is None:
        raise WrongRequest(f"{api.url} has no DAG {dag_id!r}; check --url and --dag, and Airflow's import errors")
    if dag["is_paused"]:
        raise WrongRequest(f"The DAG {dag_id} is paused, so a run would never start; unpause it in Airflow")
    # Airflow accepts any conf. An older copy of the DAG would test the wrong image, and pass.
    if unknown := sorted(conf.keys() - (dag["params"] or {}).keys()):
        raise WrongRequest(f"The DAG {dag_id} has no param {unknown[0]!r}; update it from the one in 'mlfleet init'")


def _follow(run: DagRun, progress: Progress, interruption: Interruption, timeout: float) -> str:
    """Show the run until it has ended. Return why this command stopped it, if it did."""
    give_up_at = monotonic() + timeout
    while not interruption.number and monotonic() < give_up_at:
        if progress.look(run) or progress.refusal:
            return ""
        _pause(lambda: bool(interruption.number))
    why = f"by {signal.Signals(interruption.number).name}" if interruption.number else f"after {timeout:g} s"
    run.stop(f"mlfleet test stopped this run {why}")
    progress.say("run", f"Stopped {why}. Waiting for its jobs to end; Ctrl-C leaves that to Airflow", "yellow")
    give_up_at, first = monotonic() + _WIND_DOWN_SECONDS, interruption.number
    while not (interruption.insists or interruption.number != first or monotonic() > give_up_at or progress.look(run)):
        _pause(lambda: interruption.insists)
    return f"The run was stopped {why}"


def _pause(until: Callable[[], bool]) -> None:
    wake_at = monotonic() + POLL_SECONDS
    while not until() and monotonic() < wake_at:
        time.sleep(0.05)


def _conclude(run: DagRun, progress: Progress, files: Mapping[str, Path], stopped: str) -> tuple[Exit, str]:
    """Show and save the report. Return the exit code, and what the report alone does not explain."""
    if newer := run.xcom("supersede", "superseded_by"):
        stopped = stopped or f"Superseded by the newer run {newer}"
    if not (result := run.xcom("report")):
        failures = (run.xcom(task_id, "outcome") or {} for task_id in ("plan", "supersede", "report"))
        failure = next((each for each in failures if "message" in each), {"message": "The run left no report"})
        return Exit.NO_VERDICT, f"{stopped or failure['message']}: {run.link}"
    progress.conclude(result)
    for kind, file in files.items():
        if (text := run.xcom("report", kind)) is None:
            return Exit.NO_VERDICT, f"The report task published no {kind}; upgrade mlfleet in Airflow"
        if kind != "junit" or not _save_junit_from_parts(run, file):
            file.write_text(text, encoding="utf-8", errors="replace")
    progress.console.print(f"Report: {files.get('html', result['html_uri'])}", soft_wrap=True)
    code = _BY_STATUS.get(result.get("status"), Exit.NO_VERDICT)
    if code is Exit.PASSED:
        return code, ""
    return (Exit.NO_VERDICT, stopped) if stopped else (code, "")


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


def _write_error(file: Path, why: str) -> None:
    """Write a report of one error, so that CI shows the cause where it would show the tests."""
    suites = ElementTree.Element("testsuites")
    suite = ElementTree.SubElement(suites, "testsuite", name="mlfleet test", tests="1", errors="1")
    case = ElementTree.SubElement(suite, "testcase", classname="mlfleet test", name="run")
    ElementTree.SubElement(case, "error", message=printable(" ".join(why.split())))
    ElementTree.ElementTree(suites).write(file, encoding="utf-8", xml_declaration=True)
