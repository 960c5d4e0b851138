"""Making room for firm work: the search across nodes, and the victims that a pool's maximum calls for."""

from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field

from fairslice.core.pools.accounts import Account
from fairslice.core.pools.after_eviction import Outlook, Prospect
from fairslice.core.pools.capacity import Room
from fairslice.core.pools.fit_finder import Sieve
from fairslice.core.pools.model import Cause
from fairslice.core.pools.plans import Plan
from fairslice.core.pools.resource_requests import Ask, Asks
from fairslice.core.pools.victim_selection import Clearer, Clearing
from fairslice.core.pools.victims import Victims, rank
from fairslice.core.pools.work import Job, Unit

# The nodes that a pass weighs in all. A lone pod has them all to choose from; many have a few each.
_WEIGHINGS_A_PASS = 600


@dataclass
class _Leads:
    """Where victims may yet be found for one ask."""

    copies: int  # at most so many such pods fit
    nodes: set[int]
    # For each pool: its jobs on those nodes, each with its node, the cheapest last.
    trails: dict[Account, list[tuple[Job, int]]] = field(default_factory=dict)


class Preemptor:
    def __init__(self, room: Room, asks: Asks, victims: Victims, sieves: Sequence[Sieve], pods: int) -> None:
        """`sieves` find the room that needs no victim. `pods` is how many it may be asked about."""
        self._room, self._asks, self._victims, self._sieves = room, asks, victims, sieves
        self._expected_pods = pods
        self._jobs = [job for job in victims.losses if not job.doom and victims.within_budgets(job)]
        self._outlook = Outlook(room, self._jobs)
        self._free = self._outlook.table([space.free_later() for space in room.spaces])
        # Within a pass, what could be freed only shrinks, so these stay true or err on the side of hope.
        self._prospects: dict[frozenset[Account], Prospect] = {}
        self._leads: dict[tuple[Account, frozenset[Account], Ask], _Leads] = {}
        self._hopeless: set[tuple[Account, tuple[Ask, ...]]] = set()

    def plan(self, unit: Unit, asks: list[Ask], refused: Collection[str]) -> Plan | None:
        """Places for the whole unit and the victims for them, booked for later; or None, and no change."""
        key = unit.account, tuple(asks)
        if key in self._hopeless:
            return None
        barred = {job for job in self._victims.losses if job.pods[0].key in refused} if refused else ()
        plan = (barred and self._attempt(unit, asks, barred)) or self._attempt(unit, asks, ())
        if not plan:
            self._hopeless.add(key)
        return plan

    def _attempt(self, unit: Unit, asks: list[Ask], barred: Collection[Job]) -> Plan | None:
        plan = Plan(unit, self._room, self._victims)
        # Victims for the maximum come first, since they may free the room as well. They come last again,
        # because the cost of a place is known only once its card is.
        if (
            self._make_headroom(plan, unit.least_ppm, barred)
            and self._make_room(plan, asks, barred)
            and self._make_headroom(plan, 0, barred)
        ):
            plan.spare_the_needless()
            return plan
        if plan.doomed:
            self._leads.clear()  # they have dropped jobs that are now spared
        plan.undo()
        return None

    def _make_headroom(self, plan: Plan, more_ppm: int, barred: Collection[Job]) -> bool:
        """A pool that would pass its maximum gives up preemptible work of its own."""
        for full in plan.unit.account.path:
            lack_ppm = full.later.total_ppm + more_ppm - full.maximum_ppm
            if lack_ppm > 0:
                clearer = self._clearer(plan.unit, barred)
                held = {
                    job: (job.charge.total_ppm, 0)
                    for account in clearer.ranks
                    if full in account.path
                    for job in self._victims.by_account[account]
                }
                if (jobs := clearer.cover(held, (int(lack_ppm), 0), [])) is None:
                    return False
                for job in jobs:
                    plan.doom(job, Cause.MAXIMUM, plan.unit.pods[0].key)
        return True

    def _make_room(self, plan: Plan, asks: list[Ask], barred: Collection[Job]) -> bool:
        """Each member takes room that is free, else room that is being left, and only then evicts."""
        unit, leads = plan.unit, {}
        breadth = max(_WEIGHINGS_A_PASS // max(len(asks), self._expected_pods), 1)
        for pod, ask in zip(unit.pods, asks, strict=True):
            berth = next(filter(None, (sieve.find(ask) for sieve in self._sieves)), None)
            if not berth:
                clearer = self._clearer(unit, barred)
                if ask not in leads:
                    # What a gang learns about nodes depends on its own places, which may be undone.
                    leads[ask] = self._leads_for(clearer, ask, shared=len(asks) == 1 and not barred)
                    if leads[ask].copies < Counter(asks[len(plan.berths) :])[ask]:
                        return False
                if not (clearing := self._cheapest(clearer, ask, leads[ask], breadth)):
                    return False
                for job in clearing.victims:
                    plan.doom(job, Cause.ROOM, pod.key)
                berth = self._asks.berth(ask, clearing.machine, clearing.gpus)
            plan.add(berth)
        return True

    def _cheapest(self, clearer: Clearer, ask: Ask, leads: _Leads, breadth: int) -> Clearing | None:
        """Weigh the nodes of the cheapest victims. No set costs less than its cheapest job, which ends it."""
        best: Clearing | None = None
        weighed: set[int] = set()
        for account in sorted(clearer.ranks, key=clearer.ranks.__getitem__):
            if best and (len(weighed) >= breadth or best.cost[0] < clearer.ranks[account]):
                break
            for job, node in self._trail(leads, account):
                if best and (len(weighed) >= breadth or best.cost <= clearer.cost([job])):
                    break
                if node in weighed:
                    continue
                if clearing := clearer.clear(ask, self._room.machines[node]):
                    weighed.add(node)
                    best = clearing if not best or clearing.cost < best.cost else best
                else:
                    leads.nodes.remove(node)
        return best

    def _trail(self, leads: _Leads, account: Account) -> Iterator[tuple[Job, int]]:
        if account not in leads.trails:
            leads.trails[account] = [
                (job, space.node)
                for job in reversed(self._victims.by_account[account])
                for space, _, _ in job.claims
                if space.card < 0 and space.node in leads.nodes
            ]
        trail = leads.trails[account]
        while trail and (trail[-1][0].doom or trail[-1][1] not in leads.nodes):
            trail.pop()
        return ((job, node) for job, node in reversed(trail) if node in leads.nodes and not job.doom)

    def _clearer(self, unit: Unit, barred: Collection[Job]) -> Clearer:
        victims = self._victims
        ranks = {each: rank(each) for each in victims.by_account if victims.is_open(each, unit.account)}
        return Clearer(victims, unit.account, ranks, barred)

    def _leads_for(self, clearer: Clearer, ask: Ask, shared: bool) -> _Leads:
        pools = frozenset(clearer.ranks)
        key = clearer.taker, pools, ask
        if shared and key in self._leads:
            return self._leads[key]
        if pools not in self._prospects:
            freed = self._outlook.held_by([job.account in pools or bool(job.doom) for job in self._jobs])
            self._prospects[pools] = Prospect(self._outlook, self._free + freed)
        copies = self._prospects[pools].copies(ask)
        leads = _Leads(int(copies.sum()), set(copies.nonzero()[0].tolist()))
        if shared:
            self._leads[key] = leads
        return leads
