"""What the counters of cards and tenants have done over time."""

import time
from collections import Counter, defaultdict
from datetime import UTC, datetime

from fairslice.core.accounting.trends import Trend
from fairslice.core.reports.pod_reports import Pace
from fairslice.core.reports.profiles import Profiler
from fairslice.core.tenants.tenant import Tenant
from fairslice.core.tenants.usage import Usage
from fairslice.node.devices.inventory import Inventory
from fairslice.node.tenants.table import TenantTable
from fairslice.node.tenants.usage_collector import UsageCollector


def wall_time() -> datetime:
    return datetime.now(UTC).replace(microsecond=0)


class History:
    def __init__(self, table: TenantTable, usage: UsageCollector, inventory: Inventory) -> None:
        self.cards: dict[str, Trend] = {}
        self.trends: dict[tuple[str, str], Trend] = {}  # by tenant's name and GPU
        self.profilers: dict[str, Profiler] = defaultdict(Profiler)  # by tenant's name
        self._table, self._usage, self._inventory = table, usage, inventory
        self._began_s = self._table.clock.now_s()

    async def advance(self) -> None:
        """Takes one more reading of all."""
        if self._usage.may_have_news() or any(trend.is_at_work for trend in self.trends.values()):
            await self._usage.collect()
        now_s, now = time.monotonic(), wall_time()
        self.cards = {
            uuid: _continued(self.cards.get(uuid), Usage(gpu_ns=card.busy_ns), now_s, now)
            for uuid, card in self._inventory.cards.items()
        }
        self.trends = {
            (tenant.name, gpu): self._follow(tenant, gpu, now_s, now)
            for tenant in self._table.tenants.values()
            for gpu in tenant.quota_bytes
        }
        self._learn_profiles(now_s)

    def finish(self, tenant: Tenant) -> None:
        """Takes the last reading of one that is being released."""
        for gpu in tenant.quota_bytes:
            self.trends[tenant.name, gpu] = self._follow(tenant, gpu, time.monotonic(), wall_time())

    def pace(self, tenant: Tenant, gpu: str) -> Pace:
        trend = self.trends.get((tenant.name, gpu))
        return (trend and trend.pace) or Pace()

    def count_busy(self) -> Counter[str]:
        """The tenants that have work, by GPU."""
        return Counter(gpu for (_, gpu), trend in self.trends.items() if trend.pace and trend.pace.demand)

    def _follow(self, tenant: Tenant, gpu: str, now_s: float, now: datetime) -> Trend:
        trend = self.trends.get((tenant.name, gpu))
        if trend is None and tenant.admitted_s > self._began_s:
            age_s = max(0, self._table.clock.now_s() - tenant.admitted_s)
            trend = Trend(Usage(), now_s - age_s, now)
        return _continued(trend, self._usage.meter.latest(tenant, gpu), now_s, now)

    def _learn_profiles(self, now_s: float) -> None:
        for tenant in self._table.tenants.values():
            if gpu := next(iter(tenant.quota_bytes), None):  # a turn covers all its GPUs
                usage = self._usage.meter.latest(tenant, gpu)
                if tenant.exempt:  # it may have launched some kernels before it was known to be
                    usage = Usage(gpu_ns=usage.gpu_ns)
                self.profilers[tenant.name].note(usage, now_s, tenant.sharing != "turns")


def _continued(trend: Trend | None, usage: Usage, now_s: float, now: datetime) -> Trend:
    if trend is None:
        return Trend(usage, now_s, now)
    trend.note(usage, now_s, now)
    return trend
