"""Goes through the queues: starts what fits, makes room for what a guarantee covers, and says why the rest
wait."""

import functools
import math
from collections import Counter
from collections.abc import Callable, Hashable, Iterator

from fairslice.core.pools import fairness
from fairslice.core.pools.accounts import Limit, PoolAccount
from fairslice.core.pools.after_eviction import JobTable
from fairslice.core.pools.draining import Drains
from fairslice.core.pools.gathering import Gathering
from fairslice.core.pools.model import Decisions, Snapshot, Wait, WaitReason
from fairslice.core.pools.preemption import Preemptor
from fairslice.core.pools.promises import Promises
from fairslice.core.pools.resource_requests import ResourceRequest
from fairslice.core.pools.victims import Victims
from fairslice.core.pools.work import PendingGroup, PoolQueue

# A pass stops preempting once it has made room for this many pods, and the next goes on. No gang is split.
MOST_PREEMPTING_PODS = 200
# The scheduler tries each unschedulable pod again and again. So of those that wait only for room, just the
# first in each pool's queue are let through the gate for an autoscaler to see.
SHOWN_UNSCHEDULABLE = 100
# So many groups of a queue, and so many kinds of group, are tried in their pool's turn whatever their hopes.
ALWAYS_TRIED = 12

_wait_of = functools.partial(tuple.__new__, Wait)  # it takes half the time of `Wait(...)`


