"""Keeping room, and a pool's headroom, for large work that small pods would overtake for ever.

Work that has waited beyond the patience has the places that are nearest to free left to drain for it.
That idles GPUs, so it is done only where it can succeed: a job that has already run about as long as the
work has waited is taken to be *lasting*, and is not waited for. As the wait grows, every job that ends at all
stops being lasting, so nothing starves; and no room is kept for long beside a server that never ends.

Nothing is stored. A place that drains only gets nearer to free, so each pass chooses it again, or a better.
"""

import functools
import heapq
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from fairslice.core.placement.model import Ints, Placement
from fairslice.core.pools.accounts import PoolAccount, PoolAccounts, Tally
from fairslice.core.pools.after_eviction import FreeTable, JobTable
from fairslice.core.pools.capacity import NOW, FreeCapacity, FreeResources, NodeCapacity, Reservation
from fairslice.core.pools.fairness import held_at_level, level
from fairslice.core.pools.fit_finder import place_containers
from fairslice.core.pools.model import Snapshot, WaitReason
from fairslice.core.pools.resource_requests import ResourceRequest, ResourceRequests
from fairslice.core.pools.work import PendingGroup

# These bound the time of a pass, and the room that can be idle.
_MOST_GROUPS_WITH_ROOM = 8
_MOST_KINDS_TRIED_IN_A_QUEUE = 8


@dataclass
class _Drained:
    """The cluster with only its lasting jobs."""

    free_table: FreeTable
    held: dict[PoolAccount, Tally]


