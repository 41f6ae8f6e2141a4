"""A job on a ticket of the real pool, and a ticket's view of a job."""

from types import SimpleNamespace

import pytest
from airflow.sdk import DAG
from airflow.sdk.exceptions import AirflowFailException

from mlfleet.core.aws.account import Aws
from mlfleet.core.clients.shared import run_sync
from mlfleet.core.errors import TryAgain, WrongRequest
from mlfleet.core.jobs import lease
from mlfleet.core.jobs.lease import LeaseLost
from mlfleet.core.registry.systems import job_kind
from mlfleet.pool import AcquireTicketOperator, ReleaseTicketOperator, SetPoolLimitOperator, job_tickets
from mlfleet.sagemaker import TrainingJobOperator, inventory
from mlfleet.sandbox.faults import Fault
from mlfleet.sandbox.processes import wait_until
from mlfleet.sandbox.sagemaker import Phase
from tests.sagemaker.samples import CREATE, DESCRIBE, STOP, config, details, shows, writes


@pytest.fixture
def deferrable():
    return True


@pytest.fixture
def acquire(aws, sagemaker, airflow):
    """Make a pool of two instances, and return a ticket for some of them."""
    aws.client("s3").create_bucket(Bucket="pool")

    def acquire(instance_type="ml.m5.large", instances=2):
        pool = {"bucket": "pool", "instance_type": instance_type}
        airflow.task(lambda: SetPoolLimitOperator(task_id="limit", limit=2, **pool)).run()
        return airflow.task(lambda: AcquireTicketOperator(task_id="acquire", instances=instances, **pool)).run()

    return acquire


def release(airflow, ticket):
    airflow.task(lambda: ReleaseTicketOperator(task_id="release", ticket=ticket, poll_interval=0.05)).run()


def test_no_job_starts_on_a_released_ticket(sagemaker, airflow, make, acquire):
    release(airflow, ticket := acquire())
    task = airflow.task(make(ticket=ticket, retries=1)).start().wait("failed")
    assert details(task)["cause"] == "ticket"
    assert sagemaker.faults.count(CREATE) == 0


def test_no_job_starts_on_a_ticket_that_is_too_small(sagemaker, airflow, make, acquire):
    with pytest.raises(AirflowFailException, match="grants 1"):
        airflow.task(make(ticket=acquire(instances=1))).run()
    assert sagemaker.faults.count(CREATE) == 0


def rendered(declare):
    """Declare a task in a DAG, and return the operator that Airflow would run for it."""
    with DAG("dag", render_template_as_native_obj=True):
        task = declare({"task_id": "train", "config": config(), "poll_interval": 0.05, "print_log": False})
    context = {"dag": task.dag, "dag_run": SimpleNamespace(conf={}), "task": task, "ti": SimpleNamespace(map_index=0)}
    task.render_template_fields(context)
    return context["task"]


@pytest.mark.parametrize(
    "declare",
    [
        lambda common: TrainingJobOperator(ticket="{{ None }}", **common),
        lambda common: TrainingJobOperator.partial(ticket="{{ None }}", **common).expand(region_name=[None]),
        lambda common: TrainingJobOperator.partial(**common).expand(ticket=[None]),
        lambda common: TrainingJobOperator.partial(**common).expand_kwargs([{"ticket": None}]),
    ],
)
def test_a_ticket_that_turns_out_to_be_none_is_not_taken_for_no_ticket(sagemaker, airflow, declare):
    sagemaker.script = [Phase("Completed")]
    with pytest.raises(AirflowFailException, match="not a ticket"):
        airflow.task(lambda: rendered(declare)).run()
    assert sagemaker.jobs == {}


@pytest.mark.parametrize(
    "declare",
    [
        lambda common: TrainingJobOperator(ticket=None, **common),
        lambda common: TrainingJobOperator.partial(ticket=None, **common).expand(region_name=[None]),
        lambda common: TrainingJobOperator.partial(**common).expand(region_name=[None]),
    ],
)
def test_a_task_that_is_written_without_a_ticket_needs_none(sagemaker, airflow, declare):
    sagemaker.script = [Phase("Completed")]
    assert airflow.task(lambda: rendered(declare)).run()["status"] == "Completed"


