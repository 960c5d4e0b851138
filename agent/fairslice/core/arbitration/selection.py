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
from fairslice.core.arbitration.tenant_state import Phase, TenantState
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

    chosen: list[TenantState] = field(default_factory=list)
    only: TenantState | None = None  # it takes no company
    has_dense: bool = False
    filled: float = 0  # by the work that they would do alone
    filled_by: TenantState | None = None  # the last that it took to reach `FULL`
    guarded: TenantState | None = None  # the latest that company could keep from catching up
    kept_from_ns: float = math.inf  # for a gang

    def admits(self, tenant: TenantState, alone: bool, now_ns: int) -> bool:
        if self.only or tenant.urgent:
            return tenant.urgent and not (self.only and self.only.concurrent)
        if alone and (self.chosen or self.kept_from_ns < math.inf):
            return False
        if (tenant.dense and self.has_dense) or now_ns + tenant.drain_ns >= self.kept_from_ns:
            return False
        if self.filled_by and tenant.late_ns < min(0, self.filled_by.late_ns) - SLACK_NS:
            return False
        return self.suits(tenant)

    def suits(self, tenant: TenantState) -> bool:
        return self.guarded is None or self.guarded.late_ns - max(0, tenant.late_ns) <= SLACK_NS

    def add(self, party: list[TenantState], alone: bool) -> None:
        tenant = party[0]
        self.chosen += party
        self.has_dense |= tenant.dense
        self.filled += 1 if tenant.dense else tenant.duty_cycle.busy_part
        if alone:
            self.only = tenant
        if tenant.short or not tenant.dense:
            self.guarded = self.guarded or tenant
        if self.filled >= FULL:
            self.filled_by = self.filled_by or tenant


@dataclass(slots=True)
class Selection:
    chosen: list[TenantState] = field(default_factory=list)
    parties: list[list[TenantState]] = field(default_factory=list)  # those of them that run under the hybrid
    until_ns: float = math.inf  # when one of them must leave, to have drained for a gang


def select(competing: Sequence[TenantState], now_ns: int) -> Selection:
    ranked = _rank(competing, now_ns)
    selection, gpus = Selection(), dict[str, _Gpu]()
    has_dense = set[frozenset[str]]()  # in a crowd, this alone rules most out
    for place, tenant in enumerate(ranked):
        if tenant.gpus in has_dense and tenant.dense and tenant.active and not tenant.urgent:
            continue
        wanted = [gpus.get(gpu) or gpus.setdefault(gpu, _Gpu()) for gpu in tenant.gpus]
        if not tenant.active:
            for gpu in wanted:
                gpu.guarded = gpu.guarded or tenant
            continue
        alone = tenant.urgent or tenant.needs_solitude or tenant.probe_until_ns > now_ns
        if _runs_through_requests(tenant, wanted, now_ns):
            selection.chosen.append(tenant)
            for gpu in wanted:
                gpu.only = tenant
            continue
        if tenant.is_gang and (ready_ns := _ready_ns(tenant, wanted, competing, now_ns)):
            draining = {gpu for each in competing if each.drain for gpu in each.gpus}
            for name, gpu in zip(tenant.gpus, wanted, strict=True):
                gpu.kept_from_ns = now_ns if name in draining else ready_ns
            continue
        if not all(gpu.admits(tenant, alone, now_ns) for gpu in wanted):
            continue
        party = [tenant]
        if tenant.concurrent and not wanted[0].chosen and (tenant.urgent or not alone):
            others = [each for each in ranked[place + 1 :] if each.active and wanted[0].suits(each)]
            party, alone = hybrid.side_by_side(tenant, others), True
            selection.parties.append(party)
        selection.chosen += party
        if tenant.dense and not tenant.is_gang:
            has_dense.add(tenant.gpus)
        for gpu in wanted:
            if not tenant.urgent:
                selection.until_ns = min(selection.until_ns, gpu.kept_from_ns - tenant.drain_ns)
            gpu.add(party, alone)
    for gpu in gpus.values():
        _plan_probe(gpu.chosen, now_ns)
    return selection


