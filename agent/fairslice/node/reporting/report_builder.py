"""Describes the node and its pods."""

import asyncio
import math
import time
from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from fairslice.core.accounting.trends import WINDOW_S, Trend
from fairslice.core.allocation.slices import count_reserved
from fairslice.core.devices.gpus import Gpu
from fairslice.core.reports.node_reports import GpuReport, NodeReport, SkippedGpu, TenantReport
from fairslice.core.reports.pod_reports import ContainerReport, GpuUsage, MemoryRefusal, Mode, PodReport
from fairslice.core.tenants.tenant import Owner, Tenant
from fairslice.core.tenants.usage import Usage
from fairslice.core.units import SECOND, SLICE_BYTES, slices_for
from fairslice.node.devices.inventory import Inventory
from fairslice.node.elastic.manager import MemoryManager
from fairslice.node.reporting.history import History, wall_time
from fairslice.node.tenants.table import TenantTable
from fairslice.node.tenants.usage_collector import UsageCollector

INTERVAL_S = 2.0
# After this long with no change, every change has been reported and every mean has settled.
CALM_AFTER_S = 25.0
# The last figures of this many containers are kept after their end.
MAX_ENDED = 256


class _Entry(NamedTuple):
    owner: Owner
    pool: str
    report: ContainerReport


