"""What is free on every node and GPU, for two horizons.

*Now* counts every pod that is there or may bind at any moment. *Later* counts those that will stay and those
that have a promise, and leaves out those that are leaving. A pod may start at once only where it fits in
both; it may be promised a place that fits later.
"""

import enum
import functools
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import numpy as np

from fairslice.core.placement.model import WHOLE_PPM, Floats, GpuType, Ints, Node, Placement, Request
from fairslice.core.requests.request import names_model


class Horizon(enum.Enum):
    NOW = enum.auto()
    LATER = enum.auto()
    BOTH = enum.auto()


NOW, LATER, BOTH = Horizon


class FreeResources:
    """A GPU's slices and time, or a node's host memory and CPU: the same rules serve both."""

    __slots__ = (
        "card",
        "cell",
        "later_compute",
        "later_memory",
        "node",
        "now_compute",
        "now_memory",
        "saved",
        "uuid",
    )

    def __init__(self, node: int, cell: int, memory: int, compute: int, card: int = -1, uuid: str = ""):
        self.node, self.card, self.uuid = node, card, uuid
        self.cell = cell  # its index in a table with a row for each node: the host first, then the GPUs
        self.now_memory = self.later_memory = memory
        self.now_compute = self.later_compute = compute
        self.saved = memory, compute

    def free_at_once(self) -> tuple[int, int]:
        # Conditional expressions, since min() would double the cost of the pass's most called function.
        return (
            self.now_memory if self.now_memory < self.later_memory else self.later_memory,
            self.now_compute if self.now_compute < self.later_compute else self.later_compute,
        )

    def free_later(self) -> tuple[int, int]:
        return self.later_memory, self.later_compute

    def overdrawn(self, horizon: Horizon) -> bool:
        now = horizon is not LATER and (self.now_memory < 0 or self.now_compute < 0)
        return now or (horizon is not NOW and (self.later_memory < 0 or self.later_compute < 0))


# So much memory and so much compute of one GPU or host.
Claim = tuple[FreeResources, int, int]


class Charge(NamedTuple):
    """What work costs its pool, in millionths of a GPU."""

    total_ppm: int  # for each container, the larger of its parts of memory and of time
    memory_ppm: int
    time_ppm: int
    by_model: tuple[int, ...] = ()  # the total, for each of the models that pools name


def total_of(charges: Iterable[Charge]) -> Charge:
    total_ppm, memory_ppm, time_ppm, by_model = zip(*charges, strict=True)
    return Charge(
        sum(total_ppm), sum(memory_ppm), sum(time_ppm), tuple(map(sum, zip(*by_model, strict=True)))
    )


class Reservation(NamedTuple):
    """A pod's place, with what it takes of the cluster and of its pool."""

    placements: tuple[Placement, ...]
    claims: list[Claim]
    charge: Charge


class NodeCapacity(NamedTuple):
    name: str
    host: FreeResources
    gpus: dict[str, FreeResources]  # by UUID
    nvlink_groups: dict[int, dict[str, FreeResources]]

    def parts_for(self, requests: Iterable[Request]) -> list["NodeCapacity"]:
        """Itself; or for a pod that needs NVLink, each group of its GPUs as if that were all."""
        if not any(each.needs_nvlink for each in requests):
            return [self]
        return [self._replace(gpus=gpus) for gpus in self.nvlink_groups.values()]


