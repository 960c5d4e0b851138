"""Finds what else the kubelet and other DRA drivers hand out, so that no card is booked twice and our name
stays ours."""

import asyncio
import contextlib
import time
from collections.abc import Callable, Collection, Mapping

from fairslice.core.devices import plugin_conflicts
from fairslice.core.requests.request import RESOURCE
from fairslice.kubelet.channel import KubeletError
from fairslice.kubelet.plugin import DevicePlugin
from fairslice.kubelet.podresources import list_held, list_offered
from fairslice.node.config import AgentConfig
from fairslice.node.devices.inventory import Inventory

# The answer lists every slice, so it is asked for often only after a plugin's socket has come or gone.
HURRIED_S, HURRY_FOR_S, RELAXED_S = 2.0, 10.0, 60.0


class PluginConflicts:
    def __init__(
        self,
        inventory: Inventory,
        plugin: DevicePlugin,
        config: AgentConfig,
        on_displaced: Callable[[], None],
        other_drivers: Callable[[], Mapping[str, Collection[str]]],
    ) -> None:
        self._inventory, self._plugin, self._root = inventory, plugin, config.kubelet_root
        self._on_displaced, self._other_drivers = on_displaced, other_drivers
        self._found = False
        self._doubts = 0  # answers in a row that were not what we offer

    async def run(self) -> None:
        seen: object = None
        hurry_until_s = due_s = 0.0
        while True:
            await asyncio.sleep(HURRIED_S)
            now_s = time.monotonic()
            plugins = self._plugin.other_sockets(), self._plugin.registered, self._other_drivers()
            scene = plugins, set(self._inventory.cards)
            if scene != seen:
                seen, hurry_until_s = scene, now_s + HURRY_FOR_S
            if self._found or self._doubts or now_s < hurry_until_s or now_s >= due_s:
                due_s = now_s + RELAXED_S
                await self.look()

    async def look(self) -> None:
        """With no answer, all stays as it was."""
        with contextlib.suppress(KubeletError):
            offered, held = await list_offered(self._root), await list_held(self._root)
            ours = offered.pop(RESOURCE, set())
            held.pop(RESOURCE, None)
            found = plugin_conflicts.find(
                self._inventory.cards.values(), {**offered, **self._other_drivers()}, held
            )
            self._found = bool(found)
            self._inventory.yield_to(found)
            # One difference may be news that is on its way.
            self._doubts = self._doubts + 1 if self._plugin.registered and ours != self._plugin.offered else 0
            if self._doubts > 2:
                self._doubts = 0
                self._on_displaced()
