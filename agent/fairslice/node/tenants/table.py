"""The node's tenants. Every change goes through here, to the disk and to the arbiter."""

import asyncio
import logging
import secrets
import time
from collections.abc import Callable, Collection, Iterator
from dataclasses import replace

from fairslice.core.accounting.meter import Meter
from fairslice.core.accounting.summary import Accounting
from fairslice.core.allocation import slices
from fairslice.core.devices.gpus import Sharing
from fairslice.core.errors import InputError
from fairslice.core.requests.request import MAX_GPUS
from fairslice.core.shares import Share
from fairslice.core.tenants.tenant import Owner, Tenant
from fairslice.core.tenants.usage import Usage
from fairslice.core.tenants.violations import FILES_LOST, UnenforcedProcess, WarningEvent
from fairslice.node.config import AgentConfig
from fairslice.node.devices import cgroups
from fairslice.node.devices.inventory import Inventory
from fairslice.node.state.clock import Clock
from fairslice.node.state.records import UsageRecord
from fairslice.node.state.store import LOCKS, Store
from fairslice.node.tenants.arbiter_supervisor import ArbiterSupervisor

log = logging.getLogger(__name__)

# This often the counters are stored. It bounds the use that goes uncounted when the agent is killed.
FLUSH_INTERVAL_S = 5.0
# How long a scrape, or the agent's end, waits for the disk.
DISK_PATIENCE_S = 0.5
# A tenant that is alone asks for no turns, so if it also works too little for NVML, only asking shows it.
LONGEST_UNASKED_S = 60.0


