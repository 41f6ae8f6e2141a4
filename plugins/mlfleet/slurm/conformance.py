"""What resume, suspend and sync assume of Compute Engine, checked on one VM that is no node of the cluster."""

from __future__ import annotations

from dataclasses import replace
from typing import ClassVar

from mlfleet.core.errors import WrongRequest
from mlfleet.core.registry.conformance import ConformanceSuite, Verification, refusal_of
from mlfleet.core.registry.systems import LoadedFiles
from mlfleet.slurm.cluster import Cluster, Nodeset
from mlfleet.slurm.google import DEFAULT_CONN_ID, GoogleCause, GoogleHook, NotFound, Operation, Vm, request_id
from mlfleet.slurm.google.errors import real_cause
from mlfleet.slurm.resume.bodies import Bodies, Call
from mlfleet.slurm.resume.plan import NodesetFacts, Planner, Wave
from mlfleet.slurm.system import CLUSTER_FILE

#: Without its startup script the VM does not try to join Slurm. Google deletes it if this process is killed outright.
_HARMLESS = {
    "metadata": {"items": []},
    "scheduling": {"maxRunDuration": {"seconds": "3600"}, "instanceTerminationAction": "DELETE"},
}


class ComputeSuite(ConformanceSuite):
    conn_id: ClassVar = DEFAULT_CONN_ID

    async def prepare(self, loaded: LoadedFiles) -> str:
        if not (cluster := loaded.get(CLUSTER_FILE)):
            raise WrongRequest(f"There is no {CLUSTER_FILE}, which names the project and the templates")
        google = GoogleHook(self.conn_id, cluster.project, cluster.name)
        plain = [each for each in cluster.nodeset.values() if not (each.dws_flex.enabled or each.future_reservation)]
        if not (choices := [(await google.template(each.instance_template), each) for each in plain]):
            raise WrongRequest(f"{CLUSTER_FILE}: every nodeset queues for its VMs; add one that does not")
        await google.vms()
        template, self._nodeset = min(choices, key=lambda choice: (choice[0].gpus, choice[0].spot))
        self._project, self._facts = cluster.project, NodesetFacts(template=template)
        return f"one {template.machine_type} VM in {cluster.project}, which costs a few minutes of that machine type"

    async def run(self, run: Verification) -> None:
        settings = self._nodeset.model_dump(include={"instance_template", "subnetwork", "zone_policy_allow"})
        nodeset = Nodeset(nodeset_name="vm", node_count_dynamic_max=1, instance_properties=_HARMLESS, **settings)
        cluster = Cluster(slurm_cluster_name=f"verify-{run.token}", project=self._project, nodeset={"vm": nodeset})
        self._google = google = GoogleHook(self.conn_id, cluster.project, cluster.name)
        [request] = Planner(cluster, [], {"vm": self._facts}).plan(cluster.nodes(nodeset), Wave())
        [call] = Bodies(cluster, run.token, "").calls(request, self._facts)
        self._sent: list[Operation] = []
        run.undo(f"the VM {request.nodes[0]}", lambda: self._remove(run))

        missing = await refusal_of(google.template(cluster.name), NotFound)
        run.expect("A missing template is reported as missing", missing)
        first, again = await self._send(call), await self._send(call)
        run.expect("A repeated requestId returns the first operation", again.path == first.path)
        ended = await self._ended(run, first)
        run.expect("A bulkInsert counts the VM that it made", ended.kept == 1, real_cause(ended.causes) or "")
        found = await google.find_operation(call.scope, call.request_id)
        run.expect("An operation is found by its requestId", found and found.path == first.path)
        if ended.kept:
            await self._check_vm(run, call, (await run.until("the VM to be listed", google.vms))[0])

    async def _check_vm(self, run: Verification, call: Call, vm: Vm) -> None:
        google = self._google
        run.expect("The VM is listed with its labels and its address", vm.resume == run.token and vm.addresses)
        body = {key: value for key, value in call.body.items() if key != "locationPolicy"}
        clash = replace(call, scope=f"zones/{vm.zone}", body=body, request_id=request_id(run.token, "clash"))
        try:
            ended = await self._ended(run, await self._send(clash))
            cause = real_cause([*ended.causes, *(await google.vm_causes(ended)).values()])
        except WrongRequest as error:
            cause = GoogleCause.of(error)
        run.expect("A second VM of that name in its zone is refused as existing", cause and cause.is_name_taken, cause)
        deletion = await google.delete_vm(vm)
        run.expect("A VM is deleted by its id", deletion and not (await self._ended(run, deletion)).causes)
        run.expect("Deleting it again finds nothing", await google.delete_vm(vm, "again") is None)

    async def _send(self, call: Call) -> Operation:
        path = f"{call.scope}/{call.collection}"
        self._sent.append(sent := await self._google.insert(call.operation, path, call.body, call.request_id))
        return sent

    async def _ended(self, run: Verification, sent: Operation) -> Operation:
        return await run.until("an operation to end", lambda: self._google.operation(sent.path), lambda now: now.done)

    async def _remove(self, run: Verification) -> None:
        async def gone() -> bool:
            vms = await self._google.vms()
            for vm in (each for each in vms if not each.leaving):
                await self._google.delete_vm(vm, "cleanup")
            return not vms

        for operation in self._sent:  # A VM that is still being made may not be listed yet.
            await self._ended(run, operation)
        await run.until("the VM to go", gone)
