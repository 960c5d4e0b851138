"""The GPUs of a node, and what NVML says of them."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from typing import Literal

from fairslice.core.devices.health import Examination
from fairslice.core.devices.links import NO_LINKS, Links
from fairslice.core.units import SLICE_BYTES

# Why a card takes no new containers: its own fault, an administrator's order, another plugin that offers
# it, a driver that is missing or released, a state folder that cannot be written, or containers that got it
# through the API that the node used before.
Outage = Literal["hardware", "cordon", "rival", "driver", "injection", "disk", "api"]

# Why its clocks are held down. A power cap is usual under load; `hardware` is a cut by half or more.
Slowdown = Literal["power_cap", "thermal", "power_brake", "hardware"]

# How its tenants share it: by turns, side by side under ceilings, or either way as the arbiter sees fit.
# The last two need an MPS server.
Sharing = Literal["turns", "mps", "hybrid"]

# Kept back for the context of an MPS server.
MPS_SERVER_BYTES = 2 * SLICE_BYTES

# The part of the host's memory that integrated GPUs offer. The rest is left to the programs that use them.
INTEGRATED_FRACTION = 0.5


@dataclass(frozen=True)
class Instance:
    """Which MIG instance a card is."""

    parent: str  # the UUID of the whole card
    gpu_instance: int
    compute_instance: int
    part: float  # of the whole card's multiprocessors


@dataclass(frozen=True)
class Sensors:
    """None is unknown."""

    busy_ratio: float | None = None  # the part of the last moments in which a kernel ran
    memory_busy_ratio: float | None = None  # and in which memory was read or written
    power_watts: float | None = None
    temperature_celsius: int | None = None
    slowdowns: frozenset[Slowdown] | None = None


@dataclass(frozen=True)
class Gpu:
    """A whole card, or a MIG instance, which has the `index` and `minor` of its parent."""

    uuid: str
    index: int  # NVML's when first seen since boot: it does not move when another card is lost
    minor: int  # of /dev/nvidia<minor>
    model: str
    usable_bytes: int  # without what the driver keeps for itself
    fault: str | None = None  # the outage, in words
    outage: Outage | None = None
    used_bytes: int | None = None  # None: unknown
    busy_ns: int = 0  # NVML's utilisation, summed since the agent began
    processes: Mapping[int, int] | None = field(default=None, hash=False)  # bytes by PID; None: unknown
    sensors: Sensors = Sensors()
    xids: Mapping[int, int] = field(default_factory=dict, hash=False)  # how often each came, since then
    instance: Instance | None = None
    sharing: Sharing = "turns"
    has_mps_server: bool = False
    integrated: bool = False  # it has no memory of its own, and `usable_bytes` is a part of the host's
    numa_node: int | None = None  # its memory is this NUMA node, which Linux may use too
    links: Links = NO_LINKS
    host_bytes: int = 0  # of `usable_bytes`, what Linux has taken, in whole slices

    @property
    def whole_uuid(self) -> str:
        return self.instance.parent if self.instance else self.uuid

    @property
    def slice_count(self) -> int:
        return self.usable_bytes // SLICE_BYTES

    def __str__(self) -> str:
        return f"GPU {self.index} ({self.uuid})"

    def less_host(self, taken_bytes: int) -> "Gpu":
        """Rounded down, or a few stray pages would keep a whole GPU from being given out."""
        return replace(self, host_bytes=max(0, taken_bytes) // SLICE_BYTES * SLICE_BYTES)

    def beside_server(self, sharing: Sharing, server: int | None) -> "Gpu":
        """What its MPS server leaves. Only what that takes beyond its allowance still shows as in use."""
        card = replace(self, sharing=sharing, usable_bytes=max(0, self.usable_bytes - MPS_SERVER_BYTES))
        if server is None or self.processes is None:
            return card
        allowed_bytes = min(self.processes[server], MPS_SERVER_BYTES)
        processes = {**self.processes, server: self.processes[server] - allowed_bytes}
        if not processes[server]:
            del processes[server]
        used_bytes = self.used_bytes and max(0, self.used_bytes - allowed_bytes)
        return replace(card, used_bytes=used_bytes, processes=processes, has_mps_server=True)


@dataclass(frozen=True)
class Skipped:
    index: int
    reason: str
    uuid: str | None = None  # None if NVML cannot open it
    examination: Examination | None = None  # if it is skipped for an error of NVML's, what that says of it
    model: str | None = None


def parse_name(value: object) -> int | str:
    """A GPU's index or UUID."""
    text = str(value).strip() if type(value) in (int, str) else ""
    if text.isascii() and text.isdigit() and len(text) < 10:
        return int(text)
    if text.upper().startswith("GPU-"):
        return "GPU-" + text[4:].lower()
    raise ValueError("name a GPU by its index or its UUID, as `nvidia-smi -L` shows them")


def is_named(index: int, uuid: str | None, names: Collection[int | str]) -> bool:
    return index in names or uuid in names


def is_chosen(
    index: int, uuid: str, include: Collection[int | str] | None, exclude: Collection[int | str]
) -> bool:
    return not is_named(index, uuid, exclude) and (include is None or is_named(index, uuid, include))


def is_instance(uuid: str) -> bool:
    return uuid.startswith("MIG-")
