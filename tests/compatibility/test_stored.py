"""What a release has stored must open whole. Add samples to ``stored.jsonl``, and never edit or remove one."""

import base64
import importlib
import inspect
import json
import pkgutil
from pathlib import Path

import pytest
from cryptography.fernet import Fernet
from pydantic import RootModel

import mlfleet
from mlfleet.core import sealing
from mlfleet.core.airflow import installation
from mlfleet.core.clients.shared import run_sync
from mlfleet.core.identity import Owner, OwnerTags
from mlfleet.core.migrations import MOVED_GOALS, migrate_goal
from mlfleet.core.reconcile.exclusion import Exclusion
from mlfleet.core.reconcile.goal import Goal
from mlfleet.core.reconcile.packing import path_of
from mlfleet.core.reconcile.record import RECORD_KEY, Record
from mlfleet.core.trigger import ReconcileTrigger
from mlfleet.dsort.model import Description, token
from mlfleet.janitor import records
from mlfleet.janitor.report import SweepReport
from mlfleet.jenkins.logbook import LogbookStore
from mlfleet.jenkins.model import Fleet
from mlfleet.pool.model import Ledger, Ticket, is_from, parse_record
from mlfleet.pool.store.queue import Queue
from mlfleet.sagemaker.request import job_name
from mlfleet.slurm import claims, cooldown
from mlfleet.slurm.ownership import stamp_of
from mlfleet.testjobs.history.records import Culprit, RunRecord
from mlfleet.testjobs.history.store import Summary
from mlfleet.testjobs.publish.news import Told
from mlfleet.testjobs.run.journal import Journal
from mlfleet.testjobs.run.scratch import Scratch
from mlfleet.testjobs.run.supersede import Announcement
from mlfleet.testjobs.runner.console import Console

SAMPLES = [json.loads(line) for line in Path(__file__).with_name("stored.jsonl").read_text().splitlines()]
OWNER = Owner(deployment="prod", dag_id="nightly", task_id="test.train", run_id="manual 1", map_index=2)
MARK = OwnerTags(owner=OWNER, request_hash="0123456789abcdef", detached=True, deadline="2026-01-01T00:00:00Z")


def each(kind):
    found = [(sample["name"], sample["value"]) for sample in SAMPLES if sample["kind"] == kind]
    return pytest.mark.parametrize(("name", "value"), found, ids=[name[:60] for name, _ in found])


def leaves(value, path=()):
    if isinstance(value, dict | list):
        members = value.items() if isinstance(value, dict) else enumerate(value)
        return {leaf for key, member in members for leaf in leaves(member, (*path, key))}
    return {(path, value)}


def lost(stored, opened):
    return leaves(stored) - leaves(opened.model_dump(mode="json", by_alias=True))


@each("trigger")
async def test_a_task_that_was_deferred_before_an_upgrade_goes_on(name, value):
    arguments = {"goal_class": name, "goal": json.dumps(value)}
    trigger = ReconcileTrigger(**arguments)
    assert trigger.serialize() == ("mlfleet.core.trigger.ReconcileTrigger", arguments)
    goal = (await trigger._open()).goal
    path = migrate_goal(name, migrated := json.loads(arguments["goal"]))
    assert (path_of(type(goal)), lost(migrated, goal)) == (path, set())
    assert len(leaves(migrated)) == len(leaves(value))


@each("encrypted trigger")
async def test_an_encrypted_trigger_opens_with_its_key(name, value, monkeypatch):
    key = Fernet(base64.urlsafe_b64encode(b"sample".ljust(32, b"-")))
    monkeypatch.setattr("mlfleet.core.airflow.internals.get_fernet", lambda: key)
    _, fields = json.loads(key.decrypt(value["packed"]))
    assert lost(fields, (await ReconcileTrigger(**value)._open()).goal) == set()


def test_every_goal_that_can_be_deferred_has_a_sample():
    names = [module.name for module in pkgutil.walk_packages(mlfleet.__path__, "mlfleet.")]
    modules = [importlib.import_module(name) for name in names if name.split(".")[1] not in ("sandbox", "__main__")]
    classes = {found for module in modules for _, found in inspect.getmembers(module, inspect.isclass)}
    goals = {goal for goal in classes if issubclass(goal, Goal) and "[" not in goal.__name__}
    final = {path_of(goal) for goal in goals if not goal.__subclasses__()}
    sampled = {MOVED_GOALS.get(sample["name"], sample["name"]) for sample in SAMPLES}
    assert final - sampled == {"mlfleet.testjobs.run.quick.QuickGoal"}


@each("task state")
def test_task_state_opens(name, value):
    assert (name, lost(value, Record.parse(value))) == (RECORD_KEY, set())


@each("object")
def test_a_pools_records_open(name, value):
    record = parse_record(Ledger if name.startswith("mlfleet/pools/") else Ticket, json.dumps(value), name)
    assert lost(value, record) == set()
    if name.startswith("mlfleet/queue/"):
        assert Queue(None, record)._parse(name) == record.entry
        assert is_from(record.name, [record.owner.home])


