"""The tightest free place for a pod.

It is only a proof of room, since the extender makes the final choice, so it is made cheap: a few numbers
for each node sieve all of them at once, and only what passes is looked at GPU by GPU.
"""

from collections.abc import Callable, Iterator

import numpy as np

from fairslice.core.placement.model import Bools, Ints
from fairslice.core.pools.capacity import Berth, Machine, Room, Space
from fairslice.core.pools.resource_requests import Ask, Asks, Cards

Free = Callable[[Space], tuple[int, int]]


def choose_gpus(
    ask: Ask, machine: Machine, free_of: Free, reluctance: Callable[[Space], float] | None = None
) -> list[list[Space]] | None:
    """For each container, the largest first, the GPUs that fit: by `reluctance`, then the fullest."""
    gpus = list(machine.gpus.values())
    free = list(map(free_of, gpus))
    chosen: list[list[Space]] = [[] for _ in ask.requests]
    for index in ask.cards.order:
        count, slices, time_ppm = ask.cards.parts[index]
        fitting = [
            (reluctance(gpus[at]) if reluctance else 0, memory, compute, at)
            for at, (memory, compute) in enumerate(free)
            if memory >= slices and compute >= time_ppm[gpus[at].card]
        ]
        if len(fitting) < count:
            return None
        for _, memory, compute, at in sorted(fitting)[:count]:
            free[at] = memory - slices, compute - time_ppm[gpus[at].card]
            chosen[index].append(gpus[at])
    return chosen


class Sieve:
    def __init__(self, room: Room, asks: Asks, free: Free) -> None:
        self._room, self._asks, self._free = room, asks, free
        count = len(room.machines)
        # Rows: free host memory, free CPU, the most free slices on one GPU, the most free time on one GPU.
        self._most = np.zeros((4, count), np.int64)
        self._looseness = np.zeros(count)
        self._stale = set(range(count))
        self._changes_seen = self._releases_seen = 0
        # What did not fit cannot fit until something is released there.
        self._releases = np.zeros(count, np.int64)
        self._missed_at: dict[Cards, Ints] = {}
        self._nowhere_at: dict[Ask, int] = {}
        self._last: dict[Cards, Machine] = {}  # it was the tightest a moment ago, so it is tried first

    def has_failed(self, ask: Ask) -> bool:
        """Whether it is already known to fit nowhere."""
        return self._nowhere_at.get(ask) == len(self._room.released)

    def find(self, ask: Ask) -> Berth | None:
        if self.has_failed(ask):
            return None
        if (machine := self._last.pop(ask.cards, None)) and ask.nodes[machine.host.node]:
            memory_mib, cpu_milli = self._free(machine.host)
            has_host = memory_mib >= ask.host_memory_mib and cpu_milli >= ask.cpu_milli
            if has_host and (berth := self._place(ask, machine)):
                return berth
        self._refresh()
        if ask.cards not in self._missed_at:
            self._missed_at[ask.cards] = np.full(len(self._releases), -1)
        missed_at = self._missed_at[ask.cards]
        for node in self._tightest_first(self._passing(ask) & (missed_at != self._releases)):
            if berth := self._place(ask, self._room.machines[node]):
                return berth
            missed_at[node] = self._releases[node]
        self._nowhere_at[ask] = len(self._room.released)
        return None

    def _passing(self, ask: Ask) -> Bools:
        host_memory_mib, cpu_milli, slices, time_ppm = self._most
        passing: Bools = ask.nodes & (host_memory_mib >= ask.host_memory_mib) & (cpu_milli >= ask.cpu_milli)
        if ask.cards.order and self._room.cards:
            part = ask.cards.parts[ask.cards.order[0]]
            passing &= (slices >= part.slices) & (time_ppm >= min(part.time_ppm))
        return passing

    def _tightest_first(self, passing: Bools) -> Iterator[int]:
        nodes = passing.nonzero()[0]
        if len(nodes):
            looseness = self._looseness[nodes]
            yield int(nodes[looseness.argmin()])  # it nearly always fits, which spares the sort
            yield from nodes[looseness.argsort(kind="stable")[1:]].tolist()

    def _place(self, ask: Ask, machine: Machine) -> Berth | None:
        if (gpus := choose_gpus(ask, machine, self._free)) is None:
            return None
        self._last[ask.cards] = machine
        return self._asks.berth(ask, machine, gpus)

    def _refresh(self) -> None:
        room = self._room
        for node in room.released[self._releases_seen :]:
            self._releases[node] += 1
        self._stale.update(room.changed[self._changes_seen :])
        self._changes_seen, self._releases_seen = len(room.changed), len(room.released)
        for node in self._stale:
            machine = room.machines[node]
            slices, time_ppm = zip((0, 0), *map(self._free, machine.gpus.values()), strict=True)
            largest = max(slices)
            self._most[:, node] = *self._free(machine.host), largest, max(time_ppm)
            # The node whose emptiest GPU is fullest; among equals, the one with least free in all.
            self._looseness[node] = largest + sum(slices) / (room.largest_card_slices * room.width)
        self._stale.clear()
