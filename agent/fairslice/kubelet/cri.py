"""Asks the container runtime what it makes of CDI devices. One with CDI off ignores them in silence."""

import secrets
from collections.abc import Collection
from pathlib import Path

import grpc

from fairslice._proto import cri_pb2 as pb
from fairslice._proto import cri_pb2_grpc as rpc
from fairslice.kubelet.channel import KubeletError, dial

SOCKETS = (
    "/run/containerd/containerd.sock",
    "/run/crio/crio.sock",
    "/run/k3s/containerd/containerd.sock",
    "/run/k0s/containerd.sock",
    "/var/snap/microk8s/common/run/containerd.sock",
)
PATIENCE_S = 10.0

_POD = "io.kubernetes.pod."
_RUNNING = 1


async def specification_with(socket_path: Path, pod_uid: str, cdi_devices: Collection[str]) -> str:
    """What the runtime says of a container that has these devices. That is created in this pod, from its
    image, and removed without having run."""
    try:
        async with dial(socket_path) as channel:
            runtime = rpc.RuntimeServiceStub(channel)
            wanted = pb.ListContainersRequest(filter={"labels": {_POD + "uid": pod_uid}})
            listed = await runtime.ListContainers(wanted, timeout=PATIENCE_S)
            if not (own := next((each for each in listed.containers if each.state == _RUNNING), None)):
                raise KubeletError("it does not run the agent's pod")
            request = pb.CreateContainerRequest(
                sandbox_id=own.sandbox_id,
                config={
                    "metadata": {"name": f"cdi-check-{secrets.token_hex(4)}"},
                    "image": {"name": own.image_ref},
                    "command": ["true"],
                    "cdi_devices": [{"name": name} for name in cdi_devices],
                },
                sandbox={"metadata": {key: own.labels[_POD + key] for key in ("name", "uid", "namespace")}},
            )
            created = await runtime.CreateContainer(request, timeout=PATIENCE_S)
            try:
                question = pb.ContainerStatusRequest(id=created.id, verbose=True)
                return "".join((await runtime.ContainerStatus(question, timeout=PATIENCE_S)).info.values())
            finally:
                await runtime.RemoveContainer(created, timeout=PATIENCE_S)
    except grpc.aio.AioRpcError as error:
        raise KubeletError(error.details() or error.code().name) from None
