"""What a waiting pod needs, worked out once for all the pods that are alike."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from fairslice.core.placement.model import NEVER, WHOLE_PPM, Bools, GpuType, Placement, Request
from fairslice.core.pools.capacity import FreeCapacity, FreeResources, NodeCapacity, Reservation
from fairslice.core.pools.model import PoolPod

_NO_CARDS = frozenset[int]()


class ContainerNeeds(NamedTuple):
    """What one container needs of GPUs."""

    gpus: int
    least_slices: int
    # These two are for each type of card. The time is NEVER if that will not do.
    slices: tuple[int, ...]
    time_ppm: tuple[int, ...]


@dataclass(frozen=True, eq=False)
class GpuNeeds:
    """The part of a request that concerns GPUs, which many requests share."""

    parts: tuple[ContainerNeeds, ...]
    order: tuple[int, ...]  # of the parts that need a GPU, the largest first
    least_ppm: int  # what it costs its pool on the largest cards that will do
    most_ppm: int  # and on the smallest
    nodes: Bools  # those with enough such cards
    costs_ppm: tuple[int, ...]  # on each type of card; 0 if it will not do
    smallest_card_slices: int  # as it was asked for


@dataclass(frozen=True, eq=False)
class ResourceRequest:
    requests: tuple[Request, ...]
    cards: GpuNeeds
    host_memory_mib: int
    cpu_milli: int
    nodes: Bools  # those that it may use, and that have the cards
    allowed: frozenset[str] | None  # as its pod has it


class ResourceRequests:
    def __init__(self, capacity: FreeCapacity) -> None:
        self._capacity = capacity
        self._card_sizes = sorted({card.slices_per_gpu for card in capacity.cards})
        self._card_counts = (capacity.card_types[:, :, None] == np.arange(len(capacity.cards))).sum(axis=1)
        self._pod_requests: dict[object, ResourceRequest] = {}
        self._cards: dict[object, GpuNeeds] = {}
        self._allowed: dict[frozenset[str], Bools] = {}

    def __len__(self) -> int:
        return len(self._pod_requests)

    def of(self, pod: PoolPod, smallest_card_slices: int = 0) -> ResourceRequest:
        return self._request(pod.parts, pod.nodes, smallest_card_slices, _NO_CARDS)

    def without(self, pod_request: ResourceRequest, barred: frozenset[int]) -> ResourceRequest:
        """The same, but not on these types of card."""
        return self._request(
            pod_request.requests, pod_request.allowed, pod_request.cards.smallest_card_slices, barred
        )

    def _request(
        self,
        parts: tuple[Request, ...],
        allowed: frozenset[str] | None,
        smallest_card_slices: int,
        barred: frozenset[int],
    ) -> ResourceRequest:
        key = parts, allowed, smallest_card_slices, barred
        if (pod_request := self._pod_requests.get(key)) is None:
            cards = self._cards_of(parts, smallest_card_slices, barred)
            nodes = cards.nodes if allowed is None else cards.nodes & self._mask(allowed)
            memory_mib, cpu_milli = (
                sum(part.host_memory_mib for part in parts),
                sum(part.cpu_milli for part in parts),
            )
            pod_request = self._pod_requests[key] = ResourceRequest(
                parts, cards, memory_mib, cpu_milli, nodes, allowed
            )
        return pod_request

    def within(
        self, pods: Sequence[PoolPod], pod_requests: list[ResourceRequest], headroom_ppm: float
    ) -> list[ResourceRequest]:
        """The same slices cost more on a smaller card, so a pool near its limit affords only large ones."""
        for size in self._card_sizes[1:]:
            if sum(pod_request.cards.most_ppm for pod_request in pod_requests) <= headroom_ppm:
                break
            pod_requests = [self.of(pod, size) for pod in pods]
        return pod_requests

    def reservation(
        self, pod_request: ResourceRequest, machine: NodeCapacity, gpus: Sequence[Sequence[FreeResources]]
    ) -> Reservation:
        placements = [
            Placement(request, machine.name, tuple([gpu.uuid for gpu in chosen]))
            for request, chosen in zip(pod_request.requests, gpus, strict=True)
        ]
        return self._capacity.reservation(tuple(placements))

    def _mask(self, names: frozenset[str]) -> Bools:
        if names not in self._allowed:
            self._allowed[names] = np.array([each.name in names for each in self._capacity.machines], bool)
        return self._allowed[names]

    def _cards_of(
        self, requests: tuple[Request, ...], smallest_card_slices: int, barred: frozenset[int]
    ) -> GpuNeeds:
        key = (
            barred,
            smallest_card_slices,
            *(
                (r.gpus, r.slices, r.time_ppm, r.models, r.card_slices, r.fraction_ppm, r.needs_nvlink)
                for r in requests
            ),
        )
        if key in self._cards:
            return self._cards[key]
        parts, least_ppm, most_ppm = [], 0, 0
        on_cards_ppm = [0] * len(self._capacity.cards)
        nodes = np.ones(len(self._capacity.machines), bool)
        for request in requests:
            usable = [
                card
                for card in self._capacity.cards
                if request.accepts(card) and card.slices >= request.slices
            ]
            # With no such card in the cluster the cost is a guess, which only colours the reason for waiting.
            likely = WHOLE_PPM if request.fraction_ppm else self._capacity.largest_card_slices
            guess = GpuType("", max(request.card_slices or (likely, request.slices)))
            largest = max(card.slices_per_gpu for card in usable or [guess])
            usable = [card for card in usable if card.slices_per_gpu >= min(smallest_card_slices, largest)]
            costs_ppm = {card: _cost_ppm(request, card) for card in usable or [guess]}
            least_ppm += max(cost for card, cost in costs_ppm.items() if card.slices_per_gpu == largest)
            most_ppm += max(costs_ppm.values())
            times = [NEVER] * len(on_cards_ppm)
            for index, card in enumerate(self._capacity.cards):
                if card in usable and index not in barred:
                    times[index] = request.time_ppm_on(card.slices)
                    on_cards_ppm[index] += costs_ppm[card]
            slices = tuple(request.slices_on(card.slices) for card in self._capacity.cards)
            parts.append(ContainerNeeds(request.gpus, request.slices, slices, tuple(times)))
            nodes &= self._card_counts @ (np.array(times) < NEVER) >= request.gpus
        order = sorted(
            (index for index, part in enumerate(parts) if part.gpus),
            key=lambda index: -parts[index].least_slices,
        )
        cards = self._cards[key] = GpuNeeds(
            tuple(parts), tuple(order), least_ppm, most_ppm, nodes, tuple(on_cards_ppm), smallest_card_slices
        )
        return cards


def _cost_ppm(request: Request, card: GpuType) -> int:
    time_ppm = (request.time_ppm or 0) * card.part_ppm // WHOLE_PPM
    return request.gpus * max(request.slices_on(card.slices) * card.part_ppm // card.slices, time_ppm)
