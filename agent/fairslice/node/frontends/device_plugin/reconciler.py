"""Follows each tenant's pod: learns which it is, applies its settings, and releases the tenant at its end."""

import asyncio
import contextlib
import logging
import time
from collections.abc import Callable, Collection, Iterator
from dataclasses import replace

from fairslice.core.allocation import owners, slices
from fairslice.core.allocation.owners import Listing
from fairslice.core.allocation.plans import PodPlan
from fairslice.core.ecosystem import kai_tickets
from fairslice.core.errors import InputError
from fairslice.core.requests.pods import Pod
from fairslice.core.tenants.tenant import Owner, Tenant
from fairslice.core.tenants.violations import FILES_LOST, WarningEvent
from fairslice.core.units import SLICE_BYTES
from fairslice.kubelet.channel import KubeletError
from fairslice.kubelet.podresources import list_containers
from fairslice.node.config import AgentConfig
from fairslice.node.devices import cgroups
from fairslice.node.devices.inventory import Inventory
from fairslice.node.frontends.device_plugin.allocators import SliceAllocator, TicketAllocator
from fairslice.node.frontends.device_plugin.recovery import Recovery
from fairslice.node.state.store import Store
from fairslice.node.tenants.frontend import PodSource, Warn
from fairslice.node.tenants.table import TenantTable
from fairslice.node.tenants.usage_collector import UsageCollector

log = logging.getLogger(__name__)

# The kubelet records an allocation just after Allocate returns, and allows 100 listings a second.
SETTLE_S = 0.05
HURRIED_S, HURRY_FOR_S = 0.25, 5.0
RELAXED_S = 2.0
# On a full node whose pods come and go, rounds would otherwise fill the loop and hold up Allocate.
REST_FACTOR = 10
# While every tenant has its living pod, only a change of pods can bring work, and that wakes us.
CALM_S = 8.0
# A container can outlast its pod's removal by a moment.
LINGER_S = 3.0
# An unidentified init container never appears in a listing, so asking for it grows rare.
RELIST_S = 30.0


