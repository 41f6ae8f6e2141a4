"""The queue through sbatch, squeue and their kin, wherever they run.

It reads text rather than ``--json``, which before 24.05 ignores every filter and lists the whole cluster.
"""

from __future__ import annotations

import asyncio
import re
import secrets
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from datetime import UTC, datetime

from mlfleet.core.errors import FleetError, TryAgain
from mlfleet.slurm.controller import Refused, replies
from mlfleet.slurm.controller.commands import CANNOT_RUN, Commands, Finished
from mlfleet.slurm.jobs.files import ClusterFiles
from mlfleet.slurm.jobs.model import JobRecord
from mlfleet.slurm.jobs.refusals import submission_error
from mlfleet.slurm.jobs.request import as_arguments
from mlfleet.slurm.jobs.submission import PRIVATE_UMASK, Submission, umask_variables

_COMMON_FIELDS = ("State", "Partition", "NodeList", "WorkDir")
_SQUEUE_FIELDS = (
    *("JobID", "ArrayJobID", "ArrayTaskID", "Name", "UserName", "Comment", "Reason", "admin_comment", *_COMMON_FIELDS),
    *("SubmitTime", "StartTime", "EndTime", "exit_code", "RestartCnt", "STDOUT", "STDERR"),
    *("HetJobID", "HetJobOffset"),
)
#: Each with squeue's name for it.
_SACCT_FIELDS = (
    {"JobIDRaw": "JobID", "JobID": "ArrayJobID", "JobName": "Name", "User": "UserName", "AdminComment": "admin_comment"}
    | {field: field for field in _COMMON_FIELDS}
    | {"Submit": "SubmitTime", "Start": "StartTime", "End": "EndTime", "ExitCode": "exit_code"}
)
#: A filter in the user's profile would hide a job, which would then pass for forgotten.
_FILTERS = (
    *(f"SQUEUE_{name}" for name in ("ACCOUNT", "LICENSES", "NAMES", "PARTITION", "QOS", "USERS", "FORMAT", "PRIORITY")),
    *(f"SCANCEL_{name}" for name in ("ACCOUNT", "BATCH", "INTERACTIVE", "NAME", "PARTITION", "QOS", "STATE", "USER")),
)
_ENV = (*(f"-u{name}" for name in _FILTERS), "SLURM_TIME_FORMAT=%s", "SLURM_BITSTR_LEN=0")
_USAGE_ERROR = 255
_SUBMISSION_FAILED = "Batch job submission failed: "
#: For an unknown option, sbatch gives its whole path.
_SBATCH_PREFIX = re.compile(r"^(.*/)?sbatch: (error: |fatal: )?", re.MULTILINE)
#: A fatal error that is about the installation. sbatch also ends so for options that exclude each other.
_CANNOT_START = re.compile(r"fatal: .*(configuration (source|file)|plugin)")
_NOTHING = ("(null)", "N/A", "None", "None assigned")


