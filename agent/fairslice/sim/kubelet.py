"""Just enough of a kubelet to put containers through the real device plugin, for the demo and the soak."""

import asyncio
import base64
import contextlib
import json
from collections.abc import AsyncIterator, Callable, Mapping
from pathlib import Path
from typing import Any

import grpc

from fairslice._proto import deviceplugin_pb2 as plugin_pb
from fairslice._proto import deviceplugin_pb2_grpc as plugin_rpc
from fairslice._proto import podresources_pb2 as resources_pb
from fairslice._proto import podresources_pb2_grpc as resources_rpc
from fairslice.core.allocation.slices import gpu_of
from fairslice.core.requests.pods import Pod
from fairslice.core.requests.request import RESOURCE
from fairslice.core.tenants.tenant import Owner
from fairslice.core.tenants.violations import WarningEvent
from fairslice.kubelet.channel import KubeletError, dial
from fairslice.node.state import store

# A real kubelet waits for ever.
CALL_TIMEOUT_S = 30


class Kubelet(plugin_rpc.RegistrationServicer, resources_rpc.PodResourcesListerServicer):
    def __init__(self, root: Path) -> None:
        self.offered: Mapping[str, bool] = {}  # health by ID; empty while no plugin is connected
        self.held: dict[Owner, list[str]] = {}  # it outlasts a restart
        self.foreign: dict[Owner, tuple[str, list[str]]] = {}  # another plugin's resource and IDs
        self.rivals: dict[str, list[str]] = {}  # the IDs that other plugins offer, by resource
        self.confirms = True  # otherwise it acts as if no plugin had asked for PreStartContainer
        self.avoided_gpu = ""  # `prefer` leaves its slices out
        self.checkpoint_path = root / "device-plugins/kubelet_internal_checkpoint"
        self._entries: dict[Owner, dict[str, Any]] = {}
        self._root = root
        self._server: grpc.aio.Server | None = None
        self._following: asyncio.Task[None] | None = None
        self._plugin: plugin_rpc.DevicePluginStub | None = None
        self._pre_start = False
        for folder in ("device-plugins", "pod-resources"):
            (root / folder).mkdir(parents=True, exist_ok=True)

    async def start(self) -> None:
        for path in (self._root / "device-plugins").glob("*.sock"):  # this is how plugins learn of it
            path.unlink(missing_ok=True)
        self._server = grpc.aio.server()
        plugin_rpc.add_RegistrationServicer_to_server(self, self._server)
        resources_rpc.add_PodResourcesListerServicer_to_server(self, self._server)
        for folder in ("device-plugins", "pod-resources"):
            self._server.add_insecure_port(f"unix:{self._root / folder}/kubelet.sock")
        await self._server.start()

    async def stop(self) -> None:
        if self._server:
            await self._server.stop(grace=None)
        self._server = None
        await self.drop_plugin()

    async def admit(self, owner: Owner, count: int, pod_uid: str = "") -> Path:
        """The calls that a kubelet makes for a container, in its order. Returns the tenant's folder."""
        self.held[owner] = []
        try:
            return await self.allocate(owner, await self.prefer(count), pod_uid)
        except KubeletError:
            del self.held[owner]
            raise

    async def prefer(self, count: int) -> list[str]:
        taken = {slice_id for ids in self.held.values() for slice_id in ids}
        free = [slice_id for slice_id, healthy in self.offered.items() if healthy and slice_id not in taken]
        free = [slice_id for slice_id in free if gpu_of(slice_id) != self.avoided_gpu]
        if len(free) < count:
            raise KubeletError(f"{count} slices are wanted and {len(free)} are free")
        wish = plugin_pb.PreferredAllocationRequest()
        wish.container_requests.add(available_ids=free, allocation_size=count)
        return list((await self._call("GetPreferredAllocation", wish)).container_responses[0].ids)

    async def allocate(self, owner: Owner, ids: list[str], pod_uid: str = "") -> Path:
        request = plugin_pb.AllocateRequest()
        request.container_requests.add(ids=ids)
        reply = (await self._call("Allocate", request)).container_responses[0]
        self.held[owner] = ids
        if pod_uid:
            self._checkpoint(owner, pod_uid, reply.SerializeToString())
        if self._pre_start and self.confirms:
            await self._call("PreStartContainer", plugin_pb.PreStartContainerRequest(ids=ids))
        return next(
            Path(m.host_path) for m in reply.mounts if m.container_path == str(store.CONTAINER_FOLDER)
        )

    def _checkpoint(self, owner: Owner, pod_uid: str, reply: bytes) -> None:
        """As in the real one, ended pods leave the file only when it is next written."""
        self._entries = {each: entry for each, entry in self._entries.items() if each in self.held}
        self._entries[owner] = {
            "PodUID": pod_uid,
            "ContainerName": owner.container,
            "ResourceName": RESOURCE,
            "DeviceIDs": {"-1": self.held[owner]},
            "AllocResp": base64.b64encode(reply).decode(),
        }
        draft = self.checkpoint_path.with_suffix(".new")
        draft.write_text(json.dumps({"Data": {"PodDeviceEntries": list(self._entries.values())}}))
        draft.replace(self.checkpoint_path)

    async def _call(self, method: str, request: object) -> Any:
        if not self._plugin:
            raise KubeletError("no plugin is connected")
        try:
            return await getattr(self._plugin, method)(request, timeout=CALL_TIMEOUT_S)
        except grpc.aio.AioRpcError as error:
            raise KubeletError(error.details()) from None
        except asyncio.CancelledError:
            if (task := asyncio.current_task()) and task.cancelling():
                raise
            raise KubeletError("the plugin has gone") from None  # and its channel was closed under the call

    async def _follow(self, endpoint: str) -> None:
        try:
            async with dial(self._root / "device-plugins" / endpoint) as channel:
                self._plugin = plugin_rpc.DevicePluginStub(channel)
                with contextlib.suppress(grpc.aio.AioRpcError):
                    async for listed in self._plugin.ListAndWatch(plugin_pb.Empty()):
                        self.offered = {each.id: each.health == "Healthy" for each in listed.devices}
        finally:
            self._plugin, self.offered = None, {}

    async def drop_plugin(self) -> None:
        if self._following:
            self._following.cancel()
            await asyncio.wait([self._following])

    async def Register(self, request: plugin_pb.RegisterRequest, context: Any) -> plugin_pb.Empty:
        await self.drop_plugin()
        self._pre_start = request.options.pre_start_required
        self._following = asyncio.create_task(self._follow(request.endpoint))
        return plugin_pb.Empty()

    async def List(self, request: Any, context: Any) -> resources_pb.ListPodResourcesResponse:
        response = resources_pb.ListPodResourcesResponse()
        ours = {owner: (RESOURCE, ids) for owner, ids in self.held.items()}
        for owner, (resource, ids) in (ours | self.foreign).items():
            pod = response.pod_resources.add(namespace=owner.namespace, name=owner.pod)
            pod.containers.add(name=owner.container).devices.add(resource_name=resource, device_ids=ids)
        return response

    async def GetAllocatableResources(
        self, request: Any, context: Any
    ) -> resources_pb.AllocatableResourcesResponse:
        response = resources_pb.AllocatableResourcesResponse()
        ours = [slice_id for slice_id, healthy in self.offered.items() if healthy]
        for resource, ids in ({RESOURCE: ours} | self.rivals).items():
            response.devices.add(resource_name=resource, device_ids=ids)
        return response


class StandInCluster:
    """A kubelet, and the source of pods for an agent in the same process."""

    def __init__(self, root: Path) -> None:
        self.pods: dict[str, Pod] = {}
        self.synced = True
        self._kubelet = Kubelet(root)
        self._on_change: Callable[[], None] = lambda: None

    @contextlib.asynccontextmanager
    async def serving(self) -> AsyncIterator[None]:
        await self._kubelet.start()
        try:
            yield
        finally:
            await self._kubelet.stop()

    async def admit(self, pod: Pod, container: str) -> Path:
        self.pods[pod.uid] = pod
        self._on_change()
        while not self._kubelet.offered:
            await asyncio.sleep(0.02)
        owner = Owner(pod.namespace, pod.name, container)
        return await self._kubelet.admit(owner, pod.containers[container].slice_count)

    async def run(self, on_change: Callable[[], None]) -> None:
        self._on_change = on_change

    def warn(self, owner: Owner | None, warning: WarningEvent) -> None:
        """Events have no reader here, and the agent logs each one itself."""

    def evict(self, owner: Owner) -> None:
        self.pods.pop(owner.pod_uid or "", None)
