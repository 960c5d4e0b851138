"""The tree of pools: what each holds, what it may still take, and what it is due.

Amounts are millionths of a GPU, kept for the two horizons that `capacity` describes. Work is booked to a leaf
and counts for every pool above it. A pool with children has one more child, unseen, for pods of its own.
"""

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from fairslice.core.placement.model import WHOLE_PPM
from fairslice.core.pools.capacity import LATER, NOW, Charge, Horizon
from fairslice.core.pools.model import DEFAULT_POOL, IdleRule, ModelLimits, PoolLimits, WaitReason


@dataclass(slots=True)
class Tally:
    total_ppm: int = 0
    non_preemptible_ppm: int = 0

    def add(self, amount_ppm: int, non_preemptible: bool) -> None:
        self.total_ppm += amount_ppm
        if non_preemptible:
            self.non_preemptible_ppm += amount_ppm


@dataclass(eq=False, slots=True)
class ModelAccount:
    """A pool's figures for one model."""

    guarantee_ppm: int = 0
    maximum_ppm: float = math.inf
    now: Tally = field(default_factory=Tally)
    later: Tally = field(default_factory=Tally)


class Limit(NamedTuple):
    left_ppm: float
    reason: WaitReason
    pool: str
    model: str = ""


@dataclass(eq=False, slots=True)
class PoolAccount:
    name: str
    guarantee_ppm: int = 0
    weight: float = 1.0
    maximum_ppm: float = math.inf
    models: Sequence[ModelAccount] = ()  # for each model that any pool names
    idle: IdleRule | None = None
    children: list["PoolAccount"] = field(default_factory=list, repr=False)
    # Itself, then those above it, but the root.
    path: tuple["PoolAccount", ...] = field(default=(), repr=False)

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
        total_ppm, memory_ppm, time_ppm, by_model = charge
        for each in self.path:
            for model, amount_ppm in zip(each.models, by_model, strict=True) if by_model else ():
                model.now.add(sign * amount_ppm * (horizon is not LATER), non_preemptible)
                model.later.add(sign * amount_ppm * (horizon is not NOW), non_preemptible)
            if horizon is not LATER:
                each.now.add(sign * total_ppm, non_preemptible)
            if horizon is not NOW:
                each.later.add(sign * total_ppm, non_preemptible)
                each.memory_ppm += sign * memory_ppm
                each.time_ppm += sign * time_ppm

    def clear(self) -> None:
        for model in self.models:
            model.now, model.later = Tally(), Tally()
        self.now, self.later, self.kept, self.queued = Tally(), Tally(), Tally(), Tally()
        self.memory_ppm = self.time_ppm = 0
        self.demand_ppm = self.fair_ppm = 0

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

    def left_to_reclaim_ppm(self, non_preemptible: bool) -> float:
        """The most that its guarantee lets it evict for."""
        if non_preemptible:
            return self.guarantee_left_ppm()
        unused_ppm = sum(max(each.guarantee_ppm - each.later.total_ppm, 0) for each in self.models)
        left_ppm = self.secured_ppm - self.later.total_ppm
        return (max(left_ppm, unused_ppm) if unused_ppm else left_ppm) - self.kept.total_ppm

    def overdrawn(self, non_preemptible: bool, horizon: Horizon, by_model: Sequence[int] = ()) -> bool:
        """Of the models, only those count of which `by_model` has some."""
        return any(
            tally.total_ppm > each.maximum_ppm
            or (non_preemptible and each is pool and tally.non_preemptible_ppm > each.guarantee_ppm)
            for pool in self.path
            for each in list[PoolAccount | ModelAccount]([pool, *itertools.compress(pool.models, by_model)])
            for tally, other_horizon in ((each.now, LATER), (each.later, NOW))
            if horizon is not other_horizon
        )

    def limits(self, non_preemptible: bool) -> list[Limit]:
        """More work waits for the first of these that has too little left, and otherwise for room."""
        limits, behind = [], []
        for each in self.path:
            if non_preemptible:
                left_ppm: float = each.guarantee_ppm - max(
                    each.now.non_preemptible_ppm, each.later.non_preemptible_ppm
                )
                limits.append(Limit(left_ppm, WaitReason.GUARANTEE, each.name))
                left_ppm -= each.kept.non_preemptible_ppm + each.queued.non_preemptible_ppm
                behind.append(Limit(left_ppm, WaitReason.BEHIND, each.name))
            left_ppm = each.maximum_ppm - max(each.now.total_ppm, each.later.total_ppm)
            limits.append(Limit(left_ppm, WaitReason.MAXIMUM, each.name))
            behind.append(
                Limit(left_ppm - each.kept.total_ppm - each.queued.total_ppm, WaitReason.BEHIND, each.name)
            )
        return limits + behind


class PoolAccounts:
    def __init__(self, pools: Mapping[str, PoolLimits]) -> None:
        pools = {DEFAULT_POOL: PoolLimits(), **pools}
        self.models = tuple(sorted({model for limits in pools.values() for model in limits.models}))
        self.root = PoolAccount("", models=[ModelAccount() for _ in self.models])

        def in_ppm(limits: PoolLimits | ModelLimits) -> tuple[int, float]:
            return round(limits.guarantee_gpus * WHOLE_PPM), round(limits.maximum_gpus * WHOLE_PPM, 0)

        self.named = {}
        for name, limits in sorted(pools.items()):
            guarantee_ppm, maximum_ppm = in_ppm(limits)
            models = [ModelAccount(*in_ppm(limits.models.get(each, ModelLimits()))) for each in self.models]
            self.named[name] = PoolAccount(
                name, guarantee_ppm, limits.weight, maximum_ppm, models, limits.idle
            )
        for name, account in self.named.items():
            self.named.get(pools[name].parent or "", self.root).children.append(account)
        self._leaves = dict(self.named)
        for name, account in self.named.items():
            if account.children:
                self._leaves[name] = _own_pods_of(account)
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


def _own_pods_of(parent: PoolAccount) -> PoolAccount:
    """They get what its children's guarantees leave."""
    left_ppm = max(parent.guarantee_ppm - sum(child.guarantee_ppm for child in parent.children), 0)
    models = []
    for index, model in enumerate(parent.models):
        given_ppm = sum(child.models[index].guarantee_ppm for child in parent.children)
        models.append(ModelAccount(min(max(model.guarantee_ppm - given_ppm, 0), left_ppm)))
    return PoolAccount(parent.name, left_ppm, models=models, idle=parent.idle)
