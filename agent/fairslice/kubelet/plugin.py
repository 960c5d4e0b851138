"""The device plugin's gRPC service, and its registration with a kubelet that may restart at any time."""

import asyncio
import contextlib
import fcntl
import functools
import logging
import os
import time
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import NoReturn, Protocol

import grpc

from fairslice._proto import deviceplugin_pb2 as pb
from fairslice._proto import deviceplugin_pb2_grpc as rpc
from fairslice.core.errors import InputError
from fairslice.core.tenants.edits import ContainerEdits
from fairslice.kubelet.channel import dial
from fairslice.kubelet.sockets import CHECK_INTERVAL_S, Context, identity, listening

log = logging.getLogger(__name__)

SOCKET_NAME, KUBELET_SOCKET = "fairslice.sock", "kubelet.sock"
MAX_MESSAGE_BYTES = 4 << 20  # the kubelet's limit; a longer list silently leaves the node with no slices
# A kubelet that accepted us and has not asked for the list by now has dropped us.
STREAM_PATIENCE_S = 3.0


class Allocator(Protocol):
    """What the plugin serves. Each call may raise InputError."""

    def health(self) -> Mapping[str, bool]: ...
    def numa_node(self, device_id: str) -> int | None: ...
    async def prefer(
        self, available: Collection[str], required: Collection[str], count: int
    ) -> list[str]: ...
    async def allocate(self, ids: Collection[str]) -> ContainerEdits: ...
    async def prepare(self, ids: Collection[str]) -> None: ...


