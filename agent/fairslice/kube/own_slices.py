"""The ResourceSlices of the agent's node, and the ResourceClaims that it prepares."""

import asyncio
import contextlib
import itertools
from collections.abc import Callable, Sequence
from typing import NamedTuple

from fairslice.core.requests.request import DRIVER
from fairslice.core.requests.selectors import Json
from fairslice.kube.api import RESOURCE_API, Api, ApiError, Object, claims_path
from fairslice.kube.informer import Informer, backoff_s

SLICES = f"{RESOURCE_API}/resourceslices"
ASK_AGAIN_S = 600.0  # where the cluster has no DRA


class StoredSlice(NamedTuple):
    name: str
    driver: str
    version: str
    generation: int
    uuids: tuple[str, ...]

    @classmethod
    def read(cls, item: Object) -> "StoredSlice":
        metadata, spec = item["metadata"], item["spec"]
        attributes = (each.get("attributes", {}) for each in spec.get("devices", ()))
        uuids = (
            value.get("string", "")
            for each in attributes
            for key, value in each.items()
            if key.lower().endswith("uuid")
        )
        return cls(
            metadata["name"],
            spec["driver"],
            metadata["resourceVersion"],
            spec["pool"]["generation"],
            tuple(uuids),
        )


class OwnSlices:
    def __init__(self, api: Api, node_name: str) -> None:
        self._api, self._node_name = api, node_name
        self._name = f"{node_name[:200]}-{DRIVER}"
        self._on_change: Callable[[], None] = lambda: None
        self._informer = Informer(
            SLICES, StoredSlice.read, lambda *_: self._on_change(), fieldSelector=f"spec.nodeName={node_name}"
        )
        self._written: tuple[Sequence[Json], StoredSlice | None] = (), None
        self.needs_padding = self.is_shareable = True

    @property
    def synced(self) -> bool:
        return self._informer.synced

    def of_other_drivers(self) -> dict[str, set[str]]:
        """The UUIDs that each offers."""
        found: dict[str, set[str]] = {}
        for each in (each for each in self._informer.items.values() if each.driver != DRIVER):
            found.setdefault(each.driver, set()).update(each.uuids)
        return found

    async def run(self, on_change: Callable[[], None]) -> None:
        self._on_change = on_change
        for failures in itertools.count():
            try:
                await self._api.get(SLICES, limit=1, fieldSelector=f"spec.nodeName={self._node_name}")
                break
            except ApiError as error:
                await asyncio.sleep(ASK_AGAIN_S if error.status == 404 else backoff_s(failures, error))
        with contextlib.suppress(ApiError):  # padding does no harm
            self.needs_padding = (await self._api.get("/version"))["gitVersion"].startswith("v1.34.")
        await self._informer.run(self._api)

    async def publish(self, devices: Sequence[Json], node_uid: str) -> None:
        """Writes only if it must. A kubelet deletes its node's slices when it starts.

        Until the watch has brought back the last write, another ends in a conflict.
        """
        stored = next((each for each in self._informer.items.values() if each.name == self._name), None)
        if not devices:
            if stored:
                await self._api.delete(f"{SLICES}/{self._name}")
            return
        if (devices, stored) == self._written:
            return
        owner = {"apiVersion": "v1", "kind": "Node", "name": self._node_name, "uid": node_uid}
        generation = stored.generation + 1 if stored else 1
        body: Object = {
            "apiVersion": RESOURCE_API.removeprefix("/apis/"),
            "kind": "ResourceSlice",
            "metadata": {"name": self._name, "ownerReferences": [owner]},
            "spec": {
                "driver": DRIVER,
                "nodeName": self._node_name,
                "pool": {"name": self._node_name, "generation": generation, "resourceSliceCount": 1},
                "devices": list(devices),
            },
        }
        if stored:
            body["metadata"]["resourceVersion"] = stored.version
            item = await self._api.replace(f"{SLICES}/{self._name}", body)
        else:
            item = await self._api.create(SLICES, body)
        # An API server drops the fields of a feature gate that is off.
        self.is_shareable = all(each.get("allowMultipleAllocations") for each in item["spec"]["devices"])
        self._written = devices, StoredSlice.read(item)

    async def claim(self, namespace: str, name: str) -> Object:
        return await self._api.get(f"{claims_path(namespace)}/{name}")
