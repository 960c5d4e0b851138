"""What `top`, `queue` and `explain` read from the API server. A tenant's rights in one namespace are
enough."""

import asyncio
import contextlib
from collections.abc import Callable, Mapping
from datetime import datetime
from typing import Any, TypeVar

from pydantic import ValidationError

from fairslice.core.ecosystem import translation
from fairslice.core.errors import InputError
from fairslice.core.explain.model import Condition, ContainerState, Event, PodState
from fairslice.core.reports.node_reports import NodeReport
from fairslice.core.reports.overview import Overview, PoolLine, overview
from fairslice.core.reports.pod_reports import PodReport
from fairslice.core.reports.pool_views import PoolView
from fairslice.core.requests.request import SERVED_BY
from fairslice.core.scheduling.profile_store import StoredProfiles
from fairslice.kube.api import GROUP_VERSION, POOLS, Api, ApiError, Object, pod_path
from fairslice.kube.informer import Informer
from fairslice.kube.own_node import GPU_NODES, gpu_pods_path
from fairslice.kube.pod_drafts import read_draft
from fairslice.kube.pods import read_pod

MAX_EVENTS = 500

_NOT_INSTALLED = "this cluster has no GPUPods: install fairslice, or choose another cluster with --context"

T = TypeVar("T")


def read_gpu_pod(item: Object) -> PodReport:
    return PodReport.model_validate(
        item["status"] | {key: item["metadata"][key] for key in ("namespace", "name")}
    )


def read_gpu_node(item: Object) -> tuple[str, NodeReport]:
    return item["metadata"]["name"], NodeReport.model_validate(item["status"])


def pool_views_path(namespace: str | None) -> str:
    return f"/apis/{GROUP_VERSION}{f'/namespaces/{namespace}' if namespace else ''}/poolviews"


def read_pool_view(item: Object) -> tuple[str, str, PoolView]:
    """With its namespace and its pool. One that cannot be read is empty, and so is written again."""
    view = leniently(lambda each: PoolView.model_validate(each["status"]))(item) or PoolView()
    return item["metadata"]["namespace"], item["metadata"]["name"], view


def _read_pool(item: Object) -> PoolLine:
    return PoolLine.model_validate(item.get("status", {}) | {"name": item["metadata"]["name"]})


def leniently(read: Callable[[Object], T]) -> Callable[[Object], T | None]:
    """One object that cannot be read must not hide the others."""

    def attempt(item: Object) -> T | None:
        with contextlib.suppress(ValidationError, KeyError):
            return read(item)
        return None

    return attempt


class ClusterWatch:
    def __init__(self, api: Api, namespace: str | None, node: str | None) -> None:
        self._api, self._namespace, self._node = api, namespace, node
        self._pods = Informer(gpu_pods_path(namespace), leniently(read_gpu_pod))
        self._nodes = Informer(GPU_NODES, leniently(read_gpu_node))
        self._pools = Informer(POOLS, leniently(_read_pool))
        self._informers: list[Informer[Any]] = [self._pods]
        self._notes: list[str] = []

    async def start(self, tasks: asyncio.TaskGroup) -> list[asyncio.Task[None]]:
        """Follows as much as the user may see, until the tasks that it returns are cancelled."""
        try:
            await self._api.get(gpu_pods_path(self._namespace), limit=1)
        except ApiError as error:
            if error.status == 404:
                raise InputError(_NOT_INSTALLED) from None
            raise
        hidden = []
        for name, path, informer in (("whole GPUs", GPU_NODES, self._nodes), ("pools", POOLS, self._pools)):
            try:
                await self._api.get(path, limit=1)
                self._informers.append(informer)
            except ApiError as error:
                if error.status != 403:
                    raise
                hidden.append(name)
        if hidden:
            self._notes.append(
                f"To see {' and '.join(hidden)} takes the role view in the whole cluster. `fairslice queue` "
                "shows your own pool."
            )
        return [tasks.create_task(informer.run(self._api)) for informer in self._informers]

    @property
    def synced(self) -> bool:
        return all(informer.synced for informer in self._informers)

    def overview(self, now: datetime) -> Overview:
        nodes = dict(filter(None, self._nodes.items.values()))
        if self._node and self._nodes.synced and self._node not in nodes:
            raise InputError(f"node {self._node} has no GPUNode: `kubectl get gpunodes` lists those that do")
        pools, pods = [*filter(None, self._pools.items.values())], [*filter(None, self._pods.items.values())]
        notes = self._notes + (
            [] if self.synced else ["The API server does not answer: these figures are old."]
        )
        found = overview(nodes, pools, pods, now, self._namespace, self._node)
        return found.model_copy(update={"notes": tuple(notes)})


