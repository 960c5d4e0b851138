"""Asks the kubelet which container holds which devices, and which are on offer."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path
from typing import Any

import grpc

from fairslice._proto import podresources_pb2 as pb
from fairslice._proto.podresources_pb2_grpc import PodResourcesListerStub
from fairslice.core.tenants.tenant import Owner
from fairslice.kubelet.channel import KubeletError, dial

TIMEOUT_S = 5.0


class _Ids(Collection[str]):
    """A container's devices of one resource. They are decoded only as far as they are read."""

    def __init__(self, container: pb.ContainerResources, resource: str) -> None:
        self._container, self._resource = container, resource

    def __iter__(self) -> Iterator[str]:
        for entry in self._container.devices:
            if entry.resource_name == self._resource:
                yield from entry.device_ids

    def __bool__(self) -> bool:
        return any(True for _ in self)

    def __len__(self) -> int:
        return sum(1 for _ in self)

    def __contains__(self, wanted: object) -> bool:
        return any(each == wanted for each in self)


async def list_containers(kubelet_root: Path, resource: str) -> dict[Owner, Collection[str]]:
    """Every container but ordinary init containers, each with the IDs that it has of the resource."""
    answer = await _ask(kubelet_root, "List", pb.ListPodResourcesRequest())
    return {
        Owner(pod.namespace, pod.name, container.name): _Ids(container, resource)
        for pod in answer.pod_resources
        for container in pod.containers
    }


async def list_held(kubelet_root: Path) -> dict[str, set[str]]:
    """By resource, the IDs that containers have."""
    answer = await _ask(kubelet_root, "List", pb.ListPodResourcesRequest())
    return _by_resource(
        entry for pod in answer.pod_resources for each in pod.containers for entry in each.devices
    )


async def list_offered(kubelet_root: Path) -> dict[str, set[str]]:
    """By resource, the healthy IDs of every plugin, free or not."""
    answer = await _ask(kubelet_root, "GetAllocatableResources", pb.AllocatableResourcesRequest())
    return _by_resource(answer.devices)


def _by_resource(entries: Iterable[pb.ContainerDevices]) -> dict[str, set[str]]:
    ids: dict[str, set[str]] = defaultdict(set)
    for entry in entries:
        ids[entry.resource_name].update(entry.device_ids)
    return ids


async def _ask(kubelet_root: Path, method: str, request: object) -> Any:
    try:
        async with dial(kubelet_root / "pod-resources/kubelet.sock") as channel:
            return await getattr(PodResourcesListerStub(channel), method)(request, timeout=TIMEOUT_S)
    except grpc.aio.AioRpcError as error:
        raise KubeletError(error.details()) from None
