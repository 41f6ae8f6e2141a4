"""What counts as a secret, and that a task neither shows nor stores one."""

import json
import logging
from xml.etree import ElementTree

import pytest
from airflow.sdk import DAG, NEVER_EXPIRE
from airflow.sdk._shared.secrets_masker import reset_secrets_masker
from airflow.sdk.execution_time.task_runner import _serialize_rendered_fields

from mlfleet.core import sealing, secrets
from mlfleet.core.errors import Unavailable, WorkFailed
from mlfleet.core.reconcile.goal import Goal, task_log
from mlfleet.core.reconcile.operator import ReconcileOperator
from mlfleet.core.reconcile.steps import Done, Fail, Wait

VALUE = "s3cr3t-v4lue"
HUGGING_FACE = "hf_" + "a1B2" * 8


@pytest.mark.parametrize(
    "document",
    [
        {"HF_TOKEN": VALUE},
        {"WANDB_KEY": f" {VALUE}\n"},
        {"api_key": json.dumps(VALUE)},
        {"tracker": json.dumps({"login": {"password": VALUE}})},
        {"INDEX": f"https://me:{VALUE}@example.com/simple"},
        {"data": f"https://example.com/a?x=1&access_token={VALUE}&y=2"},
        {"export": f"ALL,HF_TOKEN={VALUE},A=b"},
        {"command": f"train --epochs 3 --api-key '{VALUE}' --fast"},
        [{"arguments": [f"--password={VALUE}"]}],
        {"options": f"--env=HF_TOKEN={VALUE}"},
    ],
)
def test_a_secret_is_found_by_its_name_or_its_place(document):
    assert secrets.find(document) == [VALUE]


def test_a_token_is_found_by_its_shape_under_any_name():
    assert secrets.find({"auth": HUGGING_FACE, "header": f"Bearer {VALUE * 2}"}) == [HUGGING_FACE, VALUE * 2]


@pytest.mark.parametrize(
    "document",
    [
        {"pad_token": "<|endoftext|>", "label_key": "accuracy", "tokenizer": "sentencepiece", "max_tokens": 1000000},
        {"Tags": [{"Key": "cost-centre", "Value": "research"}], "KmsKeyId": "alias/training"},
        {"secrets": {"HF_TOKEN": "hugging_face"}},
        {"USE_SECRET": "true", "name": "task-" + "a" * 30},
    ],
)
def test_what_only_resembles_a_secret_is_not_one(document):
    assert secrets.find(document) == []


def test_a_secret_is_hidden_as_programs_print_it():
    value = 'first "line" é\nsecond/line+1'
    printed = [value, json.dumps(value), repr(value), "second/line+1", "second%2Fline%2B1"]
    assert [secrets.hide(text, [value]).strip("'\"") for text in printed] == ["***"] * 5


def test_hiding_in_a_report_never_changes_how_a_case_ended():
    root = ElementTree.fromstring(
        '<testcase status="failure"><failure message="a failure">&#102;ailure</failure></testcase>'
    )
    with secrets.scope({"failure"}):
        shown = ElementTree.tostring(secrets.hide_in_xml(root), encoding="unicode")
    assert shown == '<testcase status="failure"><failure message="a ***">***</failure></testcase>'


def test_what_is_sealed_opens_only_with_its_key_and_for_its_purpose():
    with secrets.scope({VALUE}):
        sealed = sealing.seal({"a": [f"x {VALUE}", "plain", 3]}, sealing.public_key("old"), "run 1")
    assert VALUE not in json.dumps(sealed)
    assert sealed["a"][1:] == ["plain", 3]
    with secrets.scope():
        assert sealing.unseal(sealed, "new,old", "run 1") == {"a": [f"x {VALUE}", "plain", 3]}
        assert secrets.known() == {VALUE}
    for key, purpose in (("new", "run 1"), ("old", "run 2")):
        with pytest.raises(Unavailable, match="cannot be opened"):
            sealing.unseal(sealed, key, purpose)


class Blurting(Goal):
    said: str
    fails: bool
    looks: int = 0

    async def observe(self):
        self.looks += 1
        try:
            raise ValueError(self.said)
        except ValueError:
            task_log.exception("Look %d: %s", self.looks, self.said)

    def decide(self, snapshot, now):
        if self.looks < 3:
            return Wait(f"Waiting {self.looks} for {self.said}")
        return Fail(WorkFailed(f"Lost {self.said}", retryable=False)) if self.fails else Done("Done", None)


class BlurtingOperator(ReconcileOperator):
    template_fields = ("environment",)

    def __init__(self, *, environment, fails=True, **kwargs):
        super().__init__(poll_interval=0.01, **kwargs)
        self.environment, self.fails = environment, fails

    def goal(self, terms, context):
        return Blurting(terms=terms, said=next(iter(self.environment.values())), fails=self.fails)


def test_a_tasks_secret_is_in_none_of_its_log_status_and_error_and_garbles_no_other_task(airflow, deferrable, caplog):
    def run(name):
        task = airflow.task(lambda: BlurtingOperator(task_id="a", environment={name: VALUE}, deferrable=deferrable))
        caplog.clear()
        with caplog.at_level(logging.INFO):
            task.start().wait("failed")
        return f"{caplog.text} {task.xcom} {task.store} {task.error}"

    shown = run("WANDB_KEY")
    assert VALUE not in shown
    assert all(text in shown for text in ("Look 3: ***", "ValueError: ***", "Waiting 2 for ***", "Lost ***"))
    assert f"Look 3: {VALUE}" in run("MODEL")


def test_rendered_fields_are_stored_without_their_secrets(airflow):
    with DAG("dag"):
        given = {"WANDB_KEY": "{{ 's3cr3t' }}-v4lue", "INDEX": f"https://me:{VALUE}2@host", "MODEL": "resnet-50"}
        task = BlurtingOperator(task_id="a", environment=given)
    try:
        task.render_template_fields({})
        stored = _serialize_rendered_fields(task)["environment"]
    finally:
        reset_secrets_masker()
    assert VALUE not in json.dumps(stored)
    assert (stored["MODEL"], task.environment["WANDB_KEY"]) == ("resnet-50", VALUE)


@pytest.mark.parametrize("fails", [False, True])
def test_a_tasks_state_may_expire_only_once_it_has_nothing_under_way(airflow, monkeypatch, fails):
    task = airflow.task(lambda: BlurtingOperator(task_id="a", environment={"A": "b"}, fails=fails))
    under_way = []

    async def observe(goal):
        goal.looks += 1
        under_way.append(task.retentions["mlfleet"])

    monkeypatch.setattr(Blurting, "observe", observe)
    task.start().wait("failed" if fails else "success")
    assert (set(under_way), task.retentions["mlfleet"]) == ({NEVER_EXPIRE}, None)
