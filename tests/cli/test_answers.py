"""``mlfleet compare`` and ``mlfleet bisect``: what they send, print and exit with."""

import json
from dataclasses import replace

import pytest

from mlfleet.cli import following, main
from tests.cli.rest_api import RestApi

PARAMS = ("matrix", "tests", "base", "new", "max_jobs", "test", "over", "values")


class QuestionsApi(RestApi):
    def handle(self, request):
        self.asked_of = [name for name in ("_compare", "_bisect") if name in request.target] or self.asked_of
        return super().handle(replace(request, target=request.target.replace("_compare", "").replace("_bisect", "")))


@pytest.fixture
def api(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(following, "POLL_SECONDS", 0.01)
    with QuestionsApi() as api:
        api.asked_of, api.dag["params"] = [], {name: {} for name in PARAMS}
        for name, value in {"URL": api.url, "USER": "ci", "PASSWORD": "secret"}.items():
            monkeypatch.setenv(f"MLFLEET_AIRFLOW_{name}", value)
        yield api


def answer(api, word, sentence="it is so"):
    given = {"answer": word, "jobs": 9, "cost": 1.5, "html_uri": "s3://a/report.html"}
    api.push("report", "return_value", given := given | {"tests": [{"name": "one", "sentence": sentence}]})
    api.push("plan", "status", "At most 30 jobs")
    return given


@pytest.mark.parametrize(
    ("word", "code"), [("culprit", 0), ("not the image", 1), ("a slope", 1), ("one of several", 3), ("undecided", 3)]
)
def test_a_search_prints_only_json_and_exits_with_0_only_for_a_culprit(api, capsys, word, code):
    given = answer(api, word)
    assert main(["bisect", "one", "--over", "tag=1.9, 1.10", "--max-jobs", "12", "--json"]) == code
    (run,), printed = api.runs.values(), capsys.readouterr()
    assert (api.asked_of, run["conf"]) == (
        ["_bisect"],
        {"test": "one", "over": "tag", "values": ["1.9", "1.10"], "max_jobs": 12},
    )
    assert (json.loads(printed.out), "At most 30 jobs" in printed.err) == (given, True)


@pytest.mark.parametrize(("word", "code"), [("no worse", 0), ("worse", 1), ("undecided", 3)])
def test_a_comparison_exits_with_its_answer_and_writes_inert_markdown(api, tmp_path, word, code):
    answer(api, word, "[x](http://a) <b> @all")
    assert main(["compare", "--base", "tag=a", "--new", "tag=b=c", "--markdown", "out.md"]) == code
    (run,) = api.runs.values()
    assert (api.asked_of, run["conf"]) == (["_compare"], {"base": {"tag": "a"}, "new": {"tag": "b=c"}})
    text = (tmp_path / "out.md").read_text()
    assert word in text.splitlines()[0]
    assert text.splitlines()[-1] == "- `one: [x](http://a) <b> @all`"


def test_a_run_with_no_report_leaves_its_cause_in_the_markdown(api, tmp_path):
    api.push("plan", "outcome", {"kind": "timed_out", "message": "the registry is away"})
    assert main(["bisect", "one", "--markdown", "out.md"]) == 3
    assert "the registry is away" in (tmp_path / "out.md").read_text()
