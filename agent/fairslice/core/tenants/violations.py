"""Where limits have lapsed: memory that the hooks do not hold, and kernels that do not end."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Literal

from fairslice.core.devices.gpus import Gpu
from fairslice.core.tenants.tenant import Owner, Tenant
from fairslice.core.tenants.usage import Usage
from fairslice.core.units import MIB, SECOND, format_bytes

# A context's size is an estimate until NVML has been read, so a full tenant can be a little over.
SLACK_BYTES = 32 * MIB

OVER_QUOTA, LONG_KERNEL = "GPUMemoryOverQuota", "LongGPUKernel"


@dataclass(frozen=True)
class WarningEvent:
    reason: str  # of the Event
    message: str
    kind: Literal["Warning", "Normal"] = "Warning"


FILES_LOST = WarningEvent(
    "GPUStateRebuilt",
    "the container's files on the node were lost. Processes that began before keep their memory quota but "
    "take no turns, and later ones are not held: restart the container, if it is running",
)


@dataclass(frozen=True)
class UnenforcedProcess:
    """A process that NVML sees on a GPU and that the interposer does not hold."""

    gpu: str
    pid: int
    used_bytes: int
    owner: Owner | None = None  # None: it is in no container that we know
    tenant: str | None = None  # its container's, if that has slices of this GPU

    def warning(self) -> WarningEvent:
        if self.tenant:
            cause = (
                "no quota or turn holds it: it is a static or musl program, or it bypasses /etc/ld.so.preload"
            )
        else:
            cause = "it has no slices there, so the slices whose memory it holds are withheld"
        where = f" in container {self.owner.container}" if self.owner else ""
        message = f"process {self.pid}{where} uses {format_bytes(self.used_bytes)} of {self.gpu}, and {cause}"
        return WarningEvent("GPUProcessNotEnforced", message)


def overdraft_bytes(tenant: Tenant, gpu: str, usage: Usage) -> int:
    over_bytes = usage.used_bytes - tenant.allowed_bytes(gpu)
    # A whole GPU is a little more than its slices.
    return over_bytes if over_bytes > SLACK_BYTES and not tenant.exempt else 0


def met_mps_limit(tenant: Tenant, card: Gpu, usage: Usage) -> bool:
    """Under MPS the driver holds a container to its quota too, and counts a context or a module before we
    do. So its refusal means a full GPU only if the others there leave less than the quota."""
    others_bytes = (card.used_bytes or 0) - usage.used_bytes
    return bool(tenant.mps_gpu) and others_bytes + tenant.quota_bytes[card.uuid] <= card.usable_bytes


def _who(tenant: Tenant) -> str:
    return f"container {tenant.owner.container}" if tenant.owner else "the container"


def current_violations(
    tenant: Tenant, usages: Mapping[str, Usage], long_kernel_s: float
) -> Iterator[WarningEvent]:
    """What is wrong with a tenant now. `usages` is by GPU."""
    who = _who(tenant)
    for gpu, usage in usages.items():
        if overdraft_bytes(tenant, gpu, usage):
            used, quota = format_bytes(usage.used_bytes), format_bytes(tenant.quota_bytes[gpu])
            yield WarningEvent(
                OVER_QUOTA,
                f"{who} holds {used} of {gpu}, over its quota of {quota}; {format_bytes(usage.unseen_bytes)} "
                "of that is modules, stacks or other memory that cannot be refused: ask for more slices",
            )
    if missed := max(usage.outside_mps for usage in usages.values()):
        if tenant.mps_gpu:
            cause = (
                "they could not reach its daemon when they started. Once that runs, delete the pod. If the "
                "node has the Event MPSSingleUser, only root can reach it"
            )
        else:
            cause = "that serves only containers with one GPU"
        yield WarningEvent(
            "MPSMissed", f"{who} has processes ({missed}) that take turns, and do not run under MPS: {cause}"
        )
    running_s = max(usage.running_ns for usage in usages.values()) / SECOND
    if running_s >= long_kernel_s:
        yield WarningEvent(
            LONG_KERNEL,
            f"{who} has a kernel that has run for {running_s:.0f} s. It cannot be withdrawn, so neighbours "
            "are slowed, and the container repays the time afterwards",
        )


def refusal_event(tenant: Tenant, usage: Usage, new_refusals: int) -> WarningEvent:
    who = _who(tenant)
    return WarningEvent(
        "GPUMemoryRefused",
        f"{who} was refused {format_bytes(usage.refused_bytes)} of GPU memory (refusals since the last "
        f"report: {new_refusals}). Its quota is {format_bytes(sum(tenant.quota_bytes.values()))}, which "
        "includes each process's CUDA context: use less, or ask for more slices",
    )


def shortage_event(tenant: Tenant, gpu: str) -> WarningEvent:
    return WarningEvent(
        "GPUMemoryShort",
        f"the driver refused {_who(tenant)} memory that is within its quota, since {gpu} is full. Something "
        "there holds more than it was given: see the Events GPUMemoryOverQuota and GPUProcessNotEnforced",
    )
