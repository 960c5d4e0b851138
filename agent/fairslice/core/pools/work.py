"""Pods, gathered into what is decided as one: jobs that run, and groups that wait."""

import bisect
import operator
import struct
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import TypeVar

from fairslice.core.pools.accounts import PoolAccount
from fairslice.core.pools.capacity import Charge, Claim, FreeCapacity, Horizon, Reservation
from fairslice.core.pools.model import EvictionCause, PoolPod, Promise, Wait, WaitReason
from fairslice.core.pools.resource_requests import ResourceRequest

T = TypeVar("T")

NO_PAST = Promise((), 0)
PACKED_CLAIM = struct.Struct("qqq")  # the cell, the memory and the compute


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
    pod_charges: Sequence[Charge]
    stuck: bool = False  # it was told to leave long ago
    partial: bool = False  # its gang lacks members
    doom: tuple[EvictionCause, str] | None = None  # why, and for which pod, it is to be evicted
    is_idle: bool = False  # by its pool's rule
    packed_claims: bytes = field(init=False)

    def __post_init__(self) -> None:
        self.packed_claims = b"".join(
            [PACKED_CLAIM.pack(each.cell, *amounts) for each, *amounts in self.claims]
        )

    @property
    def idle_ns(self) -> int:
        return min((pod.idle_ns for pod in self.pods if pod.parts[0].gpus), default=0)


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

    evicts: bool = field(init=False)  # if its guarantee has room for it
    keys: tuple[str, ...] = field(init=False)  # these two spare a long queue's loops some steps
    first_request: ResourceRequest = field(init=False)
    order: tuple[bool, int, int, int, str, str] = field(init=False)  # in its queue
    # Groups of one queue and one kind fare alike. None: it has a past, or joins a gang.
    kind: Hashable = field(init=False)

    # What a pass makes of it: a promise for each pod or for none, and why it is not ready.
    past: Promise = NO_PAST  # what its members remember of promises that lapsed
    promises: Sequence[Promise] = ()
    wait: Wait | None = None

    def __post_init__(self) -> None:
        first, evicts = self.pods[0], {pod.evicts for pod in self.pods}
        self.keys, self.first_request = tuple([pod.key for pod in self.pods]), self.pod_requests[0]
        self.evicts = False not in evicts and (self.non_preemptible or True in evicts)
        # What makes a gang whole is first, then by priority and age. A shorter name goes first, so that
        # worker-9 is before worker-10.
        completes_a_gang = bool(self.joins) and self.joins[0].partial
        self.order = (
            not completes_a_gang,
            -first.priority,
            self.created_ns,
            len(first.name),
            first.name,
            first.key,
        )
        is_plain = not (self.joins or any(pod.promise for pod in self.pods))
        self.kind = (self.evicts, first.evicts_on, *self.pod_requests) if is_plain else None

    @property
    def may_evict(self) -> bool:
        """Ask before it is booked."""
        return self.evicts and (
            self.non_preemptible or self.least_ppm <= self.account.left_to_reclaim_ppm(False)
        )

    @property
    def joins_a_victim(self) -> bool:
        return any(job.doom for job in self.joins)

    def book(self, capacity: FreeCapacity, reservation: Reservation, horizon: Horizon, sign: int) -> None:
        capacity.book(reservation.claims, horizon, sign)
        self.account.book(reservation.charge, self.non_preemptible, horizon, sign)


_ORDER = operator.attrgetter("order")


@dataclass(eq=False)
class PoolQueue:
    """One pool's preemptible groups, or its others, in order."""

    account: PoolAccount
    non_preemptible: bool
    groups: list[PendingGroup] = field(default_factory=list)
    least_ppm: int = 0
    pods: int = 0
    evicting_pods: int = 0

    def add(self, group: PendingGroup, sign: int) -> None:
        """With sign -1, removes it."""
        if sign > 0:
            bisect.insort(self.groups, group, key=_ORDER)
        else:
            del self.groups[bisect.bisect_left(self.groups, group.order, key=_ORDER)]
        self.least_ppm += sign * group.least_ppm
        self.pods += sign * len(group.pods)
        self.evicting_pods += sign * len(group.pods) * group.evicts


@dataclass(eq=False, slots=True)
class Unit:
    """What became of one pod, or of one gang."""

    jobs: Sequence[Job] = ()
    groups: Sequence[PendingGroup] = ()
    # Waiting pods that are in no group, and why. None: nothing holds it back.
    aside: Sequence[tuple[PoolPod, WaitReason | None]] = ()
    is_gang: bool = False
    completion: PendingGroup | None = None  # the group that would make the gang whole


class Work:
    """Its dictionaries with no values are sets that keep their order."""

    def __init__(self) -> None:
        self.jobs: dict[Job, None] = {}
        self.queues: dict[tuple[PoolAccount, bool], PoolQueue] = {}
        self.special: dict[PendingGroup, None] = {}  # the groups that are of no kind
        self.gangs: dict[Unit, None] = {}  # that have bound members
        self.with_aside: dict[Unit, None] = {}

    def add(self, unit: Unit, sign: int) -> None:
        """With sign -1, removes it."""
        for job in unit.jobs:
            _put(self.jobs, job, sign)
        for group in unit.groups:
            if (key := (group.account, group.non_preemptible)) not in self.queues:
                self.queues[key] = PoolQueue(*key)
            self.queues[key].add(group, sign)
            if group.kind is None:
                _put(self.special, group, sign)
        if unit.is_gang and unit.jobs:
            _put(self.gangs, unit, sign)
        if unit.aside:
            _put(self.with_aside, unit, sign)


def _put(members: dict[T, None], member: T, sign: int) -> None:
    if sign > 0:
        members[member] = None
    else:
        del members[member]
