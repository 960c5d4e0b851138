"""The tenants of claims: their admission, their settings and their release."""

import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace

from fairslice.core.allocation.plans import PodPlan
from fairslice.core.allocation.slices import count_by_gpu, grants_of
from fairslice.core.dra import claims, preparation
from fairslice.core.dra.preparation import WantedTenant
from fairslice.core.errors import InputError
from fairslice.core.requests.pods import Pod
from fairslice.core.requests.request import RESOURCE
from fairslice.core.tenants.tenant import Owner, Tenant
from fairslice.core.tenants.violations import WarningEvent
from fairslice.node.config import AgentConfig
from fairslice.node.devices.inventory import Inventory
from fairslice.node.frontends.dra.claim_files import ClaimFiles
from fairslice.node.state.store import Store
from fairslice.node.tenants.frontend import Warn
from fairslice.node.tenants.table import TenantTable

# A claim whose pod has gone is kept this long, for another pod of which the kubelet may have heard first.
LINGER_S = 10.0

_NOT_PREPARED = WarningEvent(
    "GPUNotPrepared",
    "fairslice has given this pod no GPU and no quota, since the node uses DRA. A pod that asks for "
    f"{RESOURCE} here must go through fairslice's scheduler, and the kubelet needs the feature gate "
    "DRAExtendedResource",
)


