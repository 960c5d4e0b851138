"""Admission on a machine with no kubelet, where the agent must count slices and time itself."""

from collections.abc import Collection, Mapping, Sequence

from fairslice.core.allocation.choose import Amounts, choose_gpus
from fairslice.core.allocation.slices import count_reserved, free_ids
from fairslice.core.devices.gpus import Gpu
from fairslice.core.errors import InputError
from fairslice.core.requests.request import TimeRequest
from fairslice.core.shares import Share
from fairslice.core.tenants.grants import Grant
from fairslice.core.tenants.tenant import Tenant
from fairslice.core.units import SLICE_BYTES, format_bytes, slices_for

_PPM = 1_000_000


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
    choices: Sequence[Sequence[Gpu]],
    tenants: Collection[Tenant],
    withheld_slices: Mapping[str, int],
) -> tuple[list[Grant], Share]:
    """That much memory on one GPU of each choice, in order; and the share to grant."""
    count, chosen, default = slices_for(memory_bytes), list[Gpu](), 1.0
    for cards in choices:
        spare = [1 - sum(t.share.guarantee for t in tenants if c.uuid in t.quota_bytes) for c in cards]
        slices = [
            c.slice_count - count_reserved(c.uuid, tenants) - withheld_slices.get(c.uuid, 0) for c in cards
        ]
        free = [(max(0, each), round(max(0, time) * _PPM)) for each, time in zip(slices, spare, strict=True)]
        # With no share stated it is due its part of the memory, so a GPU that has that much time is best.
        unmet = [max(0, count / card.slice_count - time) for card, time in zip(cards, spare, strict=True)]
        at = _choose(free, count, request.time_share or 0, unmet if request.time_share is None else ())
        chosen.append(cards[at])
        default = min(default, count / cards[at].slice_count, max(0, spare[at]))
    if len(chosen) > 1 and any(card.instance for card in chosen):
        raise InputError("CUDA uses a MIG instance only by itself: name one GPU")
    return [Grant(card.uuid, count * SLICE_BYTES) for card in chosen], request.share(default, at_most=1)


def _choose(free: Sequence[Amounts], count: int, time_share: float, costs: Sequence[float]) -> int:
    if chosen := choose_gpus(free, [(count, round(time_share * _PPM))] * len(free), costs=costs):
        return chosen[0]
    fix = "Ask for less, or wait for another command to end"
    if spare_ppm := [time_ppm for slices, time_ppm in free if slices >= count]:
        spare = max(spare_ppm) / _PPM
        raise InputError(f"a time share of {time_share:g} does not fit: only {spare:.3g} is left. {fix}")
    wanted, largest = (format_bytes(each * SLICE_BYTES) for each in (count, max(free)[0]))
    raise InputError(f"{wanted} of memory does not fit: the largest free piece is {largest}. {fix}")


def slice_ids_for(
    grants: Collection[Grant], cards: Mapping[str, Gpu], tenants: Collection[Tenant]
) -> list[str]:
    """Free slices that make up these grants, or none. The stored record of a standalone tenant lists some."""
    ids = []
    for gpu, size_bytes in grants:
        free = free_ids(cards[gpu], tenants) if gpu in cards else []
        if len(free) < slices_for(size_bytes):
            return []
        ids += free[: slices_for(size_bytes)]
    return ids
