"""Whose gates are open.

The latest tenant runs. Others join it, in order of lateness, as long as that leaves nobody behind:

- A *dense* tenant fills a GPU, so each GPU has at most one, for a turn at a time.
- A *sparse* tenant leaves gaps, which others may fill. Company can slow it by more than their work, so once
  it is over `SLACK_NS` late, only those who are as late run beside it. That holds in its pauses too, and for
  a dense tenant on a GPU where time is being lost.
- Once a GPU is full, a tenant that is in debt joins only if it is within `SLACK_NS` of those who fill it.
- Some need their GPUs to themselves: an urgent tenant, one that is being measured, and a *gang*, which is a
  dense tenant with several GPUs. While a gang waits for one GPU, its others serve those that leave in time.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

from fairslice.core.arbitration import hybrid
from fairslice.core.arbitration.duty_cycle import FULL
from fairslice.core.arbitration.tenant_state import Member, Role
from fairslice.core.units import MS, SECOND

SLACK_NS = 20 * MS
# Company hides how a tenant runs alone. So on each GPU, this often, one tenant has it to itself.
PROBE_INTERVAL_NS = 1 * SECOND
LONGEST_PROBE_NS = 200 * MS  # with the wait for the others to drain
# What a gang expects to wait for a tenant that goes before it, whose end is not known.
UNKNOWN_WAIT_NS = 5 * MS
STARVED_NS = 100 * MS

_URGENT, _PROBED, _IN_TURN, _BY_LATENESS = range(4)


@dataclass(slots=True)
class _Gpu:
    """Those chosen so far, whom any more company must suit."""

    chosen: list[Member] = field(default_factory=list)
    only: Member | None = None  # it takes no company
    has_dense: bool = False
    filled: float = 0  # by the work that they would do alone
    filled_by: Member | None = None  # the last that it took to reach `FULL`
    guarded: Member | None = None  # the latest that company could keep from catching up
    kept_from_ns: float = math.inf  # for a gang

    def admits(self, member: Member, alone: bool, now_ns: int) -> bool:
        if self.only or member.urgent:
            return member.urgent and not (self.only and self.only.concurrent)
        if alone and (self.chosen or self.kept_from_ns < math.inf):
            return False
        if (member.dense and self.has_dense) or now_ns + member.drain_ns >= self.kept_from_ns:
            return False
        if self.filled_by and member.late_ns < min(0, self.filled_by.late_ns) - SLACK_NS:
            return False
        return self.suits(member)

    def suits(self, member: Member) -> bool:
        return self.guarded is None or self.guarded.late_ns - max(0, member.late_ns) <= SLACK_NS

    def add(self, party: list[Member], alone: bool) -> None:
        member = party[0]
        self.chosen += party
        self.has_dense |= member.dense
        self.filled += 1 if member.dense else member.density.busy_part
        if alone:
            self.only = member
        if member.short or not member.dense:
            self.guarded = self.guarded or member
        if self.filled >= FULL:
            self.filled_by = self.filled_by or member


@dataclass(slots=True)
class Lineup:
    chosen: list[Member] = field(default_factory=list)
    parties: list[list[Member]] = field(default_factory=list)  # those of them that run under the hybrid
    until_ns: float = math.inf  # when one of them must leave, to have drained for a gang


def line_up(competing: Sequence[Member], now_ns: int) -> Lineup:
    ranked = _rank(competing, now_ns)
    lineup, gpus = Lineup(), dict[str, _Gpu]()
    has_dense = set[frozenset[str]]()  # in a crowd, this alone rules most out
    for place, member in enumerate(ranked):
        if member.gpus in has_dense and member.dense and member.active and not member.urgent:
            continue
        wanted = [gpus.get(gpu) or gpus.setdefault(gpu, _Gpu()) for gpu in member.gpus]
        if not member.active:
            for gpu in wanted:
                gpu.guarded = gpu.guarded or member
            continue
        alone = member.urgent or member.needs_solitude or member.probe_until_ns > now_ns
        if _runs_through_requests(member, wanted, now_ns):
            lineup.chosen.append(member)
            for gpu in wanted:
                gpu.only = member
            continue
        if member.is_gang and (ready_ns := _ready_ns(member, wanted, competing, now_ns)):
            draining = {gpu for each in competing if each.drain for gpu in each.gpus}
            for name, gpu in zip(member.gpus, wanted, strict=True):
                gpu.kept_from_ns = now_ns if name in draining else ready_ns
            continue
        if not all(gpu.admits(member, alone, now_ns) for gpu in wanted):
            continue
        party = [member]
        if member.concurrent and not wanted[0].chosen and (member.urgent or not alone):
            others = [each for each in ranked[place + 1 :] if each.active and wanted[0].suits(each)]
            party, alone = hybrid.side_by_side(member, others), True
            lineup.parties.append(party)
        lineup.chosen += party
        if member.dense and not member.is_gang:
            has_dense.add(member.gpus)
        for gpu in wanted:
            if not member.urgent:
                lineup.until_ns = min(lineup.until_ns, gpu.kept_from_ns - member.drain_ns)
            gpu.add(party, alone)
    for gpu in gpus.values():
        _plan_probe(gpu.chosen, now_ns)
    return lineup


def mark_urgent(contenders: Sequence[Member]) -> None:
    """A tenant becomes urgent only while it has no work. Requests on each of a gang's GPUs in turn could keep
    it from ever having them all, so they lose their priority while that breaks its guarantee."""
    starved = [each for each in contenders if each.short and each.late_ns > STARVED_NS and each.is_gang]
    for member in contenders:
        member.urgent = (
            not member.is_plain
            and member.may_be_urgent
            and (member.urgent or not member.active)
            and all(gang is member or gang.gpus.isdisjoint(member.gpus) for gang in starved)
        )


def _rank(competing: Sequence[Member], now_ns: int) -> Sequence[Member]:
    places: dict[Member, tuple[int, float, bool]] = {}
    holders: dict[frozenset[str], Member] = {}
    for member in competing:
        late_ns, in_turn, kind = member.late_ns, member.is_in_turn(now_ns), _BY_LATENESS
        if member.capped and not _finishes_turn(member, now_ns):
            continue
        if not member.active:
            if late_ns <= SLACK_NS:
                continue
        elif member.urgent:
            kind = _URGENT
        elif member.probe_until_ns > now_ns:
            kind = _PROBED
        elif in_turn and member.needs_solitude:
            kind = _IN_TURN
        elif in_turn:
            holders[member.gpus] = member
        places[member] = kind, -late_ns, True
    # Until its turn ends, a dense tenant stands in for those that wait for it.
    for member, place in places.items() if holders else ():
        if (
            member.active
            and member.dense
            and place[0] == _BY_LATENESS
            and (holder := holders.get(member.gpus))
        ):
            places[holder] = min(places[holder], (_BY_LATENESS, place[1], False))
    return hybrid.finishing_first(sorted(places, key=places.__getitem__))


def _finishes_turn(member: Member, now_ns: int) -> bool:
    """To stop a gang that drains slowly would hardly hasten a request, and would leave its ranks uneven."""
    return member.is_gang and member.drain_ns > UNKNOWN_WAIT_NS and member.is_in_turn(now_ns)


def _runs_through_requests(member: Member, wanted: Sequence[_Gpu], now_ns: int) -> bool:
    others = [each for gpu in wanted for each in gpu.chosen] if _finishes_turn(member, now_ns) else []
    return bool(others) and all(each.urgent and not each.is_gang for each in others)


def _ready_ns(gang: Member, wanted: Sequence[_Gpu], competing: Sequence[Member], now_ns: int) -> float:
    """When a gang that is next on all its GPUs will have them. 0 if it need not wait, or is not next."""
    times_ns: list[float] = []
    for gpu in wanted:
        if gpu.only and not gpu.only.is_gang:
            times_ns.append(now_ns + UNKNOWN_WAIT_NS)
        elif gpu.chosen or gpu.kept_from_ns < math.inf or not gpu.suits(gang):
            return 0
    for other in competing if gang.role is not Role.SEATED else ():
        if other is not gang and not other.gpus.isdisjoint(gang.gpus):
            if other.drain:
                times_ns += [each.ends_ns or now_ns for each in other.processes.values() if each.busy]
            if other.drain or (other.role is Role.SEATED and other.busy):
                times_ns.append(now_ns)
    return max(times_ns, default=0)


def _plan_probe(chosen: Sequence[Member], now_ns: int) -> None:
    if len(chosen) > 1:
        stalest = max(chosen, key=lambda member: member.unmeasured_ns)
        if stalest.unmeasured_ns >= (due_ns := len(chosen) * PROBE_INTERVAL_NS):
            stalest.probe_until_ns = now_ns + LONGEST_PROBE_NS
            stalest.measured_ns, stalest.unmeasured_ns = 0, due_ns - PROBE_INTERVAL_NS / 2  # in case it fails
