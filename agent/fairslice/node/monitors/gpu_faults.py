"""Tells the administrator and the owners of pods what is wrong with the GPUs, and evicts if asked to."""

import time
from collections.abc import Hashable, Iterator
from dataclasses import replace

from fairslice.core.devices.gpus import Gpu
from fairslice.core.devices.maintenance import CORDON, RELEASE_DRIVER
from fairslice.core.errors import quoted
from fairslice.core.tenants.tenant import Owner, Tenant
from fairslice.core.tenants.violations import WarningEvent
from fairslice.core.units import SECOND
from fairslice.node.config import AgentConfig
from fairslice.node.devices.inventory import Inventory
from fairslice.node.monitors.event_throttle import EventThrottle, Trouble
from fairslice.node.state.store import Store
from fairslice.node.tenants.frontend import Frontend
from fairslice.node.tenants.table import TenantTable

UNHEALTHY, SLOWDOWN, MISSING = "GPUUnhealthy", "GPUSlowdown", "GPUDriverMissing"

# By reason; see `Trouble`.
PATIENCE_S = {SLOWDOWN: 3.0, MISSING: 3.0}
QUIET_S = {SLOWDOWN: 600.0}
SILENT_S = 7.0

_Finding = tuple[Owner | None, str, WarningEvent]  # whose, and what tells it from others of its reason


class GpuFaultMonitor:
    def __init__(
        self, table: TenantTable, inventory: Inventory, store: Store, frontend: Frontend, config: AgentConfig
    ) -> None:
        self._table, self._inventory, self._store = table, inventory, store
        self._throttle = EventThrottle(frontend)
        self._evict_after_s = config.evict_after.gpu_fault_seconds

    def review(self) -> None:
        now_s = time.monotonic()
        troubles: dict[Hashable, Trouble] = {
            (owner, which, each.reason): Trouble(
                owner, each, PATIENCE_S.get(each.reason, 0), QUIET_S.get(each.reason, 0)
            )
            for owner, which, each in self._findings()
        }
        self._throttle.follow(troubles, now_s)
        for key, (owner, warning, *_) in troubles.items():
            is_overdue = self._evict_after_s and self._throttle.lasted_s(key, now_s) >= self._evict_after_s
            if owner and warning.reason == UNHEALTHY and is_overdue:
                self._throttle.evict(owner, f"the GPU of container {owner.container} is unhealthy", now_s)
        for tenant in list(self._table.tenants.values()):
            self._consider_eviction(tenant, now_s)

    def _consider_eviction(self, tenant: Tenant, now_s: float) -> None:
        if tenant.minors and not tenant.misnumbered and tenant.is_renumbered(self._inventory.cards):
            self._table.update(tenant := replace(tenant, misnumbered=True))
        if not (owner := tenant.owner):
            return
        if self._inventory.maintenance.upgrading:
            self._throttle.evict(owner, "the GPU Operator is upgrading this node's driver", now_s)
        elif tenant.misnumbered:
            cause = f"the driver has renumbered the GPUs, so container {owner.container} would get another"
            self._throttle.evict(owner, cause, now_s)

    def _findings(self) -> Iterator[_Finding]:
        inventory, driver = self._inventory, self._inventory.driver
        if driver.released:
            resumption = (
                "It resumes after the GPU Operator's upgrade"
                if inventory.maintenance.upgrading
                else f"To resume, run `fairslice uncordon`, or remove the annotation {RELEASE_DRIVER}"
            )
            yield (
                None,
                "",
                WarningEvent("GPUDriverReleased", f"the agent has let go of the driver. {resumption}"),
            )
        elif driver.problem:
            yield (
                None,
                str(driver.problem),
                WarningEvent(MISSING, f"waiting for the driver: {driver.problem}"),
            )
        elif time.monotonic_ns() - inventory.heard_ns > SILENT_S * SECOND:
            message = "NVML does not answer. Quotas and turns hold, but a fault of a GPU would go unseen"
            yield None, "", WarningEvent("NVMLNotAnswering", message)
        if problem := self._store.disk.problem:
            yield (
                None,
                "",
                WarningEvent("GPUStateNotWritable", f"{problem}. No new container gets a GPU meanwhile"),
            )
        if problem := inventory.injection.problem:
            yield (
                None,
                problem,
                WarningEvent("GPUInjectionFailed", f"no container can be given a GPU: {problem}"),
            )
        for each in inventory.skipped:
            for owner in self._owners(each.uuid) if each.uuid and each.uuid not in inventory.cards else ():
                message = (
                    f"GPU {each.index} is no longer offered: {each.reason}. Container {owner.container} "
                    "stays on it, and may be unable to restart: delete the pod to move it"
                )
                yield owner, str(each.uuid), WarningEvent("GPUWithdrawn", message)
        names = {name for card in inventory.cards.values() for name in (card.index, card.whole_uuid)}
        for name in set(inventory.maintenance.cordoned) - names if names else ():
            message = f"{CORDON} names GPU {quoted(name)}, which this node does not offer"
            yield None, str(name), WarningEvent("InvalidGPUSettings", message)
        for card in inventory.cards.values():
            yield from self._of_card(card)

    def _of_card(self, card: Gpu) -> Iterator[_Finding]:
        if card.outage == "rival":
            message = f"{card} is not offered, since {card.fault}: stop that plugin, or exclude this GPU"
            yield None, card.uuid, WarningEvent("GPUOfferedTwice", message)
        if fault := self._inventory.health.faults.get(card.uuid):
            state = f"{card} is unhealthy: {fault.cause}"
            yield (
                None,
                card.uuid,
                WarningEvent(UNHEALTHY, f"{state}. It takes no new containers until it is found well"),
            )
            for owner in self._owners(card.uuid):
                advice = (
                    f"Container {owner.container} stays on it even if it restarts: delete the pod to move it"
                )
                yield owner, card.uuid, WarningEvent(UNHEALTHY, f"{state}. {advice}")
        if causes := sorted((card.sensors.slowdowns or frozenset()) - {"power_cap"}):
            message = f"{card} is slowed down ({', '.join(causes)}), and with it all who share it"
            for whose in (None, *self._owners(card.uuid)):
                yield (
                    whose,
                    card.uuid,
                    WarningEvent(SLOWDOWN, f"{message}: check its cooling and power supply"),
                )

    def _owners(self, gpu: str) -> list[Owner]:
        tenants = self._table.tenants.values()
        return [t.owner for t in tenants if t.owner and gpu in t.quota_bytes and not t.finished]
