"""Promises: making them, and honouring those of earlier passes.

A promise is *ready* once its place is free. It *lapses* if its evictions are refused, or its pod does not
bind, for the length of a time-out; the pod then rests, twice as long each time, so that it cannot hog room
or evict without end. It is *withdrawn*, at no cost to the pod, if it no longer makes sense. A group's
promises stand or fall together.
"""

import functools
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence

from fairslice.core.pools.capacity import BOTH, LATER, Reservation
from fairslice.core.pools.gathering import Gathering
from fairslice.core.pools.model import EvictionCause, PoolPod, Promise, Snapshot, Wait, WaitReason
from fairslice.core.pools.plans import PreemptionPlan
from fairslice.core.pools.victims import Victims, is_in_the_way
from fairslice.core.pools.work import Job, PendingGroup

_MOST_DOUBLINGS = 10
# These keep a promise well within the size of an annotation. Any one member leads to its whole gang.
_MOST_NAMED, _MOST_REFUSED = 2000, 32


class Promises:
    def __init__(self, snapshot: Snapshot, gathering: Gathering, victims: Victims) -> None:
        self._now_ns, self._settings = snapshot.now_ns, snapshot.settings
        self._capacity, self._pod_requests = gathering.capacity, gathering.pod_requests
        self._at_once, self._model_rules = gathering.at_once, gathering.model_rules
        self._victims, self._jobs = victims, gathering.work.jobs
        self._made = 0

    def start(self, group: PendingGroup) -> bool:
        """Give the group places that are free now, if its pool can afford them."""
        if group.first_request in self._at_once.failed():
            return False
        headroom_ppm = group.account.headroom_at_once_ppm(group.non_preemptible)
        if group.least_ppm > headroom_ppm:
            return False
        reservations: list[Reservation] = []
        for pod_request in self._pod_requests.within(group.pods, group.pod_requests, headroom_ppm):
            if rules := self._model_rules:
                pod_request = rules.within(pod_request, rules.limits(group.account, group.non_preemptible))
            if not (reservation := self._at_once.find(pod_request)):
                for reservation in reservations:
                    group.book(self._capacity, reservation, BOTH, -1)
                return False
            group.book(self._capacity, reservation, BOTH, +1)
            reservations.append(reservation)
        lapses, refused = group.past.lapses, group.past.refused
        group.promises = [
            Promise(reservation.placements, self._now_ns, (), True, lapses, refused)
            for reservation in reservations
        ]
        group.wait = None
        return True

    def make(self, plan: PreemptionPlan) -> None:
        """Promise places that have yet to be left."""
        group, named = plan.group, defaultdict[str, list[str]](list)
        for job, (_, taker) in plan.doomed.items():
            named[taker] += [pod.key for pod in job.pods[:_MOST_NAMED]]
        # It may count on the victims of an earlier promise of this pass, so it must be honoured after that.
        since_ns, self._made = self._now_ns + self._made, self._made + 1
        group.promises = [
            group.past._replace(
                placements=reservation.placements, since_ns=since_ns, victims=tuple(named[pod.key])
            )
            for pod, reservation in zip(group.pods, plan.reservations, strict=True)
        ]
        group.wait = Wait(WaitReason.VICTIMS, group.account.name)

    def honour(self, groups: Collection[PendingGroup]) -> None:
        """Book the promises that stand, the ready ones first and then by age, and see which are ready now."""
        promised = []
        for group in groups:
            if stored := [pod.promise for pod in group.pods if pod.promise]:
                group.past = _past_of(stored)
                # If the leader died while storing a gang's promises, nothing has been done on their strength.
                if len(stored) == len(group.pods) and all(each.placements for each in stored):
                    promised.append((group, stored))
        promised.sort(key=lambda pair: (not _is_ready(pair[1]), _since_ns(pair[1]), pair[0].pods[0].key))
        plans = [plan for group, stored in promised if (plan := self._rebook(group, stored))]
        for plan in plans:
            if plan.group.wait:
                self._advance(plan)
        for group in groups:
            if group.past.lapses and not group.promises and self._now_ns < self._rests_until_ns(group):
                group.wait = Wait(WaitReason.RESTING, group.account.name)

    def _rebook(self, group: PendingGroup, stored: list[Promise]) -> PreemptionPlan | None:
        plan = PreemptionPlan(group, self._capacity, self._victims)
        reservations = [
            self._reservation(pod, promise) for pod, promise in zip(group.pods, stored, strict=True)
        ]
        if not all(reservations):
            return None
        is_ready = _is_ready(stored)
        named, begun = self._named(group, stored)
        # The smallest first: a pool is open until it is down to its guarantee, so only the last may cross it.
        with self._victims.despite_budgets(group):
            for job in [] if is_ready else sorted(named, key=lambda job: job.charge):
                if not job.doom and (job in begun or self._victims.may_take(job, group.account)):
                    plan.doom(job, EvictionCause.ROOM, named[job])
        for reservation in filter(None, reservations):
            plan.add(reservation)
        if not plan.fits(LATER):
            plan.undo()
            return None
        plan.spare_the_needless()

        if (is_ready or plan.doomed) and self._now_ns - _since_ns(stored) >= self._timeout_ns(group):
            refused = (*group.past.refused, *(job.pods[0].key for job in plan.doomed))[-_MOST_REFUSED:]
            group.past = Promise((), self._now_ns, lapses=group.past.lapses + 1, refused=refused)
            plan.undo()
            return None
        if is_ready and not plan.arrive():
            plan.undo()
            return None
        # A gang goes whole: one that has lost members to this promise is finished off, needed or not.
        for job in begun:
            if not job.doom:
                self._victims.doom(job, EvictionCause.ROOM, named[job])
        group.promises = stored
        group.wait = None if is_ready else Wait(WaitReason.VICTIMS, group.account.name)
        return plan

    def _advance(self, plan: PreemptionPlan) -> None:
        """Make it ready if its place has been left, or if another has come free meanwhile."""
        group, stored = plan.group, plan.group.promises
        if not plan.doomed and plan.arrive():
            group.promises = [each._replace(since_ns=self._now_ns, ready=True) for each in stored]
            group.wait = None
            return
        if any(job.partial for job in plan.doomed):
            return
        plan.undo()
        others_need_its_victims = any(map(is_in_the_way, plan.doomed))
        if not others_need_its_victims and self.start(group):
            group.promises = [
                new._replace(victims=old.victims) for new, old in zip(group.promises, stored, strict=True)
            ]
        else:
            plan.redo()

    def _reservation(self, pod: PoolPod, promise: Promise) -> Reservation | None:
        """The promised place, if it is still there and the pod may still use it."""
        machine = self._capacity.by_name.get(promise.placements[0].node)
        pod_request = self._pod_requests.of(pod)
        if (
            not machine
            or not pod_request.nodes[machine.host.node]
            or len(promise.placements) != len(pod.parts)
        ):
            return None
        gpus = [
            [machine.gpus[uuid] for uuid in each.gpus if uuid in machine.gpus] for each in promise.placements
        ]
        if any(len(found) != part.gpus for found, part in zip(gpus, pod.parts, strict=True)):
            return None
        return self._pod_requests.reservation(pod_request, machine, gpus)

    def _named(self, group: PendingGroup, stored: list[Promise]) -> tuple[dict[Job, str], list[Job]]:
        """The victims that have not begun to leave, each with its taker; and those that are half gone."""
        keys = {key: pod.key for pod, each in zip(group.pods, stored, strict=True) for key in each.victims}
        if not (keys and group.may_evict):
            return {}, []
        named = {self._job_of[key]: taker for key, taker in keys.items() if key in self._job_of}
        some_went = any(key not in self._job_of for key in keys)
        return named, [job for job in named if job.partial and some_went]

    @functools.cached_property
    def _job_of(self) -> dict[str, Job]:
        return {
            pod.key: job for job in self._jobs if not (job.non_preemptible or job.stuck) for pod in job.pods
        }

    def _timeout_ns(self, group: PendingGroup) -> int:
        return self._settings.gang_timeout_ns if group.pods[0].gang else self._settings.promise_timeout_ns

    def _rests_until_ns(self, group: PendingGroup) -> int:
        return group.past.since_ns + (
            self._timeout_ns(group) // 2 << min(group.past.lapses - 1, _MOST_DOUBLINGS)
        )


def _past_of(stored: Sequence[Promise]) -> Promise:
    latest = max(stored, key=lambda each: each.lapses)
    lapsed_ns = max((each.since_ns for each in stored if not each.placements), default=0)
    return Promise((), lapsed_ns, lapses=latest.lapses, refused=latest.refused)


def _is_ready(stored: Iterable[Promise]) -> bool:
    return all(each.ready for each in stored)


def _since_ns(stored: Iterable[Promise]) -> int:
    return min(each.since_ns for each in stored)
