import re
import subprocess
import sys
from datetime import timedelta

import pytest

from mlfleet.core.errors import WrongRequest
from mlfleet.core.identity import Owner, OwnerTags
from mlfleet.slurm.jobs.model import JobRecord, token
from mlfleet.slurm.jobs.request import load_request
from mlfleet.slurm.jobs.rest_options import job_description
from mlfleet.slurm.jobs.submission import prepare, read_exit_files

SCRIPT = "#!/bin/sh\necho Grüße\n"
TAGS = OwnerTags(owner=Owner(deployment="prod", dag_id="dag", task_id="job", run_id='a "run" {1}'), request_hash="1")
TOKEN = token(TAGS.owner, 3)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("line_end", ["\n", "\r\n"])
def test_a_script_loads_however_it_was_saved(tmp_path, encoding, line_end):
    (path := tmp_path / "my job.sh").write_bytes(SCRIPT.replace("\n", line_end).encode(encoding))
    assert load_request(path, None, None).script == load_request(str(path), None, None).script == SCRIPT


@pytest.mark.parametrize("text", ["\ufeff#!/bin/sh\r\necho Grüße\r\n", "\n    #!/bin/sh\n    echo Grüße\n    "])
def test_a_script_may_be_pasted_or_indented(text):
    assert load_request(text, None, None).script == SCRIPT


