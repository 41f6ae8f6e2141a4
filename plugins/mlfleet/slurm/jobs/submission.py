"""What is sent to Slurm for a request, and the exit file that the job leaves for when Slurm has forgotten it."""

from __future__ import annotations

import posixpath
import re
import shlex
from dataclasses import dataclass
from datetime import UTC, datetime
from itertools import takewhile

from mlfleet.core.errors import WrongRequest
from mlfleet.core.identity import OwnerTags
from mlfleet.slurm.jobs.model import TERMINATED, UNKNOWN, JobRecord, label
from mlfleet.slurm.jobs.request import JobRequest, Options

_MAX_COMMENT_BYTES = 1024
PRIVATE_UMASK = "0077"

# The braces make a script that was cut short on its way a syntax error, where it would otherwise exit with 0.
# The user's script is a child, so the signals that --signal=B: and scancel --batch send are passed on to it.
# A shell starts such a child with SIGINT ignored, which env undoes.
# Only the user's script gets the user's umask; see ``umask_variables``.
_BATCH_SCRIPT = """#!/bin/sh
{burst_buffer}{{
umask 077
mlfleet_began=$(date +%s) mlfleet_term=0
mlfleet_note() {{
  echo "{token} ${{SLURM_ARRAY_JOB_ID:-$SLURM_JOB_ID}} ${{SLURM_ARRAY_TASK_ID:--}} ${{SLURM_ARRAY_TASK_COUNT:-0}}" \\
    "$SLURM_JOB_ID $1 $mlfleet_term $mlfleet_began $(date +%s) ${{SLURM_RESTART_COUNT:-0}} $SLURM_JOB_NODELIST ." \\
    2>/dev/null >{stem}."${{SLURM_ARRAY_JOB_ID:-$SLURM_JOB_ID}}.${{SLURM_ARRAY_TASK_ID:+$SLURM_ARRAY_TASK_ID.}}exit"
}}
mlfleet_note running
mlfleet_script=$(mktemp) && printf %s {script} >"$mlfleet_script" || exit
exec 9<&0
(
umask "${{SLURM_MLFLEET_UMASK:-077}}"
set --
mlfleet_env=$(command -v env) && $mlfleet_env --default-signal true 2>/dev/null && set -- $mlfleet_env --default-signal
{exports}
exec "$@" {interpreter} "$mlfleet_script" <&9 9<&-
) &
mlfleet_child=$!
for mlfleet_signal in HUP INT QUIT USR1 USR2 URG ALRM XCPU; do
  trap "mlfleet_again=1; kill -s $mlfleet_signal $mlfleet_child 2>/dev/null" $mlfleet_signal
done
trap 'mlfleet_again=1 mlfleet_term=1; kill $mlfleet_child 2>/dev/null' TERM
mlfleet_again=1 mlfleet_status=129
while [ "$mlfleet_again" ] && [ $mlfleet_status -gt 128 ]; do
  mlfleet_again=
  wait $mlfleet_child
  mlfleet_status=$?
done
mlfleet_note $mlfleet_status
rm -f "$mlfleet_script"
exit $mlfleet_status
}}
"""
_EXIT_LINE = re.compile(
    r"^(\S+) ([0-9]+) (-|[0-9]+) ([0-9]+) ([0-9]+) (running|[0-9]+) ([01]) "
    r"([0-9]{1,11}) ([0-9]{1,11}) ([0-9]+) (\S*) \.$",
    re.MULTILINE,
)


@dataclass(frozen=True)
class Submission:
    script: str
    options: Options

    def as_record(self, job_id: int, now: datetime) -> JobRecord:
        """Return what is known of the job once Slurm has given it an id."""
        text = {name: str(value) for name, value in self.options.items()}
        return JobRecord(
            job_id=job_id,
            index=text.get("array", ""),
            name=text["job-name"],
            comment=text["comment"],
            state="PENDING",
            partition=text.get("partition", ""),
            submitted_at=now,
            work_dir=text["chdir"],
            output=text["output"],
            error=text.get("error", ""),
        )


