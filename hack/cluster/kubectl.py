"""The test cluster's API, through kubectl: a client on the host has no way into the sandbox's network."""

import json
import socket
from collections.abc import Iterable
from contextlib import closing, suppress
from http import HTTPStatus
from http.client import HTTPConnection, HTTPException
from typing import Any
from urllib.parse import urlencode

from hack.cluster.control_plane import KUBECONFIG, PROXY_SOCKET
from hack.cluster.sandbox import Sandbox

Object = dict[str, Any]

# What tests wait for most.
PATHS = {
    "pod": "/api/v1/namespaces/{}/pods",
    "event": "/api/v1/namespaces/{}/events",
    "node": "/api/v1/nodes",
    "deployment": "/apis/apps/v1/namespaces/{}/deployments",
    "gpunode": "/apis/fairslice.io/v1alpha1/gpunodes",
    "pool": "/apis/fairslice.io/v1alpha1/pools",
}
QUERY_KEYS = {"--selector": "labelSelector", "--field-selector": "fieldSelector"}
READ_TIMEOUT_S = 60


class Kubectl:
    def __init__(self, sandbox: Sandbox, namespace: str = "default") -> None:
        self._sandbox = sandbox
        self.namespace = namespace

    def __call__(self, *arguments: str, stdin: str = "") -> str:
        scope = [f"--kubeconfig={KUBECONFIG}", f"--namespace={self.namespace}"]
        return self._sandbox.run("kubectl", *scope, *arguments, stdin=stdin)

    def within(self, namespace: str) -> "Kubectl":
        return Kubectl(self._sandbox, namespace)

    def apply(self, *objects: Object) -> None:
        self("apply", "--server-side", "--filename=-", stdin=listing(objects))

    def get(self, kind: str, name: str) -> Object:
        return self._read_directly(kind, name) or json.loads(self("get", kind, name, "--output=json"))

    def list(self, kind: str, *selectors: str) -> list[Object]:
        found = self._read_directly(kind, "", *selectors) or json.loads(
            self("get", kind, *selectors, "-o=json")
        )
        items: list[Object] = found["items"]
        return items

    def _read_directly(self, kind: str, name: str, *selectors: str) -> Object | None:
        """Waiting tests ask again and again, and each kubectl takes 0.1 s of CPU. Errors are left to it."""
        path, options = PATHS.get(kind.removesuffix("s")), [each.partition("=") for each in selectors]
        if not path or any(flag not in QUERY_KEYS for flag, _, _ in options):
            return None
        query = urlencode({QUERY_KEYS[flag]: value for flag, _, value in options})
        if body := self.read(f"{path.format(self.namespace)}/{name}?{query}"):
            found: Object = json.loads(body, object_hook=_without_managed_fields)
            return found
        return None

    def read(self, path: str) -> bytes:
        """What the API server has at this path, or nothing."""
        with suppress(OSError, HTTPException), closing(HTTPConnection("localhost")) as connection:
            connection.sock = socket.socket(socket.AF_UNIX)
            connection.sock.settimeout(READ_TIMEOUT_S)
            connection.sock.connect(str(self._sandbox.path(PROXY_SOCKET)))
            connection.request("GET", path)
            with connection.getresponse() as response:
                if response.status == HTTPStatus.OK:
                    return response.read()
        return b""


def _without_managed_fields(part: Object) -> Object:
    part.pop("managedFields", None)
    return part


def listing(objects: Iterable[Object]) -> str:
    return json.dumps({"apiVersion": "v1", "kind": "List", "items": [*objects]})


def is_ready(pod_or_node: Object) -> bool:
    conditions = pod_or_node["status"].get("conditions", [])
    return any(condition["type"] == "Ready" and condition["status"] == "True" for condition in conditions)
