"""Follows the pods of one node, and writes Events about them."""

import asyncio
import json
import logging
import random
from collections.abc import AsyncIterator, Callable
from datetime import UTC, datetime
from typing import Any

import aiohttp
from kubernetes.aio import client, config
from kubernetes.utils import parse_quantity

from fairslice.core.errors import InputError
from fairslice.core.pods import Container, Pod
from fairslice.core.request import PREFIX, RESOURCE

log = logging.getLogger(__name__)

WATCH_S = 300
REQUEST_S = 30
# The server sends a bookmark about once a minute. A watch that is quiet for longer is dead.
QUIET_S = 100
LONGEST_RETRY_S = 30
MAX_WAITING_EVENTS = 1000
EVENT_INTERVAL_S = 0.2

_API_ERRORS = (aiohttp.ClientError, OSError, TimeoutError, ValueError, client.ApiException)


class NodePods:
    """`pods` is by UID, and holds only those that ask for slices. It is current while `synced`."""

    def __init__(self, node_name: str) -> None:
        self.pods: dict[str, Pod] = {}
        self.synced = False
        self._node_name = node_name
        self._events: asyncio.Queue[dict[str, Any]] = asyncio.Queue(MAX_WAITING_EVENTS)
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
            tasks.create_task(self._send_events(api))

    def warn(self, pod: Pod, reason: str, message: str) -> None:
        now = datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%SZ")
        about = {
            "apiVersion": "v1",
            "kind": "Pod",
            "namespace": pod.namespace,
            "name": pod.name,
            "uid": pod.uid,
        }
        event = {
            "metadata": {"generateName": f"{pod.name[:200].rstrip('.-')}-", "namespace": pod.namespace},
            "involvedObject": about,
            "type": "Warning",
            "reason": reason,
            "message": message,
            "source": {"component": "fairslice", "host": self._node_name},
            "firstTimestamp": now,
            "lastTimestamp": now,
            "count": 1,
        }
        if not self._events.full():  # the agent's log has the message too
            self._events.put_nowait(event)

    async def _send_events(self, api: Any) -> None:
        while True:
            event = await self._events.get()
            try:
                async with asyncio.timeout(REQUEST_S):
                    body = client.CoreV1Event.from_dict(event)
                    await api.create_namespaced_event(event["metadata"]["namespace"], body)
            except _API_ERRORS as error:
                log.warning("cannot write an Event: %s", _brief(error))
            await asyncio.sleep(EVENT_INTERVAL_S)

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
        self.pods = {pod.uid: pod for pod in map(read_pod, listed["items"]) if pod}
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
                if kind == "BOOKMARK" or not (pod := read_pod(item)):
                    continue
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


def read_pod(item: dict[str, Any]) -> Pod | None:
    """None for a pod that asks for no slices."""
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
    if not any(container.slice_count for container in containers.values()):
        return None
    return Pod(
        metadata["namespace"],
        metadata["name"],
        metadata["uid"],
        containers,
        {key: value for key, value in metadata.get("annotations", {}).items() if key.startswith(PREFIX)},
        started_s=datetime.fromisoformat(status["startTime"]).timestamp() if "startTime" in status else None,
        ended=status.get("phase") in ("Succeeded", "Failed"),
    )
