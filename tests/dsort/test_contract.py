"""Each row of the contract, over HTTP, on a worker and deferred."""

import json
import math
from datetime import timedelta

import pytest
from airflow.sdk.exceptions import AirflowFailException

from mlfleet.core.clients.shared import run_sync
from mlfleet.core.errors import TimedOut, WorkFailed
from mlfleet.dsort.inventory import DSORT_JOBS
from mlfleet.dsort.reshard import ReshardGoal
from mlfleet.dsort.system import Cluster
from mlfleet.sandbox.dsort import DsortStandIn
from mlfleet.sandbox.faults import Fault, Rule
from mlfleet.sandbox.processes import wait_until
from mlfleet.sandbox.server import Response
from tests.dsort.shards import SPEC, call, members, only_job, seed, start, written

OTHER_SPEC = SPEC | {"output_format": "other-{0..1}.tar"}
deferred_only = pytest.mark.parametrize("deferrable", [True])
worker_only = pytest.mark.parametrize("deferrable", [False])


def writes(cluster):
    return [each.operation for each in cluster.faults.calls if each.method != "GET"]


def test_a_job_reshards_and_reports_what_it_did(cluster, airflow, make):
    result = airflow.task(make()).run()
    assert result == {
        "job_id": only_job(cluster).id,
        "input_shards": 4,
        "output_shards": 3,
        "records": 48,
        "output_bucket": "ais://out/",
        "output_uri": "ais://out/",
        "output_format": "part-{00..02}.tar",
        "warnings": [],
    }
    found = [member for shard in written(cluster).values() for member in shard]
    assert sorted(found) == sorted(member for shard in range(4) for member in members(shard))


@worker_only
def test_a_cluster_that_cannot_choose_its_sorter_says_what_to_write(cluster, airflow, make):
    with pytest.raises(AirflowFailException, match="give dsorter_type"):
        airflow.task(make(spec=SPEC | {"Config": {"dsorter_mem_threshold": "8GB"}})).run()


@worker_only
def test_a_remote_cluster_may_be_named_by_its_alias(cluster, airflow, make):
    cluster.remotes["remote"] = "RHnv5ngL_k"
    assert airflow.task(make(spec=SPEC | {"input_bck": "ais://@remote/in"})).run()["input_shards"] == 4


class TestNothingStartsTwice:
    @pytest.mark.parametrize("fault", list(Fault))
    def test_a_fault_on_the_start(self, cluster, airflow, make, short_settle, fault):
        cluster.faults.inject(fault, "Start")
        assert airflow.task(make()).run()["job_id"] == only_job(cluster).id

    @pytest.mark.parametrize(
        ("fault", "status"), [(Fault.LOSE_REPLY, 0), (Fault.ERROR, 503), (Fault.ERROR_AFTER, 503), (Fault.THROTTLE, 0)]
    )
    def test_a_lost_reply_or_a_refusal_is_not_waited_out(self, cluster, airflow, make, monkeypatch, fault, status):
        monkeypatch.setattr(ReshardGoal, "settle_time", timedelta(hours=1))
        cluster.faults.inject(fault, "Start", status=status)
        assert airflow.task(make()).run()["job_id"] == only_job(cluster).id

    def test_a_lost_reply_for_a_job_that_shows_late(self, cluster, airflow, make, monkeypatch):
        monkeypatch.setattr(ReshardGoal, "settle_time", timedelta(hours=1))
        cluster.faults.visibility_lag = math.inf
        cluster.faults.inject(Fault.LOSE_REPLY, "Start")
        task = airflow.task(make()).start()
        wait_until(lambda: cluster.faults.count("List") > 5, "several searches")
        cluster.faults.visibility_lag = 0
        task.wait("success")
        assert writes(cluster) == ["Start"]

    def test_an_empty_list_is_not_believed_while_the_targets_are_away(self, cluster, airflow, make, short_settle):
        cluster.faults.add(Rule("Start", Fault.LOSE_REPLY, after=lambda _: cluster.down.update(cluster.targets)))
        task = airflow.task(make()).start()
        wait_until(lambda: cluster.faults.count("Get") > 0, "the list to be doubted")
        cluster.down.clear()
        task.wait("success")
        assert writes(cluster) == ["Start"]

    def test_only_failed_work_starts_again_and_under_a_new_token(self, cluster, running):
        task = running(retries=2)
        cluster.abort(only_job(cluster).id, "disk failure")
        task.wait("up_for_retry")
        cluster.hold = False
        assert task.run() == task.run()
        assert cluster.states() == ["aborted", "archived"]
        assert len({job.spec.description.split()[0] for job in cluster.jobs.values()}) == 2

    def test_a_job_that_failed_the_count_checks_starts_again(self, cluster, airflow, make):
        spec = SPEC | {"input_format": {"template": "shard-{0..4}.tar"}, "Config": {"missing_shards": "ignore"}}
        task = airflow.task(make(spec=spec, retries=1)).start().wait("up_for_retry")
        assert "read 4 of 5 input shards" in str(task.error)
        cluster.store.put("ais://in/shard-4.tar", cluster.store.get("ais://in/shard-0.tar"))
        assert task.run()["input_shards"] == 5

    def test_an_adopted_job_reports_where_it_really_wrote(self, cluster, running, make):
        task = running(retries=1, output_to="ais://out/try-1")
        task.crash()
        task.make, cluster.hold = make(retries=1, output_to="ais://out/try-2"), False
        assert task.run()["output_uri"] == "ais://out/try-1/"
        assert cluster.states() == ["archived"]


