"""Filter, score and bind: the questions of a scheduler, answered by one policy over one cluster.

Nothing here is safe to call from two threads at once.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from fairslice.core.placement.cluster import Cluster
from fairslice.core.placement.fit import FitFailure, find_candidates, find_fit_failures
from fairslice.core.placement.model import Floats, Ints, Node, Placement, Request
from fairslice.core.placement.pack import Pack
from fairslice.core.placement.policy import PlacementPolicy, Spread
from fairslice.core.reports.profiles import Profile

POLICIES: dict[str, Callable[[], PlacementPolicy]] = {"pack": Pack, "spread": Spread}

TOP_SCORE = 10  # the most that the scheduler takes from an extender
_TRIAL = object()


@dataclass(frozen=True)
class Ranking:
    """The nodes that fit a request, in the order asked. It is valid until the cluster next changes."""

    cluster: Cluster
    request: Request
    columns: Ints
    costs: Floats
    positions: Ints

    def __len__(self) -> int:
        return len(self.columns)

    def names(self) -> list[str]:
        return self.cluster.names(self.columns)

    def scores(self) -> Ints:
        """From 0 to 10. The best node alone has 10, and the rest go by their order, equals together.

        Scaling the costs instead would tie the best with many near it, and the scheduler breaks ties at
        random.
        """
        levels, level = np.unique(self.costs, return_inverse=True)
        scores: Ints = TOP_SCORE - 1 - level * TOP_SCORE // max(len(levels), 1)
        if len(self):
            scores[self._best_index()] = TOP_SCORE
        return scores

    def best(self) -> Placement | None:
        return self.placement(self._best_index()) if len(self) else None

    def placement(self, index: int) -> Placement:
        node = self._node(self.columns[index])
        gpus = tuple(node.gpus[position].uuid for position in self.positions[:, index].tolist())
        return Placement(self.request, node.name, gpus)

    def _best_index(self) -> int:
        # Equals go in the cluster's order, not the caller's, so that pods keep filling the same nodes.
        tied = (self.costs == self.costs.min()).nonzero()[0]
        return int(tied[self.columns[tied].argmin()])

    def _node(self, column: int) -> Node:
        node = self.cluster.nodes[column]
        assert node is not None
        return node


class Placer:
    """Tell `cluster` of nodes, reports and pods that run or leave; ask the placer about pods that wait."""

    def __init__(self, policy: PlacementPolicy | None = None, cluster: Cluster | None = None) -> None:
        self.policy = policy or Pack()
        self.cluster = cluster or Cluster()

    def observe(self, request: Request) -> None:
        """Let the policy learn from a pod: once, however often the scheduler asks about it."""
        self.policy.observe(request)

    def refusals(self, request: Request, names: Sequence[str]) -> dict[str, FitFailure]:
        """Those of these nodes that the request does not fit, each with its reason."""
        found = find_fit_failures(self.cluster, request, self.cluster.columns(names))
        return {name: refusal for name, refusal in zip(names, found, strict=True) if refusal}

    def fitting(self, request: Request, among: Ints) -> Ints:
        """Those of these columns on which the request fits."""
        return find_candidates(self.cluster, request, among).columns

    def may_hold_all(self, parts: Sequence[Request], among: Ints) -> Ints:
        """A quick filter before `fit_together`: the columns with enough memory, in large enough pieces."""
        free = self.cluster.free_slices[:, among].clip(0)
        hopeful = free.sum(axis=0) >= sum(part.gpus * part.slices for part in parts)
        for size in {part.slices for part in parts}:
            hopeful &= (free // size).sum(axis=0) >= sum(part.gpus for part in parts if part.slices >= size)
        columns: Ints = among[hopeful]
        return columns

    def rank(
        self,
        request: Request,
        now_ns: int,
        among: Ints | None = None,
        profile: Profile | None = None,
        fellows: Sequence[Placement] = (),
    ) -> Ranking:
        """`among` is from `cluster.columns(names)`; without it, all nodes are considered."""
        candidates = find_candidates(self.cluster, request, among)
        if not len(candidates.columns):
            return Ranking(self.cluster, request, candidates.columns, np.empty(0), np.empty((0, 0), np.int64))
        if profile:
            candidates = replace(candidates, profile=profile)
        if fellows:
            candidates = replace(candidates, fellows=self._by_gpu(fellows).take(candidates.columns, axis=1))
        return Ranking(self.cluster, request, candidates.columns, *self.policy.choose(candidates, now_ns))

    def fit_together(
        self,
        parts: Sequence[Request],
        name: str,
        now_ns: int,
        profiles: Sequence[Profile | None] = (),
        fellows: Sequence[Placement] = (),
    ) -> tuple[Placement, ...]:
        """Places on one node for all the parts of a pod, or none. Nothing stays reserved."""
        column, placements = self.cluster.columns([name]), list[Placement]()
        for part, profile in zip(parts, profiles or [None] * len(parts), strict=True):
            if not (best := self.rank(part, now_ns, column, profile, fellows).best()):
                break
            self.cluster.reserve((_TRIAL, len(placements)), best)
            placements.append(best)
        for index in range(len(placements)):
            self.cluster.release((_TRIAL, index))
        return tuple(placements) if len(placements) == len(parts) else ()

    def _by_gpu(self, placements: Sequence[Placement]) -> Ints:
        counts = np.zeros_like(self.cluster.card_type)
        for placement, column in zip(
            placements, self.cluster.columns(each.node for each in placements), strict=True
        ):
            node = self.cluster.nodes[column]
            for row, gpu in enumerate(node.gpus if node else ()):
                counts[row, column] += gpu.uuid in placement.gpus
        return counts
