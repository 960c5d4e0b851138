"""The tightest free place for a pod.

It is only a proof of room, since the extender makes the final choice, so it is made cheap: a few numbers
for each node filter all of them at once, and only what passes is looked at GPU by GPU.
"""

from collections.abc import Callable, Iterator

import numpy as np

from fairslice.core.allocation.choose import choose_gpus
from fairslice.core.placement.model import Bools, Ints
from fairslice.core.pools.capacity import FreeCapacity, FreeResources, NodeCapacity, Reservation
from fairslice.core.pools.resource_requests import GpuNeeds, ResourceRequest, ResourceRequests

Free = Callable[[FreeResources], tuple[int, int]]


def place_containers(
    pod_request: ResourceRequest,
    machine: NodeCapacity,
    free_of: Free,
    reluctance: Callable[[FreeResources], float] | None = None,
) -> list[list[FreeResources]] | None:
    """For each container, the largest first, the GPUs that fit: by `reluctance`, then the fullest."""
    for part in machine.parts_for(pod_request.requests):
        if (chosen := _place_on(pod_request, part, free_of, reluctance)) is not None:
            return chosen
    return None


def _place_on(
    pod_request: ResourceRequest,
    machine: NodeCapacity,
    free_of: Free,
    reluctance: Callable[[FreeResources], float] | None,
) -> list[list[FreeResources]] | None:
    gpus = list(machine.gpus.values())
    free, costs = list(map(free_of, gpus)), list(map(reluctance, gpus)) if reluctance else ()
    chosen: list[list[FreeResources]] = [[] for _ in pod_request.requests]
    for index in pod_request.cards.order:
        count, _, slices, time_ppm = pod_request.cards.parts[index]
        needed = [(slices[gpu.card], time_ppm[gpu.card]) for gpu in gpus]
        if (positions := choose_gpus(free, needed, count, costs)) is None:
            return None
        for at in positions:
            free[at] = free[at][0] - needed[at][0], free[at][1] - needed[at][1]
            chosen[index].append(gpus[at])
    return chosen


class FitFinder:
    def __init__(self, capacity: FreeCapacity, pod_requests: ResourceRequests, free: Free) -> None:
        self._capacity, self._pod_requests, self._free = capacity, pod_requests, free
        count = len(capacity.machines)
        # Rows: free host memory, free CPU, the most free slices on one GPU, the most free time on one GPU.
        self._most = np.zeros((4, count), np.int64)
        self._looseness = np.zeros(count)
        self._stale = set(range(count))
        self._changes_seen = self._releases_seen = 0
        # What did not fit cannot fit until something is released there.
        self._releases = np.zeros(count, np.int64)
        self._missed_at: dict[GpuNeeds, Ints] = {}
        self._failed: set[ResourceRequest] = set()
        self._failed_at = 0  # the number of releases then
        # It was the tightest a moment ago, so it is tried first.
        self._last: dict[GpuNeeds, NodeCapacity] = {}

    def before_restore(self) -> None:
        """Call it before `FreeCapacity.restore`."""
        self._note_changes()
        self._changes_seen = self._releases_seen = 0
        self._failed, self._last = set(), {}

    def failed(self) -> set[ResourceRequest]:
        """The requests that are known to fit nowhere. It holds until something is released."""
        if self._failed_at != len(self._capacity.released):
            self._failed, self._failed_at = set(), len(self._capacity.released)
        return self._failed

    def find(self, pod_request: ResourceRequest) -> Reservation | None:
        if pod_request in self.failed():
            return None
        if (machine := self._last.pop(pod_request.cards, None)) and pod_request.nodes[machine.host.node]:
            memory_mib, cpu_milli = self._free(machine.host)
            has_host = memory_mib >= pod_request.host_memory_mib and cpu_milli >= pod_request.cpu_milli
            if has_host and (reservation := self._place(pod_request, machine)):
                return reservation
        self._refresh()
        if pod_request.cards not in self._missed_at:
            self._missed_at[pod_request.cards] = np.full(len(self._releases), -1)
        missed_at = self._missed_at[pod_request.cards]
        for node in self._tightest_first(self._passing(pod_request) & (missed_at != self._releases)):
            if reservation := self._place(pod_request, self._capacity.machines[node]):
                return reservation
            missed_at[node] = self._releases[node]
        self.failed().add(pod_request)
        return None

    def _passing(self, pod_request: ResourceRequest) -> Bools:
        host_memory_mib, cpu_milli, slices, time_ppm = self._most
        passing: Bools = (
            pod_request.nodes
            & (host_memory_mib >= pod_request.host_memory_mib)
            & (cpu_milli >= pod_request.cpu_milli)
        )
        if pod_request.cards.order and self._capacity.cards:
            part = pod_request.cards.parts[pod_request.cards.order[0]]
            passing &= (slices >= part.least_slices) & (time_ppm >= min(part.time_ppm))
        return passing

    def _tightest_first(self, passing: Bools) -> Iterator[int]:
        nodes = passing.nonzero()[0]
        if len(nodes):
            looseness = self._looseness[nodes]
            yield int(nodes[looseness.argmin()])  # it nearly always fits, which spares the sort
            yield from nodes[looseness.argsort(kind="stable")[1:]].tolist()

    def _place(self, pod_request: ResourceRequest, machine: NodeCapacity) -> Reservation | None:
        if (gpus := place_containers(pod_request, machine, self._free)) is None:
            return None
        self._last[pod_request.cards] = machine
        return self._pod_requests.reservation(pod_request, machine, gpus)

    def _note_changes(self) -> None:
        capacity = self._capacity
        for node in capacity.released[self._releases_seen :]:
            self._releases[node] += 1
        self._stale.update(capacity.changed[self._changes_seen :])
        self._changes_seen, self._releases_seen = len(capacity.changed), len(capacity.released)

    def _refresh(self) -> None:
        capacity = self._capacity
        self._note_changes()
        for node in self._stale:
            machine = capacity.machines[node]
            slices, time_ppm = zip((0, 0), *map(self._free, machine.gpus.values()), strict=True)
            largest = max(slices)
            self._most[:, node] = *self._free(machine.host), largest, max(time_ppm)
            # The node whose emptiest GPU is fullest; among equals, the one with least free in all.
            self._looseness[node] = largest + sum(slices) / (capacity.largest_card_slices * capacity.width)
        self._stale.clear()
