import json
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from mlfleet.core.errors import WrongRequest
from mlfleet.dsort.spec import load_spec
from mlfleet.dsort.templates import NameTemplate
from mlfleet.sandbox.dsort import request as server
from tests.dsort.shards import SPEC

CLEAN = """\
description: Größe
input_bck:
  name: 2024
input_format:
  template: données-{00..09}.tar
output_format: out-%04d.tar
output_shard_size: 10240
algorithm:
  kind: shuffle
  seed: 42
extract_concurrency_max_limit: 2
"""
REQUEST = {
    "description": "Größe",
    "input_bck": {"name": "2024", "provider": "ais"},
    "input_format": {"template": "données-{00..09}.tar"},
    "output_format": "out-%04d.tar",
    "output_shard_size": "10240",
    "algorithm": {"kind": "shuffle", "seed": "42", "decreasing": False},
    "extract_concurrency_max_limit": 2,
    "Config": {"missing_shards": "abort"},
}


@pytest.mark.parametrize(
    "saved",
    [
        pytest.param(CLEAN.encode(), id="clean"),
        pytest.param(CLEAN.replace("\n", "\r\n").encode("utf-8-sig"), id="bom and crlf"),
        pytest.param(CLEAN.encode("utf-16"), id="utf-16"),
        pytest.param(CLEAN.replace("42", '"42"').replace(": 2\n", ": '2'\n").encode(), id="quoted numbers"),
        pytest.param(f"{CLEAN}output_bck:\nekm_file: ''\nConfig:\n".encode(), id="empty optional values"),
        pytest.param(f"{CLEAN}output_bck: {{name: '', provider: ''}}\n".encode(), id="an empty bucket"),
        pytest.param(CLEAN.replace("algorithm", "Algorithm").replace("shuffle", "Shuffle").encode(), id="another case"),
        pytest.param(json.dumps(REQUEST, indent="\t").encode("utf-8-sig"), id="json"),
    ],
)
def test_files_as_people_save_them_make_the_same_request(tmp_path, saved):
    (path := tmp_path / "spéc.yaml").write_bytes(saved)
    assert load_spec(path).to_request() == REQUEST


