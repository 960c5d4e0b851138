"""Which GPUs lend, who may borrow, and how much."""

from dataclasses import dataclass

from fairslice.core.devices.gpus import Gpu
from fairslice.core.elastic.processes import Obstacle
from fairslice.core.tenants.tenant import Tenant
from fairslice.core.units import SLICE_BYTES

# Before these, a container that sees only some of the GPUs, or any process on arm64, cannot be suspended.
FIRST_DRIVER, FIRST_ARM_DRIVER = 580, 595

_OBSTACLES: dict[int, str] = {
    Obstacle.HOST_MEMORY: "its memory limit leaves too little room for a copy of its GPU memory",
    Obstacle.NOT_WRAPPED: "a process of it began before it had a limit: restart the container",
    Obstacle.REHEARSAL: "a process of it could not be suspended when it began: restart the process",
    Obstacle.SHARED_MEMORY: "a process of it has managed, IPC, exported or imported memory",
    Obstacle.SECOND_DRIVER: "a process of it uses two copies of the driver",
    Obstacle.VERSION_1: "it began under an earlier release: restart the container",
}


@dataclass(frozen=True)
class SwapSpeed:
    """As the self-test measured it. This is stored on disk."""

    fixed_s: float = 0  # each way
    out_s_per_byte: float = 0
    in_s_per_byte: float = 0
    lag_s: float = 0  # until the agent saw the room in NVML

    def out_s(self, size_bytes: int) -> float:
        return self.fixed_s + self.out_s_per_byte * size_bytes + self.lag_s

    def in_s(self, size_bytes: int) -> float:
        return self.fixed_s + self.in_s_per_byte * size_bytes


def gpu_obstacle(card: Gpu, driver_version: str, is_arm: bool) -> str:
    """Why this GPU cannot lend, whatever a self-test would find."""
    major, first = driver_version.partition(".")[0], FIRST_ARM_DRIVER if is_arm else FIRST_DRIVER
    if card.instance:
        return "the driver cannot suspend a process on a MIG instance"
    if card.sharing != "turns":
        return "the driver cannot suspend a client of MPS"
    if card.integrated or card.numa_node is not None:
        return "its GPU shares memory with the host"
    if major.isdecimal() and int(major) < first:
        return f"loans need driver {first} or later, and its node has {driver_version}"
    return ""


def tenant_obstacle(tenant: Tenant, obstacle: int) -> str:
    """`obstacle` is that of its processes."""
    if len(tenant.quota_bytes) > 1:
        return "it has several GPUs"
    if tenant.elasticity.in_gang:
        return "it is in a gang, whose other members would wait while it slept"
    if tenant.share.latency_sensitive:
        return "it is latency-sensitive, and a wake takes seconds"
    return tenant.elasticity.barred or _OBSTACLES.get(obstacle, "")


def ceiling_bytes(tenant: Tenant, card: Gpu, max_ratio: float, speed: SwapSpeed, recall_s: float) -> int:
    """The most that it may hold. A wake needs one slice more, and a recall must fit its bound."""
    guarantee_bytes = tenant.quota_bytes[card.uuid]
    most_bytes = min(
        tenant.elasticity.request.limit_bytes,
        guarantee_bytes * max_ratio,
        (card.slice_count - 1) * SLICE_BYTES,
    )
    if speed.out_s_per_byte:
        most_bytes = min(most_bytes, (recall_s - speed.out_s(0)) / speed.out_s_per_byte)
    return max(guarantee_bytes, int(most_bytes) // SLICE_BYTES * SLICE_BYTES)
