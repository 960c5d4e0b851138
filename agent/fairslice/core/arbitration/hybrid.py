"""Who runs side by side on a GPU whose tenants are MPS clients with no ceilings.

The latest tenant is still the holder. It takes along those that add to the work that the card gets done,
so narrow tenants run together and wide ones alone. Two things override that: a latency-sensitive tenant
within its share bears little slowdown, and nobody who lags is
kept behind by the company of those who are not.
"""

from collections.abc import Iterable, Mapping, Sequence

from fairslice.core.arbitration import sm_demand
from fairslice.core.arbitration.protocol import KernelTotals
from fairslice.core.arbitration.tenant_state import TenantState
from fairslice.core.units import MS

LEAST_GAIN = 0.1  # that one more must add to the sum of a party's speeds
MILD_SLOWDOWN = 1.2
ABOUT_EQUAL = 1.1
# Waiting for a turn leaves a tenant up to a turn behind. From this lag on it counts as behind, until it has
# caught up in full.
BEHIND_NS = 20 * MS
# One process's figures can sway its neighbours' by no more than these.
SLOWEST, FASTEST = 1 / 16, 2


def side_by_side(holder: TenantState, candidates: Sequence[TenantState]) -> list[TenantState]:
    rivals = [each for each in candidates if each.concurrent and each.gpus == holder.gpus]
    urgent = holder.urgent  # those that are come first
    anyone_behind = any(rival.behind for rival in rivals)

    def welcomes(guest: TenantState, slowdown: float) -> bool:
        if slowdown > MILD_SLOWDOWN and (urgent or (anyone_behind and not guest.behind)):
            return False
        return guest.behind or not holder.behind

    sizes, total = {holder: holder.size}, holder.size
    for guest in (rival for rival in rivals if rival.sm_demand.known and holder.sm_demand.known):
        if _gains(len(sizes), total, size := guest.size) and welcomes(guest, total + size):
            sizes[guest], total = size, total + size
    party = list(sizes)
    for guest in sorted(party[1:], key=sizes.__getitem__, reverse=True):  # it may crowd those that came later
        if not _gains(len(party) - 1, total - sizes[guest], sizes[guest]):
            party.remove(guest)
            total -= sizes[guest]
    # A newcomer may be far from its turn, and can join no party until it has been seen alone.
    newcomer = next((rival for rival in rivals if not rival.sm_demand.known), None)
    return [newcomer] if newcomer and not urgent else party


def have_room(tenants: Iterable[TenantState]) -> bool:
    """Whether they could all run at once and hardly notice."""
    total = 0.0
    for tenant in tenants:
        if not (tenant.concurrent and tenant.sm_demand.known):
            return False
        total += tenant.size
    return total <= MILD_SLOWDOWN


def may_start(tenant: TenantState, neighbours: Iterable[TenantState]) -> bool:
    """Whether it need not wait for those who leave to drain. A sparse tenant's turns are too short to."""
    if not tenant.concurrent:
        return False
    return tenant.duty_cycle.sparse or have_room({tenant, *(each for each in neighbours if each.busy)})


def finishing_first(ranked: Sequence[TenantState]) -> Sequence[TenantState]:
    """Moves the burst that is nearest its end ahead of those that can wait for it."""
    begun = [tenant for tenant in ranked if tenant.concurrent and tenant.bursts.ends_soon]
    if not begun:
        return ranked
    finisher = min(begun, key=lambda tenant: tenant.bursts.usual_ns - tenant.bursts.ran_ns)
    order, place = [tenant for tenant in ranked if tenant is not finisher], ranked.index(finisher)
    while place and _can_wait(order[place - 1], finisher):
        place -= 1
    return [*order[:place], finisher, *order[place:]]


def learn(
    competing: Sequence[TenantState], parties: Sequence[Sequence[TenantState]], elapsed_ns: int
) -> None:
    """From the span of time that has just been accounted for."""
    timings: dict[TenantState, KernelTotals] = {}
    for tenant in competing:
        if tenant.concurrent:
            may_catch_up = tenant.duty_cycle.sparse  # in company too
            tenant.behind = tenant.lag_ns > (0 if tenant.behind and not may_catch_up else BEHIND_NS)
            if tenant.busy:
                timings[tenant] = tenant.take_kernel_totals()
                tenant.sm_demand.note_work(elapsed_ns, tenant.worked_ns, timings[tenant])
    for party in parties:
        if len(party) > 1 and all(tenant in timings for tenant in party):
            _learn_slowdown(party, timings, elapsed_ns)


def _learn_slowdown(
    party: Sequence[TenantState], timings: Mapping[TenantState, KernelTotals], elapsed_ns: int
) -> None:
    speeds: dict[TenantState, float] = {}
    for tenant in party:
        if tenant.duty_cycle.sparse and not tenant.urgent:  # its gaps may absorb slower kernels
            speeds[tenant] = min(max(SLOWEST, tenant.advanced_ns / elapsed_ns), FASTEST)
        elif (timing := timings[tenant]).beside_ns:
            speeds[tenant] = min(max(SLOWEST, timing.beside_alone_ns / timing.beside_ns), FASTEST)
    if not speeds:
        return
    urgent = [1 / speed for tenant, speed in speeds.items() if tenant.urgent]
    sm_demand.correct(
        [tenant.sm_demand for tenant in party],
        total=sum(tenant.size for tenant in party),
        slowdown=max([len(speeds) / sum(speeds.values()), *urgent]),
        bearable=MILD_SLOWDOWN if urgent else len(party),  # beyond that, turns would do more
        for_ns=elapsed_ns,
        kernels=sum(timings[tenant].kernels for tenant in speeds) / len(speeds),
    )


def _gains(count: int, total: float, size: float) -> bool:
    """Whether one of this size adds enough to the speeds of so many, whose sizes have this total."""
    return (count + 1) / max(1, total + size) >= (count / max(1, total) if count > 1 else 1) + LEAST_GAIN


def _can_wait(tenant: TenantState, finisher: TenantState) -> bool:
    """Equals do each other the favour in turn. One with a larger part would only lose it."""
    part = tenant.part if tenant.part > ABOUT_EQUAL * finisher.part else tenant.share.guarantee
    return not tenant.share.latency_sensitive and tenant.bursts.can_wait(part)