def prepare(request: JobRequest, token: str, owner_tags: OwnerTags, jobs_dir: str) -> Submission:
    given, size = request.options, request.array_size
    stem = posixpath.join(jobs_dir, token)
    comment = f"{given.get('comment', '')} {label(token, size, owner_tags)}".strip()
    if len(comment.encode()) > _MAX_COMMENT_BYTES:
        raise WrongRequest(
            f"The job's comment, which holds the DAG, task and run ids, is over Slurm's {_MAX_COMMENT_BYTES} bytes; "
            "shorten those or the option comment"
        )
    options: Options = {"job-name": f"{owner_tags.owner.task_id[:60]}.{token}"}
    if "output" not in given:
        # Appended to, so that a requeue keeps what the earlier run printed.
        options |= {"output": f"{stem.replace('%', '%%')}.{'%A.%a' if size else '%j'}.out", "open-mode": "append"}
    options |= given | {"comment": comment, "chdir": posixpath.join(jobs_dir, str(given.get("chdir", ".")))}
    options["chdir"] = str(options["chdir"]).removesuffix("/.")
    # The interpreter is named rather than the file run, since a node's temporary folder may be mounted noexec.
    interpreter = request.script.partition("\n")[0].removeprefix("#!").strip().split(maxsplit=1)
    script = _BATCH_SCRIPT.format(
        burst_buffer=_burst_buffer_lines(request.script),
        token=token,
        stem=_quoted(stem),
        script=_quoted(request.script.removesuffix("\n") + "\n"),
        exports="\n".join(f"export {name}={_quoted(value)}" for name, value in request.environment.items()),
        interpreter=shlex.join(interpreter),
    )
    return Submission(script, options)


def umask_variables(scripts_umask: str) -> list[str]:
    """Have Slurm make a job's output for its user alone, and leave the script a umask of its own.

    Slurm opens the output before the script starts. Variables named ``SLURM_*`` arrive even with ``--export=NONE``.
    """
    return [f"SLURM_UMASK={PRIVATE_UMASK}", f"SLURM_MLFLEET_UMASK={scripts_umask}"]


def _burst_buffer_lines(script: str) -> str:
    """The controller reads these itself, and only before the first command of what it is sent."""
    header = takewhile(lambda line: line.lstrip()[:1] in ("", "#"), script.split("\n"))
    return "".join(f"{line}\n" for line in header if re.match(r"#(BB|DW)\w*\s", line))


def _quoted(text: str) -> str:
    # sbatch refuses a script that holds CRLF anywhere, so empty quotes go between the CR and the LF.
    return shlex.quote(text).replace("\r\n", "\r''\n")


def exit_file_pattern(token: str, job_id: int) -> str:
    return f"{token or 'mlfleet-*'}.{job_id:d}.*exit"


def read_exit_files(text: str, job_id: int) -> tuple[list[JobRecord], int]:
    """Return the endings that a job's exit files hold, and the size of its array."""
    # With no token, the pattern also matches the element of any array whose index is this id.
    lines = [line for line in _EXIT_LINE.findall(text) if int(line[1]) == job_id]
    if len({line[0] for line in lines}) != 1:  # With several tokens, two jobs have had this id.
        return [], 0
    records = [
        JobRecord(
            job_id=job_id,
            index=index.strip("-"),
            element_id=int(element_id),
            state=_state(status, terminated=term == "1"),
            nodes=nodes,
            started_at=datetime.fromtimestamp(int(began), UTC),
            ended_at=None if status == "running" else datetime.fromtimestamp(int(ended), UTC),
            exit_code=0 if status == "running" else int(status),
            restarts=int(restarts),
        )
        for _, _, index, _, element_id, status, term, began, ended, restarts, nodes in lines
    ]
    return records, int(lines[0][3])


def _state(status: str, *, terminated: bool) -> str:
    # A script that is cancelled or runs out of time may save its work and exit with 0.
    if status == "running" or (terminated and status == "0"):
        return UNKNOWN
    return TERMINATED if terminated else "COMPLETED" if status == "0" else "FAILED"
