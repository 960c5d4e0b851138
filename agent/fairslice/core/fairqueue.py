"""Who is next on a GPU.

Each tenant carries three tags, after mClock (Gulati, Merchant and Varman, OSDI 2010). Using the GPU
for a time c moves them on:

    due_ns     += c / guarantee    if it was chosen because it was due
    spare_ns   += c / weight       otherwise
    allowed_ns += c / limit        always

A tenant is *due* while its first tag is in the past, so it is due for exactly `guarantee` of the time.
It is *capped* while its third is in the future. When nobody is due, the lowest `spare_ns` goes next,
which divides the rest by weight. A tag left far behind would be saved-up credit, so each is pulled
forward when its tenant returns from idle. Debt is never forgiven: a long kernel is repaid in full.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import TypeVar

from fairslice.core.shares import Share
from fairslice.core.units import MS

# GPU time that a returning tenant may claim at once.
CREDIT_NS = 5 * MS
# The same for a latency-sensitive tenant, whose work comes in bursts.
LATENCY_CREDIT_NS = 250 * MS
# GPU time under its limit that a tenant may make up after waiting behind others. Without it, a
# neighbour's long kernels would hold a capped tenant well below its cap.
WAITING_CREDIT_NS = 250 * MS


@dataclass(eq=False)
class Claim:
    share: Share
    due_ns: float = 0
    spare_ns: float = 0
    allowed_ns: float = 0
    on_guarantee: bool = False  # why it was last chosen, and so which tag pays

    def is_due(self, now_ns: int) -> bool:
        return self.share.guarantee > 0 and self.due_ns <= now_ns

    def is_capped(self, now_ns: int) -> bool:
        return self.share.limit < 1 and self.allowed_ns > now_ns

    def charge(self, used_ns: float, overbooking: float = 1) -> None:
        """`overbooking` is the sum of the guarantees in demand where that exceeds 1: all shrink alike."""
        if self.on_guarantee and self.share.guarantee > 0:
            self.due_ns += used_ns * overbooking / self.share.guarantee
        else:
            self.spare_ns += used_ns / self.share.weight
        self.allowed_ns += used_ns / self.share.limit


C = TypeVar("C", bound=Claim)


class FairQueue:
    def __init__(self) -> None:
        self._spare_clock_ns = 0.0  # the highest `spare_ns` yet chosen

    def best(self, claims: Iterable[C], now_ns: int) -> C | None:
        """The claim that should have the GPU now, among those that want it."""
        eligible = []
        for claim in claims:
            if claim.is_capped(now_ns):
                # It is not owed the time that its own limit denies it.
                self._bound_credit(claim, now_ns)
            else:
                eligible.append(claim)
        if due := [claim for claim in eligible if claim.is_due(now_ns)]:
            return min(due, key=lambda claim: (not claim.share.latency_sensitive, claim.due_ns))
        return min(eligible, key=lambda claim: claim.spare_ns, default=None)

    def begin_turn(self, claim: Claim, now_ns: int) -> None:
        claim.on_guarantee = claim.is_due(now_ns)
        if not claim.on_guarantee:
            self._spare_clock_ns = max(self._spare_clock_ns, claim.spare_ns)
        claim.allowed_ns = max(claim.allowed_ns, now_ns - WAITING_CREDIT_NS / claim.share.limit)

    def return_from_idle(self, claim: Claim, now_ns: int) -> None:
        self._bound_credit(claim, now_ns)
        claim.allowed_ns = max(claim.allowed_ns, now_ns - CREDIT_NS / claim.share.limit)

    def change_share(self, claim: Claim, share: Share, now_ns: int) -> None:
        """Debts are kept as GPU time, so they are repaid at the new rates."""
        old, claim.share = claim.share, share
        due_debt_ns = max(0.0, claim.due_ns - now_ns) * old.guarantee
        claim.due_ns = now_ns + (due_debt_ns / share.guarantee if share.guarantee else 0)
        spare_debt_ns = max(0.0, claim.spare_ns - self._spare_clock_ns) * old.weight
        claim.spare_ns = self._spare_clock_ns + spare_debt_ns / share.weight
        claim.allowed_ns = now_ns + max(0.0, claim.allowed_ns - now_ns) * old.limit / share.limit

    def _bound_credit(self, claim: Claim, now_ns: int) -> None:
        share = claim.share
        if share.guarantee > 0:
            credit_ns = LATENCY_CREDIT_NS if share.latency_sensitive else CREDIT_NS
            claim.due_ns = max(claim.due_ns, now_ns - credit_ns / share.guarantee)
        claim.spare_ns = max(claim.spare_ns, self._spare_clock_ns - CREDIT_NS / share.weight)
