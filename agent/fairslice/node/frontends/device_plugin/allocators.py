"""What the node offers the kubelet: slices or, beneath KAI, tickets."""

import asyncio
import contextlib
import logging
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping

from fairslice.core.allocation import plans, slices
from fairslice.core.allocation.plans import PodPlan
from fairslice.core.ecosystem.kai_tickets import TICKETS
from fairslice.core.errors import InputError
from fairslice.core.requests.pods import Pod
from fairslice.core.requests.request import RESOURCE, TICKET
from fairslice.core.tenants.tenant import Owner, Tenant
from fairslice.kubelet.channel import KubeletError
from fairslice.kubelet.podresources import list_containers
from fairslice.node.config import AgentConfig
from fairslice.node.devices.inventory import Inventory
from fairslice.node.state.store import Store
from fairslice.node.tenants.table import TenantTable

log = logging.getLogger(__name__)

# The kubelet admits no pod at all meanwhile, so the search for a plan ends within its promised second.
FIND_PLAN_S = 0.8
LOOK_AGAIN_S = 0.02

_NO_PLAN = frozenset[str](), 0


class SliceAllocator:
    resource = RESOURCE

    def __init__(
        self,
        table: TenantTable,
        inventory: Inventory,
        config: AgentConfig,
        pods: Callable[[], Mapping[str, Pod]],
    ) -> None:
        self._table, self._inventory = table, inventory
        self._config, self._pods = config, pods
        self._served: set[Owner] = set()
        self._planned: frozenset[str] = frozenset()  # the latest answer, if it followed a plan
        self._planned_fraction_ppm = 0
        self._over: Collection[str] = ()
        self._lingering: Collection[str] = ()

    def note(self, over: Collection[str], lingering: Collection[str]) -> bool:
        """Learns which tenants' pods have ended, and which of those still have processes. Returns whether
        that changes the offer."""
        before = self._over_on_bad_cards(), self._lingering
        self._over, self._lingering = over, lingering
        return before != (self._over_on_bad_cards(), lingering)

    def health(self) -> dict[str, bool]:
        """A living pod's slices stay healthy on any card. The kubelet goes on counting its request against
        the healthy ones, so it would otherwise take as many away from the cards that are well."""
        counted = {name for name, t in self._table.tenants.items() if not t.claim}
        held, takes_none = self._slices_of(counted.difference(self._over)), self._config.api == "dra"
        barred, cards = self._slices_of(self._lingering) | self._withheld_ids(), self._inventory.cards
        return {
            slice_id: slice_id in held or not (card.fault or takes_none or slice_id in barred)
            for card in cards.values()
            for slice_id in slices.slice_ids(card.uuid, card.slice_count)
        }

    def _withheld_growth(self) -> Counter[str]:
        """A controller books resizes itself. Without one, the scheduler learns of them from the kubelet."""
        return slices.count_growth(self._table.tenants.values() if self._config.mode == "node" else ())

    def _withheld_ids(self) -> set[str]:
        cards, ids = self._inventory.cards, set[str]()
        for gpu, count in (self._inventory.withheld_slices + self._withheld_growth()).items():
            if gpu in cards:
                ids.update(slices.free_ids(cards[gpu], self._table.tenants.values())[-count:])
        return ids

    async def prefer(self, available: Collection[str], required: Collection[str], count: int) -> list[str]:
        """After a lost checkpoint or a deletion by force, the kubelet takes slices for free that are not.
        But we may be the ones who are behind, so only a live process bars its tenant's slices."""
        gpus, fraction_ppm = await self._find_plan(count) if self._config.mode == "controller" else _NO_PLAN
        capacity, tenants = self._inventory.capacity(), self._holders(available)
        running = self._slices_of(t.name for t in tenants if self._table.is_running(t.name))
        living = self._slices_of(t.name for t in tenants if t.name not in self._over)
        released = {t.name for t in tenants if running.isdisjoint(t.slice_set)}
        usable = self._without_unnamed([each for each in available if each not in running], released)
        surely_free = [each for each in usable if each not in living]
        if gpus:
            room = slices.count_by_gpu([*usable, *required])
            has_room = all(
                gpu in capacity and room[gpu] >= capacity[gpu] * fraction_ppm // 1_000_000 for gpu in gpus
            )
            for choice in (surely_free, usable) if has_room else ():
                if ids := slices.follow(gpus, choice, required, count):
                    self._planned, self._planned_fraction_ppm = frozenset(ids), fraction_ppm
                    return ids
            # On another GPU it could break a promise of model, size or time, to itself or to its neighbours.
            state = "has no room for it" if gpus <= capacity.keys() else "is no longer offered"
            cause = f"the pod was planned for {', '.join(sorted(gpus))}, which {state}: create it again"
            raise InputError(". ".join([cause, *self._obstacles(running)]))
        links = {uuid: card.links for uuid, card in self._inventory.cards.items()}
        with contextlib.suppress(InputError):
            return slices.choose(surely_free, required, count, capacity, links)
        try:
            return slices.choose(usable, required, count, capacity, links)
        except InputError as error:
            raise InputError(". ".join([str(error), *self._obstacles(running)])) from None

    def _without_unnamed(self, ids: list[str], released: Collection[str]) -> list[str]:
        """The kubelet takes for free the slices that fractions and resizes hold beyond their IDs."""
        unnamed = Counter[str]()
        if growth := self._withheld_growth():
            withheld = self._withheld_ids()
            ids = [each for each in ids if each not in withheld]
            unnamed.subtract(growth)
        for tenant in self._table.tenants.values():
            for gpu in tenant.quota_bytes if tenant.name not in released else ():
                unnamed[gpu] += slices.count_unnamed(gpu, tenant)
        if not +unnamed:
            return ids
        kept = []
        for each in ids:
            unnamed[gpu := slices.gpu_of(each)] -= 1
            if unnamed[gpu] < 0:
                kept.append(each)
        return kept

    def admit(self, ids: Collection[str]) -> Tenant:
        if self._config.api == "dra":
            raise InputError("this node now uses DRA: create the pod again")
        try:
            slices.check(ids, self._inventory.capacity(), planned=frozenset(ids) == self._planned)
        except InputError as error:
            raise InputError(". ".join([str(error), *self._obstacles(())])) from None
        # An init container hands its slices on only at admission, when it has not yet run.
        if running := self._slices_of(t.name for t in self._holders(ids) if self._table.is_running(t.name)):
            raise InputError(". ".join(self._obstacles(running)))
        self._check_growth(ids)
        fraction_ppm = self._planned_fraction_ppm if frozenset(ids) == self._planned else 0
        self._planned_fraction_ppm = 0
        return self._table.admit(slices.grants_of_fraction(ids, fraction_ppm, self._inventory.cards), ids)

    def _check_growth(self, ids: Collection[str]) -> None:
        """The kubelet may not have heard of a resize yet."""
        tenants = self._table.tenants.values()
        if not (growth := slices.count_growth(each for each in tenants if each.name not in self._over)):
            return
        replaced = {*self._over, *(each.name for each in self._holders(ids))}
        staying, capacity = (
            [each for each in tenants if each.name not in replaced],
            self._inventory.capacity(),
        )
        for gpu, count in slices.count_by_gpu(ids).items():
            if gpu in growth and slices.count_reserved(gpu, staying) + count > capacity[gpu]:
                raise InputError("a container has just grown into these slices: create the pod again")

    def _obstacles(self, running: Collection[str]) -> Iterator[str]:
        if running:
            yield f"{len(running)} slices are still in use by an earlier container's processes"
        for card in self._inventory.cards.values():
            if card.fault:
                yield f"GPU {card.index} is out: {card.fault}"

    def _holders(self, ids: Collection[str]) -> list[Tenant]:
        wanted = set(ids)
        return [tenant for tenant in self._table.tenants.values() if not wanted.isdisjoint(tenant.slice_set)]

    def _slices_of(self, names: Iterable[str]) -> set[str]:
        tenants = self._table.tenants
        return set[str]().union(*(tenants[name].slice_set for name in names if name in tenants))

    def _over_on_bad_cards(self) -> set[str]:
        tenants, good = self._table.tenants, self._inventory.capacity().keys()
        return {
            name for name in self._over if name in tenants and not tenants[name].quota_bytes.keys() <= good
        }

    async def _find_plan(self, count: int) -> tuple[frozenset[str], int]:
        """The GPUs and the fraction of the container under admission, if it has a plan that can be told."""
        with contextlib.suppress(TimeoutError, KubeletError):
            async with asyncio.timeout(FIND_PLAN_S):
                listed = await list_containers(self._config.kubelet_root, RESOURCE)
                # The kubelet's watch may be ahead of ours.
                while not (
                    found := plans.under_admission(count, listed, self._pods().values(), self._served)
                ):
                    await asyncio.sleep(LOOK_AGAIN_S)
            # After a lost checkpoint, the kubelet lists every running container as having no slices.
            known = {tenant.owner for tenant in self._table.tenants.values()}
            found = [each for each in found if each[1] not in known] or found
            self._served = {owner for owner in self._served if owner.pod_uid in self._pods()}
            if len(found) == 1:
                self._served.add(found[0][1])
            answers = {
                (plan.gpus_of(owner.container), plan.fraction_ppm_of(owner.container))
                if (plan := PodPlan.of(pod))
                else _NO_PLAN
                for pod, owner in found
            }
            if len(answers) == 1:
                return answers.pop()
        log.warning("cannot tell which container asks for %d slices, so no plan is followed", count)
        return _NO_PLAN


class TicketAllocator:
    resource = TICKET

    def __init__(self, table: TenantTable, store: Store) -> None:
        self._table, self._store = table, store

    def note(self, over: Collection[str], lingering: Collection[str]) -> bool:
        return False

    def health(self) -> dict[str, bool]:
        held = {each for tenant in self._table.tenants.values() for each in tenant.slices}
        return {ticket: ticket in held or not self._store.disk.problem for ticket in TICKETS}

    async def prefer(self, available: Collection[str], required: Collection[str], count: int) -> list[str]:
        return list(dict.fromkeys([*required, *available]))[:count]

    def admit(self, ids: Collection[str]) -> Tenant:
        return self._table.admit((), ids)
