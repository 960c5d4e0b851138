"""Admission on a machine with no kubelet, where the agent must count slices and time itself."""

from collections.abc import Collection

from fairslice.core.cards import Card
from fairslice.core.errors import InputError
from fairslice.core.request import TimeRequest
from fairslice.core.shares import Share
from fairslice.core.slices import slice_ids
from fairslice.core.tenants import Tenant
from fairslice.core.units import SLICE_BYTES, format_bytes, slices_for

# So that shares such as 0.1, 0.2 and 0.7 fit, though their floats add up to a hair over 1.
_ROUNDING = 1e-9


def place(
    memory_bytes: int,
    request: TimeRequest,
    gpu_index: int | None,
    cards: Collection[Card],
    tenants: Collection[Tenant],
) -> tuple[list[str], Share]:
    """Slices on the fullest GPU that has both the memory and the time, and the share to grant."""
    healthy = [card for card in cards if not card.fault]
    candidates = [card for card in healthy if gpu_index in (None, card.index)]
    if not candidates:
        usable = ", ".join(str(card.index) for card in healthy) or "none"
        which = "no GPU is" if gpu_index is None else f"GPU {gpu_index} is not"
        raise InputError(f"{which} managed by this agent and healthy; those that are: {usable}")

    count = slices_for(memory_bytes)
    taken = {slice_id for tenant in tenants for slice_id in tenant.slices}
    free = {
        card: [s for s in slice_ids(card.uuid, card.slice_count) if s not in taken] for card in candidates
    }
    roomy = [card for card in candidates if len(free[card]) >= count]
    if not roomy:
        largest_bytes = max(map(len, free.values())) * SLICE_BYTES
        raise InputError(
            f"{format_bytes(count * SLICE_BYTES)} of memory does not fit: the largest free piece is "
            f"{format_bytes(largest_bytes)}. Ask for less, or wait for another command to end"
        )

    spare = {
        card: max(0.0, 1 - sum(t.share.guarantee for t in tenants if card.uuid in t.quota_bytes))
        for card in roomy
    }
    fitting = [card for card in roomy if (request.time_share or 0) <= spare[card] + _ROUNDING]
    if not fitting:
        raise InputError(
            f"a time share of {request.time_share:g} does not fit: only {max(spare.values()):.3g} is not "
            "promised to others. Ask for less, or wait for another command to end"
        )
    card = min(fitting, key=lambda card: len(free[card]))
    default = min(count / card.slice_count, spare[card])
    return free[card][:count], request.share(default=default, at_most=1)