class FreeCapacity:
    def __init__(self, nodes: Sequence[Node], models: tuple[str, ...] = ()) -> None:
        self.models = models
        self.width = 1 + max((len(node.gpus) for node in nodes), default=0)
        self.machines: list[NodeCapacity] = []
        card_index: dict[tuple[str, int, int], int] = {}
        for row, node in enumerate(nodes):
            first = row * self.width
            machine = NodeCapacity(
                node.name, FreeResources(row, first, node.host_memory_mib, node.cpu_milli), {}, {}
            )
            for cell, (uuid, model, slices, part_ppm, links) in enumerate(node.gpus, first + 1):
                if slices > 0:
                    card = card_index.setdefault((model, slices, part_ppm), len(card_index))
                    machine.gpus[uuid] = FreeResources(row, cell, slices, WHOLE_PPM, card, uuid)
                    if links.nvlink_group is not None:
                        machine.nvlink_groups.setdefault(links.nvlink_group, {})[uuid] = machine.gpus[uuid]
            self.machines.append(machine)
        self.cards = [GpuType(*card) for card in card_index]
        self.by_name = {machine.name: machine for machine in self.machines}
        self.all_resources = [
            resources for each in self.machines for resources in (each.host, *each.gpus.values())
        ]
        cards = np.full((len(nodes), self.width), -1)
        cards.put(
            [each.cell for each in self.all_resources], [resources.card for resources in self.all_resources]
        )
        self.card_types: Ints = cards[:, 1:]  # by node and position; -1 is no card
        # Tables are indexed by memory or compute, then by node, then by the host and each GPU.
        self.whole: Floats = np.zeros((2, *cards.shape))  # with no pod of any pool
        _put(self.whole, self.all_resources, [each.saved for each in self.all_resources])
        self._saved = self.whole.copy()
        self.supply_ppm = [int((cards == at).sum()) * card.part_ppm for at, card in enumerate(self.cards)]
        self.capacity_ppm = sum(self.supply_ppm)
        self.largest_card_slices = max((card.slices for card in self.cards), default=1)
        # Nodes, in order, for those who cache what they found. Only a release can make a misfit fit.
        self.changed: list[int] = []
        self.released: list[int] = []
        self._saved_changes = 0

    def book(self, claims: Iterable[Claim], horizon: Horizon, sign: int) -> None:
        """Take room, or with sign -1 give it back. Fit is not checked: a running pod is a fact."""
        node = -1
        for resources, memory, compute in claims:
            if horizon is not LATER:
                resources.now_memory -= sign * memory
                resources.now_compute -= sign * compute
            if horizon is not NOW:
                resources.later_memory -= sign * memory
                resources.later_compute -= sign * compute
            if resources.node != node:
                node = resources.node
                self.changed.append(node)
                if sign < 0:
                    self.released.append(node)

    def book_other_load(self, name: str, load: Request, sign: int) -> None:
        if machine := self.by_name.get(name):
            self.book([(machine.host, load.host_memory_mib, load.cpu_milli)], BOTH, sign)
            self.whole[:, machine.host.node, 0] -= sign * load.host_memory_mib, sign * load.cpu_milli

    def save(self) -> None:
        """Notes what is free, which must be the same in both horizons."""
        changed = self._changed_resources()
        for each in changed:
            each.saved = each.later_memory, each.later_compute
        _put(self._saved, changed, [each.saved for each in changed])
        self._saved_changes = len(self.changed)

    def restore(self) -> None:
        """Undoes all that was booked since `save`, and begins `changed` and `released` anew with that."""
        for each in self._changed_resources():
            each.now_memory, each.now_compute = each.later_memory, each.later_compute = each.saved
        self.changed = list(set(self.changed[self._saved_changes :]))
        self.released, self._saved_changes = list(self.changed), len(self.changed)

    def table(self, free: Callable[[FreeResources], tuple[int, int]]) -> Floats:
        table, changed = self._saved.copy(), self._changed_resources()
        _put(table, changed, list(map(free, changed)))
        return table

    def _changed_resources(self) -> list[FreeResources]:
        machines = map(self.machines.__getitem__, set(self.changed[self._saved_changes :]))
        return [resources for each in machines for resources in (each.host, *each.gpus.values())]

    def reservation(self, placements: tuple[Placement, ...], likely_model: str = "") -> Reservation:
        """A GPU or a node that is out of service has no room to claim, but its pods still cost their pool."""
        claims: list[Claim] = []
        by_model = [0] * len(self.models)
        total_ppm = memory_ppm = time_ppm = 0
        for request, name, uuids in placements:
            machine = self.by_name.get(name)
            gpus = [machine.gpus[uuid] for uuid in uuids if uuid in machine.gpus] if machine else []
            if machine:
                claims.append((machine.host, request.host_memory_mib, request.cpu_milli))
            for index in range(request.gpus):
                if index < len(gpus):
                    model, card_slices, part_ppm = self.cards[gpus[index].card]
                else:
                    model, card_slices, part_ppm = (
                        likely_model,
                        self._likely_card_slices(request, machine),
                        WHOLE_PPM,
                    )
                slices = request.slices_on(card_slices) if request.fraction_ppm else request.slices
                needed_ppm = request.time_ppm_on(card_slices)
                if index < len(gpus):
                    claims.append((gpus[index], slices, needed_ppm))
                memory, time = slices * part_ppm // card_slices, needed_ppm * part_ppm // WHOLE_PPM
                total_ppm += memory if memory > time else time
                memory_ppm += memory
                time_ppm += time
                for named in by_model and names_of(model, self.models):
                    by_model[named] += max(memory, time)
        return Reservation(placements, claims, Charge(total_ppm, memory_ppm, time_ppm, tuple(by_model)))

    def _likely_card_slices(self, request: Request, machine: NodeCapacity | None) -> int:
        neighbours = [self.cards[gpu.card].slices for gpu in machine.gpus.values()] if machine else []
        likely = max(request.card_slices or neighbours, default=self.largest_card_slices)
        return max(likely, request.slices)


@functools.lru_cache(1024)
def names_of(model: str, names: tuple[str, ...]) -> tuple[int, ...]:
    """The indexes of those under which a card of this model counts."""
    return tuple(index for index, name in enumerate(names) if names_model(name, model))


def _put(table: Floats, resources: Sequence[FreeResources], amounts: Sequence[tuple[int, int]]) -> None:
    table.reshape(2, -1)[:, [each.cell for each in resources]] = np.reshape(amounts, (-1, 2)).T
