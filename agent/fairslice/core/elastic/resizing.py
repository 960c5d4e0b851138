"""Brings a tenant's guarantee to the size that it asks for."""

from collections.abc import Mapping
from typing import Literal, NamedTuple

from fairslice.core.elastic.processes import Obstacle, TenantMemory
from fairslice.core.tenants.tenant import Tenant
from fairslice.core.units import format_bytes

MPS_REFUSAL = "its GPU is shared through MPS, which fixes a process's memory when it starts"
KAI_REFUSAL = "KAI books this node's GPUs, and would not know of it"
OFF_REFUSAL = "its node's agent does not resize: it has elastic.resize off, or is of an earlier release"


class ResizeStatus(NamedTuple):
    state: Literal["done", "waiting", "refused"] = "done"
    note: str = ""


def no_room(needed_bytes: int, free_bytes: int) -> str:
    return (
        f"it needs {format_bytes(needed_bytes)} more of its GPU, and {format_bytes(max(free_bytes, 0))} is "
        "free"
    )


def target_bytes(tenant: Tenant) -> int:
    """No resize goes below what it was admitted with, since Kubernetes counts that."""
    return max(tenant.elasticity.request.size_bytes, _admitted_bytes(tenant))


def is_settled(tenant: Tenant) -> bool:
    return (
        target_bytes(tenant) == min(tenant.quota_bytes.values()) and not tenant.elasticity.shrinking_to_bytes
    )


def resize(
    tenant: Tenant, memory: TenantMemory, free_bytes: Mapping[str, int], refusal: str, has_controller: bool
) -> tuple[Tenant, ResizeStatus]:
    """The next step. `free_bytes` is what nobody is guaranteed, and `refusal` says why nobody may grow."""
    own, wanted_bytes, size_bytes = tenant.elasticity, target_bytes(tenant), min(tenant.quota_bytes.values())
    if wanted_bytes < size_bytes:
        return _shrink(tenant, memory, wanted_bytes)
    tenant = tenant.with_elasticity(shrinking_to_bytes=0)
    if wanted_bytes == size_bytes:
        if 0 < own.request.size_bytes < size_bytes:
            return tenant, ResizeStatus(
                "done", f"it cannot go below the {format_bytes(size_bytes)} that it began with"
            )
        if own.resized_bytes and memory.obstacle == Obstacle.VERSION_1:
            return tenant, ResizeStatus(
                "done", "it began under an earlier release, so only new processes can use that"
            )
        return tenant, ResizeStatus()
    if refusal := refusal or MPS_REFUSAL * (tenant.sharing != "turns"):
        return tenant, ResizeStatus("refused", refusal)
    if has_controller and own.booked_bytes < wanted_bytes:
        if own.booking_refusal:
            return tenant, ResizeStatus("refused", own.booking_refusal)
        return tenant, ResizeStatus("waiting", "the controller has yet to answer")
    for gpu, quota_bytes in tenant.quota_bytes.items():
        if wanted_bytes - quota_bytes > free_bytes.get(gpu, 0):
            return tenant, ResizeStatus(
                "refused", no_room(wanted_bytes - quota_bytes, free_bytes.get(gpu, 0))
            )
    return tenant.with_elasticity(resized_bytes=wanted_bytes), ResizeStatus()


def _shrink(tenant: Tenant, memory: TenantMemory, wanted_bytes: int) -> tuple[Tenant, ResizeStatus]:
    """Its processes are held to the new size first. The rest is free only once all have confirmed that."""
    own, used_bytes = tenant.elasticity, max(memory.used_bytes, memory.resident_bytes)
    if memory.obstacle == Obstacle.VERSION_1:
        obstacle = "it shrinks once its processes, which began under an earlier release, have ended"
    elif used_bytes > wanted_bytes or own.allowances:
        obstacle = f"it shrinks once it uses no more than {format_bytes(wanted_bytes)}"
    elif own.shrinking_to_bytes == wanted_bytes and memory.is_confirmed:
        resized_bytes = wanted_bytes if wanted_bytes > _admitted_bytes(tenant) else 0
        return tenant.with_elasticity(resized_bytes=resized_bytes, shrinking_to_bytes=0), ResizeStatus()
    else:
        shrinking_to_bytes = wanted_bytes if memory.is_confirmed else own.shrinking_to_bytes
        status = ResizeStatus("waiting", "its processes have yet to confirm the new size")
        return tenant.with_elasticity(shrinking_to_bytes=shrinking_to_bytes), status
    return tenant.with_elasticity(shrinking_to_bytes=0), ResizeStatus("waiting", obstacle)


def _admitted_bytes(tenant: Tenant) -> int:
    return min(size_bytes for _, size_bytes in tenant.granted_bytes)
