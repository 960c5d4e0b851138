"""How far each tenant is behind or ahead of its part.

At each moment the tenants that compete for a GPU have *parts* of it: their guarantees, and the rest by pool
and by weight. A tenant's *lag*, as in EEVDF (Stoica and Abdel-Wahab, 1995), grows at the rate of its part and
falls by what it is charged. A tenant also gets on in its own pauses, at nobody's cost. That uses up lag, but
makes no debt. So a tenant with no lag has had at least its part of the speed that it has alone.

Its *lateness* is its lag over its part: how long ago it was last level. `lineup` keeps that bounded.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import TypeVar

from fairslice.core.shares import BEST_EFFORT_WEIGHT, Share, divide
from fairslice.core.units import MS

# GPU time by which a tenant may outrun its limit after a rest.
LIMIT_CREDIT_NS = 5 * MS
# A latency-sensitive tenant saves up what it leaves of its guarantee, as its work comes in bursts.
FIRST_BURST_NS = 20 * MS
LONGEST_BURST_NS = 250 * MS
# By how much what is owed on a GPU may differ from the debts there.
UNMATCHED_NS = 100 * MS
# While this much more is owed, no spare time is.
SHORTAGE_NS = 10 * MS
LEAST_PART = 1e-4
REMEMBERED_DIVISIONS = 512


@dataclass(eq=False, slots=True)
class Claim:
    share: Share
    gpus: frozenset[str]
    active: bool = False  # it has work, on the GPU or at the gate
    part: float = 1  # as of when it last had work
    lag_ns: float = 0
    written_off_ns: float = 0  # lag that no GPU time was left for
    short: bool = False  # on one of its GPUs more is owed than debts will repay: time is being lost there
    limit_credit_ns: float = LIMIT_CREDIT_NS
    burst_ns: float = FIRST_BURST_NS
    urgent: bool = (
        False  # it is latency-sensitive, and has been within its guarantee since it last had no work
    )

    is_plain: bool = field(init=False)  # its lag is its only account

    def __post_init__(self) -> None:
        self.change_share(self.share)

    @property
    def late_ns(self) -> float:
        return self.lag_ns / self.part

    @property
    def capped(self) -> bool:
        return self.limit_credit_ns < 0

    @property
    def may_be_urgent(self) -> bool:
        share = self.share
        return share.latency_sensitive and share.guarantee > 0 and self.burst_ns >= 0 and not self.capped

    @property
    def at_rest(self) -> bool:
        """Time would change nothing in its account."""
        if self.active or self.lag_ns:
            return False
        saved_up = self.burst_ns >= LONGEST_BURST_NS or not (
            self.share.latency_sensitive and self.share.guarantee
        )
        return self.limit_credit_ns == LIMIT_CREDIT_NS and saved_up

    def elapse(self, elapsed_ns: int, rate: float, charged_ns: float, worked_ns: float) -> None:
        share = self.share
        self.lag_ns += rate * elapsed_ns - charged_ns
        if share.limit < 1:  # what it is owed, it may make up above its limit
            credit_ns = self.limit_credit_ns + share.limit * elapsed_ns - worked_ns
            self.limit_credit_ns = min(credit_ns, LIMIT_CREDIT_NS + max(0, self.lag_ns))
        if share.latency_sensitive:
            burst_ns = min(self.burst_ns + share.guarantee * elapsed_ns - charged_ns, LONGEST_BURST_NS)
            # Spare time costs it no priority, but a kernel that outlasts its burst is paid for in full.
            least_ns = min(0, self.burst_ns, self.lag_ns + FIRST_BURST_NS)
            self.burst_ns = burst_ns if self.urgent else max(burst_ns, least_ns)

    def advance_for_free(self, advanced_ns: float) -> None:
        if self.lag_ns > 0:
            self.lag_ns = max(0, self.lag_ns - advanced_ns)

    def change_share(self, share: Share) -> None:
        """Debts are GPU time, so they stand, and are repaid at the new rates."""
        self.share, self.is_plain = share, share.limit >= 1 and not share.latency_sensitive
        if not share.latency_sensitive:
            self.burst_ns = float(FIRST_BURST_NS)
        if share.limit >= 1:
            self.limit_credit_ns = float(LIMIT_CREDIT_NS)


C = TypeVar("C", bound=Claim)


class Parts:
    """Dividing takes longer than a hand-over, and the same tenants compete again and again."""

    def __init__(self) -> None:
        self._known: dict[tuple[tuple[Claim, bool, bool], ...], list[float]] = {}

    def forget(self) -> None:
        self._known.clear()

    def assign(self, competing: Sequence[Claim]) -> list[float]:
        """The rates at which their lags grow. An idle tenant keeps its guarantee until it is level."""
        key = tuple([(claim, claim.active, claim.active or claim.lag_ns != 0) for claim in competing])
        if (rates := self._known.get(key)) is None:
            if len(self._known) >= REMEMBERED_DIVISIONS:
                self.forget()
            rates = self._known[key] = _divide(competing)
        for claim, rate in zip(competing, rates, strict=True):
            if claim.active:
                claim.part = rate if rate > LEAST_PART else LEAST_PART
        return rates


def _divide(claims: Sequence[Claim]) -> list[float]:
    """A tenant with several GPUs has the least of its parts of them, and leaves the rest to the others."""
    shares = {claim: claim.share if claim.active else _while_idle(claim) for claim in claims}
    rivals = by_gpu(claims)

    def least_parts() -> dict[Claim, float]:
        parts = {gpu: divide({claim: shares[claim] for claim in there}) for gpu, there in rivals.items()}
        return {claim: min(parts[gpu][claim] for gpu in claim.gpus) for claim in claims}

    parts = least_parts()
    if spanning := [claim for claim in claims if len(claim.gpus) > 1]:
        shares |= {claim: replace(shares[claim], limit=parts[claim]) for claim in spanning}
        parts = least_parts()
    return list(parts.values())


def _while_idle(claim: Claim) -> Share:
    return replace(claim.share, limit=max(claim.share.guarantee, BEST_EFFORT_WEIGHT) if claim.lag_ns else 0)


def balance(claims: Sequence[Claim], elapsed_ns: int) -> None:
    """What is owed on a GPU should match the debts there. `elapsed_ns` is the time since the last call.

    Time that nobody else was owed is no debt, and is forgiven by parts, so that debtors stay as far apart.
    Time that went to nobody, as in a hand-over, cannot be repaid, and comes out of spare time before it comes
    out of guarantees. Lags then shrink in proportion, which keeps their order.
    """
    forgiven_ns, kept, short = dict[Claim, float](), dict[Claim, float](), set[Claim]()
    for there in by_gpu(claims).values():
        owed_ns = sum([claim.lag_ns for claim in there if claim.lag_ns > 0])
        debts_ns = -sum([claim.lag_ns for claim in there if claim.lag_ns < 0])
        debtors_part = sum([claim.part for claim in there if claim.lag_ns < 0])
        for claim in there:
            if claim.lag_ns < 0:
                excess_ns = max(0, debts_ns - owed_ns - UNMATCHED_NS) * claim.part / debtors_part
                forgiven_ns[claim] = min(forgiven_ns.get(claim, -claim.lag_ns), excess_ns)
            elif claim.lag_ns and (len(there) > 1 or len(claim.gpus) == 1):
                kept[claim] = min(kept.get(claim, 1), (debts_ns + UNMATCHED_NS) / owed_ns)
        if owed_ns - debts_ns > SHORTAGE_NS and len(there) > 1:
            short.update(there)
    for claim, part in kept.items():
        claim.written_off_ns += claim.lag_ns * (1 - part)
        claim.lag_ns *= part
    for claim, debt_ns in forgiven_ns.items():
        claim.lag_ns += debt_ns
    for claim in claims:
        claim.short = claim in short
        if claim.short and claim.active:
            claim.lag_ns -= max(0, claim.part - claim.share.guarantee) * elapsed_ns


def by_gpu(claims: Iterable[C]) -> dict[str, list[C]]:
    rivals: dict[str, list[C]] = {}
    for claim in claims:
        for gpu in claim.gpus:
            rivals.setdefault(gpu, []).append(claim)
    return rivals
