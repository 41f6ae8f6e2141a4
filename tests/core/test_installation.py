"""An Airflow's identity: made once, kept in its database, and waited for."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mlfleet.core.airflow import installation
from mlfleet.core.airflow.installation import PREFIX, next_key
from mlfleet.core.clients.shared import run_sync
from mlfleet.core.identity import Installation, Owner, OwnerTags, Whose
from mlfleet.sandbox.simulator import Simulator

A, B = "a" * 12, "b" * 12


def asker(keys, fresh):
    """Do as a task does, and pause between each two calls to Airflow."""
    while True:
        listed = set(keys)
        yield
        if found := installation._parse(listed).ids:
            for key in listed - {PREFIX + each for each in found}:
                keys.discard(key)
                yield
            return found
        keys.add(next_key(listed, fresh))
        yield


@settings(max_examples=150)
@given(st.lists(st.tuples(st.integers(0, 3), st.integers(1, 6)), max_size=30))
def test_tasks_that_first_ask_at_once_agree_however_their_calls_interleave(turns):
    keys, answers = set(), []
    askers = {number: asker(keys, f"{number:012x}") for number in range(4)}
    for number, calls in [*turns, *((number, 100) for number in range(4))]:
        try:
            for _ in range(calls if number in askers else 0):
                next(askers[number])
        except StopIteration as stop:
            answers.append(stop.value)
            del askers[number]
    ((identity,),) = set(answers)
    assert (len(answers), keys) == (4, {PREFIX + identity})


def test_it_is_made_once_and_copied_settings_do_not_copy_it(monkeypatch):
    with Simulator(identity=None) as production:
        first = run_sync(installation.current())
        assert run_sync(installation.current()) == first
    for key, value in production.identity_variables.items():
        monkeypatch.setenv(f"AIRFLOW_VAR_{key.upper()}", value)
    with Simulator(identity=None):
        second = run_sync(installation.current())
    assert list(production.identity_variables) == [PREFIX + first.id]
    assert (len(second.ids), second.id == first.id) == (1, False)


@pytest.mark.parametrize(
    ("deployment", "identity", "owns_unmarked", "whose"),
    [
        ("prod", A, False, Whose.OURS),
        ("prod", B, False, Whose.FOREIGN),
        ("prod", B, True, Whose.FOREIGN),
        ("prod", "", False, Whose.UNPROVEN),
        ("prod", "", True, Whose.OURS),
        ("other", A, False, Whose.UNPROVEN),
        ("other", "", True, Whose.FOREIGN),
    ],
)
def test_whose_work_is(deployment, identity, owns_unmarked, whose):
    owner = Owner(deployment=deployment, installation=identity, dag_id="d", task_id="t", run_id="r")
    assert OwnerTags.from_tags(OwnerTags(owner=owner).to_tags()).owner == owner
    assert Installation(deployment="prod", ids=(A,), owns_unmarked=owns_unmarked).whose(owner) is whose
