"""Tenants under Kubernetes: admitted for the kubelet, and then left to the reconciler."""

import asyncio
import logging
import os
from collections.abc import Callable, Collection, Mapping
from dataclasses import replace

from fairslice.core.allocation import owners
from fairslice.core.allocation.slices import gpu_of
from fairslice.core.tenants.edits import ContainerEdits
from fairslice.core.tenants.tenant import Owner
from fairslice.core.tenants.violations import WarningEvent
from fairslice.kubelet.plugin import DevicePlugin
from fairslice.node.config import AgentConfig
from fairslice.node.devices import cgroups
from fairslice.node.devices.inventory import Inventory
from fairslice.node.frontends.device_plugin import autoscaler_signal
from fairslice.node.frontends.device_plugin.allocators import SliceAllocator, TicketAllocator
from fairslice.node.frontends.device_plugin.conflicts import PluginConflicts
from fairslice.node.frontends.device_plugin.injector import Injector
from fairslice.node.frontends.device_plugin.reconciler import Reconciler
from fairslice.node.state.store import Store
from fairslice.node.tenants.frontend import PodSource
from fairslice.node.tenants.injection import add_mps, interposer_edits
from fairslice.node.tenants.table import TenantTable
from fairslice.node.tenants.usage_collector import UsageCollector

log = logging.getLogger(__name__)

# Allocate answers then even if the disk has not. The container cannot start until its files are there.
STORE_PATIENCE_S = 0.5
CONFLICT_PATIENCE_S = 1.0
LOOK_AGAIN_S = 2.0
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
    def __init__(
        self,
        table: TenantTable,
        usage: UsageCollector,
        inventory: Inventory,
        store: Store,
        config: AgentConfig,
        source: PodSource,
        node_labels: Callable[[], Mapping[str, str]] = dict,
    ) -> None:
        self._inventory, self._store, self._table = inventory, store, table
        self._config = config
        self._source, self._node_labels = source, node_labels
        self._injector = Injector(inventory, config, store.state_dir, os.environ.get("POD_UID", ""))
        # A ticket has no quota until its pod is known, so its container must wait for that.
        beneath_kai = config.mode == "kai"
        self._allocator = (
            TicketAllocator(table, store)
            if beneath_kai
            else SliceAllocator(table, inventory, config, lambda: source.pods)
        )
        self._plugin = DevicePlugin(
            self, self._allocator.resource, config.kubelet_root, beneath_kai or config.confirm_before_start
        )
        self._reconciler = Reconciler(table, usage, inventory, store, config, source, self._allocator, self)

    def conditions(self) -> dict[str, bool]:
        return {
            "kubelet": self._plugin.registered or self._inventory.is_idle,
            "api_server": self._source.synced,
        }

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
            await self._inventory.settled.wait()
            while self._inventory.is_idle:
                await asyncio.sleep(LOOK_AGAIN_S)
            self._reconciler.recover()
            await self._injector.review()
            tasks.create_task(self._injector.run())
            if self._config.mode != "kai":  # beneath KAI, NVIDIA's plugin offers the cards and we do not
                conflicts = PluginConflicts(self._inventory, self._plugin, self._config, self._on_displaced)
                await asyncio.wait([tasks.create_task(conflicts.look())], timeout=CONFLICT_PATIENCE_S)
                tasks.create_task(conflicts.run())
                tasks.create_task(self._signal_to_autoscaler())
            tasks.create_task(self._plugin.run(lambda: self.warn(None, _SECOND_AGENT)))
            await self._reconciler.run()

    async def _signal_to_autoscaler(self) -> None:
        def is_due() -> bool:
            works = self._plugin.registered and bool(self._inventory.capacity())
            return works and not self._node_labels().keys().isdisjoint(autoscaler_signal.CLOUD_GPU_LABELS)

        while not is_due():
            await asyncio.sleep(LOOK_AGAIN_S)
        signal, resource = autoscaler_signal.AutoscalerSignal(), autoscaler_signal.RESOURCE
        await DevicePlugin(
            signal, resource, self._config.kubelet_root, False, autoscaler_signal.SOCKET_NAME
        ).serve()

    def _on_displaced(self) -> None:
        self.warn(None, _DISPLACED)
        self._plugin.register_anew()

    # What the device plugin serves

    def health(self) -> dict[str, bool]:
        return self._allocator.health()

    def numa_node(self, device_id: str) -> int | None:
        card = self._inventory.cards.get(gpu_of(device_id)) if self._config.numa_hints else None
        return card.links.numa_node if card else None

    async def prefer(self, available: Collection[str], required: Collection[str], count: int) -> list[str]:
        return await self._allocator.prefer(available, required, count)

    async def allocate(self, ids: Collection[str]) -> ContainerEdits:
        cards = self._inventory.cards
        tenant = self._allocator.admit(ids)
        given = list(cards.values()) if self._config.mode == "kai" else [cards[g] for g in tenant.quota_bytes]
        folder = self._store.folder(tenant.name)
        edits = interposer_edits(folder) + self._injector.edits(folder, given)
        if self._inventory.injection.way == "host-paths":
            self._table.update(tenant := replace(tenant, minors=tuple(card.minor for card in given)))
        if pipes := self._store.mps_pipes(tenant):
            add_mps(edits, tenant, pipes)
        await self._table.stored(tenant, STORE_PATIENCE_S)
        self._reconciler.hurry()
        return edits

    async def prepare(self, ids: Collection[str]) -> None:
        await self._reconciler.require_settings(ids)
        await self._store.disk.settle(FILES_PATIENCE_S)
