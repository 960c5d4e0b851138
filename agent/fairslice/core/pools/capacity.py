"""What is free on every node and GPU, for two horizons.

*Now* counts every pod that is there or may bind at any moment. *Later* counts those that will stay and those
that have a promise, and leaves out those that are leaving. A pod may start at once only where it fits in
both; it may be promised a place that fits later.
"""

import enum
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from fairslice.core.placement.model import WHOLE_PPM, GpuType, Node, Placement, Request


class Horizon(enum.Enum):
    NOW = enum.auto()
    LATER = enum.auto()
    BOTH = enum.auto()


NOW, LATER, BOTH = Horizon


class FreeResources:
    """A GPU's slices and time, or a node's host memory and CPU: the same rules serve both."""

    __slots__ = ("card", "cell", "later_compute", "later_memory", "node", "now_compute", "now_memory", "uuid")

    def __init__(self, node: int, cell: int, memory: int, compute: int, card: int = -1, uuid: str = ""):
        self.node, self.card, self.uuid = node, card, uuid
        self.cell = cell  # its index in a table with a row for each node: the host first, then the GPUs
        self.now_memory = self.later_memory = memory
        self.now_compute = self.later_compute = compute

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


def total_of(charges: Iterable[Charge]) -> Charge:
    return Charge(*map(sum, zip(*charges, strict=True)))


class Reservation(NamedTuple):
    """A pod's place, with what it takes of the cluster and of its pool."""

    placements: tuple[Placement, ...]
    claims: list[Claim]
    charge: Charge


class NodeCapacity(NamedTuple):
    name: str
    host: FreeResources
    gpus: dict[str, FreeResources]  # by UUID


class FreeCapacity:
    def __init__(self, nodes: Sequence[Node], other_load: Mapping[str, Request]) -> None:
        self.width = 1 + max((len(node.gpus) for node in nodes), default=0)
        self.machines: list[NodeCapacity] = []
        card_index: dict[tuple[str, int, int], int] = {}
        for row, node in enumerate(nodes):
            other, first = other_load.get(node.name, Request()), row * self.width
            memory_mib = node.host_memory_mib - other.host_memory_mib
            machine = NodeCapacity(
                node.name, FreeResources(row, first, memory_mib, node.cpu_milli - other.cpu_milli), {}
            )
            for cell, (uuid, model, slices, part_ppm) in enumerate(node.gpus, first + 1):
                if slices > 0:
                    card = card_index.setdefault((model, slices, part_ppm), len(card_index))
                    machine.gpus[uuid] = FreeResources(row, cell, slices, WHOLE_PPM, card, uuid)
            self.machines.append(machine)
        self.cards = [GpuType(*card) for card in card_index]
        self.by_name = {machine.name: machine for machine in self.machines}
        self.all_resources = [
            resources for each in self.machines for resources in (each.host, *each.gpus.values())
        ]
        self.whole = [resources.free_later() for resources in self.all_resources]  # before any pod is booked
        self.capacity_ppm = sum(
            self.cards[resources.card].part_ppm for resources in self.all_resources if resources.card >= 0
        )
        self.largest_card_slices = max((card.slices for card in self.cards), default=1)
        # Nodes, in order, for those who cache what they found. Only a release can make a misfit fit.
        self.changed: list[int] = []
        self.released: list[int] = []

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

    def reservation(self, placements: tuple[Placement, ...]) -> Reservation:
        """A GPU or a node that is out of service has no room to claim, but its pods still cost their pool."""
        claims: list[Claim] = []
        total_ppm = memory_ppm = time_ppm = 0
        for request, name, uuids in placements:
            machine = self.by_name.get(name)
            gpus = [machine.gpus[uuid] for uuid in uuids if uuid in machine.gpus] if machine else []
            if machine:
                claims.append((machine.host, request.host_memory_mib, request.cpu_milli))
            for index in range(request.gpus):
                if index < len(gpus):
                    _, card_slices, part_ppm = self.cards[gpus[index].card]
                else:
                    card_slices, part_ppm = self._likely_card_slices(request, machine), WHOLE_PPM
                slices = request.slices_on(card_slices) if request.fraction_ppm else request.slices
                needed_ppm = request.time_ppm_on(card_slices)
                if index < len(gpus):
                    claims.append((gpus[index], slices, needed_ppm))
                memory, time = slices * part_ppm // card_slices, needed_ppm * part_ppm // WHOLE_PPM
                total_ppm += memory if memory > time else time
                memory_ppm += memory
                time_ppm += time
        return Reservation(placements, claims, Charge(total_ppm, memory_ppm, time_ppm))

    def _likely_card_slices(self, request: Request, machine: NodeCapacity | None) -> int:
        neighbours = [self.cards[gpu.card].slices for gpu in machine.gpus.values()] if machine else []
        likely = max(request.card_slices or neighbours, default=self.largest_card_slices)
        return max(likely, request.slices)
