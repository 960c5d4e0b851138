"""What a front end makes of a request: so many bytes on each of some GPUs."""

from collections.abc import Collection, Mapping
from typing import NamedTuple

from fairslice.core.devices.gpus import Gpu
from fairslice.core.units import SLICE_BYTES


class Grant(NamedTuple):
    gpu: str  # its UUID
    size_bytes: int


def memory_part(grants: Collection[Grant], cards: Mapping[str, Gpu], in_slices: bool) -> float:
    """The least part that these are of any of their GPUs. Slices leave a little of each GPU over, which
    counts only for grants that are not made `in_slices`."""
    known = [(cards[gpu], size_bytes) for gpu, size_bytes in grants if gpu in cards]
    return min(
        (size / (card.slice_count * SLICE_BYTES if in_slices else card.usable_bytes) for card, size in known),
        default=0,
    )