@pytest.mark.parametrize(
    ("changes", "problem"),
    [
        ({"input_bck": None}, "input_bck: this is required"),
        ({"input_bck": {"name": "s3://in"}}, "input_bck.name: give the bucket's name alone"),
        ({"input_bck": {"name": "in", "provider": "minio"}}, "input_bck.provider: must be one of ais, aws"),
        ({"output_bck": {"provider": "aws"}}, "output_bck.name: this is required"),
        ({"output_fromat": "x"}, "unknown key 'output_fromat'; did you mean 'output_format'?"),
        ({"algorithm": {"sead": 1}}, "algorithm: unknown key 'sead'; did you mean 'seed'?"),
        ({"ALGORITHM": {}}, "the key 'algorithm' appears twice"),
        ({"bck": {"name": "in"}}, "AIStore would ignore the key 'bck'; write input_bck"),
        ({"extension": ".zip"}, "input_extension and input_format mix .tar and .zip"),
        *[
            ({"output_format": f"{start}a-{{0..2}}.tar"}, "output_format: a shard's name may not")
            for start in ("/", "~/", "b/../")
        ],
        ({"order_file": "http://x"}, "AIStore would ignore the key 'order_file'; write ekm_file"),
        ({"missing_shards": "warn"}, "AIStore would ignore the key 'missing_shards'; move it under Config"),
        ({"Config": {"missing_shards": "skip"}}, "Config.missing_shards: must be 'ignore', 'warn' or 'abort'"),
        ({"input_format": {}}, "input_format: give either template or objnames"),
        ({"input_format": {"template": "a-{0..1}.tar", "objnames": ["a.tar"]}}, "input_format: give either"),
        ({"input_format": {"objnames": ["a.tar", "a.tar"]}}, "input_format: objnames lists 'a.tar' twice"),
        ({"input_format": {"template": "shards/"}}, "input_format.template: it has no range"),
        ({"input_format": {"template": "a-{1,2}.tar"}}, "input_format.template: cannot read its range"),
        ({"input_format": {"template": "a-{0..9.tar"}}, "input_format.template: cannot read its range"),
        ({"input_format": {"template": "a-{9..0}.tar"}}, "input_format.template: the range 9..0 runs backwards"),
        ({"input_format": {"template": "a-{0..9..0}.tar"}}, "input_format.template: a range's step is 0"),
        ({"input_format": {"template": "a-%d.tar"}}, "input_format: template names more than 10,000,000"),
        ({"input_format": {"template": "{0..9999}{0..9999}.tar"}}, "input_format: template names more than"),
        ({"input_format": {"template": "a-{0..9}"}}, "input_extension: the input's names do not show it"),
        ({"input_extension": ".zip"}, "input_extension and input_format mix .tar and .zip"),
        ({"input_extension": ".rar"}, "input_extension: must be one of .tar, .tgz"),
        ({"output_extension": ".tgz"}, "output_extension and output_format mix .tar and .tgz"),
        ({"output_format": None}, "output_format: this is required"),
        ({"output_format": "out.tar"}, "output_format: it has no range"),
        ({"output_format": "out-%d-%d.tar"}, "output_format: cannot read its range"),
        ({"output_format": "out-%d.tar"}, "output_shard_size: this is required"),
        ({"output_format": "out-%d.tar", "output_shard_size": "0MB"}, "output_shard_size: this is required"),
        ({"output_bck": None, "output_format": "shard-{0..1}"}, "output_format: it would overwrite the input shard"),
        ({"output_bck": None, "output_format": "shard-{2..9}"}, "output_format: it would overwrite the input shard"),
        (
            {"output_bck": None, "input_format": {"template": "shard-{5..9}.tar"}, "output_format": "shard-{0..9}"},
            "output_format: it would overwrite the input shard 'shard-5.tar'",
        ),
        ({"output_shard_size": "-1KB"}, "output_shard_size: this is not a size"),
        ({"output_shard_size": "1,5GB"}, "output_shard_size: this is not a size"),
        ({"algorithm": {"kind": "random"}}, "algorithm.kind: must be 'alphanumeric', 'none', 'shuffle'"),
        ({"algorithm": {"seed": -1}}, "algorithm.seed: give a whole number"),
        ({"algorithm": {"seed": 2**63}}, "algorithm.seed: give a whole number"),
        ({"algorithm": {"kind": "content", "extension": "cls"}}, "algorithm: kind 'content' needs the extension"),
        ({"algorithm": {"kind": "content", "extension": ".cls"}}, "algorithm: kind 'content' needs content_key_type"),
        ({"max_mem_usage": "100%"}, "max_mem_usage: give 1% to 99%"),
        ({"max_mem_usage": 80}, "max_mem_usage: give 1% to 99%"),
        ({"create_concurrency_max_limit": -1}, "create_concurrency_max_limit: must be greater than or equal to 0"),
        ({"ekm_file": "keys.json"}, "ekm_file: give an http or https URL"),
        ({"dsorter_type": "fast"}, "dsorter_type: must be"),
        ({"dry_run": True}, "dry_run: a job that writes nothing"),
        ({"description": "x" * 1025}, "description: "),
    ],
    ids=str,
)
def test_a_wrong_spec_names_the_file_the_field_and_the_fix(tmp_path, changes, problem):
    (path := tmp_path / "spec.json").write_text(json.dumps(SPEC | changes))
    with pytest.raises(WrongRequest) as raised:
        load_spec(path)
    assert str(raised.value).startswith(f"{path}: {problem}")


@pytest.mark.parametrize(
    ("text", "problem"),
    [
        (f"{CLEAN}description: again\n", "line 12: the key 'description' appears twice"),
        ("", "it is empty"),
        ("a: " + "[" * 100 + "]" * 100, "nested more than 32 levels"),
        ("#" * (1 << 20) + "\n", "larger than the limit"),
    ],
    ids=["duplicate", "empty", "deep", "large"],
)
def test_a_file_that_is_no_spec_is_refused(tmp_path, text, problem):
    (path := tmp_path / "spec.yaml").write_text(text)
    with pytest.raises(WrongRequest, match=problem):
        load_spec(path)