class TestDuplicates:
    @pytest.fixture
    def doubled(self, cluster, airflow, make, short_settle):
        """A task whose first job stayed out of sight for so long that it started a second."""

        def run(meanwhile=lambda: None, **options):
            def reveal(_):
                meanwhile()
                cluster.faults.visibility_lag = 0

            cluster.faults.visibility_lag = math.inf
            cluster.faults.inject(Fault.LOSE_REPLY, "Start")
            cluster.faults.add(Rule("Start", after=reveal))
            return airflow.task(make(**options)).start()

        return run

    def test_the_earliest_is_kept_and_the_rest_aborted(self, cluster, doubled):
        cluster.hold = True
        task = doubled()
        wait_until(lambda: cluster.states() == ["running", "aborted"], "the duplicate's abort")
        cluster.hold = False
        assert task.wait("success").result["job_id"] == next(iter(cluster.jobs))

    def test_output_that_two_jobs_wrote_is_no_success_and_a_retry_mends_it(self, cluster, doubled):
        task = doubled(lambda: wait_until(lambda: "running" not in cluster.states(), "both to end"), retries=1)
        assert "may be mixed" in str(task.wait("up_for_retry").error)
        assert task.run()["job_id"] == list(cluster.jobs)[2]

    @worker_only
    def test_a_late_job_of_the_request_before_a_clear_is_not_the_one_kept(self, cluster, airflow, make, short_settle):
        cluster.hold, cluster.faults.visibility_lag = True, math.inf
        task = airflow.task(make())
        cluster.faults.add(Rule("Start", after=lambda _: task.crash()))
        cluster.faults.add(Rule("Start", after=lambda _: setattr(cluster.faults, "visibility_lag", 0)))
        task.start().wait("crashed").clear(make(spec=OTHER_SPEC))
        wait_until(lambda: cluster.states() == ["aborted", "running"], "the old job's abort")
        cluster.hold = False
        task.wait("success")
        assert list(written(cluster)) == ["other-0.tar", "other-1.tar"]

    def test_a_twin_started_between_the_search_and_the_start_is_noticed(self, cluster, airflow, make):
        cluster.hold = True
        cluster.faults.add(Rule("Start", before=lambda sent: start(cluster, **json.loads(sent.body))))
        airflow.task(make()).start()
        wait_until(lambda: cluster.states() == ["running", "aborted"], "the duplicate's abort")