async def look_up(api: Api, namespace: str, name: str) -> tuple[PodState, PodReport | None]:
    try:
        item = await api.get(pod_path(namespace, name))
    except ApiError as error:
        if error.status == 404:
            raise InputError(f"namespace {namespace} has no pod {name}: check the name, or give -n") from None
        raise
    report, events = None, []
    try:
        report = leniently(read_gpu_pod)(await api.get(f"{gpu_pods_path(namespace)}/{name}"))
    except ApiError as error:
        if error.status != 404:
            raise
    with contextlib.suppress(ApiError):  # they only add detail
        about = f"involvedObject.uid={item['metadata']['uid']}"
        page = await api.get(f"/api/v1/namespaces/{namespace}/events", fieldSelector=about, limit=MAX_EVENTS)
        events = page["items"]
    return read_pod_state(item, events), report


async def look_up_queue(api: Api, namespace: str) -> tuple[dict[str, PoolView], list[PodState]]:
    """The namespace's pools, and its pods that have no node."""
    try:
        views = await api.items(pool_views_path(namespace))
    except ApiError as error:
        if error.status == 404:
            raise InputError(
                "this cluster has no PoolViews: install or upgrade fairslice, or use --context"
            ) from None
        raise
    pods = await api.items(
        f"/api/v1/namespaces/{namespace}/pods", fieldSelector="spec.nodeName=,status.phase=Pending"
    )
    return {pool: view for _, pool, view in map(read_pool_view, views)}, [
        read_pod_state(each, []) for each in pods
    ]


def read_pod_state(item: Object, events: list[Object]) -> PodState:
    pod, spec, status = read_pod(item), item["spec"], item.get("status", {})
    statuses = status.get("initContainerStatuses", []) + status.get("containerStatuses", [])
    warnings = {
        each["reason"]: Event(reason=each["reason"], message=each.get("message", ""))
        for each in sorted(events, key=lambda each: each.get("lastTimestamp") or "")
        if each.get("type") == "Warning"
        and (each.get("source", {}).get("component") == "fairslice" or _is_refused_claim(each))
    }
    dropped, untranslated = translation.stored_warnings(item["metadata"].get("annotations", {})), None
    with contextlib.suppress(InputError):
        untranslated = translation.system_of(read_draft(pod.namespace, item), translation.SYSTEMS)
    return PodState(
        pod.namespace,
        pod.name,
        pod.uid,
        node=spec.get("nodeName", ""),
        phase=status.get("phase", "Pending"),
        reason=status.get("reason", ""),
        message=status.get("message", ""),
        scheduler=spec.get("schedulerName", ""),
        gates=tuple(gate["name"] for gate in spec.get("schedulingGates", [])),
        conditions={
            each["type"]: Condition(each["status"] == "True", each.get("reason", ""), each.get("message", ""))
            for each in status.get("conditions", [])
        },
        containers={each["name"]: _read_container_state(each) for each in statuses},
        gpu_containers=tuple(
            name for name, container in pod.containers.items() if container.slice_count or container.claims
        ),
        events=(*warnings.values(), *(Event(reason="NotHonoured", message=each) for each in dropped)),
        untranslated=untranslated,
        left_to_nvidia=pod.labels.get(SERVED_BY) == "nvidia",
        remembered=StoredProfiles.of(pod.annotations),
    )


def _is_refused_claim(event: Object) -> bool:
    """The kubelet passes on the agent's answer."""
    return event["reason"] == "FailedPrepareDynamicResources" and "fairslice" in event.get("message", "")


def _read_container_state(status: Mapping[str, Any]) -> ContainerState:
    ((state, details),) = (status.get("state") or {"waiting": {}}).items()
    ended = details if state == "terminated" else status.get("lastState", {}).get("terminated", {})
    reason, message = details.get("reason", ""), details.get("message", "")
    return ContainerState(state, reason, message, ended.get("exitCode"), ended.get("reason", ""))
