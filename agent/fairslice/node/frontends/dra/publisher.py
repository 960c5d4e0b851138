"""Keeps the node's ResourceSlice current, or absent while the node uses the device plugin."""

import asyncio
import contextlib
import logging
from collections.abc import Callable

from fairslice.core.allocation.slices import count_growth
from fairslice.core.dra import devices
from fairslice.core.requests.request import RESOURCE
from fairslice.core.tenants.violations import WarningEvent
from fairslice.kube.api import ApiError
from fairslice.kube.informer import backoff_s
from fairslice.kube.own_node import NodeFacts, OwnNode
from fairslice.kubelet.checkpoint import Checkpoint
from fairslice.node.config import AgentConfig
from fairslice.node.devices.inventory import Inventory
from fairslice.node.state.store import CONTAINER_FOLDER
from fairslice.node.tenants.frontend import Warn
from fairslice.node.tenants.table import TenantTable

log = logging.getLogger(__name__)

INTERVAL_S, REST_S = 2.0, 0.2

_NOT_SHAREABLE = WarningEvent(
    "GPUNotShareable",
    "no claim can run on this node, since the API server has the feature gate DRAConsumableCapacity off: "
    "turn it on and restart the agent, or set api to device-plugin",
)


class SlicePublisher:
    def __init__(
        self, table: TenantTable, inventory: Inventory, config: AgentConfig, node: OwnNode, warn: Warn
    ) -> None:
        self.wake = asyncio.Event()
        self._table, self._inventory, self._node, self._warn = table, inventory, node, warn
        self._offers, self._has_no_controller = config.api == "dra", config.mode == "node"
        self._checkpoint = Checkpoint(config.kubelet_root, RESOURCE, CONTAINER_FOLDER)

    async def run(self, is_registered: Callable[[], bool]) -> None:
        failures = 0
        while True:
            self.wake.clear()
            try:
                if self._node.slices.synced and (facts := self._node.facts):
                    await self._publish(facts, is_registered())
                failures = 0
            except ApiError as error:
                if not failures and error.status not in (404, 409):
                    log.warning("cannot write this node's ResourceSlice, and will try again: %s", error)
                await asyncio.sleep(backoff_s(failures, error))
                failures += 1
            await asyncio.sleep(REST_S)
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(INTERVAL_S):
                    await self.wake.wait()

    async def _publish(self, facts: NodeFacts, is_registered: bool) -> None:
        slices, inventory = self._node.slices, self._inventory
        if not self._offers:
            await slices.publish([], facts.uid)
            return
        was_shareable = slices.is_shareable
        if is_registered:
            # A controller books resizes itself.
            growth = count_growth(self._table.tenants.values() if self._has_no_controller else ())
            offer = devices.offer(
                inventory.cards.values(), inventory.withheld_slices + growth, slices.needs_padding
            )
            await slices.publish(offer, facts.uid)
        if was_shareable and not slices.is_shareable:
            self._warn(None, _NOT_SHAREABLE)
        # While the Node lists slices, its kubelet may refuse a pod whose limits a claim stands for.
        has_plugin = not all(tenant.claim for tenant in self._table.tenants.values())
        if facts.lists_slices and not has_plugin and not self._checkpoint.is_registered():
            await self._node.unlist_slices()
