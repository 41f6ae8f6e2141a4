"""Variables, axes, tags and the other keys that a large suite needs; and the file's JSON Schema."""

import json
import re

import jsonschema
import pytest

from mlfleet.core.aws.account import Aws
from mlfleet.core.errors import WrongRequest
from mlfleet.core.inputs import documents
from mlfleet.core.reconcile.goal import Terms
from mlfleet.testjobs.backends import backend_for
from mlfleet.testjobs.matrix.model import load_matrix
from mlfleet.testjobs.matrix.schema import json_schema
from mlfleet.testjobs.model import Order
from mlfleet.testjobs.run.plan import make_plan
from mlfleet.testjobs.system import SYSTEM
from tests.programs import ROOT
from tests.testjobs.samples import NOON, OWNER, matrix

SUITE = """
x-gpu: &gpu {instance_type: "${box}", volume_gb: "${disk}"}
role: training
pool_bucket: pools
artifacts: s3://artifacts/${tag}
variables: {tag: 1.10, disk: 50}
prices: {ml.g5.xlarge: 1.41}
owners: {vision: {notify: slack_vision}}
defaults:
  owner: vision
  image: registry/${framework}:${tag}
  axes: {framework: [pytorch, jax]}
  environment: {NCCL_DEBUG: INFO, CACHE: "${HOME}/cache"}
tests:
  - name: resnet
    <<: *gpu
    tags: [pr, gpu]
    axes: {box: [ml.g5.xlarge, ml.p4d.24xlarge]}
    exclude: [{framework: jax, box: ml.g5.xlarge}]
    script: digits/train.py
    distribution: torchrun
    retries: 1
    hyperparameters: {version: "${tag}", disk: "${disk}", lr: 0.1}
    channels: {train: "s3://data/${framework}/"}
    metrics:
      loss:
      throughput: {better: higher, tolerance: 5%, regex: 'v${tag} (\\d+)'}
  - name: import-${framework}
    tags: pr
    instance_type: ml.m5.large
    environment: {NCCL_DEBUG: null, DEBUG: true}
  - name: lint
    axes: {framework: null}
    image: linter
    instance_type: ml.m5.large
"""
RESNETS = ["resnet-pytorch-ml.g5.xlarge", "resnet-pytorch-ml.p4d.24xlarge", "resnet-jax-ml.p4d.24xlarge"]


def requests(document=SUITE, **options):
    return {each.test.name: each.config for each in make_plan(document, None, OWNER, **options).tests}


def one(**fields):
    return matrix({"name": "one"} | fields)


def test_axes_make_one_test_for_each_cell_that_is_not_excluded():
    planned = requests()
    assert list(planned) == [*RESNETS, "import-pytorch", "import-jax", "lint"]
    request = planned[RESNETS[2]]
    assert request["AlgorithmSpecification"] == {"TrainingImage": "registry/jax:1.10", "TrainingInputMode": "File"}
    assert request["ResourceConfig"] == {"InstanceType": "ml.p4d.24xlarge", "InstanceCount": 1, "VolumeSizeInGB": 50}
    assert request["Environment"] == {"NCCL_DEBUG": "INFO", "CACHE": "${HOME}/cache"}
    assert planned["import-jax"]["Environment"] == {"CACHE": "${HOME}/cache", "DEBUG": "true"}
    assert request["Tags"] == [{"Key": "mlfleet-owner", "Value": "vision"}]


def test_keywords_and_tags_may_be_typed_as_people_type_them():
    document = one(runs_on="SageMaker", distribution="MPI", tags="pr, gpu", metrics={"x": {"better": "Higher"}})
    (test,) = load_matrix(document)[0].tests
    assert (test.distribution, test.tags, test.metrics["x"].better) == ("mpi", ("pr", "gpu"), "higher")


def test_doctor_warns_of_an_owner_that_no_test_has():
    loaded = {"a/b.yaml": load_matrix(matrix(owners={"platfrom": {"notify": "slack"}, "platform": {}}))[0]}
    ((name, warning),) = SYSTEM.warnings(loaded)
    assert (name, "'platfrom'" in warning) == ("a/b.yaml", True)


def test_with_no_reshard_a_test_has_only_the_channels_that_it_names():
    assert make_plan(SUITE, None, OWNER).spec is None
    assert [len(request.get("InputDataConfig", ())) for request in requests().values()] == [1, 1, 1, 0, 0, 0]
    assert "InputDataConfig" not in requests(one(channels={"train": None}))["one"]


