"""Whose tenant is this, what did they ask for, and is it over?

Allocate names no pod and there is no call to release, so both ends of a tenant's life are inferred.
The two mistakes to avoid are giving a tenant another's settings and releasing one that still runs.
So an owner is named only on proof, and a release needs the kubelet and the API server to agree, unless the
pod was never known.
"""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, replace

from fairslice.core.allocation.granted import Granted
from fairslice.core.allocation.plans import PodPlan
from fairslice.core.errors import InputError
from fairslice.core.requests.memory import MemoryRequest, memory_request_of
from fairslice.core.requests.pods import Pod
from fairslice.core.requests.request import GANG, PREFIX, parse_annotations, stated_limit
from fairslice.core.shares import Share
from fairslice.core.tenants.tenant import Owner, Tenant
from fairslice.core.tenants.violations import WarningEvent
from fairslice.core.units import SLICE_BYTES

# How long a tenant whose pod is unknown is kept, in case the pod is only slow to appear.
# It exceeds the time for which a dead watch can pass for a live one.
UNCLAIMED_S = 180
# How far from a pod's start time its allocations can lie.
ADMISSION_S = 120


@dataclass(frozen=True)
class Listing:
    """The kubelet's account of who holds which slices."""

    held: Mapping[Owner, Collection[str]]
    newest_serial: int  # of the tenants that existed when we asked


def listed_owners(tenants: Collection[Tenant], listing: Listing, names: Collection[str]) -> dict[str, Owner]:
    """Of the tenants with these names. A set of slices belongs to the last that was given exactly those."""
    in_question = {each for tenant in tenants if tenant.name in names for each in tenant.slices}
    latest = {tenant.slice_set: tenant for tenant in sorted(tenants, key=lambda each: each.serial)}
    found = {}
    for owner, ids in listing.held.items():
        # One ID rules out nearly all, and the others need not be read.
        tenant = latest.get(frozenset(ids)) if next(iter(ids), None) in in_question else None
        # For a tenant admitted while we were asking, the listing may show the slices' last holder.
        if tenant and tenant.name in names and tenant.serial <= listing.newest_serial:
            found[tenant.name] = owner
    return found


def identify(
    tenants: Collection[Tenant],
    listed: Mapping[str, Owner],
    pods: Collection[Pod],
    cgroups: Mapping[str, str],
    recorded: Mapping[str, Owner] = {},
) -> Iterator[Tenant]:
    """The tenants whose owner is better known than it was.

    The kubelet does not list ordinary init containers. Those are known by the container ID in the
    cgroup of a process that uses the tenant, which `cgroups` gives by tenant, or by what the kubelet has
    `recorded` on its disk. Both name the very pod, where a listing gives only a name.
    """
    live = {(pod.namespace, pod.name): pod for pod in pods if not pod.ended}
    claimed = {tenant.owner for tenant in tenants}
    # Newest first: of several that bore one name, only the last can be the living pod's.
    for tenant in sorted(tenants, key=lambda each: -each.serial):
        if tenant.pod_uid:
            continue
        owner = (
            recorded.get(tenant.name)
            or by_cgroup(cgroups.get(tenant.name, ""), pods)
            or tenant.owner
            or listed.get(tenant.name)
        )
        if owner and not owner.pod_uid and (pod := live.get((owner.namespace, owner.pod))):
            container = pod.containers.get(owner.container)
            bound = replace(owner, pod_uid=pod.uid)
            # If that container has a tenant already, this one is for its successor of the same name.
            if container and container.slice_count == len(tenant.slices) and bound not in claimed:
                owner = bound
        claimed.add(owner)
        if owner != tenant.owner:
            yield replace(tenant, owner=owner)


def by_cgroup(cgroup: str, pods: Collection[Pod]) -> Owner | None:
    """The container whose ID is in this text."""
    for pod in pods if cgroup else ():
        for name, container in pod.containers.items():
            if container.runtime_id and container.runtime_id in cgroup:
                return Owner(pod.namespace, pod.name, name, pod.uid)
    return None


def configure(
    tenant: Tenant, pod: Pod, container: str, plan: PodPlan | None = None
) -> tuple[Tenant, WarningEvent | None]:
    """The tenant with its pod's settings, and what its owner should be told."""
    # Only a scheduler that counts time can promise more than this, or guarantees would add up to over 1.
    granted, source = tenant.memory_part, "its part of the GPU's memory: ask for more slices"
    if plan and container in plan.time_shares and plan.gpus_of(container) == tenant.quota_bytes.keys():
        granted, source = plan.time_shares[container], "what it was scheduled with: make the pod anew"
    tenant, warning = apply_settings(tenant, pod, container, granted, source)
    if plan:
        share = replace(tenant.share, pool=plan.pool, pool_weight=plan.pool_weight)
        tenant = replace(tenant, share=share, pool=plan.pool)
    return tenant, warning


