"""One read-only look at each service. A probe returns a line, or raises with the fix."""

from __future__ import annotations

from typing import TYPE_CHECKING

from mlfleet.core.aws import Aws, AwsRefusal
from mlfleet.core.errors import WrongRequest

if TYPE_CHECKING:
    from mlfleet.jenkins.pools import Pools
    from mlfleet.slurm.cluster import Cluster
    from mlfleet.testjobs.matrix import Matrix


async def account(aws: Aws) -> str:
    return f"Logged in as {(await aws.call('sts', 'GetCallerIdentity', {}))['Arn']}"


async def sagemaker(aws: Aws) -> str:
    from mlfleet.sagemaker.inventory import live_jobs

    await aws.call("sagemaker", "ListTrainingJobs", {"MaxResults": 1})
    return f"Live jobs of mlfleet: {len(await live_jobs(aws))}"


async def dsort(conn_id: str) -> str:
    from mlfleet.dsort.inventory import running_jobs

    return f"dSort answers. Running jobs of mlfleet: {len(await running_jobs(conn_id))}"


async def pools(aws: Aws, bucket: str) -> str:
    from mlfleet.pool.inventory import list_pools

    found = await list_pools(aws, bucket, owners=False)
    _refuse([problem for pool in found for problem in pool.problems])
    return f"Pools: {len(found)}"


async def room_for_tests(aws: Aws, matrix: Matrix) -> str:
    from mlfleet.pool.inventory import read_pool
    from mlfleet.pool.model import PoolRef
    from mlfleet.testjobs.s3 import address

    problems = []
    for field, uri in (("artifacts", matrix.artifacts), ("reshard.output", matrix.reshard.output)):
        bucket, prefix = address(uri).values()
        try:
            await aws.call("s3", "ListObjectsV2", {"Bucket": bucket, "Prefix": prefix, "MaxKeys": 1})
        except AwsRefusal as refusal:
            # Any other refusal proves nothing: the tasks write there, and need not be allowed to list.
            if refusal.code == "NoSuchBucket":
                problems.append(f"{field}: there is no bucket {bucket!r}; create it, or correct the name")
    largest: dict[str, int] = {}
    for test in matrix.tests:
        for instance_type in (test.instance_type, *test.fallback_instance_types):
            largest[instance_type] = max(largest.get(instance_type, 0), test.instances)
    for instance_type, instances in largest.items():
        fix = f"mlfleet pool set-limit {instance_type} {instances} --bucket {matrix.pool_bucket}"
        try:
            pool = await read_pool(PoolRef.at(aws, matrix.pool_bucket, instance_type, "training"), owners=False)
        except WrongRequest as error:
            problems.append(f"pool_bucket: {error}")
            continue
        problems += pool.problems
        if pool.limit is not None and pool.limit < instances:
            problems.append(f"A test needs {instances} {instance_type}, over the limit of {pool.limit}; run '{fix}'")
    _refuse(problems)
    return "Its buckets exist, and each test fits its pool"


async def slurm(conn_id: str, cluster: Cluster | None) -> str:
    from mlfleet.slurm import controller, hostlist

    slurmctld = await controller.connect(conn_id)
    version, listed = await slurmctld.version(), await slurmctld.nodes()
    configured = [node for each in cluster.nodesets.values() for node in cluster.nodes(each)] if cluster else []
    if unknown := [node for node in configured if node not in listed]:
        raise WrongRequest(
            f"Slurm does not know {hostlist.compress(unknown)}; make the cluster file and slurm.conf agree"
        )
    return f"Slurm {version}. Nodes: {len(listed)}"


async def compute(conn_id: str, cluster: Cluster) -> str:
    from mlfleet.slurm import google, inventory
    from mlfleet.slurm.cluster import Nodeset

    machines = await inventory.machines(cluster, conn_id)
    hook, problems = google.GoogleHook(conn_id, cluster.project, cluster.name), []
    for name, nodeset in cluster.nodesets.items():
        if isinstance(nodeset, Nodeset):
            try:
                template = await hook.template(nodeset)
            except WrongRequest as error:
                problems.append(f"nodeset.{name}.instance_template: {error}")
                continue
            if conflict := nodeset.forbidden_mix(template.machine_type, spot=template.spot):
                problems.append(f"nodeset.{name}: {conflict}")
    _refuse(problems)
    return f"Every template of {cluster.name} exists. Machines: {sum(row.count for row in machines)}"


async def jenkins(conn_id: str) -> str:
    from mlfleet.jenkins.controller import Controller

    controller = Controller(conn_id)
    nodes, queue = (await controller.nodes())[1], await controller.queue()
    if not queue and await controller.sees_no_jobs():
        raise WrongRequest("This user sees no jobs, so the queue will always look empty; grant it Job/Read")
    return f"Nodes: {len(nodes)}. Queued builds: {len(queue)}"


async def launch_templates(aws: Aws, agents: Pools) -> str:
    await aws.call("ec2", "DescribeInstances", {"MaxResults": 5})
    problems = []
    for name, pool in agents.pools.items():
        by = "LaunchTemplateIds" if pool.launch_template.startswith("lt-") else "LaunchTemplateNames"
        try:
            found = (await aws.call("ec2", "DescribeLaunchTemplates", {by: [pool.launch_template]}))["LaunchTemplates"]
        except AwsRefusal as refusal:
            if not refusal.code.startswith("InvalidLaunchTemplate"):
                return "EC2 answers. Its launch templates can be checked only with ec2:DescribeLaunchTemplates"
            found = []
        if not found:
            problems.append(f"pools.{name}.launch_template: this region has no {pool.launch_template!r}; correct it")
    _refuse(problems)
    return "Every launch template exists"


def _refuse(problems: list[str]) -> None:
    if problems:
        raise WrongRequest("\n".join(problems))
