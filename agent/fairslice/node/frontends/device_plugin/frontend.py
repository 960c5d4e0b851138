"""Tenants under Kubernetes: admitted for the kubelet, and then left to the reconciler."""

import asyncio
import logging
from collections.abc import Collection

from fairslice.core.allocation import owners
from fairslice.core.tenants.edits import ContainerEdits
from fairslice.core.tenants.tenant import Owner
from fairslice.core.tenants.violations import WarningEvent
from fairslice.kubelet.plugin import DevicePlugin
from fairslice.node.config import AgentConfig
from fairslice.node.devices import cgroups
from fairslice.node.frontends.device_plugin.allocators import SliceAllocator, TicketAllocator
from fairslice.node.frontends.device_plugin.conflicts import PluginConflicts
from fairslice.node.frontends.device_plugin.reconciler import Reconciler
from fairslice.node.tenants.frontend import PodSource
from fairslice.node.tenants.injection import add_mps, container_edits, ticket_edits
from fairslice.node.tenants.table import Registry

log = logging.getLogger(__name__)

# Allocate answers then even if the disk has not. The container cannot start until its files are there.
STORE_PATIENCE_S = 0.5
RIVAL_PATIENCE_S = 1.0
# How long a container that is confirmed before it starts waits for its files.
FILES_PATIENCE_S = 5.0

_SECOND_AGENT = WarningEvent(
    "GPUOfferedTwice", "another fairslice agent serves this node's kubelet, so this one waits for it to end"
)
_DISPLACED = WarningEvent(
    "GPUOfferedTwice",
    "the kubelet's slices are not those that the agent offers, so it registers again. If this goes on, stop "
    "the other plugin that uses the same resource name",
)


class DevicePluginFrontend:
    def __init__(self, registry: Registry, config: AgentConfig, source: PodSource) -> None:
        self._registry = registry
        self._config = config
        self._source = source
        # A ticket has no quota until its pod is known, so its container must wait for that.
        beneath_kai = config.mode == "kai"
        self._offer = (
            TicketAllocator(registry)
            if beneath_kai
            else SliceAllocator(registry, config, lambda: source.pods)
        )
        self._plugin = DevicePlugin(
            self, self._offer.resource, config.kubelet_root, beneath_kai or config.confirm_before_start
        )
        self._reconciler = Reconciler(registry, config, source, self._offer, self)

    def conditions(self) -> dict[str, bool]:
        return {"kubelet": self._plugin.registered, "api_server": self._source.synced}

    def on_offer_changed(self) -> None:
        self._plugin.announce()

    def owner_of(self, pid: int) -> Owner | None:
        return owners.by_cgroup(cgroups.of_process(pid), self._source.pods.values())

    def may_learn_owner(self, pid: int) -> bool:
        # A pod's status names a container only once all its containers have started and their hooks have run.
        return cgroups.is_in_container(pid)

    def warn(self, owner: Owner | None, warning: WarningEvent) -> None:
        log.warning("%s: %s", owner or "this node", warning.message)
        self._source.warn(owner, warning)

    def evict(self, owner: Owner) -> None:
        self._source.evict(owner)

    async def run(self) -> None:
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self._source.run(self._reconciler.wake))
            await self._registry.inventory.settled.wait()
            self._reconciler.recover()
            if self._config.mode != "kai":  # beneath KAI, NVIDIA's plugin offers the cards and we do not
                conflicts = PluginConflicts(
                    self._registry.inventory, self._plugin, self._config, self._on_displaced
                )
                await asyncio.wait([tasks.create_task(conflicts.look())], timeout=RIVAL_PATIENCE_S)
                tasks.create_task(conflicts.run())
            tasks.create_task(self._plugin.run(lambda: self.warn(None, _SECOND_AGENT)))
            await self._reconciler.run()

    def _on_displaced(self) -> None:
        self.warn(None, _DISPLACED)
        self._plugin.register_anew()

    # What the device plugin serves

    def health(self) -> dict[str, bool]:
        return self._offer.health()

    async def prefer(self, available: Collection[str], required: Collection[str], count: int) -> list[str]:
        return await self._offer.prefer(available, required, count)

    async def allocate(self, ids: Collection[str]) -> ContainerEdits:
        registry, inventory = self._registry, self._registry.inventory
        tenant = self._offer.admit(ids)
        folder, driver = registry.store.folder(tenant.name), inventory.driver.files
        if self._config.mode == "kai":
            edits = ticket_edits(folder, list(inventory.cards.values()), self._config, driver)
        else:
            edits = container_edits(
                folder, [inventory.cards[gpu] for gpu in tenant.quota_bytes], self._config, driver
            )
        if pipes := registry.store.mps_pipes(tenant):
            add_mps(edits, tenant, pipes)
        await registry.stored(tenant, STORE_PATIENCE_S)
        self._reconciler.hurry()
        return edits

    async def prepare(self, ids: Collection[str]) -> None:
        await self._reconciler.require_settings(ids)
        await self._registry.store.disk.settle(FILES_PATIENCE_S)