def mark_urgent(contenders: Sequence[TenantState]) -> None:
    """A tenant becomes urgent only while it has no work. Requests on each of a gang's GPUs in turn could keep
    it from ever having them all, so they lose their priority while that breaks its guarantee."""
    starved = [each for each in contenders if each.short and each.late_ns > STARVED_NS and each.is_gang]
    for tenant in contenders:
        tenant.urgent = (
            not tenant.is_plain
            and tenant.may_be_urgent
            and (tenant.urgent or not tenant.active)
            and all(gang is tenant or gang.gpus.isdisjoint(tenant.gpus) for gang in starved)
        )


def _rank(competing: Sequence[TenantState], now_ns: int) -> Sequence[TenantState]:
    places: dict[TenantState, tuple[int, float, bool]] = {}
    holders: dict[frozenset[str], TenantState] = {}
    for tenant in competing:
        late_ns, in_turn, kind = tenant.late_ns, tenant.is_in_turn(now_ns), _BY_LATENESS
        if tenant.capped and not _finishes_turn(tenant, now_ns):
            continue
        if not tenant.active:
            if late_ns <= SLACK_NS:
                continue
        elif tenant.urgent:
            kind = _URGENT
        elif tenant.probe_until_ns > now_ns:
            kind = _PROBED
        elif in_turn and tenant.needs_solitude:
            kind = _IN_TURN
        elif in_turn:
            holders[tenant.gpus] = tenant
        places[tenant] = kind, -late_ns, True
    # Until its turn ends, a dense tenant stands in for those that wait for it.
    for tenant, place in places.items() if holders else ():
        if (
            tenant.active
            and tenant.dense
            and place[0] == _BY_LATENESS
            and (holder := holders.get(tenant.gpus))
        ):
            places[holder] = min(places[holder], (_BY_LATENESS, place[1], False))
    return hybrid.finishing_first(sorted(places, key=places.__getitem__))


def _finishes_turn(tenant: TenantState, now_ns: int) -> bool:
    """To stop a gang that drains slowly would hardly hasten a request, and would leave its ranks uneven."""
    return tenant.is_gang and tenant.drain_ns > UNKNOWN_WAIT_NS and tenant.is_in_turn(now_ns)


def _runs_through_requests(tenant: TenantState, wanted: Sequence[_Gpu], now_ns: int) -> bool:
    others = [each for gpu in wanted for each in gpu.chosen] if _finishes_turn(tenant, now_ns) else []
    return bool(others) and all(each.urgent and not each.is_gang for each in others)


def _ready_ns(
    gang: TenantState, wanted: Sequence[_Gpu], competing: Sequence[TenantState], now_ns: int
) -> float:
    """When a gang that is next on all its GPUs will have them. 0 if it need not wait, or is not next."""
    times_ns: list[float] = []
    for gpu in wanted:
        if gpu.only and not gpu.only.is_gang:
            times_ns.append(now_ns + UNKNOWN_WAIT_NS)
        elif gpu.chosen or gpu.kept_from_ns < math.inf or not gpu.suits(gang):
            return 0
    for other in competing if gang.phase is not Phase.RUNNING else ():
        if other is not gang and not other.gpus.isdisjoint(gang.gpus):
            if other.drain:
                times_ns += [each.ends_ns or now_ns for each in other.processes.values() if each.busy]
            if other.drain or (other.phase is Phase.RUNNING and other.busy):
                times_ns.append(now_ns)
    return max(times_ns, default=0)


def _plan_probe(chosen: Sequence[TenantState], now_ns: int) -> None:
    if len(chosen) > 1:
        stalest = max(chosen, key=lambda tenant: tenant.unmeasured_ns)
        if stalest.unmeasured_ns >= (due_ns := len(chosen) * PROBE_INTERVAL_NS):
            stalest.probe_until_ns = now_ns + LONGEST_PROBE_NS
            stalest.measured_ns, stalest.unmeasured_ns = 0, due_ns - PROBE_INTERVAL_NS / 2  # in case it fails
