"""Asks the kubelet which container holds which slices."""

from pathlib import Path

import grpc

from fairslice._proto import podresources_pb2 as pb
from fairslice._proto.podresources_pb2_grpc import PodResourcesListerStub
from fairslice.core.request import RESOURCE
from fairslice.core.tenants import Owner
from fairslice.kubelet.channel import KubeletError, dial

TIMEOUT_S = 5.0


async def list_owners(kubelet_root: Path) -> dict[frozenset[str], Owner]:
    try:
        async with dial(kubelet_root / "pod-resources/kubelet.sock") as channel:
            answer = await PodResourcesListerStub(channel).List(
                pb.ListPodResourcesRequest(), timeout=TIMEOUT_S
            )
    except grpc.aio.AioRpcError as error:
        raise KubeletError(error.details()) from None
    owners = {}
    for pod in answer.pod_resources:
        for container in pod.containers:
            ours = [entry for entry in container.devices if entry.resource_name == RESOURCE]
            if ids := frozenset(slice_id for entry in ours for slice_id in entry.device_ids):
                owners[ids] = Owner(pod.namespace, pod.name, container.name)
    return owners