class DevicePlugin(rpc.DevicePluginServicer):
    def __init__(
        self,
        allocator: Allocator,
        resource: str,
        kubelet_root: Path,
        confirm_before_start: bool,
        socket_name: str = SOCKET_NAME,
    ) -> None:
        self._allocator, self._resource, self._socket_name = allocator, resource, socket_name
        self._folder = kubelet_root / "device-plugins"
        self._options = pb.DevicePluginOptions(
            pre_start_required=confirm_before_start, get_preferred_allocation_available=True
        )
        self.offered: set[str] = set()  # the healthy IDs that the kubelet was last sent
        self._streams: set[asyncio.Event] = set()
        self._begin_anew = False
        if not self._folder.is_dir():
            raise InputError(
                f"no kubelet: {self._folder} is missing. Mount it, correct kubeletRoot, or use --standalone"
            )

    @property
    def registered(self) -> bool:
        return bool(self._streams)

    def announce(self) -> None:
        """Sends the kubelet the list again."""
        for changed in self._streams:
            changed.set()

    def register_anew(self) -> None:
        self._begin_anew = True

    def other_sockets(self) -> set[tuple[str, int]]:
        """It changes when another plugin comes, goes or restarts."""
        try:
            with os.scandir(self._folder) as entries:
                others = [e for e in entries if not (e.is_file() or e.name in (SOCKET_NAME, KUBELET_SOCKET))]
                return {(entry.name, entry.stat().st_mtime_ns) for entry in others}
        except OSError:
            return set()

    async def run(self, on_rival: Callable[[], None]) -> None:
        """Two agents would keep taking the socket from each other, so the later one waits."""
        self._device_list()  # so that one that is too long ends the agent, and not only the stream
        folder_fd = os.open(self._folder, os.O_RDONLY)
        try:
            if not _try_lock(folder_fd):
                on_rival()
                while not _try_lock(folder_fd):
                    await asyncio.sleep(CHECK_INTERVAL_S)
            await self.serve()
        finally:
            os.close(folder_fd)

    async def serve(self) -> None:
        socket_path = self._folder / self._socket_name
        while True:
            async with listening(
                socket_path, functools.partial(rpc.add_DevicePluginServicer_to_server, self)
            ):
                await self._stay_registered(socket_path)
            log.info("listening again, for a kubelet that has restarted or dropped us")

    async def _stay_registered(self, socket_path: Path) -> None:
        next_try_s, last_problem = 0.0, None
        self._begin_anew, ours = False, identity(socket_path)
        while ours and identity(socket_path) == ours and not self._begin_anew:
            if not self.registered and time.monotonic() >= next_try_s:
                problem = await self._register()
                if problem is None:
                    next_try_s = time.monotonic() + STREAM_PATIENCE_S
                elif problem != last_problem:
                    log.warning("cannot register with the kubelet, and will keep trying: %s", problem)
                last_problem = problem
            await asyncio.sleep(CHECK_INTERVAL_S)

    async def _register(self) -> str | None:
        request = pb.RegisterRequest(
            version="v1beta1", endpoint=self._socket_name, resource_name=self._resource, options=self._options
        )
        try:
            async with dial(self._folder / KUBELET_SOCKET) as channel:
                await rpc.RegistrationStub(channel).Register(request, timeout=15)
        except grpc.aio.AioRpcError as error:
            return error.details() or error.code().name
        log.info("registered %s with the kubelet", self._resource)
        return None

    def _device_list(self) -> pb.ListAndWatchResponse:
        health = self._allocator.health()
        self.offered = {slice_id for slice_id, healthy in health.items() if healthy}
        devices = pb.ListAndWatchResponse(
            devices=[
                pb.Device(id=each, health="Healthy" if well else "Unhealthy") for each, well in health.items()
            ]
        )
        for device in devices.devices:
            if (numa_node := self._allocator.numa_node(device.id)) is not None:
                device.topology.nodes.add(id=numa_node)
        if devices.ByteSize() > MAX_MESSAGE_BYTES:
            raise InputError("this node has more slices than the kubelet accepts: exclude some GPUs")
        return devices

    async def GetDevicePluginOptions(self, request: pb.Empty, context: Context) -> pb.DevicePluginOptions:
        return self._options

    async def ListAndWatch(self, request: pb.Empty, context: Context) -> None:
        changed = asyncio.Event()
        self._streams.add(changed)
        try:
            while True:
                changed.clear()
                await context.write(self._device_list())
                await changed.wait()
        finally:
            self._streams.discard(changed)

    async def GetPreferredAllocation(
        self, request: pb.PreferredAllocationRequest, context: Context
    ) -> pb.PreferredAllocationResponse:
        response = pb.PreferredAllocationResponse()
        for each in request.container_requests:
            try:
                ids = await self._allocator.prefer(
                    list(each.available_ids), list(each.must_include_ids), each.allocation_size
                )
            except InputError as error:
                await _refuse(context, error)
            response.container_responses.add(ids=ids)
        return response

    async def Allocate(self, request: pb.AllocateRequest, context: Context) -> pb.AllocateResponse:
        try:
            edits = [await self._allocator.allocate(list(each.ids)) for each in request.container_requests]
        except InputError as error:
            await _refuse(context, error)
        return pb.AllocateResponse(container_responses=map(_response, edits))

    async def PreStartContainer(
        self, request: pb.PreStartContainerRequest, context: Context
    ) -> pb.PreStartContainerResponse:
        try:
            await self._allocator.prepare(request.ids)
        except InputError as error:  # the kubelet tries again
            await _refuse(context, error)
        return pb.PreStartContainerResponse()


def _try_lock(fd: int) -> bool:
    with contextlib.suppress(BlockingIOError):
        fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
        return True
    return False


async def _refuse(context: Context, error: InputError) -> NoReturn:
    """The kubelet puts the message in the pod's status."""
    log.warning("refused a container: %s", error)
    await context.abort(grpc.StatusCode.INVALID_ARGUMENT, f"fairslice: {error}")


def _response(edits: ContainerEdits) -> pb.ContainerAllocateResponse:
    response = pb.ContainerAllocateResponse(envs=edits.environment)
    for mount in edits.mounts:
        paths = {"host_path": str(mount.host_path), "container_path": str(mount.container_path)}
        response.mounts.add(**paths, read_only=mount.read_only)
    for device in edits.devices:
        paths = {"host_path": str(device.host_path), "container_path": str(device.container_path)}
        response.devices.add(**paths, permissions="rw")
    for name in edits.cdi_devices:
        response.cdi_devices.add(name=name)
    return response
