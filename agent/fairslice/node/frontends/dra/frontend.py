"""Tenants from ResourceClaims. After a change of `api`, it serves those that remain and takes no more."""

import asyncio
import contextlib
import logging
import time
from collections.abc import Mapping, Sequence

from fairslice.core.dra import claims, devices, preparation
from fairslice.core.dra.preparation import AllocatedDevice, NoRoomError, WantedTenant
from fairslice.core.errors import InputError
from fairslice.core.requests.pods import Pod
from fairslice.core.requests.request import API
from fairslice.core.tenants.tenant import Owner
from fairslice.core.tenants.violations import FILES_LOST, WarningEvent
from fairslice.kube.api import ApiError, Object
from fairslice.kube.own_node import OwnNode
from fairslice.kubelet.dra_plugin import ClaimRef, DraPlugin
from fairslice.node.config import AgentConfig
from fairslice.node.devices.inventory import Inventory
from fairslice.node.frontends.dra.claim_files import cdi_names
from fairslice.node.frontends.dra.publisher import SlicePublisher
from fairslice.node.frontends.dra.tenants import ClaimTenants
from fairslice.node.state.store import Store
from fairslice.node.tenants.frontend import PodSource, Warn
from fairslice.node.tenants.table import TenantTable

log = logging.getLogger(__name__)

INTERVAL_S, SETTLE_S, LOOK_AGAIN_S = 2.0, 0.2, 0.02
# The kubelet allows a call 45 s, and after a refusal waits about a minute. So what will pass is waited for.
PATIENCE_S, PROCESSES_PATIENCE_S = 20.0, 5.0


