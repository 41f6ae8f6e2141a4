"""``training_tests`` on a real scheduler: runs that must not end green, a retry, and clears."""

import httpx
import pytest

from mlfleet.sandbox.processes import wait_until

SLOW_SCRIPT = """
import os, pathlib, sys, time
while not os.path.exists(sys.argv[-1]):
    time.sleep(0.2)
if "--flaky" in sys.argv and not os.path.exists(flag := sys.argv[sys.argv.index("--flaky") + 1]):
    sys.exit(pathlib.Path(flag).touch() or 1)
print("accuracy=1 loss=0")
pathlib.Path(os.environ["SM_OUTPUT_DATA_DIR"], "junit.xml").write_text("<testsuite><testcase/></testsuite>")
"""


def verdicts(run):
    return {test["name"]: test["verdict"] for test in run.xcom("report")["tests"]}


def clear_first_test(live, run):
    clear = {"dry_run": False, "only_failed": False, "include_downstream": True, "task_ids": [["test.train", 0]]}
    live.api("POST", "/dags/training_tests/clearTaskInstances", clear | {"dag_run_id": run.run_id})


@pytest.mark.live
def test_a_run_with_missing_verdicts_fails_and_gives_everything_back(
    sandbox, live_airflow, dags, settings, matrix_with, held, tmp_path
):
    (tmp_path / "slow").mkdir()
    (tmp_path / "slow" / "train.py").write_text(SLOW_SCRIPT)
    # Each needs the whole pool, so one trains while the other queues. Quarantine must not excuse the mark.
    slow = {"script": str(tmp_path / "slow" / "train.py"), "instances": 2, "quarantine": True}
    slow["hyperparameters"] = {"until": str(tmp_path / "go")}
    with live_airflow(sandbox.connections(), dags, settings) as live:
        marked = live.trigger("training_tests", matrix_with({"name": "a"} | slow, {"name": "b"} | slow))
        wait_until(lambda: sandbox.sagemaker.states() == ["InProgress"], "a job to start", 600)
        marked.wait_for("test.train", "deferred", map_index=int(next(iter(sandbox.sagemaker.jobs)).startswith("b")))
        starved = live.trigger("training_tests", matrix_with({"name": "starved", "queue_timeout": 1}))

        assert starved.wait() == "failed"
        assert len(starved.xcom("report")["tests"][0]["steps"]) == 3
        assert verdicts(starved) == {"starved": "no capacity"}
        links = live.api("GET", f"{starved.path}/taskInstances/report/links")["extra_links"]
        assert httpx.get(links["Report"], trust_env=False).status_code == 401
        page = live.http.get(links["Report"])
        assert page.headers["content-type"].startswith("text/html")
        assert page.content == sandbox.read(starved.xcom("report")["html_uri"])
        assert "The run failed" in page.text

        waiting = {
            (task["task_id"], task["rendered_map_index"]) for task in marked.tasks() if task["state"] == "deferred"
        }
        assert waiting == {("test.train", "a"), ("test.train", "b")}
        marked.mark("failed")

        assert marked.wait() == "failed"
        assert verdicts(marked) == dict.fromkeys("ab", "stopped")
        assert sandbox.sagemaker.states() == ["Stopped"]
        ran, queued = sorted(marked.xcom("report")["tests"], key=lambda test: -test["instance_hours"])
        assert (ran["instance_hours"] > 0, queued["instance_hours"]) == (True, 0)
        assert f"{next(iter(sandbox.sagemaker.jobs))}</code> · Stopped" in marked.xcom("report", "html")
        wait_until(lambda: not held(), "the pool to empty")

        # Clearing one test runs it again, and must take no ticket for the other.
        (tmp_path / "go").touch()
        clear_first_test(live, marked)
        assert marked.wait() == "failed"
        assert verdicts(marked) == {"a": "passed", "b": "stopped"}
        assert (sandbox.sagemaker.states(), held()) == (["Stopped", "Completed"], [])
        assert len(live.runs("training_tests")) == 2, "unpausing started a nightly run"

        # A retry waits for no slower test, and a clear of a test that had one starts a single job.
        def jobs(name):
            return [job.status for job in list(sandbox.sagemaker.jobs.values()) if job.name.startswith(name)]

        flaky = {"name": "flaky", "retries": 1, "script": slow["script"]}
        flaky["hyperparameters"] = {"flaky": str(tmp_path / "has-failed"), "until": str(tmp_path / "go")}
        slower = {"name": "slower", "script": slow["script"], "hyperparameters": {"until": str(tmp_path / "later")}}
        run = live.trigger("training_tests", matrix_with(flaky, slower))
        run.wait_for("test.train", "success", map_index=0)
        assert (jobs("flaky"), jobs("slower")) == (["Failed", "Completed"], ["InProgress"])
        (tmp_path / "later").touch()
        assert run.wait() == "success"
        clear_first_test(live, run)
        assert run.wait() == "success"
        assert (jobs("flaky"), jobs("slower")) == (["Failed", "Completed", "Completed"], ["Completed"])
        assert [len(test["steps"]) for test in run.xcom("report")["tests"]] == [3, 1]
