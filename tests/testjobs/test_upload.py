"""An upload, from the checkout to the plan: what is sent, what runs, and what is refused."""

import base64
import gzip
import io
import json
import os
import shutil
import tarfile
from copy import deepcopy

import pytest

from mlfleet.core.errors import WrongRequest
from mlfleet.testjobs.cause import model
from mlfleet.testjobs.matrix import checkout
from mlfleet.testjobs.matrix.model import load_matrix
from mlfleet.testjobs.matrix.source import Sources
from mlfleet.testjobs.model import PlannedTest
from mlfleet.testjobs.run import upload
from mlfleet.testjobs.run.operators import PlanTestsOperator
from mlfleet.testjobs.run.plan import make_plan
from tests.testjobs.samples import OWNER, matrix

VPC = {"VpcConfig": {"SecurityGroupIds": ["sg-1"], "Subnets": ["subnet-1"]}}
MAIN = matrix(
    {"name": "aws", "script": "code/main.py", "config": VPC, "channels": {"train": "s3://data/a"}},
    {"name": "open", "script": "code/main.py", "secrets": {"TOKEN": "hf"}},
    {"name": "hpc", "script": "code/main.py", "runs_on": "slurm", "channels": {"train": "/data/a"}},
    reshard=None,
    uploads=True,
    variables={"team": "training"},
    role="arn:aws:iam::123456789012:role/${team}",
)