def apply_settings(
    tenant: Tenant, pod: Pod, container: str, granted: float, source: str, default: float | None = None
) -> tuple[Tenant, WarningEvent | None]:
    """`granted` is the most time that may be guaranteed; `source` says why, and how to get more."""
    part = tenant.memory_part
    try:
        request = parse_annotations(pod.annotations, container, pod.containers)
        tenant = _with_memory_request(tenant, pod, container, memory_request_of(pod, container))
    except InputError as error:
        outcome = "keeps its last good settings"
        if not tenant.configured:
            # What it meant to ask for may have been a limit, so it borrows nothing.
            limit = min(part, stated_limit(pod.annotations))
            tenant = replace(tenant, share=Share.of_time(min(part, granted), limit=limit))
            outcome = f"is held to {limit:.3g} of the GPU's time" if limit < 1 else "has its whole GPUs"
        return tenant, WarningEvent(
            "InvalidGPUSettings", f"{error}. Until then container {container} {outcome}"
        )

    updated = replace(
        tenant, share=request.share(part if default is None else default, at_most=granted), configured=True
    )
    if request.time_share is not None and request.time_share > granted:
        return updated, WarningEvent(
            "TimeShareReduced",
            f"{PREFIX}time-share is {request.time_share:g}, but container {container} is guaranteed only "
            f"{granted:.3g}, {source}, or ask for a smaller share",
        )
    if updated.intercepted and not tenant.intercepted:
        return updated, WarningEvent(
            "TimeLimitDelayed",
            f"container {container} began with whole GPUs and no limit, so {PREFIX}time-limit holds only "
            "for processes that start from now on: restart the container",
        )
    return updated, None


def _with_memory_request(tenant: Tenant, pod: Pod, container: str, request: MemoryRequest) -> Tenant:
    granted, consents = Granted.of(pod), tenant.elasticity.consents or bool(request.limit_bytes)
    return tenant.with_elasticity(
        request=request,
        consents=consents,
        in_gang=consents and (tenant.elasticity.in_gang or GANG in pod.labels),
        booked_bytes=granted.slices.get(container, 0) * SLICE_BYTES,
        booking_refusal=granted.refusal_of(container, request.size_bytes // SLICE_BYTES),
    )


def superseded(tenants: Collection[Tenant]) -> set[str]:
    """A kubelet that has lost its checkpoint allocates anew to a container when it next starts it."""
    known = sorted((t for t in tenants if t.pod_uid), key=lambda each: each.serial)
    latest = {tenant.owner: tenant for tenant in known}
    return {tenant.name for tenant in known if latest[tenant.owner] is not tenant}


def forgotten(tenants: Collection[Tenant], recorded: Collection[str]) -> set[str]:
    """Of the tenants whose pod was never known, those that the kubelet has struck from its checkpoint.

    `recorded` has the names that are in it. A later tenant there shows that the file is recent enough, and
    an earlier one that it has not been lost and begun anew.
    """
    serials = [tenant.serial for tenant in tenants if tenant.name in recorded]
    first, last = min(serials, default=0), max(serials, default=0)
    return {
        tenant.name
        for tenant in tenants
        if first < tenant.serial < last and tenant.name not in recorded and not tenant.pod_uid
    }


def seems_over(
    tenant: Tenant, pods: Mapping[str, Pod], claimed: Collection[Owner | None], now_s: float
) -> bool:
    """The API server's half of the evidence. `pods` is by UID; `claimed` has every tenant's owner."""
    if uid := tenant.pod_uid:
        return uid not in pods or pods[uid].ended
    if now_s - tenant.admitted_s < UNCLAIMED_S:
        return False
    # A finished init container's tenant must last: it runs again if the pod's sandbox is made anew.
    return not any(
        _may_own(pod, name, tenant)
        for pod in pods.values()
        for name in pod.containers
        if not pod.ended and Owner(pod.namespace, pod.name, name, pod.uid) not in claimed
    )


def _may_own(pod: Pod, container: str, tenant: Tenant) -> bool:
    if tenant.owner:
        return Owner(pod.namespace, pod.name, container) == tenant.owner
    if pod.started_s is not None and abs(pod.started_s - tenant.admitted_s) > ADMISSION_S:
        return False
    return pod.containers[container].slice_count == len(tenant.slices)
