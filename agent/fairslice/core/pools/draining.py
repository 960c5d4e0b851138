"""Keeping room, and a pool's headroom, for large work that small pods would overtake for ever.

Work that has waited beyond the patience has the places that are nearest to free left to drain for it.
That idles GPUs, so it is done only where it can succeed: a job that has already run about as long as the
work has waited is taken to be *lasting*, and is not waited for. As the wait grows, every job that ends at all
stops being lasting, so nothing starves; and no room is kept for long beside a server that never ends.

Nothing is stored. A place that drains only gets nearer to free, so each pass chooses it again, or a better.
"""

import functools
import heapq
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from fairslice.core.placement.model import Floats, Ints, Placement
from fairslice.core.pools.accounts import Account, Accounts, Tally
from fairslice.core.pools.after_eviction import Outlook, Prospect
from fairslice.core.pools.capacity import NOW, Berth, Machine, Room, Space
from fairslice.core.pools.fairness import held_at_level, level
from fairslice.core.pools.fit_finder import choose_gpus
from fairslice.core.pools.model import Reason, Snapshot
from fairslice.core.pools.resource_requests import Ask, Asks
from fairslice.core.pools.work import Job, Unit

# These bound the time of a pass, and the room that can be idle.
_MOST_UNITS_WITH_ROOM = 8
_MOST_KINDS_TRIED_IN_A_QUEUE = 8


@dataclass
class _Drained:
    """The cluster with only its lasting jobs."""

    prospect: Prospect
    held: dict[Account, Tally]


