import io
import json
import re
import tarfile
from pathlib import Path

import pytest

from mlfleet.core.errors import WrongRequest
from mlfleet.core.inputs import archive
from mlfleet.testjobs.matrix.model import MAX_TESTS, load_matrix
from mlfleet.testjobs.run.plan import make_plan
from tests.testjobs.samples import OWNER, matrix

SHIPPED = Path(__file__).parents[2] / "include" / "training_tests.yaml"


def one(**fields):
    return matrix({"name": "one"} | fields)


def reshard(**fields):
    return matrix(reshard=matrix()["reshard"] | fields)


@pytest.mark.parametrize(
    ("document", "complaint"),
    [
        (one(instanses=2), r"tests\[0\]: unknown key 'instanses'; did you mean 'instances'"),
        (one(instances=0), r"tests\[0\].instances: must be greater than or equal to 1"),
        (one(instance_type="m5.large"), r"tests\[0\].instance_type: .*such as ml\."),
        (one(quarantine="perhaps"), r"tests\[0\].quarantine"),
        (one(metrics={"loss": {"min": 2, "max": 1}}), r"metrics.loss: min \(2\) is above max \(1\)"),
        (one(metrics={"loss": {"regex": "loss=.*"}}), "put the number in parentheses"),
        (one(metrics={"loss": {"regex": "loss=(["}}), "metrics.loss: regex: "),
        (one(metrics={"loss": 0.5}), r"metrics.loss: .*\{min: 0.5\} or \{max: 0.5\}"),
        (one(channels={"extra": "ais://digits"}), "channels.extra: SageMaker reads and writes only S3"),
        (one(script="digits/missing.py"), "'one': script: there is no file .*missing.py"),
        (one(config={"ResourceConfig": {"InstanceCount": 9}}), "config.ResourceConfig.InstanceCount: the test's other"),
        (one(config={"VpcConfg": {}}), "'one': config: .*did you mean 'VpcConfig'"),
        (matrix({"name": "a"}, {"name": " a "}), "two tests are named 'a'"),
        (matrix({"owner": "me"}), r"tests\[0\].name: this is required"),
        (matrix(defaults={"owner": "me"}), "'one' has no image; give it one, or put one under defaults"),
        (matrix(defaults={"timout": 5}), "defaults: unknown key 'timout'; did you mean 'timeout'"),
        (matrix(tests=[]), "tests: there are 0"),
        (matrix(tests={"one": {}}), "tests: write a list"),
        (matrix(tests=[{"name": str(number)} for number in range(MAX_TESTS + 1)]), f"between 1 and {MAX_TESTS}"),
        (matrix(pool_bucket="s3://pools"), "pool_bucket: .*bucket's name"),
        (reshard(output="ais://digits-shuffled"), "reshard.output: SageMaker reads and writes only S3"),
        (reshard(output="gs://data/shards"), "reshard.output: SageMaker reads and writes only S3"),
        (reshard(spec="dsort/missing.yaml"), "reshard: .*missing.yaml: cannot read it"),
        (reshard(spec={"input_bck": {"name": "digits"}}), "reshard: spec: input_format"),
    ],
)
def test_a_wrong_matrix_is_refused_with_its_file_and_field(tmp_path, document, complaint):
    (path := tmp_path / "matrix.json").write_text(json.dumps(document))
    with pytest.raises(WrongRequest, match=f"^{re.escape(str(path))}: .*{complaint}"):
        make_plan(path, None, OWNER)


@pytest.mark.parametrize(
    "save",
    [
        lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
        lambda text: text.encode("utf-16"),
        lambda text: re.sub(r": ([0-9.]+)(?=[\s}])", r': "\1"', text).encode(),
        lambda text: text.replace("- name: linear\n", "- name: linear\n    timeout:\n    metrics:\n").encode(),
        lambda text: text.replace("- name: linear\n", "- name: linear\n    quarantine: no\n").encode(),
        lambda text: text.replace("digits/train.py", "digits\\train.py").encode(),
    ],
    ids=["bom and crlf", "utf-16", "quoted numbers", "empty values", "no", "backslash"],
)
def test_a_file_as_people_save_it_gives_the_same_plan(tmp_path, save):
    (path := tmp_path / "matrix.yaml").write_bytes(save(SHIPPED.read_text()))
    assert make_plan(path, None, OWNER).tests == make_plan(SHIPPED, None, OWNER).tests