class TestClear:
    def test_the_same_request_is_adopted_whatever_its_description(self, cluster, running, make):
        task = running().clear(make(spec=SPEC | {"description": "second try"}))
        wait_until(lambda: " is " in task.xcom.get("status", ""), "the adoption")
        cluster.hold = False
        task.wait("success")
        assert writes(cluster) == ["Start"]

    def test_a_changed_request_stops_the_old_job_first(self, cluster, running, make):
        task = running().clear(make(spec=OTHER_SPEC))
        wait_until(lambda: len(cluster.jobs) == 2, "the new job")
        cluster.hold = False
        task.wait("success")
        assert writes(cluster) == ["Start", "Abort", "Start"]
        assert list(written(cluster)) == ["other-0.tar", "other-1.tar"]

    def test_a_job_that_is_to_outlive_the_task_is_marked_so(self, cluster, running, make):
        running().clear(make(wait_for_completion=False)).wait("success")
        assert [job.owner_tags.detached for job in run_sync(DSORT_JOBS.live_jobs(Cluster()))] == [True]

    def test_a_changed_connection_stops_the_job_on_the_old_cluster(self, cluster, connect, running, make):
        with DsortStandIn() as other:
            seed(other)
            connect({"other": other.connections()["aistore_default"]})
            running().clear(make(aistore_conn_id="other")).wait("success")
            assert (cluster.states(), other.states()) == (["aborted"], ["archived"])

    def test_a_request_that_became_wrong_stops_the_old_job(self, cluster, running, make):
        running().clear(make(spec=SPEC | {"output_format": "no-range.tar"})).wait("failed")
        assert cluster.states() == ["aborted"]

    def test_a_success_runs_again(self, cluster, airflow, make):
        task = airflow.task(make())
        task.run()
        assert task.clear().wait("success").result["job_id"] == list(cluster.jobs)[1]

    def test_a_success_from_a_deleted_run_of_the_same_id_is_not_reported(self, cluster, airflow, make):
        results = [airflow.task(make(), run_id="same").run()["job_id"] for _ in range(2)]
        assert results == list(cluster.jobs)


class TestNothingIsLeftRunning:
    @pytest.mark.parametrize("state", ["failed", "success", "skipped"])
    def test_a_mark(self, cluster, running, state):
        running().mark(state)
        assert (cluster.states(), writes(cluster)) == (["aborted"], ["Start", "Abort"])

    def test_a_mark_before_the_id_was_learned(self, cluster, airflow, make, deferrable, monkeypatch):
        monkeypatch.setattr(ReshardGoal, "settle_time", timedelta(hours=1))
        cluster.hold, cluster.faults.visibility_lag = True, math.inf
        cluster.faults.inject(Fault.LOSE_REPLY, "Start")
        task = airflow.task(make()).start()
        wait_until(lambda: "visible" in task.xcom.get("status", ""), "the search")
        task.wait("deferred" if deferrable else "running")

        def show_after_a_fruitless_search(_):
            if task.state == "failed":
                cluster.faults.visibility_lag = 0

        cluster.faults.add(Rule("List", times=math.inf, after=show_after_a_fruitless_search))
        task.mark("failed")
        assert cluster.states() == ["aborted"]

    @pytest.mark.parametrize(
        "limit", [{"timeout": "300"}, {"timeout": None, "execution_timeout": timedelta(minutes=5)}]
    )
    def test_the_deadline(self, cluster, running, pass_deadline, limit):
        task = running(**limit)
        pass_deadline()
        assert isinstance(task.wait("failed").error, TimedOut)
        assert cluster.states() == ["aborted"]

    @worker_only
    def test_the_deadline_while_a_target_is_away_and_no_read_works(self, cluster, running, pass_deadline):
        task = running()
        cluster.down.add(cluster.targets[0])
        wait_until(lambda: any(each.status == 500 for each in cluster.faults.calls), "a failed read")
        # The abort is refused for the missing target as well, and would be repeated for many seconds.
        cluster.faults.add(Rule("Abort", after=lambda _: cluster.down.clear()))
        pass_deadline()
        assert "connection refused" in str(task.wait("failed").error)
        assert cluster.states() == ["aborted"]

    @worker_only
    def test_the_deadline_is_the_cause_even_if_the_abort_loses_its_reply(self, cluster, running, pass_deadline):
        cluster.faults.inject(Fault.LOSE_REPLY, "Abort")
        task = running()
        pass_deadline()
        assert isinstance(task.wait("failed").error, TimedOut)

    def test_a_job_that_finishes_as_it_is_aborted_is_a_success(self, cluster, running, pass_deadline):
        def finish(_):
            cluster.hold = False
            wait_until(lambda: cluster.states() == ["archived"], "the job to finish")

        cluster.faults.add(Rule("Abort", before=finish))
        task = running()
        pass_deadline()
        task.wait("success")
        assert writes(cluster) == ["Start", "Abort"]


