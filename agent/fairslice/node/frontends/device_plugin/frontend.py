"""Tenants from the device plugin: admitted for the kubelet, and then left to the reconciler."""

import asyncio
import contextlib
from collections.abc import Collection
from dataclasses import replace
from typing import TYPE_CHECKING

from fairslice.core.allocation.slices import gpu_of
from fairslice.core.tenants.edits import ContainerEdits
from fairslice.core.tenants.violations import WarningEvent
from fairslice.kubelet.plugin import DevicePlugin
from fairslice.node.config import AgentConfig
from fairslice.node.devices.inventory import Inventory
from fairslice.node.frontends.device_plugin import autoscaler_signal
from fairslice.node.frontends.device_plugin.allocators import SliceAllocator, TicketAllocator
from fairslice.node.frontends.device_plugin.conflicts import PluginConflicts
from fairslice.node.frontends.device_plugin.reconciler import Reconciler
from fairslice.node.state.store import Store
from fairslice.node.tenants.frontend import PodSource, Warn
from fairslice.node.tenants.injection import add_mps, interposer_edits
from fairslice.node.tenants.injector import Injector
from fairslice.node.tenants.table import TenantTable
from fairslice.node.tenants.usage_collector import UsageCollector

if TYPE_CHECKING:
    from fairslice.kube.own_node import OwnNode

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
        node: "OwnNode | None",
        injector: Injector,
        warn: Warn,
    ) -> None:
        self._inventory, self._store, self._table = inventory, store, table
        self._config, self._node, self._injector, self._warn = config, node, injector, warn
        # A ticket has no quota until its pod is known, so its container must wait for that.
        beneath_kai = config.mode == "kai"
        self._allocator = (
            TicketAllocator(table, store)
            if beneath_kai
            else SliceAllocator(table, inventory, config, lambda: source.pods)
        )
        # Only a process that starts with its container's consent known can ever be suspended.
        confirms = beneath_kai or config.confirm_before_start or bool(config.elastic.gpus)
        self._plugin = DevicePlugin(self, self._allocator.resource, config.kubelet_root, confirms)
        self._reconciler = Reconciler(
            table, usage, inventory, store, config, source, self._allocator, warn, self.on_offer_changed
        )
        other_drivers = node.slices.of_other_drivers if node else dict
        self._conflicts = PluginConflicts(inventory, self._plugin, config, self._on_displaced, other_drivers)
        self.wake, self.recover = self._reconciler.wake, self._reconciler.recover

    @property
    def registered(self) -> bool:
        return self._plugin.registered

    def on_offer_changed(self) -> None:
        self._plugin.announce()

    async def look_for_conflicts(self) -> None:
        if self._config.mode != "kai":  # beneath KAI, NVIDIA's plugin offers the cards and we do not
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(CONFLICT_PATIENCE_S):
                    await self._conflicts.look()

    async def run(self) -> None:
        async with asyncio.TaskGroup() as tasks:
            if self._config.mode != "kai":
                tasks.create_task(self._conflicts.run())
                tasks.create_task(self._signal_to_autoscaler())
            tasks.create_task(self._serve())
            await self._reconciler.run()

    @property
    def is_needed(self) -> bool:
        """On a DRA node, only while containers have slices: a kubelet that restarts asks for them again.

        And not while a claim stands for a pod's limits. Once the Node lists slices, a kubelet of 1.34 that
        restarts would fail that pod for want of them.
        """
        claims = [each.claim for each in self._table.tenants.values()]
        is_barred = self._config.api == "dra" or any(each and each.is_extended for each in claims)
        return not (is_barred and all(claims))

    async def _serve(self) -> None:
        async with asyncio.TaskGroup() as tasks:
            while True:
                while not self.is_needed:
                    await asyncio.sleep(LOOK_AGAIN_S)
                serving = tasks.create_task(self._plugin.run(lambda: self._warn(None, _SECOND_AGENT)))
                while self.is_needed:
                    await asyncio.sleep(LOOK_AGAIN_S)
                serving.cancel()

    async def _signal_to_autoscaler(self) -> None:
        def is_due() -> bool:
            works = (self.registered or self._config.api == "dra") and bool(self._inventory.capacity())
            labels = self._node.facts.labels if self._node and self._node.facts else {}
            return works and not labels.keys().isdisjoint(autoscaler_signal.CLOUD_GPU_LABELS)

        while not is_due():
            await asyncio.sleep(LOOK_AGAIN_S)
        signal, resource = autoscaler_signal.AutoscalerSignal(), autoscaler_signal.RESOURCE
        await DevicePlugin(
            signal, resource, self._config.kubelet_root, False, autoscaler_signal.SOCKET_NAME
        ).serve()

    def _on_displaced(self) -> None:
        self._warn(None, _DISPLACED)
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
