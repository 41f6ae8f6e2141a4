import json
from datetime import timedelta

import pytest

from mlfleet.core.errors import TryAgain, WrongRequest
from mlfleet.slurm.controller import Node, ResumeData, replies
from mlfleet.slurm.hostlist import expand


def read_job(**fields):
    return replies.jobs(json.dumps({"jobs": [{"job_id": 1, "job_state": "RUNNING", **fields}]}).encode(), "here")[1]


@pytest.mark.parametrize(
    ("sent", "state", "live"),
    [
        ("CONFIGURING", "CONFIGURING", True),
        (["RUNNING", "CONFIGURING", "POWER_UP_NODE"], "CONFIGURING", True),
        (["PENDING", "COMPLETING"], "COMPLETING", True),
        (["PENDING", "REQUEUE_HOLD"], "PENDING", True),
        ("REQUEUE_HOLD", "PENDING", True),
        (["CANCELLED", "CONFIGURING"], "CANCELLED", False),
        ("NODE_FAIL", "NODE_FAIL", False),
    ],
)
def test_a_job_has_one_state_in_every_release(sent, state, live):
    job = read_job(job_state=sent)
    assert (job.state, job.live) == (state, live)


@pytest.mark.parametrize(
    ("sent", "minutes"),
    [
        (30, 30),
        ({"set": True, "infinite": False, "number": 30}, 30),
        ({"set": False, "infinite": True, "number": 0}, None),
        (None, None),
        (4294967295, None),
        (-1, None),
    ],
)
def test_a_time_limit_is_minutes_or_none(sent, minutes):
    assert read_job(time_limit=sent).time_limit == (minutes and timedelta(minutes=minutes))


@pytest.mark.parametrize(
    "body",
    [
        b'{"errors": [{"error": "Unspecified error"}], "nodes": []}',
        b'{"errors": [{"description": "something new"}], "nodes": []}',
        b'{"errors": []}',
        b'{"nodes": [{"name": "n1", "sta',
        b"<html>Sign in</html>",
        b"",
    ],
)
def test_a_failed_listing_is_never_an_empty_cluster(body):
    with pytest.raises(TryAgain):
        replies.nodes(body, "here")


@pytest.mark.parametrize(
    ("state", "wanted", "ready"),
    [
        ("IDLE+POWERED_DOWN", False, False),
        ("IDLE+POWERED_DOWN+POWER_UP", True, False),
        ("MIXED+POWERED_DOWN", True, False),
        ("MIXED+NOT_RESPONDING+POWERING_UP", True, False),
        ("DOWN+NOT_RESPONDING+POWERING_UP", False, False),
        ("IDLE+POWERING_DOWN", False, False),
        ("IDLE+DRAIN", False, False),
        ("IDLE+NOT_RESPONDING", False, False),
        ("MIXED", False, True),
        ("IDLE+COMPLETING", False, True),
    ],
)
def test_what_a_nodes_state_means(state, wanted, ready):
    node = Node("n1", frozenset(["CLOUD", *state.split("+")]))
    assert (node.wanted, node.ready) == (wanted, ready)


def test_the_resume_file_of_22_05_gives_each_job_its_nodes():
    data = ResumeData.load('{"jobs":[{"job_id":7,"nodes":"n[0-1]"}],"all_nodes":"n[0-2]"}')
    [job] = data.jobs
    assert (job.job_id, job.nodes_alloc, job.nodes_resume, job.partition) == (7, "n[0-1]", "n[0-1]", None)
    assert expand(data.all_nodes_resume) == ["n0", "n1", "n2"]


def test_a_newer_resume_file_may_hold_nulls_and_keys_we_do_not_know():
    entry = {"job_id": 7, "nodes_alloc": "n[0-3]", "nodes_resume": "n3", "partition": "p", "extra": None, "priority": 1}
    data = ResumeData.load({"jobs": [entry | {"reservation": None}], "all_nodes_resume": "n3"})
    assert (data.jobs[0].nodes_alloc, data.jobs[0].nodes_resume, data.jobs[0].partition) == ("n[0-3]", "n3", "p")
    assert ResumeData.model_validate_json(data.model_dump_json()) == data


@pytest.mark.parametrize("nothing", [None, "", "None", {}, "{}"])
def test_there_may_be_no_resume_file(nothing):
    assert ResumeData.load(nothing).jobs == ()


def test_a_bad_resume_file_names_the_field():
    with pytest.raises(WrongRequest, match=r"resume_data: jobs\[0\]\.nodes: Bad hostlist 'n\[3-1\]'"):
        ResumeData.load({"jobs": [{"job_id": 1, "nodes": "n[3-1]"}]})
