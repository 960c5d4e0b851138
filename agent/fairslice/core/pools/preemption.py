"""Making room for work within a guarantee: the search across nodes, and the victims of a pool's maximum."""

from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field

from fairslice.core.pools.accounts import PoolAccount
from fairslice.core.pools.after_eviction import CapacityAfterEviction, FreeTable
from fairslice.core.pools.capacity import FreeCapacity
from fairslice.core.pools.fit_finder import FitFinder
from fairslice.core.pools.model import EvictionCause
from fairslice.core.pools.plans import PreemptionPlan
from fairslice.core.pools.resource_requests import ResourceRequest, ResourceRequests
from fairslice.core.pools.victim_selection import VictimSelector, VictimSet
from fairslice.core.pools.victims import Victims, rank
from fairslice.core.pools.work import Job, PendingGroup

# The nodes that a pass weighs in all. A lone pod has them all to choose from; many have a few each.
_WEIGHINGS_A_PASS = 600


@dataclass
class _Leads:
    """Where victims may yet be found for one request."""

    copies: int  # at most so many such pods fit
    nodes: set[int]
    # For each pool: its jobs on those nodes, each with its node, the cheapest last.
    trails: dict[PoolAccount, list[tuple[Job, int]]] = field(default_factory=dict)


class Preemptor:
    def __init__(
        self,
        capacity: FreeCapacity,
        pod_requests: ResourceRequests,
        victims: Victims,
        finders: Sequence[FitFinder],
        pods: int,
    ) -> None:
        """`finders` find the room that needs no victim. `pods` is how many it may be asked about."""
        self._capacity, self._pod_requests, self._victims, self._finders = (
            capacity,
            pod_requests,
            victims,
            finders,
        )
        self._expected_pods = pods
        self._jobs = [job for job in victims.losses if not job.doom and victims.within_budgets(job)]
        self._after_eviction = CapacityAfterEviction(capacity, self._jobs)
        self._free = self._after_eviction.table(
            [resources.free_later() for resources in capacity.all_resources]
        )
        # Within a pass, what could be freed only shrinks, so these stay true or err on the side of hope.
        self._free_tables: dict[frozenset[PoolAccount], FreeTable] = {}
        self._leads: dict[tuple[PoolAccount, frozenset[PoolAccount], ResourceRequest], _Leads] = {}
        self._hopeless: set[tuple[PoolAccount, tuple[ResourceRequest, ...]]] = set()

    def plan(
        self, group: PendingGroup, pod_requests: list[ResourceRequest], refused: Collection[str]
    ) -> PreemptionPlan | None:
        """Places for the whole group and the victims for them, booked for later; or None, and no change."""
        key = group.account, tuple(pod_requests)
        if key in self._hopeless:
            return None
        barred = {job for job in self._victims.losses if job.pods[0].key in refused} if refused else ()
        plan = (barred and self._attempt(group, pod_requests, barred)) or self._attempt(
            group, pod_requests, ()
        )
        if not plan:
            self._hopeless.add(key)
        return plan

    def _attempt(
        self, group: PendingGroup, pod_requests: list[ResourceRequest], barred: Collection[Job]
    ) -> PreemptionPlan | None:
        plan = PreemptionPlan(group, self._capacity, self._victims)
        # Victims for the maximum come first, since they may free the room as well. They come last again,
        # because the cost of a place is known only once its card is.
        if (
            self._make_headroom(plan, group.least_ppm, barred)
            and self._make_room(plan, pod_requests, barred)
            and self._make_headroom(plan, 0, barred)
        ):
            plan.spare_the_needless()
            return plan
        if plan.doomed:
            self._leads.clear()  # they have dropped jobs that are now spared
        plan.undo()
        return None

    def _make_headroom(self, plan: PreemptionPlan, more_ppm: int, barred: Collection[Job]) -> bool:
        """A pool that would pass its maximum gives up preemptible work of its own."""
        for full in plan.group.account.path:
            lack_ppm = full.later.total_ppm + more_ppm - full.maximum_ppm
            if lack_ppm > 0:
                selector = self._selector(plan.group, barred)
                held = {
                    job: (job.charge.total_ppm, 0)
                    for account in selector.ranks
                    if full in account.path
                    for job in self._victims.by_account[account]
                }
                if (jobs := selector.cover(held, (int(lack_ppm), 0), [])) is None:
                    return False
                for job in jobs:
                    plan.doom(job, EvictionCause.MAXIMUM, plan.group.pods[0].key)
        return True

    def _make_room(
        self, plan: PreemptionPlan, pod_requests: list[ResourceRequest], barred: Collection[Job]
    ) -> bool:
        """Each member takes room that is free, else room that is being left, and only then evicts."""
        group, leads = plan.group, {}
        breadth = max(_WEIGHINGS_A_PASS // max(len(pod_requests), self._expected_pods), 1)
        for pod, pod_request in zip(group.pods, pod_requests, strict=True):
            reservation = next(filter(None, (finder.find(pod_request) for finder in self._finders)), None)
            if not reservation:
                selector = self._selector(group, barred)
                if pod_request not in leads:
                    # What a gang learns about nodes depends on its own places, which may be undone.
                    leads[pod_request] = self._leads_for(
                        selector, pod_request, shared=len(pod_requests) == 1 and not barred
                    )
                    if (
                        leads[pod_request].copies
                        < Counter(pod_requests[len(plan.reservations) :])[pod_request]
                    ):
                        return False
                if not (victim_set := self._cheapest(selector, pod_request, leads[pod_request], breadth)):
                    return False
                for job in victim_set.victims:
                    plan.doom(job, EvictionCause.ROOM, pod.key)
                reservation = self._pod_requests.reservation(pod_request, victim_set.machine, victim_set.gpus)
            plan.add(reservation)
        return True

    def _cheapest(
        self, selector: VictimSelector, pod_request: ResourceRequest, leads: _Leads, breadth: int
    ) -> VictimSet | None:
        """Weigh the nodes of the cheapest victims. No set costs less than its cheapest job, which ends it."""
        best: VictimSet | None = None
        weighed: set[int] = set()
        for account in sorted(selector.ranks, key=selector.ranks.__getitem__):
            if best and (len(weighed) >= breadth or best.cost[0] < selector.ranks[account]):
                break
            for job, node in self._trail(leads, account):
                if best and (len(weighed) >= breadth or best.cost <= selector.cost([job])):
                    break
                if node in weighed:
                    continue
                if victim_set := selector.select(pod_request, self._capacity.machines[node]):
                    weighed.add(node)
                    best = victim_set if not best or victim_set.cost < best.cost else best
                else:
                    leads.nodes.remove(node)
        return best

    def _trail(self, leads: _Leads, account: PoolAccount) -> Iterator[tuple[Job, int]]:
        if account not in leads.trails:
            leads.trails[account] = [
                (job, resources.node)
                for job in reversed(self._victims.by_account[account])
                for resources, _, _ in job.claims
                if resources.card < 0 and resources.node in leads.nodes
            ]
        trail = leads.trails[account]
        while trail and (trail[-1][0].doom or trail[-1][1] not in leads.nodes):
            trail.pop()
        return ((job, node) for job, node in reversed(trail) if node in leads.nodes and not job.doom)

    def _selector(self, group: PendingGroup, barred: Collection[Job]) -> VictimSelector:
        victims = self._victims
        ranks = {each: rank(each) for each in victims.by_account if victims.is_open(each, group.account)}
        if not group.non_preemptible:  # it only takes back what others have borrowed
            ranks.pop(group.account, None)
        return VictimSelector(victims, group.account, ranks, barred)

    def _leads_for(self, selector: VictimSelector, pod_request: ResourceRequest, shared: bool) -> _Leads:
        pools = frozenset(selector.ranks)
        key = selector.taker, pools, pod_request
        if shared and key in self._leads:
            return self._leads[key]
        if pools not in self._free_tables:
            freed = self._after_eviction.held_by(
                [job.account in pools or bool(job.doom) for job in self._jobs]
            )
            self._free_tables[pools] = FreeTable(self._after_eviction, self._free + freed)
        copies = self._free_tables[pools].copies(pod_request)
        leads = _Leads(int(copies.sum()), set(copies.nonzero()[0].tolist()))
        if shared:
            self._leads[key] = leads
        return leads
