"""The node's tenants. Every change goes through here, to the disk first and then to the arbiter."""

import logging
import secrets
import time
from collections.abc import Callable, Collection
from dataclasses import replace

from fairslice.core import slices
from fairslice.core.errors import InputError
from fairslice.core.meter import Meter
from fairslice.core.shares import Share
from fairslice.core.tenants import Tenant
from fairslice.core.usage import Usage
from fairslice.node.inventory import Inventory
from fairslice.node.store import Store
from fairslice.node.supervisor import Supervisor

log = logging.getLogger(__name__)

MAX_GPUS_PER_TENANT = 16  # MAX_GPUS in the interposer


class Registry:
    def __init__(self, store: Store, inventory: Inventory, window_ns: int) -> None:
        self.store = store
        self.inventory = inventory
        self.arbiter = Supervisor(window_ns, self._record)
        self.meter = Meter()
        self.on_refusal: Callable[[Tenant, Usage], None] = lambda tenant, usage: None
        self.tenants = {tenant.name: tenant for tenant in store.load()}
        self.newest_serial = max((tenant.serial for tenant in self.tenants.values()), default=0)
        self._busy_ns = {uuid: card.busy_ns for uuid, card in inventory.cards.items()}
        for tenant in self.tenants.values():
            self.arbiter.put(tenant, store.folder(tenant.name))

    def admit(self, ids: Collection[str], complete: Callable[[Tenant], Tenant] = replace) -> Tenant:
        """A new tenant with the default share. `complete` adds whatever else is known of it already."""
        capacity = self.inventory.capacity()
        slices.check(ids, capacity)
        gpus = slices.count_by_gpu(ids)
        if len(gpus) > MAX_GPUS_PER_TENANT:
            raise InputError(f"a container can have at most {MAX_GPUS_PER_TENANT} GPUs, not {len(gpus)}")
        part = len(ids) / sum(capacity[gpu] for gpu in gpus)
        self.newest_serial += 1
        name = secrets.token_hex(12)
        tenant = complete(
            Tenant(name, self.newest_serial, time.time(), tuple(ids), part, Share.of_time(part))
        )
        try:
            self.store.save(tenant)
        except OSError as error:
            self.store.remove(name)
            raise InputError(f"the agent cannot write to its state folder: {error.strerror}") from None
        self._enter(tenant)
        log.info("tenant %s has %d slices of %s", name, len(ids), ", ".join(gpus))
        return tenant

    def update(self, tenant: Tenant) -> None:
        if tenant == self.tenants[tenant.name]:
            return
        try:
            self.store.save(tenant)
        except OSError as error:
            log.error("tenant %s: its new settings apply, but could not be stored: %s", tenant.name, error)
        self._enter(tenant)
        share = tenant.share
        log.info(
            "tenant %s is %s: share %.3g, limit %.3g", tenant.name, tenant.owner, share.guarantee, share.limit
        )

    async def release(self, names: Collection[str]) -> None:
        if not names:
            return
        await self.collect()  # their last use
        for name in names:
            if tenant := self.tenants.pop(name, None):
                self.arbiter.drop(name)
                self.store.remove(name)
                self.meter.retire(tenant, time.monotonic())
                log.info("tenant %s (%s) is released", name, tenant.owner or "never identified")

    async def collect(self) -> None:
        """Brings the meter up to date."""
        await self.arbiter.collect()
        cards, before_ns = self.inventory.cards, self._busy_ns
        self._busy_ns = {uuid: card.busy_ns for uuid, card in cards.items()}
        for tenant in self.tenants.values():
            # Its GPUs are its own, so whatever NVML sees on them is its doing.
            for gpu in () if tenant.intercepted else tenant.quota_bytes.keys() & before_ns.keys():
                usage = Usage(gpu_ns=cards[gpu].busy_ns - before_ns[gpu], used_bytes=cards[gpu].used_bytes)
                self.meter.record(tenant, gpu, usage)

    def _enter(self, tenant: Tenant) -> None:
        self.tenants[tenant.name] = tenant
        self.arbiter.put(tenant, self.store.folder(tenant.name))

    def _record(self, name: str, usages: list[Usage]) -> None:
        tenant = self.tenants.get(name)
        if tenant is None or not tenant.intercepted:
            return
        for gpu, usage in zip(tenant.quota_bytes, usages, strict=True):
            self.meter.record(tenant, gpu, usage)
            if usage.refusals:
                self.on_refusal(tenant, usage)
