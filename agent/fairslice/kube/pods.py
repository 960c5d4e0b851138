"""Follows the pods of one node, writes Events about them, and evicts them."""

import asyncio
import json
import logging
import sys
from collections import deque
from collections.abc import Awaitable, Callable, Iterator, Mapping
from dataclasses import replace
from datetime import datetime

from fairslice.core.ecosystem import kai
from fairslice.core.requests.pods import ClaimUse, Container, ContainerKind, Pod, family_name
from fairslice.core.requests.request import CLAIMS, PREFIX, RESOURCE, TICKET
from fairslice.core.tenants.tenant import Owner
from fairslice.core.tenants.violations import WarningEvent
from fairslice.core.units import parse_quantity
from fairslice.kube import events
from fairslice.kube.api import Api, ApiError, Object
from fairslice.kube.informer import Informer, backoff_s

log = logging.getLogger(__name__)

MAX_WAITING_EVENTS = 1000
WRITE_INTERVAL_S = 0.2


class NodePods:
    """`pods` is by UID. It is current while `synced`."""

    def __init__(self, api: Api, node_name: str) -> None:
        self._api, self._node_name = api, node_name
        self._on_change: Callable[[], None] = lambda: None
        self._informer = Informer(
            "/api/v1/pods", read_pod, lambda *_: self._on_change(), fieldSelector=f"spec.nodeName={node_name}"
        )
        self._events: deque[Callable[[], Awaitable[None]]] = deque()
        self._evictions: dict[str, Owner] = {}  # by UID
        self._wake = asyncio.Event()

    @property
    def pods(self) -> Mapping[str, Pod]:
        return self._informer.items

    @property
    def synced(self) -> bool:
        return self._informer.synced

    async def run(self, on_change: Callable[[], None]) -> None:
        self._on_change = on_change
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self._informer.run(self._api))
            tasks.create_task(self._send_writes())

    def warn(self, owner: Owner | None, warning: WarningEvent) -> None:
        """Writes an Event about the owner's pod or, with no owner, about the node."""
        node = self._node_name
        about = (
            events.about_pod(owner.namespace, owner.pod, owner.pod_uid or "")
            if owner
            else events.about_node(node)
        )
        if len(self._events) < MAX_WAITING_EVENTS:  # the agent's log has the message too
            words = warning.reason, warning.message, warning.kind
            self._events.append(lambda: events.write_event(self._api, about, *words, host=node))
            self._wake.set()

    def evict(self, owner: Owner) -> None:
        """It is tried once, now or never: the reason may pass, and the caller asks again if it does not."""
        if (uid := owner.pod_uid) and self.synced:
            self._evictions[uid] = owner
            self._wake.set()

    async def _send_writes(self) -> None:
        """Events wait for an API server that is down or busy."""
        failures = 0
        while True:
            await self._wake.wait()
            is_event = not self._evictions
            try:
                if is_event:
                    await self._events[0]()
                    self._events.popleft()
                else:
                    uid, owner = self._evictions.popitem()
                    await events.evict(self._api, owner.namespace, owner.pod, uid)
                failures = 0
            except ApiError as error:
                log.warning("cannot %s: %s", "write an Event" if is_event else "evict a pod", error)
                if is_event and (error.status in (0, 401, 429) or error.status >= 500):
                    await asyncio.sleep(backoff_s(failures, error))
                    failures += 1
                elif is_event:
                    self._events.popleft()
            if not (self._events or self._evictions):
                self._wake.clear()
            await asyncio.sleep(WRITE_INTERVAL_S)


def read_time_s(text: str | None) -> float | None:
    return datetime.fromisoformat(text).timestamp() if text else None


def containers_of(spec: Object) -> Iterator[tuple[Object, ContainerKind]]:
    """In the order in which the kubelet starts them."""
    for each in spec.get("initContainers") or ():
        yield each, "sidecar" if each.get("restartPolicy") == "Always" else "init"
    for each in spec.get("containers") or ():
        yield each, "app"


def _read_container(spec: Object, kind: ContainerKind, status: Object) -> Container:
    limits = spec.get("resources", {}).get("limits", {})
    return Container(
        min(int(parse_quantity(limits.get(RESOURCE) or limits.get(TICKET, 0))), 2**31),
        status.get("containerID", "").rpartition("/")[2] or None,
        kind,
        finished=kind == "init" and status.get("state", {}).get("terminated", {}).get("exitCode") == 0,
    )


def read_pod(item: Object) -> Pod:
    metadata, spec, status = item["metadata"], item["spec"], item.get("status", {})
    statuses = status.get("initContainerStatuses", []) + status.get("containerStatuses", [])
    status_of = {each["name"]: each for each in statuses}
    containers = {
        each["name"]: _read_container(each, kind, status_of.get(each["name"], {}))
        for each, kind in containers_of(spec)
    }
    annotations, extended = metadata.get("annotations", {}), status.get("extendedResourceClaimStatus", {})
    mappings = [each for each in extended.get("requestMappings", ()) if each["resourceName"] == RESOURCE]
    if "resourceClaims" in spec:
        containers = dict(_with_claims(containers, spec, status, annotations))
    for each in (each for each in mappings if each["containerName"] in containers):
        use, old = (
            ClaimUse(extended["resourceClaimName"], each["requestName"]),
            containers[each["containerName"]],
        )
        containers[each["containerName"]] = replace(old, claims=(*old.claims, use))
    return Pod(
        metadata["namespace"],
        metadata["name"],
        metadata["uid"],
        containers,
        {key: text for key, text in annotations.items() if key.startswith(PREFIX) or key in kai.ANNOTATIONS},
        started_s=read_time_s(status.get("startTime")),
        ended=status.get("phase") in ("Succeeded", "Failed"),
        labels=metadata.get("labels", {}),
        family=read_family(metadata),
        extended_claim=extended["resourceClaimName"] if mappings else "",
    )


def claims_named_by(container: Object) -> list[ClaimUse]:
    """Under the names that the pod has for them."""
    entries = container.get("resources", {}).get("claims", ())
    return [ClaimUse(each["name"], each.get("request", "")) for each in entries]


def _with_claims(
    containers: Mapping[str, Container], spec: Object, status: Object, annotations: Mapping[str, str]
) -> Iterator[tuple[str, Container]]:
    entries = (*spec["resourceClaims"], *status.get("resourceClaimStatuses", ()))
    names = {each["name"]: each["resourceClaimName"] for each in entries if each.get("resourceClaimName")}
    try:
        counts = {name: int(count) for name, count in json.loads(annotations.get(CLAIMS, "{}")).items()}
    except (ValueError, TypeError, AttributeError, OverflowError, RecursionError):
        counts = {}  # with no controller, nothing guards the annotation, and nothing needs it
    for each, _ in containers_of(spec):
        uses = tuple(
            use._replace(claim=names[use.claim]) for use in claims_named_by(each) if use.claim in names
        )
        container = replace(containers[each["name"]], claims=uses)
        if counts.get(each["name"], 0) > 0 and not container.slice_count:
            container = replace(container, slice_count=counts[each["name"]], is_claimed=True)
        yield each["name"], container


def read_family(metadata: Object) -> str:
    """A pod that nothing owns stands for itself. In a review it may have no name yet."""
    itself = {"kind": "Pod", "name": metadata.get("generateName") or metadata.get("name", "")}
    owner = owner_of(metadata) or itself
    return sys.intern(family_name(owner.get("kind", ""), owner.get("name", ""), metadata.get("labels", {})))


def owner_of(metadata: Object) -> Object:
    return next((each for each in metadata.get("ownerReferences", ()) if each.get("controller")), {})