def test_a_fallback_waits_its_turn_in_the_other_types_pool(sagemaker, airflow, make, acquire):
    sagemaker.no_capacity.add("ml.m5.large")
    sagemaker.script = [Phase("Completed")]
    in_the_way = acquire("ml.c5.xlarge")
    task = airflow.task(make(ticket=acquire(), fallback_instance_types=["ml.c5.xlarge"])).start()
    shows(task, "ml.c5.xlarge")
    reads = sagemaker.faults.count(DESCRIBE)
    wait_until(lambda: sagemaker.faults.count(DESCRIBE) > reads + 6, "a few more looks")
    assert sagemaker.states() == ["Failed"]
    release(airflow, in_the_way)
    assert task.wait("success").result["instance_type"] == "ml.c5.xlarge"


def test_a_job_adopted_under_a_new_ticket_is_recorded_on_it(sagemaker, airflow, running, make, acquire):
    task, _ = running()
    shows(task.clear(make(ticket=(ticket := acquire()))), "Training")
    task.crash()
    release(airflow, ticket)
    assert sagemaker.states() == ["Stopped"]


@pytest.mark.parametrize("error", [TryAgain("the pool is away"), ValueError("an unreadable reply")])
def test_a_failed_renewal_stops_nothing_but_a_lost_ticket_stops_the_job(
    sagemaker, running, acquire, monkeypatch, error
):
    answers, asked = [error], []

    async def renew(_):
        asked.append(True)
        raise answers[0]

    monkeypatch.setattr(lease, "_RENEW_AGAIN_SECONDS", 0.01)
    monkeypatch.setattr(job_tickets, "renew", renew)
    task, _ = running(ticket=acquire(), retries=1)
    wait_until(lambda: len(asked) > 10, "several renewals")
    assert writes(sagemaker) == [CREATE]
    answers[0] = LeaseLost("It was cancelled")
    assert details(task.wait("failed"))["cause"] == "ticket"
    assert sagemaker.states() == ["Stopped"]


def test_a_reference_follows_its_job_to_the_end(sagemaker):
    sagemaker.stop_script = [Phase("Stopping")]

    async def follow():
        jobs = job_kind(job := await inventory.reference(Aws(), "job"))
        await jobs.stop(job)
        seen = [await jobs.is_live(job)]
        sagemaker.add_job("job")
        await jobs.stop(job)
        seen.append(await jobs.is_live(job))
        sagemaker.move("job", "Stopped")
        return job.place, [*seen, await jobs.is_live(job)]

    place, seen = run_sync(follow())
    assert place == {"conn_id": "aws_default", "region_name": "us-east-1", "account": "123456789012"}
    assert seen == [None, True, False]


@pytest.mark.parametrize("namesake", [False, True])
@pytest.mark.parametrize("account", ["999999999999", None])
def test_a_reference_is_not_answered_from_another_account(sagemaker, namesake, account):
    if namesake:
        sagemaker.add_job("job")
    place = {"conn_id": "aws_default", "region_name": "us-east-1", "account": account}
    for ask in (inventory.TRAINING_JOBS.is_live, inventory.TRAINING_JOBS.stop):
        with pytest.raises(WrongRequest, match="account"):
            run_sync(ask(lease.JobRef(system="sagemaker", name="job", place=place)))
    assert sagemaker.faults.count(STOP) == 0


def test_an_absence_is_not_believed_while_the_account_cannot_be_checked(sagemaker):
    job = run_sync(inventory.reference(Aws(), "job"))
    sagemaker.faults.inject(Fault.ERROR, "sts.GetCallerIdentity")
    with pytest.raises(TryAgain):
        run_sync(inventory.TRAINING_JOBS.is_live(job))


def test_a_job_that_ran_on_after_its_ticket_was_lost_fails_even_if_it_completes(
    sagemaker, running, acquire, monkeypatch
):
    async def renew(_):
        raise LeaseLost("It has lapsed")

    sagemaker.stop_script = [Phase("Stopping")]
    task, name = running(ticket=acquire(), retries=1)
    monkeypatch.setattr(job_tickets, "renew", renew)
    task.restart_triggerer()
    shows(task, "Stopping")
    sagemaker.move(name, "Completed")
    assert "ticket was lost while" in str(task.wait("failed").error)
    assert details(task)["cause"] == "ticket"
