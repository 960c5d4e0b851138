"""One pass over the pools: who may start, who must go, and why the rest wait.

It is a pure function of the snapshot, which the controller and the simulator share.
"""

from collections import Counter, defaultdict

from fairslice.core.placement.model import WHOLE_PPM
from fairslice.core.pools import fairness
from fairslice.core.pools.accounts import PoolAccount, PoolAccounts
from fairslice.core.pools.capacity import BOTH, FreeCapacity, FreeResources
from fairslice.core.pools.draining import Drains
from fairslice.core.pools.fit_finder import FitFinder
from fairslice.core.pools.model import (
    Decisions,
    Eviction,
    EvictionCause,
    PoolPod,
    PoolStatus,
    Promise,
    Snapshot,
    Wait,
    WaitReason,
)
from fairslice.core.pools.preemption import Preemptor
from fairslice.core.pools.promises import Promises
from fairslice.core.pools.resource_requests import ResourceRequests
from fairslice.core.pools.victims import Victims
from fairslice.core.pools.work import Job, PendingGroup, gather

# A pass stops preempting once it has made room for this many pods, and the next goes on. No gang is split.
MOST_PREEMPTING_PODS = 200


def decide(snapshot: Snapshot) -> Decisions:
    # 1. Book the pods that are bound, and gather those that wait into groups that start together.
    this = _Pass(snapshot)
    # 2. Work out each pool's fair share from what all of them hold and want.
    this.apportion()
    # 3. Honour the promises of earlier passes, before anybody else can take their room.
    this.promises.honour(this.work.groups)
    # 4. Serve non-preemptible work within its guarantee, evicting where there is no room, and no more than it
    # takes.
    this.serve(non_preemptible=True)
    this.victims.spare_the_needless()
    # 5. Give preemptible work what is still free. Work with no class may evict too, within its guarantee.
    this.serve(non_preemptible=False)
    this.victims.spare_the_needless()
    # 6. Evict the gangs that have been partial for too long.
    for jobs, completion in this.work.gangs:
        this.watch_gang(jobs, completion)
    # 7. Say what changes.
    return this.conclude()


