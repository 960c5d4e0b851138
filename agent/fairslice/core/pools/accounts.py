"""The tree of pools: what each holds, what it may still take, and what it is due.

Amounts are millionths of a GPU, kept in the two tenses that `room` describes. Work is booked to a leaf and
counts for every pool above it. A pool with children has one more child, unseen, for pods of its own.
"""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

from fairslice.core.placement.model import WHOLE_PPM
from fairslice.core.pools.capacity import LATER, NOW, Charge, Tense
from fairslice.core.pools.model import DEFAULT_POOL, Reason, Terms


@dataclass(slots=True)
class Tally:
    total_ppm: int = 0
    firm_ppm: int = 0

    def add(self, amount_ppm: int, firm: bool) -> None:
        self.total_ppm += amount_ppm
        if firm:
            self.firm_ppm += amount_ppm


@dataclass(eq=False, slots=True)
class Account:
    name: str
    guarantee_ppm: int = 0
    weight: float = 1.0
    maximum_ppm: float = math.inf
    children: list["Account"] = field(default_factory=list, repr=False)
    path: tuple["Account", ...] = field(default=(), repr=False)  # itself, then those above it, but the root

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

    def book(self, charge: Charge, firm: bool, tense: Tense, sign: int) -> None:
        total_ppm, memory_ppm, time_ppm = charge
        for each in self.path:
            if tense is not LATER:
                each.now.add(sign * total_ppm, firm)
            if tense is not NOW:
                each.later.add(sign * total_ppm, firm)
                each.memory_ppm += sign * memory_ppm
                each.time_ppm += sign * time_ppm

    def headroom_at_once_ppm(self, firm: bool) -> float:
        least = math.inf
        for each in self.path:
            taken_ppm = max(each.now.total_ppm, each.later.total_ppm) + each.kept.total_ppm
            least = min(least, each.maximum_ppm - taken_ppm)
            if firm:
                taken_ppm = max(each.now.firm_ppm, each.later.firm_ppm) + each.kept.firm_ppm
                least = min(least, each.guarantee_ppm - taken_ppm)
        return least

    def guarantee_left_ppm(self) -> int:
        return min(each.guarantee_ppm - each.later.firm_ppm - each.kept.firm_ppm for each in self.path)

    def overdrawn(self, firm: bool, tense: Tense) -> bool:
        return any(
            tally.total_ppm > each.maximum_ppm or (firm and tally.firm_ppm > each.guarantee_ppm)
            for each in self.path
            for tally, other_tense in ((each.now, LATER), (each.later, NOW))
            if tense is not other_tense
        )

    def obstacle(self, amount_ppm: int, firm: bool) -> tuple[Reason, "Account"]:
        """The limit that keeps this much more from starting, and whose it is. With none, it is room."""
        behind = None
        for each in self.path:
            if firm:
                left_ppm = each.guarantee_ppm - max(each.now.firm_ppm, each.later.firm_ppm) - amount_ppm
                if left_ppm < 0:
                    return Reason.GUARANTEE, each
                if left_ppm < each.kept.firm_ppm + each.queued.firm_ppm:
                    behind = behind or each
            spare_ppm = each.maximum_ppm - max(each.now.total_ppm, each.later.total_ppm) - amount_ppm
            if spare_ppm < 0:
                return Reason.MAXIMUM, each
            if spare_ppm < each.kept.total_ppm + each.queued.total_ppm:
                behind = behind or each
        return (Reason.BEHIND, behind) if behind else (Reason.ROOM, self)


class Accounts:
    def __init__(self, pools: Mapping[str, Terms]) -> None:
        pools = {DEFAULT_POOL: Terms(), **pools}
        self.root = Account("")
        self.named = {
            name: Account(
                name,
                round(terms.guarantee_gpus * WHOLE_PPM),
                terms.weight,
                round(terms.maximum_gpus * WHOLE_PPM, 0),
            )
            for name, terms in sorted(pools.items())
        }
        for name, account in self.named.items():
            self.named.get(pools[name].parent or "", self.root).children.append(account)
        self._leaves = dict(self.named)
        for name, account in self.named.items():
            if account.children:
                left_ppm = account.guarantee_ppm - sum(child.guarantee_ppm for child in account.children)
                self._leaves[name] = Account(name, max(left_ppm, 0))
                account.children.append(self._leaves[name])
        for parent in self.downwards():
            for child in parent.children:
                child.path = child, *parent.path

    def of(self, pool: str) -> Account:
        """The leaf to which this pool's own pods are booked."""
        return self._leaves.get(pool) or self._leaves[DEFAULT_POOL]

    def downwards(self) -> Iterator[Account]:
        """The root and every account, each before its children."""
        unseen = [self.root]
        while unseen:
            account = unseen.pop()
            yield account
            unseen += account.children
