"""What a policy is, the pieces that policies share, and the simplest one: `spread`.

A policy gives each candidate node a cost, in GPUs, and says which GPUs it would take there.
"""

from typing import NamedTuple, Protocol

import numpy as np

from fairslice.core.placement.fit import Candidates
from fairslice.core.placement.model import WHOLE_MILLI, Floats, Ints, Request
from fairslice.core.reports.profiles import Profile
from fairslice.core.units import SECOND

# The most that measured use can outweigh, in GPUs: this is what "packs about equally well" means.
USE_WEIGHT = 0.04
LATENCY_SENSITIVE_USE_WEIGHT = 0.2
REPORT_HALF_LIFE_NS = 120 * SECOND
# For a pod whose profile is known: each GPU's worth of work that would go undone, and that it would take.
UNDONE_WEIGHT = 0.04
TAKEN_WEIGHT = 0.02
# For each fellow replica on a GPU, if they are latency-sensitive. It outweighs all else about one GPU.
FELLOW_COST = 10.0


class Choices(NamedTuple):
    costs: Floats  # one for each candidate; the lowest is best
    positions: Ints  # of the GPUs to take: one row for each GPU requested, one column for each candidate


class PlacementPolicy(Protocol):
    def observe(self, request: Request) -> None:
        """A pod has arrived, whether or not it will fit."""

    def choose(self, candidates: Candidates, now_ns: int) -> Choices:
        """There is at least one candidate."""


def use_costs(candidates: Candidates, now_ns: int) -> Floats | float:
    """A profile replaces the liking for a quiet GPU, which a light pod had better leave to a heavy one."""
    if not candidates.profile:
        return _busy_costs(candidates, now_ns)
    costs = _profile_costs(candidates, candidates.profile)
    return costs + _busy_costs(candidates, now_ns) if candidates.request.latency_sensitive else costs


def _profile_costs(candidates: Candidates, profile: Profile) -> Floats:
    cluster, columns = candidates.cluster, candidates.columns
    side_by_side = cluster.side_by_side.take(columns, axis=1)
    taken = np.where(side_by_side, profile.load(side_by_side=True), profile.load(side_by_side=False))
    undone = np.clip(cluster.work.take(columns, axis=1) + taken - 1, 0, taken)
    if (has_ceilings := cluster.has_ceilings.take(columns, axis=1)).any():
        # There no neighbour slows it, but a kernel that is wider than its ceiling takes longer.
        speed = np.minimum(candidates.time_share() / (profile.width or 1), 1)
        undone = np.where(has_ceilings, profile.demand * (1 - speed), undone)
    costs: Floats = UNDONE_WEIGHT * undone + TAKEN_WEIGHT * taken
    return costs


def _busy_costs(candidates: Candidates, now_ns: int) -> Floats | float:
    """The cost of each GPU's measured use: weight * trust * (busy - 1/2).

    Trust halves with each half-life of the report's age. A silent GPU so comes to count as half busy:
    were it taken for idle, a node whose agent has died would draw pods.
    """
    cluster, columns = candidates.cluster, candidates.columns
    if not cluster.has_reports:
        return 0.0
    weight = LATENCY_SENSITIVE_USE_WEIGHT if candidates.request.latency_sensitive else USE_WEIGHT
    age_ns = np.maximum(now_ns - cluster.reported_at_ns[columns], 0)
    trust = np.exp2(-age_ns / REPORT_HALF_LIFE_NS)
    costs: Floats = weight * trust * np.nan_to_num(cluster.busy.take(columns, axis=1) - 0.5)
    return costs


def cheapest_gpus(candidates: Candidates, gpu_costs: Floats) -> Choices:
    """On each node, as many of the cheapest GPUs that fit as were requested, and the sum of their costs."""
    costs = np.where(candidates.gpu_fits, gpu_costs + FELLOW_COST * candidates.fellows, np.inf)
    count = candidates.request.gpus
    if count == 1:
        return Choices(costs.min(axis=0), costs.argmin(axis=0)[None])
    positions = costs.argsort(axis=0, kind="stable")[:count] if count else np.empty((0, costs.shape[1]), int)
    return Choices(np.take_along_axis(costs, positions, axis=0).sum(axis=0), positions)


class Spread:
    """The GPUs that will have the most room left, and of equals those on the emptiest node."""

    # Small enough that the state of the node decides only between GPUs that are alike, in use as well.
    NODE_WEIGHT = 0.001

    def observe(self, request: Request) -> None:
        pass

    def choose(self, candidates: Candidates, now_ns: int) -> Choices:
        gpu_costs = use_costs(candidates, now_ns) - candidates.room_after_milli / WHOLE_MILLI
        costs, positions = cheapest_gpus(candidates, gpu_costs)
        gpu_count = np.maximum((candidates.card_type >= 0).sum(axis=0), 1)
        free_part = candidates.room_milli.sum(axis=0) / (gpu_count * WHOLE_MILLI)
        return Choices(costs - self.NODE_WEIGHT * free_part, positions)
