import pytest

from mlfleet.core.clients.shared import run_sync
from mlfleet.core.errors import TryAgain, WrongRequest
from mlfleet.core.jobs.lease import LeaseLost
from mlfleet.pool import TicketSensor, job_tickets
from tests.pool.scene import CPU, GPU, POOL


def renew(ticket):
    return run_sync(job_tickets.renew(ticket))


def test_no_job_starts_on_a_released_or_lapsed_ticket(scene):
    released, lapsed = scene.acquire(), scene.acquire(lease=60)
    scene.release(released)
    scene.let_pass(seconds=62)
    scene.sweep()
    for ticket in (released, lapsed):
        with pytest.raises(LeaseLost, match="Clear the task that acquired it"):
            scene.record_job(ticket)
        with pytest.raises(LeaseLost):
            renew(ticket)
    assert scene.keys(POOL + lapsed["name"]) == ["#1-runtimeError.json"]


def test_a_renewal_keeps_a_ticket(scene):
    ticket = scene.acquire(lease=600)
    for _ in range(2):
        scene.let_pass(seconds=400)
        assert renew(ticket) == 200
        assert scene.sweep() == []


@pytest.mark.parametrize(
    ("job", "freed"), [(True, False), (TryAgain("away"), False), (KeyError(), False), (False, True), (None, True)]
)
def test_an_expired_lease_frees_only_what_no_live_job_carries(scene, jobs, job, freed):
    ticket = scene.acquire(4)
    scene.record_job(ticket)
    jobs.live["job"] = job
    scene.let_pass(hours=1)
    assert scene.sweep() == [f"free {ticket['name']}"] * freed
    assert (bool(scene.held()), jobs.stopped) == (not freed, [])


def test_a_ticket_carries_one_job_at_a_time_and_no_more_than_it_grants(scene, jobs):
    ticket = scene.acquire(2)
    with pytest.raises(WrongRequest, match="grants 2 instances and the job needs 3"):
        scene.record_job(ticket, instances=3)
    assert scene.record_job(ticket, "first") is scene.record_job(ticket, "first") is None
    for state in (None, True):
        jobs.live["first"] = state
        assert "Waiting for job first" in scene.record_job(ticket, "second")
    jobs.live["first"] = False
    assert scene.record_job(ticket, "second") is None


def test_an_exchange_queues_in_the_other_pool_and_the_first_ticket_still_leads_to_it(scene, airflow, jobs):
    scene.set_limit(2, CPU)
    blocker, ticket = scene.acquire(2, instance_type=CPU), scene.acquire(2)
    scene.record_job(ticket, "gpu")
    jobs.live["gpu"] = False
    assert scene.record_job(ticket, "cpu", CPU).startswith(f"Place 1 in the queue of {CPU}-training")
    assert (scene.held(), renew(ticket)) == ({}, 600)
    sensor = airflow.task(lambda: TicketSensor(task_id="s", ticket=ticket, poke_interval=0.1, deferrable=True))
    scene.waiting(sensor.start())
    scene.release(blocker)
    scene.sweep()
    assert scene.record_job(ticket, "cpu", CPU) is None
    assert (list(scene.held(CPU).values()), scene.queued()) == ([2], [])
    assert scene.update(ticket, "running")["status"] == "running"
    jobs.live["cpu"] = False
    assert scene.record_job(ticket, "again", GPU) is None
    assert (list(scene.held().values()), scene.held(CPU)) == ([2], {})
    jobs.live["again"] = False
    assert scene.release(ticket)["status"] == sensor.wait("success").result["status"] == "completed"
    assert (scene.held(), scene.keys("mlfleet/queue/")) == ({}, [])


def test_a_release_takes_a_waiting_successor_out_of_its_queue(scene):
    scene.set_limit(1, CPU)
    blocker, ticket = scene.acquire(instance_type=CPU), scene.acquire()
    assert scene.record_job(ticket, "cpu", CPU)
    scene.release(ticket)
    scene.release(blocker)
    with pytest.raises(LeaseLost):
        scene.record_job(ticket, "cpu", CPU)
    assert (scene.held(), scene.held(CPU), scene.queued()) == ({}, {}, [])


def test_an_exchange_that_cannot_succeed_keeps_the_ticket(scene):
    ticket = scene.acquire(2)
    with pytest.raises(WrongRequest, match="no pool"):
        scene.record_job(ticket, instance_type=CPU)
    scene.set_limit(1, CPU)
    with pytest.raises(WrongRequest, match="over the limit"):
        scene.record_job(ticket, instance_type=CPU)
    assert scene.held() == {ticket["name"]: 2}
