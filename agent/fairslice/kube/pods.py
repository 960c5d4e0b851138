"""Follows the pods of one node, writes Events about them, and evicts them."""

import asyncio
import json
import logging
import random
from collections.abc import AsyncIterator, Awaitable, Callable
from datetime import UTC, datetime
from typing import Any

import aiohttp
from kubernetes.aio import client, config
from kubernetes.utils import parse_quantity

from fairslice.core.errors import InputError
from fairslice.core.findings import Complaint
from fairslice.core.pods import Container, Pod
from fairslice.core.request import PREFIX, RESOURCE
from fairslice.core.tenants import Owner

log = logging.getLogger(__name__)

WATCH_S = 300
REQUEST_S = 30
# The server sends a bookmark about once a minute. A watch that is quiet for longer is dead.
QUIET_S = 100
LONGEST_RETRY_S = 30
MAX_WAITING_WRITES = 1000
WRITE_INTERVAL_S = 0.2

_API_ERRORS = (aiohttp.ClientError, OSError, TimeoutError, ValueError, client.ApiException)


class NodePods:
    """`pods` is by UID. It is current while `synced`."""

    def __init__(self, node_name: str) -> None:
        self.pods: dict[str, Pod] = {}
        self.synced = False
        self._node_name = node_name
        self._writes: asyncio.Queue[Callable[[Any], Awaitable[object]]] = asyncio.Queue(MAX_WAITING_WRITES)
        self._configuration = client.Configuration()
        try:
            config.load_incluster_config(self._configuration)
        except config.ConfigException as error:
            raise InputError(
                f"no API server: {error} Run the agent in a pod with a service account, or use --standalone"
            ) from None

    async def run(self, on_change: Callable[[], None]) -> None:
        async with client.ApiClient(self._configuration) as connection, asyncio.TaskGroup() as tasks:
            api = client.CoreV1Api(connection)
            tasks.create_task(self._follow(api, on_change))
            tasks.create_task(self._send_writes(api))

    def warn(self, owner: Owner | None, complaint: Complaint) -> None:
        """Writes an Event about the owner's pod or, with no owner, about the node."""
        if owner:
            about = {
                "kind": "Pod",
                "namespace": owner.namespace,
                "name": owner.pod,
                "uid": owner.pod_uid or "",
            }
        else:  # `kubectl describe node` looks its Events up with the name as the UID
            about = {"kind": "Node", "name": self._node_name, "uid": self._node_name}
        namespace, now = about.get("namespace", "default"), datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%SZ")
        event = {
            "metadata": {"generateName": f"{about['name'][:200].rstrip('.-')}-", "namespace": namespace},
            "involvedObject": {"apiVersion": "v1", **about},
            "type": "Warning",
            "reason": complaint.reason,
            "message": complaint.message,
            "source": {"component": "fairslice", "host": self._node_name},
            "firstTimestamp": now,
            "lastTimestamp": now,
            "count": 1,
        }
        self._write(lambda api: api.create_namespaced_event(namespace, client.CoreV1Event.from_dict(event)))

    def evict(self, owner: Owner) -> None:
        """The UID keeps it from hitting a successor of the same name."""
        if not owner.pod_uid:
            return
        metadata = {"name": owner.pod, "namespace": owner.namespace}
        eviction = client.V1Eviction.from_dict(
            {"metadata": metadata, "deleteOptions": {"preconditions": {"uid": owner.pod_uid}}}
        )
        self._write(lambda api: api.create_namespaced_pod_eviction(owner.pod, owner.namespace, eviction))

    def _write(self, request: Callable[[Any], Awaitable[object]]) -> None:
        if not self._writes.full():  # the agent's log has the message too
            self._writes.put_nowait(request)

    async def _send_writes(self, api: Any) -> None:
        while True:
            request = await self._writes.get()
            try:
                async with asyncio.timeout(REQUEST_S):
                    await request(api)
            except _API_ERRORS as error:
                log.warning("cannot write an Event or evict a pod: %s", _brief(error))
            await asyncio.sleep(WRITE_INTERVAL_S)

    async def _follow(self, api: Any, on_change: Callable[[], None]) -> None:
        retry_s = 0.5
        while True:
            try:
                version = await self._list(api)
                on_change()
                while True:
                    version = await self._watch(api, version, on_change)
                    retry_s = 0.5
            except _API_ERRORS as error:
                self.synced = False
                log.warning(
                    "lost sight of this node's pods; their settings stay as they are: %s", _brief(error)
                )
            await asyncio.sleep(retry_s * random.uniform(0.5, 1.5))
            retry_s = min(2 * retry_s, LONGEST_RETRY_S)

    async def _request(self, api: Any, **options: Any) -> aiohttp.ClientResponse:
        # Plain JSON: the client's models take longer to build than all else that the agent does.
        async with asyncio.timeout(REQUEST_S):
            response: aiohttp.ClientResponse = await api.list_pod_for_all_namespaces_without_preload_content(
                field_selector=f"spec.nodeName={self._node_name}", _request_timeout=2.0 * WATCH_S, **options
            )
        response.raise_for_status()
        return response

    async def _list(self, api: Any) -> str:
        async with await self._request(api) as response, asyncio.timeout(REQUEST_S):
            listed = await response.json()
        self.pods = {pod.uid: pod for pod in map(read_pod, listed["items"])}
        self.synced = True
        return str(listed["metadata"]["resourceVersion"])

    async def _watch(self, api: Any, version: str, on_change: Callable[[], None]) -> str:
        options = {"resource_version": version, "timeout_seconds": WATCH_S, "allow_watch_bookmarks": True}
        async with await self._request(api, watch=True, **options) as response:
            async for change in _json_lines(response):
                kind, item = change["type"], change["object"]
                if kind == "ERROR":
                    raise client.ApiException(status=item.get("code"), reason=item.get("message"))
                version = item["metadata"]["resourceVersion"]
                if kind == "BOOKMARK":
                    continue
                pod = read_pod(item)
                if kind == "DELETED":
                    self.pods.pop(pod.uid, None)
                elif self.pods.get(pod.uid) != pod:
                    self.pods[pod.uid] = pod
                else:
                    continue
                on_change()
        return version


async def _json_lines(response: aiohttp.ClientResponse) -> AsyncIterator[Any]:
    """aiohttp's own `readline` refuses lines as long as a large pod."""
    unread = b""
    while chunk := await asyncio.wait_for(response.content.readany(), QUIET_S):
        *lines, unread = (unread + chunk).split(b"\n")
        for line in lines:
            yield json.loads(line)


def _brief(error: Exception) -> str:
    return " ".join(str(error).split())[:300] or type(error).__name__


def read_pod(item: dict[str, Any]) -> Pod:
    metadata, spec, status = item["metadata"], item["spec"], item.get("status", {})
    runtime_ids = {
        each["name"]: each.get("containerID", "").rpartition("/")[2]
        for each in status.get("initContainerStatuses", []) + status.get("containerStatuses", [])
    }
    containers = {
        each["name"]: Container(
            slice_count=int(parse_quantity(each.get("resources", {}).get("limits", {}).get(RESOURCE, 0))),
            runtime_id=runtime_ids.get(each["name"]) or None,
        )
        for each in spec.get("initContainers", []) + spec["containers"]
    }
    return Pod(
        metadata["namespace"],
        metadata["name"],
        metadata["uid"],
        containers,
        {key: value for key, value in metadata.get("annotations", {}).items() if key.startswith(PREFIX)},
        started_s=datetime.fromisoformat(status["startTime"]).timestamp() if "startTime" in status else None,
        ended=status.get("phase") in ("Succeeded", "Failed"),
    )