class QueueServer:
    def __init__(
        self,
        snapshot: Snapshot,
        gathering: Gathering,
        victims: Victims,
        promises: Promises,
        drains: Drains,
        jobs: JobTable,
        decisions: Decisions,
    ) -> None:
        self._snapshot, self._gathering, self._decisions = snapshot, gathering, decisions
        self._victims, self._promises, self._drains = victims, promises, drains
        self._jobs = jobs
        self._hopeless: set[ResourceRequest] = set()  # no eviction would make room for them
        self._lengths = Counter[PoolAccount]()
        self._shown = Counter[PoolAccount]()
        self._preemptors: dict[PoolAccount | None, Preemptor] = {}
        self._starting_pods = self._preempting_pods = self._evicting_pods = 0

    def serve(self, non_preemptible: bool, give_way: Callable[[], object]) -> None:
        """Pools take turns by dominant share. Work that cannot start does not stop the work behind it."""
        gathering = self._gathering
        queues = [each for each in gathering.work.queues.values() if each.non_preemptible == non_preemptible]
        self._preemptors = {}
        self._evicting_pods = sum(
            each.evicting_pods for each in queues if each.account.left_to_reclaim_ppm(non_preemptible) > 0
        )
        for group in fairness.turns(
            gathering.accounts.root, {each.account: self._hopeful(each) for each in queues}
        ):
            give_way()
            gathering.handled[group] = None
            if self._is_done:
                self._lengths[group.account] += 1
                group.wait = Wait(WaitReason.BEHIND, group.account.name, self._lengths[group.account])
            elif group.joins_a_victim:
                continue
            elif self._promises.start(group):
                self._starting_pods += len(group.pods)
            elif not (group.may_evict and self._preempt(group)):
                self._make_wait(group)

    @property
    def _is_done(self) -> bool:
        return self._starting_pods >= self._snapshot.settings.most_starting_pods

    def _hopeful(self, queue: PoolQueue) -> Iterator[PendingGroup]:
        """Yields the groups that are worth a turn, and tells the others why they wait."""
        tried: dict[Hashable, Wait] = {}  # the kinds that have had to wait
        skipped, count = list[PendingGroup](), 0
        unfit, hopeless = self._gathering.at_once.failed(), self._hopeless
        is_choosy, startable_ppm, reclaimable_ppm = False, 0.0, 0.0
        for group in queue.groups:
            if (kind := group.kind) is None:
                if group.promises or group.wait:
                    continue
            elif count >= ALWAYS_TRIED and (
                (
                    is_choosy
                    and (group.least_ppm > startable_ppm or group.first_request in unfit)
                    and (
                        not group.evicts
                        or group.least_ppm > reclaimable_ppm
                        or group.first_request in hopeless
                    )
                )
                or kind in tried
            ):
                skipped.append(group)
                continue
            self._make_all_wait(queue, skipped, tried)
            skipped.clear()
            yield group
            if group.wait and not group.promises:
                count, tried[kind] = count + 1, group.wait
            unfit, is_choosy = self._gathering.at_once.failed(), len(tried) >= ALWAYS_TRIED
            startable_ppm = reclaimable_ppm = -1
            if not self._is_done:
                startable_ppm = queue.account.headroom_at_once_ppm(queue.non_preemptible)
                if self._preempting_pods < MOST_PREEMPTING_PODS:
                    reclaimable_ppm = queue.account.left_to_reclaim_ppm(queue.non_preemptible)
        self._make_all_wait(queue, skipped, tried)

    def _make_wait(self, group: PendingGroup) -> None:
        account, rules, pod_requests = group.account, self._gathering.model_rules, group.pod_requests
        limits = account.limits(group.non_preemptible)
        limit = next((each for each in limits if group.least_ppm > each.left_ppm), None)
        if rules and (not limit or limit.reason is WaitReason.BEHIND):
            by_card = rules.limits(account, group.non_preemptible)
            limit = rules.obstacle(pod_requests, by_card) or limit
            pod_requests = [rules.within(each, by_card) for each in pod_requests]
        self._lengths[account] += 1
        if limit:
            group.wait = Wait(limit.reason, limit.pool, self._lengths[account], limit.model)
        else:
            is_covered = group.least_ppm <= account.left_to_reclaim_ppm(group.non_preemptible)
            group.wait = Wait(
                WaitReason.ROOM, account.name, self._lengths[account], "", is_covered and not group.evicts
            )
            self._show(group)
        # Only as much waits for room as the pool could start, or an autoscaler would add nodes in vain.
        if not self._drains.keep_for(group, pod_requests, group.wait.reason) and not limit:
            for each in account.path:
                each.queued.add(group.least_ppm, group.non_preemptible)

    def _make_all_wait(
        self, queue: PoolQueue, groups: list[PendingGroup], tried: dict[Hashable, Wait]
    ) -> None:
        """As `_make_wait`, for groups that follow each other in a queue, and quickly: there may be
        100,000."""
        if not groups:
            return
        account, waits, place = queue.account, self._decisions.waits, self._lengths[queue.account]
        limits = (
            account.limits(queue.non_preemptible)
            + [Limit(-1, WaitReason.BEHIND, account.name)] * self._is_done
        )
        firm = [each for each in limits if each.reason is not WaitReason.BEHIND]
        behind = min((each for each in limits if each not in firm), key=lambda each: each.left_ppm)
        firm_ppm, queued_ppm = min((each.left_ppm for each in firm), default=math.inf), 0
        covered_ppm, has_models = account.left_to_reclaim_ppm(queue.non_preemptible), bool(account.models)
        room, name, is_shown = WaitReason.ROOM, account.name, True
        for group in groups:
            place, size_ppm = place + 1, group.least_ppm
            if size_ppm > firm_ppm:
                for limit in firm:
                    if size_ppm > limit.left_ppm:
                        break
                wait = _wait_of((limit.reason, limit.pool, place, "", False))
            elif has_models and group.kind in tried and tried[group.kind].model:
                wait = tried[group.kind]._replace(place=place)
            elif queued_ppm + size_ppm > behind.left_ppm:
                wait = _wait_of((behind.reason, behind.pool, place, "", False))
            else:
                wait = _wait_of((room, name, place, "", size_ppm <= covered_ppm and not group.evicts))
                queued_ppm += size_ppm
                if is_shown:
                    is_shown = self._show(group)
            for key in group.keys:
                waits[key] = wait
        for group in groups if self._snapshot.budgets and covered_ppm > 0 else ():
            if group.evicts and group.least_ppm <= covered_ppm:
                self._note_owed(group)
        self._lengths[account] = place
        for each in account.path:
            each.queued.add(queued_ppm, queue.non_preemptible)

    def _note_owed(self, group: PendingGroup) -> None:
        if (snapshot := self._snapshot).budgets:
            key = group.keys[0]
            self._decisions.owed_since_ns[key] = snapshot.owed_since_ns.get(key, snapshot.now_ns)

    def _show(self, group: PendingGroup) -> bool:
        if is_shown := self._shown[group.account] < SHOWN_UNSCHEDULABLE:
            self._shown[group.account] += 1
            self._decisions.first_for_room.append(group.keys[0])
        return is_shown

    def _preempt(self, group: PendingGroup) -> bool:
        decisions, victims = self._decisions, self._victims
        known, rules = self._gathering.pod_requests, self._gathering.model_rules
        left_ppm = group.account.left_to_reclaim_ppm(group.non_preemptible)
        if self._preempting_pods >= MOST_PREEMPTING_PODS or group.least_ppm > left_ppm:
            return False
        if hopeless := [
            each for each in group.pod_requests if not self._jobs.without_preemptible.total(each)
        ]:
            self._hopeless.update(hopeless)
            return False
        pods = [pod if pod.evicts_on is None else pod._replace(nodes=pod.evicts_on) for pod in group.pods]
        pod_requests = known.within(pods, list(map(known.of, pods)), left_ppm)
        if rules and rules.obstacle(
            pod_requests, rules.limits(group.account, group.non_preemptible, evicting=True)
        ):
            return False
        plan = self._preemptor(None).plan(group, pod_requests, group.past.refused)
        if not plan:
            self._note_owed(group)
        if not plan and victims.is_overdue(group):
            with victims.despite_budgets(group):
                plan = self._preemptor(group.account).plan(group, pod_requests, group.past.refused)
        if plan:
            self._promises.make(plan)
            self._preempting_pods += len(group.pods)
        else:
            decisions.would_evict.update(pod.key for pod in group.pods)
        return bool(plan)

    def _preemptor(self, overdue: PoolAccount | None) -> Preemptor:
        """Each remembers which jobs it may take, and those differ for a pool whose work is overdue."""
        if overdue not in self._preemptors:
            gathering, pods = self._gathering, min(self._evicting_pods, MOST_PREEMPTING_PODS)
            self._preemptors[overdue] = Preemptor(gathering, self._victims, pods)
        return self._preemptors[overdue]