class TestHandover:
    @deferred_only
    @pytest.mark.parametrize("event", ["restart_triggerer", "take_over"])
    def test_a_triggerer_stops_nothing(self, cluster, running, event):
        task = running()
        getattr(task, event)()
        cluster.hold = False
        task.wait("success")
        assert writes(cluster) == ["Start"]

    @deferred_only
    def test_the_deadline_stays(self, cluster, running, pass_deadline):
        task = running()
        deadline = json.loads(task.store["mlfleet"])["terms"]["deadline"]
        task.take_over()
        pass_deadline()
        assert isinstance(task.wait("failed").error, TimedOut)
        assert json.loads(task.store["mlfleet"])["terms"]["deadline"] == deadline
        assert cluster.states() == ["aborted"]

    @worker_only
    def test_an_evicted_worker_leaves_the_job_for_the_retry(self, cluster, running):
        task = running(retries=1)
        task.shut_down_worker()
        task.wait("up_for_retry")
        cluster.hold = False
        task.run()
        assert writes(cluster) == ["Start"]


@worker_only
class TestTheJanitorCanFindIt:
    def test_after_everything_died(self, cluster, running):
        task = running(spec=SPEC | {"description": 'Größe "x" mlfleet1 {}'})
        task.crash()
        start(cluster, description="someone else's, about mlfleet1")
        (job,) = run_sync(DSORT_JOBS.live_jobs(Cluster()))
        assert job.ref.name == next(iter(cluster.jobs))
        owner = job.owner_tags.owner
        assert (owner.deployment, owner.task_id, owner.run_id) == ("tests", "reshard", task.ti.run_id)
        assert job.owner_tags.deadline
        assert not job.owner_tags.detached

    def test_a_job_that_is_not_waited_for_is_marked_so(self, cluster, airflow, make):
        cluster.hold = True
        result = airflow.task(make(wait_for_completion="False")).run()
        (job,) = run_sync(DSORT_JOBS.live_jobs(Cluster()))
        assert (job.key, job.owner_tags.detached) == (result["job_id"], True)


class TestOutages:
    @pytest.mark.parametrize("fault", [Fault.THROTTLE, Fault.ERROR, Fault.DROP])
    @pytest.mark.parametrize("operation", ["List", "Get"])
    @deferred_only
    def test_a_failed_read_is_tried_again(self, cluster, airflow, make, fault, operation):
        cluster.faults.inject(fault, operation)
        airflow.task(make()).run()
        assert writes(cluster) == ["Start"]

    @deferred_only
    def test_a_starting_cluster_is_waited_for(self, cluster, airflow, make):
        cluster.starting = True
        task = airflow.task(make()).start().wait("deferred")
        cluster.starting = False
        task.wait("success")
        assert writes(cluster) == ["Start"]

    @deferred_only
    def test_a_gateways_404_is_not_a_lost_job(self, cluster, running, short_settle, monkeypatch):
        task = running()
        monkeypatch.setattr(cluster, "broken", lambda request, status: Response(404, b"<h1>no backend</h1>"))
        cluster.faults.inject(Fault.ERROR, "Get", times=2)
        wait_until(lambda: sum(each.status == 404 for each in cluster.faults.calls) == 2, "two 404s")
        cluster.hold = False
        task.wait("success")