def test_directives_end_at_the_first_command_and_give_way_to_options():
    script = (
        "#!/bin/sh\n#SBATCH -N2 -p gpu --time 10  # ten minutes\n\n# note\n#SBATCH --job-name='a b' --no-requeue\n"
        "##SBATCH --mem=1\n#SBATCH --exclusive --qos=low\ntrue\n#SBATCH --wait\n"
    )
    options = {"--time": timedelta(seconds=61), "requeue": True, "exclusive": False, "qos": None, "exclude": ["a", "b"]}
    expected = {"nodes": "2", "partition": "gpu", "job-name": "a b", "time": "2", "requeue": True, "exclude": "a,b"}
    assert load_request(script, options, None).options == expected


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"script": "echo hi\necho ho"}, "no interpreter line"),
        ({"script": "#!\ntrue"}, "no interpreter line"),
        ({"script": "missing.sh"}, "missing.sh: cannot read it.*starts with #!"),
        ({"script": None}, "give a script"),
        ({"script": "#!/bin/sh\n\0"}, "not plain text"),
        ({"script": "#!/bin/sh\n" + "#" * (1 << 20)}, "limit of 1 MiB"),
        ({"script": "#!/bin/sh\n#SBATCH --wait\n"}, "wait cannot be used"),
        ({"script": "#!/bin/sh\n\n#SBATCH -Z\n"}, "line 3: '-Z'"),
        ({"script": "#!/bin/sh\n#SBATCH hetjob\n"}, "heterogeneous"),
        ({"options": {"N": 2}}, "write 'nodes'"),
        ({"options": {"gpus_per_node": 2}}, "write it like gpus-per-node"),
        ({"options": {"wai": True}}, "short for 'wait'"),
        ({"options": {"arr": "1-2"}}, "short for 'array'"),
        ({"options": {"partition": "a\n#SBATCH --wait"}}, "one line"),
        ({"options": {"partition": {"a": 1}}}, "not a dict"),
        ({"options": {"output": True}}, "not a bool"),
        ({"options": {"array": "5-1"}}, "array: cannot read"),
        ({"options": {"array": "0-3999999"}}, "limit of 100,000"),
        ({"options": ["--nodes=2"]}, "options: give a mapping"),
        ({"environment": {"A;B": "1"}}, "cannot name a variable"),
        ({"environment": {"A": None}}, "environment: A"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_input_is_refused_with_its_cause(arguments, message):
    with pytest.raises(WrongRequest, match=message):
        load_request(**{"script": SCRIPT, "options": None, "environment": None} | arguments)


@pytest.mark.parametrize(
    ("time", "minutes"), [("5", 5), ("5:01", 6), ("1:02:00", 62), ("1-2", 1560), ("1-2:03", 1563), ("1-0:0:1", 1441)]
)
def test_rest_reads_times_as_sbatch_does(time, minutes):
    assert job_description({"time": time})["time_limit"]["number"] == minutes


def test_rest_keeps_both_kinds_of_gres_and_refuses_what_it_cannot_send():
    job = job_description({"gres": "nic:1", "gpus-per-node": "a100:8", "mem": "2g", "exclusive": True})
    assert (job["tres_per_node"], job["memory_per_node"]["number"]) == ("gres/nic:1,gres/gpu:a100:8", 2048)
    for options, message in [({"partiton": "a"}, "did you mean 'partition'"), ({"mem": "lots"}, "mem: cannot read")]:
        with pytest.raises(WrongRequest, match=message):
            job_description(options)


def test_the_comment_keeps_the_users_text_and_our_label_and_must_fit():
    request = load_request(SCRIPT, {"comment": "cost centre {7}", "array": "1-9:2,3"}, None)
    record = prepare(request, TOKEN, TAGS, "/jobs/100%").as_record(12, None)
    assert record.comment.startswith("cost centre {7} ")
    assert (record.token, record.array_size, record.owner_tags) == (TOKEN, 5, TAGS)
    assert record.output_path == f"/jobs/100%/{TOKEN}.12.%a.out"
    with pytest.raises(WrongRequest, match="over Slurm's 1024 bytes"):
        prepare(load_request(SCRIPT, {"comment": "x" * 1000}, None), TOKEN, TAGS, "/jobs")


def test_file_name_patterns_are_filled_as_slurm_fills_them():
    facts = {"job_id": 7, "index": "2", "element_id": 9, "name": "fit", "user": "ann", "nodes": "gpu-[03-05],x"}
    record = JobRecord(state="RUNNING", work_dir="/w", output="%x/%u-%A_%3a-%j-%N-%%.log", error="/e", **facts)
    assert record.log_paths == ["/w/fit/ann-7_002-9-gpu-03-%.log", "/e"]


def run_batch_script(text, folder):
    env = {"PATH": "/usr/bin:/bin", "SLURM_JOB_ID": "12", "SLURM_JOB_NODELIST": "n[1-2]", "TMPDIR": str(folder)}
    (folder / "batch").write_text(text)
    return subprocess.run(["sh", "batch"], cwd=folder, env=env, input="given", capture_output=True, text=True)


def test_the_batch_script_runs_any_interpreter_and_leaves_its_exit_status(tmp_path):
    script = f"#!{sys.executable} -IS\nimport os\nprint(input(), repr(os.environ['PATH']))\nraise SystemExit(3)"
    done = run_batch_script(
        prepare(load_request(script, {}, {"PATH": "'\r\n"}), TOKEN, TAGS, str(tmp_path)).script, tmp_path
    )
    assert (done.returncode, done.stdout) == (3, 'given "\'\\r\\n"\n')
    [record], _ = read_exit_files((tmp_path / f"{TOKEN}.12.exit").read_text(), 12)
    assert (record.job_id, record.state, record.exit_code, record.nodes) == (12, "FAILED", 3, "n[1-2]")
    assert len(list(tmp_path.iterdir())) == 2


def test_a_batch_script_that_was_cut_short_neither_runs_nor_succeeds(tmp_path):
    whole = prepare(load_request("#!/bin/sh\necho ran\n", {}, {}), TOKEN, TAGS, "/no/such/folder").script
    assert (done := run_batch_script(whole, tmp_path)).returncode == 0
    assert (done.stdout, done.stderr) == ("ran\n", "")
    for line in list(re.finditer("\n", whole))[1:-1]:
        done = run_batch_script(whole[: line.end()], tmp_path)
        assert (bool(done.returncode), done.stdout) == (True, "")


@pytest.mark.long
def test_jobs_need_no_google_package():
    code = (
        "import sys; sys.modules.update(dict.fromkeys(['google.auth', 'google.cloud', 'googleapiclient']))\n"
        "from mlfleet.slurm import SlurmJobOperator, system; system.SYSTEM.kinds()\n"
        "assert not [name for name in sys.modules if name.startswith('mlfleet.slurm.google')]"
    )
    subprocess.run([sys.executable, "-c", code], check=True)