def test_a_variable_is_text_wherever_it_lands():
    value = "a.${disk}(b"
    (test,) = make_plan(SUITE.replace("${framework}:${tag}", "x"), RESNETS[0], OWNER, variables={"tag": value}).tests
    assert test.config["HyperParameters"]["sagemaker_mlfleet_version"] == value
    assert re.search(test.test.thresholds["throughput"].regex, f"v{value} 7")[1] == "7"
    # Script mode reads a hyperparameter as JSON, and would pass 1.10 on as 1.1.
    arguments = requests()[RESNETS[0]]["HyperParameters"]
    assert [json.loads(arguments[name]) for name in ("version", "disk", "lr")] == ["1.10", 50, 0.1]


@pytest.mark.parametrize(("given", "overridden"), [({"tag": "1.10"}, ()), ({"tag": "2", "disk": 50}, ("tag",))])
def test_only_another_value_is_an_override(given, overridden):
    assert load_matrix(SUITE, given)[0].overridden == overridden


@pytest.mark.parametrize(
    ("names", "tags", "picked"),
    [
        (["resnet"], None, RESNETS),
        (None, ["gpu"], RESNETS),
        (["import-jax", "lint"], "pr", ["import-jax"]),
        (None, ["gpu", "pr"], [*RESNETS, "import-pytorch", "import-jax"]),
    ],
)
def test_names_and_tags_pick_tests(names, tags, picked):
    assert [test.name for test in load_matrix(SUITE)[0].pick(names, tags)] == picked


@pytest.mark.parametrize(
    ("names", "options", "complaint"),
    [
        (None, {"variables": {"tags": "x"}}, "variables: this run sets 'tags', .* did you mean 'tag'"),
        (None, {"variables": {"tag": ["x"]}}, "variables.tag: give a single value"),
        (None, {"variables": {"disk": "large"}}, r"tests\[0\].volume_gb: must be a valid integer"),
        (None, {"tags": ["gpus"]}, "no tag 'gpus'; did you mean 'gpu'"),
        (["lint"], {"tags": ["gpu"]}, "none of the named tests is tagged gpu"),
    ],
)
def test_a_wrong_request_is_refused(names, options, complaint):
    with pytest.raises(WrongRequest, match=complaint):
        make_plan(SUITE, names, OWNER, **options)


@pytest.mark.parametrize(
    ("document", "complaint"),
    [
        *((one(axes={"a": empty}), r"tests\[0\].axes.a: it has no values") for empty in ([], None, "", [None])),
        (one(axes={"a": [1, 1]}), r"tests\[0\].name: two tests are named 'one-1'"),
        (one(axes={"a": ["x-y", "x"], "b": ["z", "y-z"]}), "two tests are named 'one-x-y-z'"),
        (one(axes={"a": list(range(30)), "b": list(range(30))}), "expand to 900 tests, and the limit is 500"),
        (one(axes={name: list(range(100)) for name in "abcdefghij"}), "more than 10,000 combinations"),
        (one(axes={"a": [1]}, exclude=[{"b": 1}]), r"exclude\[0\]: unknown key 'b'"),
        (one(axes={"a": [1]}, exclude=[{"a": 2}]), r"exclude\[0\].a: the axis has no value '2'"),
        (one(axes={"a": [1, 2]}, exclude=[{"a": [1, 2]}]), "exclude: it leaves no cell"),
        (one(axes={"a": [1]}) | {"variables": {"a": 1}}, "axes.a: a variable has this name too"),
        (one(image="x:${tag}"), r"image: \$\{tag\} is not declared; add it to variables"),
        (one(instance_type="${box}"), r"instance_type: \$\{box\} is not declared"),
        (one(name="${x}"), r"name: \$\{x\} is not declared"),
        (one(image="x:{{ params.tag }}"), "image: Jinja is not rendered .* under variables"),
        (one(config={"a": "${v}" * 9000}) | {"variables": {"v": "x" * 2000}}, "expand to more than 16 MiB"),
        (one(environment={"A-B": 1}), "environment.A-B.*letters, digits and _"),
        (one(distribution="ddp"), "distribution: must be 'torchrun' or 'mpi'"),
        (one(metrics={"x": {"regex": "((a{3000}){3000})"}}), "counted repeats are too large"),
        (one(retries=3), "retries: must be less than or equal to 2"),
        (one(metrics={"x": {"better": "higher", "tolerance": 0.05}}), "tolerance: give a percentage such as 5%"),
        (one(metrics={"x": {"tolerance": "5%"}}), "add better: higher"),
        *((one(metrics={"x": {"take": take}}), "x.take: give last, median") for take in ("avg", "p100", "p5", 95)),
        *((one(metrics={"x": {"unit": unit}}), "x.unit: give a time such as ms") for unit in ("mss", "a/b", "/s", 5)),
        *((one(metrics={"x": {"skip": skip}}), "x.*skip: ") for skip in (-1, 0.5, "10%", True)),
        *(
            (one(metrics={"x": {"file": name}}), "x.file: give the path of a .json")
            for name in ("../a.json", "a/../../b.csv", "/opt/ml/a.json", "a.txt", "$SM_OUTPUT_DATA_DIR/a.json")
        ),
        (one(metrics={"x": {"file": "a.csv", "regex": "(.)"}}), "keep one of them"),
        (one(tags=[f"t{number}" for number in range(90_000)]), "tags: there are 90,000, and the limit is 100"),
        (one(tags="a," * 101), "tags: there are 101"),
        (
            one(axes={name: list(range(100)) for name in "ab"}, exclude=[{"a": list(range(99))}] * 500),
            "exclude: its rules name more than 5,000 values",
        ),
        (one(axes={"a": list(range(500))}, config={"a": [0] * 1001}), "written out it holds more than 500,000 values"),
        *(
            (
                matrix(
                    tests=[{"name": "one", field: dict.fromkeys((f"a{number}" for number in range(limit)), value)}],
                    defaults=matrix()["defaults"] | {field: {"more": value}},
                ),
                f"with the defaults, 'one' has {limit + 1} under {field}; the limit is {limit}",
            )
            for field, limit, value in [("metrics", 40, {}), ("hyperparameters", 90, 1), ("environment", 100, 1)]
        ),
        (matrix(prices={"ml.m5.large": -1}), "prices.ml.m5.large: must be greater"),
        (matrix(role=None), "role: this is required, as 'one' runs on SageMaker"),
    ],
)
def test_a_wrong_key_is_refused_with_its_field_and_the_fix(document, complaint):
    with pytest.raises(WrongRequest, match=f"^matrix: .*{complaint}"):
        make_plan(document, None, OWNER)


