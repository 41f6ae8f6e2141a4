"""What every shipped DAG, every example in the docs and every system's import must hold to."""

import inspect
import re
import runpy
import subprocess
import sys
from types import SimpleNamespace

import pytest
from airflow.dag_processing.dagbag import DagBag
from airflow.sdk import DAG
from airflow.serialization.serialized_objects import DagSerialization

from tests.programs import ROOT

DAG_IDS = sorted(path.stem for path in (ROOT / "dags").glob("*.py"))
QUESTIONS = ["training_tests_compare", "training_tests_bisect"]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
EXAMPLES = {
    f"{page.name}-{number}": code
    for page in PAGES
    for number, code in enumerate(re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL), 1)
    if "DAG(" in code
}


@pytest.fixture(scope="module")
def dags():
    bag = DagBag(ROOT / "dags")
    assert not bag.import_errors
    return bag.dags


def test_each_file_holds_the_dag_of_its_name(dags):
    assert sorted(dags) == sorted([*DAG_IDS, *QUESTIONS])


@pytest.mark.parametrize("dag_id", [*DAG_IDS, *QUESTIONS])
def test_a_dag_explains_itself_and_waits_deferred(dags, dag_id):
    dag = dags[dag_id]
    assert dag.doc_md
    assert "mlfleet" in dag.tags
    assert dag.params
    assert all(dag.params.get_param(name).description for name in dag.params)
    # The pipeline's own tasks only read and write a few files.
    waiting = [task for task in dag.tasks if re.match(r"mlfleet\.(?!testjobs|core)", type(task).__module__)]
    assert waiting
    assert all(task.deferrable for task in waiting)
    assert DagSerialization.from_dict(DagSerialization.to_dict(dag)).task_ids == dag.task_ids


@pytest.mark.parametrize("dag_id", QUESTIONS)
def test_a_questions_form_reaches_its_planner(dags, dag_id):
    plan, run = dags[dag_id].get_task("plan").prepare_for_execution(), SimpleNamespace(conf={"max_jobs": 9})
    plan.render_template_fields({"dag_run": run, "params": dags[dag_id].params.dump()})
    assert plan.asked.keys() == set(inspect.getfullargspec(plan.planner).kwonlyargs)
    assert plan.asked["max_jobs"] == 9


@pytest.mark.parametrize("example", EXAMPLES)
def test_an_example_in_the_docs_is_a_dag_that_airflow_accepts(example, tmp_path, monkeypatch):
    made, enter = [], DAG.__enter__
    monkeypatch.setattr(DAG, "__enter__", lambda dag: made.append(dag) or enter(dag))
    (path := tmp_path / "example.py").write_text(EXAMPLES[example])
    runpy.run_path(str(path))
    assert made
    for dag in made:
        dag.validate()
        assert DagSerialization.to_dict(dag)["dag"]["tasks"]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_in_the_docs_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []


@pytest.mark.parametrize(
    ("systems", "foreign"),
    [
        ("dsort", "botocore googleapiclient google.auth paramiko mlfleet.sagemaker.hook mlfleet.slurm.controller"),
        ("slurm", "botocore mlfleet.dsort.hook mlfleet.jenkins.controller"),
        ("sagemaker pool jenkins", "googleapiclient google.auth paramiko mlfleet.slurm.controller mlfleet.dsort.hook"),
    ],
)
@pytest.mark.long
def test_importing_a_system_loads_no_other_systems_sdk(systems, foreign):
    imports = "; ".join(f"from mlfleet.{system} import *" for system in systems.split())
    script = f"import sys; {imports}; print('loaded:', *sorted(sys.modules.keys() & {set(foreign.split())}))"
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True)
    assert done.stdout.splitlines()[-1] == "loaded:"
