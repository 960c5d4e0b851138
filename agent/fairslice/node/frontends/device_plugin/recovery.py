"""Rebuilds from the kubelet's checkpoint the tenants whose records are damaged or gone."""

from collections.abc import Collection, Iterator, Mapping

from fairslice.core.allocation.slices import grants_of
from fairslice.core.requests.pods import Pod
from fairslice.core.tenants.grants import Grant
from fairslice.core.tenants.tenant import Owner
from fairslice.kubelet.checkpoint import Checkpoint, DeviceAssignment
from fairslice.node.config import AgentConfig
from fairslice.node.devices.inventory import Inventory
from fairslice.node.state.store import CONTAINER_FOLDER, Store
from fairslice.node.tenants.table import TenantTable


class Recovery:
    def __init__(
        self, table: TenantTable, inventory: Inventory, store: Store, config: AgentConfig, resource: str
    ) -> None:
        self._table, self._inventory, self._store = table, inventory, store
        self._tickets = config.mode == "kai"
        self._checkpoint = Checkpoint(config.kubelet_root, resource, CONTAINER_FOLDER)
        self._done = False

    def owners(self, names: Collection[str], pods: Mapping[str, Pod]) -> dict[str, Owner]:
        """Of these tenants. Unlike PodResources, the checkpoint has pods' UIDs, and init containers."""
        claims = self._checkpoint.claims() or {}
        return {name: owner for name in names if name in claims and (owner := _owner(claims[name], pods))}

    def recorded(self) -> Collection[str]:
        """The tenants that the kubelet would start a container with."""
        return self._checkpoint.claims() or ()

    def rebuild(self, pods: Mapping[str, Pod], synced: bool) -> Iterator[Owner]:
        """Yields the owners of those that had lost their files too. Records are read only at the start, so
        there is nothing to do once all is accounted for."""
        if self._done:
            return
        claims = self._checkpoint.claims()
        damaged, waiting = self._store.damaged, not synced
        for name, claim in self._as_admitted(claims or {}, pods):
            owner = _owner(claim, pods)
            if name in self._table.tenants or not (
                name in damaged or (owner and not pods[claim.pod_uid].ended)
            ):
                continue
            grants = self._grants(name, claim)
            if any(gpu not in self._inventory.cards for gpu, _ in grants):
                waiting = True  # for the driver, since its share follows from the size of its card
                continue
            lost_files = name not in damaged
            self._table.rebuild(name, grants, claim.ids, owner, in_slices=not self._tickets)
            if owner and lost_files:
                yield owner
        # A kubelet that has lost its checkpoint writes an empty one, so a folder that is not in it may be
        # needed for as long as any pod lacks its tenant.
        if synced and self._all_have_tenants(pods):
            for name in damaged - (claims or {}).keys():
                if not self._store.user_pids(name):
                    self._store.remove(name)
        self._done = not (waiting or damaged)

    def _as_admitted(
        self, claims: Mapping[str, DeviceAssignment], pods: Mapping[str, Pod]
    ) -> list[tuple[str, DeviceAssignment]]:
        """The checkpoint has no order, and slices belong to the last container that was given them."""

        def rank(name: str) -> tuple[int, int]:
            owner = _owner(claim := claims[name], pods)
            place = list(pods[claim.pod_uid].containers).index(claim.container) if owner else 0
            return place, self._store.created_ns(name)

        return [(name, claims[name]) for name in sorted(claims, key=rank)]

    def _grants(self, name: str, claim: DeviceAssignment) -> tuple[Grant, ...]:
        limits = self._store.limits(name)
        if self._tickets:
            return limits.grants if limits else ()
        held = dict(limits.grants if limits else ())  # a fraction's may be more than its IDs
        return tuple(Grant(gpu, max(size, held.get(gpu, 0))) for gpu, size in grants_of(claim.ids))

    def _all_have_tenants(self, pods: Mapping[str, Pod]) -> bool:
        owners = {tenant.owner for tenant in self._table.tenants.values()}
        return all(
            Owner(pod.namespace, pod.name, name, pod.uid) in owners
            for pod in pods.values()
            for name, container in pod.containers.items()
            if container.slice_count and not pod.ended
        )


def _owner(claim: DeviceAssignment, pods: Mapping[str, Pod]) -> Owner | None:
    pod = pods.get(claim.pod_uid)
    return (
        Owner(pod.namespace, pod.name, claim.container, pod.uid)
        if pod and claim.container in pod.containers
        else None
    )
