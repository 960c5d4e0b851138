"""The ledger: what every node has, what is reserved on it, and how busy its GPUs were last seen to be.

It is kept in arrays with one column a node, so that a question is put to all nodes at once. Arrays about
GPUs have one row for each position in a node. A position with no GPU has -1 free slices and a spare column
has -1 free CPU, so nothing fits either. Policies read the arrays; only this class writes them.
"""

import itertools
from collections.abc import Hashable, Iterable, Mapping

import numpy as np

from fairslice.core.placement.model import (
    WHOLE_MILLI,
    WHOLE_PPM,
    Bools,
    Floats,
    GpuType,
    Ints,
    Load,
    Node,
    Placement,
)

# Column 0 never holds a node. It stands for every unknown name, which then needs no case of its own.
NOWHERE = 0


class Cluster:
    def __init__(self) -> None:
        self.nodes: list[Node | None] = [None]  # by column
        self.card_types: list[GpuType] = []  # only grows, so an index into it stays valid

        self.cpu_milli: Ints = np.full(1, -1)
        self.host_memory_mib: Ints = np.full(1, -1)
        self.free_cpu_milli: Ints = np.full(1, -1)
        self.free_host_memory_mib: Ints = np.full(1, -1)
        self.largest_free_slices: Ints = np.full(1, -1)
        self.reported_at_ns: Ints = np.full(1, 0)
        self.revision: Ints = np.full(1, 0)  # rises whenever what is free changes, for policies that cache

        self.card_type: Ints = np.full((1, 1), -1)
        self.free_slices: Ints = np.full((1, 1), -1)
        self.free_time_ppm: Ints = np.full((1, 1), -1)
        self.room_milli: Ints = np.full((1, 1), 0)  # the smaller of the free parts of memory and of time
        self.busy: Floats = np.full((1, 1), np.nan)  # measured part of the time; NaN if never reported
        # For each kind of link, the GPU's group: numbered from 0 on each node, or -1 for none.
        self.nvlink_group: Ints = np.full((1, 1), -1)
        self.pcie_group: Ints = np.full((1, 1), -1)
        self.numa_group: Ints = np.full((1, 1), -1)
        self.has_nvlink = False
        # The fields of each GPU's `Load`
        self.work: Floats = np.zeros((1, 1))
        self.side_by_side: Bools = np.zeros((1, 1), bool)
        self.has_ceilings: Bools = np.zeros((1, 1), bool)

        # How many have each room. Entry 0 means nothing.
        self.gpus_by_room = np.zeros(WHOLE_MILLI + 1, np.int64)
        self.has_reports = False
        self._columns: dict[str, int] = {}
        self._names = np.full(1, "", object)  # by column
        self._vacant: list[int] = []
        # Reservations go by node name, not column: pods may be heard of before their node, and outlast it.
        self._placements: dict[Hashable, Placement] = {}
        self._keys_by_node: dict[str, set[Hashable]] = {}
        self._by_others: set[Hashable] = set()
        self._reserved_cpu_milli = self._others_cpu_milli = 0

    @property
    def node_count(self) -> int:
        return len(self._columns)

    def columns(self, names: Iterable[str]) -> Ints:
        return np.fromiter(map(self._columns.get, names, itertools.repeat(NOWHERE)), np.int64)

    def names(self, columns: Ints) -> list[str]:
        return list(filter(None, self._names[columns].tolist()))

    def set_node(self, node: Node) -> None:
        """Add a node or change it. Its reservations hold, and so do reports on the GPUs that remain."""
        if node.name not in self._columns:
            self._columns[node.name] = self._vacant.pop() if self._vacant else self._new_column()
        column = self._columns[node.name]
        self._grow(len(node.gpus), len(self.cpu_milli))
        former = self.nodes[column]
        busy = {gpu.uuid: self.busy[row, column] for row, gpu in enumerate(former.gpus)} if former else {}

        self._clear(column)
        self.nodes[column], self._names[column] = node, node.name
        self.cpu_milli[column] = self.free_cpu_milli[column] = node.cpu_milli
        self.host_memory_mib[column] = self.free_host_memory_mib[column] = node.host_memory_mib
        for row, gpu in enumerate(node.gpus):
            if gpu.slices < 1:
                continue
            if (card := gpu.type) not in self.card_types:
                self.card_types.append(card)
            self.card_type[row, column] = self.card_types.index(card)
            self.free_slices[row, column] = gpu.slices
            self.free_time_ppm[row, column] = WHOLE_PPM
            self._set_room(row, column, WHOLE_MILLI)
            self.busy[row, column] = busy.get(gpu.uuid, np.nan)
        self.largest_free_slices[column] = self.free_slices[:, column].max()
        for kind, array in enumerate((self.nvlink_group, self.pcie_group, self.numa_group)):
            names = [gpu.links.groups[kind] for gpu in node.gpus]
            known = [name for name in dict.fromkeys(names) if name is not None]
            array[: len(names), column] = [-1 if name is None else known.index(name) for name in names]
        self.has_nvlink |= any(gpu.links.nvlink_group is not None for gpu in node.gpus)
        for key in self._keys_by_node.get(node.name, ()):
            self._book(self._placements[key], -1)
            self._count_cpu(key, self._placements[key], +1)

    def remove_node(self, name: str) -> None:
        """Its reservations stay until they are released, and count again if it comes back."""
        if column := self._columns.get(name, NOWHERE):
            self._clear(column)
            del self._columns[name]
            self._vacant.append(column)

    def report(self, name: str, busy: Mapping[str, float], at_ns: int) -> None:
        """Note the part of the time that a node's GPUs were busy, by UUID. It replaces any older report."""
        column = self._columns.get(name, NOWHERE)
        if node := self.nodes[column]:
            self.busy[: len(node.gpus), column] = np.clip([busy.get(g.uuid, np.nan) for g in node.gpus], 0, 1)
            self.reported_at_ns[column] = at_ns
            self.has_reports = True

    def expect(self, name: str, loads: Mapping[str, Load]) -> None:
        """By UUID. They last until the node changes."""
        column = self._columns.get(name, NOWHERE)
        for row, gpu in enumerate(node.gpus if (node := self.nodes[column]) else ()):
            at = row, column
            self.work[at], self.side_by_side[at], self.has_ceilings[at] = loads.get(gpu.uuid, Load())

    def others_part(self) -> float:
        """Of the CPU that is reserved on nodes with GPUs, the part that other schedulers have placed."""
        return self._others_cpu_milli / max(self._reserved_cpu_milli, 1)

    def free_slices_on(self, name: str) -> dict[str, int]:
        """By GPU of this node."""
        node = self.nodes[column := self._columns.get(name, NOWHERE)]
        return {
            gpu.uuid: self.free_slices.item(row, column) for row, gpu in enumerate(node.gpus if node else ())
        }

    def reserve(self, key: Hashable, placement: Placement, by_another_scheduler: bool = False) -> None:
        """Book a placement, in place of any that `key` had.

        Fit is not checked: a pod that is already running is a fact, even on a node that has since shrunk.
        """
        self.release(key)
        self._placements[key] = placement
        if by_another_scheduler:
            self._by_others.add(key)
        self._keys_by_node.setdefault(placement.node, set()).add(key)
        self._book(placement, -1)
        self._count_cpu(key, placement, +1)

    def release(self, key: Hashable) -> Placement | None:
        """Undo the reservation of `key`, if it has one, and return it."""
        placement = self._placements.pop(key, None)
        if placement:
            keys = self._keys_by_node[placement.node]
            keys.remove(key)
            if not keys:
                del self._keys_by_node[placement.node]
            self._book(placement, +1)
            self._count_cpu(key, placement, -1)
            self._by_others.discard(key)
        return placement

    def _book(self, placement: Placement, sign: int) -> None:
        column = self._columns.get(placement.node, NOWHERE)
        node, request = self.nodes[column], placement.request
        if node is None:
            return
        self.revision[column] += 1
        self.free_cpu_milli[column] += sign * request.cpu_milli
        self.free_host_memory_mib[column] += sign * request.host_memory_mib
        for row, gpu in enumerate(node.gpus):
            if gpu.uuid in placement.gpus and gpu.slices > 0:
                slices = self.free_slices.item(row, column) + sign * request.slices_on(gpu.slices)
                time_ppm = self.free_time_ppm.item(row, column) + sign * request.time_ppm_on(gpu.slices)
                self.free_slices[row, column], self.free_time_ppm[row, column] = slices, time_ppm
                room = min(slices * WHOLE_MILLI // gpu.slices, time_ppm * WHOLE_MILLI // WHOLE_PPM)
                self._set_room(row, column, max(room, 0))
        self.largest_free_slices[column] = max(self.free_slices[:, column].tolist())

    def _count_cpu(self, key: Hashable, placement: Placement, sign: int) -> None:
        if (node := self.nodes[self._columns.get(placement.node, NOWHERE)]) and node.gpus:
            self._reserved_cpu_milli += sign * placement.request.cpu_milli
            self._others_cpu_milli += sign * placement.request.cpu_milli * (key in self._by_others)

    def _set_room(self, row: int, column: int, room_milli: int) -> None:
        self.gpus_by_room[self.room_milli[row, column]] -= 1
        self.gpus_by_room[room_milli] += 1
        self.room_milli[row, column] = room_milli

    def _clear(self, column: int) -> None:
        for key in self._keys_by_node.get(self._names[column], ()):
            self._count_cpu(key, self._placements[key], -1)
        for row in range(len(self.room_milli)):
            self._set_room(row, column, 0)
        self.nodes[column] = None
        self.revision[column] += 1
        for name, blank in _BLANKS.items():
            getattr(self, name)[..., column] = blank

    def _new_column(self) -> int:
        column = len(self.nodes)
        self.nodes.append(None)
        if column == len(self.cpu_milli):
            # Growing by a part of the size keeps the cost of adding n nodes linear in n.
            self._grow(0, column + column // 8 + 1)
        return column

    def _grow(self, rows: int, columns: int) -> None:
        more_rows, more_columns = max(0, rows - len(self.card_type)), columns - len(self.cpu_milli)
        if more_rows or more_columns:
            self.reported_at_ns = np.pad(self.reported_at_ns, (0, more_columns))
            self.revision = np.pad(self.revision, (0, more_columns))
            for name, blank in _BLANKS.items():
                array = getattr(self, name)
                padding = [(0, more_rows), (0, more_columns)][-array.ndim :]
                setattr(self, name, np.pad(array, padding, constant_values=blank))


# What each array holds where there is no node or no GPU.
_BLANKS: dict[str, float | str] = {
    "_names": "",
    "cpu_milli": -1,
    "host_memory_mib": -1,
    "free_cpu_milli": -1,
    "free_host_memory_mib": -1,
    "largest_free_slices": -1,
    "card_type": -1,
    "nvlink_group": -1,
    "pcie_group": -1,
    "numa_group": -1,
    "free_slices": -1,
    "free_time_ppm": -1,
    "room_milli": 0,
    "busy": np.nan,
    "work": 0,
    "side_by_side": False,
    "has_ceilings": False,
}
