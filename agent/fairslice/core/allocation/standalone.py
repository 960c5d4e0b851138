"""Admission on a machine with no kubelet, where the agent must count slices and time itself."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

from fairslice.core.allocation.slices import slice_ids
from fairslice.core.devices.gpus import Gpu
from fairslice.core.errors import InputError
from fairslice.core.requests.request import TimeRequest
from fairslice.core.shares import Share
from fairslice.core.tenants.tenant import Tenant
from fairslice.core.units import SLICE_BYTES, format_bytes, slices_for

# So that shares such as 0.1, 0.2 and 0.7 fit, though their floats add up to a hair over 1.
_ROUNDING = 1e-9


def by_index(gpu_indexes: Collection[int], cards: Collection[Gpu]) -> list[list[Gpu]]:
    """For each index, its GPU or its MIG instances. With no index, one choice among all."""
    healthy = dict.fromkeys(card.index for card in cards if not card.fault)
    unusable = [index for index in gpu_indexes if index not in healthy]
    if unusable or not healthy:
        which = f"GPU {unusable[0]} is not" if unusable else "no GPU is"
        usable = ", ".join(map(str, healthy)) or "none"
        faults = "".join(f". GPU {card.index} is out: {card.fault}" for card in cards if card.fault)
        raise InputError(f"{which} managed by this agent and healthy; those that are: {usable}{faults}")
    every = [card for card in cards if not card.fault]
    return [[card for card in every if card.index == index] for index in dict.fromkeys(gpu_indexes)] or [
        every
    ]


def place(
    memory_bytes: int,
    request: TimeRequest,
    choices: Sequence[Collection[Gpu]],
    tenants: Collection[Tenant],
    withheld: Collection[str],
) -> tuple[list[str], Share]:
    """That much memory on the fullest GPU with room of each choice, in order; and the share to grant."""
    count = slices_for(memory_bytes)
    taken = {slice_id for tenant in tenants for slice_id in tenant.slices}.union(withheld)
    rooms = [[_Room.of(card, taken, tenants) for card in choice] for choice in choices]
    chosen = [_best_fit(count, request.time_share or 0, each) for each in rooms]
    if len(chosen) > 1 and any(room.card.instance for room in chosen):
        raise InputError("CUDA uses a MIG instance only by itself: name one GPU")
    default = min(min(count / room.card.slice_count, room.spare_time) for room in chosen)
    return [each for room in chosen for each in room.free[:count]], request.share(default, at_most=1)


def stand_ins(
    quota_bytes: Mapping[str, int], cards: Mapping[str, Gpu], tenants: Collection[Tenant]
) -> list[str]:
    """Free slices that make up these quotas, or none. Without a kubelet, one slice is as good as another."""
    taken, ids = {slice_id for tenant in tenants for slice_id in tenant.slices}, []
    for gpu, size_bytes in quota_bytes.items():
        free = _Room.of(cards[gpu], taken, tenants).free if gpu in cards else []
        if len(free) < slices_for(size_bytes):
            return []
        ids += free[: slices_for(size_bytes)]
    return ids


@dataclass(frozen=True)
class _Room:
    card: Gpu
    free: list[str]
    spare_time: float

    @classmethod
    def of(cls, card: Gpu, taken: Collection[str], tenants: Collection[Tenant]) -> "_Room":
        promised = sum(tenant.share.guarantee for tenant in tenants if card.uuid in tenant.quota_bytes)
        free = [each for each in slice_ids(card.uuid, card.slice_count) if each not in taken]
        return cls(card, free, max(0.0, 1 - promised))


def _best_fit(count: int, time_share: float, rooms: list[_Room]) -> _Room:
    cure = "Ask for less, or wait for another command to end"
    roomy = [room for room in rooms if len(room.free) >= count]
    if not roomy:
        wanted, largest = (format_bytes(n * SLICE_BYTES) for n in (count, max(len(r.free) for r in rooms)))
        raise InputError(f"{wanted} of memory does not fit: the largest free piece is {largest}. {cure}")
    fitting = [room for room in roomy if time_share <= room.spare_time + _ROUNDING]
    if not fitting:
        spare = max(room.spare_time for room in roomy)
        raise InputError(f"a time share of {time_share:g} does not fit: only {spare:.3g} is left. {cure}")
    return min(fitting, key=lambda room: len(room.free))