class ReportBuilder:
    def __init__(
        self,
        table: TenantTable,
        usage: UsageCollector,
        inventory: Inventory,
        memory: MemoryManager,
        node_name: str,
        mode: Mode,
        api: str = "",
    ) -> None:
        self.node_name = node_name
        self._table, self._usage, self._inventory = table, usage, inventory
        self._memory, self._mode, self._api = memory, mode, api
        self._history = History(table, usage, inventory)
        # These are by tenant's name or, for a container that uses a GPU without being a tenant, by owner.
        self._non_tenants: dict[Owner, _Entry] = {}
        self._ended: dict[str | Owner, _Entry] = {}
        self._unseen_at_s: dict[str, float] = {}  # by tenant
        self._inputs: object = None
        self._changed_s = 0.0
        self._table.on_release.append(self._keep_last_figures)

    async def run(self) -> None:
        await self._inventory.settled.wait()
        while True:
            await self._history.advance()
            self._follow_non_tenants()
            self._note_unseen()
            await asyncio.sleep(INTERVAL_S)

    def is_calm(self) -> bool:
        """Whether reports would say what they have been saying. Asking costs far less than making them."""
        inventory = self._inventory
        inputs = (
            list(self._table.tenants.values()),
            self._usage.meter.changes,
            [
                (c.uuid, c.fault, c.used_bytes, c.busy_ns, c.sensors.slowdowns)
                for c in inventory.cards.values()
            ],
            (inventory.skipped, inventory.driver_version, str(inventory.driver.problem), inventory.injection),
            (self._usage.unenforced, self._inventory.withheld_slices, self._table.arbiter.ready),
        )
        if inputs != self._inputs:
            self._inputs, self._changed_s = inputs, time.monotonic()
        return time.monotonic() - self._changed_s >= CALM_AFTER_S

    def _follow_non_tenants(self) -> None:
        owners = {process.owner for process in self._usage.unenforced if process.owner}
        if owners:
            owners -= {tenant.owner for tenant in self._table.tenants.values()}
        for owner in self._non_tenants.keys() - owners:
            self._keep_ended(owner, self._non_tenants[owner])
        self._non_tenants = {
            owner: _Entry(
                owner, "", ContainerReport(name=owner.container, gpus=self._gpu_usages(owner, None, {}))
            )
            for owner in owners
        }

    def _keep_last_figures(self, tenant: Tenant) -> None:
        if tenant.owner and tenant.quota_bytes:
            self._history.finish(tenant)
            self._keep_ended(tenant.name, self._entry(tenant, tenant.owner, {}))
        self._history.profilers.pop(tenant.name, None)
        self._unseen_at_s.pop(tenant.name, None)

    def _keep_ended(self, key: str | Owner, entry: _Entry) -> None:
        self._ended[key] = entry._replace(report=entry.report.model_copy(update={"ended": True}))
        if len(self._ended) > MAX_ENDED:
            del self._ended[next(iter(self._ended))]

    # The node

    def node(self) -> NodeReport:
        inventory = self._inventory
        tenants_by_gpu: dict[str, list[Tenant]] = defaultdict(list)
        for tenant in self._table.tenants.values():
            for gpu in tenant.quota_bytes:
                tenants_by_gpu[gpu].append(tenant)
        return NodeReport(
            reported_at=wall_time(),
            driver_version=inventory.driver_version,
            driver_problem=str(inventory.driver.problem or ""),
            api=self._api,
            resizes=self._memory.resizes,
            injection=inventory.injection.way or "",
            injection_note=inventory.injection.note,
            gpus=tuple(self._gpu(card, tenants_by_gpu[uuid]) for uuid, card in inventory.cards.items()),
            skipped=tuple(SkippedGpu(index=each.index, reason=each.reason) for each in inventory.skipped),
        )

    def _gpu(self, card: Gpu, tenants: list[Tenant]) -> GpuReport:
        gpu, trend = card.uuid, self._history.cards.get(card.uuid)
        lines = [
            TenantReport(
                pod_uid=tenant.pod_uid,
                container=tenant.owner.container if tenant.owner else None,
                slices=slices_for(tenant.quota_bytes[gpu]),
                time_share=0 if tenant.finished else round(tenant.share.guarantee, 6),
                busy=self._history.pace(tenant, gpu).busy,
                idle_seconds=self._idle_s(tenant, gpu),
                profile=self._history.profilers[tenant.name].outline,
            )
            for tenant in tenants
        ]
        busy = trend.pace.busy if trend and trend.pace else 0  # NVML does not tell of a MIG instance
        return GpuReport(
            uuid=gpu,
            index=card.index,
            model=card.model,
            part=card.instance.part if card.instance else 1,
            sharing=card.sharing,
            links=card.links,
            healthy=not card.fault,
            outage=card.outage,
            problem=card.fault,
            slowdowns=tuple(sorted(card.sensors.slowdowns or ())),
            slices=card.slice_count,
            withheld_slices=self._inventory.withheld_slices[gpu],
            reserved_slices=count_reserved(gpu, tenants),
            reserved_time=round(min(1, sum(line.time_share for line in lines)), 6),
            used_bytes=card.used_bytes or 0,
            busy=min(1, sum(line.busy for line in lines)) if card.instance else busy,
            waiting=round(sum(self._history.pace(tenant, gpu).waiting for tenant in tenants), 2),
            tenants=tuple(lines),
        )

    def _idle_s(self, tenant: Tenant, gpu: str) -> int:
        trend, unseen_s = self._history.trends.get((tenant.name, gpu)), self._unseen_at_s.get(tenant.name)
        idle_s = min(
            trend.idle_s if trend else 0, math.inf if unseen_s is None else time.monotonic() - unseen_s
        )
        return int(idle_s) if idle_s >= WINDOW_S else 0

    def _note_unseen(self) -> None:
        """Time in which a tenant's work would not have shown is not idle time."""
        cards, unenforced = self._inventory.cards, {each.tenant for each in self._usage.unenforced}
        unread = {
            gpu for gpu, card in cards.items() if card.processes is None or not self._table.arbiter.ready
        }
        for name, tenant in self._table.tenants.items():
            if tenant.exempt:
                is_seen = all(
                    gpu in cards and cards[gpu].sensors.busy_ratio is not None for gpu in tenant.quota_bytes
                )
            else:
                is_seen = (
                    tenant.enforcement != "off"
                    and name not in unenforced
                    and unread.isdisjoint(tenant.quota_bytes)
                )
            if not is_seen:
                self._unseen_at_s[name] = time.monotonic()

    # Pods

    def pods(self) -> Iterator[PodReport]:
        """Those that have ended come first, and the newest last."""
        busy = self._history.count_busy()
        live = {
            tenant.name: self._entry(tenant, tenant.owner, busy)
            for tenant in sorted(self._table.tenants.values(), key=lambda tenant: tenant.serial)
            if tenant.owner and tenant.quota_bytes
        }
        by_pod: dict[object, dict[str, _Entry]] = defaultdict(dict)
        for key, entry in (self._ended | self._non_tenants | live).items():
            by_pod[entry.owner.pod_uid or key][entry.owner.container] = entry
        now = wall_time()
        for entries in by_pod.values():
            owner, pool, _ = list(entries.values())[-1]
            yield PodReport(
                namespace=owner.namespace,
                name=owner.pod or owner.container,
                pod_uid=owner.pod_uid or "",
                node=self.node_name,
                mode=self._mode,
                pool=pool,
                reported_at=now,
                containers=tuple(entries[name].report for name in sorted(entries)),
            )

    def _entry(self, tenant: Tenant, owner: Owner, busy: dict[str, int]) -> _Entry:
        """`busy` counts the tenants that have work, by GPU."""
        gpu = max(tenant.quota_bytes, key=lambda gpu: self._history.pace(tenant, gpu).demand)
        trend = self._history.trends.get((tenant.name, gpu))
        busy_s = self._usage.meter.latest(tenant, gpu).gpu_ns / SECOND
        report = ContainerReport(
            name=owner.container,
            ended=tenant.finished,
            enforcement=tenant.enforcement,
            claim=tenant.claim.claim_name if tenant.claim and not tenant.claim.is_extended else None,
            arbiter_down=not (self._table.arbiter.ready or tenant.exempt),
            time_share=round(tenant.share.guarantee, 6),
            time_limit=round(tenant.share.limit, 6),
            ceiling=tenant.ceiling_percent / 100,
            recent=trend.pace if trend else None,
            idle_since=trend.idle_since if trend else None,
            mean_busy=round(min(1, busy_s / max(self._table.clock.now_s() - tenant.admitted_s, 1)), 3),
            highest_demand=trend.highest_demand if trend else 0,
            observed_seconds=math.floor(trend.observed_s) if trend else 0,
            profile=self._history.profilers[tenant.name].profile,
            gpus=self._gpu_usages(owner, tenant, busy),
            resizable=self._memory.resizes and tenant.sharing == "turns" and not tenant.exempt,
            memory=self._memory.report(tenant),
        )
        return _Entry(owner, tenant.pool, report)

    def _gpu_usages(self, owner: Owner, tenant: Tenant | None, busy: dict[str, int]) -> tuple[GpuUsage, ...]:
        quota_bytes = tenant.quota_bytes if tenant else {}
        unenforced_bytes = Counter[str]()
        for process in self._usage.unenforced:
            if process.owner == owner:
                unenforced_bytes[process.gpu] += max(process.used_bytes, 1)  # NVML may not say how much
        gpu_usages = []
        for gpu in sorted({*quota_bytes, *unenforced_bytes}):
            card = self._inventory.cards.get(gpu) or Gpu(gpu, 0, 0, "", 0, "it is gone", "hardware")
            usage, trend = Usage(used_bytes=unenforced_bytes[gpu]), None
            if tenant and gpu in quota_bytes:
                usage, trend = (
                    self._usage.meter.latest(tenant, gpu),
                    self._history.trends.get((tenant.name, gpu)),
                )
            gpu_usages.append(
                GpuUsage(
                    uuid=gpu,
                    index=card.index,
                    model=card.model,
                    card_bytes=card.slice_count * SLICE_BYTES,
                    sharing=card.sharing,
                    nvlink_group=card.links.nvlink_group,
                    problem=card.fault if card.outage == "hardware" else None,
                    slowdowns=tuple(sorted(card.sensors.slowdowns or ())),
                    busy_neighbours=max(
                        0, busy.get(gpu, 0) - bool(trend and trend.pace and trend.pace.demand)
                    ),
                    quota_bytes=quota_bytes.get(gpu, 0),
                    used_bytes=usage.used_bytes,
                    peak_bytes=max(usage.peak_bytes, usage.used_bytes),
                    context_bytes=max(usage.peak_context_bytes, usage.context_bytes),
                    unenforced_bytes=unenforced_bytes[gpu],
                    refusal=_refusal(usage, trend),
                )
            )
        return tuple(gpu_usages)


def _refusal(usage: Usage, trend: Trend | None) -> MemoryRefusal | None:
    if not usage.refusals:
        return None
    return MemoryRefusal(
        count=usage.refusals,
        size_bytes=usage.refused_bytes,
        used_bytes=usage.used_at_refusal_bytes,
        at=trend.refused_at if trend else None,
    )
