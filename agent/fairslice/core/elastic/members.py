"""A GPU's tenants as the lender sees them, and how each one's allowance follows its processes."""

from collections.abc import Collection
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple

from fairslice.core.elastic.eligibility import SwapSpeed
from fairslice.core.elastic.processes import MemoryState, Obstacle, TenantMemory
from fairslice.core.tenants.elasticity import Allowance
from fairslice.core.units import SLICE_BYTES, whole_slices

TURN_IN_SWAPS = 11  # so that over 90% of a place's time is of use
# A loan is not taken back sooner, so that the allocation which asked for it can be made. And one that asks
# again within this time keeps its place in the queue.
GRACE_S = 2.0

_UNDER_WAY = frozenset({MemoryState.LOCKED, MemoryState.SUSPENDED})
_BACK = frozenset({MemoryState.AWAKE, MemoryState.LOST})


@dataclass(frozen=True)
class LoanSettings:
    idle_s: float
    recall_s: float

    @property
    def patience_s(self) -> float:
        """For a borrower to begin giving back. The rest of the bound is left for recalling others."""
        return self.recall_s / 3


class LendingGpu(NamedTuple):
    capacity_bytes: int
    withheld_bytes: int  # held outside any allowance
    free_bytes: int  # by NVML
    host_room_bytes: int  # for the copies of further loans
    speed: SwapSpeed
    lends: bool = True

    @property
    def usable_bytes(self) -> int:
        return self.capacity_bytes - self.withheld_bytes


class Notice(NamedTuple):
    name: str  # of the tenant
    kind: Literal["suspended", "woken", "stuck", "no-room", "no-host-memory"]
    amount: float = 0  # seconds that a wake took; or else the most bytes that it could have had


@dataclass
class Timing:
    """What is remembered of a tenant between steps. A new agent begins it afresh."""

    changed_s: float  # its allowance
    turn_began_s: float
    waiting_since_s: float | None = None
    last_waited_s: float = 0
    out_s: float = 0  # of its last swap
    in_s: float = 0