class Reconciler:
    def __init__(
        self,
        table: TenantTable,
        usage: UsageCollector,
        inventory: Inventory,
        store: Store,
        config: AgentConfig,
        source: PodSource,
        allocator: SliceAllocator | TicketAllocator,
        warn: Warn,
        on_offer_changed: Callable[[], None],
    ) -> None:
        self._table, self._usage, self._inventory, self._store = table, usage, inventory, store
        self._config, self._source = config, source
        self._allocator, self._warn, self._on_offer_changed = allocator, warn, on_offer_changed
        self._recovery = Recovery(table, inventory, store, config, self._allocator.resource)
        self._wake = asyncio.Event()
        self._reconciling = asyncio.Lock()
        self._hurry_until_s = time.monotonic() + HURRY_FOR_S
        self._relist_s = self._released_s = 0.0
        self._calm = False
        self._kubelet_lists = True  # it answered when it was last asked
        self._warnings: dict[str, WarningEvent | None] = {}
        self._configured: dict[str, tuple[Tenant, Pod]] = {}  # what each one's settings last came from
        self._over_since_s: dict[str, float] = {}

    def wake(self) -> None:
        """The pods have changed."""
        self._wake.set()

    def hurry(self) -> None:
        """There is a new tenant."""
        self._hurry_until_s = time.monotonic() + HURRY_FOR_S
        self._wake.set()

    async def run(self) -> None:
        while True:
            hurried = time.monotonic() < self._hurry_until_s
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(HURRIED_S if hurried else CALM_S if self._calm else RELAXED_S):
                    await self._wake.wait()
            await asyncio.sleep(SETTLE_S)
            self._wake.clear()
            began_s = time.thread_time()
            await self.confirm()
            await asyncio.sleep(min(REST_FACTOR * (time.thread_time() - began_s), RELAXED_S))

    async def require_settings(self, ids: Collection[str]) -> None:
        """Refuses a container that is about to start while its settings are unknown."""
        self._relist_s = 0
        await self.confirm()
        wanted = frozenset(ids)
        holders = [tenant for tenant in self._tenants().values() if tenant.slice_set == wanted]
        tenant = max(holders, key=lambda each: each.serial, default=None)
        if tenant and not tenant.quota_bytes:
            warning = self._warnings.get(tenant.name)
            raise InputError(warning.message if warning else "the container's limits are not known yet")
        # One that the kubelet leaves out of its listing is an init container, which may never be confirmed.
        unconfirmed = tenant and not tenant.configured and tenant.name not in self._configured
        if tenant and unconfirmed and (tenant.owner or not self._kubelet_lists):
            silent = (
                "API server has not shown its pod" if tenant.owner else "kubelet does not say whose it is"
            )
            raise InputError(f"the container's settings are not known yet: the {silent}")

    async def confirm(self) -> None:
        """Brings every tenant in line with what the kubelet and the API server say now."""
        async with self._reconciling:
            self.recover()
            listing = await self._ask_kubelet()
            self._identify(listing)
            for tenant in list(self._tenants().values()):
                self._configure(tenant)
            await self._release(listing)
            self._inventory.limit_containers(frozenset(self._cgroup_limits()))

    def recover(self) -> None:
        for owner in self._recovery.rebuild(self._source.pods, self._source.synced):
            self._warn(owner, FILES_LOST)

    def _tenants(self) -> dict[str, Tenant]:
        """Those that came through the device plugin."""
        return {name: tenant for name, tenant in self._table.tenants.items() if not tenant.claim}

    def _seem_over(self) -> set[str]:
        if not self._source.synced:
            return set()
        tenants, pods = self._tenants().values(), self._source.pods
        now_s = self._table.clock.now_s()
        claimed = {tenant.owner for tenant in tenants}
        over = {t.name for t in tenants if owners.seems_over(t, pods, claimed, now_s)}
        # Pods that come and go between two rounds would otherwise pile up, and make the rounds rarer still.
        if not all(tenant.pod_uid for tenant in tenants):
            over |= owners.forgotten(tenants, self._recovery.recorded())
        return over | owners.superseded(tenants)

    async def _ask_kubelet(self) -> Listing | None:
        """None if there was no need to ask, or no answer."""
        tenants, now_s = self._tenants().values(), time.monotonic()
        due = now_s < self._hurry_until_s or now_s >= self._relist_s
        if not (due and any(tenant.owner is None for tenant in tenants)) and not self._seem_over():
            return None
        newest_serial = self._table.newest_serial
        try:
            containers = await list_containers(self._config.kubelet_root, self._allocator.resource)
        except KubeletError as error:
            log.warning("the kubelet does not say who holds the slices: %s", error)
            self._relist_s, self._kubelet_lists = 0, False
            return None
        self._relist_s, self._kubelet_lists = now_s + RELIST_S, True
        return Listing(containers, newest_serial)

    def _listed(self, listing: Listing | None, names: Collection[str]) -> dict[str, Owner]:
        tenants = self._tenants().values()
        return owners.listed_owners(tenants, listing, names) if listing and names else {}

    def _identify(self, listing: Listing | None) -> None:
        """All evidence at once: by the listing alone, a rebuilt init container could pass for the app
        container that has its slices now."""
        pods = self._source.pods
        if texts := {
            name: cgroups.of_process(max(self._store.user_pids(name), default=None))
            for name, tenant in self._tenants().items()
            if not tenant.pod_uid
        }:
            tenants, recorded = list(self._tenants().values()), self._recovery.owners(texts, pods)
            listed = self._listed(listing, texts)
            for tenant in owners.identify(tenants, listed, pods.values(), texts, recorded):
                self._table.update(tenant)

    def _configure(self, tenant: Tenant) -> None:
        owner = tenant.owner
        if not owner or not (pod := self._source.pods.get(owner.pod_uid or "")):
            return
        if tenant.quota_bytes and self._configured.get(tenant.name) == (tenant, pod):
            return
        self._configured[tenant.name] = tenant, pod
        tenant, warning = self._settings(tenant, pod, owner.container)
        finished = pod.containers[owner.container].finished
        self._table.update(tenant if tenant.finished == finished else replace(tenant, finished=finished))
        if warning and warning != self._warnings.get(tenant.name):
            self._warn(owner, warning)
        self._warnings[tenant.name] = warning

    def _cgroup_limits(self) -> Iterator[cgroups.CgroupLimit]:
        if not (root := self._config.cgroups):
            return
        for tenant in self._table.tenants.values():
            owner, sizes_bytes = tenant.owner, tenant.quota_bytes
            if (
                not owner
                or tenant.exempt
                or tenant.finished
                or not (pod := self._source.pods.get(owner.pod_uid or ""))
            ):
                continue
            if tenant.elasticity.consents and self._config.elastic.gpus:
                sizes_bytes = {gpu: self._most_bytes(tenant, gpu) for gpu in sizes_bytes}
            if tenant.enforcement != "enforce":  # the driver may still have an earlier agent's limit
                sizes_bytes = dict.fromkeys(sizes_bytes, cgroups.NO_LIMIT_BYTES)
            for name in tenant.containers:
                if (runtime_id := pod.containers[name].runtime_id) and not pod.ended:
                    yield cgroups.CgroupLimit(root, runtime_id, tuple(sizes_bytes.items()))

    def _most_bytes(self, tenant: Tenant, gpu: str) -> int:
        """That a borrower may come to hold, with the slice for its wake."""
        by_ratio_bytes = int(tenant.quota_bytes[gpu] * self._config.elastic.max_ratio)
        limit_bytes = min(tenant.elasticity.request.limit_bytes, by_ratio_bytes)
        return max(limit_bytes, tenant.allowed_bytes(gpu)) + SLICE_BYTES

    def _settings(self, tenant: Tenant, pod: Pod, container: str) -> tuple[Tenant, WarningEvent | None]:
        config, tenant = self._config, replace(tenant, workload=pod.family)
        if not tenant.quota_bytes:
            pods, cards = self._source.pods.values(), self._inventory.cards
            try:
                tenant = kai_tickets.redeem(tenant, pod, pods, cards, config.kai_reservation_namespace)
            except InputError as error:
                return tenant, WarningEvent("GPUNotReserved", f"container {container} cannot start: {error}")
        elif config.mode == "kai" and not tenant.configured and tenant.pool == Tenant.pool:
            tenant = kai_tickets.in_queue(tenant, pod)  # it was rebuilt, and its files told only its quota
        # With no controller, nothing keeps a tenant from writing a plan of its own.
        plan = PodPlan.of(pod) if config.mode == "controller" else None
        if plan and not tenant.configured and (fraction_ppm := plan.fraction_ppm_of(container)):
            others = [each for each in self._table.tenants.values() if each.name != tenant.name]
            tenant = slices.with_fraction(tenant, fraction_ppm, self._inventory.cards, others)
        return owners.configure(tenant, pod, container, plan)

    async def _release(self, listing: Listing | None) -> None:
        now_s, seem_over = time.monotonic(), self._seem_over()
        self._calm = self._source.synced and not seem_over and len(self._configured) == len(self._tenants())
        over = seem_over - self._listed(listing, seem_over).keys() if listing else set()
        self._over_since_s = {name: self._over_since_s.get(name, now_s) for name in over}
        self._usage.accounting.note_over(over, self._table.clock.now_s())
        due = {name for name, since_s in self._over_since_s.items() if now_s - since_s >= LINGER_S}
        lingering = {name for name in due if self._table.is_running(name)}
        if self._allocator.note(seem_over, lingering):
            self._on_offer_changed()
        # Each release takes a collection, so those of a busy node go in batches.
        if (gone := due - lingering) and now_s - self._released_s >= LINGER_S / 3:
            self._released_s = now_s
            await self._table.release(gone)
            for name in gone:
                self._warnings.pop(name, None)
                self._configured.pop(name, None)