class TestNeverAFalseSuccess:
    def test_aborted_by_someone_else(self, cluster, running):
        task = running()
        call(cluster, "DELETE", "/abort", params={"uuid": only_job(cluster).id})
        assert isinstance(task.wait("failed").error, WorkFailed)
        assert f"dSort job {only_job(cluster).id} was aborted" in str(task.error)

    def test_forgotten_by_the_cluster(self, cluster, running, short_settle):
        task = running()
        only_job(cluster).forgotten_by.update(cluster.targets)
        assert "vanished" in str(task.wait("failed").error)
        assert cluster.faults.count("Start") == 1

    def test_an_id_that_no_target_accepted(self, cluster, airflow, make, short_settle):
        cluster.disks_full = True
        with pytest.raises(WorkFailed, match="Lost dSort job srt-"):
            airflow.task(make()).run()

    def test_forgotten_by_one_target_so_that_the_others_wait_for_ever(self, cluster, running, pass_deadline):
        task = running()
        only_job(cluster).forgotten_by.add(cluster.targets[0])
        cluster.hold, reads = False, cluster.faults.count("Get")
        wait_until(lambda: cluster.faults.count("Get") > reads + 5, "several reads")
        pass_deadline()
        assert isinstance(task.wait("failed").error, TimedOut)
        assert cluster.states() == ["aborted"]


@worker_only
def test_a_job_that_quotes_our_token_is_neither_adopted_nor_aborted(cluster, airflow, make):
    airflow.task(make(), run_id="same").run()
    ours = cluster.jobs.popitem()[1].spec.description
    cluster.hold = True
    start(cluster, description=f"a copy of {ours.split()[0]}")
    start(cluster, description=ours.replace('"deployment":"tests"', '"deployment":"theirs"'))
    task = airflow.task(make(), run_id="same").start()
    wait_until(lambda: " is " in task.xcom.get("status", ""), "our own job")
    task.mark("failed")
    assert cluster.states() == ["running", "running", "aborted"]


@worker_only
class TestWrongInput:
    @pytest.mark.parametrize(
        ("options", "message"),
        [
            ({"spec": SPEC | {"output_shard_size": "big"}}, "spec: output_shard_size: this is not a size"),
            ({"spec": None}, "spec: give a mapping"),
            ({"output_to": "bucket"}, "output_to: give a bucket"),
            ({"verbose": "maybe"}, "verbose: 'maybe'"),
            ({"timeout": "soon"}, "timeout: 'soon'"),
            ({"aistore_conn_id": ""}, "aistore_conn_id: give"),
            ({"aistore_conn_id": "nowhere"}, "There is no connection 'nowhere'"),
        ],
    )
    def test_it_reaches_no_cluster_and_is_not_retried(self, cluster, airflow, make, options, message):
        task = airflow.task(make(retries=3, **options)).start().wait("failed")
        assert str(task.error).startswith(message)
        assert cluster.faults.count() == 0

    def test_a_missing_bucket(self, cluster, airflow, make):
        task = airflow.task(make(retries=3, spec=SPEC | {"input_bck": "ais://nope"})).start().wait("failed")
        assert 'bucket "ais://nope" does not exist' in str(task.error)

    def test_a_spec_that_the_proxy_keeps_dropping(self, cluster, airflow, make, short_settle, monkeypatch):
        monkeypatch.setattr("mlfleet.core.reconcile.loop._MAX_BACKOFF_SECONDS", 0.05)
        cluster.faults.inject(Fault.DROP, "Start", times=math.inf)
        with pytest.raises(AirflowFailException, match="spec that it cannot parse"):
            airflow.task(make(retries=3)).run()
        assert cluster.faults.count("Start") == 5