@dataclass(eq=False)
class Member:
    name: str
    guarantee_bytes: int
    allowance: Allowance
    ceiling_bytes: int = 0
    memory: TenantMemory = field(default_factory=TenantMemory)
    pool: str = ""
    pool_weight: float = 1
    is_growing: bool = False  # the rest of the node has yet to learn of its new guarantee
    timing: Timing = field(default_factory=lambda: Timing(0, 0))

    @property
    def is_awake(self) -> bool:
        return self.allowance.phase == "awake"

    @property
    def loan_bytes(self) -> int:
        return max(self.allowance.held_bytes - self.guarantee_bytes, 0)

    @property
    def kept_bytes(self) -> int:
        """What cannot be lent to others."""
        is_away = self.allowance.phase == "suspended"
        return max(self.allowance.held_bytes, 0 if is_away else self.guarantee_bytes)

    @property
    def is_owed(self) -> bool:
        return self.is_awake and self.allowance.size_bytes < self.guarantee_bytes

    @property
    def is_in_debt(self) -> bool:
        return self.is_awake and bool(self.loan_bytes) and self.memory.used_bytes > self.guarantee_bytes

    @property
    def asks(self) -> bool:
        least_bytes = max(self.allowance.size_bytes, self.guarantee_bytes)
        return self.is_awake and least_bytes < self.memory.wanted_bytes <= self.ceiling_bytes

    @property
    def waits(self) -> bool:
        return self.asks or (self.allowance.phase == "suspended" and self.memory.wants_wake)

    @property
    def need_bytes(self) -> int:
        """What must be held for it, for its loan or for its wake."""
        asked_bytes = whole_slices(min(self.memory.wanted_bytes, self.ceiling_bytes))
        if self.is_awake:
            return asked_bytes
        used_bytes = self.memory.used_bytes if self.memory.is_confirmed else self.allowance.size_bytes
        return max(asked_bytes, self.guarantee_bytes, whole_slices(used_bytes) + SLICE_BYTES)

    @property
    def is_rehearsing(self) -> bool:
        return self.memory.obstacle == Obstacle.NOT_YET_REHEARSED

    def is_in_turn(self, now_s: float, speed: SwapSpeed) -> bool:
        size_bytes, timing = self.allowance.held_bytes, self.timing
        swap_s = max(speed.out_s(size_bytes), timing.out_s) + max(speed.in_s(size_bytes), timing.in_s)
        return bool(self.loan_bytes) and now_s - timing.turn_began_s < TURN_IN_SWAPS * swap_s

    def change(self, now_s: float, **changes: Any) -> None:
        """Its processes have then yet to confirm."""
        self.allowance, self.timing.changed_s = replace(self.allowance, **changes), now_s
        self.memory = replace(self.memory, is_confirmed=False)

    def note_waiting(self, now_s: float) -> None:
        timing = self.timing
        if self.waits:
            timing.waiting_since_s = now_s if timing.waiting_since_s is None else timing.waiting_since_s
            timing.last_waited_s = now_s
        elif self.allowance.phase != "waking" and now_s - timing.last_waited_s > GRACE_S:
            timing.waiting_since_s = None

    def settle(self, now_s: float, gpu: LendingGpu, settings: LoanSettings) -> Notice | None:
        """Ends whatever its processes have finished, or have taken too long over."""
        allowance, memory, taken_s = self.allowance, self.memory, now_s - self.timing.changed_s
        # Swaps share the bus, so at worst all the GPU's memory moves at once.
        longest_s = max(settings.recall_s, 2 * gpu.speed.out_s(gpu.capacity_bytes))
        is_gone = memory.is_confirmed and not memory.resident_bytes
        if not self.is_awake and is_gone and not memory.states:
            size_bytes = min(allowance.held_bytes, self.guarantee_bytes)
            self.change(now_s, phase="awake", size_bytes=size_bytes, is_stuck=False)
        elif allowance.phase == "suspending":
            if is_gone and memory.states == {MemoryState.SUSPENDED}:
                self.timing.out_s, self.timing.waiting_since_s = taken_s, None
                size_bytes = whole_slices(memory.used_bytes)
                self.change(now_s, phase="suspended", size_bytes=size_bytes, held_bytes=0, is_stuck=False)
                return Notice(self.name, "suspended")
            is_under_way = memory.is_confirmed and memory.states <= _UNDER_WAY
            has_refused = memory.is_confirmed and bool(
                memory.states & {MemoryState.REFUSED, MemoryState.LOST}
            )
            if has_refused or taken_s > (longest_s if is_under_way else settings.patience_s):
                self.change(now_s, phase="awake", is_stuck=True)
                return Notice(self.name, "stuck")
        elif allowance.phase == "waking":
            if (memory.is_confirmed and memory.states <= _BACK) or taken_s > longest_s:
                since_s, self.timing.waiting_since_s = self.timing.waiting_since_s, None
                self.timing.in_s, self.timing.turn_began_s = taken_s, now_s
                self.change(now_s, phase="awake")
                return Notice(self.name, "woken", taken_s if since_s is None else now_s - since_s)
        elif self.is_awake and is_gone and memory.states == {MemoryState.SUSPENDED} and taken_s > GRACE_S:
            # It does not wake into less than it holds, which a rebuilt record may allow it.
            self.change(now_s, phase="suspended", size_bytes=whole_slices(memory.used_bytes), held_bytes=0)
        elif self.is_awake:
            return self._release_cut(now_s, taken_s > settings.patience_s)
        return None

    def _release_cut(self, now_s: float, is_overdue: bool) -> Notice | None:
        """A cut is lent on only when every process has confirmed it, and NVML agrees."""
        allowance, memory = self.allowance, self.memory
        if memory.is_confirmed:
            used_bytes = whole_slices(max(memory.used_bytes, memory.resident_bytes))
            held_bytes = min(allowance.held_bytes, max(allowance.size_bytes, used_bytes))
            is_stuck = allowance.is_stuck and held_bytes > self.guarantee_bytes
            self.allowance = replace(allowance, held_bytes=held_bytes, is_stuck=is_stuck)
        elif (
            is_overdue
            and allowance.held_bytes > allowance.size_bytes
            and self.loan_bytes
            and not allowance.is_stuck
        ):
            self.change(now_s, is_stuck=True)
            return Notice(self.name, "stuck")
        return None


def available_bytes(guarantee_bytes: int, others: Collection[Member], usable_bytes: int) -> int:
    """How much of a guarantee its tenant can have at once. Only loans can keep any of it away."""
    over_bytes = sum(each.allowance.held_bytes for each in others) + guarantee_bytes - usable_bytes
    lent_bytes = sum(each.loan_bytes for each in others)
    return max(guarantee_bytes - min(max(over_bytes, 0), lent_bytes), 0)
