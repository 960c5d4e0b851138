"""Events and evictions."""

import contextlib
from collections.abc import AsyncIterator
from datetime import UTC, datetime

from fairslice.kube.api import STRATEGIC_MERGE, Api, ApiError, Object, pod_path

# A Job counts the end of a pod only if the pod has this.
JOB_FINALIZER = "batch.kubernetes.io/job-tracking"


def timestamp() -> str:
    return datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%SZ")


def about_pod(namespace: str, name: str, uid: str) -> Object:
    return {"apiVersion": "v1", "kind": "Pod", "namespace": namespace, "name": name, "uid": uid}


def about_node(name: str) -> Object:
    # `kubectl describe node` looks its Events up with the name as the UID.
    return {"apiVersion": "v1", "kind": "Node", "name": name, "uid": name}


async def write_event(
    api: Api, about: Object, reason: str, message: str, kind: str = "Warning", host: str = ""
) -> None:
    namespace, now = about.get("namespace", "default"), timestamp()
    event = {
        "metadata": {"generateName": f"{about['name'][:200].rstrip('.-')}-", "namespace": namespace},
        "involvedObject": about,
        "type": kind,
        "reason": reason,
        "message": message,
        "source": {"component": "fairslice", "host": host},
        "firstTimestamp": now,
        "lastTimestamp": now,
        "count": 1,
    }
    await api.create(f"/api/v1/namespaces/{namespace}/events", event)


async def evict(
    api: Api, namespace: str, name: str, uid: str, grace_s: int | None = None, dry_run: bool = False
) -> None:
    """A disruption budget refuses with status 429. The UID keeps it from hitting a successor of that name."""
    options = {"preconditions": {"uid": uid}, "gracePeriodSeconds": grace_s, "dryRun": ["All"] * dry_run}
    metadata = {"name": name, "namespace": namespace}
    eviction = {"apiVersion": "policy/v1", "kind": "Eviction", "metadata": metadata, "deleteOptions": options}
    await api.create(f"{pod_path(namespace, name)}/eviction", eviction)


@contextlib.asynccontextmanager
async def uncounted_by_job(api: Api, namespace: str, name: str, uid: str) -> AsyncIterator[Object]:
    """For removing a Job's pod at no cost to the Job's retries. If that fails, the pod is counted again."""
    path, change = pod_path(namespace, name), {"$deleteFromPrimitiveList/finalizers": [JOB_FINALIZER]}
    pod = await api.patch(path, {"metadata": {"uid": uid, **change}}, STRATEGIC_MERGE)
    try:
        yield pod
    except ApiError:
        with contextlib.suppress(ApiError):  # it is leaving after all
            await api.patch(path, {"metadata": {"uid": uid, "finalizers": [JOB_FINALIZER]}}, STRATEGIC_MERGE)
        raise


async def delete(api: Api, namespace: str, name: str, uid: str, grace_s: int | None = None) -> None:
    """As an eviction, but no disruption budget can refuse it."""
    path, same_pod = pod_path(namespace, name), {"uid": uid}
    # By this condition a Job's podFailurePolicy can tell that the pod was not at fault.
    condition = {"type": "DisruptionTarget", "status": "True", "reason": "PreemptionByScheduler"}
    await api.patch(
        f"{path}/status", {"metadata": same_pod, "status": {"conditions": [condition]}}, STRATEGIC_MERGE
    )
    await api.delete(path, {"preconditions": same_pod, "gracePeriodSeconds": grace_s})


async def delete_unbound(api: Api, namespace: str, name: str, uid: str) -> bool:
    """Deletes a pod unless it has just been given a node. A Job counts no failure for it."""
    path = pod_path(namespace, name)
    pod = await api.get(path)
    async with contextlib.AsyncExitStack() as stack:
        if pod["metadata"]["uid"] != uid or pod["spec"].get("nodeName"):
            return False
        if JOB_FINALIZER in pod["metadata"].get("finalizers", ()):
            pod = await stack.enter_async_context(uncounted_by_job(api, namespace, name, uid))
            if pod["spec"].get("nodeName"):
                raise ApiError(409, "it has just been given a node")
        await api.delete(path, {"preconditions": {"resourceVersion": pod["metadata"]["resourceVersion"]}})
    return True
