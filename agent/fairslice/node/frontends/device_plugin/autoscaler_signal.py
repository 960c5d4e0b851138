"""Shows Cluster Autoscaler that a node's GPUs work.

It takes a node that has the cloud's GPU label for unready, and in the end removes it, until the node offers
one of a few resources. `nvidia.com/gpu` would draw pods that go round our scheduler. No Linux pod asks for
the resource below, which it accepts too.
"""

from collections.abc import Collection, Mapping

from fairslice.core.errors import InputError
from fairslice.core.tenants.edits import ContainerEdits

RESOURCE, SOCKET_NAME = "microsoft.com/directx", "fairslice-ready.sock"
# Of GKE, AWS, Azure and Cluster API.
CLOUD_GPU_LABELS = (
    "cloud.google.com/gke-accelerator",
    "k8s.amazonaws.com/accelerator",
    "accelerator",
    "kubernetes.azure.com/accelerator",
    "cluster-api/accelerator",
)


class AutoscalerSignal:
    """An allocator of one device that nobody can have."""

    def health(self) -> Mapping[str, bool]:
        return {"fairslice-is-ready": True}

    def numa_node(self, device_id: str) -> int | None:
        return None

    async def prefer(self, available: Collection[str], required: Collection[str], count: int) -> list[str]:
        return list(available)[:count]

    async def allocate(self, ids: Collection[str]) -> ContainerEdits:
        raise InputError(
            f"{RESOURCE} only shows the autoscaler that this node's GPUs work: do not ask for it"
        )

    async def prepare(self, ids: Collection[str]) -> None:
        pass
