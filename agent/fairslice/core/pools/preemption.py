"""Making room for work within a guarantee: the search across nodes, and the victims of a pool's maximum."""

import itertools
from collections import Counter
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field

import numpy as np

from fairslice.core.placement.model import Bools, Ints
from fairslice.core.pools.accounts import PoolAccount
from fairslice.core.pools.after_eviction import FreeTable, JobTable
from fairslice.core.pools.capacity import FreeResources
from fairslice.core.pools.gathering import Gathering
from fairslice.core.pools.model import EvictionCause
from fairslice.core.pools.plans import PreemptionPlan
from fairslice.core.pools.resource_requests import ResourceRequest
from fairslice.core.pools.victim_selection import VictimSelector, VictimSet
from fairslice.core.pools.victims import Rank, Victims, rank
from fairslice.core.pools.work import Job, PendingGroup

# The nodes that a pass weighs in all. A lone pod has them all to choose from; many have a few each.
_WEIGHINGS_A_PASS = 600


@dataclass
class _Leads:
    """Where victims may yet be found for one request."""

    copies: int  # at most so many such pods fit
    is_hopeful: Bools  # by node, at first
    failed: set[int] = field(default_factory=set)  # the nodes that have since been tried in vain
    # For each pool: its jobs on those nodes, each with its node, the cheapest last. None: the idle jobs.
    trails: dict[PoolAccount | None, list[tuple[Job, int]]] = field(default_factory=dict)


class Preemptor:
    def __init__(self, gathering: Gathering, victims: Victims, pods: int) -> None:
        """`pods` is how many it may be asked about."""
        self._capacity = capacity = gathering.capacity
        self._pod_requests, self._model_rules, self._victims = (
            gathering.pod_requests,
            gathering.model_rules,
            victims,
        )
        self._finders = gathering.at_once, gathering.later  # of the room that needs no victim
        self._expected_pods = pods
        self._jobs = [job for job in victims.losses if not job.doom and victims.within_budgets(job)]
        self._claims = JobTable(capacity, self._jobs)
        self._free = capacity.table(FreeResources.free_later)
        # Within a pass, what could be freed only shrinks, so these stay true or err on the side of hope.
        self._free_tables: dict[frozenset[PoolAccount], FreeTable] = {}
        self._leads: dict[tuple[PoolAccount, frozenset[PoolAccount], ResourceRequest], _Leads] = {}
        self._ranks: dict[PoolAccount, dict[PoolAccount, Rank]] = {}  # of the pools that may lose, by taker
        self._ranked_at = -1
        self._jobs_on_nodes: dict[PoolAccount | None, tuple[list[tuple[Job, int]], Ints]] = {}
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
        models = [index for index, amount_ppm in enumerate(plan.by_model) if amount_ppm]
        for full, model in itertools.product(plan.group.account.path, [*models, None]):
            limited = full if model is None else full.models[model]
            lack_ppm = limited.later.total_ppm + more_ppm - limited.maximum_ppm
            if lack_ppm > 0:
                selector = self._selector(plan.group, barred)
                held = {
                    job: (job.charge.total_ppm if model is None else job.charge.by_model[model], 0)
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
            if rules := self._model_rules:
                pod_request = rules.within(
                    pod_request, rules.limits(group.account, group.non_preemptible, evicting=True)
                )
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
        for account in (None, *sorted(selector.ranks, key=selector.ranks.__getitem__)):
            if best and account and (len(weighed) >= breadth or best.cost[0] < selector.ranks[account]):
                break
            for job, node in self._trail(leads, account):
                if job.account not in selector.ranks:
                    continue
                if best and (len(weighed) >= breadth or best.cost <= selector.cost([job])):
                    break
                if node in weighed:
                    continue
                if victim_set := selector.select(pod_request, self._capacity.machines[node]):
                    weighed.add(node)
                    best = victim_set if not best or victim_set.cost < best.cost else best
                else:
                    leads.failed.add(node)
        return best

    def _trail(self, leads: _Leads, account: PoolAccount | None) -> Iterator[tuple[Job, int]]:
        if account not in leads.trails:
            if account not in self._jobs_on_nodes:
                jobs = reversed(self._victims.by_account[account] if account else self._victims.idle)
                pairs = [(job, each.node) for job in jobs for each, _, _ in job.claims if each.card < 0]
                self._jobs_on_nodes[account] = pairs, np.array([node for _, node in pairs], np.int64)
            pairs, nodes = self._jobs_on_nodes[account]
            leads.trails[account] = [pairs[index] for index in leads.is_hopeful[nodes].nonzero()[0].tolist()]
        trail = leads.trails[account]
        while trail and (trail[-1][0].doom or trail[-1][1] in leads.failed):
            trail.pop()
        return ((job, node) for job, node in reversed(trail) if node not in leads.failed and not job.doom)

    def _selector(self, group: PendingGroup, barred: Collection[Job]) -> VictimSelector:
        victims = self._victims
        if self._ranked_at != len(self._capacity.changed):  # something has been booked since
            self._ranked_at, self._ranks = len(self._capacity.changed), {}
        if group.account not in self._ranks:
            open_pools = (each for each in victims.by_account if victims.is_open(each, group.account))
            self._ranks[group.account] = {each: rank(each) for each in open_pools}
        ranks = dict(self._ranks[group.account])
        if not group.non_preemptible:  # it only takes back what others have borrowed
            ranks.pop(group.account, None)
        return VictimSelector(victims, group.account, ranks, barred)

    def _leads_for(self, selector: VictimSelector, pod_request: ResourceRequest, shared: bool) -> _Leads:
        pools = frozenset(selector.ranks)
        key = selector.taker, pools, pod_request
        if shared and key in self._leads:
            return self._leads[key]
        if pools not in self._free_tables:
            freed = self._claims.held_by(self._may_go(pools))
            self._free_tables[pools] = FreeTable(self._capacity, self._free + freed)
        table = self._free_tables[pools]
        total = table.total(pod_request)
        leads = _Leads(
            total, table.copies(pod_request) > 0 if total else np.zeros(len(pod_request.nodes), bool)
        )
        if shared:
            self._leads[key] = leads
        return leads

    def _may_go(self, pools: Collection[PoolAccount]) -> Bools:
        kinds, (indexes, _, _) = self._claims.facts
        is_open: Bools = np.array([account in pools for account, _ in kinds], bool)[indexes]
        if self._victims.has_doomed:
            is_open |= np.array([bool(job.doom) for job in self._jobs], bool)
        return is_open
