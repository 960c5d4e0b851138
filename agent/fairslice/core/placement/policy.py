"""What a policy is, the pieces that policies share, and the simplest one: `spread`.

A policy gives each candidate node a cost, in GPUs, and says which GPUs it would take there.
"""

from typing import NamedTuple, Protocol

import numpy as np

from fairslice.core.placement.fit import Candidates, in_own_group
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
# For several GPUs whose closest link is NVLink, a PCIe switch, a NUMA node, or none of those.
LINK_COSTS = (0.0, 1.0, 1.02, 1.04)
# For one GPU of an NVLink group that was empty.
BREAKING_COST = 0.02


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
    if count > 1:
        return _best_linked(candidates, costs)
    if count and candidates.cluster.has_nvlink:
        groups = candidates.cluster.nvlink_group.take(candidates.columns, axis=1)
        costs += BREAKING_COST * (
            (groups >= 0) & (in_own_group(candidates.room_milli < WHOLE_MILLI, groups) == 0)
        )
    return Choices(costs.min(axis=0), costs.argmin(axis=0)[None]) if count else _cheapest(costs, 0)


def _best_linked(candidates: Candidates, costs: Floats) -> Choices:
    cluster, count = candidates.cluster, candidates.request.gpus
    kinds = [
        each.take(candidates.columns, axis=1)
        for each in (cluster.nvlink_group, cluster.pcie_group, cluster.numa_group)
    ]
    if cluster.has_nvlink:
        # Of equal GPUs, take the smallest group that is enough, or else whole groups.
        fitting = in_own_group(candidates.gpu_fits, kinds[0])
        costs = costs + 1e-5 * np.where(fitting >= count, fitting - count, count - fitting) + 1e-7 * kinds[0]
    best_costs, best_positions = _cheapest(costs, count)
    best_costs += np.inf if candidates.request.needs_nvlink else LINK_COSTS[-1]
    for groups, link_cost in zip(
        kinds[: 1 if candidates.request.needs_nvlink else None], LINK_COSTS, strict=False
    ):
        for group in range(groups.max(initial=-1) + 1):
            sums, positions = _cheapest(np.where(groups == group, costs, np.inf), count)
            is_better = sums + link_cost < best_costs
            best_costs, best_positions = (
                np.where(is_better, sums + link_cost, best_costs),
                np.where(is_better, positions, best_positions),
            )
    return Choices(best_costs, best_positions)


def _cheapest(costs: Floats, count: int) -> Choices:
    positions = costs.argsort(axis=0, kind="stable")[:count]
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
