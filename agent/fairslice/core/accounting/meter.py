"""Usage by owner, as the metrics show it."""

from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import NamedTuple

from fairslice.core.tenants.tenant import Tenant
from fairslice.core.tenants.usage import Histogram, Usage

# A finished container's totals stay this long, so that a scrape sees how they ended.
AFTERLIFE_S = 300
# So that a storm of short Jobs cannot grow a scrape, or the agent, without bound. The oldest go first.
MAX_ENDED = 1000
_NOTHING = Usage()


class UsageAccount(NamedTuple):
    """Two tenants can have one account: a pod and its successor of the same name."""

    namespace: str
    pod: str
    container: str
    pool: str
    gpu: str

    @classmethod
    def of(cls, tenant: Tenant, gpu: str) -> "UsageAccount":
        owner = tenant.owner
        assert owner
        return cls(owner.namespace, owner.pod, owner.container, tenant.pool, gpu)


@dataclass
class Reading:
    usage: Usage = field(default_factory=Usage)
    tenants: list[Tenant] = field(default_factory=list)  # empty once they have all ended


@dataclass(frozen=True)
class Total:
    """The counters of one tenant on one GPU, or of an account's ended tenants. This is stored on disk."""

    gpu: str
    usage: Usage
    tenant: str | None = None
    account: UsageAccount | None = None


class Meter:
    def __init__(self) -> None:
        # By GPU, since a histogram for each container would double the series.
        self.hand_overs: dict[str, Histogram] = defaultdict(Histogram)
        self.kernels: dict[str, Histogram] = defaultdict(Histogram)
        self.changes = 0  # while this stays, so does every figure
        self._live: dict[tuple[str, str], Usage] = {}
        self._ended: dict[UsageAccount, tuple[Usage, float]] = {}

    def record(self, tenant: Tenant, gpu: str, usage: Usage) -> None:
        last = self.latest(tenant, gpu)
        if (total := last.then(usage)) == last:
            return
        self.changes += 1
        self._live[tenant.name, gpu] = total
        self.hand_overs[gpu] = self.hand_overs[gpu].plus(usage.hand_overs)
        self.kernels[gpu] = self.kernels[gpu].plus(usage.kernels)

    def add(self, tenant: Tenant, gpu: str, sums: Usage) -> None:
        """For what the agent counts by itself. The levels stay."""
        self.changes += 1
        self._live[tenant.name, gpu] = self.latest(tenant, gpu).beside(sums)

    def latest(self, tenant: Tenant, gpu: str) -> Usage:
        return self._live.get((tenant.name, gpu), _NOTHING)

    def retire(self, tenant: Tenant, now_s: float) -> None:
        self.changes += 1
        for gpu in tenant.quota_bytes:
            usage = self._live.pop((tenant.name, gpu), Usage())
            if tenant.owner:
                self._add_ended(UsageAccount.of(tenant, gpu), usage, now_s)

    def totals(self, tenants: Collection[Tenant]) -> list[Total]:
        totals = [Total(account.gpu, usage, account=account) for account, (usage, _) in self._ended.items()]
        for tenant in tenants:
            for gpu in tenant.quota_bytes:
                account = UsageAccount.of(tenant, gpu) if tenant.owner else None
                totals.append(Total(gpu, self.latest(tenant, gpu).ended(), tenant.name, account))
        return totals

    def restore(self, totals: Collection[Total], tenants: Collection[str], now_s: float) -> None:
        """Goes on from an earlier agent's totals. `tenants` names those that are still there."""
        for total in totals:
            if total.tenant and total.tenant in tenants:
                self._live[total.tenant, total.gpu] = total.usage
            elif total.account:
                self._add_ended(total.account, total.usage, now_s)

    def _add_ended(self, account: UsageAccount, usage: Usage, now_s: float) -> None:
        total, _ = self._ended.pop(account, (_NOTHING, now_s))  # so that they stay in order of age
        self._ended[account] = total.beside(usage.ended()), now_s

    def expire(self, tenants: Collection[Tenant], now_s: float) -> None:
        """An account that is in use again keeps its past, or its counters would go backwards."""
        surplus, due = len(self._ended) - MAX_ENDED, set[UsageAccount]()
        for account, (_, ended_s) in self._ended.items():
            if len(due) >= surplus and now_s - ended_s < AFTERLIFE_S:
                break
            due.add(account)
        if due:
            due -= {UsageAccount.of(t, gpu) for t in tenants if t.owner for gpu in t.quota_bytes}
        for account in due:
            del self._ended[account]
            self.changes += 1

    def read(self, tenants: Collection[Tenant]) -> dict[UsageAccount, Reading]:
        """A tenant whose owner is not yet known is left out, and brings all its past when it is."""
        readings: dict[UsageAccount, Reading] = defaultdict(Reading)
        for account, (usage, _) in self._ended.items():
            readings[account].usage = usage
        for tenant in tenants:
            if tenant.owner is None:
                continue
            for gpu in tenant.quota_bytes:
                reading = readings[UsageAccount.of(tenant, gpu)]
                reading.usage = reading.usage.beside(self.latest(tenant, gpu))
                if not tenant.finished:
                    reading.tenants.append(tenant)
        return readings
