"""Run tests one after another on this machine. Each gets the jobs that ``next_step`` asks for."""

from __future__ import annotations

import asyncio
import re
import shutil
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from mlfleet.core.clock import utcnow
from mlfleet.core.identity import Owner
from mlfleet.core.reconcile.goal import Terms
from mlfleet.testjobs import s3
from mlfleet.testjobs.history.store import Past
from mlfleet.testjobs.judge.evidence import judge_job
from mlfleet.testjobs.judge.verdicts import blocked, judge
from mlfleet.testjobs.local.evidence import LocalEvidence
from mlfleet.testjobs.local.job import CODE, LocalJob, LocalTest
from mlfleet.testjobs.local.plan import obstacle
from mlfleet.testjobs.local.processes import End, run_together
from mlfleet.testjobs.matrix.model import Cell
from mlfleet.testjobs.matrix.needs import MODEL_CHANNEL
from mlfleet.testjobs.model import Expectation, JobEnding, JobSummary, Outcome, Result, RunSettings, Verdict
from mlfleet.testjobs.run.journal import Journal
from mlfleet.testjobs.run.policy import next_step
from mlfleet.testjobs.runner.mlfleet_runner import LINE, MORE, MPI_END

_TAG = re.compile(rf"\[rank([0-9]+)\][{LINE}{MORE}] ?")
_INTERRUPTED = "the command was interrupted before this test had ended"
_NOT_COMPARED = "Only the limits were checked: a run on this machine is not compared with earlier runs"


@dataclass
class LocalRun:
    """``say`` is given a test's name and a change in its state; ``show`` is given what the scripts print."""

    run: Owner
    settings: RunSettings
    tests: Mapping[str, LocalTest]
    say: Callable[[str, str], None]
    show: Callable[[str], None]
    is_interrupted: Callable[[], bool]
    _results: dict[str, Result] = field(default_factory=dict)

    def results(self, picked: Sequence[Cell]) -> Iterator[Result]:
        """Run the tests in the given order, in which each comes after the one that it needs."""
        for number, cell in enumerate(picked, 1):
            result = self._results[cell.name] = self._result(cell, self._expectation(cell, number))
            self.say(cell.name, result.verdict.capitalize() + " on retry" * result.passed_on_retry)
            yield result

    def _expectation(self, cell: Cell, number: int) -> Expectation:
        return Expectation(
            **cell.model_dump(include={"name", "family", "owner", "tags", "quarantine", "retries", "junit"}),
            needs=cell.needs or "",
            runs_on="local",
            instance_type="local",
            instances=cell.instances,
            runner=True,
            variables=self.settings.variables | cell.axis_values,
            thresholds=cell.metrics,
            folder=f"{self.settings.folder}/{number}-{s3.slug(cell.name, 60)}/",
        )

    def _result(self, cell: Cell, test: Expectation) -> Result:
        if self.is_interrupted():
            return Result(test=test, verdict=Verdict.STOPPED, reason=_INTERRUPTED, interrupted=True)
        if reason := obstacle(cell):
            return Result(test=test, verdict=Verdict.BLOCKED, reason=reason)
        local = self.tests[cell.name]
        if cell.needs:
            needed = self._results[cell.needs]
            if needed.verdict is not Verdict.PASSED or not needed.model_uri:
                return blocked(test, needed.verdict)
            # A copy, as a job's channel is: one test must not change what the next one gets.
            model = shutil.copytree(needed.model_uri, Path(test.folder, "input", MODEL_CHANNEL), symlinks=True)
            local = replace(local, channels={**local.channels, MODEL_CHANNEL: Path(model)})
        try:
            return self._experiment(local, test)
        finally:
            shutil.rmtree(Path(test.folder, "input"), ignore_errors=True)

    def _experiment(self, local: LocalTest, test: Expectation) -> Result:
        journal = Journal()
        while not isinstance(step := next_step(test, journal.outcomes, Past(), self.settings), Result):
            for number, order in enumerate(step, journal.next_number):
                self.say(test.name, f"Job {number + 1} ({order.title})" if number else "Running")
                result = self._job(local, test.model_copy(update={"round": number + 1}))
                outcome = Outcome(number=number, order=order, result=result)
                journal = journal.with_outcomes([outcome])
                if result.verdict is Verdict.STOPPED:
                    return journal.billed(result.but(interrupted=True), None)
        # The policy's remarks on baselines would promise one that this machine never builds.
        notes = [_NOT_COMPARED if note.startswith("No baseline yet") else note for note in step.notes]
        return journal.billed(step.but(notes=list(dict.fromkeys(notes))), None)

    def _job(self, local: LocalTest, test: Expectation) -> Result:
        job = LocalJob(local, Path(test.folder, f"job-{test.round}"))
        started_at, several = utcnow(), test.instances * local.ranks_per_host > 1
        try:
            end = run_together(
                job.prepare(),
                job.folder / CODE,
                timeout=local.cell.timeout,
                show=lambda lines: self.show("".join(_labelled(test.name, line, several) for line in lines)),
                is_interrupted=self.is_interrupted,
                secrets_file=job.secrets_file,
            )
        finally:
            job.secrets_file.unlink(missing_ok=True)
            shutil.rmtree(job.folder / CODE, ignore_errors=True)
        ended_at, model = utcnow(), job.gather_model()
        failure, message = {
            End.COMPLETED: (None, ""),
            End.FAILED: (Verdict.TEST_FAILED, "the job failed"),
            End.TIMED_OUT: (Verdict.TEST_FAILED, f"it ran past its timeout of {local.cell.timeout} s"),
            End.INTERRUPTED: (Verdict.STOPPED, _INTERRUPTED),
        }[end]
        summary = JobSummary(
            job_name=job.folder.name,
            status=end.name.replace("_", " ").capitalize(),
            instance_type=test.instance_type,
            instances=test.instances,
            billable_seconds=(ended_at - started_at).total_seconds() * test.instances,
            created_at=started_at,
            started_at=started_at,
            ended_at=ended_at,
            model_uri=model and str(model),
        )
        ending = JobEnding(jobs=[summary], failure=failure, message=message, queue_seconds=0)
        if end is End.INTERRUPTED:
            shutil.rmtree(job.folder, ignore_errors=True)
            return judge(test, ending, {}, [])
        return asyncio.run(judge_job(LocalEvidence(job), test, ending, Terms(owner=self.run, started_at=started_at)))


def _labelled(name: str, line: str, several: bool) -> str:
    if tag := _TAG.match(line):
        name, line = f"{name}[{tag[1]}]" if several else name, line[tag.end() :].removesuffix(MPI_END)
    last_state = line.rstrip().rpartition("\r")[2]  # Of a progress bar.
    return f"{name} | {last_state}\n"
