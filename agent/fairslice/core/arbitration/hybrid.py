"""Who runs side by side on a GPU whose tenants are MPS clients with no ceilings.

The latest tenant is still the holder. It takes along those that add to the work that the card gets done,
so narrow tenants run together and wide ones alone. Two things override that: a latency-sensitive tenant
within its share bears little slowdown, and nobody who lags is
kept behind by the company of those who are not.
"""

from collections.abc import Iterable, Mapping, Sequence

from fairslice.core.arbitration import sm_demand
from fairslice.core.arbitration.protocol import Footprint
from fairslice.core.arbitration.tenant_state import Member
from fairslice.core.units import MS

LEAST_GAIN = 0.1  # that one more must add to the sum of a party's speeds
MILD_SLOWDOWN = 1.2
ABOUT_EQUAL = 1.1
# Waiting for a turn leaves a tenant up to a turn behind. From this lag on it counts as behind, until it has
# caught up in full.
BEHIND_NS = 20 * MS
# One process's figures can sway its neighbours' by no more than these.
SLOWEST, FASTEST = 1 / 16, 2


def side_by_side(holder: Member, candidates: Sequence[Member]) -> list[Member]:
    rivals = [each for each in candidates if each.concurrent and each.gpus == holder.gpus]
    urgent = holder.urgent  # those that are come first
    anyone_behind = any(rival.behind for rival in rivals)

    def welcomes(guest: Member, slowdown: float) -> bool:
        if slowdown > MILD_SLOWDOWN and (urgent or (anyone_behind and not guest.behind)):
            return False
        return guest.behind or not holder.behind

    sizes, total = {holder: holder.size}, holder.size
    for guest in (rival for rival in rivals if rival.appetite.known and holder.appetite.known):
        if _gains(len(sizes), total, size := guest.size) and welcomes(guest, total + size):
            sizes[guest], total = size, total + size
    party = list(sizes)
    for guest in sorted(party[1:], key=sizes.__getitem__, reverse=True):  # it may crowd those that came later
        if not _gains(len(party) - 1, total - sizes[guest], sizes[guest]):
            party.remove(guest)
            total -= sizes[guest]
    # A newcomer may be far from its turn, and can join no party until it has been seen alone.
    newcomer = next((rival for rival in rivals if not rival.appetite.known), None)
    return [newcomer] if newcomer and not urgent else party


def have_room(members: Iterable[Member]) -> bool:
    """Whether they could all run at once and hardly notice."""
    total = 0.0
    for member in members:
        if not (member.concurrent and member.appetite.known):
            return False
        total += member.size
    return total <= MILD_SLOWDOWN


def may_start(member: Member, neighbours: Iterable[Member]) -> bool:
    """Whether it need not wait for those who leave to drain. A sparse tenant's turns are too short to."""
    if not member.concurrent:
        return False
    return member.density.sparse or have_room({member, *(each for each in neighbours if each.busy)})


def finishing_first(ranked: Sequence[Member]) -> Sequence[Member]:
    """Moves the burst that is nearest its end ahead of those that can wait for it."""
    begun = [member for member in ranked if member.concurrent and member.bursts.ends_soon]
    if not begun:
        return ranked
    finisher = min(begun, key=lambda member: member.bursts.usual_ns - member.bursts.ran_ns)
    order, place = [member for member in ranked if member is not finisher], ranked.index(finisher)
    while place and _can_wait(order[place - 1], finisher):
        place -= 1
    return [*order[:place], finisher, *order[place:]]


def learn(competing: Sequence[Member], parties: Sequence[Sequence[Member]], elapsed_ns: int) -> None:
    """From the span of time that has just been accounted for."""
    timings: dict[Member, Footprint] = {}
    for member in competing:
        if member.concurrent:
            may_catch_up = member.density.sparse  # in company too
            member.behind = member.lag_ns > (0 if member.behind and not may_catch_up else BEHIND_NS)
            if member.busy:
                timings[member] = member.take_footprint()
                member.appetite.note_work(elapsed_ns, member.worked_ns, timings[member])
    for party in parties:
        if len(party) > 1 and all(member in timings for member in party):
            _learn_slowdown(party, timings, elapsed_ns)


def _learn_slowdown(party: Sequence[Member], timings: Mapping[Member, Footprint], elapsed_ns: int) -> None:
    speeds: dict[Member, float] = {}
    for member in party:
        if member.density.sparse and not member.urgent:  # its gaps may absorb slower kernels
            speeds[member] = min(max(SLOWEST, member.advanced_ns / elapsed_ns), FASTEST)
        elif (timing := timings[member]).beside_ns:
            speeds[member] = min(max(SLOWEST, timing.beside_alone_ns / timing.beside_ns), FASTEST)
    if not speeds:
        return
    urgent = [1 / speed for member, speed in speeds.items() if member.urgent]
    sm_demand.correct(
        [member.appetite for member in party],
        total=sum(member.size for member in party),
        slowdown=max([len(speeds) / sum(speeds.values()), *urgent]),
        bearable=MILD_SLOWDOWN if urgent else len(party),  # beyond that, turns would do more
        for_ns=elapsed_ns,
        kernels=sum(timings[member].kernels for member in speeds) / len(speeds),
    )


def _gains(count: int, total: float, size: float) -> bool:
    """Whether one of this size adds enough to the speeds of so many, whose sizes have this total."""
    return (count + 1) / max(1, total + size) >= (count / max(1, total) if count > 1 else 1) + LEAST_GAIN


def _can_wait(member: Member, finisher: Member) -> bool:
    """Equals do each other the favour in turn. One with a larger part would only lose it."""
    part = member.part if member.part > ABOUT_EQUAL * finisher.part else member.share.guarantee
    return not member.share.latency_sensitive and member.bursts.can_wait(part)
