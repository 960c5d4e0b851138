"""Reads the node at scrape time, so that what has gone leaves no series behind."""

import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import reduce
from importlib.metadata import version

from prometheus_client.core import Metric
from prometheus_client.registry import Collector

from fairslice.core.accounting.meter import UsageAccount
from fairslice.core.tenants.tenant import Owner, Tenant
from fairslice.core.tenants.usage import Usage
from fairslice.core.tenants.violations import UnenforcedProcess
from fairslice.core.units import SECOND
from fairslice.node.devices.inventory import Inventory
from fairslice.node.elastic.manager import MemoryManager
from fairslice.node.reporting import metric_tables as tables
from fairslice.node.reporting.metric_tables import AgentState, GpuState, LiveContainer
from fairslice.node.tenants.table import TenantTable
from fairslice.node.tenants.usage_collector import UsageCollector

_HOST = Owner("", "", "")


class NodeCollector(Collector):
    def __init__(
        self,
        table: TenantTable,
        usage: UsageCollector,
        inventory: Inventory,
        memory: MemoryManager,
        conditions: Callable[[], Mapping[str, bool]],
    ) -> None:
        self._table, self._usage, self._inventory = table, usage, inventory
        self._memory, self._conditions = memory, conditions
        self._version = version("fairslice")

    def collect(self) -> Iterator[Metric]:
        inventory = self._inventory
        readings = self._usage.meter.read(self._table.tenants.values())
        ratios = self._usage.accounting.fairness.ratios()
        live = {
            account: self._container(account.gpu, reading.tenants, ratios.get(account))
            for account, reading in readings.items()
            if reading.tenants
        }
        yield from tables.CONTAINER_TOTALS.collect(
            {account: each.usage for account, each in readings.items()}
        )
        yield from tables.LIVE_CONTAINER_TOTALS.collect(
            {account: readings[account].usage for account in live}
        )
        yield from tables.CONTAINERS.collect(live)
        yield from tables.GPUS.collect(self._gpus(live))
        yield from tables.GPU_NAMES.collect(
            {(c.uuid, str(c.index), c.model, c.sharing): None for c in inventory.cards.values()}
        )
        yield from tables.SKIPPED.collect(
            {(str(each.index), each.reason): None for each in inventory.skipped}
        )
        yield from tables.UNENFORCED.collect(self._unenforced())
        bills = self._usage.accounting.bills.show(time.monotonic())
        yield from tables.BILLS.collect(bills)
        # A counter must be there from the start of its bill, so all on a node that lends have these.
        yield from tables.LOAN_BILLS.collect(bills if self._memory.lends else {})
        yield from tables.AGENT_VERSIONS.collect({(self._version, inventory.driver_version): None})
        yield from tables.AGENT.collect({(): self._agent()})

    def _container(self, gpu: str, tenants: Sequence[Tenant], received_ratio: float | None) -> LiveContainer:
        """An earlier pod of the same name is kept for some seconds. Only its memory still matters."""
        newest = max(tenants, key=lambda tenant: tenant.serial)
        usage = reduce(Usage.beside, (self._usage.meter.latest(tenant, gpu) for tenant in tenants))
        uid = (newest.owner or _HOST).pod_uid
        # Commands of a standalone agent may share a name, and then run side by side.
        present = [tenant for tenant in tenants if (tenant.owner or _HOST).pod_uid == uid]
        return LiveContainer(
            usage,
            {uid: 1} if uid else {},
            newest.billed_workload,
            sum(tenant.quota_bytes[gpu] for tenant in present),
            sum(tenant.share.guarantee for tenant in present),
            min(1.0, sum(tenant.share.limit for tenant in present)),
            received_ratio,
            tuple(filter(None, map(self._memory.report, present))),
        )

    def _gpus(self, live: Mapping[UsageAccount, LiveContainer]) -> dict[tuple[str], GpuState]:
        meter = self._usage.meter
        charged_bytes = Counter[str]()
        for account, container in live.items():
            charged_bytes[account.gpu] += container.usage.used_bytes - sum(
                each.suspended_bytes for each in container.elastic
            )
        indexes = self._usage.accounting.fairness.indexes()
        return {
            (gpu,): GpuState(
                card,
                self._inventory.withheld_slices[gpu],
                charged_bytes[gpu],
                self._usage.accounting.attributions[gpu],
                indexes.get(gpu, 1.0),
                meter.kernels[gpu],
                meter.hand_overs[gpu],
            )
            for gpu, card in self._inventory.cards.items()
        }

    def _unenforced(self) -> dict[tuple[str, ...], list[UnenforcedProcess]]:
        unenforced: dict[tuple[str, ...], list[UnenforcedProcess]] = defaultdict(list)
        for process in self._usage.unenforced:
            owner = process.owner or _HOST
            unenforced[owner.namespace, owner.pod, owner.container, process.gpu].append(process)
        return unenforced

    def _agent(self) -> AgentState:
        return AgentState(
            self._conditions(),
            len(self._table.tenants),
            sum(tenant.owner is None for tenant in self._table.tenants.values()),
            (time.monotonic_ns() - self._inventory.sampled_ns) / SECOND,
            self._table.arbiter.restarts,
        )
