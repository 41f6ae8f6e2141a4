"""The runner as a program: what a script sees under it, and what it leaves."""

import json
import os
import random
import signal
import subprocess
import sys

import psutil
import pytest

from mlfleet.sandbox.processes import wait_until
from mlfleet.testjobs import runner
from mlfleet.testjobs.runner.console import Console
from mlfleet.testjobs.runner.records import Lines, Recorded

AWKWARD = {"url": "https://h/m?v=1&sig=2", "sizes": [64, 32], "words": "a b", "empty": "", "q": "it's $(ü)"}


class Rank:
    """A runner that prints to a file, as it would to a container's log."""

    def __init__(self, folder, text, /, script="train.py", env=(), **settings):
        self.folder = folder
        folder.mkdir(exist_ok=True)
        (folder / script).write_text(text)
        (folder / "settings.json").write_text(runner.Settings(script=script, **settings).document())
        command = ["sh", runner.STARTER, runner.SETTINGS_OPTION, "settings.json"]
        env = {"PATH": f"{os.path.dirname(sys.executable)}:{os.defpath}", "SM_OUTPUT_DIR": str(folder), **dict(env)}
        with (folder / "console").open("wb") as console:
            self.process = subprocess.Popen(command, cwd=folder, env=env, stdout=console, stderr=subprocess.STDOUT)

    @property
    def console(self):
        return (self.folder / "console").read_bytes().decode(errors="replace")

    def wait_for(self, text):
        wait_until(lambda: text in self.console, text)

    def finish(self):
        self.status = self.process.wait(60)
        self.lines, self.last = read(self.console.split("\n"))
        self.record = self.last.record
        return self


def read(entries, rank=None):
    console = Console()
    parts = console.read("stream", entries) + console.finish()
    lines = [part for part in parts if isinstance(part, Lines) and part.rank is not None and rank in (None, part.rank)]
    records = [part for part in parts if isinstance(part, Recorded) and rank in (None, part.record.rank)]
    return [line for part in lines for line in part.lines], records[-1]


def is_gone(pid):
    return not psutil.pid_exists(pid) or psutil.Process(pid).status() == psutil.STATUS_ZOMBIE


def test_the_script_gets_its_arguments_whole_and_its_status_is_recorded(tmp_path):
    text = "import json, os, sys\nprint(json.dumps([sys.argv, os.environ['SM_HP_URL'], os.environ['A']]))\nsys.exit(3)"
    rank = Rank(tmp_path, text, hyperparameters=AWKWARD, variables={"A": "é"}).finish()
    argv = ["train.py", "--empty", "", "-q", "it's $(ü)", "--sizes", "[64, 32]", "--url", AWKWARD["url"]]
    assert json.loads(rank.lines[0]) == [[*argv, "--words", "a b"], AWKWARD["url"], "é"]
    assert (rank.status, rank.record.status, rank.last.whole) == (3, 3, True)
    assert rank.record.packages["pytest"] == pytest.__version__


def test_a_users_module_named_like_the_standard_librarys_does_not_reach_the_runner(tmp_path):
    (tmp_path / "select.py").write_text("WORD = 'mine'")
    (tmp_path / "json.py").write_text("raise SystemExit(9)")
    (tmp_path / "train.py").write_text("print('ran')")
    (tmp_path / "s").write_text(runner.Settings(script="train.py").document())
    (tmp_path / runner.PROGRAM.name).write_bytes(runner.PROGRAM.read_bytes())
    command = [sys.executable, runner.PROGRAM.name, runner.SETTINGS_OPTION, "s"]
    assert "[rank0]> ran\n" in subprocess.check_output(command, cwd=tmp_path, env={"PYTHONPATH": tmp_path}, text=True)


PRINTED = ["loss: nan", "  indented\t#011 [1,0]<stdout>:x", "é " * 9000 + "end", "", "\r1%\r2%", "no line end"]
PRINTS = f"""
import sys, time
print("loss:", end=" "); time.sleep(1.3); print("nan")
sys.stdout.write("\\n".join({PRINTED[1:]!r}))
"""


def test_slow_and_long_lines_come_back_whole_and_a_lost_one_is_noticed(tmp_path):
    rank = Rank(tmp_path, PRINTS).finish()
    entries = [line.strip(" ") for line in rank.console.split("\n")]
    assert max(len(entry.encode()) for entry in entries) < 4096
    assert (read(entries)[0], read(entries)[1].whole) == (PRINTED, True)
    assert not read([entry for entry in entries if "nan" not in entry])[1].whole


