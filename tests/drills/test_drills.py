import subprocess
import sys
from types import SimpleNamespace

import pytest

from mlfleet.cli import main
from mlfleet.sandbox.drills.catalogue import ALL_DRILLS, DRILLS, Case, Subject
from mlfleet.sandbox.drills.services import Services
from mlfleet.sandbox.drills.trial import Trial
from mlfleet.sandbox.sagemaker import Phase
from tests.slurm.controller.lab import require_slurm


def drill(folder, *arguments):
    """Return the command's output, and its table as counts by drill and operator."""
    command = [sys.executable, "-m", "mlfleet", "drill", *arguments]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    rows = [words for line in done.stdout.splitlines() if len(words := line.split()) == 8 and words[-1].isdigit()]
    return {(name, operator): [int(count) for count in counts] for name, operator, _, *counts in rows}


@pytest.mark.live
def test_every_count_is_zero_after_a_mark_a_kill_a_clear_and_a_quick_resume(tmp_path, machine_to_myself):
    names = ("mark_failed", "worker_killed_after_create", "clear_with_changed_request", "resume_race")
    with machine_to_myself():
        counts = drill(tmp_path, *names)
    assert counts == {(name, operator): [0] * 5 for name in names for operator in ("sagemaker", "dsort")}


@pytest.mark.live
@pytest.mark.exhaustive
@pytest.mark.timeout(2700)
def test_every_count_is_zero_for_us_and_the_drills_catch_the_stock_operator(tmp_path, machine_to_myself):
    require_slurm()
    with machine_to_myself():
        counts = drill(tmp_path, "--compare-stock", "--slurm")
    ours = {case: found for case, found in counts.items() if case[1] != "stock"}
    cases = [(each.name, operator) for each in DRILLS for operator in ("sagemaker", "dsort")]
    assert ours == {case: [0] * 5 for case in (*cases, *((each.name, "slurm") for each in ALL_DRILLS))}
    # The stock operator stops too little, never too much. Each of the other counts can be other than zero.
    stock = [sum(each) for each in zip(*(found for case, found in counts.items() if case[1] == "stock"), strict=True)]
    assert all(stock[:4])


@pytest.mark.timeout(60)
def test_a_job_that_a_later_try_starts_is_finished_too(aws):
    case, services = Case(DRILLS[0], Subject.STOCK), Services(aws, None)
    trial = Trial(case, SimpleNamespace(check_running=lambda: None), services)

    def state():
        return "running" if trial.work()[-1].live else "success"

    trial.run = SimpleNamespace(state=state, task=lambda _: {"state": state()})
    services.sagemaker.add_job(case.code, script=[Phase("Training")])
    trial.finish_newest_job()
    services.sagemaker.add_job(f"{case.code}-again", script=[Phase("Training")])
    trial.await_end()
    assert [job.succeeded for job in trial.work()] == [True, True]


def test_a_mistyped_drill_is_refused_with_the_nearest(capsys):
    assert main(["drill", "mark_faild"]) == 1
    assert "unknown drill 'mark_faild'; did you mean 'mark_failed'?" in capsys.readouterr().err
