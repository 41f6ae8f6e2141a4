"""The run's JUnit file: a suite for each test, with a failure or an error exactly when the run fails."""

from __future__ import annotations

import base64
import gzip
import io
import re
import shutil
import tempfile
from collections import Counter
from collections.abc import Sequence
from typing import IO
from xml.sax.saxutils import quoteattr

import junitparser

from mlfleet.testjobs.judge.junit import ELEMENTS
from mlfleet.testjobs.model import JUnitCase, Result, Verdict

#: For a file that is too large for one XCom, after compression.
PART_BYTES = 3 << 20
MAX_PARTS = 32
_NOT_IN_XML = re.compile("[^\t\n\r\x20-\ud7ff\ue000-\ufffd\U00010000-\U0010ffff]")
_COUNTS = ("tests", "failures", "errors", "skipped", "time")


class RunFile:
    """Is written one test at a time into ``scratch``, since all the tests' cases together can fill a worker."""

    def __init__(self, title: str, scratch: IO[bytes]) -> None:
        self._title = title
        self._suites = scratch
        self._totals = Counter[str]()

    def add(self, result: Result, cases: Sequence[JUnitCase]) -> None:
        suite = junitparser.TestSuite(_clean(result.test.name))
        facts = {
            "owner": result.test.owner,
            "verdict": result.verdict,
            "quarantine": str(result.test.quarantine).lower(),
            "passed_on_retry": "true" if result.passed_on_retry else None,
            "image": result.test.image or None,
            **{f"variable.{name}": value for name, value in result.test.variables.items()},
            "instance_hours": None if result.instance_hours is None else f"{result.instance_hours:.6f}",
            "cost": result.cost,
            "queue_seconds": result.queue_seconds,
            **{f"metric.{reading.name}": reading.value for reading in result.readings},
        }
        for name, value in facts.items():
            if value is not None:
                suite.add_property(_clean(name), _clean(str(value)))
        suite.add_testcases([_element(case, result) for case in (_verdict_case(result), *cases)])
        self._totals.update({name: getattr(suite, name) for name in _COUNTS})
        self._suites.write(suite.tostring().removeprefix(b"<?xml version='1.0' encoding='utf-8'?>\n"))

    def write(self, into: IO[bytes]) -> None:
        counts = "".join(f' {name}="{round(self._totals[name], 3)}"' for name in _COUNTS)
        head = f'<?xml version="1.0" encoding="utf-8"?>\n<testsuites name={quoteattr(_clean(self._title))}{counts}>'
        into.write(head.encode())
        self._suites.seek(0)
        shutil.copyfileobj(self._suites, into)
        into.write(b"</testsuites>")


def in_memory(title: str, tests: Sequence[tuple[Result, Sequence[JUnitCase]]]) -> bytes:
    file = RunFile(title, io.BytesIO())
    for result, cases in tests:
        file.add(result, cases)
    file.write(xml := io.BytesIO())
    return xml.getvalue()


def in_parts(file: IO[bytes]) -> list[str]:
    """Return a file gzipped, cut and in base64, or nothing if that would be more than ``MAX_PARTS``."""
    with tempfile.TemporaryFile() as packed:
        with gzip.GzipFile(fileobj=packed, mode="wb", compresslevel=6) as zipped:
            shutil.copyfileobj(file, zipped)
        if packed.tell() > PART_BYTES * MAX_PARTS:
            return []
        packed.seek(0)
        return [base64.b64encode(part).decode() for part in iter(lambda: packed.read(PART_BYTES), b"")]


def _verdict_case(result: Result) -> JUnitCase:
    status = {Verdict.PASSED: "passed", Verdict.TEST_FAILED: "failure", Verdict.REGRESSED: "failure"}.get(
        result.verdict, "error"
    )
    return JUnitCase(
        name="verdict", status="error" if result.interrupted else status, message=f"{result.verdict}: {result.reason}"
    )


def _body(case: JUnitCase, result: Result) -> str:
    """GitLab shows only a failure's text, where other readers show its message."""
    more = [*result.notes, "\n".join(result.log_tail)] if case == _verdict_case(result) else []
    return "\n\n".join(filter(None, [case.message or case.status, *more]))


def _element(case: JUnitCase, result: Result) -> junitparser.TestCase:
    classname = ".".join(filter(None, (result.test.name, case.classname)))
    element = junitparser.TestCase(_clean(case.name), _clean(classname), case.seconds)
    if case.failed and not result.fails_the_run:
        element.result = [junitparser.Skipped(_clean(f"in quarantine: {case.message}"))]
    elif case.status in ELEMENTS:
        outcome = ELEMENTS[case.status](_clean(case.message))
        if case.failed:
            outcome.text = _clean(_body(case, result))
        element.result = [outcome]
    return element


def _clean(text: str) -> str:
    # A failure reason is the tail of a log, colour codes included, and XML cannot hold those.
    return _NOT_IN_XML.sub("\ufffd", text)