class DraFrontend:
    def __init__(
        self,
        table: TenantTable,
        inventory: Inventory,
        store: Store,
        config: AgentConfig,
        source: PodSource,
        node: OwnNode,
        warn: Warn,
    ) -> None:
        self.publisher = SlicePublisher(table, inventory, config, node, warn)
        self.plugin = DraPlugin(self, config.kubelet_root, node.name)
        self._table, self._inventory, self._store, self._config = table, inventory, store, config
        self._source, self._node, self._warn = source, node, warn
        self._tenants = tenants = ClaimTenants(table, inventory, store, config, warn)
        self._wake = asyncio.Event()
        self._rebuilding = asyncio.Lock()
        self._sound_joiners, self._evicting = set[str](), set[str]()
        # The claims whose CDI files name tenants that have no record, with the names by part.
        names = {uid: tenants.files.tenant_names(uid) for uid in tenants.files.claims()}
        self._lost = {
            uid: each for uid, each in names.items() if not each or {*each.values()} - table.tenants.keys()
        }
        self._damaged = store.damaged & {name for each in self._lost.values() for name in each.values()}
        store.damaged -= self._damaged

    def wake(self) -> None:
        """The pods have changed."""
        self._wake.set()

    async def run(self) -> None:
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self.publisher.run(lambda: self.plugin.registered))
            while True:
                if self._is_needed():
                    self._tenants.repair_files()
                    serving = tasks.create_task(self.plugin.serve())
                    await self._follow_pods()
                    serving.cancel()
                    await asyncio.wait([serving])
                with contextlib.suppress(OSError):
                    self.plugin.socket_path.unlink()
                while not self._is_needed():
                    await asyncio.sleep(INTERVAL_S)

    def _is_needed(self) -> bool:
        """The kubelet also unprepares a claim that was refused, and its pod cannot end until then."""
        if self._config.api == "dra" or self._lost or self._tenants.by_claim():
            return True
        had_dra = self._node.facts and API in self._node.facts.labels
        return bool(had_dra) and any(pod.claim_names for pod in self._source.pods.values())

    async def _follow_pods(self) -> None:
        followed: object = None
        while self._is_needed():
            with contextlib.suppress(InputError):
                await self._rebuild_lost()
            state = list(self._table.tenants.values()), list(self._source.pods.values())
            if self._source.synced and not self._lost and state != followed:
                followed = state
                self._tenants.follow(self._source.pods)
            if self._source.synced:
                await self._tenants.release_overdue()
                await self._check_joiners()
            self._tenants.repair_files()
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(INTERVAL_S):
                    await self._wake.wait()
            await asyncio.sleep(SETTLE_S)
            self._wake.clear()

    async def _check_joiners(self) -> None:
        """Evicts a pod that has come to a prepared claim, if Prepare would not have given it those GPUs."""
        self._sound_joiners &= self._tenants.joiners.keys()
        for pod, name in [
            each for uid, each in self._tenants.joiners.items() if uid not in self._sound_joiners
        ]:
            try:
                claim = await self._read(pod.namespace, name)
            except InputError:
                continue
            try:
                if claim and preparation.allocated_devices(claim):
                    self._check_joiner(claim, pod)
                    self._sound_joiners.add(pod.uid)
            except InputError as error:
                owner = Owner(pod.namespace, pod.name, "", pod.uid)
                if pod.uid not in self._evicting:
                    self._warn(
                        owner, WarningEvent("GPUEviction", f"evicting the pod for its claim {name}: {error}")
                    )
                self._evicting.add(pod.uid)
                self._source.evict(owner)
        self._evicting &= self._tenants.joiners.keys()

    def _check_joiner(self, claim: Object, pod: Pod) -> None:
        wanted = list(preparation.wanted_tenants(claim, pod, self._inventory.cards))
        if self._tenants.has_other_gpus(claim["metadata"]["uid"], wanted):
            raise InputError("the node had prepared it for an earlier pod, with other GPUs")
        if self._config.mode == "controller":
            preparation.check_planned(wanted, pod)

    async def _rebuild_lost(self) -> None:
        """Raises InputError while it cannot."""
        async with self._rebuilding:
            if not self._lost:
                return
            if not (self._source.synced and self._inventory.answering):
                raise InputError(
                    "the agent is rebuilding its records, and needs the API server and the driver"
                )
            for pod in [each for each in self._source.pods.values() if not each.ended]:
                for name in pod.claim_names:
                    if (claim := await self._read(pod.namespace, name)) and claim["metadata"][
                        "uid"
                    ] in self._lost:
                        self._rebuild(claim, pod)
            for uid, names in self._lost.items():
                for name in names.values() - self._table.tenants.keys():
                    self._store.remove(name)
                self._tenants.files.remove(uid)
            self._lost = {}

    def _rebuild(self, claim: Object, pod: Pod) -> None:
        uid = claim["metadata"]["uid"]
        names, known = self._lost.pop(uid), self._damaged | self._table.tenants.keys()
        try:
            self._tenants.admit(
                list(preparation.wanted_tenants(claim, pod, self._inventory.cards)), pod, names
            )
        except InputError as error:
            log.error(
                "cannot rebuild claim %s, which its own files still hold: %s",
                claim["metadata"]["name"],
                error,
            )
        for tenant in self._tenants.by_claim().get(uid, ()):
            if tenant.name not in known:
                self._warn(tenant.owner, FILES_LOST)

    async def _read(self, namespace: str, name: str) -> Object | None:
        try:
            return await self._node.slices.claim(namespace, name)
        except ApiError as error:
            if error.status != 404:
                raise InputError(f"it cannot be read from the API server: {error}") from None
        return None

    # What the plugin serves

    def health(self) -> Mapping[str, bool]:
        cards = self._inventory.cards
        return {devices.device_name(uuid): card.outage != "hardware" for uuid, card in cards.items()}

    async def prepare(self, claim: ClaimRef) -> Sequence[tuple[AllocatedDevice, Sequence[str]]]:
        deadline_s = time.monotonic() + PATIENCE_S
        item = await self._read(claim.namespace, claim.name)
        if not item or item["metadata"]["uid"] != claim.uid:
            raise InputError("it has been deleted: create the pod again")
        allocated = preparation.allocated_devices(item)
        pod = await self._pod_of(item, deadline_s)
        await self._rebuild_lost()
        wanted = list(preparation.wanted_tenants(item, pod, self._inventory.cards))
        await self._admit(claim.uid, wanted, pod, deadline_s)
        if tenants := self._tenants.by_claim().get(claim.uid):
            self._tenants.files.write(claim.uid, tenants)
            for tenant in tenants:
                await self._table.stored(tenant)
        self._wake.set()
        names: dict[AllocatedDevice, str] = {}
        for each in wanted:
            own = [device for device in allocated if device.request in each.requests]
            names |= dict(zip(own, cdi_names(each.part, len(own)), strict=True))
        return [(each, [names[each]] if each in names else []) for each in allocated]

    async def _pod_of(self, claim: Object, deadline_s: float) -> Pod:
        """The kubelet's watch may be ahead of ours."""
        name, consumers = claim["metadata"]["name"], preparation.consumers(claim)
        while True:
            pods = self._source.pods
            waiting = [uid for uid in consumers if not (uid in pods and pods[uid].ended)]
            if len(waiting) > 1:
                raise claims.shared_claim(name, (consumers[uid] for uid in waiting[:2]))
            if waiting and (pod := pods.get(waiting[0])):
                return pod
            if time.monotonic() > deadline_s or not waiting:
                raise InputError("the API server shows no pod of this node that it is reserved for")
            await asyncio.sleep(LOOK_AGAIN_S)

    async def _admit(self, uid: str, wanted: Sequence[WantedTenant], pod: Pod, deadline_s: float) -> None:
        if self._tenants.has_other_gpus(uid, wanted):
            if self._tenants.is_running(uid):
                raise InputError("the processes of its last pod have not ended yet")
            await self._tenants.release(uid)
        while True:
            if uid not in self._tenants.by_claim():
                if self._config.api != "dra":
                    raise InputError("this node no longer uses DRA: create the pod again")
                preparation.check_new(wanted, pod, self._inventory.cards, self._config.mode == "controller")
            try:
                return self._tenants.admit(wanted, pod)
            except NoRoomError:
                # A pod that was deleted by force leaves the API before it leaves its GPU.
                self._tenants.follow(self._source.pods)
                if not self._tenants.over_since_s or time.monotonic() > deadline_s:
                    raise
            await asyncio.sleep(SETTLE_S)

    async def unprepare(self, claim: ClaimRef) -> None:
        deadline_s = time.monotonic() + PROCESSES_PATIENCE_S
        # Not `is_running`: a stranger's process on a whole GPU would keep the pod for ever.
        while any(self._store.user_pids(each.name) for each in self._tenants.by_claim().get(claim.uid, ())):
            if time.monotonic() > deadline_s:
                raise InputError("its containers' processes have not ended yet")
            await asyncio.sleep(SETTLE_S)
        await self._tenants.release(claim.uid)