def write(project, document, **files):
    for name, text in ({"suite.json": json.dumps(document), "code/main.py": "print(1)"} | files).items():
        (path := project / "include" / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
    return project / "include"


def changed(test=None, **changes):
    document = deepcopy(MAIN)
    (document if test is None else document["tests"][test]).update(changes)
    return document


def pack(include, tests=None):
    return checkout.pack(include, "suite.json", {}, tests, None)


def names_in(archive):
    return tarfile.open(fileobj=io.BytesIO(archive)).getnames()


@pytest.fixture(autouse=True)
def main(tmp_path, monkeypatch):
    monkeypatch.setenv("AIRFLOW__MLFLEET__INCLUDE_FOLDER", str(include := write(tmp_path / "main", MAIN)))
    return include


@pytest.mark.parametrize(
    ("branch", "field"),
    [
        (changed(role="admin"), "role"),
        (changed(variables={"team": "admin"}), "role"),
        (changed(artifacts="s3://elsewhere/runs"), "artifacts"),
        (changed(pool_bucket="unlimited"), "pool_bucket"),
        (changed(registries={"registry.example": "database"}), "registries"),
        (changed(reshard={"spec": "a.yaml", "output": "s3://data/b"}), "reshard"),
        (changed(owners={"platform": {"notify": "pager"}}), "owners.platform.notify"),
        (changed(0, config={}), "tests: 'aws': config"),
        (changed(1, name="new", config={"RoleArn": "admin"}), "tests: 'new': config"),
        (changed(1, secrets={"TOKEN": "root"}), "tests: 'open': secrets.TOKEN"),
        (changed(0, channels={"train": "s3://data-of-others/a"}), "tests: 'aws': channels.train"),
        (changed(0, endpoint={"image": "i", "instance_type": "ml.m5.large"}), "tests: 'aws': endpoint.config"),
        (changed(2, channels={"train": "/data/a/../b"}), "tests: 'hpc': channels.train"),
        (changed(2, channels={"train": "/data/ab"}), "tests: 'hpc': channels.train"),
        (changed(2, slurm={"conn_id": "other"}), "tests: 'hpc': slurm.conn_id"),
        (changed(2, slurm={"pyxis": False}), "tests: 'hpc': slurm.pyxis"),
        (changed(2, slurm={"options": {"account": "rich"}}), "tests: 'hpc': slurm.options"),
    ],
)
def test_an_upload_cannot_reach_for_what_airflows_side_decides(tmp_path, branch, field):
    with pytest.raises(WrongRequest, match=f"suite.json: {field}: the matrix on Airflow's side decides this"):
        upload.Upload(write(tmp_path / "branch", branch), "suite.json").load(None)


@pytest.mark.parametrize(
    "branch",
    [
        changed(0, name="renamed", image="other", instances=2, channels={"more": "s3://data/b"}),
        changed(0, secrets={"HF": "hf"}, metrics={"loss": {"max": 1}}),
        changed(2, channels={"train": "/data/a/part"}, slurm={"options": {"gpus-per-node": 2}}),
        changed(variables={"team": "training", "new": "1"}, uploads=False, bisect={"max_jobs": 99}),
    ],
)
def test_an_upload_decides_its_tests(tmp_path, branch):
    loaded, _ = upload.Upload(write(tmp_path / "branch", branch), "suite.json").load(None)
    assert (loaded.tests, loaded.bisect) == (load_matrix(branch)[0].tests, None)


def test_only_the_matrix_and_the_picked_tests_code_are_sent(tmp_path):
    files = {"code/.env": "A=1", "code/id_rsa": "key", "code/big.bin": "x", ".gitignore": "*.bin", "other/main.py": ""}
    packed = pack(write(tmp_path / "branch", changed(1, script="other/main.py"), **files), ["aws"])
    assert names_in(packed.archive) == ["include/.gitignore", "include/code/main.py", "include/suite.json"]
    assert "code/id_rsa" in packed.warnings[0]


@pytest.mark.parametrize("script", ["../../main/include/code/main.py", "linked/main.py", "leaky/main.py"])
def test_a_path_or_a_link_that_leaves_the_checkout_is_not_sent(tmp_path, main, script):
    include = write(tmp_path / "branch", changed(0, script=script), **{"leaky/main.py": ""})
    (include / "linked").symlink_to(main / "code")
    (include / "leaky" / "data").symlink_to(main / "suite.json")
    with pytest.raises(WrongRequest, match=r"suite\.json: tests: 'aws': script: .*(leads out of|is not in)"):
        pack(include)


def test_an_upload_past_the_limit_names_its_largest_file(tmp_path, monkeypatch):
    monkeypatch.setattr(checkout, "MAX_UPLOAD_BYTES", 1 << 20)
    include = write(tmp_path / "branch", MAIN)
    (include / "code" / "weights").write_bytes(os.urandom(2 << 20))
    with pytest.raises(WrongRequest, match=r"suite\.json: source: .* limit of 1 MiB .*code/weights"):
        pack(include)


def archive_of(name, kind=tarfile.REGTYPE):
    member, buffer = tarfile.TarInfo(name), io.BytesIO()
    member.type, member.linkname = kind, "elsewhere"
    with tarfile.open(fileobj=buffer, mode="w:gz") as tar:
        tar.addfile(member)
    return buffer.getvalue()


@pytest.mark.parametrize(
    ("archive", "cause"),
    [
        (archive_of("../out"), "leads out of its folder"),
        (archive_of("a", tarfile.SYMTYPE), "is a link"),
        (archive_of("a", tarfile.LNKTYPE), "is a link"),
        (archive_of("a")[:-20], "cannot be unpacked"),
        (gzip.compress(bytes(2 << 20)), "over the limit"),
    ],
    ids=["path", "link", "hard link", "cut", "large"],
)
def test_airflow_unpacks_only_plain_files_inside_their_folder(tmp_path, monkeypatch, archive, cause):
    monkeypatch.setattr(checkout, "_TAR_BYTES", 1 << 20)
    (project := tmp_path / "a" / "b").mkdir(parents=True)
    with pytest.raises(WrongRequest, match=cause):
        checkout.unpack(archive, project)
    assert list((tmp_path / "a").rglob("*")) == [project]


@pytest.fixture
def plan(suite):
    def plan(archive, **asked):
        suite.leave("notify", None, upload_0=base64.b64encode(archive).decode())
        return suite.finish(PlanTestsOperator, "plan", **{"matrix": "suite.json", "tests": "aws", "upload": 1} | asked)

    return plan


def test_the_plan_runs_the_uploaded_code_and_feeds_no_baseline(tmp_path, suite, plan):
    document = changed(0, script="../src/app/main.py", source="../src")
    files = {"../src/app/main.py": "print(2)", "../src/shared.py": ""}
    planned = plan(pack(write(tmp_path / "branch", document, **files)).archive)
    assert planned.state == "success", planned.error
    code = suite.read(planned.result[0]["test"]["code_uri"].removeprefix("s3://artifacts/"))
    assert {"app/main.py", "shared.py"} <= set(names_in(code))
    assert (planned.xcom["run"]["record"], planned.xcom["run"]["uploaded"]) == (False, True)


def test_the_control_of_an_upload_is_the_code_on_airflows_side(tmp_path, suite, plan):
    suite.seed([1], "aws")
    own = make_plan("suite.json", "aws", OWNER).tests[0].test.script
    (planned,) = plan(pack(write(tmp_path / "branch", MAIN, **{"code/main.py": "assert False"})).archive).result
    planned = PlannedTest.model_validate(planned)
    assert planned.test.script != own == planned.variant(model.MAIN).test.script


@pytest.mark.parametrize(
    ("own", "branch", "asked", "cause"),
    [
        (changed(uploads=False), MAIN, {}, "main/include/suite.json: uploads: this matrix takes none"),
        (MAIN, MAIN, {"matrix": MAIN}, "an upload needs a path"),
        (MAIN, MAIN, {"record": True}, "record: a run that tests an upload never feeds"),
        (MAIN, changed(role="admin"), {}, "the uploaded include/suite.json: role: "),
        (MAIN, changed(0, script="OWN/code/main.py"), {}, "the uploaded include/suite.json: tests: 'aws': script: "),
    ],
    ids=["off", "as text", "record", "role", "a file of Airflow's"],
)
def test_a_refused_upload_stores_nothing(tmp_path, main, suite, plan, own, branch, asked, cause):
    write(main.parent, own)
    include = write(tmp_path / "branch", json.loads(json.dumps(branch).replace("OWN", str(main))))
    refused = plan(pack(include, ["open"]).archive, **asked)
    assert (refused.xcom["outcome"]["kind"], suite.keys("")) == ("wrong_request", [])
    assert cause in refused.xcom["outcome"]["message"]


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({"suite.json": json.dumps(MAIN, indent=1), "notes.txt": "", "code/.cache": ""}, []),
        ({"code/main.py": "assert False"}, ["code/"]),
        ({"code/new.py": "", "suite.json": json.dumps(changed(0, instances=2))}, ["suite.json", "code/"]),
        ({"suite.json": "{"}, ["suite.json"]),
    ],
)
def test_a_checkout_is_compared_with_what_ran(tmp_path, main, files, expected):
    ran = checkout.digests("suite.json", load_matrix("suite.json")[0].tests, Sources())
    include = write(tmp_path / "branch", MAIN, **files)
    assert checkout.differences(json.loads(json.dumps(ran)), include) == expected
    shutil.rmtree(include)
    assert checkout.differences(ran, include) == []