@pytest.mark.parametrize(
    ("distribution", "switch"), [("torchrun", "sagemaker_torch_distributed_enabled"), ("mpi", "sagemaker_mpi_enabled")]
)
def test_a_distribution_is_set_up_as_the_sdk_does_it(distribution, switch):
    arguments = requests(one(distribution=distribution))["one"]["HyperParameters"]
    assert (arguments[switch], arguments["sagemaker_instance_type"]) == ("true", '"ml.m5.large"')


def test_an_isolated_job_gets_its_code_as_a_channel():
    plan = make_plan(one(script="digits/train.py", config={"EnableNetworkIsolation": True}), None, OWNER)
    request = plan.tests[0].config
    channels = {each["ChannelName"]: each["DataSource"]["S3DataSource"]["S3Uri"] for each in request["InputDataConfig"]}
    assert [channels["code"]] == list(plan.uploads)
    assert request["HyperParameters"]["sagemaker_submit_directory"] == '"/opt/ml/input/data/code/sourcedir.tar.gz"'


def test_the_owners_tag_joins_the_tests_own():
    own = {"Key": "project", "Value": "x"}
    tags = requests(one(owner="R&D, vision", config={"Tags": [own]}))["one"]["Tags"]
    assert tags == [own, {"Key": "mlfleet-owner", "Value": "R_D_ vision"}]


def test_a_rerun_keeps_the_instance_type_that_ran_and_avoids_its_warm_pool():
    document = one(
        fallback_instance_types=["ml.c5.xlarge"], config={"ResourceConfig": {"KeepAlivePeriodInSeconds": 60}}
    )
    planned, terms = make_plan(document, None, OWNER).tests[0], Terms(owner=OWNER, started_at=NOON)
    planned.config["ResourceConfig"]["TrainingPlanArn"] = "arn:aws:sagemaker:us-east-1:123456789012:training-plan/a"
    rerun = backend_for("sagemaker", Aws()).goal(planned, Order(instance_type="ml.c5.xlarge"), terms)
    resources = json.loads(rerun.request)["ResourceConfig"]
    assert resources == {"InstanceType": "ml.c5.xlarge", "InstanceCount": 1, "VolumeSizeInGB": 31}
    assert rerun.fallback_types == ()


def test_the_published_schema_is_that_of_the_loader():
    published = json.loads((ROOT / "include" / "matrix.schema.json").read_text())
    assert published == json_schema(), "run: python -m mlfleet.testjobs.matrix.schema > include/matrix.schema.json"
    jsonschema.Draft202012Validator.check_schema(published)


def test_the_schema_accepts_the_examples_and_finds_typos():
    schema = jsonschema.Draft202012Validator(json_schema())
    shipped = [documents.read_file(path) for path in (ROOT / "include").rglob("*.yaml")]
    for document in (documents.parse(SUITE, "suite"), *(each for each in shipped if "tests" in each)):
        schema.validate(document)
    wrong = [one(instanses=2), one(instances="two"), one(metrics={"x": {"better": "up"}}), matrix(tests=[{}])]
    assert [schema.is_valid(document) for document in (one(), *wrong)] == [True, False, False, False, False]