class _Pass:
    def __init__(self, snapshot: Snapshot) -> None:
        self.snapshot = snapshot
        self.capacity = capacity = FreeCapacity(snapshot.nodes, snapshot.other_load)
        for placement in snapshot.withheld:
            capacity.book(capacity.reservation((placement,)).claims, BOTH, +1)
        self.accounts = PoolAccounts(snapshot.pools)
        self.pod_requests = pod_requests = ResourceRequests(capacity)
        self.work = gather(snapshot, capacity, self.accounts, pod_requests)
        self.in_use_ppm = {account: account.now.total_ppm for account in self.accounts.downwards()}
        self.at_once = FitFinder(capacity, pod_requests, FreeResources.free_at_once)
        self.victims = Victims(snapshot, capacity, self.work.jobs)
        self.promises = Promises(snapshot, capacity, pod_requests, self.at_once, self.victims, self.work.jobs)
        self.drains = Drains(snapshot, capacity, self.accounts, pod_requests, self.work.jobs)
        self.queue_lengths: Counter[PoolAccount] = Counter()
        self.preempting_pods = 0
        self._preemptors: dict[PoolAccount | None, Preemptor] = {}
        self._evicting_pods = 0
        self.decisions = Decisions()

    def apportion(self) -> None:
        fairness.measure(self.accounts, self.snapshot)
        by_past_use = bool(self.snapshot.settings.usage_half_life_ns)
        fairness.apportion(self.accounts, self.work.groups, self.capacity.capacity_ppm, by_past_use)

    def serve(self, non_preemptible: bool) -> None:
        """Pools take turns by dominant share. Work that cannot start does not stop the work behind it."""
        groups = [
            group
            for group in self.work.groups
            if group.non_preemptible == non_preemptible and not (group.promises or group.wait)
        ]
        self._preemptors, self._evicting_pods = {}, sum(len(each.pods) for each in groups if each.may_evict)
        queues = defaultdict(list)
        for group in sorted(groups, key=_place_in_queue):
            queues[group.account].append(group)
        for group in fairness.turns(self.accounts.root, queues):
            if not (
                _joins_a_victim(group)
                or self.promises.start(group)
                or (group.may_evict and self._preempt(group))
            ):
                self._make_wait(group)

    def _preempt(self, group: PendingGroup) -> bool:
        if self.preempting_pods >= MOST_PREEMPTING_PODS:
            return False
        left_ppm = group.left_to_reclaim_ppm
        if group.least_ppm > left_ppm:
            return False
        pods = [pod if pod.evicts_on is None else pod._replace(nodes=pod.evicts_on) for pod in group.pods]
        pod_requests = self.pod_requests.within(pods, list(map(self.pod_requests.of, pods)), left_ppm)
        plan = self._preemptor(None).plan(group, pod_requests, group.past.refused)
        if not plan and self.snapshot.budgets:
            key = group.pods[0].key
            self.decisions.owed_since_ns[key] = self.snapshot.owed_since_ns.get(key, self.snapshot.now_ns)
        if not plan and self.victims.is_overdue(group):
            with self.victims.despite_budgets(group):
                plan = self._preemptor(group.account).plan(group, pod_requests, group.past.refused)
        if plan:
            self.promises.make(plan)
            self.preempting_pods += len(group.pods)
        else:
            self.decisions.would_evict.update(pod.key for pod in group.pods)
        return bool(plan)

    def _preemptor(self, overdue: PoolAccount | None) -> Preemptor:
        """Each remembers which jobs it may take, and those differ for a pool whose work is overdue."""
        if overdue not in self._preemptors:
            self._preemptors[overdue] = self._new_preemptor()
        return self._preemptors[overdue]

    def _new_preemptor(self) -> Preemptor:
        finders = self.at_once, FitFinder(self.capacity, self.pod_requests, FreeResources.free_later)
        return Preemptor(
            self.capacity,
            self.pod_requests,
            self.victims,
            finders,
            min(self._evicting_pods, MOST_PREEMPTING_PODS),
        )

    def _make_wait(self, group: PendingGroup) -> None:
        """Only as much waits for room as the pool could start, or an autoscaler would add nodes in vain."""
        reason, limiting = group.account.obstacle(group.least_ppm, group.non_preemptible)
        self.queue_lengths[group.account] += 1
        group.wait = Wait(reason, limiting.name, self.queue_lengths[group.account])
        if not self.drains.keep_for(group, reason) and reason is WaitReason.ROOM:
            for account in group.account.path:
                account.queued.add(group.least_ppm, group.non_preemptible)

    def watch_gang(self, jobs: list[Job], completion: PendingGroup | None) -> None:
        """The clock runs from when a gang is partial with no places for the rest, until it is whole."""
        members = [pod for job in jobs for pod in job.pods]
        marks = {pod.key: pod.promise for pod in members if pod.promise and not pod.promise.placements}
        if not jobs[0].partial:
            self.decisions.promises |= dict.fromkeys(marks)
        elif not (completion and completion.promises) and not all(job.doom for job in jobs):
            since_ns = min((mark.since_ns for mark in marks.values()), default=self.snapshot.now_ns)
            for pod in members:
                self._store(pod, Promise((), since_ns))
            if self.snapshot.now_ns - since_ns >= self.snapshot.settings.gang_timeout_ns:
                overdue = (pod for job in jobs if not job.doom for pod in job.pods)
                self.decisions.evictions += [
                    Eviction(pod.key, EvictionCause.PARTIAL_GANG, None) for pod in overdue
                ]

    def conclude(self) -> Decisions:
        decisions, waiting = self.decisions, Counter[PoolAccount]()

        def settle(pod: PoolPod, promise: Promise | None, wait: Wait | None) -> None:
            self._store(pod, promise)
            if wait:
                decisions.waits[pod.key] = wait
                waiting[self.accounts.of(pod.pool)] += 1
            else:
                decisions.ready.add(pod.key)

        for group in self.work.groups:
            if _joins_a_victim(group):
                group.promises, group.wait = (), Wait(WaitReason.GANG_INCOMPLETE, group.account.name)
            key, is_in_hand = group.pods[0].key, group.promises or group.past.lapses
            if is_in_hand and key in self.snapshot.owed_since_ns:
                decisions.owed_since_ns[key] = self.snapshot.owed_since_ns[key]
            past = group.past if group.past.lapses else None
            for index, pod in enumerate(group.pods):
                settle(pod, group.promises[index] if group.promises else past, group.wait)
        for pod, reason in self.work.aside:
            settle(pod, None, reason and Wait(reason, self.accounts.of(pod.pool).name))
        overdue = {
            pod.key: group.account
            for group in self.work.groups
            if group.promises and self.victims.is_overdue(group)
            for pod in group.pods
        }
        for job in self.work.jobs:
            if job.doom:
                despite = overdue.get(job.doom[1], job.account) is not job.account
                decisions.evictions += [
                    Eviction(p.key, *job.doom, despite and bool(p.budgets)) for p in job.pods
                ]
        decisions.kept = self.drains.placements
        decisions.statuses = self._statuses(waiting)
        decisions.borrowed_gpus = {
            job.pods[0].key: job.charge.total_ppm / WHOLE_PPM * (1 - job.account.guarantee_ppm / in_use_ppm)
            for job in self.work.jobs
            if (in_use_ppm := self.in_use_ppm[job.account]) > job.account.guarantee_ppm
        }
        return decisions

    def _store(self, pod: PoolPod, promise: Promise | None) -> None:
        if promise != pod.promise:
            self.decisions.promises[pod.key] = promise

    def _statuses(self, waiting_in_leaf: Counter[PoolAccount]) -> dict[str, PoolStatus]:
        waiting = Counter[PoolAccount]()
        for leaf, count in waiting_in_leaf.items():
            waiting.update(dict.fromkeys(leaf.path, count))
        weights = fairness.node_weights(self.accounts)
        return {
            name: PoolStatus(
                guarantee_gpus=account.guarantee_ppm / WHOLE_PPM,
                maximum_gpus=account.maximum_ppm / WHOLE_PPM,
                fair_share_gpus=account.fair_ppm / WHOLE_PPM,
                in_use_gpus=self.in_use_ppm[account] / WHOLE_PPM,
                borrowed_gpus=max(self.in_use_ppm[account] - account.guarantee_ppm, 0) / WHOLE_PPM,
                measured_gpus=account.measured_ppm / WHOLE_PPM,
                waiting=waiting[account],
                node_weight=weights[self.accounts.of(name)],
            )
            for name, account in self.accounts.named.items()
        }


def _place_in_queue(group: PendingGroup) -> tuple[bool, int, int, int, str, str]:
    """What makes a gang whole is first, but only in its own pool. Then by priority, then by age."""
    completes_a_gang = bool(group.joins) and group.joins[0].partial
    first = group.pods[0]  # a shorter name goes first, so that worker-9 is before worker-10
    return not completes_a_gang, -first.priority, group.created_ns, len(first.name), first.name, first.key


def _joins_a_victim(group: PendingGroup) -> bool:
    return bool(group.joins) and any(job.doom for job in group.joins)
