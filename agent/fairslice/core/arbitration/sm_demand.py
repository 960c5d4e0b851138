"""How much of a card a tenant takes from those that run beside it, under MPS.

Tenants whose demands add up to s are expected to run s times slower, if s is above 1. A demand
begins as the part of the multiprocessors that the tenant's grids fill. What grids do not show, such as
memory bandwidth, is learnt: a party that is slower or faster than expected shares the difference evenly.
Parties vary, so the blame comes to rest on those who cause it.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from fairslice.core.arbitration.protocol import KernelTotals
from fairslice.core.units import MS, SECOND

WIDTH_HALF_LIFE_NS = 100 * MS  # of its work
# Graphs and copies show no grid. A low guess gets them a trial, which then corrects it.
UNSEEN_WIDTH = 0.125
# A slowdown within this factor of what was expected changes nothing, so noise does not.
TOLERANCE = 1.12
# A shorter time together, or fewer kernels each, corrects only a part of the error: kernels' lengths vary.
CONVINCING_NS = 5 * MS
CONVINCING_KERNELS = 12
FIRST_TURN_NS = 2 * MS  # after this it is known, even if it has shown nothing
# One that is kept apart cannot show that it has changed, so what was learnt is halved now and then. Each
# time that this proves wrong, the next wait is twice as long. Waits count only time in which it has work.
FIRST_RETRY_NS = 250 * MS
LONGEST_RETRY_NS = 8 * SECOND


@dataclass(slots=True)
class SmDemand:
    _ran_ns: float = 0
    _work_ns: float = 0
    _sized_ns: float = 0
    _filled_ns: float = 0
    _hidden: float = 0
    _wait_ns: int = FIRST_RETRY_NS
    _waited_ns: float = 0
    _on_trial: bool = False  # it was halved, and has not been raised since

    @property
    def known(self) -> bool:
        return self._work_ns > 0 or self._ran_ns > FIRST_TURN_NS

    def size(self, busy_part: float) -> float:
        seen = self._sized_ns > self._work_ns / 2
        width = min(1, self._filled_ns / self._sized_ns) if seen else UNSEEN_WIDTH
        return width * busy_part + self._hidden

    def note_work(self, ran_ns: float, work_ns: float, since: KernelTotals) -> None:
        self._ran_ns += ran_ns
        kept = 0.5 ** (max(work_ns, since.sized_ns) / WIDTH_HALF_LIFE_NS)
        self._work_ns = kept * self._work_ns + work_ns
        self._sized_ns = kept * self._sized_ns + since.sized_ns
        self._filled_ns = kept * self._filled_ns + since.filled_ns

    def age(self, active_ns: float) -> None:
        self._waited_ns += active_ns
        if self._waited_ns >= self._wait_ns:
            if self._on_trial:
                self._wait_ns = max(FIRST_RETRY_NS, self._wait_ns // 2)
            self._hidden, self._waited_ns, self._on_trial = self._hidden / 2, 0.0, True

    def _correct(self, change: float) -> None:
        self._hidden = max(0, self._hidden + change)
        if change > 0 and self._on_trial:
            self._wait_ns = min(2 * self._wait_ns, LONGEST_RETRY_NS)
            self._waited_ns, self._on_trial = 0.0, False


def correct(
    party: Sequence[SmDemand], total: float, slowdown: float, bearable: float, for_ns: float, kernels: float
) -> None:
    """Learns from a party whose sizes add up to `total`. No slowdown beyond `bearable` is tolerated."""
    expected = max(1, total)
    if not expected / TOLERANCE <= slowdown <= min(expected * TOLERANCE, max(expected, bearable)):
        error = (slowdown - total) * min(1, for_ns / CONVINCING_NS, kernels / CONVINCING_KERNELS)
        for sm_demand in party:
            sm_demand._correct(error / len(party))
