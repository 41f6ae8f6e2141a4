"""No shipped DAG and no example in the manual ends green after a mark or a failed step.

The scheduler's part is played here: trigger rules, and what marking a run does. Which tasks decide the run's state
is asked of Airflow's own code, and each ``CheckRunOperator`` really runs.
"""

import runpy
from types import SimpleNamespace
from unittest.mock import patch

import pytest
from airflow.dag_processing.dagbag import DagBag
from airflow.models.dagrun import DagRun
from airflow.sdk import DAG, BaseOperator, TaskGroup
from airflow.sdk.exceptions import AirflowFailException

from mlfleet.core.airflow import internals
from mlfleet.pool import AcquireTicketOperator, ReleaseTicketOperator
from mlfleet.runs import CheckRunOperator
from tests.programs import ROOT
from tests.test_dags import EXAMPLES

BAD = {"failed", "upstream_failed"}


def follow(task, states):
    """Return how a task ends that has no trouble of its own."""
    above = {states[name] for name in task.upstream_task_ids}
    if isinstance(task, CheckRunOperator):
        with patch.object(
            internals, "task_states", lambda _dag, _run, names, _: {name: states[name] for name in names}
        ):
            try:
                task.execute({"ti": SimpleNamespace(dag_id="dag", run_id="run")})
            except AirflowFailException:
                return "failed"
    if task.task_type in ("ReportOperator", "AnswerOperator"):  # tests/testjobs runs it on each of these.
        return (
            "success" if {states[each.task_id] for each in task.get_flat_relatives(True)} == {"success"} else "failed"
        )
    if task.is_teardown:
        above = {states[each.task_id] for each in task.upstream_list if each.is_setup}
    elif task.trigger_rule == "all_done":
        above = set()
    elif task.trigger_rule == "none_failed":
        above -= {"skipped"}
    else:
        assert task.trigger_rule == "all_success"
    return "upstream_failed" if above & BAD else "skipped" if "skipped" in above else "success"


def is_green(dag, step=None, mishap=None):
    """Play a run up to ``step``, where the mishap strikes, and on to its end."""
    earlier = {each.task_id for each in step.get_flat_relatives(upstream=True)} if step else set()
    states = dict.fromkeys(earlier, "success") | ({step.task_id: "failed"} if step else {})
    if mishap in ("marked while it runs", "marked while it waits"):
        if not any(task.is_teardown and task.task_id not in earlier for task in dag.tasks):
            return False  # Only then does Airflow set the state that the user asked for.
        skipped = [task.task_id for task in dag.tasks if not task.is_teardown and task.task_id not in states]
        states |= dict.fromkeys([*skipped, *[step.task_id] * mishap.endswith("waits")], "skipped")
    while left := [task for task in dag.tasks if task.task_id not in states]:
        states |= {task.task_id: follow(task, states) for task in left if task.upstream_task_ids <= states.keys()}
    instances = [type("Instance", (), {"task_id": name, "state": state}) for name, state in states.items()]
    return not BAD & {each.state for each in DagRun._tis_for_dagrun_state(None, dag=dag, tis=instances)}


def false_greens(dag):
    assert is_green(dag)
    mishaps = ("fails", "marked while it runs", "marked while it waits")
    cases = [(task, mishap) for task in dag.tasks for mishap in (mishaps[:1] if task.is_teardown else mishaps)]
    # A message that could not be sent says nothing about the tests.
    return [
        f"{task.task_id} {how}"
        for task, how in cases
        if not task.task_type.startswith("Notify") and is_green(dag, task, how)
    ]


def test_the_shipped_dags():
    dags = DagBag(ROOT / "dags").dags
    assert len(dags) >= 9
    assert {name: found for name, dag in dags.items() if (found := false_greens(dag))} == {}


@pytest.mark.parametrize("example", EXAMPLES)
def test_the_manuals_examples(example, tmp_path, monkeypatch):
    made, enter = [], DAG.__enter__
    monkeypatch.setattr(DAG, "__enter__", lambda dag: made.append(dag) or enter(dag))
    (path := tmp_path / "example.py").write_text(EXAMPLES[example])
    runpy.run_path(str(path))
    assert [false_greens(dag) for dag in made] == [[]] * max(len(made), 1)


def ticketed(**teardown):
    with DAG("dag") as dag:
        with TaskGroup("group") as group:
            acquire = AcquireTicketOperator(task_id="acquire", bucket="pool", instance_type="ml.m5.large")
            release = ReleaseTicketOperator(task_id="release", ticket=acquire.output)
            acquire >> BaseOperator(task_id="work") >> release.as_teardown(setups=acquire, **teardown)
        group >> BaseOperator(task_id="next")
    return dag


def test_a_lost_ticket_fails_a_users_run_with_nothing_set():
    """A release fails when its ticket was taken away."""
    dag, unchecked = ticketed(), ticketed(on_failure_fail_dagrun=False)
    assert set(dag.task_ids) - set(unchecked.task_ids) == {"group.release_check"}
    assert dag.get_task("next").upstream_task_ids == {"group.work"}
    assert {"group.release fails", "group.acquire marked while it runs"} <= set(false_greens(unchecked))
    assert [each for each in false_greens(dag) if "fails" in each or "acquire marked while it runs" in each] == []
