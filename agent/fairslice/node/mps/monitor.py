"""The agent's side of MPS: says which GPUs need a daemon, and tells when one is not at work."""

import contextlib
import time
from dataclasses import replace

from fairslice.core.devices.gpus import Gpu
from fairslice.core.tenants.violations import WarningEvent
from fairslice.gpu.mps import serves_only_root
from fairslice.node.config import AgentConfig
from fairslice.node.devices.inventory import Inventory
from fairslice.node.state.mps_paths import pipes_of, problem_file
from fairslice.node.state.records import MpsRecord
from fairslice.node.state.store import Store
from fairslice.node.tenants.frontend import Frontend
from fairslice.node.tenants.table import TenantTable

# A server gets this long to start, before the agent goes on without it and says so.
START_S = 10.0


class MpsMonitor:
    def __init__(
        self, table: TenantTable, inventory: Inventory, store: Store, frontend: Frontend, config: AgentConfig
    ) -> None:
        self._table, self._inventory, self._store = table, inventory, store
        self._frontend = frontend
        self._record = self._store.read(MpsRecord)
        # A daemon may be left from an earlier configuration.
        self.in_use = bool(config.mps or config.hybrid or self._record)
        self.settled = not self.in_use
        self._since_s: dict[str, float] = {}  # by GPU, since when it has had a problem
        self._told: dict[str, str] = {}
        self._only_root: set[str] = set()  # the GPUs of which that has been told

    def conditions(self) -> dict[str, bool]:
        return {"mps": not self._since_s} if self.in_use else {}

    def review(self) -> None:
        if not self.in_use:
            return
        now_s = time.monotonic()
        for tenant in list(self._table.tenants.values()):
            if tenant.quota_bytes.keys() <= self._inventory.cards.keys():
                self._table.update(replace(tenant, sharing=self._table.sharing_of(tenant)))
        # A server holds its GPU, which would bar a reset or the unloading of the driver.
        cards = self._inventory.cards.values()
        wanted = [card for card in cards if card.sharing != "turns" and card.outage in (None, "disk", "api")]
        self._list(wanted)

        problems = {card.uuid: problem for card in wanted if (problem := self._problem(card))}
        self._since_s = {gpu: self._since_s.get(gpu, now_s) for gpu in problems}
        self._told = {gpu: problem for gpu, problem in self._told.items() if problems.get(gpu) == problem}
        for gpu, problem in problems.items():
            card = self._inventory.cards[gpu]
            if gpu not in self._told and (card.has_mps_server or now_s - self._since_s[gpu] >= START_S):
                self._told[gpu] = problem
                self._frontend.warn(None, WarningEvent("MPSUnavailable", f"MPS fails on {card}: {problem}"))
        self.settled |= self._told.keys() == problems.keys()
        self._tell_of_single_users([card for card in wanted if card.has_mps_server])

    def _tell_of_single_users(self, served: list[Gpu]) -> None:
        state_dir = self._store.state_dir
        closed = {card.uuid: card for card in served if serves_only_root(pipes_of(state_dir, card.uuid))}
        for gpu in closed.keys() - self._only_root:
            message = (
                f"MPS on {closed[gpu]} serves only root, as this driver's daemon cannot serve several users "
                "at once. Other users' processes take turns: upgrade the driver, or run them as root"
            )
            self._frontend.warn(None, WarningEvent("MPSSingleUser", message))
        self._only_root = set(closed)

    def _list(self, wanted: list[Gpu]) -> None:
        gpus = dict.fromkeys(self._record.gpus if self._record else (), False)
        gpus |= {card.uuid: True for card in wanted}
        finder = self._inventory.driver.finder
        record = MpsRecord(version=1, driver_root=finder.root, gpus=gpus, driver_links=finder.links)
        if record != self._record:
            self._record = record
            self._store.write_soon(record)

    def _problem(self, card: Gpu) -> str:
        with contextlib.suppress(OSError):
            if problem := problem_file(self._store.state_dir, card.uuid).read_text(errors="replace"):
                return problem
        if card.processes is not None and not card.has_mps_server:
            return "it has no server, so processes that start now take turns. See the log of fairslice-mps"
        return ""
