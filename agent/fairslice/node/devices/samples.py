"""What passes between the agent and its sampler, which are always of the same release."""

import pickle
import struct
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from fairslice.core.devices.gpus import Gpu, Skipped
from fairslice.core.devices.health import Examination
from fairslice.gpu.driver_files import DriverError
from fairslice.node.devices.cgroups import CgroupLimit

LENGTH = struct.Struct("=I")


@dataclass(frozen=True)
class SamplerConfig:
    """From the agent, at first and whenever it changes."""

    library: Path | None
    include: tuple[int | str, ...] | None
    exclude: tuple[int | str, ...]
    mig: bool
    indexes: Mapping[str, int]  # by UUID, those that were given out since boot
    limits: frozenset[CgroupLimit]
    interval_s: float
    integrated_fraction: float


@dataclass(frozen=True)
class Sample:
    """To the agent. A card's `xids` are those since the last sample."""

    driver_version: str
    cards: list[Gpu]
    examinations: dict[str, Examination]
    skipped: list[Skipped]


def frame(message: SamplerConfig | Sample | DriverError) -> bytes:
    data = pickle.dumps(message)
    return LENGTH.pack(len(data)) + data
