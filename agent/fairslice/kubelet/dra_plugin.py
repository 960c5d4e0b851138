"""The DRA driver's gRPC services. The kubelet dials each socket that appears in its folder of plugins."""

import asyncio
import logging
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple, Protocol

import grpc

from fairslice._proto import dra_pb2 as pb
from fairslice._proto import dra_pb2_grpc as rpc
from fairslice._proto import drahealth_pb2 as health_pb
from fairslice._proto import drahealth_pb2_grpc as health_rpc
from fairslice._proto import pluginregistration_pb2 as registration_pb
from fairslice._proto import pluginregistration_pb2_grpc as registration_rpc
from fairslice.core.dra.preparation import AllocatedDevice
from fairslice.core.errors import InputError
from fairslice.core.requests.request import DRIVER
from fairslice.kubelet.sockets import CHECK_INTERVAL_S, Context, identity, listening

log = logging.getLogger(__name__)

SOCKET_PATH = Path("plugins_registry", f"{DRIVER}.sock")  # under the kubelet's root
HEALTH_INTERVAL_S = 5.0


class ClaimRef(NamedTuple):
    namespace: str
    name: str
    uid: str


class Preparer(Protocol):
    """What the plugin serves. The first two may raise InputError."""

    async def prepare(self, claim: ClaimRef) -> Sequence[tuple[AllocatedDevice, Sequence[str]]]:
        """Each device, with its CDI names."""

    async def unprepare(self, claim: ClaimRef) -> None: ...

    def health(self) -> Mapping[str, bool]:
        """By the device's name."""


class DraPlugin(
    rpc.DRAPluginServicer, health_rpc.DRAResourceHealthServicer, registration_rpc.RegistrationServicer
):
    def __init__(self, preparer: Preparer, kubelet_root: Path, node_name: str) -> None:
        self.registered = False
        self.socket_path = kubelet_root / SOCKET_PATH
        self._preparer, self._node_name = preparer, node_name

    async def serve(self) -> None:
        def add_services(server: grpc.aio.Server) -> None:
            rpc.add_DRAPluginServicer_to_server(self, server)
            health_rpc.add_DRAResourceHealthServicer_to_server(self, server)
            registration_rpc.add_RegistrationServicer_to_server(self, server)

        while True:
            try:
                async with listening(self.socket_path, add_services):
                    ours = identity(self.socket_path)
                    while ours and identity(self.socket_path) == ours:
                        await asyncio.sleep(4 * CHECK_INTERVAL_S)
            finally:
                self.registered = False
            log.info("listening again, since the DRA driver's socket was deleted")

    async def GetInfo(
        self, request: registration_pb.InfoRequest, context: Context
    ) -> registration_pb.PluginInfo:
        versions = ["v1.DRAPlugin", "v1alpha1.DRAResourceHealth"]
        return registration_pb.PluginInfo(type="DRAPlugin", name=DRIVER, supported_versions=versions)

    async def NotifyRegistrationStatus(
        self, request: registration_pb.RegistrationStatus, context: Context
    ) -> registration_pb.RegistrationStatusResponse:
        self.registered = request.plugin_registered
        if self.registered:
            log.info("registered %s with the kubelet", DRIVER)
        else:
            log.warning("the kubelet refuses the DRA driver, which needs Kubernetes 1.34: %s", request.error)
        return registration_pb.RegistrationStatusResponse()

    async def NodePrepareResources(self, request: pb.ClaimsRequest, context: Context) -> pb.PrepareResponse:
        response = pb.PrepareResponse()
        for claim in request.claims:
            answer = response.claims[claim.uid]
            try:
                devices = await self._preparer.prepare(ClaimRef(claim.namespace, claim.name, claim.uid))
            except InputError as error:
                answer.error = _refusal(claim, error)
                continue
            for each, cdi_names in devices:
                names = {"pool_name": each.pool, "device_name": each.device, "share_id": each.share_id}
                answer.devices.add(request_names=[each.request], cdi_device_ids=cdi_names, **names)
        return response

    async def NodeUnprepareResources(
        self, request: pb.ClaimsRequest, context: Context
    ) -> pb.UnprepareResponse:
        response = pb.UnprepareResponse()
        for claim in request.claims:
            answer = response.claims[claim.uid]
            try:
                await self._preparer.unprepare(ClaimRef(claim.namespace, claim.name, claim.uid))
            except InputError as error:
                answer.error = _refusal(claim, error)
        return response

    async def NodeWatchResources(self, request: health_pb.WatchRequest, context: Context) -> None:
        while True:
            response = health_pb.WatchResponse()
            for name, is_well in self._preparer.health().items():
                response.devices.add(
                    device=health_pb.DeviceIdentifier(pool_name=self._node_name, device_name=name),
                    health=health_pb.HEALTHY if is_well else health_pb.UNHEALTHY,
                    last_updated_time=int(time.time()),
                )
            await context.write(response)
            await asyncio.sleep(HEALTH_INTERVAL_S)


def _refusal(claim: pb.Claim, error: InputError) -> str:
    """The kubelet puts it in an Event, and tries again after about a minute."""
    log.warning("refused claim %s/%s: %s", claim.namespace, claim.name, error)
    return f"fairslice refuses claim {claim.name}: {error}"
