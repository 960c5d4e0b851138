"""Published policies to measure ours against. They are written for traces: cards of a thousand slices.

Both are from Weng et al., "Beware of Fragmentation: Scheduling GPU-Sharing Workloads with Fragmentation
Gradient Descent", USENIX ATC 2023, and give whole scores from 0 to 100 as its scheduler plugins do.
"""

from collections import Counter
from collections.abc import Sequence

import numpy as np

from fairslice.core.placement.fit import Candidates
from fairslice.core.placement.model import WHOLE_MILLI, Floats, Ints, Request
from fairslice.core.placement.policy import Choices, cheapest_gpus

TYPICAL_PART_OF_PODS = 0.95
# These two bound the time of a decision and the memory of the cache, for traces far more varied than real.
MAX_TYPICAL_SHAPES = 512
MAX_CACHED_SCORES = 2_000_000


def _tightest_gpus(candidates: Candidates) -> Ints:
    return cheapest_gpus(candidates, candidates.room_milli.astype(float)).positions


class BestFit:
    """The node with the least CPU and GPU left, each as a part of the paper's largest node."""

    def observe(self, request: Request) -> None:
        pass

    def choose(self, candidates: Candidates, now_ns: int) -> Choices:
        request = candidates.request
        cpu_milli = candidates.cluster.free_cpu_milli[candidates.columns] - request.cpu_milli
        gpu_milli = candidates.room_milli.sum(axis=0) - request.gpus * request.slices
        left = 0.5 * cpu_milli / 128_000 + 0.5 * gpu_milli / 8_000
        return Choices(-np.floor(100 * (1 - left)), _tightest_gpus(candidates))


class Fgd:
    """Fragmentation gradient descent. It is given the whole trace in advance.

    A node's fragmentation is the free GPU that a typical pod could not use: all of it if the pod asks for no
    GPU or cannot run there, else what lies on GPUs with too little room.
    """

    def __init__(self, pods: Sequence[Request]) -> None:
        typical: dict[Request, int] = {}
        covered = 0
        shapes = Counter(pod._replace(host_memory_mib=0) for pod in pods)
        for shape, count in shapes.most_common(MAX_TYPICAL_SHAPES):
            if covered < TYPICAL_PART_OF_PODS * len(pods):
                typical[shape] = count
                covered += count
        self._shapes = [shape for shape in typical if shape.gpus]
        self._weights = np.array([typical[shape] / covered for shape in self._shapes])
        self._cpu_milli = np.array([shape.cpu_milli for shape in self._shapes])
        self._gpus = np.array([shape.gpus for shape in self._shapes])
        # By a GPU's room and by shape: whether the shape fits, and the room that it can then use.
        rooms = np.arange(WHOLE_MILLI + 1)[:, None]
        self._fits = (rooms >= np.array([shape.slices for shape in self._shapes])).astype(np.int32)
        self._usable_milli = (self._fits * rooms).astype(np.int32)
        self._weights_by_card: Floats = np.empty((0, len(self._shapes)))
        # For each request, by node: the state that was scored, its score, and the GPU that earned it.
        self._cache: dict[Request, Ints] = {}

    def observe(self, request: Request) -> None:
        pass

    def choose(self, candidates: Candidates, now_ns: int) -> Choices:
        cluster, request, columns = candidates.cluster, candidates.request, candidates.columns
        if len(self._weights_by_card) != len(cluster.card_types):
            accepts = [[shape.accepts(card) for shape in self._shapes] for card in cluster.card_types]
            self._weights_by_card = self._weights * np.array(accepts)
        if request not in self._cache:
            if len(self._cache) * len(cluster.nodes) > MAX_CACHED_SCORES:
                self._cache.clear()
            self._cache[request] = np.full((3, len(cluster.nodes)), -1)
        revisions, scores, positions = self._cache[request]

        stale = (revisions[columns] != cluster.revision[columns]).nonzero()[0]
        if len(stale):
            changed = columns[stale]
            scores[changed], positions[changed] = self._score(candidates, stale)
            revisions[changed] = cluster.revision[changed]
        chosen = positions[columns][None] if request.gpus == 1 else _tightest_gpus(candidates)
        return Choices(-scores[columns].astype(float), chosen)

    def _score(self, candidates: Candidates, which: Ints) -> tuple[Ints, Ints]:
        """The best score on each of these candidates and, for a request of one GPU, which GPU has it."""
        request = candidates.request
        room, room_after = candidates.room_milli[:, which], candidates.room_after_milli[:, which]
        cpu_milli = candidates.cluster.free_cpu_milli[candidates.columns[which]][:, None]
        weights = self._weights_by_card[candidates.card_type[0, which]]

        fits, usable = self._fits[room], self._usable_milli[room]  # by GPU, node and shape
        node_fits, node_usable = fits.sum(axis=0), usable.sum(axis=0)
        before = self._usable(weights, cpu_milli, node_fits, node_usable)
        fits_lost, usable_lost = fits - self._fits[room_after], usable - self._usable_milli[room_after]
        if request.gpus == 1:
            allowed = candidates.gpu_fits[:, which]
        else:
            chosen = _tightest_gpus(candidates)[:, which], np.arange(len(which))
            fits_lost, usable_lost = (
                fits_lost[chosen].sum(axis=0)[None],
                usable_lost[chosen].sum(axis=0)[None],
            )
            allowed = np.ones((1, len(which)), bool)
        cpu_milli = cpu_milli - request.cpu_milli
        after = self._usable(weights, cpu_milli, node_fits - fits_lost, node_usable - usable_lost)

        # Fragmentation is what is free less what is usable, and the pod takes its own size from what is free.
        fall_milli = request.gpus * request.slices + after - before
        scores = np.where(allowed, 100 / (1 + np.exp(-fall_milli / 1000)), -1).astype(np.int64)
        return scores.max(axis=0), scores.argmax(axis=0)

    def _usable(self, weights: Floats, cpu_milli: Ints, fitting_gpus: Ints, usable_milli: Ints) -> Floats:
        runs_here = weights * (cpu_milli >= self._cpu_milli)
        usable: Floats = np.einsum("...j,...j", runs_here, usable_milli * (fitting_gpus >= self._gpus))
        return usable
