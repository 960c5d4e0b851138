"""The node's tenants. Every change goes through here, to the disk and to the arbiter."""

import asyncio
import logging
import secrets
from collections.abc import Awaitable, Callable, Collection, Iterator, Sequence
from dataclasses import replace

from fairslice.core.devices.gpus import Sharing
from fairslice.core.errors import InputError
from fairslice.core.requests.request import LOWEST_LIMIT, MAX_GPUS_PER_CONTAINER
from fairslice.core.shares import Share
from fairslice.core.tenants.elasticity import RIGID
from fairslice.core.tenants.grants import Grant
from fairslice.core.tenants.tenant import Owner, Tenant
from fairslice.core.tenants.violations import FILES_LOST
from fairslice.core.units import format_bytes
from fairslice.node.config import AgentConfig
from fairslice.node.devices import cgroups
from fairslice.node.devices.inventory import Inventory
from fairslice.node.state.clock import Clock
from fairslice.node.state.store import LOCKS, Store
from fairslice.node.tenants.arbiter_supervisor import ArbiterSupervisor
from fairslice.node.tenants.frontend import Warn

log = logging.getLogger(__name__)

REPAIR_INTERVAL_S = 5.0


class TenantTable:
    def __init__(self, store: Store, inventory: Inventory, clock: Clock, config: AgentConfig) -> None:
        self.clock = clock
        self.arbiter = ArbiterSupervisor(config.policy)
        self.tenants = {tenant.name: tenant for tenant in store.load(config.enforcement)}
        self.newest_serial = max((tenant.serial for tenant in self.tenants.values()), default=0)
        self.before_release: list[Callable[[], Awaitable[None]]] = []
        self.on_release: list[Callable[[Tenant], None]] = []  # the last to be added is called first
        # Gets a tenant as it was, if it was, and as it is to be. It may change the second's elasticity.
        self.amend: Callable[[Tenant | None, Tenant], Tenant] = lambda old, new: new
        self.stored_revisions = {
            t.name: t.elasticity.revision for t in self.tenants.values() if t.elasticity.revision
        }
        self.on_revision: Callable[[], None] = lambda: None  # one has been stored
        store.on_saved = self._announce
        self._store, self._inventory, self._enforcement = store, inventory, config.enforcement
        self._creations: dict[str, asyncio.Future[bool]] = {}  # by tenant, until they are over
        for name in self.tenants:
            self._tell_arbiter(name)

    def admit(
        self,
        grants: Sequence[Grant],
        device_ids: Collection[str] = (),
        complete: Callable[[Tenant], Tenant] = replace,
        name: str | None = None,
    ) -> Tenant:
        """A new tenant with the default share. `complete` adds whatever else is known of it already.

        It holds its grants at once, but can run only when `stored` returns. Grants are in whole slices.
        `device_ids` are the front end's own names for what it gave out, if it has any. `name` is the one
        that it had before its record was lost.
        """
        if len(grants) > MAX_GPUS_PER_CONTAINER:
            raise InputError(f"a container can have at most {MAX_GPUS_PER_CONTAINER} GPUs, not {len(grants)}")
        tenant = complete(self._new_tenant(name or secrets.token_hex(12), grants, device_ids, in_slices=True))
        self._create(tenant := self._revised(None, tenant))
        log.info("tenant %s has %s", tenant.name, _describe(grants))
        return tenant

    async def stored(self, tenant: Tenant, patience_s: float | None = None) -> None:
        """Waits for a new tenant's files. If they cannot be written, it is dropped and refused."""
        if creation := self._creations.get(tenant.name):
            await asyncio.wait([creation], timeout=patience_s)
            if creation.done() and not creation.result():
                self._drop(tenant.name)
                self._inventory.judge()
                raise InputError(self._store.disk.problem or "the agent cannot write to its state folder")

    def rebuild(
        self,
        name: str,
        grants: Sequence[Grant],
        device_ids: Collection[str],
        owner: Owner | None,
        in_slices: bool = True,
    ) -> None:
        """Takes back a tenant whose record was lost. Until its settings are known again, its limit stays."""
        tenant, limits = self._new_tenant(name, grants, device_ids, in_slices), self._store.limits(name)
        share = Share.of_time(tenant.memory_part, limits.time_limit if limits else tenant.share.limit)
        tenant = replace(tenant, owner=owner, share=share, elasticity=limits.elasticity if limits else RIGID)
        self._create(self._revised(tenant, tenant))
        log.warning("tenant %s is rebuilt, with %s", name, _describe(grants))

    def update(self, tenant: Tenant) -> None:
        old = self.tenants[tenant.name]
        if (tenant := self._revised(old, tenant)) == old:
            return
        self.tenants[tenant.name] = tenant
        self._store.save(tenant)
        if replace(tenant, elasticity=old.elasticity) == old:
            return
        self._tell_arbiter(tenant.name)
        share = tenant.share
        log.info(
            "tenant %s is %s: share %.3g, limit %.3g", tenant.name, tenant.owner, share.guarantee, share.limit
        )

    async def release(self, names: Collection[str]) -> None:
        for listener in self.before_release if names else ():
            await listener()
        for name in names:
            self._drop(name)

    def is_running(self, name: str) -> bool:
        """An exempt tenant's processes take no locks, so any container's process on a GPU that it was the
        last to be given counts as its own. The node's own, such as a display server, would never end."""
        if self._store.user_pids(name):
            return True
        tenant, cards = self.tenants[name], self._inventory.cards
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
        cards = self._inventory.cards
        ways = {cards[gpu].sharing for gpu in tenant.quota_bytes if gpu in cards and tenant.memory_part < 1}
        return "mps" if "mps" in ways else "hybrid" if "hybrid" in ways else "turns"

    async def run(self, warn: Warn) -> None:
        """Repairs the folders that have lost files."""
        while True:
            await asyncio.sleep(REPAIR_INTERVAL_S)
            for tenant in () if self._store.disk.problem else self._repair():
                warn(tenant.owner, FILES_LOST)

    def _revised(self, old: Tenant | None, tenant: Tenant) -> Tenant:
        tenant, before = self.amend(old, tenant), old.elasticity if old else RIGID
        if replace(tenant.elasticity, revision=before.revision) == before:
            return tenant.with_elasticity(revision=before.revision)
        return tenant.with_elasticity(revision=before.revision + 1)

    def _announce(self, tenant: Tenant) -> None:
        """A change of memory is stored before any process hears of it."""
        revision = tenant.elasticity.revision
        if tenant.name in self.tenants and revision != self.stored_revisions.get(tenant.name, 0):
            self.stored_revisions[tenant.name] = revision
            self.arbiter.announce_limits(tenant.name)
            self.on_revision()

    def _new_tenant(
        self, name: str, grants: Sequence[Grant], device_ids: Collection[str], in_slices: bool
    ) -> Tenant:
        self.newest_serial += 1
        ids = tuple(device_ids) or (name,)  # bills tell by IDs whether one tenant took over from another
        tenant = Tenant(name, self.newest_serial, self.clock.now_s(), ids, 0, Share.of_time(0))
        tenant = tenant.with_grants(grants, self._inventory.cards, in_slices)
        # Its pod may have a limit, so it borrows no time until its settings are known.
        share = Share.of_time(tenant.memory_part, limit=max(tenant.memory_part, LOWEST_LIMIT))
        return replace(tenant, share=share, enforcement=self._enforcement, sharing=self.sharing_of(tenant))

    def _create(self, tenant: Tenant) -> None:
        def finish(_: object) -> None:
            self._creations.pop(tenant.name, None)
            self._tell_arbiter(tenant.name)

        self.tenants[tenant.name] = tenant
        self._creations[tenant.name] = self._store.create(tenant)
        self._creations[tenant.name].add_done_callback(finish)

    def _repair(self) -> Iterator[Tenant]:
        """Yields the tenants whose running processes are cut off by what was lost."""
        for name in self.tenants.keys() - self._creations.keys():
            if not self.tenants[name].misnumbered and (missing := self._store.missing_files(name)):
                log.warning("tenant %s has lost %s; writing it again", name, ", ".join(sorted(missing)))
                self._create(self.tenants[name])
                if LOCKS in missing:
                    yield self.tenants[name]

    def _drop(self, name: str) -> None:
        if tenant := self.tenants.pop(name, None):
            self.stored_revisions.pop(name, None)
            self.arbiter.drop(name)
            self._store.remove(name)
            for listener in reversed(self.on_release):
                listener(tenant)
            log.info("tenant %s (%s) is released", name, tenant.owner or "never identified")

    def _tell_arbiter(self, name: str) -> None:
        """A ticket has no GPU at first, and a new tenant no folder for its socket."""
        if (tenant := self.tenants.get(name)) and tenant.quota_bytes and name not in self._creations:
            self.arbiter.put(tenant, self._store.folder(name))


def _describe(grants: Sequence[Grant]) -> str:
    return ", ".join(f"{format_bytes(size_bytes)} of {gpu}" for gpu, size_bytes in grants) or "no GPU yet"
