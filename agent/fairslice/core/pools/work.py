"""Pods, gathered into what is decided as one: jobs that run, and units that wait."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

from fairslice.core.pools.accounts import Account, Accounts
from fairslice.core.pools.capacity import BOTH, NOW, Berth, Charge, Claim, Room, Tense, total_of
from fairslice.core.pools.model import FIRM_PRIORITY, Cause, Pod, Promise, Reason, Snapshot, Wait
from fairslice.core.pools.resource_requests import Ask, Asks

_NO_PAST = Promise((), 0)


@dataclass(eq=False, slots=True)
class Job:
    """A bound pod, or a gang's bound members: what is preempted whole.

    A tenant can relabel running pods, so members of another pool, or firm ones, make a job of their own.
    Joining a gang then shields nobody.
    """

    pods: list[Pod]
    account: Account
    firm: bool
    claims: list[Claim]
    charge: Charge
    started_ns: int  # of its oldest member, or a fresh member would renew the minimum run time
    stuck: bool = False  # it was told to leave long ago
    partial: bool = False  # its gang lacks members
    doom: tuple[Cause, str] | None = None  # why, and for which pod, it is to be evicted


@dataclass(eq=False, slots=True)
class Unit:
    """A waiting pod, or the members that a gang lacks: what starts together."""

    pods: list[Pod]
    asks: list[Ask]
    account: Account
    firm: bool
    created_ns: int  # of its last member
    least_ppm: int
    joins: Sequence[Job] = ()  # what already runs of its gang
    past: Promise = _NO_PAST  # what its members remember of promises that lapsed

    # What the pass makes of it: a promise for each pod or for none, and why it is not ready.
    promises: Sequence[Promise] = ()
    wait: Wait | None = None

    def book(self, room: Room, berth: Berth, tense: Tense, sign: int) -> None:
        room.book(berth.claims, tense, sign)
        self.account.book(berth.charge, self.firm, tense, sign)


@dataclass
class Work:
    jobs: list[Job] = field(default_factory=list)
    units: list[Unit] = field(default_factory=list)
    # Each gang that has bound members: those, and the unit that would make it whole.
    gangs: list[tuple[list[Job], Unit | None]] = field(default_factory=list)
    # Waiting pods that are in no unit, and why. None: nothing holds it back.
    aside: list[tuple[Pod, Reason | None]] = field(default_factory=list)


def gather(snapshot: Snapshot, room: Room, accounts: Accounts, asks: Asks) -> Work:
    """Book every bound pod, and sort the rest into units."""
    return _Gatherer(snapshot, room, accounts, asks).gather()


@dataclass
class _Gatherer:
    snapshot: Snapshot
    room: Room
    accounts: Accounts
    asks: Asks
    work: Work = field(default_factory=Work)

    def gather(self) -> Work:
        gangs: dict[str, list[Pod]] = defaultdict(list)
        stuck_before_ns = self.snapshot.now_ns - self.snapshot.settings.longest_grace_ns
        for pod in self.snapshot.pods:
            if pod.placements and pod.leaving_since_ns is not None:
                if pod.leaving_since_ns < stuck_before_ns:
                    self._add_job([pod]).stuck = True
                else:
                    self._book(pod, NOW)
            elif pod.gang:
                gangs[pod.gang.name].append(pod)
            elif pod.placements:
                self._add_job([pod])
            elif self.snapshot.pools:
                self._add_unit([pod])
            else:
                self.work.aside.append((pod, None))
        for name, members in gangs.items():
            self._add_gang(members, self.snapshot.succeeded.get(name, 0))
        return self.work

    def _add_gang(self, members: list[Pod], succeeded: int) -> None:
        # Bound members first, then those with a place, so that latecomers change nothing for either.
        members.sort(
            key=lambda p: (not p.placements, not (p.promise and p.promise.placements), p.created_ns, p.key)
        )
        waiting = [pod for pod in members if not pod.placements]
        kinds: dict[tuple[Account, bool], list[Pod]] = defaultdict(list)
        for pod in members[: len(members) - len(waiting)]:
            kinds[self.accounts.of(pod.pool), self._is_firm(pod)].append(pod)
        jobs = [self._add_job(pods) for pods in kinds.values()]

        assert members[0].gang
        size = max(members[0].gang.size, 1)
        # With none running, each full set of finished members was an earlier run under the same name.
        missing = size - (len(members) - len(waiting)) - (succeeded if jobs else succeeded % size)
        unit = None
        if len({(self.accounts.of(pod.pool), pod.priority, pod.gang) for pod in members}) > 1:
            self.work.aside += [(pod, Reason.GANG_MISMATCH) for pod in waiting]
        elif missing <= 0:
            for pod in waiting:  # members beyond the size join one by one
                self._add_unit([pod], jobs)
        else:
            if len(waiting) >= missing:
                unit, waiting = self._add_unit(waiting[:missing], jobs), waiting[missing:]
            self.work.aside += [(pod, Reason.GANG_INCOMPLETE) for pod in waiting]
        for job in jobs:
            job.partial = missing > 0
        if jobs:
            self.work.gangs.append((jobs, unit))

    def _add_job(self, pods: list[Pod]) -> Job:
        first = pods[0]
        _, claims, charge = self._book(first, BOTH)
        started_ns = first.started_ns
        if others := pods[1:]:
            berths = [self._book(pod, BOTH) for pod in others]
            claims += [claim for berth in berths for claim in berth.claims]
            charge = total_of([charge, *(berth.charge for berth in berths)])
            started_ns = min(pod.started_ns for pod in pods)
        job = Job(pods, self.accounts.of(first.pool), self._is_firm(first), claims, charge, started_ns)
        self.work.jobs.append(job)
        return job

    def _add_unit(self, pods: list[Pod], joins: Sequence[Job] = ()) -> Unit:
        if len(pods) > 1:
            pods.sort(key=self._ease_of_placing)
        asks, created_ns, least_ppm = [], pods[0].created_ns, 0
        for pod in pods:
            asks.append(ask := self.asks.of(pod))
            least_ppm += ask.cards.least_ppm
            if pod.created_ns > created_ns:
                created_ns = pod.created_ns
        account, firm = self.accounts.of(pods[0].pool), self._is_firm(pods[0])
        self.work.units.append(unit := Unit(pods, asks, account, firm, created_ns, least_ppm, joins))
        return unit

    def _ease_of_placing(self, pod: Pod) -> tuple[int, int]:
        return -self.asks.of(pod).cards.least_ppm, len(pod.nodes or self.room.machines)

    def _book(self, pod: Pod, tense: Tense) -> Berth:
        berth = self.room.berth(pod.placements)
        self.room.book(berth.claims, tense, +1)
        self.accounts.of(pod.pool).book(berth.charge, self._is_firm(pod), tense, +1)
        return berth

    def _is_firm(self, pod: Pod) -> bool:
        return pod.priority >= FIRM_PRIORITY and bool(self.snapshot.pools)