class ClaimTenants:
    """Claims are by UID."""

    def __init__(
        self, table: TenantTable, inventory: Inventory, store: Store, config: AgentConfig, warn: Warn
    ) -> None:
        self.files = ClaimFiles(inventory, store, config)
        self.over_since_s: dict[str, float] = {}  # of the claims whose pods have ended
        # The pods that have joined a claim with no word from the kubelet, by UID. Each has the claim's name.
        self.joiners: dict[str, tuple[Pod, str]] = {}
        self._table, self._inventory, self._config = table, inventory, config
        self._warn = warn
        self._told: set[tuple[Owner, WarningEvent]] = set()
        self._served: set[str | None] = set()  # the pods that have or had a tenant
        self._files_basis: object = None

    def by_claim(self) -> dict[str, list[Tenant]]:
        found = defaultdict(list)
        for tenant in self._table.tenants.values():
            if tenant.claim:
                found[tenant.claim.claim_uid].append(tenant)
        return dict(found)

    def admit(self, wanted: Sequence[WantedTenant], pod: Pod, names: Mapping[int, str] = {}) -> None:
        """All that are not there yet, or none. `names` are those that they had, if they are being rebuilt."""
        table, cards = self._table, self._inventory.cards
        withheld = {} if names else self._inventory.withheld_slices  # their own memory would be among it
        for each, ids in list(
            preparation.choose_slices(wanted, pod, cards, table.tenants.values(), withheld)
        ):
            complete = self._completion(each, pod)
            table.admit(grants_of(ids), ids, complete, names.get(each.part.number))
        self._served.add(pod.uid)

    def _completion(self, wanted: WantedTenant, pod: Pod) -> Callable[[Tenant], Tenant]:
        def complete(tenant: Tenant) -> Tenant:
            owner = Owner(pod.namespace, pod.name, wanted.part.containers[0], pod.uid)
            tenant = replace(tenant, owner=owner, claim=wanted.part)
            neighbours = [
                t for t in self._table.tenants.values() if t.quota_bytes.keys() & tenant.quota_bytes
            ]
            guaranteed = preparation.guaranteed_time([*neighbours, tenant])[tenant.name]
            return preparation.configure(tenant, pod, self._plan_of(pod), guaranteed)[0]

        return complete

    def _plan_of(self, pod: Pod) -> PodPlan | None:
        """With no controller, nothing keeps a tenant from writing a plan of its own."""
        return PodPlan.of(pod) if self._config.mode == "controller" else None

    def is_running(self, uid: str) -> bool:
        return any(self._table.is_running(tenant.name) for tenant in self.by_claim().get(uid, ()))

    def has_other_gpus(self, uid: str, wanted: Sequence[WantedTenant]) -> bool:
        """A claim that outlives its pod is allocated anew for the next."""
        asked = {each.part.number: each.slices_by_gpu for each in wanted}
        tenants = self.by_claim().get(uid, ())
        return any(t.claim and asked.get(t.claim.number) != count_by_gpu(t.slices) for t in tenants)

    async def release(self, uid: str) -> None:
        await self._table.release([tenant.name for tenant in self.by_claim().get(uid, ())])
        self.files.remove(uid)
        self.over_since_s.pop(uid, None)

    async def release_overdue(self) -> None:
        """A kubelet that has lost its checkpoint never unprepares."""
        for uid, since_s in list(self.over_since_s.items()):
            if time.monotonic() - since_s >= LINGER_S and not self.is_running(uid):
                await self.release(uid)

    def repair_files(self) -> None:
        basis, present = self.files.basis(), self.files.claims()
        is_outdated, self._files_basis = basis != self._files_basis, basis
        for uid, tenants in self.by_claim().items():
            if is_outdated or uid not in present:
                try:
                    self.files.write(uid, tenants)
                except InputError:  # the old file could lead to another GPU
                    self.files.remove(uid)

    def follow(self, pods: Mapping[str, Pod]) -> None:
        """Brings every tenant in line with the node's pods, which must be current."""
        warnings = {*self._follow_claims(pods), *self._apply_settings(pods), *self._find_unprepared(pods)}
        for owner, warning in warnings - self._told:
            self._warn(owner, warning)
        self._told = warnings

    def _follow_claims(self, pods: Mapping[str, Pod]) -> Iterator[tuple[Owner, WarningEvent]]:
        """The kubelet prepares a claim for its first pod, and says nothing of a later one."""
        users, over = defaultdict(list), set()
        for pod in (each for each in pods.values() if not each.ended):
            for name in pod.claim_names:
                users[pod.namespace, name].append(pod)
        self.joiners = {}
        by_age = sorted(self._table.tenants.values(), key=lambda each: each.serial)
        latest = {
            (t.owner.namespace, t.claim.claim_name): t.claim.claim_uid for t in by_age if t.owner and t.claim
        }
        for uid, tenants in self.by_claim().items():
            owner, part = tenants[0].owner, tenants[0].claim
            assert owner and part
            # A claim can be deleted and made again under its name, which then means the later one.
            key = owner.namespace, part.claim_name
            found = sorted(users[key] if latest[key] == uid else (), key=lambda pod: pod.uid != owner.pod_uid)
            if not found:
                over.add(uid)
            elif found[0].uid != owner.pod_uid:
                self._hand_over(tenants, found[0])
            self.joiners |= {
                pod.uid: (pod, part.claim_name) for pod in found if pod.uid != part.first_pod_uid
            }
            for pod in found[1:]:
                message = str(claims.shared_claim(part.claim_name, (found[0].name, pod.name)))
                yield Owner(pod.namespace, pod.name, "", pod.uid), WarningEvent("GPUClaimShared", message)
        self.over_since_s = {uid: self.over_since_s.get(uid, time.monotonic()) for uid in over}

    def _hand_over(self, tenants: Sequence[Tenant], pod: Pod) -> None:
        """To the pod that came after its first."""
        assert tenants[0].claim
        name = tenants[0].claim.claim_name
        heirs = [key for key, each in pod.containers.items() if any(use.claim == name for use in each.claims)]
        for tenant in tenants:
            assert tenant.claim
            containers = tuple(each for each in heirs if each in tenant.containers) or tuple(heirs)
            owner = Owner(pod.namespace, pod.name, containers[0], pod.uid)
            self._table.update(
                replace(tenant, owner=owner, claim=replace(tenant.claim, containers=containers))
            )

    def _apply_settings(self, pods: Mapping[str, Pod]) -> Iterator[tuple[Owner, WarningEvent]]:
        tenants = [tenant for tenant in self._table.tenants.values() if tenant.claim]
        guaranteed = preparation.guaranteed_time(tenants)
        for tenant in tenants:
            if tenant.owner and (pod := pods.get(tenant.pod_uid or "")):
                updated, warning = preparation.configure(
                    tenant, pod, self._plan_of(pod), guaranteed[tenant.name]
                )
                self._table.update(updated)
                if warning:
                    yield tenant.owner, warning

    def _find_unprepared(self, pods: Mapping[str, Pod]) -> Iterator[tuple[Owner, WarningEvent]]:
        served = {tenant.pod_uid for tenant in self._table.tenants.values()}
        # A claim is unprepared a moment before its pod is seen to end.
        self._served = served | (self._served & pods.keys())
        if self._config.api != "dra" or None in served:
            return
        for pod in (each for each in pods.values() if each.uid not in self._served and not each.ended):
            for name, container in pod.containers.items():
                if container.slice_count and container.runtime_id:
                    yield Owner(pod.namespace, pod.name, name, pod.uid), _NOT_PREPARED
