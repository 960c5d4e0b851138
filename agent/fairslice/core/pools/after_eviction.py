"""How much would fit on each node if certain jobs were gone, for all nodes at once.

The answer is an upper bound. It spares a search the nodes on which there is no hope.
"""

from collections.abc import Sequence

import numpy as np

from fairslice.core.placement.model import NEVER, Floats
from fairslice.core.pools.capacity import FreeCapacity
from fairslice.core.pools.resource_requests import GpuNeeds, ResourceRequest
from fairslice.core.pools.work import Job


class CapacityAfterEviction:
    """Its tables are indexed by memory or compute, then as `FreeResources.cell` is."""

    def __init__(self, capacity: FreeCapacity, jobs: Sequence[Job]) -> None:
        self._shape = len(capacity.machines), capacity.width
        self._cells = np.array([resources.cell for resources in capacity.all_resources], np.int64)
        cards = np.full(self._shape, -1)
        cards.put(self._cells, [resources.card for resources in capacity.all_resources])
        self.card_types = cards[:, 1:]
        claims = [claim for job in jobs for claim in job.claims]
        self._claim_jobs = np.repeat(
            np.arange(len(jobs)), np.array([len(job.claims) for job in jobs], np.int64)
        )
        self._claim_cells = np.array([claim[0].cell for claim in claims], np.int64)
        self._claim_amounts = np.array(
            [[claim[1] for claim in claims], [claim[2] for claim in claims]], float
        )

    def table(self, amounts: Sequence[tuple[int, int]]) -> Floats:
        """From the memory and the compute of each of `FreeCapacity.all_resources`."""
        table = np.zeros((2, self._shape[0] * self._shape[1]))
        table[:, self._cells] = np.array(amounts).reshape(-1, 2).T
        return table.reshape(2, *self._shape)

    def held_by(self, which: Sequence[bool]) -> Floats:
        """`which` says of each job whether it counts."""
        counts = np.array(which, bool)[self._claim_jobs]
        size = self._shape[0] * self._shape[1]
        sums = [np.bincount(self._claim_cells, amounts * counts, size) for amounts in self._claim_amounts]
        return np.array(sums, float).reshape(2, *self._shape)


class FreeTable:
    """A table of what would be free."""

    def __init__(self, after_eviction: CapacityAfterEviction, free: Floats) -> None:
        self.free, self._card_types = free, after_eviction.card_types
        self._on_gpus: dict[GpuNeeds, Floats] = {}

    def copies(self, pod_request: ResourceRequest) -> Floats:
        """For each node, at most how many such pods fit."""
        if pod_request.cards not in self._on_gpus:
            self._on_gpus[pod_request.cards] = self._copies_on_gpus(pod_request.cards)
        memory, compute = self.free[:, :, 0]
        on_host = np.minimum(
            _times(memory, pod_request.host_memory_mib), _times(compute, pod_request.cpu_milli)
        )
        copies: Floats = np.minimum(on_host, self._on_gpus[pod_request.cards]) * pod_request.nodes
        return copies

    def _copies_on_gpus(self, cards: GpuNeeds) -> Floats:
        memory, compute = self.free[:, :, 1:]
        most = np.full(len(memory), np.inf)
        for index in cards.order:
            gpus, least_slices, slices, time_ppm = cards.parts[index]
            needed_ppm = np.array([*time_ppm, NEVER])[self._card_types]
            needed_slices = np.array([*slices, least_slices])[self._card_types]
            each = np.minimum(_times(memory, needed_slices), _times(compute, needed_ppm))
            most = np.minimum(most, np.floor(each.sum(axis=1) / gpus) * ((each > 0).sum(axis=1) >= gpus))
        return most


def _times(free: Floats, needed: int | Floats) -> Floats:
    # The small terms make a need of nothing fit many times, even where nothing is free.
    times: Floats = np.floor((free + 1e-3) / (needed + 1e-9)).clip(0)
    return times
