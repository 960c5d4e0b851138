"""Slice IDs, and which sets of them one container may hold."""

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping

from fairslice.core.allocation.choose import choose_gpus
from fairslice.core.devices.gpus import Gpu, is_instance
from fairslice.core.devices.links import NO_LINKS, Links
from fairslice.core.errors import InputError, quoted
from fairslice.core.tenants.grants import Grant
from fairslice.core.tenants.tenant import Tenant
from fairslice.core.tenants.violations import SLACK_BYTES
from fairslice.core.units import SLICE_BYTES, format_bytes, slices_for

_SLICE_ID = re.compile(r"(.+)::(0|[1-9][0-9]{0,8})")


def slice_ids(gpu: str, count: int) -> list[str]:
    return [f"{gpu}::{n}" for n in range(count)]


def gpu_of(slice_id: str) -> str:
    return slice_id.rpartition("::")[0]


def count_by_gpu(ids: Iterable[str]) -> Counter[str]:
    return Counter(map(gpu_of, ids))


def grants_of(ids: Iterable[str]) -> tuple[Grant, ...]:
    return tuple(Grant(gpu, count * SLICE_BYTES) for gpu, count in count_by_gpu(ids).items())


def free_ids(card: Gpu, tenants: Iterable[Tenant]) -> list[str]:
    held = set[str]().union(*(tenant.slice_set for tenant in tenants if card.uuid in tenant.quota_bytes))
    return [each for each in slice_ids(card.uuid, card.slice_count) if each not in held]


def count_unnamed(gpu: str, tenant: Tenant) -> int:
    """The slices of its quota that have no IDs: all of a ticket's, some of a fraction's on a large
    GPU, and what a resize has added."""
    named = len(tenant.slices) if gpu_of(tenant.slices[0]) in tenant.quota_bytes else 0
    if named and len(tenant.quota_bytes) > 1:
        named = count_by_gpu(tenant.slices)[gpu]
    return max(slices_for(tenant.quota_bytes.get(gpu, 0)) - named, 0)


def count_growth(tenants: Iterable[Tenant]) -> Counter[str]:
    """By GPU, the slices that resizes have added."""
    growth = Counter[str]()
    for tenant in (each for each in tenants if each.elasticity.resized_bytes):
        growth.update({gpu: slices_for(tenant.growth_bytes(gpu)) for gpu in tenant.quota_bytes})
    return +growth


