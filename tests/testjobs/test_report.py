import io
import tarfile
from html.parser import HTMLParser
from xml.etree import ElementTree

import pytest

from mlfleet.core import secrets
from mlfleet.testjobs.backends.outputs import OutputFile, extract
from mlfleet.testjobs.judge import junit
from mlfleet.testjobs.model import JUnitCase
from mlfleet.testjobs.publish import report
from mlfleet.testjobs.publish.junit import in_memory
from tests.testjobs.samples import DONE, NOON, OWNER, expectation, failure, judged, settings, training

MARKUP = '<script src="x">&\x1b[31m</script>'
CASES = [JUnitCase(name="fine"), JUnitCase(name="bad", status="failure", message="too low")]


def queued(result, seconds):
    return result.model_copy(update={"queued_at": NOON, "queue_seconds": seconds})


def render(results, run=OWNER, series=None, problems=(), **changes):
    return report.render(run, settings(**changes), results, series or {}, problems, NOON)


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.addresses, self.text = set(), [], ""
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.addresses += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, data):
        self.text += data


def test_text_stays_text_and_the_page_loads_nothing():
    test = expectation(MARKUP, owner=MARKUP, image=MARKUP, variables={MARKUP: MARKUP}, thresholds={MARKUP: {"min": 1}})
    job = training(job_name=MARKUP, failure_reason=MARKUP, metrics={MARKUP: 0})
    cases = [JUnitCase(name=MARKUP, status="failure", message=MARKUP)]
    results = [queued(judged(test, DONE, job, cases), 5).but(log_tail=[MARKUP], notes=[MARKUP])]
    run = OWNER.model_copy(update={"dag_id": MARKUP, "run_id": MARKUP})
    page = Page(render(results, run, problems=[MARKUP], matrix=MARKUP, variables={MARKUP: MARKUP}))
    assert MARKUP in page.text
    assert "script" not in page.tags
    assert all(address.startswith(("#", "data:")) for address in page.addresses)
    suite = ElementTree.fromstring(in_memory(MARKUP, [(results[0], cases)]))[0]
    assert suite.get("name") == MARKUP.replace("\x1b", "\ufffd")


def test_the_page_puts_what_fails_the_run_first():
    results = [
        queued(judged(expectation("good"), DONE, training(), []), 75),
        judged(expectation("excused", quarantine=True), DONE, training(), CASES),
        judged(expectation("stuck"), failure("no_capacity"), {}),
    ]
    text = Page(render(results)).text
    assert "The run failed" in text
    assert "1 passed, 1 failed (1 in quarantine), 1 without capacity" in text
    assert text.index("stuck") < text.index("excused") < text.index("good")
    assert all(fact in text for fact in ("1 min 15 s", "0.10", "0.95", "too low", "it broke"))
    assert "The run passed" in render(results[:2])


def test_a_failure_has_a_body_for_gitlab():
    result = judged(expectation(), DONE, training(), CASES).but(notes=["The image did it."], log_tail=["a", "b"])
    bodies = [each.text for each in ElementTree.fromstring(in_memory("run", [(result, CASES)])).iter("failure")]
    assert bodies == [f"test failed: {result.reason}\n\nThe image did it.\n\na\nb", "too low"]


def test_the_timeline_is_to_scale():
    origin, (bars,), ticks = report.timeline([queued(judged(expectation(), DONE, training(), []), 5)])
    assert origin == NOON
    assert [(bar.kind, bar.left, bar.width) for bar in bars] == [
        ("queued", 0, 5),
        ("starting", 5, 15),
        ("training", 20, 80),
    ]
    assert ticks == [(0, 0), (30, 30), (60, 60), (90, 90)]


@pytest.mark.parametrize(("quarantine", "failures", "skipped"), [(False, "2", "0"), (True, "0", "2")])
def test_junit_is_red_exactly_when_the_run_is(quarantine, failures, skipped):
    result = judged(expectation(quarantine=quarantine), DONE, training(), CASES)
    root = ElementTree.fromstring(in_memory("run", [(result, CASES)]))
    assert [root.get(count) for count in ("tests", "failures", "errors", "skipped")] == ["3", failures, "0", skipped]
    assert root.find(".//property[@name='metric.accuracy']").get("value") == "0.95"


@pytest.mark.parametrize(
    ("xml", "statuses"),
    [
        (b'<testsuite><testcase name="a" time="1,5"/></testsuite>', ["passed"]),
        (
            b"\n<?xml version='1.0'?><testsuites><testsuite><testcase><skipped/></testcase></testsuite></testsuites>",
            ["skipped"],
        ),
        (b'<testsuite xmlns="urn:x"><testsuite><testcase><failure/></testcase></testsuite></testsuite>', ["failure"]),
        (b'<testsuite errors="1" failures="0"><testcase/></testsuite>', ["passed", "error"]),
        (
            b'<testsuite><testcase status="notrun" result="suppressed"/><testcase status="run"/></testsuite>',
            ["skipped", "passed"],
        ),
        (b'<testsuite><testcase status="disabled"/><testcase status="fail"/></testsuite>', ["skipped", "failure"]),
        (
            b'<testsuite><testcase><skipped message="Unable to find executable"/></testcase></testsuite>',
            ["error"],
        ),
        (b'<testsuites errors="1"><testsuite errors="0"><testcase/></testsuite></testsuites>', ["passed", "error"]),
        (b"<testsuites><error>set-up</error><testsuite><testcase/></testsuite></testsuites>", ["passed", "error"]),
        (b"<testsuite><error>set-up</error><testcase/></testsuite>", ["passed", "error"]),
        ("<testsuite><testcase name='é'><error/></testcase></testsuite>".encode("utf-16"), ["error"]),
    ],
)
def test_the_dialects_of_junit_are_read(xml, statuses):
    assert [case.status for case in junit.read_cases(xml)] == statuses


@pytest.mark.parametrize("xml", [b"", b"<testsuite><testcase", b"<testsuite/>", b'<!DOCTYPE a [<!ENTITY b "c">]><a/>'])
def test_a_report_that_shows_nothing_is_not_a_pass(xml):
    with pytest.raises(junit.Unusable):
        junit.read_cases(xml)


@pytest.mark.parametrize("order", [1, -1])
def test_a_host_that_skips_every_case_does_not_hide_one_that_ran_them(order):
    reports = [b"<testsuite><testcase><skipped/></testcase></testsuite>", b"<testsuite><testcase/></testsuite>"]
    assert junit.worst(reports[::order])[0] == reports[1]


def test_a_report_too_deep_to_take_its_secrets_out_is_refused():
    with secrets.scope({"hunter22"}), pytest.raises(junit.Unusable, match="nested too deeply"):
        junit.worst([b"<testsuite>" * 5000 + b"<testcase/>" + b"</testsuite>" * 5000])


def test_the_report_is_found_in_the_output_by_its_path():
    with tarfile.open(fileobj=(buffer := io.BytesIO()), mode="w:gz") as tar:
        member = tarfile.TarInfo("./reports/junit.xml")
        member.size = 4
        tar.addfile(member, io.BytesIO(b"<a/>"))
    names = ["reports/junit.xml", "junit.xml"]
    assert extract(buffer.getvalue(), names) == [OutputFile(names[0], b"<a/>")]
    assert ["cannot be read" in file.problem for file in extract(buffer.getvalue()[:30], names)] == [True, True]
