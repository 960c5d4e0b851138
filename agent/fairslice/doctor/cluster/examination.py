"""The checks of each node, in the order in which they are shown."""

import asyncio
from collections.abc import AsyncGenerator, Collection, Iterable
from datetime import UTC, datetime

from fairslice.core.errors import InputError, quoted
from fairslice.core.explain.waiting import sentence
from fairslice.core.requests.request import DRIVER, RESOURCE, TICKET, suggest
from fairslice.doctor.cluster import check_pods
from fairslice.doctor.cluster.installation import Installation, find
from fairslice.doctor.host import gpus
from fairslice.doctor.report import Finding, Verdict
from fairslice.kube.api import Api, Object
from fairslice.kube.own_node import GPU_NODES
from fairslice.kube.own_slices import SLICES
from fairslice.kube.queries import leniently, read_gpu_node

NODES_AT_ONCE = 16


async def agents_by_node(api: Api, installation: Installation, only: Collection[str]) -> dict[str, Object]:
    labels = installation.daemon_set["spec"]["selector"]["matchLabels"]
    selector = ",".join(f"{key}={value}" for key, value in labels.items())
    pods = await api.get(f"/api/v1/namespaces/{installation.namespace}/pods", labelSelector=selector)
    agents = {pod["spec"]["nodeName"]: pod for pod in pods["items"] if pod["spec"].get("nodeName")}
    for node in set(only) - agents.keys():
        hint = suggest(node, sorted(agents)[:20]) if agents else "nor has any other, so leave out --node"
        raise InputError(f"node {quoted(node)} has no agent; {hint}")
    return {node: agents[node] for node in sorted(set(only) or agents)}


async def examine(
    api: Api, installation: Installation, agents: dict[str, Object], canary_namespace: str
) -> AsyncGenerator[tuple[str, list[Finding]], None]:
    places = asyncio.Semaphore(NODES_AT_ONCE)

    async def of_node(node: str) -> list[Finding]:
        here, agent = installation.of_agent(agents[node]), _agent(agents[node], installation.namespace)
        async with places, asyncio.TaskGroup() as both:
            item = await find(api, f"{GPU_NODES}/{node}")
            if (
                agent.verdict is Verdict.PASS
                and not item
                and not await _offers_slices(api, node, here.uses_dra)
            ):
                return [Finding("agent", Verdict.PASS, "It is ready, and idles, as the node has no GPU.")]
            inspector = check_pods.inspector_pod(here, node)
            inspection = both.create_task(check_pods.run(api, installation.namespace, inspector))
            trial = both.create_task(_try(api, here, node, canary_namespace, agent))
        return [agent, *_reported(item), *inspection.result(), *trial.result()]

    tasks = {node: asyncio.create_task(of_node(node)) for node in agents}
    try:
        for node, task in tasks.items():
            yield node, await task
    finally:  # each deletes its pods
        for task in tasks.values():
            task.cancel()
        await asyncio.gather(*tasks.values(), return_exceptions=True)


async def _offers_slices(api: Api, node: str, uses_dra: bool) -> bool:
    """An agent makes its offer before its first report."""
    capacity = (await find(api, f"/api/v1/nodes/{node}") or {}).get("status", {}).get("capacity", {})
    if any(capacity.get(name, "0") != "0" for name in (RESOURCE, TICKET)):
        return True
    selector = f"spec.nodeName={node},spec.driver={DRIVER}"
    return uses_dra and bool(await api.items(SLICES, fieldSelector=selector))


def _reported(gpu_node: Object | None) -> Iterable[Finding]:
    found = leniently(read_gpu_node)(gpu_node) if gpu_node else None
    if not found or found[1].is_stale(datetime.now(UTC)):
        return [Finding("driver", Verdict.SKIP, "The agent has not reported on the driver and GPUs lately.")]
    return gpus.judge(found[1])


async def _try(
    api: Api, installation: Installation, node: str, namespace: str, agent: Finding
) -> list[Finding]:
    if installation.mode == "kai":
        return [Finding("canary", Verdict.SKIP, "Beneath KAI a pod needs a queue, which the doctor has not.")]
    if agent.verdict is Verdict.FAIL:
        return [Finding("canary", Verdict.SKIP, "The agent is not ready.")]
    if installation.uses_dra:
        return await check_pods.run_with_claim(api, namespace, check_pods.canary_pod(installation, node))
    return await check_pods.run(api, namespace, check_pods.canary_pod(installation, node))


def _agent(pod: Object, namespace: str) -> Finding:
    status = (pod["status"].get("containerStatuses") or [{}])[0]
    if status.get("ready"):
        return Finding("agent", Verdict.PASS, "It is ready.")
    state = status.get("state", {})
    ended, waiting = (
        state.get("terminated") or status.get("lastState", {}).get("terminated", {}),
        state.get("waiting", {}),
    )
    why = check_pods.last_line(ended.get("message", "")) or waiting.get("message") or waiting.get("reason")
    fix = f"Mend the findings below, or see `kubectl -n {namespace} describe pod {pod['metadata']['name']}`."
    return Finding("agent", Verdict.FAIL, sentence("it is not ready" + (f": {why}" if why else "")), fix=fix)