@each("history")
def test_the_suites_history_opens(name, value):
    opened = (RunRecord if "/runs/" in name else Summary).model_validate(value)
    assert lost(value, opened) == set()
    assert isinstance(opened, Summary) or name.endswith(opened.file_name)


@each("variable")
def test_a_variable_opens(name, value, airflow):
    janitor = Owner(deployment="prod", dag_id="fleet_janitor", task_id="sweep", run_id="any")
    readers = {
        "mlfleet.slurm.rest.lab.cpu": lambda: run_sync(cooldown.read_cool_down("lab", "cpu")),
        "mlfleet.slurm.rest.lab.flex": lambda: run_sync(cooldown.read_cool_down("lab", "flex")),
        "mlfleet.slurm.resume.lab.abb51fb334f9e01f": lambda: run_sync(claims.node_claims("lab").claims())[name],
        "mlfleet_jenkins_8e99ea406f12771c": lambda: run_sync(LogbookStore("8e99ea406f12771c").load()),
        "mlfleet.jenkins.round.8e99ea406f12771c.6edc4607e77ebb4d.1.round": lambda: run_sync(
            Exclusion("mlfleet.jenkins.round.").claims()
        )[name],
        "mlfleet_jenkins_3611a6dc8d519796": lambda: run_sync(LogbookStore("3611a6dc8d519796").load()),
        "mlfleet_janitor_sightings_708f0677": lambda: RootModel(run_sync(records.load_sightings(janitor))),
        records.REPORT_VARIABLE: lambda: SweepReport.model_validate(value),
    }
    airflow.variables[name] = json.dumps(value)
    assert lost(value, readers[name]()) == set()


@each("culprit")
def test_what_a_search_found_opens(name, value):
    assert lost(value, Culprit.model_validate(value)) == set()


@each("journal")
def test_a_tests_journal_opens(name, value):
    assert lost(value, Journal.model_validate(value)) == set()


@each("scratch")
def test_a_list_of_old_data_opens_and_is_believed(name, value):
    assert (lost(value, opened := Scratch.model_validate(value)), opened.is_the_runs_own) == (set(), True)


@each("sealed")
def test_a_sealed_text_opens_with_its_key(name, value):
    assert sealing.unseal(value, "sample", sealing.FOR_A_RUN) == name


@each("runner log")
def test_the_log_of_a_job_that_spans_an_upgrade_is_read_whole(name, value):
    _, printed, last = Console().read("stream", value)
    assert (printed.lines, last.whole) == ([name], True)


@each("announcement")
def test_a_supersede_key_opens(name, value):
    assert lost(value, Announcement.model_validate(value)) == set()


@each("told")
def test_what_an_owner_was_told_opens(name, value):
    assert lost(value, Told.model_validate(value)) == set()


def test_marks_on_running_jobs_are_read():
    tags = {
        "mlfleet:format": "1",
        "mlfleet:deployment": "prod",
        "mlfleet:dag_id": "nightly",
        "mlfleet:task_id": "test.train",
        "mlfleet:run_id": "manual=201",
        "mlfleet:map_index": "2",
        "mlfleet:request_hash": "0123456789abcdef",
        "mlfleet:detached": "true",
        "mlfleet:deadline": "2026-01-01T00:00:00+00:00",
    }
    description = (
        r"my text mlfleet1c4960af1feb6fee0000001 "
        r'{"owner":{"deployment":"prod","dag_id":"nightly","task_id":"test.train",'
        r'"run_id":"manual\u00201","map_index":2},"request_hash":"0123456789abcdef","detached":true,'
        r'"deadline":"2026-01-01T00:00:00Z"}'
    )
    assert OwnerTags.from_tags(tags) == MARK
    assert Description.parse(description) == Description("my text", token(OWNER, 1), MARK)


def test_an_identity_and_the_names_that_derive_from_it_stay_the_same(airflow):
    airflow.identity_variables = {
        f"mlfleet.installation.{end}": "" for end in ("0123456789ab", "none", "cluster.lab.none")
    }
    here, owner = run_sync(installation.current()), OWNER.but(installation="0123456789ab")
    assert (here.id, here.owns_unmarked, "cluster.lab.none" in here.inherited) == (owner.installation, True, True)
    assert OwnerTags(owner=owner).to_tags()["mlfleet:installation"] == here.id
    derived = owner.key, owner.run_key, Fleet("prod", "ci", here.id).id, stamp_of("prod", here.id)
    assert derived == ("8cae31ac8c235051", "197b8c99", "1e8b3ddc48c93691", "0123456789ab-4120bf")


def test_the_names_by_which_running_work_is_found_stay_the_same():
    fleet = Fleet("prod", "https://ci.example.com/")
    assert job_name("digits", OWNER, 1) == "digits-c4960af1feb6fee0-1"
    assert fleet.tags("gpu", "gpu-1")["mlfleet:fleet"] == "d5013f1daf8c3cf4"
    assert fleet.signature("agent", "gpu", "gpu-1") == "[mlfleet agent gpu d5335223a637b4d9]"
