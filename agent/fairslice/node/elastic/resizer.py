"""Follows tenants' requests for another guarantee, and tells them what came of it."""

from collections.abc import Callable

from fairslice.core.allocation.slices import count_reserved
from fairslice.core.elastic import resizing
from fairslice.core.elastic.processes import TenantMemory
from fairslice.core.elastic.resizing import ResizeStatus
from fairslice.core.tenants.tenant import Tenant
from fairslice.core.tenants.violations import WarningEvent
from fairslice.core.units import SLICE_BYTES, format_bytes
from fairslice.node.config import AgentConfig
from fairslice.node.devices.inventory import Inventory
from fairslice.node.tenants.frontend import PodSource, Warn
from fairslice.node.tenants.table import TenantTable


class Resizer:
    def __init__(
        self, table: TenantTable, inventory: Inventory, config: AgentConfig, pods: PodSource | None
    ) -> None:
        self.statuses: dict[str, ResizeStatus] = {}  # by tenant
        self.warn: Warn = lambda owner, warning: None
        self.on_resized: Callable[[], None] = lambda: None
        self.refusal = (
            resizing.KAI_REFUSAL
            if pods and config.mode == "kai"
            else ""
            if config.elastic.resize
            else resizing.OFF_REFUSAL
        )
        self._table, self._inventory, self._pods = table, inventory, pods
        self._has_controller = bool(pods) and config.mode == "controller"
        self._refused: dict[str, int] = {}  # the size of which each tenant was last told

    def preview(self, tenant: Tenant, memory: TenantMemory) -> tuple[Tenant, ResizeStatus]:
        free_bytes = {} if resizing.is_settled(tenant) else self._free_bytes(tenant)
        return resizing.resize(tenant, memory, free_bytes, self.refusal, self._has_controller)

    def review(self, tenant: Tenant, memory: TenantMemory) -> None:
        resized, status = self.preview(tenant, memory)
        before_bytes, size_bytes = (min(each.quota_bytes.values()) for each in (tenant, resized))
        if size_bytes > before_bytes and self._is_admitting():
            resized, size_bytes, status = (
                tenant,
                before_bytes,
                ResizeStatus("waiting", "a pod is starting on its node"),
            )
        self.statuses[tenant.name] = status
        self._table.update(resized)
        who, wanted_bytes = f"container {tenant.containers[0]}", resizing.target_bytes(tenant)
        if size_bytes != before_bytes:
            self.on_resized()
            sizes = f"{format_bytes(size_bytes)} of GPU memory, in place of {format_bytes(before_bytes)}"
            self.warn(
                tenant.owner, WarningEvent("GPUMemoryResized", f"{who} is now guaranteed {sizes}", "Normal")
            )
        if status.state != "refused":
            self._refused.pop(tenant.name, None)
        elif self._refused.get(tenant.name) != wanted_bytes:
            self._refused[tenant.name] = wanted_bytes
            message = f"{who} cannot grow to {format_bytes(wanted_bytes)} now, as {status.note}"
            self.warn(tenant.owner, WarningEvent("GPUResizeRefused", message))

    def forget(self, tenant: Tenant) -> None:
        self.statuses.pop(tenant.name, None)
        self._refused.pop(tenant.name, None)
        if tenant.elasticity.resized_bytes:
            self.on_resized()

    def _free_bytes(self, tenant: Tenant) -> dict[str, int]:
        cards, tenants = self._inventory.cards, self._table.tenants.values()
        return {
            gpu: (
                cards[gpu].slice_count - count_reserved(gpu, tenants) - self._inventory.withheld_slices[gpu]
            )
            * SLICE_BYTES
            for gpu in tenant.quota_bytes.keys() & cards.keys()
        }

    def _is_admitting(self) -> bool:
        """With no controller, the scheduler may have given the free slices to a pod that has yet to take
        them."""
        if not self._pods or self._has_controller:
            return False
        served = {tenant.pod_uid for tenant in self._table.tenants.values()}
        return any(
            pod.started_s is None and not pod.ended and pod.uid not in served
            for pod in self._pods.pods.values()
            if any(each.slice_count or each.claims for each in pod.containers.values())
        )
