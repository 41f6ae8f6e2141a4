import io
import shutil
import sqlite3
import tarfile
from contextlib import closing
from pathlib import Path

import pytest

from mlfleet.core.errors import WrongRequest
from mlfleet.sandbox import example
from mlfleet.sandbox.world import Sandbox

ROOT = Path(__file__).parents[2]


def test_the_digits_are_packed_one_class_to_a_shard():
    records = 0
    for digit, content in enumerate(example.digit_shards().values()):
        with tarfile.open(fileobj=io.BytesIO(content)) as shard:
            labels = [shard.extractfile(member).read() for member in shard if member.name.endswith(".cls")]
        assert set(labels) == {str(digit).encode()}
        records += len(labels)
    assert records == 1797


def test_a_users_own_shards_buckets_and_instance_types_take_the_examples_place(tmp_path):
    (tmp_path / "shards" / "digits" / "v2").mkdir(parents=True)
    (tmp_path / "shards" / "digits" / "v2" / "mine.tar").write_bytes(b"mine")
    (tmp_path / "shards" / ".DS_Store").touch()
    matrix = Path(shutil.copy(ROOT / "include" / "training_tests.yaml", tmp_path))
    edited = matrix.read_text().replace("mlfleet-", "our-").replace("ml.m5.large", "ml.g5.xlarge")
    matrix.write_text(edited.replace("instances: 1", "instances: 4"))
    with Sandbox(tmp_path) as sandbox:
        assert sandbox.dsort.store.names("ais://digits") == ["v2/mine.tar"]
        assert sandbox.read("s3://mlfleet-data/digits/v2/mine.tar") == b"mine"
        buckets = {bucket["Name"] for bucket in sandbox.aws.client("s3").list_buckets()["Buckets"]}
        assert {"our-pool", "our-data", "our-artifacts"} <= buckets
        assert sandbox.limits["ml.g5.xlarge"] == 4
        assert set(sandbox.connections()) == {"aws_default", "aistore_default"}


def test_a_shard_outside_a_buckets_folder_is_refused(tmp_path):
    (tmp_path / "shards").mkdir()
    (tmp_path / "shards" / "loose.tar").touch()
    with pytest.raises(WrongRequest, match=r"loose\.tar: move it into a folder named for its bucket"):
        list(example.shards(tmp_path))


def test_the_whole_sandbox_has_every_connection_that_the_dags_use():
    with Sandbox(ROOT / "include") as sandbox:
        expected = {"aws", "aistore", "slurm", "google_cloud", "jenkins"}
        assert set(sandbox.connections()) == {f"{name}_default" for name in expected}


@pytest.mark.long
def test_the_sandboxs_database_gives_no_trigger_id_twice(airflow_home):
    add = "INSERT INTO trigger (classpath, kwargs, created_date) VALUES ('', '', '')"
    with closing(sqlite3.connect(airflow_home({}).folder / "airflow.db")) as database:
        first = database.execute(add).lastrowid
        database.execute("DELETE FROM trigger")
        assert database.execute(add).lastrowid > first
