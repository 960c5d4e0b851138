"""Models of what stands between a policy and its effect: kube-scheduler, as an extender meets it."""

import bisect
import enum
import random

import numpy as np

from fairslice.core.placement.cluster import Cluster
from fairslice.core.placement.model import Ints, Placement, Request
from fairslice.core.placement.placer import Placer

MIN_SAMPLE_NODES = 100
MIN_SAMPLE_PERCENT = 5


class Scheduling(enum.StrEnum):
    EXACT = "exact"  # the policy's own choice among all nodes
    SCORES = "scores"  # the highest score from 0 to 10, which the best node alone has
    SAMPLED = "sampled"  # the same, but the policy sees only the scheduler's default sample of the nodes
    GPU_PODS_ONLY = "gpu-pods-only"  # as `scores`, but the default scheduler places pods with no GPU
    POOLS = "pools"  # the same, and passes over the pools hold places for the GPU pods of a burst


def sample_size(node_count: int) -> int:
    """How many nodes that pass its own filters the scheduler looks for, with no percentageOfNodesToScore."""
    percent = max(50 - node_count // 125, MIN_SAMPLE_PERCENT)
    return max(node_count * percent // 100, MIN_SAMPLE_NODES)


class Twins:
    """Groups the nodes that have the same free resources.

    With no reports of use, only the first of a group can be a policy's best. Leaving out the rest changes
    no decision, and saves much of the time of a run.
    """

    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster
        self._revisions = np.full(len(cluster.revision), -1)
        self._states: dict[int, bytes] = {}
        self._columns: dict[bytes, list[int]] = {}  # each in order
        self._is_first = np.zeros(len(cluster.revision), bool)

    def firsts(self) -> Ints:
        for column in (self._revisions != self._cluster.revision).nonzero()[0].tolist():
            self._update(column)
        return self._is_first.nonzero()[0]

    def _update(self, column: int) -> None:
        if former := self._states.get(column):
            self._columns[former].remove(column)
            if self._columns[former]:
                self._is_first[self._columns[former][0]] = True
            else:
                del self._columns[former]
        cluster = self._cluster
        arrays = [cluster.free_cpu_milli, cluster.free_host_memory_mib]
        arrays += [cluster.card_type, cluster.free_slices, cluster.free_time_ppm]
        state = self._states[column] = b"".join([array[..., column].tobytes() for array in arrays])
        twins = self._columns.setdefault(state, [])
        self._is_first[[column, *twins[:1]]] = False
        bisect.insort(twins, column)
        self._is_first[twins[0]] = True
        self._revisions[column] = cluster.revision[column]


class Scheduler:
    def __init__(self, placer: Placer, scheduling: Scheduling, rng: random.Random) -> None:
        self._placer, self._scheduling, self._rng = placer, scheduling, rng
        self._columns = placer.cluster.columns(node.name for node in placer.cluster.nodes if node)
        self._start = 0
        self._twins = Twins(placer.cluster)

    def leaves_to_default(self, request: Request) -> bool:
        return self._scheduling in (Scheduling.GPU_PODS_ONLY, Scheduling.POOLS) and not request.gpus

    def place(self, request: Request, is_admitted: bool = True) -> Placement | None:
        self._placer.observe(request)
        if not is_admitted:
            return None
        if self.leaves_to_default(request):
            return self._place_by_default(request)
        if self._scheduling is Scheduling.SAMPLED:
            return self._placer.rank(request, now_ns=0, among=self._sample(request)).best()
        # The best node alone gets the top score, so scores lose nothing.
        return self._placer.rank(request, now_ns=0, among=self._twins.firsts()).best()

    def _place_by_default(self, request: Request) -> Placement | None:
        """Of the default scheduler's scores, only LeastAllocated and BalancedAllocation tell these nodes
        apart."""
        cluster, columns = self._placer.cluster, self._sample(request)
        if not len(columns):
            return None
        cpu = (cluster.free_cpu_milli - request.cpu_milli)[columns] / np.maximum(
            cluster.cpu_milli[columns], 1
        )
        memory = (cluster.free_host_memory_mib - request.host_memory_mib)[columns] / np.maximum(
            cluster.host_memory_mib[columns], 1
        )
        scores = (np.floor(100 * cpu) + np.floor(100 * memory)) // 2 + np.floor(
            100 * (1 - abs(cpu - memory) / 2)
        )
        winners = columns[scores == scores.max()]
        return Placement(request, cluster.names(winners)[self._rng.randrange(len(winners))], ())

    def _sample(self, request: Request) -> Ints:
        """The next nodes whose totals fit, from where the last search stopped. Single GPUs are not seen."""
        cluster = self._placer.cluster
        passes = (
            (cluster.free_cpu_milli >= request.cpu_milli)
            & (cluster.free_host_memory_mib >= request.host_memory_mib)
            & (np.maximum(cluster.free_slices, 0).sum(axis=0) >= request.gpus * request.slices)
        )
        order = np.concatenate((self._columns[self._start :], self._columns[: self._start]))
        found, wanted = passes[order].nonzero()[0], sample_size(len(order))
        if len(found) > wanted:
            self._start = (self._start + int(found[wanted])) % len(order)
        sample: Ints = order[found[:wanted]]
        return sample

    def _least_allocated(self, request: Request, columns: Ints) -> Ints:
        cluster = self._placer.cluster
        cpu = (cluster.free_cpu_milli - request.cpu_milli) * 100 // np.maximum(cluster.cpu_milli, 1)
        memory_mib = cluster.free_host_memory_mib - request.host_memory_mib
        scores: Ints = (cpu + memory_mib * 100 // np.maximum(cluster.host_memory_mib, 1))[columns] // 2
        return scores