def test_lines_survive_mpirun_and_the_toolkit_wherever_those_cut_them(tmp_path):
    def env(rank):
        return {f"OMPI_COMM_WORLD_{name}": str(n) for name, n in {"RANK": rank, "SIZE": 2, "LOCAL_RANK": 1}.items()}

    ranks = [Rank(tmp_path / str(n), f"for i in range(50): print(f'loss{n}={{i}}')", env=env(n)) for n in (0, 1)]
    printed = [each.process.wait(60) or each.console for each in ranks]
    for seed in range(50):
        chance, left, relayed, entries = random.Random(seed), list(printed), "", []
        while any(left):
            number, size = chance.randrange(2), chance.randrange(1, 90)
            block, left[number] = left[number][:size], left[number][size:]
            relayed += "".join(f"[1,{number}]<stdout>:{line}" for line in block.splitlines(keepends=True))
        while relayed:
            size = chance.randrange(1, 300)
            entries, relayed = entries + relayed[:size].strip().split("\n"), relayed[size:]
        for number in (0, 1):
            lines, last = read(filter(None, entries), number)
            assert (lines, last.whole) == ([f"loss{number}={i}" for i in range(50)], True), seed


def test_what_the_script_leaves_behind_is_ended_but_a_filter_may_finish(tmp_path):
    text = "#!/bin/bash\nsleep 300 & echo $!\nsetsid sleep 300 >/dev/null 2>&1 & echo $!\n"
    rank = Rank(tmp_path, text + "exec > >(cat | tac)\necho loss=0.5", "train.sh").finish()
    assert (rank.status, rank.lines[2:], rank.last.whole) == (0, ["loss=0.5"], True)
    assert all(is_gone(int(pid)) for pid in rank.lines[:2])


def test_a_killed_runner_takes_the_script_and_its_children_along(tmp_path):
    rank = Rank(tmp_path, "sleep 300 &\necho $$ $!\necho up\nwait", "train.sh")
    rank.wait_for("up")
    rank.process.kill()
    pids = rank.finish().lines[0].split()
    wait_until(lambda: all(is_gone(int(pid)) for pid in pids), "the script to end")
    assert (rank.record.status, rank.last.whole) == (None, False)


def test_signals_reach_the_script(tmp_path):
    text = "import signal, time\nsignal.signal(signal.SIGUSR1, lambda *_: print('saved'))\nprint('up')\ntime.sleep(300)"
    rank = Rank(tmp_path, text)
    rank.wait_for("> up")
    rank.process.send_signal(signal.SIGUSR1)
    rank.wait_for("saved")
    rank.process.terminate()
    rank.finish()
    assert (rank.status, rank.record.status, rank.record.stopped, rank.lines) == (143, -15, True, ["up", "saved"])


def test_a_script_is_not_started_without_its_launcher(tmp_path):
    rank = Rank(tmp_path, "open('ran', 'w')", distribution="torchrun").finish()
    assert (rank.status, rank.record.not_launched, (tmp_path / "ran").exists()) == (1, True, False)


def test_with_no_python_it_says_so(tmp_path):
    done = subprocess.run(["/bin/sh", runner.STARTER], env={"PATH": str(tmp_path)}, capture_output=True, text=True)
    assert (done.returncode, "needs Python 3.6 or later" in done.stderr) == (127, True)


QUIET_BESIDE_A_TALKER = """
import os, time
def stuck_in_allreduce():
    time.sleep(300)
if os.environ["SM_CURRENT_HOST"] == os.environ["TALKER"]:
    for step in range(25):
        print("step", step); time.sleep(0.2)
stuck_in_allreduce()
"""


@pytest.mark.long
@pytest.mark.parametrize("shared_folder", [True, False])
def test_silence_is_that_of_all_ranks_and_each_gives_its_stack(tmp_path, shared_folder):
    hosts = [f"127.77.{os.getpid() % 250}.{number}" for number in (1, 2)]
    ranks = [
        Rank(
            tmp_path / host,
            QUIET_BESIDE_A_TALKER,
            env={"SM_HOSTS": json.dumps(hosts), "SM_CURRENT_HOST": host, "TALKER": hosts[1]},
            silence_timeout=2,
            folder=str(tmp_path) if shared_folder else None,
        )
        for host in hosts
    ]
    ranks[1].wait_for("step 24")
    assert ranks[0].process.poll() is None
    for rank in ranks:
        assert rank.process.wait(60) == 128 + signal.SIGABRT
        assert "in stuck_in_allreduce" in rank.console
    assert '"silent_for":2' in ((tmp_path / "0.json").read_text() if shared_folder else ranks[0].console)
