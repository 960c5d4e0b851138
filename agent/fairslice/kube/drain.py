"""Takes a node's GPUs out of service and has their pods leave, and the reverse."""

import asyncio
import time
from collections.abc import Callable, Collection

from fairslice.core.allocation.plans import PodPlan
from fairslice.core.devices.gpus import is_named
from fairslice.core.devices.maintenance import CORDON, RELEASE_DRIVER, Maintenance
from fairslice.core.errors import InputError, quoted
from fairslice.core.reports.node_reports import GpuReport, NodeReport
from fairslice.core.requests.pods import Pod
from fairslice.kube import events
from fairslice.kube.api import Api, ApiError
from fairslice.kube.own_node import GPU_NODES, NodeFacts
from fairslice.kube.pods import read_pod
from fairslice.kube.queries import read_gpu_node

POLL_S = 1.0

Names = Collection[int | str]


async def drain(
    api: Api, node: str, names: Names, patience_s: float, tell: Callable[[str], None]
) -> list[str]:
    """Returns the pods that it evicted. With no `names` it drains every GPU, and the agent lets go of the
    driver. Disruption budgets hold."""
    gpus = _named(await _report(api, node), node, names)
    if names:
        cordoned = dict.fromkeys([*(await _maintenance(api, node)).cordoned, *names])
        await _annotate(api, node, {CORDON: ",".join(map(str, cordoned))})
    else:
        await _annotate(api, node, {RELEASE_DRIVER: "true"})
    uuids, evicted, deadline_s = {gpu.uuid for gpu in gpus}, dict[str, str](), time.monotonic() + patience_s
    while True:
        reported = [gpu for gpu in (await _report(api, node)).gpus if gpu.uuid in uuids]
        # Until the node reports them out, the scheduler could put an evicted pod's successor back.
        if any(gpu.healthy for gpu in reported):
            obstacles = ["the node's agent has not taken the GPUs out of service"]
        else:
            obstacles = []
            for pod in await _pods_on(api, node, reported, every_gpu=not names):
                obstacles.append(await _evict(api, pod, evicted, tell))
            if not obstacles and any(gpu.tenants for gpu in reported):
                obstacles = ["the node still reports containers on the GPUs"]
        if not obstacles:
            return list(evicted.values())
        if time.monotonic() >= deadline_s:
            raise InputError(
                f"after {patience_s:g} s, {'; '.join(obstacles)}. The GPUs stay out of service: mend that "
                "and run this again, or run `fairslice uncordon`"
            )
        await asyncio.sleep(POLL_S)


async def uncordon(api: Api, node: str, names: Names) -> None:
    """With no `names`, of every GPU."""
    report, remaining = await _report(api, node), list[int | str]()
    if names:
        aliases = {name for gpu in _named(report, node, names) for name in (gpu.index, gpu.uuid)}
        remaining = [
            each for each in (await _maintenance(api, node)).cordoned if each not in {*aliases, *names}
        ]
    change: dict[str, str | None] = {CORDON: ",".join(map(str, remaining)) or None}
    await _annotate(api, node, change if names else change | {RELEASE_DRIVER: None})


async def _evict(api: Api, pod: Pod, evicted: dict[str, str], tell: Callable[[str], None]) -> str:
    """Returns why the pod is still there."""
    name = f"{pod.namespace}/{pod.name}"
    if pod.uid not in evicted:
        try:
            await events.evict(api, pod.namespace, pod.name, pod.uid)
        except ApiError as error:
            if error.status not in (404, 409, 429, 500):  # the last two are a budget's
                raise
            return f"pod {name} cannot be evicted ({error})"
        evicted[pod.uid] = name
        tell(f"evicted pod {name}")
    return f"pod {name} has not ended"


async def _pods_on(api: Api, node: str, gpus: Collection[GpuReport], every_gpu: bool) -> list[Pod]:
    """Those that the node reports there, and those that are on their way."""
    uuids, uids = {gpu.uuid for gpu in gpus}, {tenant.pod_uid for gpu in gpus for tenant in gpu.tenants}
    found = []
    async for page in api.pages("/api/v1/pods", fieldSelector=f"spec.nodeName={node}"):
        for pod in map(read_pod, page["items"]):
            plan, asks = PodPlan.of(pod), any(each.slice_count for each in pod.containers.values())
            is_planned = plan and any(uuids.intersection(place.gpus) for place in plan.places)
            if not pod.ended and (pod.uid in uids or is_planned or (asks and every_gpu)):
                found.append(pod)
    return found


def _named(report: NodeReport, node: str, names: Names) -> list[GpuReport]:
    """A name stands for a whole GPU, with all its MIG instances."""
    for name in names:
        if not any(gpu.index == name or (gpu.uuid == name and gpu.part == 1) for gpu in report.gpus):
            indexes = ", ".join(dict.fromkeys(str(gpu.index) for gpu in report.gpus)) or "none"
            raise InputError(f"node {node} has no GPU {quoted(name)}: give one of its indexes ({indexes})")
    return [gpu for gpu in report.gpus if not names or is_named(gpu.index, gpu.uuid, names)]


async def _report(api: Api, node: str) -> NodeReport:
    try:
        return read_gpu_node(await api.get(f"{GPU_NODES}/{node}"))[1]
    except ApiError as error:
        if error.status != 404:
            raise
        raise InputError(
            f"node {quoted(node)} has no GPUNode: `kubectl get gpunodes` lists those that do"
        ) from None


async def _maintenance(api: Api, node: str) -> Maintenance:
    return Maintenance.parse(NodeFacts.read(await api.get(f"/api/v1/nodes/{node}")).annotations)


async def _annotate(api: Api, node: str, annotations: dict[str, str | None]) -> None:
    await api.patch(f"/api/v1/nodes/{node}", {"metadata": {"annotations": annotations}})
