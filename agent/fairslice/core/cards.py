"""The GPUs of a node, and what their faults mean."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field

from fairslice.core.units import SLICE_BYTES

# Xids that blame a program (an illegal address, a time-out) or only report a repair that worked.
HARMLESS_XIDS = frozenset({13, 31, 43, 45, 63, 68, 94, 109})


@dataclass(frozen=True)
class Card:
    uuid: str
    index: int  # NVML's, as nvidia-smi shows it
    minor: int  # of /dev/nvidia<minor>
    model: str
    usable_bytes: int  # without what the driver keeps for itself
    fault: str | None = None
    used_bytes: int = 0
    busy_ns: int = 0  # NVML's utilisation, summed since the agent began
    processes: Mapping[int, int] | None = field(default=None, hash=False)  # bytes by PID; None: unknown

    @property
    def slice_count(self) -> int:
        return self.usable_bytes // SLICE_BYTES


@dataclass(frozen=True)
class Skipped:
    index: int
    reason: str


def is_named(index: int, uuid: str | None, names: Collection[int | str]) -> bool:
    return index in names or uuid in names
