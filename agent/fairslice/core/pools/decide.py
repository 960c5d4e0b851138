"""One pass over the pools: who may start, who must go, and why the rest wait.

It is a pure function of the snapshot, which the controller and the simulator share.
"""

from collections import Counter
from collections.abc import Callable

from fairslice.core.pools import fairness
from fairslice.core.pools.accounts import PoolAccount
from fairslice.core.pools.after_eviction import JobTable
from fairslice.core.pools.draining import Drains
from fairslice.core.pools.gathering import Gathering
from fairslice.core.pools.model import (
    Decisions,
    Eviction,
    EvictionCause,
    PoolPod,
    Promise,
    Snapshot,
    Wait,
    WaitReason,
)
from fairslice.core.pools.promises import Promises
from fairslice.core.pools.serving import QueueServer
from fairslice.core.pools.statuses import Holdings
from fairslice.core.pools.victims import Victims
from fairslice.core.pools.work import Job, Unit


def decide(snapshot: Snapshot) -> Decisions:
    return Decider().decide(snapshot)


class Decider:
    """It decides as `decide` does, and much faster if a snapshot is much like its last.

    It calls `give_way` often, so that the caller can hold it up for more urgent work.
    """

    def __init__(self, give_way: Callable[[], object] = lambda: None) -> None:
        self._give_way = give_way
        self._gathering: Gathering | None = None

    def decide(self, snapshot: Snapshot) -> Decisions:
        # 1. Book the pods that are bound, and gather those that wait into groups that start together.
        if not (self._gathering and self._gathering.serves(snapshot)):
            self._gathering = Gathering(snapshot)
        self._gathering.update(snapshot)
        self._give_way()
        this = _Pass(snapshot, self._gathering)
        # 2. Work out each pool's fair share from what all of them hold and want.
        this.apportion()
        # 3. Honour the promises of earlier passes, before anybody else can take their room.
        this.promises.honour(this.work.special)
        # 4. Serve non-preemptible work within its guarantee, evicting where there is no room, and no more
        # than it takes.
        this.server.serve(True, self._give_way)
        this.victims.spare_the_needless()
        # 5. Give preemptible work what is still free. Work with no class may evict too, within its guarantee.
        this.server.serve(False, self._give_way)
        this.victims.spare_the_needless()
        # 6. Evict the gangs that have been partial, and the jobs that have been idle, for too long.
        for gang in this.work.gangs:
            this.watch_gang(gang)
        for job in this.jobs:
            if job.is_idle:
                this.watch_idle(job)
        # 7. Say what changes.
        self._give_way()
        return this.conclude()


class _Pass:
    def __init__(self, snapshot: Snapshot, gathering: Gathering) -> None:
        self.snapshot, self.gathering, self.decisions = snapshot, gathering, Decisions()
        self.accounts, self.work, self.jobs = gathering.accounts, gathering.work, list(gathering.work.jobs)
        gathering.handled |= self.work.special
        self.holdings = Holdings(gathering)
        self.victims = Victims(snapshot, gathering.capacity, self.jobs, gathering.model_rules)
        self.promises = Promises(snapshot, gathering, self.victims)
        table = JobTable(gathering.capacity, self.jobs)
        self.drains = Drains(snapshot, gathering.capacity, self.accounts, gathering.pod_requests, table)
        self.server = QueueServer(
            snapshot, gathering, self.victims, self.promises, self.drains, table, self.decisions
        )

    def apportion(self) -> None:
        fairness.measure(self.accounts, self.snapshot)
        by_past_use, capacity_ppm = (
            bool(self.snapshot.settings.usage_half_life_ns),
            self.gathering.capacity.capacity_ppm,
        )
        fairness.apportion(self.accounts, self.work.queues.values(), capacity_ppm, by_past_use)

    def watch_gang(self, gang: Unit) -> None:
        """The clock runs from when a gang is partial with no places for the rest, until it is whole."""
        members = [pod for job in gang.jobs for pod in job.pods]
        marks = {pod.key: pod.promise for pod in members if pod.promise and not pod.promise.placements}
        if not gang.jobs[0].partial:
            self.decisions.promises |= dict.fromkeys(marks)
        elif not (gang.completion and gang.completion.promises) and not all(job.doom for job in gang.jobs):
            since_ns = min((mark.since_ns for mark in marks.values()), default=self.snapshot.now_ns)
            for pod in members:
                self._store(pod, Promise((), since_ns))
            if self.snapshot.now_ns - since_ns >= self.snapshot.settings.gang_timeout_ns:
                overdue = (pod for job in gang.jobs if not job.doom for pod in job.pods)
                self.decisions.evictions += [
                    Eviction(pod.key, EvictionCause.PARTIAL_GANG, None) for pod in overdue
                ]

    def watch_idle(self, job: Job) -> None:
        """It goes once its warning has run out, and its node has seen it idle for all that time too."""
        rule = job.account.idle
        if not rule or rule.warning_ns is None:
            return
        self.decisions.idle |= {pod.key: rule.warning_ns for pod in job.pods}
        warned_by_ns = self.snapshot.now_ns - rule.warning_ns
        if (
            not (job.doom or job.partial)
            and job.idle_ns >= rule.after_ns + rule.warning_ns
            and all(pod.idle_warned_ns is not None and pod.idle_warned_ns <= warned_by_ns for pod in job.pods)
            and self.victims.within_budgets(job)
        ):
            self.decisions.evictions += [Eviction(pod.key, EvictionCause.IDLE, None) for pod in job.pods]

    def conclude(self) -> Decisions:
        decisions, groups, waiting = self.decisions, self.gathering.handled, Counter[PoolAccount]()
        for queue in self.work.queues.values():
            waiting[queue.account] += queue.pods

        def settle(pod: PoolPod, promise: Promise | None, wait: Wait | None) -> None:
            self._store(pod, promise)
            if wait:
                decisions.waits[pod.key] = wait
            else:
                decisions.ready.add(pod.key)
                waiting[self.accounts.of(pod.pool)] -= 1

        for group in groups:
            if group.joins_a_victim:
                group.promises, group.wait = (), Wait(WaitReason.GANG_INCOMPLETE, group.account.name)
            key, is_in_hand = group.pods[0].key, group.promises or group.past.lapses
            if is_in_hand and key in self.snapshot.owed_since_ns:
                decisions.owed_since_ns[key] = self.snapshot.owed_since_ns[key]
            past = group.past if group.past.lapses else None
            for index, pod in enumerate(group.pods):
                settle(pod, group.promises[index] if group.promises else past, group.wait)
        for pod, reason in (each for unit in self.work.with_aside for each in unit.aside):
            waiting[account := self.accounts.of(pod.pool)] += 1
            settle(pod, None, reason and Wait(reason, account.name))
        overdue = {
            pod.key: group.account
            for group in groups
            if group.promises and self.victims.is_overdue(group)
            for pod in group.pods
        }
        for job in self.jobs:
            if job.doom:
                despite = overdue.get(job.doom[1], job.account) is not job.account
                decisions.evictions += [
                    Eviction(p.key, *job.doom, despite and bool(p.budgets)) for p in job.pods
                ]
        decisions.kept = self.drains.placements
        decisions.statuses = self.holdings.statuses(waiting)
        decisions.borrowed_gpus = self.holdings.borrowed_gpus(self.jobs)
        return decisions

    def _store(self, pod: PoolPod, promise: Promise | None) -> None:
        if promise != pod.promise:
            self.decisions.promises[pod.key] = promise
