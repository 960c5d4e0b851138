"""What a pool could start now: the cluster's free room, cut to the pool's headroom."""

import math
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from fairslice.core.placement.cluster import Cluster
from fairslice.core.placement.model import WHOLE_PPM, GpuType, Ints
from fairslice.core.pools.model import Headroom, PoolStatus
from fairslice.core.reports.pool_views import ModelFigures, Opening, Openings, PoolView
from fairslice.core.units import SLICE_BYTES


class FreeRoom(NamedTuple):
    largest_slices: int
    empty_gpus: int


def free_room(cluster: Cluster, columns: Ints) -> dict[GpuType, FreeRoom]:
    types, slices, time_ppm = (
        each[:, columns] for each in (cluster.card_type, cluster.free_slices, cluster.free_time_ppm)
    )
    found = {}
    for index, card in enumerate(cluster.card_types):
        # A request that states no share takes its part of the memory, rounded down.
        free = np.minimum(slices, ((time_ppm + 1) * card.slices - 1) // WHOLE_PPM)[types == index]
        found[card] = FreeRoom(int(free.max(initial=0)), int((free == card.slices).sum()) * card.is_whole)
    return found


def view_of(status: PoolStatus, room: Mapping[GpuType, FreeRoom]) -> PoolView:
    def opening(model: str, kind: int) -> Opening:
        cards = [(card, room[card], each[kind]) for card, each in headroom.items() if card.model == model]
        slices = max(
            min(free.largest_slices, gpus * card.slices_per_gpu + 1e-3) for card, free, gpus in cards
        )
        whole = min(sum(free.empty_gpus for _, free, _ in cards), max(gpus for _, _, gpus in cards))
        return Opening(memory_bytes=int(slices) * SLICE_BYTES, whole_gpus=int(whole))

    headroom: dict[GpuType, Headroom] = {card: each for card, each in status.headroom.items() if card in room}
    return PoolView(
        guarantee=round(status.guarantee_gpus, 2),
        maximum=_finite(status.maximum_gpus),
        in_use=round(status.in_use_gpus, 2),
        borrowed=round(status.borrowed_gpus, 2),
        waiting=status.waiting,
        models=tuple(
            ModelFigures(
                model=model, guarantee=round(guarantee, 2), maximum=_finite(maximum), in_use=round(in_use, 2)
            )
            for model, (guarantee, maximum, in_use) in status.models.items()
        ),
        can_start=tuple(
            Openings(model=model, preemptible=opening(model, 0), non_preemptible=opening(model, 1))
            for model in sorted({card.model for card in headroom})
        ),
    )


def _finite(gpus: float) -> float | None:
    return round(gpus, 2) if math.isfinite(gpus) else None
