"""The things that placement talks about: nodes, requests, and where a request was put."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from fairslice.core.devices.links import NO_LINKS, Links

Ints = NDArray[np.int64]
Floats = NDArray[np.float64]
Bools = NDArray[np.bool_]

# All of a GPU's time, in parts per million. Whole numbers, so that a release undoes its reservation exactly.
WHOLE_PPM = 1_000_000
# All of a GPU, in the coarser unit in which policies weigh sizes. Fit is never decided in it.
WHOLE_MILLI = 1_000
# The time that a request needs of a GPU that it does not accept: more than there is.
NEVER = WHOLE_PPM + 1


class GpuType(NamedTuple):
    model: str
    slices: int
    part_ppm: int = WHOLE_PPM  # of a whole GPU; less for a MIG instance

    @property
    def is_whole(self) -> bool:
        return self.part_ppm == WHOLE_PPM

    @property
    def slices_per_gpu(self) -> int:
        """How many of its slices a pool gets for the price of one GPU."""
        return self.slices * WHOLE_PPM // self.part_ppm


class GpuCapacity(NamedTuple):
    uuid: str
    model: str
    slices: int
    part_ppm: int = WHOLE_PPM
    links: Links = NO_LINKS

    @property
    def type(self) -> GpuType:
        return GpuType(self.model, self.slices, self.part_ppm)


class Load(NamedTuple):
    """What a newcomer would meet on a GPU."""

    work: float = 0  # the part of the GPU that its tenants would take if none had to wait; it may pass 1
    side_by_side: bool = False
    has_ceilings: bool = False  # each has its share of the multiprocessors, and no more


@dataclass(frozen=True)
class Node:
    name: str
    cpu_milli: int
    host_memory_mib: int
    gpus: tuple[GpuCapacity, ...]  # only those that may take new pods


class Request(NamedTuple):
    """What one pod needs of one node. `slices` and `time_ppm` are needed on each of `gpus` distinct GPUs."""

    cpu_milli: int = 0
    host_memory_mib: int = 0
    gpus: int = 1  # 0 for a pod that takes only CPU and host memory
    slices: int = 0
    time_ppm: int | None = None  # None: its part of the card's memory
    models: frozenset[str] = frozenset()  # empty: any
    card_slices: frozenset[int] = frozenset()  # the sizes of card that will do; empty: any
    latency_sensitive: bool = False
    fraction_ppm: int = 0  # if set, it needs this part of whichever card it gets, and `slices` is the least
    needs_nvlink: bool = False  # its GPUs must be of one NVLink group

    def slices_on(self, card_slices: int) -> int:
        return max(self.slices, card_slices * self.fraction_ppm // WHOLE_PPM)

    def accepts(self, card: GpuType) -> bool:
        if self.fraction_ppm and not (
            card.is_whole and card.slices * self.fraction_ppm // WHOLE_PPM >= self.slices
        ):
            return False
        if self.gpus > 1 and not card.is_whole:  # CUDA uses a MIG instance only by itself
            return False
        return card.model in (self.models or {card.model}) and card.slices in (
            self.card_slices or {card.slices}
        )

    def time_ppm_on(self, card_slices: int) -> int:
        # Rounded down, so that what fits by memory also fits by time.
        if self.time_ppm is not None:
            return self.time_ppm
        return (self.slices_on(card_slices) if self.fraction_ppm else self.slices) * WHOLE_PPM // card_slices

    def milli_on(self, card_slices: int) -> int:
        """Its size on such a card: the larger of its parts of memory and of time."""
        ppm = max(self.slices_on(card_slices) * WHOLE_PPM // card_slices, self.time_ppm or 0)
        return ppm * WHOLE_MILLI // WHOLE_PPM


class Placement(NamedTuple):
    request: Request
    node: str
    gpus: tuple[str, ...]  # UUIDs
