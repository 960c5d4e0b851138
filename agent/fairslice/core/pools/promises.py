"""Promises: making them, and honouring those of earlier passes.

A promise is *ready* once its place is free. It *lapses* if its evictions are refused, or its pod does not
bind, for the length of a time-out; the pod then rests, twice as long each time, so that it cannot hog room
or evict without end. It is *withdrawn*, at no cost to the pod, if it no longer makes sense. A unit's
promises stand or fall together.
"""

import functools
from collections import defaultdict
from collections.abc import Iterable, Sequence

from fairslice.core.pools.capacity import BOTH, LATER, Berth, Room
from fairslice.core.pools.fit_finder import Sieve
from fairslice.core.pools.model import Cause, Pod, Promise, Reason, Snapshot, Wait
from fairslice.core.pools.plans import Plan
from fairslice.core.pools.resource_requests import Asks
from fairslice.core.pools.victims import Victims, is_in_the_way
from fairslice.core.pools.work import Job, Unit

_MOST_DOUBLINGS = 10
# These keep a promise well within the size of an annotation. Any one member leads to its whole gang.
_MOST_NAMED, _MOST_REFUSED = 2000, 32


class Promises:
    def __init__(
        self,
        snapshot: Snapshot,
        room: Room,
        asks: Asks,
        at_once: Sieve,
        victims: Victims,
        jobs: Sequence[Job],
    ) -> None:
        self._now_ns, self._settings = snapshot.now_ns, snapshot.settings
        self._room, self._asks, self._at_once, self._victims, self._jobs = room, asks, at_once, victims, jobs
        self._made = 0

    def start(self, unit: Unit) -> bool:
        """Give the unit places that are free now, if its pool can afford them."""
        if self._at_once.has_failed(unit.asks[0]):
            return False
        headroom_ppm = unit.account.headroom_at_once_ppm(unit.firm)
        if unit.least_ppm > headroom_ppm:
            return False
        berths: list[Berth] = []
        for ask in self._asks.within(unit.pods, unit.asks, headroom_ppm):
            if not (berth := self._at_once.find(ask)):
                for berth in berths:
                    unit.book(self._room, berth, BOTH, -1)
                return False
            unit.book(self._room, berth, BOTH, +1)
            berths.append(berth)
        lapses, refused = unit.past.lapses, unit.past.refused
        unit.promises = [
            Promise(berth.placements, self._now_ns, (), True, lapses, refused) for berth in berths
        ]
        unit.wait = None
        return True

    def make(self, plan: Plan) -> None:
        """Promise places that have yet to be left."""
        unit, named = plan.unit, defaultdict[str, list[str]](list)
        for job, (_, taker) in plan.doomed.items():
            named[taker] += [pod.key for pod in job.pods[:_MOST_NAMED]]
        # It may count on the victims of an earlier promise of this pass, so it must be honoured after that.
        since_ns, self._made = self._now_ns + self._made, self._made + 1
        unit.promises = [
            unit.past._replace(placements=berth.placements, since_ns=since_ns, victims=tuple(named[pod.key]))
            for pod, berth in zip(unit.pods, plan.berths, strict=True)
        ]
        unit.wait = Wait(Reason.VICTIMS, unit.account.name)

    def honour(self, units: Sequence[Unit]) -> None:
        """Book the promises that stand, the ready ones first and then by age, and see which are ready now."""
        promised = []
        for unit in units:
            if stored := [pod.promise for pod in unit.pods if pod.promise]:
                unit.past = _past_of(stored)
                # If the leader died while storing a gang's promises, nothing has been done on their strength.
                if len(stored) == len(unit.pods) and all(each.placements for each in stored):
                    promised.append((unit, stored))
        promised.sort(key=lambda pair: (not _is_ready(pair[1]), _since_ns(pair[1]), pair[0].pods[0].key))
        plans = [plan for unit, stored in promised if (plan := self._rebook(unit, stored))]
        for plan in plans:
            if plan.unit.wait:
                self._advance(plan)
        for unit in units:
            if unit.past.lapses and not unit.promises and self._now_ns < self._rests_until_ns(unit):
                unit.wait = Wait(Reason.RESTING, unit.account.name)

    def _rebook(self, unit: Unit, stored: list[Promise]) -> Plan | None:
        plan = Plan(unit, self._room, self._victims)
        berths = [self._berth(pod, promise) for pod, promise in zip(unit.pods, stored, strict=True)]
        if not all(berths):
            return None
        is_ready = _is_ready(stored)
        named, begun = self._named(unit, stored)
        # The smallest first: a pool is open until it is down to its guarantee, so only the last may cross it.
        for job in [] if is_ready else sorted(named, key=lambda job: job.charge):
            if not job.doom and (job in begun or self._victims.may_take(job, unit.account)):
                plan.doom(job, Cause.ROOM, named[job])
        for berth in filter(None, berths):
            plan.add(berth)
        if not plan.fits(LATER):
            plan.undo()
            return None
        plan.spare_the_needless()

        if (is_ready or plan.doomed) and self._now_ns - _since_ns(stored) >= self._timeout_ns(unit):
            refused = (*unit.past.refused, *(job.pods[0].key for job in plan.doomed))[-_MOST_REFUSED:]
            unit.past = Promise((), self._now_ns, lapses=unit.past.lapses + 1, refused=refused)
            plan.undo()
            return None
        if is_ready and not plan.arrive():
            plan.undo()
            return None
        # A gang goes whole: one that has lost members to this promise is finished off, needed or not.
        for job in begun:
            if not job.doom:
                self._victims.doom(job, Cause.ROOM, named[job])
        unit.promises = stored
        unit.wait = None if is_ready else Wait(Reason.VICTIMS, unit.account.name)
        return plan

    def _advance(self, plan: Plan) -> None:
        """Make it ready if its place has been left, or if another has come free meanwhile."""
        unit, stored = plan.unit, plan.unit.promises
        if not plan.doomed and plan.arrive():
            unit.promises = [each._replace(since_ns=self._now_ns, ready=True) for each in stored]
            unit.wait = None
            return
        if any(job.partial for job in plan.doomed):
            return
        plan.undo()
        others_need_its_victims = any(map(is_in_the_way, plan.doomed))
        if not others_need_its_victims and self.start(unit):
            unit.promises = [
                new._replace(victims=old.victims) for new, old in zip(unit.promises, stored, strict=True)
            ]
        else:
            plan.redo()

    def _berth(self, pod: Pod, promise: Promise) -> Berth | None:
        """The promised place, if it is still there and the pod may still use it."""
        machine = self._room.by_name.get(promise.placements[0].node)
        ask = self._asks.of(pod)
        if not machine or not ask.nodes[machine.host.node] or len(promise.placements) != len(pod.parts):
            return None
        gpus = [
            [machine.gpus[uuid] for uuid in each.gpus if uuid in machine.gpus] for each in promise.placements
        ]
        if any(len(found) != part.gpus for found, part in zip(gpus, pod.parts, strict=True)):
            return None
        return self._asks.berth(ask, machine, gpus)

    def _named(self, unit: Unit, stored: list[Promise]) -> tuple[dict[Job, str], list[Job]]:
        """The victims that have not begun to leave, each with its taker; and those that are half gone."""
        keys = {key: pod.key for pod, each in zip(unit.pods, stored, strict=True) for key in each.victims}
        if not (keys and unit.firm):
            return {}, []
        named = {self._job_of[key]: taker for key, taker in keys.items() if key in self._job_of}
        some_went = any(key not in self._job_of for key in keys)
        return named, [job for job in named if job.partial and some_went]

    @functools.cached_property
    def _job_of(self) -> dict[str, Job]:
        return {pod.key: job for job in self._jobs if not (job.firm or job.stuck) for pod in job.pods}

    def _timeout_ns(self, unit: Unit) -> int:
        return self._settings.gang_timeout_ns if unit.pods[0].gang else self._settings.promise_timeout_ns

    def _rests_until_ns(self, unit: Unit) -> int:
        return unit.past.since_ns + (
            self._timeout_ns(unit) // 2 << min(unit.past.lapses - 1, _MOST_DOUBLINGS)
        )


def _past_of(stored: Sequence[Promise]) -> Promise:
    latest = max(stored, key=lambda each: each.lapses)
    lapsed_ns = max((each.since_ns for each in stored if not each.placements), default=0)
    return Promise((), lapsed_ns, lapses=latest.lapses, refused=latest.refused)


def _is_ready(stored: Iterable[Promise]) -> bool:
    return all(each.ready for each in stored)


def _since_ns(stored: Iterable[Promise]) -> int:
    return min(each.since_ns for each in stored)
