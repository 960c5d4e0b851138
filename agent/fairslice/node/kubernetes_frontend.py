"""Tenants under Kubernetes. One API takes new ones, and the other serves on until its own have left."""

import asyncio
import logging
import os
from dataclasses import replace
from typing import TYPE_CHECKING

from fairslice.core.allocation import owners
from fairslice.core.tenants.tenant import Owner
from fairslice.core.tenants.violations import WarningEvent
from fairslice.node.config import AgentConfig
from fairslice.node.devices import cgroups
from fairslice.node.devices.inventory import Inventory
from fairslice.node.frontends.device_plugin.frontend import DevicePluginFrontend
from fairslice.node.state.store import Store
from fairslice.node.tenants.frontend import PodSource
from fairslice.node.tenants.injector import Injector
from fairslice.node.tenants.table import TenantTable
from fairslice.node.tenants.usage_collector import UsageCollector

if TYPE_CHECKING:
    from fairslice.kube.own_node import OwnNode

log = logging.getLogger(__name__)

LOOK_AGAIN_S = 2.0


class KubernetesFrontend:
    def __init__(
        self,
        table: TenantTable,
        usage: UsageCollector,
        inventory: Inventory,
        store: Store,
        config: AgentConfig,
        source: PodSource,
        node: "OwnNode | None",
    ) -> None:
        """The demo has pods, but no Node."""
        self._table, self._inventory, self._source, self._node = table, inventory, source, node
        self._uses_dra = config.api == "dra"
        self._injector = Injector(inventory, config, store.state_dir, os.environ.get("POD_UID", ""))
        self._plugin = DevicePluginFrontend(
            table, usage, inventory, store, config, source, node, self._injector, self.warn
        )
        self._dra = None
        if node:
            from fairslice.node.frontends.dra.frontend import DraFrontend  # it loads the Kubernetes client

            self._dra = DraFrontend(table, inventory, store, config, source, node, self.warn)

    def conditions(self) -> dict[str, bool]:
        by_dra = self._uses_dra or not self._plugin.is_needed
        is_registered = self._dra.plugin.registered if self._dra and by_dra else self._plugin.registered
        return {"kubelet": is_registered or self._inventory.is_idle, "api_server": self._source.synced}

    def on_offer_changed(self) -> None:
        self._plugin.on_offer_changed()
        self._plugin.wake()  # a resize also changes the limit of a cgroup
        if self._dra:
            self._dra.publisher.wake.set()

    def owner_of(self, pid: int) -> Owner | None:
        """Of containers that share a claim, the first stands for all."""
        owner = owners.by_cgroup(cgroups.of_process(pid), self._source.pods.values())
        for tenant in self._table.tenants.values() if owner else ():
            if owner and tenant.pod_uid == owner.pod_uid and owner.container in tenant.containers:
                return replace(owner, container=tenant.containers[0])
        return owner

    def may_learn_owner(self, pid: int) -> bool:
        # A pod's status names a container only once all its containers have started and their hooks have run.
        return cgroups.is_in_container(pid)

    def warn(self, owner: Owner | None, warning: WarningEvent) -> None:
        log.log(
            logging.INFO if warning.kind == "Normal" else logging.WARNING,
            "%s: %s",
            owner or "this node",
            warning.message,
        )
        self._source.warn(owner, warning)

    def evict(self, owner: Owner) -> None:
        self._source.evict(owner)

    async def run(self) -> None:
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self._source.run(self._on_pods_changed))
            await self._inventory.settled.wait()
            while self._inventory.is_idle:
                await asyncio.sleep(LOOK_AGAIN_S)
            self._plugin.recover()
            self._keep_apis_apart()
            if self._node and self._dra:
                tasks.create_task(self._node.slices.run(self._dra.publisher.wake.set))
            await self._injector.review()
            tasks.create_task(self._injector.run())
            await self._plugin.look_for_conflicts()
            tasks.create_task(self._plugin.run())
            if self._dra:
                tasks.create_task(self._dra.run())
            while True:
                await asyncio.sleep(LOOK_AGAIN_S)
                self._keep_apis_apart()

    def _on_pods_changed(self) -> None:
        self._plugin.wake()
        if self._dra:
            self._dra.wake()

    def _keep_apis_apart(self) -> None:
        """Kubernetes keeps an account for each API, and never compares them."""
        others = (each for each in self._table.tenants.values() if bool(each.claim) != self._uses_dra)
        gpus = frozenset(gpu for each in others for gpu in each.quota_bytes)
        can_offer = self._uses_dra or self._plugin.is_needed
        self._inventory.leave_to_other_api(gpus if can_offer else frozenset(self._inventory.cards))
