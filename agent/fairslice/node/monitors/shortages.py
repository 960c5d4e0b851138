"""Evicts a pod that holds more memory than it was given, once a neighbour has been refused its own."""

from collections import Counter
from collections.abc import Mapping

from fairslice.core.devices.gpus import Gpu
from fairslice.core.tenants import violations
from fairslice.core.tenants.tenant import Owner, Tenant
from fairslice.core.units import format_bytes
from fairslice.gpu import mps
from fairslice.node.config import AgentConfig
from fairslice.node.monitors.event_throttle import EventThrottle, Trouble
from fairslice.node.tenants.table import TenantTable
from fairslice.node.tenants.usage_collector import UsageCollector

# A pod is over its quota for a moment when a pool or a graph grows, or a module loads.
LASTING_S = 5.0
# How long a refusal counts. It is less than the wait between two evictions of one pod.
REFUSAL_COUNTS_S = 20.0
REPEAT_EVENT_S = 60.0


class ShortageMonitor:
    def __init__(
        self, table: TenantTable, usage: UsageCollector, throttle: EventThrottle, config: AgentConfig
    ) -> None:
        self._table, self._usage, self._throttle = table, usage, throttle
        self._evicts = config.evict_for_neighbours and config.enforcement == "enforce"
        self._beneath_kai = config.mode == "kai"
        self._counted = self._driver_refusals()  # an earlier agent has acted on those that it counted
        self._refused: dict[str, tuple[float, Owner | None]] = {}  # by GPU: when and who, last
        self._over_since_s: dict[tuple[Owner, str], float] = {}

    def review(self, cards: Mapping[str, Gpu], now_s: float) -> None:
        before, self._counted = self._counted, self._driver_refusals()
        for (name, gpu), count in self._counted.items():
            if count > before.get((name, gpu), 0) and gpu in cards:
                self._note_refusal(self._table.tenants[name], cards[gpu], now_s)
        excess_bytes = self._excess_bytes()
        self._over_since_s = {key: self._over_since_s.get(key, now_s) for key in excess_bytes}
        for gpu, (at_s, neighbour) in list(self._refused.items()):
            lasting = [
                (owner, size_bytes)
                for (owner, on), size_bytes in excess_bytes.most_common()
                if on == gpu and owner != neighbour and now_s - self._over_since_s[owner, on] >= LASTING_S
            ]
            if now_s - at_s > REFUSAL_COUNTS_S:
                del self._refused[gpu]
            # The largest alone, as it may free enough; and none if the node's own processes hold more.
            elif lasting and self._evicts and lasting[0][1] >= self._unowned_bytes(gpu):
                owner, size_bytes = lasting[0]
                cause = (
                    f"container {owner.container} holds {format_bytes(size_bytes)} more of {gpu} than it was "
                    "given, and a neighbour has been refused its own memory"
                )
                self._throttle.evict(owner, cause, now_s)
                del self._refused[gpu]

    def _note_refusal(self, tenant: Tenant, card: Gpu, now_s: float) -> None:
        gpu = card.uuid
        if violations.met_mps_limit(tenant, card, self._usage.meter.latest(tenant, gpu)):
            return
        self._refused[gpu] = now_s, tenant.owner
        if tenant.owner:
            trouble = Trouble(tenant.owner, violations.shortage_event(tenant, gpu), quiet_s=REPEAT_EVENT_S)
            self._throttle.tell((tenant.name, gpu), trouble, now_s)

    def _driver_refusals(self) -> Mapping[tuple[str, str], int]:
        return {
            (tenant.name, gpu): count
            for tenant in self._table.tenants.values()
            for gpu in tenant.quota_bytes
            if (count := self._usage.meter.latest(tenant, gpu).driver_refusals)
        }

    def _unowned_bytes(self, gpu: str) -> int:
        return sum(each.used_bytes for each in self._usage.unenforced if each.gpu == gpu and not each.owner)

    def _excess_bytes(self) -> Counter[tuple[Owner, str]]:
        """Beneath KAI, a pod with no ticket may have its memory from KAI. An MPS server's clients end with
        it."""
        excess = Counter[tuple[Owner, str]]()
        for tenant in self._table.tenants.values():
            for gpu in tenant.quota_bytes:
                if tenant.owner:
                    usage = self._usage.meter.latest(tenant, gpu)
                    excess[tenant.owner, gpu] += violations.overdraft_bytes(tenant, gpu, usage)
        for process in self._usage.unenforced:
            if process.owner and not (process.tenant or self._beneath_kai or mps.is_server(process.pid)):
                excess[process.owner, process.gpu] += process.used_bytes
        return +excess
