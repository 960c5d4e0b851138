"""Pods, gathered into what is decided as one: jobs that run, and groups that wait."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

from fairslice.core.pools.accounts import PoolAccount, PoolAccounts
from fairslice.core.pools.capacity import (
    BOTH,
    NOW,
    Charge,
    Claim,
    FreeCapacity,
    Horizon,
    Reservation,
    total_of,
)
from fairslice.core.pools.model import (
    EvictionCause,
    PoolPod,
    Promise,
    Snapshot,
    Wait,
    WaitReason,
)
from fairslice.core.pools.resource_requests import ResourceRequest, ResourceRequests

_NO_PAST = Promise((), 0)


@dataclass(eq=False, slots=True)
class Job:
    """A bound pod, or a gang's bound members: what is preempted whole.

    A tenant can relabel running pods, so members of another pool, or non-preemptible ones, make a job of
    their own. Joining a gang then shields nobody.
    """

    pods: list[PoolPod]
    account: PoolAccount
    non_preemptible: bool
    claims: list[Claim]
    charge: Charge
    started_ns: int  # of its oldest member, or a fresh member would renew the minimum run time
    stuck: bool = False  # it was told to leave long ago
    partial: bool = False  # its gang lacks members
    doom: tuple[EvictionCause, str] | None = None  # why, and for which pod, it is to be evicted


@dataclass(eq=False, slots=True)
class PendingGroup:
    """A waiting pod, or the members that a gang lacks: what starts together."""

    pods: list[PoolPod]
    pod_requests: list[ResourceRequest]
    account: PoolAccount
    non_preemptible: bool
    created_ns: int  # of its last member
    least_ppm: int
    joins: Sequence[Job] = ()  # what already runs of its gang
    past: Promise = _NO_PAST  # what its members remember of promises that lapsed

    # What the pass makes of it: a promise for each pod or for none, and why it is not ready.
    promises: Sequence[Promise] = ()
    wait: Wait | None = None

    @property
    def may_evict(self) -> bool:
        """Ask before it is booked."""
        evicts = {pod.evicts for pod in self.pods}
        if False in evicts or self.non_preemptible:
            return False not in evicts
        return True in evicts and self.least_ppm <= self.left_to_reclaim_ppm

    @property
    def left_to_reclaim_ppm(self) -> float:
        account = self.account
        if self.non_preemptible:
            return account.guarantee_left_ppm()
        return account.secured_ppm - account.later.total_ppm - account.kept.total_ppm

    def book(self, capacity: FreeCapacity, reservation: Reservation, horizon: Horizon, sign: int) -> None:
        capacity.book(reservation.claims, horizon, sign)
        self.account.book(reservation.charge, self.non_preemptible, horizon, sign)


@dataclass
class Work:
    jobs: list[Job] = field(default_factory=list)
    groups: list[PendingGroup] = field(default_factory=list)
    # Each gang that has bound members: those, and the group that would make it whole.
    gangs: list[tuple[list[Job], PendingGroup | None]] = field(default_factory=list)
    # Waiting pods that are in no group, and why. None: nothing holds it back.
    aside: list[tuple[PoolPod, WaitReason | None]] = field(default_factory=list)


def gather(
    snapshot: Snapshot, capacity: FreeCapacity, accounts: PoolAccounts, pod_requests: ResourceRequests
) -> Work:
    """Book every bound pod, and sort the rest into groups."""
    return _Gatherer(snapshot, capacity, accounts, pod_requests).gather()


@dataclass
class _Gatherer:
    snapshot: Snapshot
    capacity: FreeCapacity
    accounts: PoolAccounts
    pod_requests: ResourceRequests
    work: Work = field(default_factory=Work)
    borrowing: set[str] = field(default_factory=set)  # the pods of rollouts that their guarantee cannot cover

    def gather(self) -> Work:
        gangs: dict[str, list[PoolPod]] = defaultdict(list)
        rolling = []
        stuck_before_ns = self.snapshot.now_ns - self.snapshot.settings.longest_grace_ns
        for pod in self.snapshot.pods:
            if pod.placements and pod.leaving_since_ns is not None:
                if pod.leaving_since_ns < stuck_before_ns:
                    self._add_job([pod]).stuck = True
                else:
                    self._book(pod, NOW)
            elif pod.gang:
                gangs[pod.gang.name].append(pod)
            elif pod.may_borrow and self._is_non_preemptible(pod):
                rolling.append(pod)
            elif pod.placements:
                self._add_job([pod])
            elif self.snapshot.pools:
                self._add_group([pod])
            else:
                self.work.aside.append((pod, None))
        for name, members in gangs.items():
            self._add_gang(members, self.snapshot.succeeded.get(name, 0))
        self._add_rolling(rolling)
        return self.work

    def _add_rolling(self, pods: list[PoolPod]) -> None:
        """These get what is left of the guarantee, those that run first. The rest are preemptible for now."""
        wanted_ppm = Counter[PoolAccount]()
        for pod in sorted(
            pods, key=lambda pod: (not pod.placements, pod.started_ns, pod.created_ns, pod.key)
        ):
            account = self.accounts.of(pod.pool)
            if pod.placements:
                size_ppm = self.capacity.reservation(pod.placements).charge.total_ppm
            else:
                wanted_ppm[account] += self.pod_requests.of(pod).cards.most_ppm
                size_ppm = wanted_ppm[account]
            if size_ppm > account.guarantee_left_ppm():
                self.borrowing.add(pod.key)
            if pod.placements:
                self._add_job([pod])
            else:
                self._add_group([pod])

    def _add_gang(self, members: list[PoolPod], succeeded: int) -> None:
        # Bound members first, then those with a place, so that latecomers change nothing for either.
        members.sort(
            key=lambda p: (not p.placements, not (p.promise and p.promise.placements), p.created_ns, p.key)
        )
        waiting = [pod for pod in members if not pod.placements]
        kinds: dict[tuple[PoolAccount, bool], list[PoolPod]] = defaultdict(list)
        for pod in members[: len(members) - len(waiting)]:
            kinds[self.accounts.of(pod.pool), self._is_non_preemptible(pod)].append(pod)
        jobs = [self._add_job(pods) for pods in kinds.values()]

        assert members[0].gang
        size = max(members[0].gang.size, 1)
        # With none running, each full set of finished members was an earlier run under the same name.
        missing = size - (len(members) - len(waiting)) - (succeeded if jobs else succeeded % size)
        group = None
        # Once it runs, its size is settled. An operator that scales it gives later members another.
        terms = {(self.accounts.of(pod.pool), pod.is_preemptible, bool(jobs) or pod.gang) for pod in members}
        if len(terms) > 1:
            self.work.aside += [(pod, WaitReason.GANG_MISMATCH) for pod in waiting]
        elif missing <= 0:
            for pod in waiting:  # members beyond the size join one by one
                self._add_group([pod], jobs)
        else:
            if len(waiting) >= missing:
                group, waiting = self._add_group(waiting[:missing], jobs), waiting[missing:]
            self.work.aside += [(pod, WaitReason.GANG_INCOMPLETE) for pod in waiting]
        for job in jobs:
            job.partial = missing > 0
        if jobs:
            self.work.gangs.append((jobs, group))

    def _add_job(self, pods: list[PoolPod]) -> Job:
        first = pods[0]
        _, claims, charge = self._book(first, BOTH)
        started_ns = first.started_ns
        if others := pods[1:]:
            reservations = [self._book(pod, BOTH) for pod in others]
            claims += [claim for reservation in reservations for claim in reservation.claims]
            charge = total_of([charge, *(reservation.charge for reservation in reservations)])
            started_ns = min(pod.started_ns for pod in pods)
        job = Job(
            pods, self.accounts.of(first.pool), self._is_non_preemptible(first), claims, charge, started_ns
        )
        self.work.jobs.append(job)
        return job

    def _add_group(self, pods: list[PoolPod], joins: Sequence[Job] = ()) -> PendingGroup:
        if len(pods) > 1:
            pods.sort(key=self._ease_of_placing)
        pod_requests, created_ns, least_ppm = [], pods[0].created_ns, 0
        for pod in pods:
            pod_requests.append(pod_request := self.pod_requests.of(pod))
            least_ppm += pod_request.cards.least_ppm
            if pod.created_ns > created_ns:
                created_ns = pod.created_ns
        account, non_preemptible = self.accounts.of(pods[0].pool), self._is_non_preemptible(pods[0])
        self.work.groups.append(
            group := PendingGroup(pods, pod_requests, account, non_preemptible, created_ns, least_ppm, joins)
        )
        return group

    def _ease_of_placing(self, pod: PoolPod) -> tuple[int, int]:
        return -self.pod_requests.of(pod).cards.least_ppm, len(pod.nodes or self.capacity.machines)

    def _book(self, pod: PoolPod, horizon: Horizon) -> Reservation:
        reservation = self.capacity.reservation(pod.placements)
        self.capacity.book(reservation.claims, horizon, +1)
        self.accounts.of(pod.pool).book(reservation.charge, self._is_non_preemptible(pod), horizon, +1)
        return reservation

    def _is_non_preemptible(self, pod: PoolPod) -> bool:
        return not pod.is_preemptible and pod.key not in self.borrowing and bool(self.snapshot.pools)
