"""The loop of elastic memory. It rests while no tenant has asked for any, and with the arbiter down."""

import asyncio
import contextlib
import time
from collections.abc import Sequence
from dataclasses import replace

from fairslice.core.elastic import resizing
from fairslice.core.elastic.processes import UNHEARD, ProcessMemory, TenantMemory
from fairslice.core.elastic.resizing import ResizeStatus
from fairslice.core.errors import InputError
from fairslice.core.reports.pod_reports import ElasticMemory
from fairslice.core.tenants.tenant import Tenant
from fairslice.core.units import SECOND, format_bytes
from fairslice.node.config import AgentConfig
from fairslice.node.devices.inventory import Inventory
from fairslice.node.elastic.lender import LONGEST_GAP_S, Lender
from fairslice.node.elastic.loan_monitor import LoanMonitor, borrowed_bytes
from fairslice.node.elastic.resizer import Resizer
from fairslice.node.elastic.self_test import SelfTests
from fairslice.node.state.store import Store
from fairslice.node.tenants.frontend import Frontend, PodSource
from fairslice.node.tenants.table import TenantTable
from fairslice.node.tenants.usage_collector import UsageCollector

INTERVAL_S = 0.5
# These bound what a tenant that never stops sending news can cost.
SHORTEST_REST_S, REST_FACTOR = 0.005, 5


