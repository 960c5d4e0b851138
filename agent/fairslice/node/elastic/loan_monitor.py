"""Counts and bills what loans do to each tenant, tells of their troubles, and contains them."""

from collections.abc import Callable, Hashable

from fairslice.core.elastic.members import Notice
from fairslice.core.elastic.processes import MemoryState, TenantMemory
from fairslice.core.tenants.tenant import Owner, Tenant
from fairslice.core.tenants.usage import Usage
from fairslice.core.tenants.violations import WarningEvent
from fairslice.core.units import SECOND, format_bytes
from fairslice.node.config import AgentConfig
from fairslice.node.devices.inventory import Inventory
from fairslice.node.elastic.self_test import SelfTests
from fairslice.node.tenants.frontend import Warn
from fairslice.node.tenants.table import TenantTable
from fairslice.node.tenants.usage_collector import UsageCollector

REPEAT_EVENT_S = 600.0
REPEAT_EVICTION_S = 30.0

STUCK = "it has failed to give a loan back"
LOST = "the driver has failed to wake a process of it"


def borrowed_bytes(tenant: Tenant, memory: TenantMemory) -> int:
    """What it uses of its GPU beyond its guarantee."""
    loans = (
        min(memory.used_bytes, each.held_bytes) - tenant.quota_bytes[each.gpu]
        for each in tenant.elasticity.allowances
    )
    return max([0, *loans])


class LoanMonitor:
    def __init__(
        self,
        table: TenantTable,
        usage: UsageCollector,
        inventory: Inventory,
        tests: SelfTests,
        config: AgentConfig,
    ) -> None:
        self.warn: Warn = lambda owner, warning: None
        self.evict: Callable[[Owner], None] = lambda owner: None
        self.woken_by: dict[str, str] = {}  # by tenant, the last call that woke it
        self._table, self._usage, self._inventory, self._tests = table, usage, inventory, tests
        self._evict_after_s = config.evict_after.recall_seconds
        self._quiet_until_s: dict[str, dict[Hashable, float]] = {}
        self._stuck_since_s: dict[str, float] = {}

    def hear(self, tenant: Tenant, notice: Notice, now_s: float) -> None:
        gpu = next(iter(tenant.quota_bytes))
        if notice.kind == "suspended":
            self._usage.meter.add(tenant, gpu, Usage(suspensions=1))
            size = format_bytes(tenant.elasticity.allowances[0].size_bytes)
            text = (
                f"has given back its loan, and its {size} of GPU memory wait on the host until its next "
                "CUDA call"
            )
            self._tell(tenant, WarningEvent("GPUSuspended", text, "Normal"), now_s)
        elif notice.kind == "woken":
            self._usage.meter.add(tenant, gpu, Usage(wake_ns=round(notice.amount * SECOND)))
            self._usage.accounting.add(tenant, gpu, "wake", notice.amount)
        elif notice.kind == "stuck":
            self._table.update(tenant.with_elasticity(barred=tenant.elasticity.barred or STUCK))
            text = (
                "did not give back its loan, as it is stopped, its work does not end, or it could not be "
                "suspended"
            )
            self._tell(tenant, WarningEvent("GPURecallFailed", f"{text}. It is lent no more"), now_s)

    def follow(
        self, tenant: Tenant, memory: TenantMemory, problem: str, elapsed_s: float, now_s: float
    ) -> None:
        gpu, own = next(iter(tenant.quota_bytes)), tenant.elasticity
        self._usage.accounting.add(
            tenant, gpu, "borrowed_memory_byte", borrowed_bytes(tenant, memory) * elapsed_s
        )
        self._usage.accounting.add(tenant, gpu, "suspended", elapsed_s * (own.phase == "suspended"))
        if own.phase != "awake" and memory.woken_by:
            self.woken_by[tenant.name] = memory.woken_by
        if MemoryState.LOST in memory.states and own.barred != LOST:
            self._table.update(tenant.with_elasticity(barred=LOST))
            text = (
                "has a process that the driver could not wake. Its GPU memory is lost, and its CUDA calls "
                "fail"
            )
            self._tell(tenant, WarningEvent("GPUWakeFailed", f"{text}: restart it"), now_s)
            if card := self._inventory.cards.get(gpu):
                self._tests.stop_lending(card, "its GPU's driver has failed to wake a process")
        elif problem and not own.barred and own.request.limit_bytes:
            self._tell(
                tenant, WarningEvent("GPULoansUnavailable", f"cannot borrow GPU memory, as {problem}"), now_s
            )
        self._consider_eviction(tenant, memory, now_s)

    def forget(self, tenant: Tenant) -> None:
        for known in (self.woken_by, self._quiet_until_s, self._stuck_since_s):
            known.pop(tenant.name, None)

    def _consider_eviction(self, tenant: Tenant, memory: TenantMemory, now_s: float) -> None:
        """Only while its loan keeps another container from its guarantee."""
        if not (self._evict_after_s and tenant.owner):
            return
        gpu = next(iter(tenant.quota_bytes))
        loan = tenant.elasticity.allowance_on(gpu)
        is_stuck = (
            loan and loan.held_bytes > tenant.quota_bytes[gpu] and (loan.is_stuck or not memory.can_sleep)
        )
        if not is_stuck or not any(
            (other := each.elasticity.allowance_on(gpu))
            and other.phase == "awake"
            and other.size_bytes < each.quota_bytes[gpu]
            for each in self._table.tenants.values()
        ):
            self._stuck_since_s.pop(tenant.name, None)
        elif now_s - self._stuck_since_s.setdefault(tenant.name, now_s) >= self._evict_after_s:
            text = "keeps a loan that another container's guarantee needs, so its pod is evicted"
            if self._tell(tenant, WarningEvent("GPUEviction", text), now_s, REPEAT_EVICTION_S):
                self.evict(tenant.owner)

    def _tell(
        self, tenant: Tenant, event: WarningEvent, now_s: float, quiet_s: float = REPEAT_EVENT_S
    ) -> bool:
        """The message goes on from the container's name. A lasting cause is told once."""
        quiet_until_s, lasts = (
            self._quiet_until_s.setdefault(tenant.name, {}),
            event.reason == "GPULoansUnavailable",
        )
        key = event if lasts else event.reason
        if not tenant.owner or now_s < quiet_until_s.get(key, 0):
            return False
        quiet_until_s[key] = float("inf") if lasts else now_s + quiet_s
        message = f"container {tenant.owner.container} {event.message}"
        self.warn(tenant.owner, WarningEvent(event.reason, message, event.kind))
        return True
