"""Read a script's own JUnit report."""

from __future__ import annotations

import math
import re
from collections.abc import Iterable
from xml.etree.ElementTree import Element, ParseError, tostring

import junitparser
from defusedxml import ElementTree

from mlfleet.core import secrets
from mlfleet.testjobs.model import JUnitCase

_MAX_TEXT = 2000
ELEMENTS = {"failure": junitparser.Failure, "error": junitparser.Error, "skipped": junitparser.Skipped}
_FAILED = {"fail", "failed", "failure", "error"}
_NOT_RUN = {"notrun", "disabled", "skipped", "suppressed", "ignored"}
#: CTest writes these as skipped, although it counts them as failures itself.
_COULD_NOT_START = ("Unable to find executable", "Required Files Missing", "Fixture dependency failed")


class Unusable(Exception):
    """The script's report is missing or cannot be read. That is the test's failure, not ours."""


def worst(reports: Iterable[bytes]) -> tuple[bytes, list[JUnitCase]]:
    """Return the first host's report that has a failure, or else the first in which a case ran, with its cases."""
    read = ((xml, read_cases(xml)) for xml in map(_without_secrets, reports))
    return max(read, key=lambda each: max((case.failed, case.status != "skipped") for case in each[1]))


def _without_secrets(xml: bytes) -> bytes:
    """Return the report as it may be stored. Writing it anew also drops its comments."""
    try:
        return bytes(tostring(secrets.hide_in_xml(_parsed(xml)), encoding="utf-8")) if secrets.known() else xml
    except RecursionError:
        raise Unusable("the script's JUnit report cannot be read: it is nested too deeply") from None


def _parsed(xml: bytes) -> Element:
    try:
        return ElementTree.fromstring(xml.lstrip())
    except (ParseError, ValueError, LookupError) as error:
        raise Unusable(f"the script's JUnit report cannot be read: {error}") from None


def read_cases(xml: bytes) -> list[JUnitCase]:
    root = _parsed(xml)
    cases = [_case(element) for element in root.iterfind(".//{*}testcase")]
    # Some runners put a failed set-up straight under the suite, or count it only at the report's top.
    suites = [suite for suite in root.iter() if suite.tag.rpartition("}")[2] in ("testsuite", "testsuites")]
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
    for status in ELEMENTS:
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