class MemoryManager:
    def __init__(
        self,
        table: TenantTable,
        usage: UsageCollector,
        inventory: Inventory,
        store: Store,
        config: AgentConfig,
        pods: PodSource | None,
    ) -> None:
        self._table, self._usage, self._inventory, self._store = table, usage, inventory, store
        self._tests = SelfTests(table, inventory, store)
        self._resizer = Resizer(table, inventory, config, pods)
        self._lender = Lender(table, inventory, self._tests, config)
        self._monitor = LoanMonitor(table, usage, inventory, self._tests, config)
        self.lends = bool(config.elastic.gpus)
        self._news = asyncio.Event()
        self._billed_s = time.monotonic()
        table.amend = self._lender.amend
        table.on_revision = table.arbiter.on_memory = self._news.set
        table.on_release.append(self._forget)
        self._tests.on_change = self._set_aside

    @property
    def resizes(self) -> bool:
        return not self._resizer.refusal

    def on_sample(self) -> None:
        self._tests.forget_cordoned()
        if self._is_needed():
            self._news.set()

    async def run(self, frontend: Frontend) -> None:
        self._tests.warn = self._resizer.warn = self._monitor.warn = frontend.warn
        self._resizer.on_resized, self._monitor.evict = frontend.on_offer_changed, frontend.evict
        await self._inventory.settled.wait()
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self._tests.run())
            while True:
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(INTERVAL_S if self._is_needed() else None):
                        await self._news.wait()
                self._news.clear()
                if self._lender.known:
                    await asyncio.sleep(max(SHORTEST_REST_S, REST_FACTOR * await self._step()))

    async def resize(self, name: str, size_bytes: int) -> ResizeStatus:
        """For a standalone agent. A request that is refused leaves nothing behind."""
        own = self._table.tenants[name].elasticity
        asked = self._table.tenants[name].with_elasticity(request=replace(own.request, size_bytes=size_bytes))
        if (status := self._resizer.preview(asked, UNHEARD)[1]).state == "refused":
            raise InputError(f"it cannot grow to {format_bytes(size_bytes)}, as {status.note}")
        self._table.update(asked)
        self._resizer.review(self._table.tenants[name], UNHEARD)
        for _ in range(20):  # a shrink that fits takes a few rounds
            await asyncio.sleep(INTERVAL_S / 5)
            tenant = self._table.tenants.get(name)
            if not tenant or (resizing.is_settled(tenant) and self._is_stored(tenant)):
                break
        return self._resizer.statuses.get(name, status)

    def report(self, tenant: Tenant) -> ElasticMemory | None:
        if not (known := self._lender.known.get(tenant.name)):
            return None
        own, status = tenant.elasticity, self._resizer.statuses.get(tenant.name, ResizeStatus("waiting"))
        usage = self._usage.meter.latest(tenant, next(iter(tenant.quota_bytes)))
        return ElasticMemory(
            wanted_bytes=own.request.size_bytes,
            resize="waiting" if status.state == "done" and not resizing.is_settled(tenant) else status.state,
            resize_note=status.note or None,
            limit_bytes=own.request.limit_bytes,
            ceiling_bytes=own.ceiling_bytes,
            loan_problem=self._lender.problem(tenant) or None if own.consents else None,
            state=own.phase,
            borrowed_bytes=borrowed_bytes(tenant, known.memory),
            suspended_bytes=(known.memory.used_bytes or own.allowances[0].size_bytes)
            if own.phase == "suspended"
            else 0,
            lent_bytes=sum(
                max(tenant.quota_bytes[a.gpu] - a.size_bytes, 0) for a in own.allowances if a.phase == "awake"
            ),
            suspensions=usage.suspensions,
            wake_seconds=round(usage.wake_ns / SECOND, 3),
            woken_by=self._monitor.woken_by.get(tenant.name),
        )

    def _is_needed(self) -> bool:
        """A tenant that has been resized, and asks nothing more, needs no watching."""
        return any(
            tenant.elasticity.consents
            or tenant.elasticity.allowances
            or not resizing.is_settled(tenant)
            or self._resizer.statuses.get(tenant.name, ResizeStatus("waiting")).state != "done"
            for tenant in map(self._table.tenants.__getitem__, self._lender.known)
        )

    def _is_stored(self, tenant: Tenant) -> bool:
        return self._table.stored_revisions.get(tenant.name) == tenant.elasticity.revision

    async def _step(self) -> float:
        """Returns the processor time that it took."""
        tenants, known = self._table.tenants, self._lender.known
        # A process that starts after this reads the limits that are stored by now.
        before = {
            name: (self._table.stored_revisions.get(name), self._store.started_pids(name)) for name in known
        }
        heard = await self._table.arbiter.read_memory(list(before))
        began_s, now_s = time.thread_time(), time.monotonic()
        if heard is None:
            return 0
        for name in known:
            known[name].memory = (
                self._memory(tenants[name], heard[name], *before[name]) if name in heard else UNHEARD
            )
        for name in (each for each in list(known) if tenants[each].owner):
            revision = tenants[name].elasticity.revision
            self._resizer.review(tenants[name], known[name].memory)
            if tenants[name].elasticity.revision != revision:
                known[name].memory = replace(known[name].memory, is_confirmed=False)
        for tenant, notice in list(self._lender.step(now_s)):
            self._monitor.hear(tenants[tenant.name], notice, now_s)
        elapsed_s, self._billed_s = min(now_s - self._billed_s, LONGEST_GAP_S), now_s
        for name in (each for each in known if tenants[each].elasticity.consents):
            self._monitor.follow(
                tenants[name], known[name].memory, self._lender.problem(tenants[name]), elapsed_s, now_s
            )
        self._set_aside()
        return time.thread_time() - began_s

    def _memory(
        self, tenant: Tenant, processes: Sequence[ProcessMemory], revision: int | None, started: set[int]
    ) -> TenantMemory:
        """While NVML is silent, no cut can be confirmed."""
        cards, joined = self._inventory.cards, self._store.user_pids(tenant.name)
        listed = [cards[gpu].processes if gpu in cards else None for gpu in tenant.quota_bytes]
        resident = [{pid: size for pid, size in (each or {}).items() if pid in joined} for each in listed]
        is_current = revision == tenant.elasticity.revision and None not in listed
        return TenantMemory.of(
            processes,
            started.union(*resident),
            revision if is_current else None,
            max(sum(each.values()) for each in resident),
        )

    def _set_aside(self) -> None:
        self._inventory.set_aside_bytes = self._tests.set_aside_bytes + self._lender.stuck_bytes()

    def _forget(self, tenant: Tenant) -> None:
        if self._lender.known.pop(tenant.name, None):
            self._resizer.forget(tenant)
            self._monitor.forget(tenant)
            self._set_aside()
            self._news.set()
