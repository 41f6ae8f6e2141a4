"""A system is known by its system.py alone."""

import importlib
import inspect
import json
import os
import pkgutil
import subprocess
import sys
from pathlib import Path
from unittest.mock import patch

import pytest
from airflow.sdk.exceptions import AirflowFailException

import mlfleet
from mlfleet.cli import main
from mlfleet.core.aws.account import Aws
from mlfleet.core.clients.shared import run_sync
from mlfleet.core.clock import utcnow
from mlfleet.core.jobs.goal import JobGoal
from mlfleet.core.registry import systems
from mlfleet.janitor import JanitorOperator
from mlfleet.pool import AcquireTicketOperator, ReleaseTicketOperator, upkeep
from mlfleet.pool.model import PoolRef
from mlfleet.provider import get_provider_info
from mlfleet.sandbox.processes import wait_until
from mlfleet.sandbox.server import Response
from mlfleet.ui import page
from mlfleet.ui.cache import Cache
from mlfleet.ui.feeds import feeds
from tests.core.toy import ToyService
from tests.ui.samples import viewer


class ListingToyService(ToyService):
    def handle(self, request):
        return Response.json(self.jobs) if request.path == "/" else super().handle(request)


@pytest.fixture
def toy(connect, monkeypatch, tmp_path):
    monkeypatch.setattr(mlfleet, "__path__", [*mlfleet.__path__, str(Path(__file__).with_name("packages"))])
    monkeypatch.setenv("AIRFLOW__MLFLEET__INCLUDE_FOLDER", str(tmp_path))
    (tmp_path / "janitor.yaml").write_text("toys: [{}]")
    systems.declared.cache_clear()
    with ListingToyService() as service:
        connect(service.connections())
        yield service
    systems.declared.cache_clear()


def start(airflow, toy, **options):
    operator = importlib.import_module("mlfleet.toy.operators").PooledToyOperator
    task = airflow.task(lambda: operator(task_id="play", **options)).start()
    wait_until(lambda: task.xcom.get("status") == "running", "the job", interval=0.01)
    return task, next(iter(toy.jobs))


def test_the_janitor_sweeps_it(toy, airflow):
    task, name = start(airflow, toy)
    task.crash()
    task.state = "failed"
    (finding,) = airflow.task(lambda: JanitorOperator(task_id="sweep", grace=0)).run()["findings"]
    assert [finding[key] for key in ("kind", "name", "where", "outcome")] == ["toy_job", name, "Toys (toy)", "ended"]
    assert toy.states() == ["failed"]


def test_the_page_shows_its_job_and_its_panel(toy, airflow):
    _, name = start(airflow, toy)
    cache = Cache(lambda: [feed for feed in feeds() if feed.section in ("jobs", "mlfleet.toy")])
    try:
        wait_until(lambda: not any(each.pending for each in cache.readings()), "the readings", interval=0.02)
        text = page.render(cache.readings(), viewer(), utcnow())
    finally:
        cache.close()
    assert f'title="{name} on Toys (toy)"' in text
    assert "<h2>Toys</h2><p>Live toy jobs: 1</p>" in text
    assert '<a class="tile" href="#toys">' in text


def test_doctor_loads_its_files_and_probes_its_places(toy, tmp_path, capsys):
    (tmp_path / "toy").mkdir()
    (tmp_path / "toy/shelf.yaml").write_text("toy_con_id: toy")
    with patch.dict(os.environ):
        assert main(["doctor"]) == 1
    output = capsys.readouterr().out
    assert "problem  toy/shelf.yaml: unknown key 'toy_con_id'" in output
    assert "ok       Toys (toy): Live toy jobs: 0" in output


def test_the_provider_offers_its_connection_type(toy):
    assert "toy" in [each["connection-type"] for each in get_provider_info()["connection-types"]]


def test_a_ticket_governs_its_job(toy, aws, airflow):
    (s3 := aws.client("s3")).create_bucket(Bucket="tickets")
    run_sync(upkeep.set_limit(PoolRef.at(Aws(), "tickets", "toy", "training"), 1))
    ticket = airflow.task(lambda: AcquireTicketOperator(task_id="acquire", bucket="tickets", instance_type="toy")).run()
    task, name = start(airflow, toy, ticket=ticket)
    airflow.task(lambda: ReleaseTicketOperator(task_id="release", ticket=ticket, poll_interval=0.02)).run()
    record = s3.get_object(Bucket="tickets", Key=f"resource_pool/toy-training/{ticket['name']}#1-runtimeError.json")
    assert (toy.states(), json.load(record["Body"])["LOGS"]["LOG_STREAM"]) == (["failed"], f"{name} played")
    task.wait("failed")
    with pytest.raises(AirflowFailException, match="No job can be started on this ticket"):
        airflow.task(lambda: task.operator.__class__(task_id="again", ticket=ticket)).run()


def test_every_job_goal_has_a_kind_so_that_its_orphans_are_swept():
    names = [module.name for module in pkgutil.walk_packages(mlfleet.__path__, "mlfleet.")]
    modules = [importlib.import_module(name) for name in names if name.split(".")[1] not in ("sandbox", "__main__")]
    classes = {found for module in modules for _, found in inspect.getmembers(module, inspect.isclass)}
    goals = [goal for goal in classes if issubclass(goal, JobGoal) and not inspect.isabstract(goal)]
    nouns = {goal.noun for goal in goals if hasattr(goal, "noun") or not goal.__subclasses__()}
    swept = {kind.noun for system in systems.declared() if system.places for kind in system.kinds()}
    assert {"training job", "dSort job"} <= nouns <= swept


def test_declaring_the_systems_imports_no_sdk_and_no_airflow():
    code = "import sys, mlfleet.provider as p; p.get_provider_info(); print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert "mlfleet.slurm.system" in loaded
    assert {"airflow", "botocore", "googleapiclient", "httpx", "paramiko"}.isdisjoint(loaded)
