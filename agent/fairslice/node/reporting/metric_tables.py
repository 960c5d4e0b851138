"""The agent's metrics. After a change, run `python -m hack.generate.metrics_reference`."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple, get_args

from fairslice.core.accounting.attribution import Attribution
from fairslice.core.accounting.bills import Item, Payer
from fairslice.core.accounting.meter import UsageAccount
from fairslice.core.devices.gpus import Gpu, Slowdown
from fairslice.core.reports.pod_reports import ElasticMemory
from fairslice.core.tenants.usage import HAND_OVER_BOUNDS_NS, KERNEL_BOUNDS_NS, Histogram, Usage
from fairslice.core.tenants.violations import UnenforcedProcess
from fairslice.core.units import SECOND
from fairslice.service.exposition import Row, Table


class LiveContainer(NamedTuple):
    usage: Usage  # without that of the account's ended tenants
    uids: Mapping[str, int]
    workload: str
    limit_bytes: int
    time_share: float
    time_limit: float
    received_ratio: float | None
    elastic: Sequence[ElasticMemory]


class GpuState(NamedTuple):
    card: Gpu
    withheld_slices: int
    charged_bytes: int
    attribution: Attribution
    fairness: float
    kernels: Histogram
    hand_overs: Histogram


class AgentState(NamedTuple):
    conditions: Mapping[str, bool]
    tenants: int
    unidentified_tenants: int
    sample_age_s: float
    arbiter_restarts: int


def _one(_: object) -> int:
    return 1


def _of_loans(container: LiveContainer, field: str) -> float | None:
    """Only containers that may borrow have these series."""
    values = [getattr(each, field) for each in container.elastic if each.ceiling_bytes]
    return sum(values) if values else None


def _slowdowns(gpu: GpuState) -> dict[str, bool] | None:
    slowdowns = gpu.card.sensors.slowdowns
    return None if slowdowns is None else {cause: cause in slowdowns for cause in get_args(Slowdown)}


def _unattributed_bytes(gpu: GpuState) -> int | None:
    return None if gpu.card.used_bytes is None else max(0, gpu.card.used_bytes - gpu.charged_bytes)


def _seconds_by_nvml(gpu: GpuState, duration_ns: int) -> float | None:
    """NVML does not tell how busy a MIG instance is."""
    return None if gpu.card.instance else duration_ns / SECOND


# fmt: off
CONTAINER_TOTALS = Table[Usage]("fairslice_container_", UsageAccount._fields, [
    Row("gpu_seconds_total", "The time in which its own work ran.", lambda u: u.gpu_ns / SECOND),
    Row("wait_seconds_total", "Time that it lost against running alone.", lambda u: u.wait_ns / SECOND),
    Row("memory_refusals_total", "Allocations refused at the quota.", lambda u: u.refusals),
])

# These end with their container. A node that runs many short Jobs has thousands that have ended.
LIVE_CONTAINER_TOTALS = Table[Usage]("fairslice_container_", UsageAccount._fields, [
    Row("throttled_seconds_total", "The part of the waiting that its own time limit caused.",
        lambda u: u.throttled_ns / SECOND),
    Row("entitled_seconds_total", "GPU time that it was due, given who else had work. 0 on whole GPUs.",
        lambda u: u.entitled_ns / SECOND),
    Row("dropped_connections_total", "Connections that the arbiter closed, as faulty or too many.",
        lambda u: u.dropped_connections),
])

CONTAINERS = Table[LiveContainer]("fairslice_container_", UsageAccount._fields, [
    Row("info", "1. The UID tells a pod from an earlier one of the same name.", lambda c: c.uids, by="uid"),
    Row("workload_info", "1. Its workload, as bills name it.", lambda c: {c.workload: 1}, by="workload"),
    Row("memory_limit_bytes", "The memory quota: its guarantee, without any loan.", lambda c: c.limit_bytes),
    Row("memory_used_bytes", "GPU memory charged to the quota.", lambda c: c.usage.used_bytes),
    Row("memory_unseen_bytes", "The part of the used memory that only NVML shows.",
        lambda c: c.usage.unseen_bytes),
    Row("memory_peak_bytes", "The most memory that it has used.", lambda c: c.usage.peak_bytes),
    Row("memory_borrowed_bytes", "GPU memory in use beyond the quota. This and the next three need a limit.",
        lambda c: _of_loans(c, "borrowed_bytes")),
    Row("memory_suspended_bytes", "The part of the used memory that is on the host while it is suspended.",
        lambda c: _of_loans(c, "suspended_bytes")),
    Row("suspensions_total", "Times that it was suspended.", lambda c: _of_loans(c, "suspensions")),
    Row("wake_seconds_total", "Time for which its calls waited for a wake.",
        lambda c: _of_loans(c, "wake_seconds")),
    Row("time_share_ratio", "The guaranteed part of the GPU's time.", lambda c: c.time_share),
    Row("time_limit_ratio", "The most of the GPU's time that it may use.", lambda c: c.time_limit),
    Row("time_drift_ratio", "Time received over time entitled, less 1, lately. Absent while it has no work.",
        lambda c: None if c.received_ratio is None else c.received_ratio - 1),
    Row("kernel_running_seconds", "How long its oldest unfinished kernel has run.",
        lambda c: c.usage.running_ns / SECOND),
])

GPUS = Table[GpuState]("fairslice_gpu_", ["gpu"], [
    Row("healthy", "1 if its slices are on offer.", lambda g: not g.card.fault),
    Row("out_of_service", "1 while they are not: hardware, cordon, rival, driver, injection, disk or api.",
        lambda g: {g.card.outage: 1} if g.card.outage else None, by="cause"),
    Row("xids_total", "Xids that the driver reported.", lambda g: g.card.xids, by="xid"),
    Row("slices", "Slices that it has.", lambda g: g.card.slice_count),
    Row("withheld_slices", "Free slices that are not offered, since their memory is in use.",
        lambda g: g.withheld_slices),
    Row("memory_total_bytes", "Memory, without the driver's reserve.", lambda g: g.card.usable_bytes),
    Row("memory_used_bytes", "Memory in use, by NVML.", lambda g: g.card.used_bytes),
    Row("unattributed_memory_bytes", "Memory in use that is charged to no container.", _unattributed_bytes),
    Row("busy_seconds_total", "Time in which a kernel ran, summed from NVML's samples.",
        lambda g: _seconds_by_nvml(g, g.card.busy_ns)),
    Row("unattributed_seconds_total", "Busy time that is charged to no container.",
        lambda g: _seconds_by_nvml(g, g.attribution.unattributed_ns)),
    Row("charged_idle_seconds_total", "Time charged to containers in which no kernel ran.",
        lambda g: _seconds_by_nvml(g, g.attribution.charged_idle_ns)),
    Row("utilization_ratio", "The part of NVML's last sample in which a kernel ran.",
        lambda g: g.card.sensors.busy_ratio),
    Row("memory_bandwidth_utilization_ratio", "The part of that sample in which memory was read or written.",
        lambda g: g.card.sensors.memory_busy_ratio),
    Row("power_watts", "Power drawn.", lambda g: g.card.sensors.power_watts),
    Row("temperature_celsius", "Temperature of the die.", lambda g: g.card.sensors.temperature_celsius),
    Row("slowed", "1 while this holds its clocks down: power_cap, thermal, power_brake or hardware.",
        _slowdowns, by="cause"),
    Row("fairness_ratio", "Jain's index of time received over time entitled, lately. 1 is fair.",
        lambda g: g.fairness),
    Row("kernel_seconds", "Lengths of kernels: timed for some launches, and assumed for the rest.",
        lambda g: g.kernels, bounds_ns=KERNEL_BOUNDS_NS),
    Row("hand_over_seconds", "How long the next holder waited for the last one's work to drain.",
        lambda g: g.hand_overs, bounds_ns=HAND_OVER_BOUNDS_NS),
    Row("processes_known", "1 if NVML lists its processes. Unenforced ones cannot be seen otherwise.",
        lambda g: g.card.processes is not None),
])

GPU_NAMES = Table[None]("fairslice_gpu_", ["gpu", "index", "model", "sharing"], [
    Row("info", "1 for each GPU or MIG instance. It is shared by turns, mps or hybrid.", _one),
])

SKIPPED = Table[None]("fairslice_gpu_", ["index", "reason"], [
    Row("skipped", "1 for a GPU that fairslice does not use.", _one),
])

UNENFORCED = Table[Sequence[UnenforcedProcess]]("fairslice_gpu_", ["namespace", "pod", "container", "gpu"], [
    Row("unenforced_processes", "Processes that the interposer does not hold. The host's have no container.",
        len),
    Row("unenforced_memory_bytes", "The memory of unenforced processes.",
        lambda unenforced: sum(process.used_bytes for process in unenforced)),
])

BILLS = Table[Mapping[Item, float]]("fairslice_pool_", Payer._fields, [
    Row("reserved_gpu_seconds_total", "Time held, times the larger of a container's memory and time parts.",
        lambda bill: bill["reserved"]),
    Row("used_gpu_seconds_total", "The time in which its containers' work ran.", lambda bill: bill["used"]),
])

LOAN_BILLS = Table[Mapping[Item, float]]("fairslice_pool_", Payer._fields, [
    Row("borrowed_memory_byte_seconds_total", "GPU memory used beyond quotas, times how long.",
        lambda bill: bill["borrowed_memory_byte"]),
    Row("suspended_seconds_total", "Time that its containers were suspended.",
        lambda bill: bill["suspended"]),
    Row("wake_seconds_total", "Time for which their calls waited for a wake.", lambda bill: bill["wake"]),
])

AGENT_VERSIONS = Table[None]("fairslice_agent_", ["version", "driver_version"], [Row("info", "1.", _one)])

AGENT = Table[AgentState]("fairslice_agent_", [], [
    Row("up", "1 if this part works: arbiter, gpus, nvml, disk, mps, kubelet, api_server or local_api.",
        lambda a: a.conditions, by="part"),
    Row("tenants", "Allocations held.", lambda a: a.tenants),
    Row("unidentified_tenants", "Allocations of no known container.", lambda a: a.unidentified_tenants),
    Row("sample_age_seconds", "Time since NVML last answered.", lambda a: a.sample_age_s),
    Row("arbiter_restarts_total", "Restarts of the arbiter.", lambda a: a.arbiter_restarts),
])
# fmt: on