class Registry:
    def __init__(self, store: Store, inventory: Inventory, config: AgentConfig) -> None:
        self.store = store
        self.inventory = inventory
        self.arbiter = ArbiterSupervisor(config.policy, self._record)
        self.meter = Meter()
        self.unenforced: list[UnenforcedProcess] = []
        self.withheld: set[str] = set()  # free slices whose memory is not
        self.on_release: list[Callable[[Tenant], None]] = []  # called while the meter still has it
        self._enforcement = config.enforcement
        self.tenants = {tenant.name: tenant for tenant in store.load(config.enforcement)}
        self.newest_serial = max((tenant.serial for tenant in self.tenants.values()), default=0)
        self._busy_ns: dict[str, int] = {}  # by GPU, at the last collection
        self._collected_s = time.monotonic()
        self._charged_for_unenforced: set[str] = set()  # in the meter now
        self._creations: dict[str, asyncio.Future[bool]] = {}  # by tenant, until they are over
        self._flushing: asyncio.Future[bool] | None = None
        self._flushed: object = None
        stored = store.read(UsageRecord) or UsageRecord(version=1, totals=[])
        self.clock = Clock.resume(stored.clock, store.boot_id)
        self.meter.restore(stored.totals, self.tenants.keys() | store.damaged, time.monotonic())
        self.accounting = Accounting(
            self.meter, self.tenants.values(), stored.arrears, config.scrape_interval_seconds
        )
        for tenant in self.tenants.values():
            self._tell_arbiter(tenant.name)

    def admit(self, ids: Collection[str], complete: Callable[[Tenant], Tenant] = replace) -> Tenant:
        """A new tenant with the default share. `complete` adds whatever else is known of it already.

        It holds its slices at once, but can run only when `stored` returns.
        """
        gpus = slices.count_by_gpu(ids)
        if len(gpus) > MAX_GPUS:
            raise InputError(f"a container can have at most {MAX_GPUS} GPUs, not {len(gpus)}")
        tenant = complete(self._new_tenant(secrets.token_hex(12), ids))
        self._create(tenant)
        log.info("tenant %s has %d slices of %s", tenant.name, len(ids), ", ".join(gpus))
        return tenant

    async def stored(self, tenant: Tenant, patience_s: float | None = None) -> None:
        """Waits for a new tenant's files. If they cannot be written, it is dropped and refused."""
        if creation := self._creations.get(tenant.name):
            await asyncio.wait([creation], timeout=patience_s)
            if creation.done() and not creation.result():
                self._drop(tenant.name)
                self.inventory.judge()
                raise InputError(self.store.disk.problem or "the agent cannot write to its state folder")

    def rebuild(self, name: str, ids: Collection[str], owner: Owner | None, is_ticket: bool = False) -> None:
        """Takes back a tenant whose record was lost. Until its settings are known again, its limit stays."""
        tenant, limits = replace(self._new_tenant(name, ids), owner=owner), self.store.limits(name)
        if is_ticket:
            granted, cards = limits.quota_bytes if limits else {}, self.inventory.cards
            part = min(
                (size / cards[gpu].usable_bytes for gpu, size in granted.items() if gpu in cards), default=0
            )
            integrated = any(cards[gpu].integrated for gpu in granted if gpu in cards)
            tenant = replace(
                tenant, granted_bytes=tuple(granted.items()), memory_part=part, integrated=integrated
            )
        self._create(
            replace(tenant, share=Share.of_time(tenant.memory_part, limits.time_limit if limits else 1))
        )
        log.warning("tenant %s is rebuilt, with %d slices", name, len(ids))

    def update(self, tenant: Tenant) -> None:
        if tenant == self.tenants[tenant.name]:
            return
        self.tenants[tenant.name] = tenant
        self.store.save(tenant)
        self._tell_arbiter(tenant.name)
        share = tenant.share
        log.info(
            "tenant %s is %s: share %.3g, limit %.3g", tenant.name, tenant.owner, share.guarantee, share.limit
        )

    async def release(self, names: Collection[str]) -> None:
        if names:
            await self.collect()  # their last use
        for name in names:
            self._drop(name)

    def is_running(self, name: str) -> bool:
        """An exempt tenant's processes take no locks, so any container's process on a GPU that it was the
        last to be given counts as its own. The node's own, such as a display server, would never end."""
        if self.store.user_pids(name):
            return True
        tenant, cards = self.tenants[name], self.inventory.cards
        if not tenant.exempt:
            return False
        passed_on = {gpu for t in self.tenants.values() if t.serial > tenant.serial for gpu in t.quota_bytes}
        return any(
            cgroups.is_in_container(pid)
            for gpu in (tenant.quota_bytes.keys() & cards.keys()) - passed_on
            for pid in cards[gpu].processes or ()
        )

    def sharing_of(self, tenant: Tenant) -> Sharing:
        """One that has its GPUs to itself has no use for MPS."""
        cards = self.inventory.cards
        ways = {cards[gpu].sharing for gpu in tenant.quota_bytes if gpu in cards and tenant.memory_part < 1}
        return "mps" if "mps" in ways else "hybrid" if "hybrid" in ways else "turns"

    async def run(self, warn: Callable[[Owner | None, WarningEvent], None]) -> None:
        """Keeps the counters stored, and mends the folders that have lost files."""
        while True:
            await asyncio.sleep(FLUSH_INTERVAL_S)
            if self.tenants and self.may_have_news():
                await self.collect()
            await self.flush()
            for tenant in () if self.store.disk.problem else self._mend():
                warn(tenant.owner, FILES_LOST)

    async def flush(self) -> None:
        """Stores the counters. One that a scrape has shown must never come back lower: Prometheus would take
        that for a new start, and count all of it again."""
        if self._flushing and not (await asyncio.wait([self._flushing], timeout=DISK_PATIENCE_S))[0]:
            return
        tenants, arrears = list(self.tenants.values()), self.accounting.arrears()
        failed = self._flushing and self._flushing.done() and not self._flushing.result()
        if failed or (self.meter.changes, tenants, arrears) != self._flushed:
            self._flushed = self.meter.changes, tenants, arrears
            record = UsageRecord.model_construct(
                version=1, totals=self.meter.totals(tenants), arrears=arrears, clock=self.clock
            )
            self._flushing = self.store.write_now(record)
            await asyncio.wait([self._flushing], timeout=DISK_PATIENCE_S)

    async def close(self) -> None:
        await self.collect()
        await self.flush()
        await self.store.disk.settle(DISK_PATIENCE_S)

    def may_have_news(self) -> bool:
        """Whether a collection is worth waking the arbiter. NVML's utilisation is in whole percent, so it
        misses a tenant with a very low limit; but that one has to ask for its turns."""
        if self.arbiter.has_heard_tenant or time.monotonic() - self._collected_s >= LONGEST_UNASKED_S:
            return True
        return any(
            card.sensors.busy_ratio is None or card.busy_ns != self._busy_ns.get(uuid)
            for uuid, card in self.inventory.cards.items()
        )

    async def collect(self) -> None:
        """Brings the meter up to date."""
        await self.arbiter.collect(
            self._charged_for_unenforced | {s.tenant for s in self.unenforced if s.tenant}
        )
        self._collected_s = time.monotonic()
        cards, before_ns = self.inventory.cards, self._busy_ns
        self._busy_ns = {uuid: card.busy_ns for uuid, card in cards.items()}
        # The GPUs of an exempt tenant are its own, so whatever NVML sees on them is its doing, unless it is
        # an init container's and they have passed to a later one.
        by_age = sorted(self.tenants.values(), key=lambda tenant: tenant.serial)
        newest = {gpu: tenant for tenant in by_age for gpu in tenant.quota_bytes}
        for tenant in by_age:
            for gpu in tenant.quota_bytes.keys() & cards.keys() if tenant.exempt else ():
                gpu_ns = max(0, cards[gpu].busy_ns - before_ns.get(gpu, 0))
                usage = Usage(gpu_ns=gpu_ns, used_bytes=cards[gpu].used_bytes or 0)
                self.meter.record(tenant, gpu, usage if newest[gpu] is tenant else Usage())
        self.accounting.update(by_age, cards.values(), self.clock.now_s())

    def _new_tenant(self, name: str, ids: Collection[str]) -> Tenant:
        cards, gpus = self.inventory.cards, slices.count_by_gpu(ids)
        part = min((count / cards[gpu].slice_count for gpu, count in gpus.items() if gpu in cards), default=0)
        self.newest_serial += 1
        share = Share.of_time(part)
        tenant = Tenant(
            name,
            self.newest_serial,
            self.clock.now_s(),
            tuple(ids),
            part,
            share,
            enforcement=self._enforcement,
            integrated=any(cards[gpu].integrated for gpu in gpus if gpu in cards),
        )
        return replace(tenant, sharing=self.sharing_of(tenant))

    def _create(self, tenant: Tenant) -> None:
        def finish(_: object) -> None:
            self._creations.pop(tenant.name, None)
            self._tell_arbiter(tenant.name)

        self.tenants[tenant.name] = tenant
        self._creations[tenant.name] = self.store.create(tenant)
        self._creations[tenant.name].add_done_callback(finish)

    def _mend(self) -> Iterator[Tenant]:
        """Yields the tenants whose running processes are cut off by what was lost."""
        for name in self.tenants.keys() - self._creations.keys():
            if missing := self.store.missing_files(name):
                log.warning("tenant %s has lost %s; writing it again", name, ", ".join(sorted(missing)))
                self._create(self.tenants[name])
                if LOCKS in missing:
                    yield self.tenants[name]

    def _drop(self, name: str) -> None:
        if tenant := self.tenants.pop(name, None):
            self._charged_for_unenforced.discard(name)
            self.arbiter.drop(name)
            self.store.remove(name)
            for listener in self.on_release:
                listener(tenant)
            self.meter.retire(tenant, time.monotonic())
            log.info("tenant %s (%s) is released", name, tenant.owner or "never identified")

    def _tell_arbiter(self, name: str) -> None:
        """A ticket has no GPU at first, and a new tenant no folder for its socket."""
        if (tenant := self.tenants.get(name)) and tenant.quota_bytes and name not in self._creations:
            self.arbiter.put(tenant, self.store.folder(name))

    def _record(self, name: str, usages: list[Usage]) -> None:
        tenant = self.tenants.get(name)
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
