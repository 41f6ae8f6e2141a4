"""Two Airflows with the same settings, and work from before there were identities."""

import pytest

from mlfleet.core.airflow import installation, variables
from mlfleet.core.errors import TryAgain
from mlfleet.core.reconcile import tries
from mlfleet.sandbox.processes import wait_until
from tests.janitor.yard import BUCKET, outcomes

EVERYTHING = ("dsort_job", "ticket", "ticket", "training_job", "training_job")


def abandon(yard):
    """Leave a job on a ticket, a job with a ticket of its own and a dSort job, all of one scheduled run."""
    yard.open_pool(8)
    yard.abandon_training(ticket=yard.acquire())
    yard.abandon_training(task_id="alone", ticket_pool=BUCKET)
    yard.abandon_reshard()


def live(yard):
    return yard.sagemaker.states().count("InProgress"), yard.cluster.states().count("running"), len(yard.held())


def all_are(outcome):
    return [(kind, outcome) for kind in EVERYTHING]


@pytest.mark.long
def test_two_unnamed_airflows_run_one_run_id_and_each_sweeps_only_its_own(yard, monkeypatch):
    monkeypatch.delenv("AIRFLOW__MLFLEET__DEPLOYMENT")
    abandon(yard)
    with yard.another_airflow():
        abandon(yard)
        assert live(yard) == (4, 2, 4)
        assert outcomes(yard.sweep()) == sorted(all_are("ended") + all_are("not_ours"))
    assert (live(yard), yard.sagemaker.states()[:2]) == ((2, 1, 2), ["InProgress"] * 2)
    assert (outcomes(yard.sweep()), live(yard)) == (all_are("ended"), (0, 0, 0))


@pytest.mark.parametrize("past", ["no identity", "another name"])
def test_work_that_its_tags_do_not_prove_ours_is_swept_by_the_airflow_whose_task_names_it(yard, monkeypatch, past):
    with monkeypatch.context() as then:
        if past == "no identity":
            then.setattr(tries, "_new_owner", lambda context, *_: tries.task_of(context))
        else:
            then.setenv("AIRFLOW__MLFLEET__DEPLOYMENT", "before")
        abandon(yard)
    copied = dict(yard.airflow.identity_variables)
    with yard.another_airflow() as staging:
        staging.identity_variables |= copied
        assert (outcomes(yard.sweep()), live(yard)) == (all_are("not_ours"), (2, 1, 2))
        if past == "no identity":  # Its own failed run of the same id is no evidence.
            yard.abandon_training(task_id="alone")
            assert outcomes(yard.sweep()) == sorted([*all_are("not_ours"), ("training_job", "ended")])
    assert (outcomes(yard.sweep()), live(yard)) == (all_are("ended"), (0, 0, 0))


@pytest.mark.parametrize("identity", [True, False])
def test_a_rebuilt_airflow_takes_its_work_back_by_a_variable(yard, monkeypatch, identity):
    with monkeypatch.context() as then:
        if not identity:
            then.setattr(tries, "_new_owner", lambda context, *_: tries.task_of(context))
        abandon(yard)
    (key,) = yard.airflow.identity_variables if identity else [installation.UNMARKED_KEY]
    with yard.another_airflow() as rebuilt:
        assert outcomes(yard.sweep()) == all_are("not_ours")
        rebuilt.identity_variables[key] = "any value"
        assert (outcomes(yard.sweep()), live(yard)) == (all_are("ended"), (0, 0, 0))


def test_nothing_is_started_or_ended_while_the_identity_cannot_be_read(yard, monkeypatch):
    async def refuse(prefix):
        raise TryAgain("Airflow is not answering")

    yard.plant("orphan")
    with monkeypatch.context() as outage:
        outage.setattr(variables, "keys", refuse)
        train, sweep = yard.airflow.task(yard.trainer()).start(), yard.sweeper().start()
        for task in (train, sweep):
            wait_until(lambda task=task: "identity cannot be read" in task.xcom.get("status", ""), "the reason")
        hasty = yard.airflow.task(yard.trainer(timeout=0.1)).start().wait("failed")
        assert "identity cannot be read" in str(hasty.error)
        assert (train.state, sweep.state, yard.sagemaker.states()) == ("running", "running", ["InProgress"])
    sweep.wait("success")
    wait_until(lambda: yard.sagemaker.states() == ["Stopped", "InProgress"], "the job to start")