class Drains:
    def __init__(
        self,
        snapshot: Snapshot,
        capacity: FreeCapacity,
        accounts: PoolAccounts,
        pod_requests: ResourceRequests,
        jobs: JobTable,
    ) -> None:
        self._now_ns, self._patience_ns = snapshot.now_ns, max(snapshot.settings.patience_ns, 1)
        self._capacity, self._root, self._pod_requests, self._jobs = (
            capacity,
            accounts.root,
            pod_requests,
            jobs,
        )
        self._tried: dict[tuple[PoolAccount, bool], set[tuple[ResourceRequest, ...]]] = defaultdict(set)
        self._served: set[tuple[PoolAccount, bool]] = set()
        self._drained: dict[int, _Drained] = {}
        self._searches = 0
        self._kept: dict[FreeResources, tuple[int, int]] = {}
        self.placements: list[Placement] = []

    def keep_for(
        self, group: PendingGroup, pod_requests: Sequence[ResourceRequest], reason: WaitReason
    ) -> bool:
        """Serve the first group of each queue that has waited long enough, and that draining would help.

        `pod_requests` are the group's, kept to the cards that its pool can afford.
        """
        queue, patiences = (
            (group.account, group.non_preemptible),
            (self._now_ns - group.created_ns) // self._patience_ns,
        )
        tried = self._tried[queue]
        if patiences < 1 or queue in self._served or len(tried) >= _MOST_KINDS_TRIED_IN_A_QUEUE:
            return False
        if (kind := tuple(pod_requests)) in tried:
            return False
        tried.add(kind)
        # Rounded down to a power of two, so that a few views of the cluster serve all groups.
        drained = self._without_jobs_younger_than(self._patience_ns << patiences.bit_length() - 1)
        if not (_is_within_limits(group, drained) and _may_fit(pod_requests, drained)):
            return False
        if not group.non_preemptible and not self._would_get_its_turn(group, drained):
            return False
        if reason is WaitReason.ROOM and self._searches < _MOST_GROUPS_WITH_ROOM:
            self._searches += 1
            if not self._keep_room(pod_requests, drained):
                return False
        for account in group.account.path:
            account.kept.add(group.least_ppm, group.non_preemptible)
        self._served.add(queue)
        return True

    def _would_get_its_turn(self, group: PendingGroup, drained: _Drained) -> bool:
        """Pools with less than its own go first, and take what drains. They must leave enough."""
        taken_ppm: float = drained.held[group.account].total_ppm + group.least_ppm
        for own, parent in zip(group.account.path, (*group.account.path[1:], self._root), strict=True):
            at = level(own, drained.held[own].total_ppm)
            rivals = (each for each in parent.children if each is not own)
            taken_ppm += sum(min(each.demand_ppm, held_at_level(each, at)) for each in rivals)
        return taken_ppm <= self._capacity.capacity_ppm + 1

    def _keep_room(self, pod_requests: Sequence[ResourceRequest], drained: _Drained) -> bool:
        kept_before, reservations = dict(self._kept), []
        for pod_request, count in Counter(pod_requests).items():
            nearest = self._nearest_first(pod_request, drained)
            while count and nearest:
                bound, node = heapq.heappop(nearest)
                if reservation := self._reservation(pod_request, self._capacity.machines[node], drained):
                    lack = sum(_lack(*claim) for claim in reservation.claims if claim[0].card >= 0)
                    heapq.heappush(nearest, (lack, node))
                    if lack <= bound:
                        self._keep(reservation)
                        reservations.append(reservation)
                        count -= 1
        if len(reservations) < len(pod_requests):
            self._kept = kept_before
            for reservation in reservations:
                self._capacity.book(reservation.claims, NOW, -1)
            return False
        self.placements += [placement for reservation in reservations for placement in reservation.placements]
        return True

    def _nearest_first(self, pod_request: ResourceRequest, drained: _Drained) -> list[tuple[int, int]]:
        """A heap of the nodes that could drain, by a lower bound on what the pod lacks there now."""
        nodes = drained.free_table.copies(pod_request).nonzero()[0]
        bounds = np.zeros(len(nodes), np.int64)
        for index in pod_request.cards.order[:1]:
            gpus, slices, *_ = pod_request.cards.parts[index]
            lacks = 100 * (slices - self._free_slices[nodes]).clip(0, slices) // max(slices, 1)
            bounds += np.sort(lacks, axis=1)[:, :gpus].sum(axis=1)
        return sorted(zip(bounds.tolist(), nodes.tolist(), strict=True))

    def _reservation(
        self, pod_request: ResourceRequest, machine: NodeCapacity, drained: _Drained
    ) -> Reservation | None:
        def free(resources: FreeResources) -> tuple[int, int]:
            memory, compute = self._kept.get(resources, (0, 0))
            return int(memories.item(resources.cell)) - memory, int(computes.item(resources.cell)) - compute

        def reluctance(gpu: FreeResources) -> float:
            part = pod_request.cards.parts[pod_request.cards.order[0]]
            return _lack(gpu, part.slices[gpu.card], part.time_ppm[gpu.card])

        memories, computes = drained.free_table.free
        memory_mib, cpu_milli = free(machine.host)
        if memory_mib < pod_request.host_memory_mib or cpu_milli < pod_request.cpu_milli:
            return None
        gpus = place_containers(pod_request, machine, free, reluctance)
        return None if gpus is None else self._pod_requests.reservation(pod_request, machine, gpus)

    def _keep(self, reservation: Reservation) -> None:
        # For now only: non-preemptible work that finds nothing else is still promised it, and evicts nobody.
        self._capacity.book(reservation.claims, NOW, +1)
        for resources, memory, compute in reservation.claims:
            before = self._kept.get(resources, (0, 0))
            self._kept[resources] = before[0] + memory, before[1] + compute

    def _without_jobs_younger_than(self, age_ns: int) -> _Drained:
        if age_ns not in self._drained:
            queues, (queue_indexes, amounts_ppm, started_ns) = self._jobs.facts
            lasting = started_ns < self._now_ns - age_ns
            held: dict[PoolAccount, Tally] = defaultdict(Tally)
            sums = np.bincount(queue_indexes, amounts_ppm * lasting, len(queues))
            for (leaf, non_preemptible), amount_ppm in zip(queues, sums.tolist(), strict=True):
                for account in leaf.path:
                    held[account].add(round(amount_ppm), non_preemptible)
            free = self._capacity.whole - self._jobs.held_by(lasting)
            self._drained[age_ns] = _Drained(FreeTable(self._capacity, free), held)
        return self._drained[age_ns]

    @functools.cached_property
    def _free_slices(self) -> Ints:
        """By node and GPU, when first asked. What the pass books after that only loosens a bound."""
        return self._capacity.table(FreeResources.free_at_once)[0, :, 1:].astype(np.int64)


def _is_within_limits(group: PendingGroup, drained: _Drained) -> bool:
    return all(
        drained.held[each].total_ppm + group.least_ppm <= each.maximum_ppm
        and (
            not group.non_preemptible
            or drained.held[each].non_preemptible_ppm + group.least_ppm <= each.guarantee_ppm
        )
        for each in group.account.path
    )


def _may_fit(pod_requests: Sequence[ResourceRequest], drained: _Drained) -> bool:
    return all(
        drained.free_table.total(pod_request) >= count for pod_request, count in Counter(pod_requests).items()
    )


def _lack(gpu: FreeResources, slices: int, time_ppm: int) -> int:
    """How much of this need is not free now, in percent."""
    memory, compute = gpu.free_at_once()
    return max(
        100 * min(max(need - free, 0), need) // max(need, 1)
        for free, need in ((memory, slices), (compute, time_ppm))
    )
