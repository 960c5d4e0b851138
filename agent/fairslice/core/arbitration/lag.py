"""How far each tenant is behind or ahead of its part.

At each moment the tenants that compete for a GPU have *parts* of it: their guarantees, and the rest by pool
and by weight. A tenant's *lag*, as in EEVDF (Stoica and Abdel-Wahab, 1995), grows at the rate of its part and
falls by what it is charged. A tenant also gets on in its own pauses, at nobody's cost. That uses up lag, but
makes no debt. So a tenant with no lag has had at least its part of the speed that it has alone.

Its *lateness* is its lag over its part: how long ago it was last level. `selection` keeps that bounded.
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
class LagAccount:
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


C = TypeVar("C", bound=LagAccount)


class Parts:
    """Dividing takes longer than a hand-over, and the same tenants compete again and again."""

    def __init__(self) -> None:
        self._known: dict[tuple[tuple[LagAccount, bool, bool], ...], list[float]] = {}

    def forget(self) -> None:
        self._known.clear()

    def assign(self, competing: Sequence[LagAccount]) -> list[float]:
        """The rates at which their lags grow. An idle tenant keeps its guarantee until it is level."""
        key = tuple(
            [(account, account.active, account.active or account.lag_ns != 0) for account in competing]
        )
        if (rates := self._known.get(key)) is None:
            if len(self._known) >= REMEMBERED_DIVISIONS:
                self.forget()
            rates = self._known[key] = _divide(competing)
        for account, rate in zip(competing, rates, strict=True):
            if account.active:
                account.part = rate if rate > LEAST_PART else LEAST_PART
        return rates


def _divide(accounts: Sequence[LagAccount]) -> list[float]:
    """A tenant with several GPUs has the least of its parts of them, and leaves the rest to the others."""
    shares = {account: account.share if account.active else _while_idle(account) for account in accounts}
    rivals = by_gpu(accounts)

    def least_parts() -> dict[LagAccount, float]:
        parts = {
            gpu: divide({account: shares[account] for account in there}) for gpu, there in rivals.items()
        }
        return {account: min(parts[gpu][account] for gpu in account.gpus) for account in accounts}

    parts = least_parts()
    if spanning := [account for account in accounts if len(account.gpus) > 1]:
        shares |= {account: replace(shares[account], limit=parts[account]) for account in spanning}
        parts = least_parts()
    return list(parts.values())


def _while_idle(account: LagAccount) -> Share:
    return replace(
        account.share, limit=max(account.share.guarantee, BEST_EFFORT_WEIGHT) if account.lag_ns else 0
    )


def balance(accounts: Sequence[LagAccount], elapsed_ns: int) -> None:
    """What is owed on a GPU should match the debts there. `elapsed_ns` is the time since the last call.

    Time that nobody else was owed is no debt, and is forgiven by parts, so that debtors stay as far apart.
    Time that went to nobody, as in a hand-over, cannot be repaid, and comes out of spare time before it comes
    out of guarantees. Lags then shrink in proportion, which keeps their order.
    """
    forgiven_ns, kept, short = dict[LagAccount, float](), dict[LagAccount, float](), set[LagAccount]()
    for there in by_gpu(accounts).values():
        owed_ns = sum([account.lag_ns for account in there if account.lag_ns > 0])
        debts_ns = -sum([account.lag_ns for account in there if account.lag_ns < 0])
        debtors_part = sum([account.part for account in there if account.lag_ns < 0])
        for account in there:
            if account.lag_ns < 0:
                excess_ns = max(0, debts_ns - owed_ns - UNMATCHED_NS) * account.part / debtors_part
                forgiven_ns[account] = min(forgiven_ns.get(account, -account.lag_ns), excess_ns)
            elif account.lag_ns and (len(there) > 1 or len(account.gpus) == 1):
                kept[account] = min(kept.get(account, 1), (debts_ns + UNMATCHED_NS) / owed_ns)
        if owed_ns - debts_ns > SHORTAGE_NS and len(there) > 1:
            short.update(there)
    for account, part in kept.items():
        account.written_off_ns += account.lag_ns * (1 - part)
        account.lag_ns *= part
    for account, debt_ns in forgiven_ns.items():
        account.lag_ns += debt_ns
    for account in accounts:
        account.short = account in short
        if account.short and account.active:
            account.lag_ns -= max(0, account.part - account.share.guarantee) * elapsed_ns


def by_gpu(accounts: Iterable[C]) -> dict[str, list[C]]:
    rivals: dict[str, list[C]] = {}
    for account in accounts:
        for gpu in account.gpus:
            rivals.setdefault(gpu, []).append(account)
    return rivals
