"""Books the pods that are bound, and sorts those that wait into queues.

This is most of the work of a pass, and most of it is the same as in the last. So it is kept, and only done
again for the pods that are not the very objects that they were.
"""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence

from fairslice.core.placement.model import Request
from fairslice.core.pools.accounts import PoolAccount, PoolAccounts
from fairslice.core.pools.capacity import BOTH, NOW, Charge, FreeCapacity, FreeResources, total_of
from fairslice.core.pools.fit_finder import FitFinder
from fairslice.core.pools.model import PoolPod, Snapshot, WaitReason
from fairslice.core.pools.model_limits import ModelRules
from fairslice.core.pools.resource_requests import ResourceRequests
from fairslice.core.pools.work import NO_PAST, Job, PendingGroup, Unit, Work

# What is known of requests is never forgotten, so all is gathered anew once it has grown by this many.
_MOST_NEW_REQUESTS = 2000


class Gathering:
    def __init__(self, snapshot: Snapshot) -> None:
        self.accounts = PoolAccounts(snapshot.pools)
        self.capacity = capacity = FreeCapacity(snapshot.nodes, self.accounts.models)
        self.pod_requests = ResourceRequests(capacity)
        self.model_rules = ModelRules(capacity, self.accounts, self.pod_requests)
        self.at_once = FitFinder(capacity, self.pod_requests, FreeResources.free_at_once)
        self.later = FitFinder(capacity, self.pod_requests, FreeResources.free_later)
        self.work = Work()
        self.handled: dict[PendingGroup, None] = {}  # the groups that a pass has changed

        self._pools, self._nodes = dict(snapshot.pools), list(snapshot.nodes)
        self._other_load: Mapping[str, Request] = {}
        self._succeeded: Mapping[str, int] = {}
        self._pods: dict[str, PoolPod] = {}
        self._lone: dict[str, Unit] = {}
        self._members: dict[str, dict[str, PoolPod]] = defaultdict(dict)  # by gang
        self._gangs: dict[str, Unit] = {}
        self._charges: dict[tuple[PoolAccount, bool], list[int]] = {}  # the sums of those units' jobs
        # Pods that are leaving or rolling out. What they count as depends on the time, or on other pods.
        self._varying: dict[str, PoolPod] = {}
        self._varying_units: list[Unit] = []
        self._first_requests: int | None = None

    def serves(self, snapshot: Snapshot) -> bool:
        is_small = len(self.pod_requests) <= (self._first_requests or 0) + _MOST_NEW_REQUESTS
        return is_small and self._pools == snapshot.pools and self._nodes == list(snapshot.nodes)

    def update(self, snapshot: Snapshot) -> None:
        """Leaves all as if it had been gathered from this snapshot alone."""
        self._undo_last_pass()
        self._follow_other_load(snapshot.other_load)
        self._follow_pods(snapshot)
        self.capacity.save()
        for (account, non_preemptible), (total_ppm, memory_ppm, time_ppm, *by_model) in self._charges.items():
            account.book(Charge(total_ppm, memory_ppm, time_ppm, tuple(by_model)), non_preemptible, BOTH, +1)
        for placement in snapshot.withheld:
            self.capacity.book(self.capacity.reservation((placement,)).claims, BOTH, +1)
        self._add_leaving(snapshot.now_ns - snapshot.settings.longest_grace_ns)
        self._add_rolling()
        if self._first_requests is None:
            self._first_requests = len(self.pod_requests)

    def _undo_last_pass(self) -> None:
        self.at_once.before_restore()
        self.later.before_restore()
        self.capacity.restore()
        for account in self.accounts.downwards():
            account.clear()
        for unit in self._varying_units:
            self.work.add(unit, -1)
        for job in self.work.jobs:
            job.doom = None
        for group in self.handled:
            group.past, group.promises, group.wait = NO_PAST, (), None
        self._varying_units, self.handled = [], {}

    def _follow_other_load(self, loads: Mapping[str, Request]) -> None:
        before, self._other_load = self._other_load, dict(loads)
        for some, others, sign in (before, loads, -1), (loads, before, +1):
            for name, load in some.items():
                if others.get(name) != load:
                    self.capacity.book_other_load(name, load, sign)

    def _follow_pods(self, snapshot: Snapshot) -> None:
        known, succeeded = self._pods, snapshot.succeeded
        new = [pod for pod in snapshot.pods if known.get(pod.key) is not pod]
        old = [known.pop(pod.key) for pod in new if pod.key in known]
        if len(known) + len(new) > len(snapshot.pods):
            present = set(map(id, snapshot.pods))
            old += [known.pop(pod.key) for pod in list(known.values()) if id(pod) not in present]
        gangs = {name for name, _ in self._succeeded.items() ^ succeeded.items()}
        self._succeeded = dict(succeeded)

        for pod in old:
            if self._varying.pop(pod.key, None):
                continue
            if pod.gang:
                del self._members[pod.gang.name][pod.key]
                gangs.add(pod.gang.name)
            else:
                self._keep(self._lone.pop(pod.key), -1)
        for pod in new:
            known[pod.key] = pod
            if _is_leaving(pod) or (pod.may_borrow and not pod.gang and self._is_non_preemptible(pod)):
                self._varying[pod.key] = pod
            elif pod.gang:
                self._members[pod.gang.name][pod.key] = pod
                gangs.add(pod.gang.name)
            else:
                self._lone[pod.key] = unit = self._lone_unit(pod, self._is_non_preemptible(pod))
                self._keep(unit, +1)
        for name in sorted(gangs):
            if name in self._gangs:
                self._keep(self._gangs.pop(name), -1)
            if self._members[name]:
                self._gangs[name] = self._gang_unit(
                    list(self._members[name].values()), succeeded.get(name, 0)
                )
                self._keep(self._gangs[name], +1)
            else:
                del self._members[name]

    def _keep(self, unit: Unit, sign: int) -> None:
        self.work.add(unit, sign)
        for job in unit.jobs:
            self.capacity.book(job.claims, BOTH, sign)
            amounts = *job.charge[:3], *job.charge.by_model
            sums = self._charges.setdefault((job.account, job.non_preemptible), [0] * len(amounts))
            for index, amount_ppm in enumerate(amounts):
                sums[index] += sign * amount_ppm

    def _add_for_this_pass(self, unit: Unit) -> None:
        self._varying_units.append(unit)
        self.work.add(unit, +1)
        for job in unit.jobs:
            self.capacity.book(job.claims, BOTH, +1)
            job.account.book(job.charge, job.non_preemptible, BOTH, +1)

    def _add_leaving(self, stuck_before_ns: int) -> None:
        for pod in filter(_is_leaving, self._varying.values()):
            job = self._job([pod], self._is_non_preemptible(pod))
            job.stuck, job.is_idle = (pod.leaving_since_ns or 0) < stuck_before_ns, False
            if job.stuck:
                self._add_for_this_pass(Unit([job]))
            else:
                self.capacity.book(job.claims, NOW, +1)
                job.account.book(job.charge, job.non_preemptible, NOW, +1)

    def _add_rolling(self) -> None:
        """These get what is left of the guarantee, those that run first. The rest are preemptible for now."""
        wanted_ppm, rules = Counter[PoolAccount](), self.model_rules
        pods = [pod for pod in self._varying.values() if not _is_leaving(pod)]
        for pod in sorted(
            pods, key=lambda pod: (not pod.placements, pod.started_ns, pod.created_ns, pod.key)
        ):
            account = self.accounts.of(pod.pool)
            if pod.placements:
                _, claims, charge = self.capacity.reservation(pod.placements)
                size_ppm, cards = charge.total_ppm, [each.card for each, _, _ in claims if each.card >= 0]
            else:
                needs = self.pod_requests.of(pod).cards
                wanted_ppm[account] += needs.most_ppm
                size_ppm, cards = wanted_ppm[account], [at for at, cost in enumerate(needs.costs_ppm) if cost]
            left_ppm: float = account.guarantee_left_ppm()
            if rules and cards:
                limits = rules.limits(account, non_preemptible=True, evicting=True)
                left_ppm = min(left_ppm, max(limits[card].left_ppm for card in cards))
            self._add_for_this_pass(self._lone_unit(pod, size_ppm <= left_ppm))

    def _lone_unit(self, pod: PoolPod, non_preemptible: bool) -> Unit:
        if pod.placements:
            return Unit(jobs=(self._job([pod], non_preemptible),))
        return (
            Unit(groups=(self._group([pod], non_preemptible),)) if self._pools else Unit(aside=((pod, None),))
        )

    def _gang_unit(self, members: list[PoolPod], succeeded: int) -> Unit:
        # Bound members first, then those with a place, so that latecomers change nothing for either.
        members.sort(
            key=lambda p: (not p.placements, not (p.promise and p.promise.placements), p.created_ns, p.key)
        )
        waiting = [pod for pod in members if not pod.placements]
        kinds: dict[tuple[PoolAccount, bool], list[PoolPod]] = defaultdict(list)
        for pod in members[: len(members) - len(waiting)]:
            kinds[self.accounts.of(pod.pool), self._is_non_preemptible(pod)].append(pod)
        jobs = [self._job(pods, non_preemptible) for (_, non_preemptible), pods in kinds.items()]

        assert members[0].gang
        size, non_preemptible = max(members[0].gang.size, 1), self._is_non_preemptible(members[0])
        # With none running, each full set of finished members was an earlier run under the same name.
        missing = size - (len(members) - len(waiting)) - (succeeded if jobs else succeeded % size)
        for job in jobs:
            job.partial = missing > 0
        unit = Unit(jobs, is_gang=True)
        # Once it runs, its size is settled. An operator that scales it gives later members another.
        terms = {(self.accounts.of(pod.pool), pod.is_preemptible, bool(jobs) or pod.gang) for pod in members}
        if len(terms) > 1:
            unit.aside = [(pod, WaitReason.GANG_MISMATCH) for pod in waiting]
        elif missing <= 0:  # members beyond the size join one by one
            unit.groups = [self._group([pod], non_preemptible, jobs) for pod in waiting]
        else:
            if len(waiting) >= missing:
                unit.completion = self._group(waiting[:missing], non_preemptible, jobs)
                unit.groups, waiting = [unit.completion], waiting[missing:]
            unit.aside = [(pod, WaitReason.GANG_INCOMPLETE) for pod in waiting]
        return unit

    def _job(self, pods: list[PoolPod], non_preemptible: bool) -> Job:
        first, account = pods[0], self.accounts.of(pods[0].pool)
        _, claims, charge = self.capacity.reservation(first.placements, first.model)
        started_ns, charges = first.started_ns, [charge]
        if others := pods[1:]:
            reservations = [self.capacity.reservation(pod.placements, pod.model) for pod in others]
            claims += [claim for reservation in reservations for claim in reservation.claims]
            charges += [reservation.charge for reservation in reservations]
            charge = total_of(charges)
            started_ns = min(pod.started_ns for pod in pods)
        job = Job(pods, account, non_preemptible, claims, charge, started_ns, charges)
        job.is_idle = bool(account.idle and first.is_preemptible and job.idle_ns >= account.idle.after_ns)
        return job

    def _group(self, pods: list[PoolPod], non_preemptible: bool, joins: Sequence[Job] = ()) -> PendingGroup:
        if len(pods) > 1:
            pods.sort(key=self._ease_of_placing)
        pod_requests, created_ns, least_ppm = [], pods[0].created_ns, 0
        for pod in pods:
            pod_requests.append(pod_request := self.pod_requests.of(pod))
            least_ppm += pod_request.cards.least_ppm
            if pod.created_ns > created_ns:
                created_ns = pod.created_ns
        account = self.accounts.of(pods[0].pool)
        return PendingGroup(pods, pod_requests, account, non_preemptible, created_ns, least_ppm, joins)

    def _ease_of_placing(self, pod: PoolPod) -> tuple[int, int]:
        return -self.pod_requests.of(pod).cards.least_ppm, len(pod.nodes or self.capacity.machines)

    def _is_non_preemptible(self, pod: PoolPod) -> bool:
        return not pod.is_preemptible and bool(self._pools)


def _is_leaving(pod: PoolPod) -> bool:
    return bool(pod.placements) and pod.leaving_since_ns is not None
