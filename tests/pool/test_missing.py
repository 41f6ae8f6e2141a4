"""A pool that does not exist is refused, with no word of work that may be running."""

import pytest
from airflow.sdk.exceptions import AirflowFailException

from mlfleet.pool import CheckPoolOperator
from tests.janitor.conftest import yard  # noqa: F401
from tests.janitor.yard import BUCKET, TYPE


def checker(**options):
    return lambda: CheckPoolOperator(**{"task_id": "pool", "bucket": BUCKET, "instance_type": TYPE} | options)


def test_a_check_passes_only_what_a_ticket_could_get(yard):  # noqa: F811
    assert yard.airflow.task(checker(instances=4)).run() == {"pool": f"{TYPE}-training", "limit": 4, "in_use": 0}
    with pytest.raises(AirflowFailException, match="5 is over the limit"):
        yard.airflow.task(checker(instances=5)).run()


def test_each_task_that_needs_one_says_only_that_it_is_missing(yard, caplog):  # noqa: F811
    other = {"job_type": "inference"}
    for make in (checker(**other), yard.acquirer(**other), yard.trainer(ticket_pool={"bucket": BUCKET} | other)):
        with pytest.raises(AirflowFailException, match=f"There is no pool {TYPE}-inference"):
            yard.airflow.task(make).run()
    assert ("may still be running" in caplog.text, yard.sagemaker.states()) == (False, [])