class Drains:
    def __init__(
        self, snapshot: Snapshot, room: Room, accounts: Accounts, asks: Asks, jobs: Sequence[Job]
    ) -> None:
        self._now_ns, self._patience_ns = snapshot.now_ns, max(snapshot.settings.patience_ns, 1)
        self._room, self._root, self._asks, self._jobs = room, accounts.root, asks, jobs
        self._tried: dict[tuple[Account, bool], set[tuple[Ask, ...]]] = defaultdict(set)
        self._served: set[tuple[Account, bool]] = set()
        self._drained: dict[int, _Drained] = {}
        self._searches = 0
        self._kept: dict[Space, tuple[int, int]] = {}
        self.placements: list[Placement] = []

    def keep_for(self, unit: Unit, reason: Reason) -> bool:
        """Serve the first unit of each queue that has waited long enough, and that draining would help."""
        queue, patiences = (unit.account, unit.firm), (self._now_ns - unit.created_ns) // self._patience_ns
        tried = self._tried[queue]
        if patiences < 1 or queue in self._served or len(tried) >= _MOST_KINDS_TRIED_IN_A_QUEUE:
            return False
        if (kind := tuple(unit.asks)) in tried:
            return False
        tried.add(kind)
        # Rounded down to a power of two, so that a few views of the cluster serve all units.
        drained = self._without_jobs_younger_than(self._patience_ns << patiences.bit_length() - 1)
        if not (_is_within_limits(unit, drained) and _may_fit(unit, drained)):
            return False
        if not unit.firm and not self._would_get_its_turn(unit, drained):
            return False
        if reason is Reason.ROOM and self._searches < _MOST_UNITS_WITH_ROOM:
            self._searches += 1
            if not self._keep_room(unit, drained):
                return False
        for account in unit.account.path:
            account.kept.add(unit.least_ppm, unit.firm)
        self._served.add(queue)
        return True

    def _would_get_its_turn(self, unit: Unit, drained: _Drained) -> bool:
        """Pools with less than its own go first, and take what drains. They must leave enough."""
        taken_ppm: float = drained.held[unit.account].total_ppm + unit.least_ppm
        for own, parent in zip(unit.account.path, (*unit.account.path[1:], self._root), strict=True):
            at = level(own, drained.held[own].total_ppm)
            rivals = (each for each in parent.children if each is not own)
            taken_ppm += sum(min(each.demand_ppm, held_at_level(each, at)) for each in rivals)
        return taken_ppm <= self._room.capacity_ppm + 1

    def _keep_room(self, unit: Unit, drained: _Drained) -> bool:
        kept_before, berths = dict(self._kept), []
        for ask, count in Counter(unit.asks).items():
            nearest = self._nearest_first(ask, drained)
            while count and nearest:
                bound, node = heapq.heappop(nearest)
                if berth := self._berth(ask, self._room.machines[node], drained):
                    lack = sum(_lack(*claim) for claim in berth.claims if claim[0].card >= 0)
                    heapq.heappush(nearest, (lack, node))
                    if lack <= bound:
                        self._keep(berth)
                        berths.append(berth)
                        count -= 1
        if len(berths) < len(unit.pods):
            self._kept = kept_before
            for berth in berths:
                self._room.book(berth.claims, NOW, -1)
            return False
        self.placements += [placement for berth in berths for placement in berth.placements]
        return True

    def _nearest_first(self, ask: Ask, drained: _Drained) -> list[tuple[int, int]]:
        """A heap of the nodes that could drain, by a lower bound on what the pod lacks there now."""
        nodes = drained.prospect.copies(ask).nonzero()[0]
        bounds = np.zeros(len(nodes), np.int64)
        for index in ask.cards.order[:1]:
            gpus, slices, _ = ask.cards.parts[index]
            lacks = 100 * (slices - self._free_slices[nodes]).clip(0, slices) // max(slices, 1)
            bounds += np.sort(lacks, axis=1)[:, :gpus].sum(axis=1)
        return sorted(zip(bounds.tolist(), nodes.tolist(), strict=True))

    def _berth(self, ask: Ask, machine: Machine, drained: _Drained) -> Berth | None:
        def free(space: Space) -> tuple[int, int]:
            memory, compute = self._kept.get(space, (0, 0))
            return int(memories.item(space.cell)) - memory, int(computes.item(space.cell)) - compute

        def reluctance(gpu: Space) -> float:
            part = ask.cards.parts[ask.cards.order[0]]
            return _lack(gpu, part.slices, part.time_ppm[gpu.card])

        memories, computes = drained.prospect.free
        memory_mib, cpu_milli = free(machine.host)
        if memory_mib < ask.host_memory_mib or cpu_milli < ask.cpu_milli:
            return None
        gpus = choose_gpus(ask, machine, free, reluctance)
        return None if gpus is None else self._asks.berth(ask, machine, gpus)

    def _keep(self, berth: Berth) -> None:
        # For now only: firm work that finds nothing else is still promised it, and evicts nobody.
        self._room.book(berth.claims, NOW, +1)
        for space, memory, compute in berth.claims:
            before = self._kept.get(space, (0, 0))
            self._kept[space] = before[0] + memory, before[1] + compute

    def _without_jobs_younger_than(self, age_ns: int) -> _Drained:
        if age_ns not in self._drained:
            lasting = [job.stuck or self._now_ns - job.started_ns > age_ns for job in self._jobs]
            by_queue: dict[tuple[Account, bool], int] = defaultdict(int)
            for job, is_lasting in zip(self._jobs, lasting, strict=True):
                if is_lasting:
                    by_queue[job.account, job.firm] += job.charge.total_ppm
            held: dict[Account, Tally] = defaultdict(Tally)
            for (leaf, firm), amount_ppm in by_queue.items():
                for account in leaf.path:
                    held[account].add(amount_ppm, firm)
            free = self._whole - self._outlook.held_by(lasting)
            self._drained[age_ns] = _Drained(Prospect(self._outlook, free), held)
        return self._drained[age_ns]

    @functools.cached_property
    def _outlook(self) -> Outlook:
        return Outlook(self._room, self._jobs)

    @functools.cached_property
    def _free_slices(self) -> Ints:
        """By node and GPU, when first asked. What the pass books after that only loosens a bound."""
        table = self._outlook.table([space.free_at_once() for space in self._room.spaces])
        return table[0, :, 1:].astype(np.int64)

    @functools.cached_property
    def _whole(self) -> Floats:
        return self._outlook.table(self._room.whole)


def _is_within_limits(unit: Unit, drained: _Drained) -> bool:
    return all(
        drained.held[each].total_ppm + unit.least_ppm <= each.maximum_ppm
        and (not unit.firm or drained.held[each].firm_ppm + unit.least_ppm <= each.guarantee_ppm)
        for each in unit.account.path
    )


def _may_fit(unit: Unit, drained: _Drained) -> bool:
    return all(drained.prospect.copies(ask).sum() >= count for ask, count in Counter(unit.asks).items())


def _lack(gpu: Space, slices: int, time_ppm: int) -> int:
    """How much of this need is not free now, in percent."""
    memory, compute = gpu.free_at_once()
    return max(
        100 * min(max(need - free, 0), need) // max(need, 1)
        for free, need in ((memory, slices), (compute, time_ppm))
    )
