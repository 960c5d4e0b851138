"""Tells the administrator and the owners of pods what is wrong with the GPUs, and evicts if asked to."""

import time
from collections.abc import Hashable, Iterator

from fairslice.core.devices.gpus import Card
from fairslice.core.devices.maintenance import CORDON, RELEASE_DRIVER
from fairslice.core.errors import quoted
from fairslice.core.tenants.tenant import Owner
from fairslice.core.tenants.violations import Complaint
from fairslice.core.units import SECOND
from fairslice.node.config import Config
from fairslice.node.monitors.event_throttle import Herald, Trouble
from fairslice.node.tenants.frontend import Front
from fairslice.node.tenants.table import Registry

UNHEALTHY, SLOWDOWN, MISSING = "GPUUnhealthy", "GPUSlowdown", "GPUDriverMissing"

# By reason; see `Trouble`.
PATIENCE_S = {SLOWDOWN: 3.0, MISSING: 3.0}
QUIET_S = {SLOWDOWN: 600.0}
SILENT_S = 7.0

_Finding = tuple[Owner | None, str, Complaint]  # whose, and what tells it from others of its reason


class Alarms:
    def __init__(self, registry: Registry, front: Front, config: Config) -> None:
        self._registry, self._herald = registry, Herald(front)
        self._evict_after_s = config.evict_after.gpu_fault_seconds

    def review(self) -> None:
        now_s = time.monotonic()
        troubles: dict[Hashable, Trouble] = {
            (owner, which, each.reason): Trouble(
                owner, each, PATIENCE_S.get(each.reason, 0), QUIET_S.get(each.reason, 0)
            )
            for owner, which, each in self._findings()
        }
        self._herald.follow(troubles, now_s)
        for key, (owner, complaint, *_) in troubles.items():
            is_overdue = self._evict_after_s and self._herald.lasted_s(key, now_s) >= self._evict_after_s
            if owner and complaint.reason == UNHEALTHY and is_overdue:
                self._herald.evict(owner, f"the GPU of container {owner.container} is unhealthy", now_s)

    def _findings(self) -> Iterator[_Finding]:
        inventory, driver = self._registry.inventory, self._registry.inventory.driver
        if driver.released:
            message = f"the agent has let go of the driver. To resume, remove the annotation {RELEASE_DRIVER}"
            yield None, "", Complaint("GPUDriverReleased", message)
        elif driver.problem:
            yield None, str(driver.problem), Complaint(MISSING, f"waiting for the driver: {driver.problem}")
        elif time.monotonic_ns() - inventory.heard_ns > SILENT_S * SECOND:
            message = "NVML does not answer. Quotas and turns hold, but a fault of a GPU would go unseen"
            yield None, "", Complaint("NVMLNotAnswering", message)
        if problem := self._registry.store.disk.problem:
            yield (
                None,
                "",
                Complaint("GPUStateNotWritable", f"{problem}. No new container gets a GPU meanwhile"),
            )
        names = {name for card in inventory.cards.values() for name in (card.index, card.whole_uuid)}
        for name in set(inventory.maintenance.cordoned) - names if names else ():
            message = f"{CORDON} names GPU {quoted(name)}, which this node does not offer"
            yield None, str(name), Complaint("InvalidGPUSettings", message)
        for card in inventory.cards.values():
            yield from self._of_card(card)

    def _of_card(self, card: Card) -> Iterator[_Finding]:
        if card.outage == "rival":
            message = f"{card} is not offered, since {card.fault}: stop that plugin, or exclude this GPU"
            yield None, card.uuid, Complaint("GPUOfferedTwice", message)
        if fault := self._registry.inventory.health.faults.get(card.uuid):
            state = f"{card} is unhealthy: {fault.cause}"
            yield (
                None,
                card.uuid,
                Complaint(UNHEALTHY, f"{state}. It takes no new containers until it is found well"),
            )
            for owner in self._owners(card):
                advice = (
                    f"Container {owner.container} stays on it even if it restarts: delete the pod to move it"
                )
                yield owner, card.uuid, Complaint(UNHEALTHY, f"{state}. {advice}")
        if causes := sorted((card.sensors.slowdowns or frozenset()) - {"power_cap"}):
            message = f"{card} is slowed down ({', '.join(causes)}), and with it all who share it"
            for whose in (None, *self._owners(card)):
                yield whose, card.uuid, Complaint(SLOWDOWN, f"{message}: check its cooling and power supply")

    def _owners(self, card: Card) -> list[Owner]:
        tenants = self._registry.tenants.values()
        return [t.owner for t in tenants if t.owner and card.uuid in t.quota_bytes and not t.finished]
