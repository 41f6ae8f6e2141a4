"""Remove the files of old jobs from ``jobs_dir``, a few with each submission.

A job's name does not show whose it is. So each installation lists its own jobs' tokens, as empty files in a folder.
"""

from __future__ import annotations

from mlfleet.slurm.jobs.model import TOKEN
from mlfleet.slurm.jobs.queue import JobQueue

KEEP_DAYS = 30
_PER_SUBMISSION = 20

_ENTER = 'cd -- "$1" && list=".mlfleet-$2-$(id -u)" && shift 2'
_LIST = f"""{_ENTER} && mkdir -p -- "$list" && : >"$list/$1" &&
find "$list" -type f -mtime +{KEEP_DAYS - 1} -printf '%f\\n' | head -n {_PER_SUBMISSION}"""
# A test's models and output data are under hosts, and cannot be made again.
_REMOVE = f"""{_ENTER} || exit
for job; do
  if [ -n "$(find "$job" "$job".* -mtime -{KEEP_DAYS} -print -quit 2>/dev/null)" ]; then
    touch -- "$list/$job"
    continue
  fi
  if [ -d "$job" ]; then
    find "$job" -mindepth 1 -maxdepth 1 ! -name hosts -exec rm -rf -- {{}} +
    find "$job" -depth -type d -empty -delete
  fi
  rm -f -- "$job".*.out "$job".*.exit "$list/$job"
done"""


async def expire_later(queue: JobQueue, jobs_dir: str, installation: str, job_token: str) -> None:
    """List a job for removal, and remove those listed jobs that have left the queue and lain untouched long enough."""
    if not (queue.files and installation):
        return
    listed = await queue.files.shell("list old jobs", _LIST, jobs_dir, installation, job_token)
    if old := set(filter(TOKEN.fullmatch, listed.decode(errors="replace").split())):
        old -= {record.token for record in await queue.listing()}
        await queue.files.shell("remove old jobs' files", _REMOVE, jobs_dir, installation, *sorted(old))
