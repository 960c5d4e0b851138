"""What kind of work a tenant does, learnt from its counters as it runs.

The figures describe it as it would run alone, so that they hold for its next pod among other neighbours.
Its own time is the clock's less what it lost: to waiting for a turn, and to kernels that ran beside its own.
"""

import math
from typing import Literal, NamedTuple

from pydantic import Field

from fairslice.core.messages import Message
from fairslice.core.tenants.usage import Usage
from fairslice.core.units import SECOND

Category = Literal["light", "narrow", "saturating", "bursty", "moderate"]

# Readings are taken in no oftener than this. The first step is dropped: a program starts unlike it goes on.
STEP_S = 4.0
KNOWN_S = 8.0  # of steps, before anything is said
HALF_LIFE_S = 60.0
# A longer time without work is no part of its rhythm. It teaches nothing, and nothing fades in it.
IDLE_S = 60.0

LIGHT_DEMAND, SATURATING_DEMAND = 0.1, 0.8
NARROW_WIDTH = 0.5
BURSTY_PAUSES = 0.5  # of the time in which no kernel runs
# To leave its category a tenant must be past the bound by this part of it.
MARGIN = 0.12


class Profile(Message):
    """None is unknown."""

    category: str  # a `Category`, or one of a later release
    demand: float = Field(ge=0, le=1)  # the part of the time in which a kernel of it would run, alone
    width: float | None = Field(default=None, ge=0, le=1)  # the part of the multiprocessors that those fill
    kernel_seconds: float | None = None  # the mean
    burst_seconds: float | None = None  # the mean time between pauses
    density: float | None = None  # the part of a burst in which a kernel runs
    slowdown: float | None = None  # how many times as long its bursts take as with no neighbour
    side_by_side_slowdown: float | None = None  # the same, had it never waited for a turn

    def outline(self) -> "Profile":
        """As much as placement needs."""
        return Profile(category=self.category, demand=self.demand, width=self.width)

    def load(self, side_by_side: bool) -> float:
        """The part of a GPU that it would take, where kernels can or cannot run side by side."""
        return self.demand * (self.width or 1) if side_by_side else self.demand

    def resembles(self, other: "Profile | None") -> bool:
        """Whether placement would treat the two much alike."""
        return (
            other is not None
            and self.category == other.category
            and abs(self.demand - other.demand) < 0.1
            and abs((self.width or 1) - (other.width or 1)) < 0.1
        )


class _Sums(NamedTuple):
    """Times are in nanoseconds."""

    elapsed: float
    work: float
    kernel_time: float  # with streams that overlap counted apart
    kernels: float
    waited: float
    throttled: float  # the part of that for its own limit
    stretched: float  # and for kernels beside its own
    sized: float
    filled: float
    pauses: float
    paused: float

    @classmethod
    def of(cls, usage: Usage, now_s: float, under_mps: bool) -> "_Sums":
        traits = usage.traits
        return cls(
            now_s * SECOND,
            _work_ns(usage, under_mps),
            usage.kernels.sum_ns,
            sum(usage.kernels.counts),
            usage.wait_ns,
            usage.throttled_ns,
            traits.together_ns - traits.together_work_ns,
            traits.sized_ns,
            traits.filled_ns,
            traits.pauses,
            traits.paused_ns,
        )


class Profiler:
    """Of one tenant. One that is idle costs a comparison, and one that works some arithmetic each step."""

    def __init__(self) -> None:
        self.profile: Profile | None = None
        self.outline: Profile | None = None  # it follows `profile` only when that no longer resembles it
        self._work_ns: int | None = None  # at the last reading
        self._last: _Sums | None = None  # at the last step
        self._faded: _Sums | None = None  # None until the first step is over
        self._learnt_s = 0.0

    def note(self, usage: Usage, now_s: float, under_mps: bool = False) -> None:
        """`usage` is all that it has used so far. A step ends only on new work, so a pause counts once it
        is known not to be idleness."""
        before_ns, self._work_ns = self._work_ns, _work_ns(usage, under_mps)
        if before_ns is None or self._work_ns <= before_ns:
            return
        span_s = now_s - self._last.elapsed / SECOND if self._last else math.inf
        if span_s < STEP_S:
            return
        last, self._last = self._last, _Sums.of(usage, now_s, under_mps)
        if last is None or span_s > IDLE_S + STEP_S:
            return
        if self._faded is None:
            self._faded = _Sums._make([0] * len(last))
            return
        kept = 0.5 ** (span_s / HALF_LIFE_S)
        self._faded = _Sums._make(
            [
                faded * kept + max(0, new - old)
                for faded, new, old in zip(self._faded, self._last, last, strict=True)
            ]
        )
        self._learnt_s += span_s
        if self._learnt_s >= KNOWN_S and self._faded.work:
            self.profile = _profile(self._faded, self.profile.category if self.profile else None)
            if not self.profile.resembles(self.outline):
                self.outline = self.profile.outline()


def _work_ns(usage: Usage, under_mps: bool) -> int:
    """Its bill, unless that is only its part of the time in which several ran at once."""
    return (under_mps and usage.kernels.sum_ns) or usage.gpu_ns


def _profile(sums: _Sums, former: str | None) -> Profile:
    own_ns = max(sums.elapsed - sums.waited, sums.work)
    demand = sums.work / own_ns
    if sums.kernels < 0.5:  # a count that only fades never comes to 0
        return Profile(category=_category(demand, None, 0, former), demand=round(demand, 3))
    # Graphs and copies have no grid, and a few kernels among them say little.
    width = min(1, sums.filled / sums.sized) if sums.sized >= sums.kernel_time / 2 > 0 else None
    # Each process counts its own pauses, so together they can claim more time than there was.
    bursts_ns = max(own_ns - sums.paused, sums.work)
    in_pauses = (own_ns - bursts_ns) / max(own_ns - sums.work, 1)
    alone_ns = bursts_ns + sums.throttled  # its own limit would hold it on an empty GPU too
    return Profile(
        category=_category(demand, width, in_pauses, former),
        demand=round(demand, 3),
        width=width and round(width, 3),
        kernel_seconds=_seconds(sums.kernel_time / sums.kernels),
        burst_seconds=_seconds(bursts_ns / sums.pauses) if sums.pauses >= 0.5 else None,
        density=round(sums.work / bursts_ns, 3),
        slowdown=round(1 + max(0, sums.waited - sums.throttled) / alone_ns, 2),
        side_by_side_slowdown=round(1 + sums.stretched / alone_ns, 2),
    )


def _category(demand: float, width: float | None, in_pauses: float, former: str | None) -> Category:
    """The first that fits."""

    def leeway(category: Category) -> float:
        return 1 + MARGIN * (category == former)

    if demand < LIGHT_DEMAND * leeway("light"):
        return "light"
    if width is not None and width <= NARROW_WIDTH * leeway("narrow"):
        return "narrow"
    if demand >= SATURATING_DEMAND / leeway("saturating"):
        return "saturating"
    return "bursty" if in_pauses >= BURSTY_PAUSES / leeway("bursty") else "moderate"


def _seconds(duration_ns: float) -> float:
    return float(f"{duration_ns / SECOND:.3g}")
