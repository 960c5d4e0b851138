"""What recent pods say about the worth of free capacity: the tables from which `pack` takes its costs.

The next pods are taken to be like the last. Everything is in GPUs, so that the terms can be added.
"""

from collections import defaultdict
from collections.abc import Mapping

import numpy as np

from fairslice.core.placement.cluster import Cluster
from fairslice.core.placement.model import WHOLE_MILLI, Floats, Ints, Request

# How many pods a GPU's room is offered before the rest counts as waste.
OFFERS = 50
# Only the commonest count, which bounds the time of a forecast and of a decision whatever the workload.
MAX_SIZES = 32
MAX_LARGE_SHAPES = 16


class Forecast:
    def __init__(self, cluster: Cluster, seen: Mapping[Request, int]) -> None:
        """`seen` counts recent requests for GPUs."""
        self._card_type_count, self._node_count = len(cluster.card_types), cluster.node_count
        cards = np.bincount(cluster.card_type[cluster.card_type >= 0], minlength=self._card_type_count)
        requests, counts = list(seen), np.array(list(seen.values()), float)

        # By type of card and request. A request's size differs from card to card; its mean is used.
        card_slices = {card.slices for card in cluster.card_types}
        milli_on = {slices: [request.milli_on(slices) for request in requests] for slices in card_slices}
        shape = (self._card_type_count, len(requests))
        milli = np.reshape([milli_on[card.slices] for card in cluster.card_types], shape)
        accepts = np.reshape([[r.accepts(card) for r in requests] for card in cluster.card_types], shape)
        usable = (milli <= WHOLE_MILLI) * accepts
        supply = np.maximum(cards @ usable, 1)
        mean_milli = np.maximum(cards @ (milli * usable) / supply, 1)
        gpus = np.array([request.gpus for request in requests]) * mean_milli / WHOLE_MILLI
        # Each request's part of all demand. One that no card can take has next to none.
        demand = counts * gpus / max(counts @ gpus, 1e-9)

        worth_on = {slices: _room_worth(milli_on[slices], counts) for slices in card_slices}
        self.room_worth: Floats = np.array([worth_on[card.slices] for card in cluster.card_types])
        """By type of card and room in milli: how much of the room should yet be filled."""

        sizes = np.array([card.slices for card in cluster.card_types], float)
        self.largeness: Floats = 1 - np.minimum(sizes[cards > 0].min(initial=np.inf) / sizes, 1)
        """By type of card: the part of it that the cluster's smallest card lacks."""

        choosy = supply < cards.sum()
        self.scarcity: Floats = np.minimum(usable @ (choosy * demand * cards.sum() / supply), 1)
        """By type of card: the part of such cards that is wanted by pods which cannot go just anywhere."""

        self.cpu = HostDemand(np.array([request.cpu_milli for request in requests]) / gpus, demand)
        self.host_memory = HostDemand(
            np.array([request.host_memory_mib for request in requests]) / gpus, demand
        )
        self.large_pods = LargePods(cluster, dict(zip(requests, demand.tolist(), strict=True)))

    def describes(self, cluster: Cluster) -> bool:
        """Whether it still holds for the cluster, whose nodes may have changed since it was made."""
        same_size = abs(cluster.node_count - self._node_count) <= self._node_count // 10
        return same_size and len(cluster.card_types) == self._card_type_count


def _room_worth(sizes_milli: list[int], counts: Floats) -> Floats:
    """U(r): how much of room r fills if it is offered pods at random, and declines those that fit it badly.

    With one more offer, U(r) grows by the sum over sizes s <= r of p(s) * max(0, s + U(r - s) - U(r)).
    """
    by_size = np.bincount(np.minimum(sizes_milli, WHOLE_MILLI + 1).astype(int), counts, WHOLE_MILLI + 2)
    sizes = np.argsort(-by_size, kind="stable")[:MAX_SIZES]
    sizes = sizes[by_size[sizes] > 0]
    chance = by_size[sizes] / by_size[sizes].sum()
    left = np.arange(WHOLE_MILLI + 1) - sizes[:, None]
    filled = np.where(left >= 0, sizes[:, None] / WHOLE_MILLI, -np.inf)
    left = left.clip(0)
    worth = np.zeros(WHOLE_MILLI + 1)
    for _ in range(OFFERS):
        worth += chance @ np.maximum(filled + worth.take(left) - worth, 0)
    return worth


class HostDemand:
    """How much CPU, or host memory, pods want with each GPU."""

    def __init__(self, per_gpu: Floats, demand: Floats) -> None:
        # The part stranded depends only on what a node has for each free GPU, and is linear between the
        # pods' own ratios. So one interpolation stands for the sum over all pods.
        wanting = per_gpu > 0
        ratios, index = np.unique(per_gpu[wanting], return_inverse=True)
        weights = np.bincount(index, demand[wanting], len(ratios)).astype(float)
        self._ratios = np.append(0.0, ratios)
        self._stranded = _sums_from(weights) - self._ratios * _sums_from(weights / ratios)

    def stranded_gpus(self, free_gpus: Floats, free_amount: Ints | Floats) -> Floats:
        """The sum over pods of demand * max(0, free GPUs - free amount / the pod's amount per GPU)."""
        ratio = free_amount / np.maximum(free_gpus, 1e-9)
        stranded: Floats = free_gpus * np.interp(ratio, self._ratios, self._stranded)
        return stranded


def _sums_from(values: Floats) -> Floats:
    return np.append(values[::-1].cumsum()[::-1], 0.0)


class LargePods:
    """Pods of several GPUs. They need empty GPUs, CPU and host memory all on one node."""

    def __init__(self, cluster: Cluster, demand: Mapping[Request, float]) -> None:
        shapes: dict[tuple[int, int, int], float] = defaultdict(float)
        for request, part in demand.items():
            if request.gpus > 1:
                shapes[request.gpus, request.cpu_milli, request.host_memory_mib] += part
        self.demand = sum(shapes.values())  # their part of all demand
        commonest = sorted(shapes.items(), key=lambda item: -item[1])[:MAX_LARGE_SHAPES]
        needs = np.reshape([shape for shape, _ in commonest], (-1, 3)).T
        self._gpus, self._cpu_milli, self._host_memory_mib = np.maximum(needs, 1e-9)[:, :, None]

        # A shape that few nodes can hold presses on each of them that much harder.
        gpu_counts = (cluster.card_type >= 0).sum(axis=0)
        holds = self._how_many_fit(gpu_counts, cluster.cpu_milli, cluster.host_memory_mib) > 0
        supply = np.maximum(holds @ gpu_counts, 1) / max(gpu_counts.sum(), 1)
        self._worth = needs[0] * np.minimum(np.array([part for _, part in commonest]) / supply, 1)

    def worth_gpus(self, empty_gpus: Ints, cpu_milli: Ints, host_memory_mib: Ints) -> Floats:
        """The GPUs that such pods could take on each node, weighted by how much they are wanted."""
        worth: Floats = self._worth @ self._how_many_fit(empty_gpus, cpu_milli, host_memory_mib)
        return worth

    def _how_many_fit(self, gpus: Ints, cpu_milli: Ints, host_memory_mib: Ints) -> Floats:
        by_host = np.minimum(cpu_milli / self._cpu_milli, host_memory_mib / self._host_memory_mib)
        count: Floats = np.floor(np.minimum(gpus / self._gpus, by_host))
        return count
