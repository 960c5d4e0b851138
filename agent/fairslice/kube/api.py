"""The API server, in plain JSON.

The Kubernetes client finds the server and keeps the credentials fresh. Its models are not used: building
them takes longer than all else that our programs do.
"""

import asyncio
import contextlib
import json
from collections.abc import AsyncGenerator, AsyncIterator
from pathlib import Path
from typing import Any, Self

import aiohttp
import yaml
from kubernetes.aio import client, config
from kubernetes.aio.client.rest import RESTClientObject

from fairslice.core.errors import InputError

Object = dict[str, Any]

GROUP_VERSION = "fairslice.io/v1alpha1"
NAMESPACES = "/api/v1/namespaces"
POOLS = f"/apis/{GROUP_VERSION}/pools"
RESOURCE_API = "/apis/resource.k8s.io/v1"

PAGE_SIZE = 500
REQUEST_S = 30
# The server sends a bookmark about once a minute. A watch that is quiet for longer is dead.
QUIET_S = 100

MERGE = "application/merge-patch+json"
STRATEGIC_MERGE = "application/strategic-merge-patch+json"


class ApiError(Exception):
    """`status` is HTTP's, or 0 if there was no usable answer: a write may then have taken effect."""

    def __init__(self, status: int, message: str, retry_after_s: float = 0) -> None:
        super().__init__(" ".join(message.split())[:300])
        self.status = status
        self.retry_after_s = retry_after_s


def pod_path(namespace: str, name: str) -> str:
    return f"/api/v1/namespaces/{namespace}/pods/{name}"


def claims_path(namespace: str, kind: str = "resourceclaims") -> str:
    return f"{RESOURCE_API}/namespaces/{namespace}/{kind}"


class Api:
    """An asynchronous context manager. With no kubeconfig it uses its pod's service account."""

    def __init__(self, kubeconfig: Path | Object | None = None, context: str | None = None) -> None:
        self._kubeconfig, self._context = kubeconfig, context
        self._configuration = client.Configuration()
        if kubeconfig is None:
            try:
                config.load_incluster_config(self._configuration)
            except config.ConfigException as error:
                raise InputError(
                    f"no API server: {error} Run this in a pod with a service account, or give --kubeconfig"
                ) from None

    async def __aenter__(self) -> Self:
        if self._kubeconfig:
            await self._read_kubeconfig()
        try:
            connector = aiohttp.TCPConnector(ssl=RESTClientObject(self._configuration).ssl_context)
        except OSError as error:
            raise InputError(f"cannot use the kubeconfig's certificates or key: {error}") from None
        self._session = aiohttp.ClientSession(
            connector=connector, timeout=aiohttp.ClientTimeout(), proxy=self._configuration.proxy
        )
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._session.close()

    async def _read_kubeconfig(self) -> None:
        source, choice = self._kubeconfig, (self._context, self._configuration)
        try:
            if isinstance(source, Path):
                await config.load_kube_config(str(source), *choice, persist_config=False)
            else:
                await config.load_kube_config_from_dict(source, *choice)
        except (config.ConfigException, OSError, ValueError, TypeError, yaml.YAMLError) as error:
            name = source if isinstance(source, Path) else f"context {self._context}"
            raise InputError(f"cannot use the kubeconfig {name}: {error}") from None

    async def get(self, path: str, **query: str | int) -> Object:
        return await self._call("GET", path, params=query)

    async def pages(self, path: str, **query: str) -> AsyncIterator[Object]:
        """A list, of which there is always a first page. All are of the same moment."""
        while True:
            yield (page := await self.get(path, limit=PAGE_SIZE, **query))
            if not page["metadata"].get("continue"):
                return
            query["continue"] = page["metadata"]["continue"]

    async def items(self, path: str, **query: str) -> list[Object]:
        return [item async for page in self.pages(path, **query) for item in page["items"]]

    async def create(self, path: str, body: Object) -> Object:
        return await self._call("POST", path, json=body)

    async def replace(self, path: str, body: Object) -> Object:
        return await self._call("PUT", path, json=body)

    async def patch(self, path: str, body: Object, kind: str = MERGE) -> Object:
        return await self._call("PATCH", path, json=body, headers={"Content-Type": kind})

    async def delete(self, path: str, options: Object | None = None) -> Object:
        return await self._call("DELETE", path, json=options)

    async def watch(self, path: str, **query: str | int) -> AsyncGenerator[Object, None]:
        """Each change, until the server ends the watch."""
        async with self._send("GET", path, params={**query, "watch": "true"}) as response:
            unread = b""
            # aiohttp's own `readline` refuses lines as long as a large pod.
            while chunk := await _next_chunk(response):
                *lines, unread = (unread + chunk).split(b"\n")
                for change in map(json.loads, lines):
                    if change["type"] == "ERROR":
                        raise ApiError(change["object"].get("code", 0), change["object"].get("message", ""))
                    yield change

    async def _call(self, method: str, path: str, **options: Any) -> Object:
        async with self._send(method, path, **options) as response, asyncio.timeout(REQUEST_S):
            answer: Object = json.loads(await response.read())
            return answer

    @contextlib.asynccontextmanager
    async def _send(
        self, method: str, path: str, headers: dict[str, str] | None = None, **options: Any
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        settings = self._configuration
        try:
            async with contextlib.AsyncExitStack() as stack:
                async with asyncio.timeout(REQUEST_S):
                    credentials = {
                        each["key"]: each["value"].strip()
                        for each in (await settings.auth_settings()).values()
                    }
                    request = self._session.request(
                        method,
                        settings.host + path,
                        headers={"User-Agent": "fairslice", **credentials, **(headers or {})},
                        server_hostname=settings.tls_server_name,
                        **options,
                    )
                    response = await stack.enter_async_context(request)
                    # The client reads a pod's token again each minute, but a kubeconfig's never.
                    if response.status == 401 and self._kubeconfig:
                        with contextlib.suppress(InputError):
                            await self._read_kubeconfig()
                    if not response.ok:
                        raise await _refusal(response)
                yield response
        except (aiohttp.ClientError, OSError, ValueError, config.ConfigException) as error:
            raise ApiError(0, str(error) or "the API server did not answer in time") from None


async def _next_chunk(response: aiohttp.ClientResponse) -> bytes:
    async with asyncio.timeout(QUIET_S):  # `wait_for` would lose a cancellation that comes with the data
        return await response.content.readany()


async def _refusal(response: aiohttp.ClientResponse) -> ApiError:
    message = await response.text(errors="replace")
    with contextlib.suppress(ValueError, LookupError, TypeError):
        message = json.loads(message)["message"]
    wait = response.headers.get("Retry-After", "")
    return ApiError(response.status, message or str(response.reason), int(wait) if wait.isdecimal() else 0)