def test_short_forms_and_the_command_lines_spellings_are_sent_in_full():
    short = {
        "input_bck": "s3://in",
        "input_format": {"objnames": ["a.tgz"]},
        "output_shard_size": "1.5 GiB",
        "algorithm": {"kind": "content", "ext": ".cls", "contentkeytype": "int"},
        "config": {"missing_shards": "warn"},
    }
    assert load_spec(SPEC | short).to_request() == {
        "description": "",
        "input_bck": {"name": "in", "provider": "aws"},
        "input_format": {"objnames": ["a.tgz"]},
        "input_extension": ".tgz",
        "output_bck": {"name": "out", "provider": "ais"},
        "output_format": "part-{00..02}.tar",
        "output_shard_size": "1.5GiB",
        "algorithm": {"kind": "content", "decreasing": False, "extension": ".cls", "content_key_type": "int"},
        "Config": {"missing_shards": "warn"},
    }


@pytest.mark.parametrize(
    ("output_to", "uri", "names"),
    [
        ("None", "ais://out/", "part-{00..02}.tar"),
        ("s3://data", "s3://data/", "part-{00..02}.tar"),
        ("s3://data/runs/a:1+0", "s3://data/runs/a:1+0/", "runs/a:1+0/part-{00..02}.tar"),
        ("ais://@remote#team/data/runs", "ais://@remote#team/data/runs/", "runs/part-{00..02}.tar"),
        ("aws://data/runs/", "s3://data/runs/", "runs/part-{00..02}.tar"),
    ],
)
def test_the_output_can_be_sent_elsewhere(output_to, uri, names):
    spec = load_spec(SPEC, output_to)
    assert (spec.output_uri, spec.output_format) == (uri, names)


@pytest.mark.parametrize("output_to", ["data/runs", "s4://data", "s3://data/{0..1}/", "s3://data/a//b", "s3://d/../x"])
def test_a_wrong_output_is_refused(output_to):
    with pytest.raises(WrongRequest, match=r"^output_to: "):
        load_spec(SPEC, output_to)


@pytest.mark.parametrize(
    ("uri", "namespace"),
    [
        ("ais://@remote/in", ("remote", "")),
        ("ais://@remote#team/in/", ("remote", "team")),
        ("ais://#team/in", ("", "team")),
    ],
)
def test_a_bucket_may_be_in_another_cluster_or_a_namespace(uri, namespace):
    bucket = load_spec(SPEC | {"input_bck": uri}).to_request()["input_bck"]
    assert (bucket["name"], tuple(bucket["namespace"].values())) == ("in", namespace)


def test_the_extension_of_aistores_own_examples_is_respelled_with_a_warning(caplog):
    spec = load_spec(SPEC | {"extension": ".tgz", "input_format": "a-{0..1}", "output_format": "b-{0..1}"})
    sent = server.Spec(spec.to_request())
    assert (sent.inputs, sent.output_names(1)) == (["a-0.tgz", "a-1.tgz"], ["b-0.tgz"])
    assert spec.input_names == {"template": "a-{0..1}.tgz"}
    assert "no longer reads 'extension'" in caplog.text


@pytest.mark.parametrize(("host", "warned"), [("10.0.0.7:80", True), ("localhost", True), ("keys.example.com", False)])
def test_a_key_file_on_a_private_address_is_warned_of(host, warned):
    spec = load_spec(SPEC | {"ekm_file": f"http://{host}/keys.json", "output_shard_size": "1MB"})
    assert bool(spec.warnings) is warned


def test_every_shipped_spec_is_one_that_the_server_reads():
    files = list((Path(__file__).parents[2] / "include" / "dsort").iterdir())
    assert files
    for file in files:
        assert server.Spec(load_spec(f"dsort/{file.name}").to_request()).inputs


@given(st.lists(st.sampled_from([*"a-{}@%d1", "..", "{0..2}", "{01..10..3}", "@02", "%03d"]), max_size=5).map("".join))
def test_a_template_that_we_accept_means_the_same_to_the_server(text):
    try:
        template = NameTemplate.parse(text)
    except ValueError:
        return
    names = server.Names(text)
    assert template.first == next(iter(names))
    assert template.count == names.count or not template.bounded
    assert all(name in template for name, _ in zip(names, range(50), strict=False))
    assert f"{template.first}x" not in template
