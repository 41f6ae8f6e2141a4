import psutil
import pytest

from mlfleet.sandbox.processes import wait_until
from tests.deployment.native import NativeStack
from tests.programs import program

pytestmark = [pytest.mark.live, pytest.mark.long, pytest.mark.timeout(1500)]


def test_the_pipeline_survives_the_loss_of_a_worker_and_a_triggerer(compose, machine_to_myself, tmp_path):
    for needed in ("postgres", "redis-server"):
        program(needed)
    services = compose("--profile", "sandbox")
    assert [services[name]["deploy"]["replicas"] for name in ("worker", "triggerer")] == [2, 2]
    with machine_to_myself(), NativeStack(services, tmp_path) as stack:
        stack.start()
        run = stack.airflow.trigger("training_tests")

        def holder(kind, state, process_of):
            """Return the component that has one of the tests' tasks now."""
            for task in run.tasks():
                if task["task_id"] == "test.train" and task["state"] == state:
                    for name in (kind, f"{kind}-2"):
                        if process_of(task, name):
                            return name
            assert run.state() in ("queued", "running"), f"the run ended before a {kind} could be killed"
            return None

        def runs_it(task, name):
            return task["pid"] in [process.pid for process in stack.children[name].family()]

        def waits_on_it(task, name):
            its_log = f"task_id={task['task_id']}/map_index={task['map_index']}/"
            return any(its_log in file.path for file in psutil.Process(stack.children[name].process.pid).open_files())

        for kind, state, check in (("triggerer", "deferred", waits_on_it), ("worker", "running", runs_it)):
            busy = wait_until(lambda args=(kind, state, check): holder(*args), f"a busy {kind}", 600, interval=0.2)
            stack.airflow.stop(busy, grace=0)

        assert run.wait(900) == "success", [(task["task_id"], task["state"]) for task in run.tasks()]
        tests = run.xcom("report")["tests"]
        assert len(tests) >= 3
        assert not [test for test in tests if test["fails_the_run"]]
        assert [[len(step["job_names"]) for step in test["steps"]] for test in tests] == [[1]] * len(tests)
