"""The tree of pools: what each holds, what it may still take, and what it is due.

Amounts are millionths of a GPU, kept for the two horizons that `capacity` describes. Work is booked to a leaf
and counts for every pool above it. A pool with children has one more child, unseen, for pods of its own.
"""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

from fairslice.core.placement.model import WHOLE_PPM
from fairslice.core.pools.capacity import LATER, NOW, Charge, Horizon
from fairslice.core.pools.model import DEFAULT_POOL, PoolLimits, WaitReason


@dataclass(slots=True)
class Tally:
    total_ppm: int = 0
    non_preemptible_ppm: int = 0

    def add(self, amount_ppm: int, non_preemptible: bool) -> None:
        self.total_ppm += amount_ppm
        if non_preemptible:
            self.non_preemptible_ppm += amount_ppm


@dataclass(eq=False, slots=True)
class PoolAccount:
    name: str
    guarantee_ppm: int = 0
    weight: float = 1.0
    maximum_ppm: float = math.inf
    children: list["PoolAccount"] = field(default_factory=list, repr=False)
    path: tuple["PoolAccount", ...] = field(
        default=(), repr=False
    )  # itself, then those above it, but the root

    now: Tally = field(default_factory=Tally)
    later: Tally = field(default_factory=Tally)
    memory_ppm: int = 0  # later
    time_ppm: int = 0
    kept: Tally = field(default_factory=Tally)  # for large work that is being overtaken
    queued: Tally = field(default_factory=Tally)  # work that waits only for room; it stops nobody

    # Set by `fairness`.
    demand_ppm: float = 0
    fair_ppm: float = 0
    secured_ppm: float = 0  # its guarantee, or its part of a cluster too small for all guarantees
    measured_ppm: float = 0
    claim_weight: float = 1.0  # its weight, lowered by measured use

    def book(self, charge: Charge, non_preemptible: bool, horizon: Horizon, sign: int) -> None:
        total_ppm, memory_ppm, time_ppm = charge
        for each in self.path:
            if horizon is not LATER:
                each.now.add(sign * total_ppm, non_preemptible)
            if horizon is not NOW:
                each.later.add(sign * total_ppm, non_preemptible)
                each.memory_ppm += sign * memory_ppm
                each.time_ppm += sign * time_ppm

    def headroom_at_once_ppm(self, non_preemptible: bool) -> float:
        least = math.inf
        for each in self.path:
            taken_ppm = max(each.now.total_ppm, each.later.total_ppm) + each.kept.total_ppm
            least = min(least, each.maximum_ppm - taken_ppm)
            if non_preemptible:
                taken_ppm = (
                    max(each.now.non_preemptible_ppm, each.later.non_preemptible_ppm)
                    + each.kept.non_preemptible_ppm
                )
                least = min(least, each.guarantee_ppm - taken_ppm)
        return least

    def guarantee_left_ppm(self) -> int:
        return min(
            each.guarantee_ppm - each.later.non_preemptible_ppm - each.kept.non_preemptible_ppm
            for each in self.path
        )

    def overdrawn(self, non_preemptible: bool, horizon: Horizon) -> bool:
        return any(
            tally.total_ppm > each.maximum_ppm
            or (non_preemptible and tally.non_preemptible_ppm > each.guarantee_ppm)
            for each in self.path
            for tally, other_horizon in ((each.now, LATER), (each.later, NOW))
            if horizon is not other_horizon
        )

    def obstacle(self, amount_ppm: int, non_preemptible: bool) -> tuple[WaitReason, "PoolAccount"]:
        """The limit that keeps this much more from starting, and whose it is. With none, it is room."""
        behind = None
        for each in self.path:
            if non_preemptible:
                left_ppm = (
                    each.guarantee_ppm
                    - max(each.now.non_preemptible_ppm, each.later.non_preemptible_ppm)
                    - amount_ppm
                )
                if left_ppm < 0:
                    return WaitReason.GUARANTEE, each
                if left_ppm < each.kept.non_preemptible_ppm + each.queued.non_preemptible_ppm:
                    behind = behind or each
            spare_ppm = each.maximum_ppm - max(each.now.total_ppm, each.later.total_ppm) - amount_ppm
            if spare_ppm < 0:
                return WaitReason.MAXIMUM, each
            if spare_ppm < each.kept.total_ppm + each.queued.total_ppm:
                behind = behind or each
        return (WaitReason.BEHIND, behind) if behind else (WaitReason.ROOM, self)


class PoolAccounts:
    def __init__(self, pools: Mapping[str, PoolLimits]) -> None:
        pools = {DEFAULT_POOL: PoolLimits(), **pools}
        self.root = PoolAccount("")
        self.named = {
            name: PoolAccount(
                name,
                round(limits.guarantee_gpus * WHOLE_PPM),
                limits.weight,
                round(limits.maximum_gpus * WHOLE_PPM, 0),
            )
            for name, limits in sorted(pools.items())
        }
        for name, account in self.named.items():
            self.named.get(pools[name].parent or "", self.root).children.append(account)
        self._leaves = dict(self.named)
        for name, account in self.named.items():
            if account.children:
                left_ppm = account.guarantee_ppm - sum(child.guarantee_ppm for child in account.children)
                self._leaves[name] = PoolAccount(name, max(left_ppm, 0))
                account.children.append(self._leaves[name])
        for parent in self.downwards():
            for child in parent.children:
                child.path = child, *parent.path

    def of(self, pool: str) -> PoolAccount:
        """The leaf to which this pool's own pods are booked."""
        return self._leaves.get(pool) or self._leaves[DEFAULT_POOL]

    def downwards(self) -> Iterator[PoolAccount]:
        """The root and every account, each before its children."""
        unseen = [self.root]
        while unseen:
            account = unseen.pop()
            yield account
            unseen += account.children
