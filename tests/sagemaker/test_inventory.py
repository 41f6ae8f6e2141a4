from mlfleet.core.aws.account import Aws
from mlfleet.core.clients.shared import run_sync
from mlfleet.core.identity import Owner, OwnerTags
from mlfleet.sagemaker.inventory import TRAINING_JOBS, reference
from mlfleet.sagemaker.system import Region
from mlfleet.sandbox.sagemaker import Phase


def mark(deployment):
    return OwnerTags(owner=Owner(deployment=deployment, dag_id="dag", task_id="train", run_id="run"))


def test_only_live_marked_jobs_are_listed_across_pages(sagemaker):
    for number in range(101):
        sagemaker.add_job(f"ours-{number}", tags=mark("ours").to_tags())
    sagemaker.add_job("stopping", tags=mark("ours").to_tags(), script=[Phase("Stopping")])
    sagemaker.add_job("ended", tags=mark("ours").to_tags(), script=[Phase("Completed")])
    sagemaker.add_job("neighbours", tags=mark("another").to_tags())
    sagemaker.add_job("unmarked")
    names = {job.ref.name for job in run_sync(TRAINING_JOBS.live_jobs(Region()))}
    assert names == {"stopping", "neighbours", *(f"ours-{number}" for number in range(101))}


def test_a_direct_read_sees_what_the_index_does_not_yet(sagemaker):
    sagemaker.search_lag = 3600
    sagemaker.add_job("new", tags=mark("ours").to_tags())
    sagemaker.add_job("unmarked")

    async def read():
        direct = [await TRAINING_JOBS.read(await reference(Aws(), name)) for name in ("new", "unmarked")]
        return await TRAINING_JOBS.live_jobs(Region()), *direct

    listed, new, unmarked = run_sync(read())
    assert (listed, unmarked) == ([], None)
    assert (new.owner_tags, new.detail, new.instances) == (mark("ours"), "1 × ml.m5.large", 1)
