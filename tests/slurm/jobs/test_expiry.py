import os
import time
from types import SimpleNamespace

from mlfleet.slurm.controller.commands import Commands, run_here
from mlfleet.slurm.controller.settings import ConnectionSettings
from mlfleet.slurm.jobs.expiry import expire_later
from mlfleet.slurm.jobs.files import ClusterFiles

FILES = ("{}.7.out", "{}.7.exit", "{}/code/train.py", "{}/logs/0.log", "{}/hosts/0/model/weights")


async def test_only_our_old_ended_jobs_lose_their_files_and_never_their_models(tmp_path):
    old, young, written_lately, queued, theirs, new = (f"mlfleet-{number:016x}-0" for number in range(6))

    async def listing():
        return [SimpleNamespace(token=queued)]

    def age(paths, days):
        for path in paths:
            os.utime(path, (moment := time.time() - days * 86400, moment))

    queue = SimpleNamespace(files=ClusterFiles(Commands("lab", ConnectionSettings(), run_here)), listing=listing)
    (folder := tmp_path / "my jobs").mkdir()
    for job in (old, young, written_lately, queued, theirs):
        await expire_later(queue, str(folder), "staging" if job == theirs else "ours", job)
        for path in (folder / name.format(job) for name in FILES):
            path.parent.mkdir(parents=True, exist_ok=True)
            path.touch()
    age(folder.rglob("*"), 31)
    age([*folder.glob(f".*/{young}"), folder / written_lately / "logs/0.log"], 29)
    before = {path for path in folder.glob("mlfleet-*") for path in (path, *path.rglob("*")) if path.is_file()}

    await expire_later(queue, str(folder), "ours", new)
    assert {path for path in before if not path.exists()} == {folder / name.format(old) for name in FILES[:-1]}
    assert not list(folder.glob(f".*/{old}"))
