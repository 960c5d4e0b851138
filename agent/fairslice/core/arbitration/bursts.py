"""Tenants that work in bursts, as a trainer does between batches.

Two that take turns through their bursts both finish late. If the one that has begun goes on to its end,
the other finishes no later, and one of them is back at its CPU sooner.
"""

from dataclasses import dataclass

from fairslice.core.units import MS

LONGEST_NS = 100 * MS  # of a burst that others will wait for
OVERSHOOT_NS = 5 * MS  # a wait ends only at a review, on average this much late
PATIENCE = 1.5
DECAY = 0.75
# A burst that has outlasted the usual one by this factor may be the start of something else.
OVERRUN = 1.75


@dataclass(slots=True)
class Bursts:
    usual_ns: float = 0  # 0 until one has ended
    ran_ns: float = 0  # in this one
    waited_ns: float = 0

    def end(self) -> None:
        ran_ns = min(self.ran_ns, 2 * LONGEST_NS)
        self.usual_ns = DECAY * self.usual_ns + (1 - DECAY) * ran_ns if self.usual_ns else ran_ns
        self.ran_ns = self.waited_ns = 0.0

    @property
    def ends_soon(self) -> bool:
        return 0 < self.ran_ns < min(OVERRUN * self.usual_ns, LONGEST_NS)

    def can_wait(self, part: float) -> bool:
        """For not much longer than its burst lasts, and only while the burst would end no later than if it
        had this part of the time throughout."""
        burst_ns, wait_ns = min(self.usual_ns, LONGEST_NS), self.waited_ns + OVERSHOOT_NS
        return wait_ns < PATIENCE * burst_ns and part * (wait_ns + burst_ns) < burst_ns