def test_a_test_overrides_defaults_and_merges_their_mappings():
    defaults = matrix()["defaults"] | {"quarantine": True, "instances": 4, "hyperparameters": {"a": 1, "b": 2}}
    own = {"name": "one", "quarantine": False, "hyperparameters": {"b": [1, "x"], "c": True}}
    (test,) = load_matrix(matrix(own, defaults=defaults))[0].tests
    assert (test.quarantine, test.instances) == (False, 4)
    assert test.hyperparameters == {"a": "1", "b": '[1, "x"]', "c": "true"}


@pytest.mark.parametrize(
    ("asked", "picked"),
    [(None, "abc"), ([], "abc"), ("", "abc"), ([""], "abc"), (["c", " a", "c"], "ac"), ("c, b", "bc"), ("b", "b")],
)
def test_the_form_picks_tests(asked, picked):
    loaded = load_matrix(matrix(*({"name": name} for name in "abc")))[0]
    assert "".join(test.name for test in loaded.pick(asked)) == picked


def test_an_accent_matches_however_it_is_encoded():
    assert len(load_matrix(matrix({"name": "cafe\u0301"}))[0].pick(["caf\u00e9"])) == 1


def test_a_mistyped_pick_is_an_error_rather_than_an_empty_run():
    with pytest.raises(WrongRequest, match="no test 'liner'; did you mean 'linear'"):
        make_plan(SHIPPED, ["liner"], OWNER)


def test_each_run_and_each_spec_has_shards_of_its_own():
    first = make_plan(matrix(), None, OWNER)
    lookalike = OWNER.model_copy(update={"run_id": OWNER.run_id.replace("+", "-")})
    edited = reshard(spec=dict(first.spec) | {"output_format": "other-{0..1}.tar"})
    assert first.shards.startswith("s3://data/shards/")
    assert first.tests[0].config["InputDataConfig"][0]["DataSource"]["S3DataSource"]["S3Uri"] == first.shards
    assert make_plan(matrix(), None, OWNER).shards == first.shards
    assert len({first.shards, make_plan(matrix(), None, lookalike).shards, make_plan(edited, None, OWNER).shards}) == 3


def test_names_that_look_alike_or_are_not_ascii_get_folders_of_their_own():
    names = ["résumé", "resume", "模型", "測試", "../up", "{{ 1 }}"]
    plan = make_plan(matrix(*({"name": name} for name in names)), None, OWNER)
    folders = {planned.test.folder.removeprefix(plan.folder) for planned in plan.tests}
    assert [planned.test.name for planned in plan.tests] == names
    assert len(folders) == len(names)
    assert all(re.fullmatch(r"tests/[A-Za-z0-9-]+/", folder) for folder in folders)


def test_config_adds_to_the_request():
    extra = {"EnableManagedSpotTraining": True, "StoppingCondition": {"MaxWaitTimeInSeconds": 900}}
    request = make_plan(one(timeout=600, config=extra), None, OWNER).tests[0].config
    assert request["StoppingCondition"] == {"MaxRuntimeInSeconds": 600, "MaxWaitTimeInSeconds": 900}
    assert request["EnableManagedSpotTraining"] is True


def test_a_script_goes_up_once_with_its_folder_and_its_address_follows_its_content(tmp_path):
    for name in ("train.py", "lib/model.py", ".env", "__pycache__/x.pyc"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text("pass")
    document = matrix(*({"name": name, "script": str(tmp_path / "train.py")} for name in "ab"))
    ((uri, archive),) = make_plan(document, None, OWNER).uploads.items()
    with tarfile.open(fileobj=io.BytesIO(archive)) as tar:
        assert tar.getnames() == ["mlfleet_runner.py", "mlfleet_runner.sh", "train.py", "lib/model.py"]
    (tmp_path / "train.py").touch()
    assert list(make_plan(document, None, OWNER).uploads) == [uri]
    (tmp_path / "lib/model.py").write_text("changed")
    assert list(make_plan(document, None, OWNER).uploads) != [uri]


def test_a_script_beside_its_data_is_refused(tmp_path):
    with (tmp_path / "data.bin").open("wb") as file:
        file.truncate(archive.MAX_SOURCE_BYTES + 1)
    with pytest.raises(WrongRequest, match="more than 100 MiB"):
        archive.pack_source(tmp_path)
