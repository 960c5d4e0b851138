"""Brings the tenants' usage from the arbiter and from NVML into the meter, and keeps it on the disk."""

import asyncio
import time

from fairslice.core.accounting.meter import Meter
from fairslice.core.accounting.summary import Accounting
from fairslice.core.tenants.tenant import Tenant
from fairslice.core.tenants.usage import Usage
from fairslice.core.tenants.violations import UnenforcedProcess
from fairslice.node.config import AgentConfig
from fairslice.node.devices.inventory import Inventory
from fairslice.node.state.records import UsageRecord
from fairslice.node.state.store import Store
from fairslice.node.tenants.table import TenantTable

# This often the counters are stored. It bounds the use that goes uncounted when the agent is killed.
FLUSH_INTERVAL_S = 5.0
# How long a scrape, or the agent's end, waits for the disk.
DISK_PATIENCE_S = 0.5
# A tenant that is alone asks for no turns, so if it also works too little for NVML, only asking shows it.
LONGEST_UNASKED_S = 60.0


class UsageCollector:
    def __init__(
        self, table: TenantTable, store: Store, inventory: Inventory, stored: UsageRecord, config: AgentConfig
    ) -> None:
        self.meter = Meter()
        self.meter.restore(stored.totals, table.tenants.keys() | store.damaged, time.monotonic())
        self.accounting = Accounting(
            self.meter, table.tenants.values(), stored.arrears, config.scrape_interval_seconds
        )
        self.unenforced: list[UnenforcedProcess] = []
        self._table, self._store, self._inventory = table, store, inventory
        self._busy_ns: dict[str, int] = {}  # by GPU, at the last collection
        self._collected_s = time.monotonic()
        self._charged_for_unenforced: set[str] = set()  # in the meter now
        self._flushing: asyncio.Future[bool] | None = None
        self._flushed: object = None
        table.arbiter.on_usage = self._record
        table.before_release.append(self.collect)
        table.on_release.append(self._retire)

    async def run(self) -> None:
        while True:
            await asyncio.sleep(FLUSH_INTERVAL_S)
            if self._table.tenants and self.may_have_news():
                await self.collect()
            await self.flush()

    async def flush(self) -> None:
        """Stores the counters. One that a scrape has shown must never come back lower: Prometheus would take
        that for a new start, and count all of it again."""
        if self._flushing and not (await asyncio.wait([self._flushing], timeout=DISK_PATIENCE_S))[0]:
            return
        tenants, arrears = list(self._table.tenants.values()), self.accounting.arrears()
        failed = self._flushing and self._flushing.done() and not self._flushing.result()
        if failed or (self.meter.changes, tenants, arrears) != self._flushed:
            self._flushed = self.meter.changes, tenants, arrears
            record = UsageRecord.model_construct(
                version=1, totals=self.meter.totals(tenants), arrears=arrears, clock=self._table.clock
            )
            self._flushing = self._store.write_now(record)
            await asyncio.wait([self._flushing], timeout=DISK_PATIENCE_S)

    async def close(self) -> None:
        await self.collect()
        await self.flush()
        await self._store.disk.settle(DISK_PATIENCE_S)

    def may_have_news(self) -> bool:
        """Whether a collection is worth waking the arbiter. NVML's utilisation is in whole percent, so it
        misses a tenant with a very low limit; but that one has to ask for its turns."""
        if self._table.arbiter.has_heard_tenant or time.monotonic() - self._collected_s >= LONGEST_UNASKED_S:
            return True
        return any(
            card.sensors.busy_ratio is None or card.busy_ns != self._busy_ns.get(uuid)
            for uuid, card in self._inventory.cards.items()
        )

    async def collect(self) -> None:
        """Brings the meter up to date."""
        await self._table.arbiter.collect(
            self._charged_for_unenforced | {s.tenant for s in self.unenforced if s.tenant}
        )
        self._collected_s = time.monotonic()
        cards, before_ns = self._inventory.cards, self._busy_ns
        self._busy_ns = {uuid: card.busy_ns for uuid, card in cards.items()}
        # The GPUs of an exempt tenant are its own, so whatever NVML sees on them is its doing, unless it is
        # an init container's and they have passed to a later one.
        by_age = sorted(self._table.tenants.values(), key=lambda tenant: tenant.serial)
        newest = {gpu: tenant for tenant in by_age for gpu in tenant.quota_bytes}
        for tenant in by_age:
            for gpu in tenant.quota_bytes.keys() & cards.keys() if tenant.exempt else ():
                gpu_ns = max(0, cards[gpu].busy_ns - before_ns.get(gpu, 0))
                usage = Usage(gpu_ns=gpu_ns, used_bytes=cards[gpu].used_bytes or 0)
                self.meter.record(tenant, gpu, usage if newest[gpu] is tenant else Usage())
        self.accounting.update(by_age, cards.values(), self._table.clock.now_s())

    def _record(self, name: str, usages: list[Usage]) -> None:
        tenant = self._table.tenants.get(name)
        if tenant is None or tenant.exempt:
            return
        self._charged_for_unenforced.discard(name)
        for gpu, usage in zip(tenant.quota_bytes, usages, strict=True):
            if unenforced_bytes := sum(
                s.used_bytes for s in self.unenforced if (s.tenant, s.gpu) == (name, gpu)
            ):
                self._charged_for_unenforced.add(name)
                usage = usage.beside(Usage(used_bytes=unenforced_bytes, unseen_bytes=unenforced_bytes))
            self.meter.record(tenant, gpu, usage)

    def _retire(self, tenant: Tenant) -> None:
        self._charged_for_unenforced.discard(tenant.name)
        self.meter.retire(tenant, time.monotonic())
