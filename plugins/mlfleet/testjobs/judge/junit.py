"""JUnit XML in and out: a script's own report, and the run's."""

from __future__ import annotations

import io
import math
import posixpath
import re
import tarfile
import zlib
from collections.abc import Mapping, Sequence
from xml.etree.ElementTree import Element, ParseError

import junitparser
from defusedxml import ElementTree

from mlfleet.testjobs.model import JUnitCase, Result, Verdict

MAX_OUTPUT_BYTES = 256 << 20
MAX_JUNIT_BYTES = 16 << 20
_MAX_TEXT = 2000
_NOT_IN_XML = re.compile("[^\t\n\r\x20-\ud7ff\ue000-\ufffd\U00010000-\U0010ffff]")
_ELEMENTS = {"failure": junitparser.Failure, "error": junitparser.Error, "skipped": junitparser.Skipped}
_FAILED = {"fail", "failed", "failure", "error"}
_NOT_RUN = {"notrun", "disabled", "skipped", "suppressed", "ignored"}
#: CTest writes these as skipped, although it counts them as failures itself.
_COULD_NOT_START = ("Unable to find executable", "Required Files Missing", "Fixture dependency failed")


class Unusable(Exception):
    """The script's report is missing or cannot be read. That is the test's failure, not ours."""


def extract(output: bytes, name: str) -> bytes:
    """Return one file of a job's ``output.tar.gz``."""
    try:
        with tarfile.open(fileobj=io.BytesIO(output)) as archive:
            for member in archive:
                if member.isfile() and posixpath.normpath(member.name) == posixpath.normpath(name):
                    if member.size > MAX_JUNIT_BYTES:
                        raise Unusable(f"{name} is larger than the limit of {MAX_JUNIT_BYTES >> 20} MiB")
                    file = archive.extractfile(member)
                    assert file
                    return file.read()
    except (tarfile.TarError, EOFError, OSError, zlib.error) as error:
        raise Unusable(f"the job's output.tar.gz cannot be read: {error}") from None
    raise Unusable(f"the script wrote no {name} in SM_OUTPUT_DATA_DIR")


def read_cases(xml: bytes) -> list[JUnitCase]:
    try:
        root = ElementTree.fromstring(xml.lstrip())
    except (ParseError, ValueError, LookupError) as error:
        raise Unusable(f"the script's JUnit report cannot be read: {error}") from None
    cases = [_case(element) for element in root.iterfind(".//{*}testcase")]
    # Some runners put a failed set-up straight under the suite.
    suites = [suite for suite in root.iter() if suite.tag.rpartition("}")[2] == "testsuite"]
    cases += [case for suite in suites if (case := _case(suite)).failed]
    counts = (suite.get(kind, "").strip() for suite in suites for kind in ("failures", "errors"))
    if not any(case.failed for case in cases) and any(re.match("0*[1-9]", count) for count in counts):
        cases.append(JUnitCase(name="suite", status="error", message="the suite counts failures that no case shows"))
    if not cases:
        raise Unusable("the script's JUnit report has no test cases")
    return cases


def _case(element: Element) -> JUnitCase:
    case = JUnitCase(name=element.get("name", "")[:_MAX_TEXT], classname=element.get("classname", "")[:_MAX_TEXT])
    try:
        seconds = float(element.get("time", 0))
    except ValueError:
        seconds = 0
    case.seconds = seconds if math.isfinite(seconds) else 0
    for status in _ELEMENTS:
        if (found := element.find(f"{{*}}{status}")) is not None:
            case.status = status
            case.message = "\n".join(filter(None, (found.get("message"), (found.text or "").strip())))[:_MAX_TEXT]
            break
    else:
        # GoogleTest and CTest say this in attributes, with no element.
        said = {element.get("status", "").lower(), element.get("result", "").lower()}
        case.status = "failure" if said & _FAILED else "skipped" if said & _NOT_RUN else "passed"
    if case.status == "skipped" and case.message.startswith(_COULD_NOT_START):
        case.status = "error"
    return case


def write(title: str, results: Sequence[Result], cases: Mapping[str, Sequence[JUnitCase]]) -> bytes:
    """Return one suite per test. It has a failure or an error exactly when the run fails."""
    report = junitparser.JUnitXml(_clean(title))
    for result in results:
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
        suite.add_testcases(
            [_element(case, result) for case in (_verdict_case(result), *cases.get(result.test.name, ()))]
        )
        report.add_testsuite(suite)
    report.update_statistics()
    report.write(buffer := io.BytesIO())
    return buffer.getvalue()


def _verdict_case(result: Result) -> JUnitCase:
    status = {Verdict.PASSED: "passed", Verdict.TEST_FAILED: "failure", Verdict.REGRESSED: "failure"}.get(
        result.verdict, "error"
    )
    return JUnitCase(
        name="verdict", status="error" if result.interrupted else status, message=f"{result.verdict}: {result.reason}"
    )


def _element(case: JUnitCase, result: Result) -> junitparser.TestCase:
    classname = ".".join(filter(None, (result.test.name, case.classname)))
    element = junitparser.TestCase(_clean(case.name), _clean(classname), case.seconds)
    if case.failed and not result.fails_the_run:
        element.result = [junitparser.Skipped(_clean(f"in quarantine: {case.message}"))]
    elif case.status in _ELEMENTS:
        element.result = [_ELEMENTS[case.status](_clean(case.message))]
    return element


def _clean(text: str) -> str:
    # A failure reason is the tail of a log, colour codes included, and XML cannot hold those.
    return _NOT_IN_XML.sub("\ufffd", text)
