"""Checks the hooks against NVML, so that no limit lapses silently."""

import asyncio
import time
from collections import Counter
from collections.abc import Hashable, Iterator, Mapping
from functools import reduce

from fairslice.core.allocation.slices import count_withheld
from fairslice.core.devices.gpus import Gpu
from fairslice.core.tenants import violations
from fairslice.core.tenants.tenant import Owner, Tenant
from fairslice.core.tenants.usage import Usage
from fairslice.core.tenants.violations import UnenforcedProcess, WarningEvent
from fairslice.core.units import SECOND
from fairslice.node.config import AgentConfig
from fairslice.node.devices.inventory import Inventory
from fairslice.node.monitors.event_throttle import EventThrottle, Trouble
from fairslice.node.monitors.shortages import ShortageMonitor
from fairslice.node.state.store import Store
from fairslice.node.tenants.frontend import Frontend
from fairslice.node.tenants.table import TenantTable
from fairslice.node.tenants.usage_collector import UsageCollector

# A process needs a figure from after it stopped allocating, so each is repeated for this many samples.
ECHOES = 3
# A container that no pod has claimed after this many samples is the node's own affair.
UNCLAIMED_SAMPLES = 60
REPEAT_EVENT_S = 60.0


class EnforcementMonitor:
    def __init__(
        self,
        table: TenantTable,
        usage: UsageCollector,
        inventory: Inventory,
        store: Store,
        frontend: Frontend,
        config: AgentConfig,
    ) -> None:
        self.sampled = asyncio.Event()
        self._table, self._usage, self._inventory, self._store = table, usage, inventory, store
        self._frontend, self._config = frontend, config
        self._cards: Mapping[str, Gpu] = {}
        self._echoes: Counter[str] = Counter()
        self._unseen_bytes: Counter[str] = Counter()
        self._restarts = 0  # of the arbiter, through which the figures pass
        self._enforced: set[int] = set()
        self._sightings: Counter[int] = Counter()  # of PIDs that no tenant's ledger has
        self._throttle = EventThrottle(frontend)
        self._shortages = ShortageMonitor(table, usage, self._throttle, config)
        self._lapsing = False  # some tenant has a lapse, so its figures must stay fresh
        self._judged: object = None
        self._summed: int | None = None
        self._refusals_told = {  # an earlier agent has told of those that it counted
            name: sum(usage.refusals for usage in self._usages(tenant).values())
            for name, tenant in self._table.tenants.items()
        }

    async def run(self) -> None:
        while True:
            await self.sampled.wait()
            self.sampled.clear()
            before, self._cards = self._cards, self._inventory.cards
            self._pass_on_changes(before)
            self._usage.unenforced = list(self._find_unenforced())
            if +self._echoes or self._lapsing:
                await self._usage.collect()
            self._usage.meter.expire(self._table.tenants.values(), time.monotonic())
            if self._config.enforcement != "off" and self._has_work():
                self._withhold()
                self._report(time.monotonic())
                self._shortages.review(self._cards, time.monotonic())

    def _has_work(self) -> bool:
        """Going through a full node's tenants would be a third of what an idle agent does."""
        before = self._judged
        host_bytes = [card.host_bytes for card in self._cards.values()]
        self._judged = (
            self._usage.meter.changes,
            list(self._table.tenants.values()),
            self._usage.unenforced,
            host_bytes,
            self._inventory.set_aside_bytes,
        )
        return self._judged != before or bool(self._usage.unenforced) or self._throttle.is_waiting

    def _pass_on_changes(self, before: Mapping[str, Gpu]) -> None:
        """Figures are repeated until both NVML's and what the processes make of them have come to rest."""
        unseen_before = self._unseen_bytes
        if self._usage.meter.changes != self._summed:
            self._summed, self._unseen_bytes = self._usage.meter.changes, Counter()
            for tenant in self._table.tenants.values():
                for gpu, usage in self._usages(tenant).items():
                    self._unseen_bytes[gpu] += usage.unseen_bytes
        restarted, self._restarts = (
            self._restarts != self._table.arbiter.restarts,
            self._table.arbiter.restarts,
        )
        for uuid, card in self._cards.items():
            changed = restarted or uuid not in before or card.processes != before[uuid].processes
            changed |= self._unseen_bytes[uuid] != unseen_before[uuid]
            self._echoes[uuid] = ECHOES if changed else max(0, self._echoes[uuid] - 1)
            if self._echoes[uuid] and card.processes is not None:
                self._table.arbiter.pass_on(uuid, card.processes)

    def _find_unenforced(self) -> Iterator[UnenforcedProcess]:
        tenants = self._table.tenants.values()
        seen = {pid for card in self._cards.values() for pid in card.processes or ()}
        # While a card cannot be read, what was withheld stays so. But no tenant is judged by old figures.
        unread = {gpu for gpu, card in self._cards.items() if card.processes is None}
        kept = [process for process in self._usage.unenforced if process.gpu in unread and not process.tenant]
        yield from kept
        seen |= {process.pid for process in kept}
        seen -= self._inventory.own_pids
        self._enforced &= seen
        if any(self._sightings[pid] < ECHOES for pid in seen - self._enforced):
            self._enforced = seen & {pid for t in tenants for pid in self._store.user_pids(t.name)}
        self._sightings = Counter({pid: self._sightings[pid] + 1 for pid in seen - self._enforced})

        for gpu, card in self._cards.items() if self._sightings else ():
            here = [tenant for tenant in tenants if gpu in tenant.quota_bytes]
            if not here and self._config.mode == "kai":
                continue  # KAI may have given it out whole
            for pid, used_bytes in (card.processes or {}).items():
                # Seen once, it may have been a tenant's process that had just ended.
                if self._sightings[pid] > 1 and not any(tenant.exempt for tenant in here):
                    owner = self._frontend.owner_of(pid)
                    name = next((tenant.name for tenant in here if owner and tenant.owner == owner), None)
                    yield UnenforcedProcess(gpu, pid, used_bytes, owner, name)

    def _usages(self, tenant: Tenant) -> dict[str, Usage]:
        return {gpu: self._usage.meter.latest(tenant, gpu) for gpu in tenant.quota_bytes}

    def _withhold(self) -> None:
        unpromised_bytes = Counter({gpu: card.host_bytes for gpu, card in self._cards.items()})
        unpromised_bytes.update(self._inventory.set_aside_bytes)
        for process in self._usage.unenforced:
            unpromised_bytes[process.gpu] += 0 if process.tenant else process.used_bytes
        for tenant in self._table.tenants.values():
            for gpu, usage in self._usages(tenant).items():
                unpromised_bytes[gpu] += violations.overdraft_bytes(tenant, gpu, usage)
        withheld = count_withheld(self._cards.values(), unpromised_bytes, self._table.tenants.values())
        if withheld != self._inventory.withheld_slices:
            self._inventory.withheld_slices = withheld
            self._frontend.on_offer_changed()

    def _report(self, now_s: float) -> None:
        owned = [
            (tenant, tenant.owner)
            for tenant in self._table.tenants.values()
            if tenant.owner and tenant.quota_bytes
        ]
        going_on: dict[Hashable, Trouble] = {
            (process.owner, process.gpu): _trouble(process.owner, process.warning())
            for process in self._usage.unenforced
            if process.owner or not self._may_be_claimed(process.pid)
        }
        for tenant, owner in owned:
            for warning in violations.current_violations(
                tenant, self._usages(tenant), self._config.long_kernel_seconds
            ):
                going_on[tenant.name, warning.reason] = _trouble(owner, warning)
        self._lapsing = any(trouble.owner for trouble in going_on.values())
        self._throttle.follow(going_on, now_s)

        self._refusals_told = {tenant.name: self._refusals_told.get(tenant.name, 0) for tenant, _ in owned}
        for tenant, owner in owned:
            self._report_refusals(tenant, owner, now_s)
            self._consider_eviction(tenant, owner, now_s)

    def _may_be_claimed(self, pid: int) -> bool:
        return self._sightings[pid] < UNCLAIMED_SAMPLES and self._frontend.may_learn_owner(pid)

    def _report_refusals(self, tenant: Tenant, owner: Owner, now_s: float) -> None:
        total = reduce(Usage.beside, self._usages(tenant).values())
        new = total.refusals - self._refusals_told[tenant.name]
        if new and self._throttle.tell(
            tenant.name, _trouble(owner, violations.refusal_event(tenant, total, new)), now_s
        ):
            self._refusals_told[tenant.name] = total.refusals

    def _consider_eviction(self, tenant: Tenant, owner: Owner, now_s: float) -> None:
        after = self._config.evict_after
        if self._config.enforcement != "enforce" or not (after.over_quota_seconds or after.kernel_seconds):
            return
        over_s = self._throttle.lasted_s((tenant.name, violations.OVER_QUOTA), now_s)
        running_s = max(usage.running_ns for usage in self._usages(tenant).values()) / SECOND
        if after.over_quota_seconds and over_s >= after.over_quota_seconds:
            cause = f"has been over its GPU memory quota for {over_s:.0f} s"
        elif after.kernel_seconds and running_s >= after.kernel_seconds:
            cause = f"has a kernel that has run for {running_s:.0f} s"
        else:
            return
        self._throttle.evict(owner, f"container {owner.container} {cause}", now_s)


def _trouble(owner: Owner | None, warning: WarningEvent) -> Trouble:
    return Trouble(owner, warning, quiet_s=REPEAT_EVENT_S)
