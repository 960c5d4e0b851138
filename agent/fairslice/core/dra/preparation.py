"""What an allocated ResourceClaim comes to on its node. Whoever wrote the allocation is not trusted."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from fairslice.core.allocation import owners, slices
from fairslice.core.allocation.plans import PodPlan
from fairslice.core.devices.gpus import Gpu, is_instance
from fairslice.core.dra import claims
from fairslice.core.dra.devices import MEMORY, TIME, WHOLE_TIME, device_name
from fairslice.core.errors import InputError, quoted
from fairslice.core.requests.pods import Pod
from fairslice.core.requests.request import DRIVER, MAX_GPUS_PER_CONTAINER, MEMORY_RESOURCE, PREFIX
from fairslice.core.requests.selectors import Json
from fairslice.core.tenants.tenant import ClaimPart, Tenant
from fairslice.core.tenants.violations import WarningEvent
from fairslice.core.units import SLICE_BYTES, format_bytes, parse_quantity, slices_for


class NoRoomError(InputError):
    pass


class AllocatedDevice(NamedTuple):
    request: str
    pool: str
    device: str
    share_id: str | None
    slices: int
    time_share: float


class WantedTenant(NamedTuple):
    part: ClaimPart
    requests: tuple[str, ...]
    slices_by_gpu: dict[str, int]
    hands_on: bool  # an init container, whose slices later containers take over


def allocated_devices(claim: Json) -> list[AllocatedDevice]:
    results = claim.get("status", {}).get("allocation", {}).get("devices", {}).get("results", ())
    found = []
    for result in (each for each in results if each["driver"] == DRIVER):
        consumed = result.get("consumedCapacity", {})
        if result.get("adminAccess"):
            raise InputError("adminAccess would give a GPU with no quota: remove it")
        if MEMORY not in consumed:
            raise InputError(
                "its allocation books no memory: turn on the feature gate DRAConsumableCapacity in the API "
                "server and the scheduler, and create the pod again"
            )
        found.append(
            AllocatedDevice(
                result["request"].partition("/")[0],  # of a `firstAvailable` list, the name of the list
                result["pool"],
                result["device"],
                result.get("shareID"),
                slices_for(max(int(parse_quantity(consumed[MEMORY])), 0)),
                min(max(float(parse_quantity(consumed.get(TIME, 0))) / WHOLE_TIME, 0), 1),
            )
        )
    return found


def consumers(claim: Json) -> dict[str, str]:
    """The names of the pods that it is reserved for, by UID."""
    return {each["uid"]: each["name"] for each in claim.get("status", {}).get("reservedFor", ())}


def wanted_tenants(claim: Json, pod: Pod, cards: Mapping[str, Gpu]) -> Iterator[WantedTenant]:
    """In the order in which the kubelet starts their containers."""
    name, devices = claim["metadata"]["name"], allocated_devices(claim)
    uses = {key: each.claims for key, each in pod.containers.items()}
    kinds = {key: each.kind for key, each in pod.containers.items()}
    configs, uuids = (
        claim["status"]["allocation"]["devices"].get("config", ()),
        {device_name(u): u for u in cards},
    )
    is_extended = name == pod.extended_claim
    for number, group in enumerate(claims.group_requests(uses, kinds, {name: {d.request for d in devices}})):
        own, container = [each for each in devices if each.request in group.requests], group.containers[0]
        for each in (each for each in own if each.device not in uuids):
            raise InputError(f"this node has no GPU {quoted(each.device)}: create the pod again")
        counts = {uuids[each.device]: each.slices for each in own}
        if is_extended and pod.has_init_request:  # the claim books only the most that they need at once
            counts = dict.fromkeys(counts, pod.containers[container].slice_count)
        _check_gpus(container, counts, len(own))
        time_share = min(each.time_share for each in own)
        part = ClaimPart(
            claim["metadata"]["uid"],
            name,
            pod.uid,
            number,
            group.containers,
            time_share if time_share or _states_time(claim, group.requests) else None,
            tuple(sorted(claims.read_settings(configs, group.requests).items())),
            is_extended,
        )
        yield WantedTenant(part, group.requests, counts, is_extended and kinds[container] == "init")


def _states_time(claim: Json, names: Collection[str]) -> bool:
    requests = [each for each in claim["spec"]["devices"].get("requests", ()) if each["name"] in names]
    return any(TIME in each.get("exactly", {}).get("capacity", {}).get("requests", {}) for each in requests)


def _check_gpus(container: str, counts: Mapping[str, int], device_count: int) -> None:
    if len(counts) < device_count:
        raise InputError(
            f"it gives container {container} one GPU twice: write one request for each GPU, and the "
            f"constraint distinctAttribute: {DRIVER}/uuid"
        )
    if not all(counts.values()):
        raise InputError(f"it gives container {container} no memory on a GPU")
    if len(counts) > MAX_GPUS_PER_CONTAINER:
        raise InputError(f"a container can have at most {MAX_GPUS_PER_CONTAINER} GPUs, not {len(counts)}")
    if len(counts) > 1 and any(map(is_instance, counts)):
        raise InputError("CUDA uses a MIG instance only by itself: ask for one device")


def check_new(
    wanted: Sequence[WantedTenant], pod: Pod, cards: Mapping[str, Gpu], has_controller: bool
) -> None:
    """What only a new tenant must meet. A running container keeps its GPUs through anything."""
    if not wanted:
        raise InputError(
            f"no container names it: add it to one's resources.claims, or ask for {MEMORY_RESOURCE}"
        )
    for card in (cards[gpu] for each in wanted for gpu in each.slices_by_gpu if cards[gpu].fault):
        raise InputError(f"GPU {card.index} is out: {card.fault}. Create the pod again")
    if has_controller:
        check_planned(wanted, pod)


def check_planned(wanted: Sequence[WantedTenant], pod: Pod) -> None:
    plan = PodPlan.of(pod)
    for each in wanted:
        if not (plan and plan.gpus_of(each.part.containers[0]) == each.slices_by_gpu.keys()):
            raise InputError(
                "it was not allocated by fairslice's controller, so it would go round the pools: create the "
                f"pod again, after its claim or template, and use the DeviceClass {DRIVER}"
            )


def choose_slices(
    wanted: Sequence[WantedTenant],
    pod: Pod,
    cards: Mapping[str, Gpu],
    tenants: Collection[Tenant],
    withheld_slices: Mapping[str, int],
) -> Iterator[tuple[WantedTenant, list[str]]]:
    """Free slices for those of them that are not among the tenants yet."""
    own = [(t.claim, t) for t in tenants if t.claim and t.pod_uid == pod.uid]
    free: dict[str, list[str]] = {}
    for gpu in {gpu for each in wanted for gpu in each.slices_by_gpu}:
        room = cards[gpu].slice_count - slices.count_reserved(gpu, tenants) - withheld_slices.get(gpu, 0)
        free[gpu] = slices.free_ids(cards[gpu], tenants)[: max(room, 0)]
    for each in wanted:
        for part, _ in own:
            if part.claim_uid != each.part.claim_uid and (
                both := {*part.containers} & {*each.part.containers}
            ):
                raise claims.two_claims(min(both), part.claim_name, each.part.claim_name)
        key = each.part.claim_uid, each.part.number
        if known := next(
            (t for t in tenants if t.claim and (t.claim.claim_uid, t.claim.number) == key), None
        ):
            ids = list(known.slices)
        else:
            for gpu, count in each.slices_by_gpu.items():
                if count > len(free[gpu]):
                    asked, left = (format_bytes(n * SLICE_BYTES) for n in (count, len(free[gpu])))
                    raise NoRoomError(
                        f"it books {asked} of GPU {cards[gpu].index}, where only {left} is free: wait for "
                        "other pods there to end, or create the pod again"
                    )
            ids = [slice_id for gpu, count in each.slices_by_gpu.items() for slice_id in free[gpu][:count]]
            yield each, ids
        for gpu in each.slices_by_gpu:
            handed_on = [slice_id for slice_id in ids if each.hands_on and slices.gpu_of(slice_id) == gpu]
            taken = set(ids)
            free[gpu] = handed_on + [slice_id for slice_id in free[gpu] if slice_id not in taken]


def guaranteed_time(tenants: Collection[Tenant]) -> dict[str, float]:
    """By name, the most that each of these tenants of claims can be guaranteed with no controller.

    One that booked time has that. One that booked none has its part of the memory, as a container with
    slices would, for as long as the bookings leave so much.
    """
    asked = {t.name: t.claim.time_share for t in tenants if t.claim and not t.finished}
    booked, unbooked = defaultdict[str, float](float), defaultdict[str, float](float)
    for tenant in (each for each in tenants if each.name in asked):
        for gpu in tenant.quota_bytes:
            booked[gpu] += asked[tenant.name] or 0
            unbooked[gpu] += tenant.memory_part if asked[tenant.name] is None else 0

    def most_on(gpu: str, tenant: Tenant) -> float:
        if tenant.memory_part == 1:
            return 1
        if (time_share := asked.get(tenant.name)) is not None:
            return time_share / max(booked[gpu], 1)
        left = max(1 - booked[gpu], 0)
        return tenant.memory_part * (left / unbooked[gpu] if left < unbooked[gpu] else 1)

    return {t.name: min(most_on(gpu, t) for gpu in t.quota_bytes) for t in tenants}


def configure(
    tenant: Tenant, pod: Pod, plan: PodPlan | None, guaranteed: float
) -> tuple[Tenant, WarningEvent | None]:
    """The pod's annotations override the claim's parameters, since only they can be changed."""
    assert tenant.claim
    part, container = tenant.claim, tenant.claim.containers[0]
    pod = replace(pod, annotations={**{PREFIX + key: text for key, text in part.settings}, **pod.annotations})
    finished = all(pod.containers[name].finished for name in part.containers)
    tenant = replace(tenant, workload=pod.family, finished=finished)
    if plan:
        return owners.configure(tenant, pod, container, plan)
    source = f"what its claim has: raise the capacity {TIME} there"
    return owners.apply_settings(tenant, pod, container, guaranteed, source, part.time_share)
