"""The two ways in which ``training_tests`` could end green with no verdict, on a real scheduler."""

import httpx
import pytest

from mlfleet.sandbox.processes import wait_until


def verdicts(run):
    return {test["name"]: test["verdict"] for test in run.xcom("report")["tests"]}


@pytest.mark.live
def test_a_run_with_missing_verdicts_fails_and_gives_everything_back(
    sandbox, live_airflow, dags, settings, matrix_with, held, tmp_path
):
    (tmp_path / "slow").mkdir()
    (tmp_path / "slow" / "train.py").write_text("import time; time.sleep(900)")
    # Each needs the whole pool, so one trains while the other queues. Quarantine must not excuse the mark.
    slow = {"script": str(tmp_path / "slow" / "train.py"), "instances": 2, "quarantine": True}
    with live_airflow(sandbox.connections(), dags, settings) as live:
        marked = live.trigger("training_tests", matrix_with({"name": "a"} | slow, {"name": "b"} | slow))
        wait_until(lambda: sandbox.sagemaker.states() == ["InProgress"], "a job to start", 600)
        starved = live.trigger("training_tests", matrix_with({"name": "starved", "queue_timeout": 1}))

        assert starved.wait() == "failed"
        assert starved.task("test.ticket", 0)["try_number"] == 3
        assert starved.task("test.verdict", 0)["state"] == "upstream_failed"
        assert verdicts(starved) == {"starved": "no capacity"}
        links = live.api("GET", f"{starved.path}/taskInstances/report/links")["extra_links"]
        page = httpx.get(links["Report"], trust_env=False)
        assert page.headers["content-type"].startswith("text/html")
        assert page.content == sandbox.read(starved.xcom("report")["html_uri"])
        assert "The run failed" in page.text

        waiting = {
            (task["task_id"], task["rendered_map_index"]) for task in marked.tasks() if task["state"] == "deferred"
        }
        assert waiting in ({("test.train", "a"), ("test.ticket", "b")}, {("test.train", "b"), ("test.ticket", "a")})
        marked.mark("failed")

        assert marked.wait() == "failed"
        assert verdicts(marked) == dict.fromkeys("ab", "infrastructure failed")
        assert sandbox.sagemaker.states() == ["Stopped"]
        wait_until(lambda: not held(), "the pool to empty")
        assert len(live.runs("training_tests")) == 2, "unpausing started a nightly run"
