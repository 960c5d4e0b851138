"""Stand-ins for what the scheduler and the kubelet do with ResourceClaims."""

import asyncio
import contextlib
import itertools
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import grpc

from fairslice._proto import dra_pb2 as pb
from fairslice._proto import dra_pb2_grpc as rpc
from fairslice._proto import pluginregistration_pb2 as registration_pb
from fairslice._proto import pluginregistration_pb2_grpc as registration_rpc
from fairslice.core.requests.request import DRIVER
from fairslice.core.units import SLICE_BYTES, parse_quantity
from fairslice.kubelet.channel import KubeletError, dial
from fairslice.kubelet.dra_plugin import SOCKET_PATH
from fairslice.kubelet.sockets import identity
from fairslice.node.state.store import CONTAINER_FOLDER
from hack.harness.api_server import ApiServer, Object

_numbers = itertools.count()


def allocated_claim(pod: Object, slices_by_gpu: Mapping[str, int], **consumed: str) -> Object:
    """With a request for each GPU. `pod` is as stored, and has a claim of the name that `with_claim` gave."""
    metadata, node = pod["metadata"], pod["spec"]["nodeName"]
    results = [
        {
            "request": f"gpu-{number}",
            "driver": DRIVER,
            "pool": node,
            "device": gpu.lower(),
            "consumedCapacity": {"memory": str(count * SLICE_BYTES), "time": "0", **consumed},
        }
        for number, (gpu, count) in enumerate(slices_by_gpu.items())
    ]
    return {
        "metadata": {
            "namespace": metadata["namespace"],
            "name": pod["spec"]["resourceClaims"][0]["resourceClaimName"],
        },
        "spec": {"devices": {"requests": [{"name": each["request"], "exactly": {}} for each in results]}},
        "status": {
            "allocation": {"devices": {"results": results}},
            "reservedFor": [{"resource": "pods", "name": metadata["name"], "uid": metadata["uid"]}],
        },
    }


def with_claim(spec: Object) -> Object:
    """Each container names one new claim."""
    containers = [each | {"resources": {"claims": [{"name": "gpu"}]}} for each in spec["containers"]]
    entry = {"name": "gpu", "resourceClaimName": f"claim-{next(_numbers)}"}
    return spec | {"containers": containers, "resourceClaims": [entry]}


def offered_slices(api: ApiServer) -> dict[str, int]:
    """By UUID."""
    devices = (each for item in api.objects("resourceslices") for each in item["spec"]["devices"])
    return {
        each["attributes"]["uuid"]["string"]: int(parse_quantity(each["capacity"]["memory"]["value"]))
        // SLICE_BYTES
        for each in devices
        if "uuid" in each.get("attributes", {}) and "capacity" in each
    }


class DraManager:
    """The kubelet's part."""

    def __init__(self, root: Path, cdi_dir: Path) -> None:
        self.call_timeout_s = 45.0
        self.to_unprepare: list[Object] = []  # it keeps trying
        self._socket, self._cdi_dir = root / SOCKET_PATH, cdi_dir
        self._channel: grpc.aio.Channel | None = None
        self._task: asyncio.Task[None] | None = None
        self._socket.parent.mkdir(parents=True, exist_ok=True)

    @property
    def has_driver(self) -> bool:
        return bool(self._channel)

    async def start(self) -> None:
        self._task = asyncio.create_task(self._run())

    async def stop(self) -> None:
        if self._task:
            self._task.cancel()
            await asyncio.wait([self._task])

    async def _run(self) -> None:
        while True:
            if found := identity(self._socket):
                with contextlib.suppress(grpc.aio.AioRpcError):
                    await self._use_driver(found)
            await asyncio.sleep(0.05)

    async def _use_driver(self, found: object) -> None:
        async with dial(self._socket) as channel:
            registration = registration_rpc.RegistrationStub(channel)
            await registration.GetInfo(registration_pb.InfoRequest(), timeout=5)
            try:
                self._channel = channel
                status = registration_pb.RegistrationStatus(plugin_registered=True)
                await registration.NotifyRegistrationStatus(status, timeout=5)
                while identity(self._socket) == found:
                    for claim in list(self.to_unprepare):
                        with contextlib.suppress(KubeletError):
                            await self.call("NodeUnprepareResources", claim)
                            self.to_unprepare.remove(claim)
                    await asyncio.sleep(0.05)
            finally:
                self._channel = None

    async def call(self, method: str, claim: Object) -> Any:
        if not self._channel:
            raise KubeletError("no driver is registered")
        names = {key: claim["metadata"][key] for key in ("namespace", "name", "uid")}
        try:
            call = getattr(rpc.DRAPluginStub(self._channel), method)
            response = await call(pb.ClaimsRequest(claims=[pb.Claim(**names)]), timeout=self.call_timeout_s)
        except grpc.aio.AioRpcError as error:
            raise KubeletError(error.details()) from None
        except asyncio.CancelledError:
            if (task := asyncio.current_task()) and task.cancelling():
                raise
            raise KubeletError("the driver has gone") from None  # and its channel was closed under the call
        if (answer := response.claims[names["uid"]]).error:
            raise KubeletError(answer.error)
        return answer

    async def prepare(self, claim: Object) -> Path:
        """Returns the tenant's folder."""
        answer = await self.call("NodePrepareResources", claim)
        return self.resolve(answer.devices[0].cdi_device_ids[0])

    def resolve(self, cdi_name: str) -> Path:
        """The tenant's folder, as the runtime would find it."""
        for path in self._cdi_dir.glob("*.json"):
            with contextlib.suppress(FileNotFoundError):
                document = json.loads(path.read_bytes())
                for device in document["devices"]:
                    if f"{document['kind']}={device['name']}" == cdi_name:
                        mounts = {
                            each["containerPath"]: each["hostPath"]
                            for each in device["containerEdits"]["mounts"]
                        }
                        return Path(mounts[str(CONTAINER_FOLDER)])
        raise KubeletError(f"unresolvable CDI device {cdi_name}")
