"""A node's report on its GPUs, which is the status of its GPUNode, and when a new one is worth a write."""

from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from datetime import datetime

from pydantic import Field

from fairslice.core.devices.gpus import Gpu
from fairslice.core.devices.links import NO_LINKS, Links
from fairslice.core.messages import Message
from fairslice.core.reports.profiles import Profile
from fairslice.core.requests.request import API
from fairslice.core.units import MIB, SLICE_BYTES, format_bytes

# The least time between two writes: for what decides fit, and for what only ranks.
FACTS_INTERVAL_S, USE_INTERVAL_S = 2.0, 10.0
# An unchanged report is written again, since readers trust it less as it ages.
HEARTBEAT_S = 60.0
# A smaller change, as a part of a GPU's time or memory, is no news.
NOTABLE = 0.1


class OpenStackMachine(Message):
    """What OpenStack says of a node."""

    instance: str | None = None
    ironic_node: str | None = None
    flavor: str | None = None
    zone: str | None = None
    host: str | None = None  # the same for nodes on one physical machine
    promised_gpus: int = 0
    missing_gpus: int = 0


class TenantReport(Message):
    """It names no pod, so that anyone may read a GPUNode."""

    pod_uid: str | None = None  # None until its owner is known
    container: str | None = None
    slices: int
    time_share: float
    busy: float = 0
    idle_seconds: int = 0  # 0 too if its work cannot be seen
    profile: Profile | None = None  # its outline


class GpuReport(Message):
    uuid: str
    index: int = 0
    model: str
    part: float = Field(default=1, ge=0.01, le=1)  # of a whole GPU; less for a MIG instance
    sharing: str = "turns"  # a `Sharing`, or one of a later release
    links: Links = NO_LINKS
    healthy: bool = True
    outage: str | None = None  # the kind of problem
    problem: str | None = None
    slowdowns: tuple[str, ...] = ()
    slices: int
    withheld_slices: int = 0
    reserved_slices: int = 0
    reserved_time: float = 0
    used_bytes: int = 0
    busy: float = 0  # the part of the time in which a kernel ran
    waiting: float = 0  # the mean number of tenants that waited for a turn
    tenants: tuple[TenantReport, ...] = ()

    @property
    def offered_slices(self) -> int:
        return self.slices - self.withheld_slices if self.healthy else 0

    def facts(self) -> object:
        tenants = [(each.pod_uid, each.container, each.slices, each.time_share) for each in self.tenants]
        return self.uuid, self.problem, self.offered_slices, self.links, tenants

    def use(self) -> list[float]:
        memory_part = self.used_bytes / max(self.slices * SLICE_BYTES, 1)
        return [
            memory_part,
            self.busy,
            self.waiting,
            len(self.slowdowns),
            *(each.busy for each in self.tenants),
        ]

    def has_woken_since(self, before: "GpuReport") -> bool:
        """A pod that is thought idle may be evicted. `before` has the same tenants."""
        pairs = zip(before.tenants, self.tenants, strict=True)
        return any(
            old.idle_seconds >= HEARTBEAT_S and new.idle_seconds < old.idle_seconds for old, new in pairs
        )

    def profiles(self) -> list[Profile | None]:
        return [each.profile for each in self.tenants]


class SkippedGpu(Message):
    index: int
    reason: str


class NodeReport(Message):
    reported_at: datetime
    # Empty and not None, so that a merge patch clears them.
    driver_version: str = ""
    driver_problem: str = ""
    api: str = ""  # device-plugin or dra. An agent that does not say uses the first.
    resizes: bool = False
    injection: str = ""  # an `Injection`, or one of a later release
    injection_note: str = ""
    gpus: tuple[GpuReport, ...] = ()
    skipped: tuple[SkippedGpu, ...] = ()
    machine: OpenStackMachine | None = Field(default=None, exclude=True)  # the controller writes it

    def is_stale(self, now: datetime) -> bool:
        return (now - self.reported_at).total_seconds() > 3 * HEARTBEAT_S

    def facts(self) -> object:
        driver = self.driver_version, self.driver_problem, self.injection, self.injection_note
        return driver, self.api, self.resizes, self.skipped, [gpu.facts() for gpu in self.gpus]

    def summary(self) -> dict[str, str]:
        """The columns of `kubectl get gpunodes`."""
        gpus, count = self.gpus, max(len(self.gpus), 1)
        total, reserved = (sum(g.slices for g in gpus), sum(g.reserved_slices for g in gpus))
        largest = max((g.offered_slices - g.reserved_slices for g in gpus), default=0)
        return {
            "models": ", ".join(dict.fromkeys(gpu.model for gpu in gpus)),
            "healthy": f"{sum(gpu.healthy for gpu in gpus)}/{len(gpus)}",
            "reservedMemory": f"{format_bytes(reserved * SLICE_BYTES)}/{format_bytes(total * SLICE_BYTES)}",
            "usedMemory": format_bytes(sum(gpu.used_bytes for gpu in gpus)),
            "largestFree": format_bytes(max(largest, 0) * SLICE_BYTES),
            "reservedTime": f"{sum(gpu.reserved_time for gpu in gpus) / count:.0%}",
            "busy": f"{sum(gpu.busy for gpu in gpus) / count:.0%}",
            "waiting": f"{sum(gpu.waiting for gpu in gpus):.1f}",
        }


def is_due(written: NodeReport | None, new: NodeReport, age_s: float) -> bool:
    """`age_s` is the time since `written` was."""
    if written is None or age_s >= HEARTBEAT_S:
        return True
    if written.facts() != new.facts():
        return age_s >= FACTS_INTERVAL_S
    return age_s >= USE_INTERVAL_S and any(
        before.profiles() != after.profiles()
        or after.has_woken_since(before)
        or differ(before.use(), after.use(), NOTABLE)
        for before, after in zip(written.gpus, new.gpus, strict=True)
    )


def differ(before: Iterable[float], after: Iterable[float], notable: float) -> bool:
    return any(abs(a - b) >= notable for a, b in zip(before, after, strict=True))


def labels_to_set(
    cards: Collection[Gpu], labels: Mapping[str, str], ours: Mapping[str, str], api: str = ""
) -> dict[str, str]:
    """Our label for the API, and NVIDIA's usual ones unless another has set them. `ours` are those we set
    before.

    NVIDIA's have room for one kind of card, so on a mixed node they describe the commonest.
    """
    api_label = {API: api} if api == "dra" or API in labels else {}
    if not cards:
        return {key: value for key, value in ours.items() if labels.get(key) == value} | api_label
    (model, usable_bytes), count = Counter((c.model, c.usable_bytes) for c in cards).most_common(1)[0]
    words = "".join(c if c.isascii() and (c.isalnum() or c in "._") else " " for c in model).split()
    wanted = {
        "nvidia.com/gpu.product": "-".join(words)[:63].strip("-._"),
        "nvidia.com/gpu.count": str(count),
        "nvidia.com/gpu.memory": str(usable_bytes // MIB),
    }
    return {
        key: value for key, value in wanted.items() if labels.get(key) in (None, ours.get(key))
    } | api_label