class CommandQueue:
    def __init__(self, commands: Commands) -> None:
        self._commands = commands
        self.files = ClusterFiles(commands)
        self._site: tuple[list[str], list[str]] | None = None

    async def jobs_dir(self) -> str:
        return await self.files.jobs_dir()

    async def submit_held(self, submission: Submission) -> int:
        options = as_arguments(submission.options)
        script = submission.script.encode()
        self._site = self._site or await self._read_site()
        pinned, env = self._site
        arguments = ("--hold", "--parsable", "--ignore-pbs", *pinned, *options)
        done = await self._commands.run("sbatch", *arguments, env=env, stdin=script)
        if done.status:
            raise self._submission_error(done)
        if not (ids := re.findall(rb"^([0-9]+)(?:;\S+)?$", done.stdout, re.MULTILINE)):
            raise TryAgain(f"{self._commands.where('sbatch')} gave no job id")
        return int(ids[-1])

    async def release(self, job_id: int) -> None:
        await self._commands.output("scontrol", "release", f"{job_id:d}")

    async def cancel(self, job_ids: Collection[int]) -> None:
        done = await self._commands.run("scancel", *(f"{job_id:d}" for job_id in job_ids), env=_ENV)
        # Its exit status can be an error number, or 0 whatever happened, so the message decides.
        error = replies.error_for(done.message, self._commands.where("scancel"))
        if not isinstance(error, Refused):
            raise error
        if done.status and not replies.job_is_gone(error):
            raise self._commands.error("scancel", done)

    async def listing(self, *, everyone: bool = False) -> list[JobRecord]:
        return await self._squeue(*([] if everyone else ["--me"]))

    async def read(self, job_id: int) -> list[JobRecord]:
        return await self._squeue(f"--jobs={job_id:d}")

    async def accounted(self, job_id: int) -> list[JobRecord]:
        separator = _separator()
        layout = ("--noheader", "--parsable", f"--delimiter={separator}", f"--format={','.join(_SACCT_FIELDS)}")
        done = await self._commands.run(
            "sacct", "--allocations", "--duplicates", f"--jobs={job_id:d}", *layout, env=_ENV
        )
        if done.status in CANNOT_RUN or "accounting storage is disabled" in done.message:
            return []
        if done.status:
            raise self._commands.error("sacct", done)
        return [_from_sacct(row) for row in _rows(done.stdout, separator, list(_SACCT_FIELDS))]

    async def _read_site(self) -> tuple[list[str], list[str]]:
        """Return the options and the variables that every submission gets."""
        with replies.reading():
            federation = (await self._commands.output("scontrol", "show", "federation")).decode(errors="replace")
        # A sibling could take the job, and this connection would see neither its end nor its files.
        pinned = [f"--clusters={name}" for name in re.findall(r"^Self: +([^:\s]+):", federation, re.MULTILINE)]
        umask = re.search(rb"^[0-7]{3,4}$", (await self._commands.shell("umask")).stdout, re.MULTILINE)
        return pinned, umask_variables(umask[0].decode() if umask else PRIVATE_UMASK)

    def _submission_error(self, done: Finished) -> FleetError:
        where, text = self._commands.where("sbatch"), _SBATCH_PREFIX.sub("", done.message)
        remarks, failed, verdict = text.rpartition(_SUBMISSION_FAILED)
        if failed:
            return submission_error(verdict, remarks, where)
        said_by_sbatch = text != done.message and not _CANNOT_START.search(done.message)
        if said_by_sbatch and (done.status == _USAGE_ERROR or re.search("fatal: |cli_filter", done.message)):
            return Refused(f"{where}: {replies.one_line(text)}")
        return self._commands.error("sbatch", done)

    async def _squeue(self, *which: str) -> list[JobRecord]:
        separator = _separator()
        layout = "--Format=" + ",".join(f"{field}:{separator}" for field in _SQUEUE_FIELDS)
        text = b""
        with replies.reading(), replies.excusing_a_gone_job():
            text = await self._commands.output(
                "squeue", "--all", "--states=all", "--noheader", *which, layout, env=_ENV
            )
        return await asyncio.to_thread(lambda: [_from_squeue(row) for row in _rows(text, separator, _SQUEUE_FIELDS)])


def _separator() -> str:
    # New each time, so that no job's name or comment can hold it.
    return f"~{secrets.token_hex(6)}~"


def _rows(output: bytes, separator: str, fields: Sequence[str]) -> Iterator[dict[str, str]]:
    *values, rest = output.decode(errors="replace").split(separator)
    if len(values) % len(fields) or (values and rest.strip()):
        raise TryAgain("Slurm's list of jobs was cut short")
    for start in range(0, len(values), len(fields)):
        row = dict(zip(fields, values[start : start + len(fields)], strict=True))
        row[fields[0]] = row[fields[0]].rpartition("\n")[2]
        yield {field: "" if value in _NOTHING and "Name" not in field else value for field, value in row.items()}


def _from_squeue(row: dict[str, str]) -> JobRecord:
    exit_code, signal = _exit_status(row["exit_code"])
    return JobRecord(
        job_id=int(row["HetJobID"] or row["ArrayJobID"] or row["JobID"]),
        index=f"+{row['HetJobOffset']}" if row["HetJobID"] else row["ArrayTaskID"],
        element_id=int(row["JobID"]),
        name=row["Name"],
        user=row["UserName"],
        comment=row["Comment"],
        state=replies.job_state([row["State"]]),
        reason=row["Reason"],
        admin_comment=row["admin_comment"],
        partition=row["Partition"],
        nodes=row["NodeList"],
        submitted_at=_moment(row["SubmitTime"]),
        started_at=_moment(row["StartTime"]),
        ended_at=_moment(row["EndTime"]),
        exit_code=exit_code,
        signal=signal,
        restarts=int(row["RestartCnt"] or 0),
        work_dir=row["WorkDir"],
        output=row["STDOUT"],
        error=row["STDERR"],
    )


def _from_sacct(row: dict[str, str]) -> JobRecord:
    array_id, _, index = row["JobID"].partition("_")
    same = dict.fromkeys(_SQUEUE_FIELDS, "") | {_SACCT_FIELDS[field]: value for field, value in row.items()}
    leader, _, offset = row["JobID"].partition("+")
    same |= {"HetJobID": leader if offset else "", "HetJobOffset": offset}
    record = _from_squeue(same | {"ArrayJobID": array_id if index else "", "ArrayTaskID": index.strip("[]")})
    return replace(record, state=row["State"].partition(" ")[0])  # It can be "CANCELLED by 1000".


def _exit_status(text: str) -> tuple[int, int]:
    """Read ``code:signal``, or the wait status that squeue prints in 22.05."""
    code, colon, signal = text.partition(":")
    if colon:
        return int(code), int(signal)
    status = replies.number(int(code or 0))
    return (0, status & 0x7F) if status & 0x7F else (status >> 8, 0)


def _moment(text: str) -> datetime | None:
    return datetime.fromtimestamp(int(text), UTC) if text.isdecimal() else None