def grants_of_fraction(ids: Iterable[str], fraction_ppm: int, cards: Mapping[str, Gpu]) -> tuple[Grant, ...]:
    """This part of each GPU that the IDs lie on, and no less than they make."""
    return tuple(
        Grant(gpu, max(size_bytes, cards[gpu].slice_count * fraction_ppm // 1_000_000 * SLICE_BYTES))
        for gpu, size_bytes in grants_of(ids)
    )


def with_fraction(
    tenant: Tenant, fraction_ppm: int, cards: Mapping[str, Gpu], others: Collection[Tenant]
) -> Tenant:
    """For a tenant that was admitted before its plan was known. It grows only into free slices."""
    if not tenant.quota_bytes.keys() <= cards.keys():
        return tenant
    grown = tenant.with_grants(grants_of_fraction(tenant.slices, fraction_ppm, cards), cards, in_slices=True)
    fits = all(count_reserved(gpu, [*others, grown]) <= cards[gpu].slice_count for gpu in grown.quota_bytes)
    return grown if fits else tenant


def count_reserved(gpu: str, tenants: Iterable[Tenant]) -> int:
    """An init container's slices pass to later containers, so those that have IDs are counted once."""
    ids, unnamed = set[str](), 0
    for tenant in (each for each in tenants if gpu in each.quota_bytes):
        unnamed += count_unnamed(gpu, tenant)
        if gpu_of(tenant.slices[0]) not in tenant.quota_bytes:
            continue
        if len(tenant.quota_bytes) == 1:
            ids |= tenant.slice_set
        else:
            ids.update(each for each in tenant.slices if gpu_of(each) == gpu)
    return len(ids) + unnamed


def count_withheld(
    cards: Iterable[Gpu], unpromised_bytes: Counter[str], tenants: Collection[Tenant]
) -> Counter[str]:
    """By GPU, the free slices that must not be offered, because this much is held outside any quota.

    Slices in use are left alone: the kubelet would refuse to start their container again.
    """
    withheld = Counter[str]()
    for card in cards:
        if unpromised_bytes[card.uuid] > SLACK_BYTES:
            free = card.slice_count - count_reserved(card.uuid, tenants)
            withheld[card.uuid] = min(slices_for(unpromised_bytes[card.uuid]), free)
    return +withheld


def holds_whole_gpus(held: Mapping[str, int], capacity: Mapping[str, int]) -> bool:
    return all(count == capacity.get(gpu) for gpu, count in held.items())


def check(ids: Collection[str], capacity: Mapping[str, int], planned: bool = False) -> None:
    """Refuse IDs that are not part of one GPU, all of several, or `planned`. `capacity` is slices by GPU."""
    if not ids or len(set(ids)) != len(ids):
        raise InputError("the list of slices is empty or names a slice twice")
    for slice_id in ids:
        match = _SLICE_ID.fullmatch(slice_id)
        if not match or int(match[2]) >= capacity.get(match[1], 0):
            raise InputError(f"{quoted(slice_id)} is not a slice of a healthy GPU on this node")
    held = count_by_gpu(ids)
    if len(held) > 1 and any(map(is_instance, held)):
        raise InputError("CUDA uses a MIG instance only by itself: ask for slices that fit on one")
    if len(held) > 1 and not planned and not holds_whole_gpus(held, capacity):
        raise InputError(
            f"these {len(ids)} slices lie on {len(held)} GPUs, and a container's slices must be on one GPU "
            "or be whole GPUs: ask for fewer slices, or wait until one GPU has room"
        )


def follow(
    gpus: Collection[str], available: Collection[str], required: Collection[str], count: int
) -> list[str] | None:
    """`count` slices in equal parts from these GPUs, with all the required ones. None if they lack room."""
    by_gpu = _by_gpu(available, required)
    ids = [slice_id for gpu in gpus for slice_id in by_gpu[gpu][: count // len(gpus)]]
    return ids if len(ids) == count and set(required) <= set(ids) else None


def _by_gpu(available: Collection[str], required: Collection[str]) -> dict[str, list[str]]:
    by_gpu: dict[str, list[str]] = defaultdict(list)
    for slice_id in dict.fromkeys([*required, *available]):
        by_gpu[gpu_of(slice_id)].append(slice_id)
    return by_gpu


def choose(
    available: Collection[str],
    required: Collection[str],
    count: int,
    capacity: Mapping[str, int],
    links: Mapping[str, Links] = {},
) -> list[str]:
    """Pick `count` of the available slices, with all the required ones, so that `check` accepts them.

    They lie on one GPU if any has room, and otherwise make up whole GPUs, as closely joined as can be.
    """
    by_gpu = _by_gpu(available, required)
    free = {gpu: len(by_gpu[gpu]) for gpu in capacity if gpu in by_gpu}
    pinned = set(count_by_gpu(required))

    allowed = [gpu for gpu in free if pinned <= {gpu}]
    if chosen := choose_gpus([(free[gpu], 0) for gpu in allowed], [(count, 0)] * len(allowed)):
        return by_gpu[allowed[chosen[0]]][:count]

    whole = {gpu: size for gpu, size in free.items() if size == capacity[gpu] and not is_instance(gpu)}
    for group in (each for each in _closest_first(whole, links) if pinned <= set(each)):
        others = {gpu: whole[gpu] for gpu in group if gpu not in pinned}
        added = _adding_up_to(count - sum(whole[gpu] for gpu in pinned), others)
        if added is not None:
            return [slice_id for gpu in (*pinned, *added) for slice_id in by_gpu[gpu]]

    largest = max((size for gpu, size in free.items() if not pinned or gpu in pinned), default=0)
    place = "on the GPU of the pod's init container" if pinned else "on one GPU"
    raise InputError(
        f"{count} slices ({format_bytes(count * SLICE_BYTES)}) do not fit on one GPU or make whole GPUs; "
        f"the largest free piece {place} is {largest} slices: ask for fewer, or wait until one GPU has room"
    )


def _closest_first(gpus: Collection[str], links: Mapping[str, Links]) -> Iterator[list[str]]:
    """The groups of each kind, the smallest first so that large ones stay whole; and then all the GPUs."""
    for kind in range(len(NO_LINKS.groups)):
        groups = defaultdict(list)
        for gpu in gpus:
            if (group := links.get(gpu, NO_LINKS).groups[kind]) is not None:
                groups[group].append(gpu)
        yield from sorted(groups.values(), key=len)
    yield list(gpus)


def _adding_up_to(total: int, sizes: Mapping[str, int]) -> tuple[str, ...] | None:
    ways: dict[int, tuple[str, ...]] = {0: ()}
    for gpu, size in sizes.items():
        ways = {reached + size: (*gpus, gpu) for reached, gpus in ways.items()} | ways
    return ways.get(total)
