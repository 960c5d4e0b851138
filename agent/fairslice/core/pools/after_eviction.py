"""How much would fit on each node if certain jobs were gone, for all nodes at once.

The answer is an upper bound. It spares a search the nodes on which there is no hope.
"""

import functools
import itertools
from collections.abc import Sequence

import numpy as np

from fairslice.core.placement.model import NEVER, Bools, Floats, Ints
from fairslice.core.pools.accounts import PoolAccount
from fairslice.core.pools.capacity import FreeCapacity
from fairslice.core.pools.resource_requests import GpuNeeds, ResourceRequest
from fairslice.core.pools.work import PACKED_CLAIM, Job

_LONG_AGO_NS = -(2**63)


class JobTable:
    """What the jobs hold, in arrays that are made when first needed."""

    def __init__(self, capacity: FreeCapacity, jobs: Sequence[Job]) -> None:
        self._capacity, self._jobs = capacity, jobs

    def held_by(self, which: Bools) -> Floats:
        """A table like `FreeCapacity.whole`. `which` says of each job whether it counts."""
        shape, (jobs, cells, *amounts) = self._capacity.whole.shape, self._claims
        counts = which[jobs]
        sums = [np.bincount(cells, each * counts, shape[1] * shape[2]) for each in amounts]
        return np.array(sums, float).reshape(shape)

    @functools.cached_property
    def facts(self) -> tuple[list[tuple[PoolAccount, bool]], Ints]:
        """The pools' two kinds of work; and for each job, the index of its kind, its charge and its start."""
        kinds: dict[tuple[PoolAccount, bool], int] = {}
        rows = [
            (
                kinds.setdefault((job.account, job.non_preemptible), len(kinds)),
                job.charge[0],
                _LONG_AGO_NS if job.stuck else job.started_ns,
            )
            for job in self._jobs
        ]
        return list(kinds), np.fromiter(itertools.chain.from_iterable(rows), np.int64).reshape(-1, 3).T

    @functools.cached_property
    def without_preemptible(self) -> "FreeTable":
        """What fits nowhere here is not worth a search for victims."""
        kinds, (indexes, _, _) = self.facts
        staying = np.array([non_preemptible for _, non_preemptible in kinds], bool)[indexes]
        return FreeTable(self._capacity, self._capacity.whole - self.held_by(staying))

    @functools.cached_property
    def _claims(self) -> tuple[Ints, ...]:
        packed = [job.packed_claims for job in self._jobs]
        jobs = np.repeat(np.arange(len(packed)), np.fromiter(map(len, packed), np.int64) // PACKED_CLAIM.size)
        return jobs, *np.frombuffer(b"".join(packed), np.int64).reshape(-1, 3).T


class FreeTable:
    """A table of what would be free."""

    def __init__(self, capacity: FreeCapacity, free: Floats) -> None:
        self.free, self._card_types = free, capacity.card_types
        self._on_gpus: dict[GpuNeeds, Floats] = {}
        self._totals: dict[ResourceRequest, int] = {}

    def total(self, pod_request: ResourceRequest) -> int:
        """At most how many such pods fit on all nodes together."""
        if pod_request not in self._totals:
            self._totals[pod_request] = int(min(self.copies(pod_request).sum(), 2**62))
        return self._totals[pod_request]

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
