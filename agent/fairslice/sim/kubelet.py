"""Just enough of a kubelet and an API server to put pods through the real device plugin, for the demo."""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Any

import grpc

from fairslice._proto import deviceplugin_pb2 as plugin_pb
from fairslice._proto import deviceplugin_pb2_grpc as plugin_rpc
from fairslice._proto import podresources_pb2 as resources_pb
from fairslice._proto import podresources_pb2_grpc as resources_rpc
from fairslice.core.findings import Complaint
from fairslice.core.pods import Pod
from fairslice.core.request import RESOURCE
from fairslice.core.tenants import Owner
from fairslice.kubelet.channel import dial


class StandInCluster(plugin_rpc.RegistrationServicer, resources_rpc.PodResourcesListerServicer):
    def __init__(self, root: Path) -> None:
        self.pods: dict[str, Pod] = {}
        self.synced = True
        self._root = root
        self._held: dict[tuple[str, str], list[str]] = {}  # by pod UID and container
        self._endpoint: asyncio.Future[str] = asyncio.get_running_loop().create_future()
        self._on_change: Callable[[], None] = lambda: None
        for folder in ("device-plugins", "pod-resources"):
            (root / folder).mkdir(parents=True, exist_ok=True)

    @asynccontextmanager
    async def serving(self) -> AsyncIterator[None]:
        server = grpc.aio.server()
        plugin_rpc.add_RegistrationServicer_to_server(self, server)
        resources_rpc.add_PodResourcesListerServicer_to_server(self, server)
        for folder in ("device-plugins", "pod-resources"):
            server.add_insecure_port(f"unix:{self._root / folder}/kubelet.sock")
        await server.start()
        try:
            yield
        finally:
            await server.stop(grace=None)

    async def admit(self, pod: Pod, container: str) -> plugin_pb.ContainerAllocateResponse:
        """The calls that a kubelet makes for a container, in its order."""
        self.pods[pod.uid] = pod
        self._on_change()
        async with dial(self._root / "device-plugins" / await self._endpoint) as channel:
            plugin = plugin_rpc.DevicePluginStub(channel)
            offered = await plugin.ListAndWatch(plugin_pb.Empty()).read()
            taken = {slice_id for ids in self._held.values() for slice_id in ids}
            wish = plugin_pb.PreferredAllocationRequest()
            wish.container_requests.add(
                available_ids=[device.id for device in offered.devices if device.id not in taken],
                allocation_size=pod.containers[container].slice_count,
            )
            ids = list((await plugin.GetPreferredAllocation(wish)).container_responses[0].ids)
            request = plugin_pb.AllocateRequest()
            request.container_requests.add(ids=ids)
            reply: plugin_pb.AllocateResponse = await plugin.Allocate(request)
            self._held[pod.uid, container] = ids
            await plugin.PreStartContainer(plugin_pb.PreStartContainerRequest(ids=ids))
        return reply.container_responses[0]

    async def Register(self, request: plugin_pb.RegisterRequest, context: Any) -> plugin_pb.Empty:
        if not self._endpoint.done():
            self._endpoint.set_result(request.endpoint)
        return plugin_pb.Empty()

    async def List(self, request: Any, context: Any) -> resources_pb.ListPodResourcesResponse:
        response = resources_pb.ListPodResourcesResponse()
        for (uid, container), ids in self._held.items():
            pod = response.pod_resources.add(namespace=self.pods[uid].namespace, name=self.pods[uid].name)
            pod.containers.add(name=container).devices.add(resource_name=RESOURCE, device_ids=ids)
        return response

    # The agent's source of pods

    async def run(self, on_change: Callable[[], None]) -> None:
        self._on_change = on_change

    def warn(self, owner: Owner | None, complaint: Complaint) -> None:
        """Events have no reader here, and the agent logs each one itself."""

    def evict(self, owner: Owner) -> None:
        self.pods.pop(owner.pod_uid or "", None)
