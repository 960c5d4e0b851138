"""What fairslice leaves on objects that are not its own, and its removal."""

from collections.abc import AsyncIterator, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from fairslice.core.errors import InputError
from fairslice.core.requests.request import OUR_SCHEDULERS, POOL, PREFIX, TICKET
from fairslice.kube.api import STRATEGIC_MERGE, Api, ApiError, Object, pod_path
from fairslice.kube.own_node import NodeFacts

# Every installation has this role, and without it no agent can label its node again.
_AGENTS_ROLE = "/apis/rbac.authorization.k8s.io/v1/clusterroles/fairslice-agent"
_WHY = {"reason": "FairsliceRemoved", "message": "fairslice was removed while this pod waited for it"}


@dataclass
class Removal:
    cleaned_nodes: list[str] = field(default_factory=list)
    ended_pods: list[str] = field(default_factory=list)  # as NAMESPACE/NAME


async def remove_leftovers(api: Api) -> Removal:
    """It can be repeated, and touches no pod that has a node."""
    if await _exists(api, _AGENTS_ROLE):
        raise InputError("fairslice is still installed: run `helm uninstall`, or delete its manifest, first")
    removal = Removal()
    async for pod in _items(api, "/api/v1/pods", fieldSelector="spec.nodeName="):
        if await _release(api, pod):
            removal.ended_pods.append("{namespace}/{name}".format(**pod["metadata"]))
    async for node in _items(api, "/api/v1/nodes"):
        if await _clean(api, node):
            removal.cleaned_nodes.append(node["metadata"]["name"])
    return removal


async def _release(api: Api, pod: Object) -> bool:
    """Whether it ended the pod.

    A pod's scheduler and resources cannot be changed, so one that needs ours would wait for ever. Failing
    it, unlike deleting it, loses nothing that its owner wrote, and its controller replaces it all the same.
    """
    metadata, spec = pod["metadata"], pod["spec"]
    path, same_pod = pod_path(metadata["namespace"], metadata["name"]), {"uid": metadata["uid"]}
    containers = spec["containers"] + spec.get("initContainers", [])
    is_stuck = pod["status"]["phase"] == "Pending" and (
        spec["schedulerName"] in OUR_SCHEDULERS
        or any(TICKET in each["resources"].get("limits", {}) for each in containers)
    )
    if is_stuck:
        # By this condition a Job's podFailurePolicy can tell that the pod was not at fault.
        conditions = [{"type": "DisruptionTarget", "status": "True", **_WHY}]
        status = {"phase": "Failed", "conditions": conditions, **_WHY}
        await _patch(api, f"{path}/status", {"metadata": same_pod, "status": status})
    if {"name": POOL} in spec.get("schedulingGates", []):
        gates = [{"name": POOL, "$patch": "delete"}]
        await _patch(api, path, {"metadata": same_pod, "spec": {"schedulingGates": gates}})
    return is_stuck


async def _clean(api: Api, node: Object) -> bool:
    """Whether there was anything to remove. A label that another has since changed is no longer ours."""
    path, facts = f"/api/v1/nodes/{node['metadata']['name']}", NodeFacts.read(node)
    labels = {key: None for key, value in facts.our_labels.items() if facts.labels.get(key) == value}
    if facts.annotations:
        annotations = dict.fromkeys([*facts.annotations, *facts.our_keeps])
        await _patch(api, path, {"metadata": {"labels": labels, "annotations": annotations}})
    resources = {name: None for name in node["status"].get("capacity", {}) if name.startswith(PREFIX)}
    if resources:
        await _patch(api, f"{path}/status", {"status": {"capacity": resources, "allocatable": resources}})
    return bool(facts.annotations or resources)


async def _items(api: Api, path: str, **query: str) -> AsyncIterator[Object]:
    async for page in api.pages(path, **query):
        for item in page["items"]:
            yield item


async def _exists(api: Api, path: str) -> bool:
    with _unless_gone():
        return bool(await api.get(path))
    return False


async def _patch(api: Api, path: str, change: Object) -> None:
    with _unless_gone():
        await api.patch(path, change, STRATEGIC_MERGE)


@contextmanager
def _unless_gone() -> Iterator[None]:
    try:
        yield
    except ApiError as error:
        if error.status != 404:
            raise
