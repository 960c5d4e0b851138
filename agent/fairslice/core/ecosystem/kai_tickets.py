"""Beneath KAI: what a ticket is good for, once we know whose it is."""

from collections.abc import Collection, Mapping
from dataclasses import replace

from fairslice.core.allocation.slices import slice_ids
from fairslice.core.devices.gpus import Gpu
from fairslice.core.ecosystem import kai
from fairslice.core.errors import InputError
from fairslice.core.requests.pods import Pod
from fairslice.core.tenants.grants import Grant
from fairslice.core.tenants.tenant import Tenant

# More than a kubelet has pods, so that tickets never decide what fits.
TICKETS = slice_ids("ticket", 1024)


def redeem(
    tenant: Tenant,
    pod: Pod,
    neighbours: Collection[Pod],
    cards: Mapping[str, Gpu],
    reservation_namespace: str,
) -> Tenant:
    """Gives the tenant its quota. That is done once, since a pod's owner can change its annotations."""
    assert tenant.owner
    request = kai.parse(pod.annotations, list(pod.containers), default=tenant.owner.container)
    if request is None or request.container != tenant.owner.container:
        raise InputError(f"the container has a ticket, but no {kai.FRACTION} or {kai.MEMORY}: add one")
    gpus = kai.reserved_gpus(pod, neighbours, reservation_namespace)
    if len(gpus) != request.devices or not gpus <= cards.keys():
        raise InputError(
            f"the pod asks for {request.devices} GPUs, and KAI's reservation pods in namespace "
            f"{reservation_namespace} hold {len(gpus & cards.keys())} of this node's for it: if this lasts, "
            "check kaiReservationNamespace"
        )
    sizes_bytes = {gpu: cards[gpu].usable_bytes for gpu in sorted(gpus)}
    grants = [
        Grant(gpu, min(request.memory_bytes or int((request.fraction or 0) * size), size))
        for gpu, size in sizes_bytes.items()
    ]
    return in_queue(tenant, pod).with_grants(grants, cards, in_slices=False)


def in_queue(tenant: Tenant, pod: Pod) -> Tenant:
    return replace(tenant, pool=kai.queue(pod.labels) or tenant.pool)
